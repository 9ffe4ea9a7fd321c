"""Transfer by dynamic time warping."""

from collections.abc import Sequence

import numpy as np

from calibd.arrays import Bools, Floats, Ints
from calibd.model.steps import Banded, Step
from calibd.numerics.splits import split_interleaved
from calibd.transfer.algebra import center_columns, correlate_band, fit_local_pls, predict_local_pls
from calibd.transfer.axes import build_alignment
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import FAST_FOLD_COUNT, Loss, find_best_index

_BAND_GRID = (1, 4, 16, 64)
# A band wider than this fraction of the channels would match one absorption band to the next.
_MAX_BAND_FRACTION = 0.04
# Three components are least squares on the runs of a real warp, and regularise longer runs.
_COMPONENT_GRID = (1, 2, 3)
# Taps allowed beyond the ratio of the channel counts. A longer run is subsampled uniformly, which
# bounds the memory.
_MAX_EXTRA_TAPS = 4
# The cost per channel of distance from the nominal match: far below any real difference in
# correlation and far above rounding. It resolves ties, as on constant channels.
_TIE_BREAK_COST = 1e-12


class DTW(SpectralMap):
    """Match channels by dynamic time warping, then regress each primary channel on its matches.

    The cost of a match is 1 − r, where r is the channels' Pearson correlation over the standards.
    The path spans the range that both axes cover, and skips the secondary's constant channels.

    Parameters
    ----------
    band : int, optional
        The maximum distance in channels between the path and the match of equal wavelengths. By
        default it is cross-validated.
    n_components : int, optional
        The number of PLS components for a run of several matches. By default it is
        cross-validated.

    Attributes
    ----------
    band_, n_components_ : int
        The values in effect.
    path_ : (steps, 2)
        The matched pairs of primary channel and secondary channel.

    References
    ----------
    Wang, Liu and Luo, on calibration transfer by dynamic time warping (in Chinese). The band and
    the PLS on long runs are additions to the paper's method.
    """

    min_standards = 3
    needs_same_axis = False
    _minimums = (("band", 0), ("n_components", 1))

    def __init__(self, band: int | None = None, n_components: int | None = None) -> None:
        self.band = band
        self.n_components = n_components

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        channels, nominal = self._match_axes(secondary)
        x = secondary[:, channels]
        band, count = self.band, self.n_components
        if band is None or count is None:
            band, count = self._tune_params(x, primary, nominal, loss)
        self.band_, self.n_components_ = band, count

        [(first, last)] = find_warping_paths([(x, primary)], nominal, band)
        rows = np.repeat(np.arange(len(first)), last - first + 1)
        index_in_run = np.arange(len(rows)) - np.searchsorted(rows, rows)
        self.path_ = np.column_stack([rows, channels[first[rows] + index_in_run]])

        taps, mask = _build_taps(first, last)
        weights = _fit_weights(x, primary, taps, mask, count)[-1]
        offset = primary.mean(axis=0) - np.vecdot(weights, x.mean(axis=0)[taps])
        return (Banded(secondary.shape[1], channels[taps], weights, offset),)

    def _match_axes(self, secondary: Floats) -> tuple[Ints, Ints]:
        """Match the channels by wavelength alone.

        Returns
        -------
        channels : (varying channels,)
            The secondary's non-constant channels, sorted in the primary's direction.
        nominal : (primary channels,)
            The index in `channels` that is nearest to each primary channel.
        """
        source, target = self.axes_
        build_alignment(source, target)  # Rejects a secondary that lacks too much of the range.
        direction = np.sign(target.values[-1] - target.values[0])
        positions = source.values * direction
        channels = np.flatnonzero(np.ptp(secondary, axis=0) > 0)
        channels = channels[np.argsort(positions[channels])]
        nominal = np.interp(target.values * direction, positions[channels], range(len(channels)))
        return channels, np.rint(nominal).astype(np.intp)

    def _tune_params(self, x: Floats, y: Floats, nominal: Ints, loss: Loss) -> tuple[int, int]:
        max_band = max(_BAND_GRID[1], _MAX_BAND_FRACTION * x.shape[1])
        bands = [b for b in _BAND_GRID if b <= max_band] if self.band is None else [self.band]
        counts = [self.n_components] if self.n_components else _COMPONENT_GRID
        splits = split_interleaved(len(x), FAST_FOLD_COUNT)
        training_sets = [(x[train], y[train]) for train, _ in splits]
        losses = np.zeros((len(bands), len(counts)))
        # Not `cross_validate_maps`: one vectorised pass finds the paths of all folds.
        for row, band in enumerate(bands):
            paths = find_warping_paths(training_sets, nominal, band)
            for (xs, xp), (_, test), path in zip(training_sets, splits, paths, strict=True):
                taps, mask = _build_taps(*path)
                weights = _fit_weights(xs, xp, taps, mask, counts[-1])
                inputs = (x[test] - xs.mean(axis=0)).T[taps]
                mapped = predict_local_pls(weights, inputs) + xp.mean(axis=0)
                losses[row] += [loss(mapped[:count][-1], y[test]) for count in counts]
        row, column = divmod(find_best_index(losses), len(counts))
        return bands[row], counts[column]


