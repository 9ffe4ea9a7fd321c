"""Small tables other than spectra: named columns (lab files, pulse indexes) and numeric columns."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.io.cells import (
    MAX_TITLE_ROWS,
    CellGrid,
    count_used_cells,
    make_unique_names,
    read_cells,
)
from calibd.io.csv_writer import unescape_formula
from calibd.spectra.names import find_name, is_id_name, is_units_row
from calibd.spectra.numbers import is_missing, is_number, parse_number


class ColumnTable(Struct, frozen=True, eq=False):
    """A table of named columns.

    Attributes
    ----------
    grid : CellGrid
        The cells that the table was parsed from.
    names : tuple of str
        Unique column names; "column 1", "column 2" and so on where the header has none.
    rows : list of list of str
        The data rows, each with one cell per name.
    line_numbers : list of int
        The line of each data row.
    """

    grid: CellGrid
    names: tuple[str, ...]
    rows: list[list[str]]
    line_numbers: list[int]

    def find_column(self, name: str) -> str | None:
        """Return the column name that matches `name`, ignoring case, spacing and a unit suffix."""
        return find_name(name, self.names)

    def get_text(self, name: str) -> tuple[str, ...]:
        """Return the cells of a column as written; InputError if there is no such column."""
        match = self.find_column(name)
        if match is None:
            raise InputError(
                f"{self.grid.source}: no column {name!r}; it has {', '.join(self.names)}"
            )
        column = self.names.index(match)
        return tuple(unescape_formula(row[column]) for row in self.rows)

    def get_normalized(self, name: str) -> tuple[str, ...]:
        """Return the cells of a column, its numbers with a decimal point and without a unit."""
        return self.grid.normalize_cells(self.get_text(name))


def parse_columns(grid: CellGrid, expected_name: str | None = None) -> ColumnTable:
    """Parse a table of named columns, skipping titles, comments, units and repeated headers.

    A row that contains `expected_name` is preferred as the header.
    """
    rows = list(grid)
    header = _find_header(rows, expected_name)
    names = [] if header is None else rows[header]
    body = {
        index: row
        for index, row in enumerate(rows)
        if header is None or index > header
        if row != names and not _is_comment(row) and not is_units_row(row)
    }
    width = max(map(count_used_cells, [names, *body.values()]))
    if names:
        _check_row_widths(grid, len(names), body)
        if len(names) < width:
            names = ["", *names]
    names, *data = ((row + [""] * width)[:width] for row in (names, *body.values()))
    return ColumnTable(grid, make_unique_names(names), data, [grid.line_numbers[i] for i in body])


def read_numeric_columns(path: str | Path) -> tuple[tuple[str, ...], Floats]:
    """Read a file of numeric columns.

    Returns
    -------
    titles : tuple of str
        The lines above the numbers, with tabs between their cells.
    values : (rows, columns) array
    """
    grid = read_cells(path)
    row_count = len(grid) if grid.matrix is None else len(grid) - len(grid.matrix)
    rows = [row[: count_used_cells(row)] for row in map(grid.get_row, range(row_count))]
    if grid.matrix is not None:
        return tuple(map("\t".join, rows)), grid.matrix
    numeric = [index for index, row in enumerate(rows) if row and all(map(is_number, row))]
    if not numeric:
        raise InputError(f"{path}: no row of numbers")
    width = len(rows[numeric[len(numeric) // 2]])
    start = next(index for index in numeric if len(rows[index]) == width)
    cells = []
    for index, row in enumerate(rows[start : numeric[-1] + 1], start):
        if _is_comment(row):
            continue
        if len(row) != width or not all(map(is_number, row)):
            raise InputError(
                f"{grid.format_location(index)}: expected {width} numbers, not {row[:8]}"
            )
        cells += row
    decimal = grid.resolve_decimal(cells)
    values = np.array([parse_number(cell, decimal) for cell in cells]).reshape(-1, width)
    return tuple(map("\t".join, rows[:start])), values


def _find_header(rows: Sequence[list[str]], expected_name: str | None) -> int | None:
    """Return the index of the header: a full-width row with text above the numeric columns."""
    lower_half = rows[len(rows) // 2 :]
    width = int(np.median(list(map(count_used_cells, lower_half))))
    numeric_columns = [
        index
        for index, column in enumerate(zip_longest(*lower_half, fillvalue=""))
        if 2 * sum(map(is_number, column)) > sum(not is_missing(cell) for cell in column)
    ]
    # The number of non-empty cells of each candidate row.
    candidates: dict[int, int] = {}
    data_row_count = 0
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        filled_count = sum(map(bool, row))
        is_full = filled_count >= min(width, 2) and count_used_cells(row) >= width - 1
        # A first cell such as "Operator:" starts a metadata line.
        if not is_full or row[0].endswith(":"):
            continue
        cells = [cell for column, cell in enumerate(row) if column in numeric_columns]
        if any(map(is_number, cells)):
            data_row_count += bool(candidates)
            if data_row_count > 2:
                break
        elif not is_units_row(row) and (not cells or any(map(_is_label, cells))):
            candidates[index] = filled_count
    preferred = [i for i in candidates if expected_name and find_name(expected_name, rows[i])]
    preferred += [i for i in candidates if any(map(is_id_name, rows[i]))]
    return preferred[0] if preferred else max(candidates, key=candidates.__getitem__, default=None)


def _check_row_widths(grid: CellGrid, header_width: int, body: dict[int, list[str]]) -> None:
    """Reject a row that is wider than the header: an unquoted `10,5` is two cells.

    If every row has one extra cell, the first column holds unlabelled row names, as R writes them.
    """
    has_row_names = all(len(row) == header_width + 1 for row in body.values()) and not all(
        all(map(str.isdigit, row[-2:])) for row in body.values()
    )
    for index, row in body.items():
        if count_used_cells(row) > header_width and not has_row_names:
            raise InputError(
                f"{grid.format_location(index)}: {count_used_cells(row)} cells under a header of "
                f"{header_width}; put quotation marks around a cell that holds {grid.delimiter!r}"
            )


def _is_label(cell: str) -> bool:
    """Return whether a non-numeric cell is neither a missing value nor censored, like `<0.1`."""
    return not is_missing(cell) and cell[0] not in "<>"


def _is_comment(row: Sequence[str]) -> bool:
    """Return whether `row` is a comment or a horizontal rule."""
    return row[0].startswith("# ") or all(re.fullmatch(r"[-=_*+:]{3,}|", cell) for cell in row)
