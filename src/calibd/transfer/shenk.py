"""Shenk–Westerhaus standardisation."""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial import Polynomial

from calibd.arrays import Floats
from calibd.model.steps import Banded, Step
from calibd.transfer.algebra import correlate_band, divide_or_zero, fit_lines
from calibd.transfer.axes import get_detector_bounds
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import FAST_FOLD_COUNT, Loss, cross_validate_maps, find_best_index

_HALF_WINDOW_GRID = (0, 2, 5, 12)
_SHIFT_DEGREE = 2


class Shenk(SpectralMap):
    """Correct the wavelength scale, then the slope and intercept of each channel.

    A primary channel's position on the secondary is the vertex of a parabola through its
    correlations with the neighbouring secondary channels. A quadratic along the axis smooths
    these positions.

    Parameters
    ----------
    half_window : int, optional
        The search radius in channels; 0 leaves the wavelength scale unchanged. By default it is
        cross-validated.

    Attributes
    ----------
    half_window_ : int
        The value in effect.
    shift_ : (channels,)
        Each primary channel's position on the secondary, minus its own index.

    References
    ----------
    Shenk and Westerhaus, Crop Science 31, 1991.
    """

    min_standards = 3
    _minimums = (("half_window", 0),)

    def __init__(self, half_window: int | None = None) -> None:
        self.half_window = half_window

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        def map_candidates(xs: Floats, xp: Floats, scans: Floats) -> Iterator[Floats]:
            for radius in _HALF_WINDOW_GRID:
                yield self._fit_step(xs, xp, _estimate_shift(xs, xp, radius))(scans)

        radius = self.half_window
        if radius is None:
            losses = cross_validate_maps(map_candidates, secondary, primary, loss, FAST_FOLD_COUNT)
            radius = _HALF_WINDOW_GRID[find_best_index(losses)]
        self.half_window_, self.shift_ = radius, _estimate_shift(secondary, primary, radius)
        return (self._fit_step(secondary, primary, self.shift_),)

    def _fit_step(self, secondary: Floats, primary: Floats, shift: Floats) -> Banded:
        """Interpolate linearly at the shifted positions, then fit a line per channel."""
        first, last = get_detector_bounds(self.axes_[1])
        position = np.clip(np.arange(len(shift)) + shift, first, last)
        lower = position.astype(np.intp)
        taps = np.column_stack([lower, np.minimum(lower + 1, last)])
        weights = np.column_stack([1 - (position - lower), position - lower])
        shifted = Banded(len(shift), taps, weights, np.zeros(len(shift)))(secondary)
        slope, intercept = fit_lines(shifted, primary)
        return Banded(len(shift), taps, weights * slope[:, None], intercept)


def _estimate_shift(secondary: Floats, primary: Floats, radius: int) -> Floats:
    """Fit the (channels,) shift to the channels whose correlation peaks inside the window."""
    channels = np.arange(primary.shape[1])
    width = min(2 * radius + 1, len(channels))
    # Two standards correlate perfectly on every channel.
    if width < 3 or len(primary) < 3:
        return np.zeros(len(channels))
    starts = np.clip(channels - radius, 0, len(channels) - width)
    correlations = correlate_band(primary, secondary, starts, width)
    peaks = correlations.argmax(axis=1)
    rows = channels[(peaks > 0) & (peaks < width - 1)]
    if len(rows) <= 2 * _SHIFT_DEGREE:
        return np.zeros(len(channels))
    left, peak, right = (correlations[rows, peaks[rows] + step] for step in (-1, 0, 1))
    vertex = divide_or_zero(right - left, 2 * (2 * peak - left - right))
    polynomial = Polynomial.fit(rows, starts[rows] + peaks[rows] - rows + vertex, _SHIFT_DEGREE)
    return np.clip(polynomial(channels), -radius, radius)
