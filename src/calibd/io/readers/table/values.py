"""Parsing of the numeric block of a table, which is nearly all of its bytes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from typing import NoReturn

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.io.cells import CellGrid
from calibd.io.delimited import parse_numeric_lines
from calibd.spectra.names import is_id_name, is_units_row
from calibd.spectra.numbers import is_missing, is_number, parse_number

# 1 GiB of float64: more than a file within the size limit holds, unless its cells are empty.
MAX_VALUES = 2**27
# Enough rows to amortize a call of NumPy's parser, and few enough to stay in the CPU cache.
_BATCH_SIZE = 32


class ValueBlock(Struct, eq=False):
    """The numeric block of a table.

    Attributes
    ----------
    values : (len(rows), value columns) array
    rows : list of int
        The grid row of each row of `values`.
    metadata : list of list of str
        For each of `rows`, its cells outside the value columns.
    skipped_rows : list of int
        The grid rows that hold no values.
    """

    values: Floats
    rows: list[int] = []
    metadata: list[list[str]] = []
    skipped_rows: list[int] = []


def parse_block(grid: CellGrid, rows: range, columns: Sequence[int], width: int) -> ValueBlock:
    """Parse the value `columns` of `rows`, each of which must have `width` cells.

    An empty cell or `NA` is NaN. A row without any number is skipped as a comment, unless it has a
    cell for every column and all its values are missing.
    """
    if len(rows) * len(columns) > MAX_VALUES:
        raise InputError(
            f"{grid.source}: {len(rows):,} by {len(columns):,} values is more than the limit of "
            f"{MAX_VALUES:,}; split the file"
        )
    parser = _BlockParser(grid, rows, columns, width)
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        if not parser.parse_fast(batch):
            for row in batch:
                if not parser.parse_fast([row]):
                    parser.parse_cells(row)
    block = parser.block
    block.values = block.values[: len(block.rows)]
    return block


def reject_cell(grid: CellGrid, row: int, column: int, text: str) -> NoReturn:
    """Raise the InputError for non-numeric `text` among the values."""
    raise InputError(
        f"{grid.format_location(row)}, column {column + 1}: {text[:40]!r} is not a number; "
        "correct it, or leave the cell empty"
    )


class _BlockParser:
    """Appends rows to `block`, whose `values` are allocated once."""

    def __init__(self, grid: CellGrid, rows: range, columns: Sequence[int], width: int) -> None:
        self.block = ValueBlock(np.empty((len(rows), len(columns))))
        self._grid, self._columns, self._width = grid, columns, width
        self._metadata_columns = sorted(set(range(width)) - set(columns))
        sample = (grid.get_row(rows[i], columns[-1] + 1) for i in {0, len(rows) // 2} if rows)
        self._decimal = grid.resolve_decimal([cell for row in sample for cell in row[columns[0] :]])

    def parse_fast(self, rows: Sequence[int]) -> bool:
        """Parse `rows` without splitting their values; False if any row needs `parse_cells`."""
        lines, metadata = zip(*map(self._split_line, rows), strict=True)
        values = parse_numeric_lines(lines, len(self._columns), self._grid.delimiter, self._decimal)
        if values is not None:
            self._append_rows(rows, values, metadata)
        return values is not None

    def parse_cells(self, row: int) -> None:
        """Parse one row cell by cell, accepting missing values and every spelling of a number."""
        cells = self._grid.get_row(row)
        texts = [cells[column] for column in self._columns if column < len(cells)]
        is_complete = len(texts) == len(self._columns)
        if not any(map(is_number, texts)) and not (is_complete and _is_empty_scan(cells, texts)):
            self.block.skipped_rows.append(row)
            return
        if not is_complete or any(cells[self._width :]):
            hint = "does a cell hold the separator?" if is_complete else "is the file incomplete?"
            raise InputError(
                f"{self._grid.format_location(row)}: {len(cells)} cells where the others have "
                f"{self._width}; {hint}"
            )
        metadata = [cells[i] if i < len(cells) else "" for i in self._metadata_columns]
        self._append_rows([row], np.array(self._parse_values(row, texts)), [metadata])

    def _append_rows(
        self, rows: Sequence[int], values: Floats, metadata: Sequence[list[str]]
    ) -> None:
        start = len(self.block.rows)
        self.block.values[start : start + len(rows)] = values
        self.block.rows += rows
        self.block.metadata += metadata

    def _split_line(self, row: int) -> tuple[str, list[str]]:
        """Split a row into the text of its values ("" if not contiguous) and its other cells."""
        cells, remainder = self._grid.raw_rows[row]
        delimiter, start, stop = self._grid.delimiter, self._columns[0], self._columns[-1] + 1
        if remainder is None or len(cells) > start or stop - start != len(self._columns):
            return "", []
        *leading, text = remainder.split(delimiter, start - len(cells))
        text, *trailing = text.rsplit(delimiter, self._width - stop)
        metadata = [cell.strip() for cell in (*cells, *leading, *trailing)]
        if len(metadata) != len(self._metadata_columns):
            return "", []
        return text if trailing else text.rstrip(delimiter + " \n"), metadata

    def _parse_values(self, row: int, texts: list[str]) -> list[float]:
        joined = "\n".join(texts)
        # `float` is faster, but would misread the other separator, and accepts underscores.
        if ("," if self._decimal == "." else ".") not in joined and "_" not in joined:
            with suppress(ValueError):
                return [math.nan if t in ("", "NA") else float(t.replace(",", ".")) for t in texts]
        normalized = self._grid.normalize_cells(texts, self._decimal)
        for column, text in zip(self._columns, normalized, strict=True):
            if not is_number(text) and not is_missing(text):
                reject_cell(self._grid, row, column, text)
        return list(map(parse_number, normalized))


def _is_empty_scan(cells: list[str], texts: list[str]) -> bool:
    """Return whether a row is a sample without values, not units, a rule or a padded comment."""
    if not all(map(is_missing, texts)) or is_units_row(cells) or "---" in texts:
        return False
    # Under a two-level header, pandas writes the name of the index in a row of its own.
    return any(cells[1:]) or not (is_id_name(cells[0]) or any(char in cells[0] for char in " :#"))
