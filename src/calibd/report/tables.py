"""A table that is formatted for a terminal or for a report."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct

# Numbers that need more decimals or trailing zeros than this get scientific notation.
_MAX_DECIMALS = 6

type Cell = str | int | float


class PercentCell(float):
    """A fraction that is formatted as a percentage."""


class LabCell(float):
    """A lab value, which keeps up to six significant digits."""


class MixedUnitCell(float):
    """A number that gets three significant digits by itself, as its column mixes units."""


class Table(Struct, frozen=True):
    """Rows of cells under a header. `str` gives aligned text.

    Attributes
    ----------
    highlighted : sequence of int
        The indices of the rows that a report shades.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    highlighted: Sequence[int] = ()

    @property
    def numeric_columns(self) -> list[bool]:
        """Whether each column holds a number, and so is right-aligned."""
        indices = range(len(self.header))
        return [any(not isinstance(row[i], str) for row in self.rows) for i in indices]

    def format_rows(self) -> list[tuple[str, ...]]:
        """Return `rows` with every cell formatted as text."""
        return list(zip(*map(_format_column, zip(*self.rows, strict=True)), strict=True))

    def __str__(self) -> str:
        rows = [self.header, *self.format_rows()]
        specs = [
            f"{'>' if is_numeric else '<'}{max(len(row[i]) for row in rows)}"
            for i, is_numeric in enumerate(self.numeric_columns)
        ]
        lines = ["  ".join(map(format, row, specs, strict=True)).rstrip() for row in rows]
        return "\n".join([self.caption, *lines] if self.caption else lines)


def _format_column(cells: Sequence[Cell]) -> list[str]:
    """Format a column, with the decimals that give its median magnitude three digits."""
    sizes = [abs(cell) for cell in cells if isinstance(cell, float) and 0 < abs(cell) < math.inf]
    default_spec = _choose_format(statistics.median_high(sizes) if sizes else 0.0)

    def format_cell(cell: Cell) -> str:
        if not isinstance(cell, float):
            return str(cell)
        specs = {PercentCell: "z.1%", LabCell: ".6g", MixedUnitCell: _choose_format(abs(cell))}
        return "-" if math.isnan(cell) else format(cell, specs.get(type(cell), default_spec))

    return [format_cell(cell) for cell in cells]


def _choose_format(magnitude: float) -> str:
    """Return the format specification that shows three significant digits of `magnitude`."""
    decimals = 2 - math.floor(math.log10(magnitude)) if 0 < magnitude < math.inf else 0
    return ".2e" if abs(decimals) > _MAX_DECIMALS else f"z,.{max(decimals, 0)}f"
