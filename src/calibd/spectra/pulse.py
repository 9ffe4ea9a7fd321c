"""THz time-domain pulses, and the recipe by which a model converts them to spectra."""

from enum import StrEnum, auto

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.spectra.axis import MAX_CHANNELS, Axis

# A shorter trace cannot hold a pulse and the baseline on both sides of it.
MIN_POINTS = 32
PS_PER_UNIT = {"ps": 1.0, "fs": 1e-3, "ns": 1e3, "s": 1e12}
# A THz trace spans 1 ps to 10 ns, so times without a unit that span less than this are in seconds.
_MAX_SPAN_SECONDS = 1e-6


class Quantity(StrEnum):
    """What a spectrum computed from pulses holds. The values are stored in model files.

    Only `ABSORPTION` is corrected for Fabry–Pérot echoes. In a film that correction converts delay
    drift into an error of α, so a classifier is more accurate with the fringes left in.
    """

    OPTICS = auto()
    TRANSMISSION = auto()
    ABSORPTION = auto()
    ABSORBANCE = auto()


# The label of each segment of such a spectrum.
QUANTITY_NAMES = {
    Quantity.OPTICS: ("refractive index n", "α (1/cm)"),
    Quantity.TRANSMISSION: ("delay (ps)", "absorbance"),
    Quantity.ABSORPTION: ("α (1/cm)",),
    Quantity.ABSORBANCE: ("absorbance",),
}


class Pulse(Struct, frozen=True, eq=False):
    """A time-domain trace of the electric field.

    Attributes
    ----------
    time_ps : (points,)
        Strictly ascending.
    signal : (points,)
        In arbitrary units.
    """

    time_ps: Floats
    signal: Floats

    @classmethod
    def from_values(cls, time: ArrayLike, signal: ArrayLike, time_unit: str = "") -> Pulse:
        """Validate a trace, and convert its times to ascending picoseconds.

        Parameters
        ----------
        time, signal : (points,)
        time_unit : str
            A key of `PS_PER_UNIT`. By default "ps", or "s" if the times span less than 1e-6.

        Raises
        ------
        InputError
            If the lengths differ or are out of range, or the times are not strictly monotonic.
        """
        times, field = np.asarray(time, dtype=np.float64), np.asarray(signal, dtype=np.float64)
        if times.shape != field.shape or times.ndim != 1:
            raise InputError(f"the pulse has {field.size} values, but {times.size} times")
        if not MIN_POINTS <= times.size <= MAX_CHANNELS:
            raise InputError(
                f"the pulse has {times.size:,} points; expected {MIN_POINTS} to {MAX_CHANNELS:,}"
            )
        if times[0] > times[-1]:
            times, field = times[::-1], field[::-1]
        if not (np.isfinite(times[[0, -1]]).all() and (times[1:] > times[:-1]).all()):
            raise InputError("the pulse's times must be numbers that only rise or only fall")
        unit = time_unit or ("s" if times[-1] - times[0] < _MAX_SPAN_SECONDS else "ps")
        return cls(times * PS_PER_UNIT[unit], field)


class Measurement(Struct, frozen=True, eq=False):
    """A transmission measurement of one sample.

    Attributes
    ----------
    sample : Pulse
        The pulse through the sample.
    reference : Pulse
        The pulse through the empty beam, with the same time origin. Measurements that refer to the
        same object are processed as a batch.
    thickness_mm : float or None
        Required for the refractive index and the absorption coefficient.
    """

    sample: Pulse
    reference: Pulse
    thickness_mm: float | None = None


class PulseRecipe(Struct, frozen=True, eq=False):
    """The parameters with which a model converts raw pulses to its input spectra.

    The field names are keys of the model file, and are hashed into the model id.

    Attributes
    ----------
    frequency_thz : (frequencies,)
        Evenly spaced. The spectral resolution is two steps.
    quantity : Quantity
    time_ps : (points,)
        The default time axis, for a pulse that is sent without one.
    """

    frequency_thz: Floats
    quantity: Quantity
    time_ps: Floats

    @property
    def needs_thickness(self) -> bool:
        """Whether the spectrum depends on the sample's thickness."""
        return self.quantity in (Quantity.OPTICS, Quantity.ABSORPTION)

    @property
    def has_phase(self) -> bool:
        """Whether the spectrum includes a segment derived from the phase: n or the delay."""
        return self.quantity in (Quantity.OPTICS, Quantity.TRANSMISSION)

    @property
    def axis(self) -> Axis:
        """The axis of the spectra. The phase segment is mirrored to the negative frequencies."""
        f = self.frequency_thz
        if self.has_phase:
            return Axis(np.concatenate([-f[::-1], f]), "THz", (f.size,))
        return Axis(f, "THz")
