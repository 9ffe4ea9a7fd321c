"""Piecewise direct standardisation."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibd.arrays import Bools, Floats, Ints
from calibd.model.steps import Banded, Step
from calibd.transfer.algebra import center_columns, divide_or_zero, fit_local_pls, predict_local_pls
from calibd.transfer.axes import get_detector_bounds
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import FAST_FOLD_COUNT, Loss, cross_validate_maps, find_best_index

_HALF_WINDOW_GRID = (0, 1, 2, 4, 8, 16)
# Gain, shift and bandwidth take one component each; the fourth models their residual.
_COMPONENT_GRID = (1, 2, 3, 4)


class PDS(SpectralMap):
    """Piecewise direct standardisation: a PLS model per primary channel, on a secondary window.

    No window crosses a detector join.

    Parameters
    ----------
    half_window : int, optional
        The number of channels on each side of the window's centre. By default it is
        cross-validated.
    n_components : int, optional
        The number of PLS components. By default it is cross-validated.
    scale : bool
        Whether to scale the secondary's channels to unit variance first.

    Attributes
    ----------
    half_window_, n_components_ : int
        The values in effect.

    References
    ----------
    Wang, Veltkamp and Kowalski, Analytical Chemistry 63, 1991.
    """

    min_standards = 3
    _minimums = (("half_window", 0), ("n_components", 1))

    def __init__(
        self, half_window: int | None = None, n_components: int | None = None, scale: bool = False
    ) -> None:
        self.half_window = half_window
        self.n_components = n_components
        self.scale = scale

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        half_window, count = self.half_window, self.n_components
        if half_window is None or count is None:
            half_window, count = self._tune_params(secondary, primary, loss)
        self.half_window_, self.n_components_ = half_window, count
        taps, mask = self._build_taps(half_window)
        weights = self._fit_weights(secondary, primary, taps, mask, count)[-1]
        offset = primary.mean(axis=0) - np.vecdot(weights, secondary.mean(axis=0)[taps])
        return (Banded(len(taps), taps, weights, offset),)

    def _build_taps(self, half_window: int) -> tuple[Ints, Bools]:
        """Return each window's (channels, taps) indices, and the mask of those in its detector."""
        first, last = get_detector_bounds(self.axes_[1])
        radius = min(half_window, len(first) - 1)
        unclipped = np.arange(len(first))[:, None] + np.arange(-radius, radius + 1)
        taps = np.clip(unclipped, first[:, None], last[:, None])
        return taps, taps == unclipped

    def _fit_weights(
        self, secondary: Floats, primary: Floats, taps: Ints, mask: Bools, count: int
    ) -> Floats:
        """Return (components, channels, taps) weights, for up to `count` components."""
        x, y = center_columns(secondary), center_columns(primary)
        gain = divide_or_zero(1.0, x.std(axis=0)) if self.scale else np.ones(len(taps))
        count = min(count, taps.shape[1], len(x) - 1)
        return fit_local_pls(_view_windows(x * gain, taps), mask, y.T, count) * gain[taps]

    def _tune_params(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[int, int]:
        half_windows = _HALF_WINDOW_GRID if self.half_window is None else [self.half_window]
        counts = [self.n_components] if self.n_components else _COMPONENT_GRID
        windows = [self._build_taps(half_window) for half_window in half_windows]

        def map_candidates(xs: Floats, xp: Floats, scans: Floats) -> Iterator[Floats]:
            for taps, mask in windows:
                weights = self._fit_weights(xs, xp, taps, mask, counts[-1])
                mapped = predict_local_pls(weights, _view_windows(scans - xs.mean(axis=0), taps))
                mapped += xp.mean(axis=0)
                yield from (mapped[:count][-1] for count in counts)

        losses = cross_validate_maps(map_candidates, secondary, primary, loss, FAST_FOLD_COUNT)
        return list(product(half_windows, counts))[find_best_index(losses)]


def _view_windows(spectra: Floats, taps: Ints) -> Floats:
    """Return a (channels, taps, scans) view of each channel's window, zero-padded at the ends."""
    channel_count, width = taps.shape
    padded = np.zeros((channel_count + width - 1, len(spectra)))
    padded[width // 2 : width // 2 + channel_count] = spectra.T
    return sliding_window_view(padded, width, axis=0).mT
