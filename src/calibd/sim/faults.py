"""Instrument faults, and sample changes that resemble them.

Each function returns a `Fault`, which maps (scans, channels) absorbance spectra, simulated or
measured, to distorted ones. In the formulas, u runs from −1 to 1 along the axis.
"""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from calibd.arrays import Floats

type Fault = Callable[[Floats], Floats]

# A new lamp's filament and envelope add a few broad ripples, with these periods per axis length.
_LAMP_HARMONICS = np.arange(3, 10)


def shift_axis(channels: float, stretch: float = 0.0) -> Fault:
    """Move every band towards the end of the axis by `channels` + `stretch`·u channels."""
    return lambda spectra: _shift_channels(spectra, channels + stretch * _make_ramp(spectra))


def add_baseline(offset: float = 0.0, slope: float = 0.0, curve: float = 0.0) -> Fault:
    """Add `offset` + `slope`·u + `curve`·u², in absorbance."""
    return lambda spectra: spectra + np.polyval([curve, slope, offset], _make_ramp(spectra))


def scale_gain(factor: float, tilt: float = 0.0) -> Fault:
    """Multiply by `factor` + `tilt`·u."""
    return lambda spectra: spectra * (factor + tilt * _make_ramp(spectra))


def broaden_bands(channels: float) -> Fault:
    """Convolve with a Gaussian whose standard deviation is `channels`."""
    return lambda spectra: gaussian_filter1d(spectra, channels, axis=1, mode="nearest")


def change_lamp(rms: float = 0.01, seed: int = 0) -> Fault:
    """Add a random ripple of about `rms` in absorbance, and multiply by 1 + `rms`·u."""
    rng, count = np.random.default_rng(seed), _LAMP_HARMONICS.size
    phases = rng.uniform(0, 2 * np.pi, count)
    amplitudes = rng.uniform(0.5, 1.5, count) * rms * np.sqrt(2 / count)

    def apply_fault(spectra: Floats) -> Floats:
        harmonics = np.cos(np.pi * _make_ramp(spectra)[:, None] * _LAMP_HARMONICS + phases)
        return scale_gain(1.0, rms)(spectra) + harmonics @ amplitudes

    return apply_fault


def shift_band(positions: Floats, center: float, width: float, distance: float) -> Fault:
    """Move one band, as a change of sample temperature moves a water band.

    Parameters
    ----------
    positions : (channels,)
        The axis, in whose unit the other arguments are.
    center, width : float
        The mean and the standard deviation of the Gaussian profile of the shift.
    distance : float
        The shift at `center`.
    """
    shifts = distance * np.exp(-0.5 * ((positions - center) / width) ** 2) / np.gradient(positions)
    return lambda spectra: _shift_channels(spectra, shifts)


def _make_ramp(spectra: Floats) -> Floats:
    return np.linspace(-1.0, 1.0, spectra.shape[1])


def _shift_channels(spectra: Floats, shifts: Floats) -> Floats:
    channels = np.arange(spectra.shape[1])
    return CubicSpline(channels, spectra, axis=1, bc_type="natural")(channels - shifts)
