"""Diagnostics of an instrument's channels: detector joins, unusable ends and saturation.

A window is the (start, stop) range of the channels to keep.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibd.arrays import Bools, Floats

# A join is this many times sharper than any channel within `_RADIUS`. A single hot channel
# reaches a ratio of 3, and a band narrow enough to pass has no slope left to smooth.
_JOIN_SHARPNESS_RATIO = 5.0
_RADIUS = 6
_MIN_CHANNELS = 4 * _RADIUS
# At most this fraction is trimmed from each end; a larger crop is left to the user.
_MAX_TRIM_FRACTION = 0.25
# Rounding makes a few adjacent channels equal at the top of a band.
_MIN_PLATEAU_CHANNELS = 4
# Ratios to the median noise from which a channel is noisy, and severely noisy.
HIGH_NOISE_RATIO, SEVERE_NOISE_RATIO = 6.0, 30.0
# Fourth differences are 3.4 times the second in white noise, and far less across a sharp band.
_MIN_WHITENESS_RATIO = 2.5
# Fourth differences are 6.7 times the noise, which starts to harm a transfer at about 2% of the
# standard deviation between samples.
_HARMFUL_NOISE_FRACTION = 0.13


def find_joins(spectra: Floats, positions: Floats) -> tuple[int, ...]:
    """Find the detector joins: discontinuities that all spectra share.

    At a join, the slope departs from the mean of the two adjacent slopes. This third difference
    is half as large on the adjacent channels, so they are excluded from the comparison.

    Parameters
    ----------
    spectra : (samples, channels)
    positions : (channels,)
        Slopes are taken along these, so that one wide channel is not mistaken for a join.

    Returns
    -------
    tuple of int
        The first channel after each join.
    """
    if spectra.shape[1] < _MIN_CHANNELS:
        return ()
    widths = np.abs(np.diff(positions))
    slopes = np.diff(spectra) * (np.median(widths) / widths)
    sharpness = np.abs(np.diff(slopes, 2)).mean(axis=0)
    local = sliding_window_view(np.pad(sharpness, _RADIUS, constant_values=np.inf), 2 * _RADIUS + 1)
    background = np.delete(local, np.s_[_RADIUS - 1 : _RADIUS + 2], axis=1).max(axis=1)
    background = np.maximum(background, np.median(sharpness) + 1e-9 * np.ptp(spectra))
    is_join = (sharpness > _JOIN_SHARPNESS_RATIO * background) & (sharpness == local.max(axis=1))
    return tuple((np.flatnonzero(is_join) + 2).tolist())


def find_finite_window(spectra: Floats) -> tuple[int, int]:
    """Return the window without the end channels that are NaN or infinite in most spectra."""
    finite = np.flatnonzero(np.isfinite(spectra).mean(axis=0) > 0.5).tolist()
    return (finite[0], finite[-1] + 1) if len(finite) > 1 else (0, spectra.shape[1])


def find_low_noise_window(spectra: Floats, max_noise_ratio: float) -> tuple[int, int]:
    """Return the window without ends that are clipped or exceed this ratio to the median noise."""
    if spectra.shape[1] < _MIN_CHANNELS:
        return 0, spectra.shape[1]
    noise = _estimate_noise(spectra)
    clipped_counts = ((spectra == spectra.max()) | (spectra == spectra.min())).sum(axis=0)
    is_clipped = clipped_counts > max(2, len(spectra) // 20)
    return _trim_ends(is_clipped | (noise > max_noise_ratio * np.median(noise)))


def find_secondary_window(
    secondary: Floats, secondary_positions: Floats, primary: Floats, primary_positions: Floats
) -> tuple[int, int]:
    """Return the secondary's window without the ends that are dead or noisy only on it.

    An end is noisy at `SEVERE_NOISE_RATIO`, as in a calibration, unless the primary's noise rises
    there to within `HIGH_NOISE_RATIO` of it.

    Parameters
    ----------
    secondary, primary : (spectra, channels)
        Each on its own instrument's channels; the samples need not be the same.
    secondary_positions, primary_positions : (channels,)
        In a common unit.
    """
    if min(secondary.shape[1], primary.shape[1]) < _MIN_CHANNELS:
        return 0, secondary.shape[1]
    order = primary_positions.argsort()

    def resample_primary(profile: Floats | Bools) -> Floats:
        return np.interp(secondary_positions, primary_positions[order], profile[order])

    is_bad = _find_dead_channels(secondary) & (resample_primary(_find_dead_channels(primary)) == 0)
    if len(secondary) > 1:
        noise, primary_noise = _estimate_noise(secondary), _estimate_noise(primary)
        primary_median = np.median(primary_noise)
        local_limit = HIGH_NOISE_RATIO * resample_primary(primary_noise)
        limit = np.maximum(SEVERE_NOISE_RATIO * primary_median, local_limit)
        is_white = noise > _MIN_WHITENESS_RATIO * _estimate_noise(secondary, order=2)
        is_harmful = noise > _HARMFUL_NOISE_FRACTION * np.median(secondary.std(axis=0))
        is_bad |= (noise * primary_median > np.median(noise) * limit) & is_white & is_harmful
    return _trim_ends(is_bad)


def compute_saturation_limit(spectra: Floats) -> int:
    """Return how many channels of a valid scan like `spectra` may equal its maximum."""
    tie_counts = (spectra == spectra.max(axis=1, keepdims=True)).sum(axis=1)
    return max(_MIN_PLATEAU_CHANNELS, 2 * int(np.quantile(tie_counts, 0.95, method="higher")))


def _find_dead_channels(spectra: Floats) -> Bools:
    """Flag the channels in a run of one constant value, such as the zeros that pad an export."""
    constants = np.where((spectra == spectra[0]).all(axis=0), spectra[0], np.nan)
    starts_run = np.ptp(sliding_window_view(constants, _MIN_PLATEAU_CHANNELS), axis=1) == 0
    return np.convolve(starts_run, np.ones(_MIN_PLATEAU_CHANNELS)) > 0


def _estimate_noise(spectra: Floats, order: int = 4) -> Floats:
    # High-order differences pass noise and suppress bands; the running median ignores a join.
    roughness = np.abs(np.diff(spectra - spectra.mean(axis=0), order)).mean(axis=0)
    padded = np.pad(roughness, order // 2 + _RADIUS, "edge")
    return np.median(sliding_window_view(padded, 2 * _RADIUS + 1), axis=1)


def _trim_ends(is_bad: Bools) -> tuple[int, int]:
    """Trim from each end the longest run that is mostly bad and whose innermost channel is bad."""
    ends = np.array([is_bad, is_bad[::-1]])[:, : int(_MAX_TRIM_FRACTION * len(is_bad))]
    lengths = np.arange(1, ends.shape[1] + 1)
    head, tail = (lengths * (ends & (ends.cumsum(axis=1) > lengths / 2))).max(axis=1).tolist()
    return head, len(is_bad) - tail
