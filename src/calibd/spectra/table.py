"""A table of spectra: one row per scan, on a common axis."""

from collections.abc import Mapping, Sequence
from copy import replace

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.spectra.axis import Axis
from calibd.spectra.names import find_name
from calibd.spectra.numbers import parse_number
from calibd.spectra.pulse import Measurement, PulseRecipe


class Spectra(Struct, frozen=True, eq=False):
    """Spectra with their sample ids and metadata columns.

    Attributes
    ----------
    ids : tuple of str
        One per row, as written in the source. Replicates of a sample have the same id.
    axis : Axis
    values : (rows, channels)
        NaN where a cell was empty.
    unit : str
        One of `calibd.spectra.units.SIGNAL_UNITS`, or "" if the source does not specify one.
    columns : mapping of str to tuple of str
        Lab values and other metadata by column name, as text. Numbers use a decimal point.
    source : str
        The file name, for error messages.
    notes : tuple of str
        What the reader detected or assumed, which `calibd inspect` prints.
    pulses : tuple of Measurement
        For spectra computed from THz pulses, the measurement behind each row; otherwise empty.
    recipe : PulseRecipe or None
        How `values` was computed from `pulses`.
    """

    ids: tuple[str, ...]
    axis: Axis
    values: Floats
    unit: str = ""
    columns: Mapping[str, tuple[str, ...]] = {}
    source: str = "spectra"
    notes: tuple[str, ...] = ()
    pulses: tuple[Measurement, ...] = ()
    recipe: PulseRecipe | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Sequence[int] | Ints) -> Spectra:
        """Select rows by index, in the given order, as `numpy.take` does."""
        ids = tuple(self.ids[row] for row in rows)
        values = self.values[np.asarray(rows, dtype=np.intp)]
        columns = {name: tuple(cells[row] for row in rows) for name, cells in self.columns.items()}
        pulses = tuple(self.pulses[row] for row in rows) if self.pulses else ()
        return replace(self, ids=ids, values=values, columns=columns, pulses=pulses)

    def get_text(self, name: str) -> tuple[str, ...]:
        """Return the cells of a metadata column.

        Parameters
        ----------
        name : str
            Matched regardless of case, spacing and a unit in brackets.

        Raises
        ------
        InputError
            If no column matches.
        """
        column = find_name(name, self.columns)
        if column is None:
            names = ", ".join(self.columns) or "none"
            raise InputError(f"{self.source}: no column {name!r}; besides the channels: {names}")
        return self.columns[column]

    def get_numbers(self, name: str) -> Floats:
        """Parse the column that `get_text` returns.

        Returns
        -------
        numbers : (rows,)
            NaN for a cell that is not a number, such as `<0.1`.
        """
        return np.array([parse_number(cell) for cell in self.get_text(name)])
