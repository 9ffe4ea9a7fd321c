"""Parsing of numbers in the locale-specific forms that spreadsheets and users write."""

import math
import re
import unicodedata
from collections.abc import Iterable

from calibd.errors import InputError

_DIGIT_GROUP_SPACE = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
# By decimal separator. The other one of "." and "," may group thousands.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\{group}\d{{3}})+)(?:\{decimal}\d*)?|\{decimal}\d+)"
        r"(?:[eE][+-]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_MISSING = re.compile(r"|-+|\?|\.|[+-]?(?:nan|inf|infinity)|n[./]?[ad]\.?|null|none|#.+", re.I)


class AmbiguousDecimalError(InputError):
    """A `cell` such as `1,250`, in a `source` whose other numbers show no decimal separator."""

    def __init__(self, source: str, cell: str) -> None:
        super().__init__(
            f"{source}: {cell!r} may have a decimal comma or a thousands separator; "
            "give --decimal comma or --decimal point"
        )


def parse_number(cell: str, decimal: str = ".") -> float:
    """Parse `cell` with the decimal separator `decimal`; NaN unless it is a finite number."""
    value = float(normalize_number(cell, decimal) or "nan")
    return value if math.isfinite(value) else math.nan


def normalize_number(cell: str, decimal: str) -> str | None:
    """Rewrite `cell` with a decimal point and no digit grouping; None if it is not a number."""
    if not _NUMBER_PATTERNS[decimal].fullmatch(cell) or not cell.isascii():
        cell = _normalize_typography(cell)
        if not _NUMBER_PATTERNS[decimal].fullmatch(cell):
            return None
    return cell.replace("," if decimal == "." else ".", "").replace(",", ".")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator."""
    return bool(normalize_number(cell, ".") or normalize_number(cell, ","))


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker, such as `NA` or `#DIV/0!`."""
    return bool(_MISSING.fullmatch(cell))


def detect_decimal_separator(cells: Iterable[str]) -> str | None:
    """Return the decimal separator of the first unambiguous cell: `0,125`, but not `1,250`."""
    for cell in cells:
        if "." in cell or "," in cell:
            valid = [decimal for decimal in ".," if normalize_number(cell, decimal)]
            if len(valid) == 1:
                return valid[0]
    return None


def _normalize_typography(cell: str) -> str:
    """Convert typographic digits, spaces and signs to ASCII; `(5)` and `5-` become `-5`."""
    cell = unicodedata.normalize("NFKC", cell).strip().replace("−", "-").replace("–", "-")
    cell = _DIGIT_GROUP_SPACE.sub("", cell)
    if cell[:1] == "(" and cell[-1:] == ")":
        return "-" + cell[1:-1]
    return "-" + cell[:-1] if cell[-1:] == "-" else cell
