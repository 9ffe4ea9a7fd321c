"""The cells of a delimited text file or a worksheet, before any column has a meaning."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.io.csv_writer import unescape_formula
from calibd.io.delimited import RawRow, parse_numeric_lines, sample_indices, split_rows
from calibd.io.files import check_file_size, guard_extra, read_file_header, read_text_lines
from calibd.spectra.numbers import (
    AmbiguousDecimalError,
    detect_decimal_separator,
    is_number,
    normalize_number,
    parse_number,
)

# Titles and instrument settings above a table take up to about a hundred lines.
MAX_TITLE_ROWS = 200
# Wider tables are parsed in batches of rows, which is as fast and needs no second copy.
_MAX_MATRIX_WIDTH = 64
_NORMALIZED_COLUMN = re.compile(r"[0-9A-Za-z.\n]*")
_NUMBER_WITH_UNIT = re.compile(r"(.*\d)(\s*%|\s+[^\W\d][^\s\d]{0,7}|\s*°C)")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# ZIP and OLE2. The suffix is not enough: instruments also write text files with those suffixes.
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


@dataclass(eq=False)
class CellGrid:
    """The non-empty rows of a table. Iteration yields each as a list of stripped cells.

    Attributes
    ----------
    source : str
        The file name, for messages.
    raw_rows : list of RawRow
    line_numbers : list of int
        The line or worksheet row of each row, from 1.
    delimiter : str
    declared_decimal : str or None
        The decimal separator that the user gave, or that the workbook implies.
    notes : tuple of str
        For a workbook, the name of the sheet, as `inspect` shows it.
    """

    source: str
    raw_rows: list[RawRow]
    line_numbers: list[int]
    delimiter: str = "\t"
    declared_decimal: str | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.raw_rows)

    def __iter__(self) -> Iterator[list[str]]:
        return map(self.get_row, range(len(self)))

    def get_row(self, row: int, limit: int | None = None) -> list[str]:
        """Return the cells of a row, or only its first `limit`."""
        cells, remainder = self.raw_rows[row]
        if remainder is not None:
            cells = cells + remainder.split(self.delimiter, -1 if limit is None else limit)
        return list(map(str.strip, cells[:limit]))

    def get_width(self, row: int) -> int:
        """Count the cells of a row up to its last non-empty one, without splitting it."""
        cells, remainder = self.raw_rows[row]
        text = (remainder or "").rstrip(self.delimiter + " \n")
        return len(cells) + text.count(self.delimiter) + 1 if text else count_used_cells(cells)

    def format_location(self, row: int) -> str:
        """Format the location of a row for messages: "lab.csv, line 7"."""
        return f"{self.source}, line {self.line_numbers[row]}"

    @cached_property
    def sampled_rows(self) -> list[int]:
        """Indices of rows spread evenly over the table."""
        return sample_indices(len(self))

    @cached_property
    def decimal(self) -> str | None:
        """The declared decimal separator, else that of the last unambiguous sampled number."""
        rows = (reversed(self.get_row(row)) for row in reversed(self.sampled_rows))
        return self.declared_decimal or detect_decimal_separator(chain.from_iterable(rows))

    def resolve_decimal(self, cells: Sequence[str]) -> str:
        """Return the decimal separator of `cells`, or of the table if they do not show one."""
        if decimal := self.declared_decimal or detect_decimal_separator(cells) or self.decimal:
            return decimal
        ambiguous = next((cell for cell in cells if "," in cell and is_number(cell)), None)
        if ambiguous and self.delimiter != ";":
            raise AmbiguousDecimalError(self.source, ambiguous)
        return "," if ambiguous else "."

    def parse_cell(self, cell: str) -> float:
        """Parse `cell` with the table's decimal separator; NaN if it is not a number."""
        return parse_number(cell, self.decimal or ".")

    @cached_property
    def matrix(self) -> Floats | None:
        """The last rows as (rows, columns), if they are most of a narrow table and all numeric."""
        width = len(self.get_row(-1))
        if not 2 <= width <= _MAX_MATRIX_WIDTH:
            return None
        for start in range(min(len(self) // 2, MAX_TITLE_ROWS)):
            row = self.get_row(start)
            if len(row) == width and is_number(row[0]):
                lines = ["" if cells else text or "" for cells, text in self.raw_rows[start:]]
                return parse_numeric_lines(lines, width, self.delimiter, self.decimal or ".")
        return None

    def normalize_cells(self, cells: Sequence[str], decimal: str | None = None) -> tuple[str, ...]:
        """Normalize one column or row of `cells`, whose decimal separator is `decimal`.

        Numbers get a decimal point, and lose a unit that they all share. Text is unescaped and
        converted to NFC.
        """
        is_simple = decimal != "," and _NORMALIZED_COLUMN.fullmatch("\n".join(cells))
        if is_simple and (decimal or self.resolve_decimal(cells)) == ".":
            return tuple(cells)
        matches = list(map(_NUMBER_WITH_UNIT.fullmatch, cells))
        numbers = cells
        if len({match[2].strip() for match in matches if match and is_number(match[1])}) == 1:
            numbers = [m[1] if m else cell for m, cell in zip(matches, cells, strict=True)]
        decimal = decimal or self.resolve_decimal(numbers)
        return tuple(
            normalize_number(number, decimal)
            # One value may be typed with the other separator: `10,5` among many like `9.8`.
            or normalize_number(number, "," if decimal == "." else ".")
            or normalize("NFC", unescape_formula(cell))
            for number, cell in zip(numbers, cells, strict=True)
        )


def read_cells(path: str | Path, *, decimal: str | None = None) -> CellGrid:
    """Read a text file, or the only sheet of a workbook that holds a table."""
    grids = read_sheets(path, decimal=decimal)
    check_single_sheet(grids)
    return grids[0]


def read_sheets(
    path: str | Path, *, sheet: str | None = None, decimal: str | None = None
) -> list[CellGrid]:
    """Read a text file, or each sheet of a workbook that holds a table.

    Parameters
    ----------
    sheet : str, optional
        The only sheet to read.
    decimal : {".", ","}, optional
        The decimal separator of numbers stored as text. Detected by default.

    Returns
    -------
    list of CellGrid
        At least one: the longest sheet, if none has two rows and two columns.
    """
    path = Path(path)
    check_file_size(path)
    has_workbook_suffix = path.suffix.lower() in _WORKBOOK_SUFFIXES
    if has_workbook_suffix and read_file_header(path).startswith(_WORKBOOK_SIGNATURES):
        grids = _read_workbook(path, sheet, decimal)
    else:
        grids = [CellGrid(str(path), *split_rows(str(path), read_text_lines(path)), decimal)]
    if not any(grids):
        raise InputError(f"{path}: the file is empty")
    tables = [grid for grid in grids if len(grid) > 1 and len(grid.get_row(-1)) > 1]
    return tables or [max(grids, key=len)]


def check_single_sheet(grids: Sequence[CellGrid], option: str = "--sheet") -> None:
    """Raise InputError if there are several `grids`, naming the `option` that selects one."""
    if len(grids) > 1:
        names = " and ".join(grid.notes[0] for grid in grids)
        raise InputError(
            f"{grids[0].source}: {names} each hold a table; choose one with {option} NAME"
        )


def count_used_cells(row: Sequence[str]) -> int:
    """Count the cells of `row` up to its last non-empty one."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1]), 0)


def make_unique_names(labels: Sequence[str]) -> tuple[str, ...]:
    """Name every column: "column 3" for an empty label, and "oil (2)" for a second "oil"."""
    names: dict[str, None] = {}
    for position, label in enumerate(labels, 1):
        name = base = " ".join(unescape_formula(label).split()) or f"column {position}"
        occurrence = 1
        while name in names:
            occurrence += 1
            name = f"{base} ({occurrence})"
        names[name] = None
    return tuple(names)


def is_row_counter(cells: Sequence[str]) -> bool:
    """Return whether `cells` are consecutive integers from 0 or from 1."""
    start = 0 if cells and cells[0] == "0" else 1
    return all(cell == str(row) for row, cell in enumerate(cells, start))


def _read_workbook(path: Path, sheet: str | None, decimal: str | None) -> list[CellGrid]:
    with guard_extra("excel", path, "a workbook"):
        from python_calamine import CalamineWorkbook

        with CalamineWorkbook.from_path(path) as workbook:
            names = workbook.sheet_names
            if sheet is not None and sheet not in names:
                raise InputError(f"{path}: no sheet {sheet!r}; it has {', '.join(names)}")
            sheets = {
                name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in (names if sheet is None else [sheet])
            }
    return [_convert_sheet(str(path), name, values, decimal) for name, values in sheets.items()]


def _convert_sheet(
    source: str, name: str, values: Sequence[Sequence[object]], decimal: str | None
) -> CellGrid:
    rows = [list(map(_format_cell, row)) for row in values]
    if any(type(value) is float and value % 1 for row in values for value in row):
        # Floats are formatted with a point, which says nothing about text cells such as `10,250`.
        if texts := [cell for row in rows for cell in row if "," in cell and is_number(cell)]:
            decimal = decimal or detect_decimal_separator(texts)
            if decimal is None:
                raise AmbiguousDecimalError(source, texts[0])
            normalized = {cell: normalize_number(cell, decimal) or cell for cell in texts}
            rows = [[normalized.get(cell, cell) for cell in row] for row in rows]
        decimal = "."
    line_numbers = [number for number, row in enumerate(rows, 1) if any(map(str.strip, row))]
    raw_rows: list[RawRow] = [(rows[number - 1], None) for number in line_numbers]
    return CellGrid(source, raw_rows, line_numbers, "\t", decimal, (f"sheet {name!r}",))


def _format_cell(value: object) -> str:
    """Format integral floats as integers, since a workbook stores the id 7 as 7.0."""
    return f"{value:.0f}" if type(value) is float and value.is_integer() else str(value)
