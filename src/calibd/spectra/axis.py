"""The spectral axis: channel positions, their unit and the detector joins."""

from itertools import pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from calibd.arrays import Floats
from calibd.errors import InputError

# Several times the length of the longest real spectra (high-resolution FT-IR: about 30,000).
MAX_CHANNELS = 131_072

_NM_PER_UNIT = {"nm": 1.0, "um": 1e3}
# The product of a wavelength in nm and its value in a reciprocal unit. For THz, the speed of light.
_NM_TIMES_UNIT = {"cm-1": 1e7, "THz": 299_792.458}
# (min start, min end, max end) of a real instrument's axis in each unit. UV-Vis-NIR instruments
# end at 3300 nm; instruments for longer wavelengths report µm or cm⁻¹.
_PLAUSIBLE_RANGES = {
    "nm": (150.0, 200.0, 3400.0),
    "cm-1": (-np.inf, 50.0, 60_000.0),
    "um": (0.15, 0.2, 50.0),
    "THz": (-np.inf, 0.0, 50.0),
}
_UNIT_ALIASES = {
    **{unit.lower(): unit for unit in ("", "nm", "THz", "ps")},
    **dict.fromkeys(("um", "µm", "μm"), "um"),
    **dict.fromkeys(("cm-1", "cm^-1", "cm⁻¹", "1/cm", "cm−1"), "cm-1"),
}
# Two axes are equal if no position differs by more than this fraction of the smallest step.
_POSITION_TOLERANCE = 1e-4


def parse_axis_unit(text: str) -> str:
    """Return the canonical spelling of an axis unit, or "" for an unspecified one.

    Raises
    ------
    InputError
        If `text` is no known unit.
    """
    if (unit := _UNIT_ALIASES.get(text.strip().lower())) is None:
        raise InputError(f"unknown axis unit {text!r}; use nm, um, cm-1 or THz")
    return unit


class Axis(Struct, frozen=True, eq=False):
    """The position of each channel of a spectrum.

    The constructor does not validate: use `from_values` for external input. The field names are
    keys of the model file, and are hashed into the model id.

    Attributes
    ----------
    values : (channels,)
        Strictly ascending or strictly descending.
    unit : str
        "nm", "um", "cm-1", "THz", "ps", or "" if the source does not specify one.
    joins : tuple of int
        The index of the first channel of each detector but the first. Smoothing and
        interpolation never cross a join.
    """

    values: Floats
    unit: str = ""
    joins: tuple[int, ...] = ()

    @classmethod
    def from_values(cls, values: ArrayLike, unit: str = "") -> Axis:
        """Validate channel positions and their unit.

        Parameters
        ----------
        values : (channels,)
        unit : str
            Any spelling that `parse_axis_unit` accepts.

        Raises
        ------
        InputError
            Unless `values` holds 2 to `MAX_CHANNELS` finite, strictly monotonic numbers.
        """
        positions = np.asarray(values, dtype=np.float64)
        if positions.ndim != 1 or not 2 <= positions.size <= MAX_CHANNELS:
            raise InputError(
                f"an axis needs 2 to {MAX_CHANNELS:,} numbers in a row, not shape {positions.shape}"
            )
        if not np.isfinite(positions).all():
            raise InputError("the axis holds a value that is not a finite number")
        left, right = positions[:-1], positions[1:]
        # The majority of the steps sets the direction, so that the error names the exception.
        is_ascending = 2 * np.sum(right > left) >= left.size
        violations = right <= left if is_ascending else right >= left
        if violations.any():
            index = int(violations.argmax())
            raise InputError(
                f"the axis must only rise or only fall, but {right[index]:g} follows "
                f"{left[index]:g} (channel {index + 2})"
            )
        return cls(positions, parse_axis_unit(unit))

    def __len__(self) -> int:
        return self.values.size

    def __str__(self) -> str:
        return f"{len(self)} channels ({self.span})"

    @property
    def span(self) -> str:
        """The range as text, such as "1100–2498 nm"."""
        return f"{self.values.min():g}–{self.values.max():g} {self.unit}".rstrip()

    def to_unit(self, unit: str) -> Axis:
        """Convert the positions to `unit`. If either unit is "", it is assumed to equal the other.

        Raises
        ------
        InputError
            For a conversion between time (ps) and a spectral unit.
        """
        if not unit or not self.unit or unit == self.unit:
            return Axis(self.values, unit or self.unit, self.joins)
        if "ps" in (unit, self.unit):
            raise InputError(f"an axis in {self.unit} cannot be converted to {unit}")
        with np.errstate(divide="ignore"):
            if self.unit in _NM_PER_UNIT:
                nm = self.values * _NM_PER_UNIT[self.unit]
            else:
                nm = _NM_TIMES_UNIT[self.unit] / self.values
            values = nm / _NM_PER_UNIT[unit] if unit in _NM_PER_UNIT else _NM_TIMES_UNIT[unit] / nm
        return Axis(values, unit, self.joins)

    def infer_units(self) -> list[str]:
        """List the units in which the positions are plausible; only `unit`, if it is specified."""
        if self.unit:
            return [self.unit]
        return [
            unit
            for unit, (min_start, min_end, max_end) in _PLAUSIBLE_RANGES.items()
            if self.values.min() >= min_start and min_end <= self.values.max() <= max_end
        ]

    def slice_channels(self, start: int, stop: int) -> Axis:
        """Return the axis of the channels `start:stop`, with the joins inside that range."""
        joins = tuple(join - start for join in self.joins if start < join < stop)
        return Axis(self.values[start:stop], self.unit, joins)

    def get_segments(self) -> list[slice]:
        """Return the channel slice of each detector."""
        return [slice(*bounds) for bounds in pairwise((0, *self.joins, len(self)))]

    def is_close(self, other: Axis) -> bool:
        """Test whether `other` has the same positions in the same order, after unit conversion."""
        units = {self.unit, other.unit} - {""}
        if len(self) != len(other) or ("ps" in units and len(units) > 1):
            return False
        max_difference = np.abs(other.to_unit(self.unit).values - self.values).max()
        return bool(max_difference <= _POSITION_TOLERANCE * np.abs(np.diff(self.values)).min())