def find_warping_paths(sets: Sequence[tuple[Floats, Floats]], nominal: Ints, band: int) -> Ints:
    """Find the path that minimises Σ(1 − r) inside a band, for each set of standards.

    Parameters
    ----------
    sets : sequence of (secondary, primary)
        Each (standards, secondary channels) and (standards, primary channels).
    nominal : (primary channels,)
        The secondary channel at each primary channel's wavelength; non-decreasing. The path runs
        from its first pair to its last.
    band : int
        The maximum distance from `nominal`, in secondary channels.

    Returns
    -------
    paths : (sets, 2, primary channels)
        The first and the last secondary channel of the run matched to each primary channel.
    """
    # A finer secondary advances several channels per row, and adjacent rows must still connect.
    radius = band + int(np.diff(nominal).max()) // 2
    width = min(2 * radius + 1, int(nominal[-1] - nominal[0]) + 1)
    starts = np.clip(nominal - radius, nominal[0], nominal[-1] - width + 1)
    cost = np.stack([1 - correlate_band(xp, xs, starts, width) for xs, xp in sets], axis=1)
    cost += _TIE_BREAK_COST * np.abs((starts - nominal)[:, None, None] + np.arange(width))
    return _solve_banded_paths(cost, starts)


def _solve_banded_paths(cost: Floats, starts: Ints) -> Ints:
    """Find the minimum-cost paths with horizontal, vertical and diagonal steps.

    `cost[i, p, k]` is path p's cost of row i and column `starts[i] + k`. With R the cost of
    arriving from the previous row, the recurrence D[k] = cost[k] + min(D[k − 1], R[k]) unrolls to
    C[k] + min over j ≤ k of (R[j] − C[j − 1]), where C is the cumulative cost along the row. Each
    row thus takes one vectorised pass.

    Returns the (paths, 2, rows) first and last column in each row.
    """
    row_count, path_count, width = cost.shape
    shifts = np.diff(starts, prepend=starts[0]).tolist()
    cumulative = np.cumsum(cost, axis=2)
    entry_cost = cost - cumulative
    is_diagonal = np.empty(cost.shape, dtype=np.bool_)
    previous = np.full((path_count, 2 * width + 2), np.inf)
    previous[:, 0] = 0
    for i, shift in enumerate(shifts):
        diagonal = previous[:, shift : shift + width]
        vertical = previous[:, shift + 1 : shift + width + 1]
        np.less_equal(diagonal, vertical, out=is_diagonal[i])
        entry_cost[i] += np.minimum(diagonal, vertical)
        previous[:, 0] = np.inf
        previous[:, 1 : width + 1] = cumulative[i] + np.minimum.accumulate(entry_cost[i], axis=1)

    is_entry = entry_cost <= np.minimum.accumulate(entry_cost, axis=2, out=cumulative)
    entry_column = np.maximum.accumulate(is_entry * np.arange(width, dtype=np.int32), axis=2)
    paths = np.empty((path_count, 2, row_count), dtype=np.intp)
    for p, (first, last) in enumerate(paths):
        k = width - 1
        for i in reversed(range(row_count)):
            last[i] = k
            first[i] = k = entry_column.item(i, p, k)
            k += shifts[i] - is_diagonal.item(i, p, k)
    return paths + starts


def _build_taps(first: Ints, last: Ints) -> tuple[Ints, Bools]:
    """Return the (primary channels, taps) indices of each run, and the mask that omits padding."""
    lengths = (last - first + 1)[:, None]
    channel_ratio = -(-int(last[-1] - first[0] + 1) // len(first))
    k = np.arange(min(int(lengths.max()), channel_ratio + _MAX_EXTRA_TAPS))
    offsets = np.where(lengths > len(k), (2 * k + 1) * lengths // (2 * len(k)), k)
    return first[:, None] + np.minimum(offsets, lengths - 1), k < lengths


def _fit_weights(x: Floats, y: Floats, taps: Ints, mask: Bools, count: int) -> Floats:
    """Return (components, primary channels, taps) weights, for up to `count` components."""
    count = min(count, taps.shape[1], len(x) - 1)
    inputs, outputs = np.ascontiguousarray(center_columns(x).T), center_columns(y).T
    weights = np.zeros((count, *taps.shape))
    # Most channels have a single match, which needs only one tap and one component.
    runs = mask.sum(axis=1) > 1
    single = ~runs, slice(1)
    weights[:, *single] = fit_local_pls(inputs[taps[single]], mask[single], outputs[~runs], 1)
    weights[:, runs] = fit_local_pls(inputs[taps[runs]], mask[runs], outputs[runs], count)
    return weights
