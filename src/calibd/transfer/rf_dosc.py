"""DOSC on channels selected by a random forest's out-of-bag permutation importance."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor

from calibd.arrays import Floats, Ints
from calibd.calibration.pls import cross_validate
from calibd.errors import InputError
from calibd.transfer.algebra import normalize_columns
from calibd.transfer.dosc import DOSC
from calibd.transfer.progress import track_progress
from calibd.transfer.selection import find_best_index

# Each round drops a third of the channels: a dozen forests cover 700 channels, and 17 cover 6,000.
_RETAINED_FRACTION = 2 / 3
_MIN_CHANNELS = 10
# Leaves of one sample double the work and add only splits on noise.
_MIN_LEAF_SAMPLES = 2


class RFDOSC(DOSC):
    """Select channels by backward elimination with random forests, then transfer by `DOSC`.

    Each round drops the third of the channels with the lowest out-of-bag permutation importance.
    The round with the lowest PLS RMSECV is kept.

    Parameters
    ----------
    channels : tuple of tuple of int, optional
        For each target, the indices of the preprocessed channels to use in place of elimination.
    n_trees : int
        The number of trees in each round's forest.
    random_state : int
        The seed of the forests.
    n_components, tolerance, pls_components
        As for `DOSC`.

    Attributes
    ----------
    channels_ : tuple of tuple of int
        The channels in effect for each target.
    elimination_ : list of (rounds, 2)
        For each target, the channel count and the PLS RMSECV of each round. It is empty if
        `channels` is given.
    n_components_, tolerance_, pls_components_, lines_
        As for `DOSC`.

    References
    ----------
    Wang, Yang, Pan and Li, Laser & Infrared 50(9), 2020.
    """

    _minimums = (*DOSC._minimums, ("n_trees", 1), ("random_state", 0))
    _calibration_params = ("channels",)

    def __init__(
        self,
        channels: tuple[tuple[int, ...], ...] | None = None,
        n_trees: int = 100,
        random_state: int = 0,
        n_components: int | tuple[int, ...] | None = None,
        tolerance: float | tuple[float, ...] | None = None,
        pls_components: int | tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(n_components, tolerance, pls_components)
        self.channels = channels
        self.n_trees = n_trees
        self.random_state = random_state

    def get_notes(self) -> tuple[str, ...]:
        """Return the tuned parameters and each target's number of channels."""
        counts = ", ".join(str(len(indices)) for indices in self.channels_)
        return (*super().get_notes(), f"RFDOSC: channels kept = {counts}")

    def _select_channels(self, x: Floats, values: Floats) -> list[Ints]:
        if self.channels is None:
            targets = track_progress(values.T, "random forests", "target")
            results = [eliminate_channels(x, y, self.n_trees, self.random_state) for y in targets]
            selected, self.elimination_ = map(list, zip(*results, strict=True))
        else:
            selected, self.elimination_ = [np.unique(c).astype(np.intp) for c in self.channels], []
            is_valid = all(c.size > 1 and c[0] >= 0 and c[-1] < x.shape[1] for c in selected)
            if len(selected) != values.shape[1] or not is_valid:
                raise InputError(
                    f"channels needs {values.shape[1]} tuples, one per target, each of two or "
                    f"more channels from 0 to {x.shape[1] - 1}"
                )
        self.channels_ = tuple(tuple(indices.tolist()) for indices in selected)
        return selected


def eliminate_channels(x: Floats, y: Floats, tree_count: int, seed: int) -> tuple[Ints, Floats]:
    """Select channels of (samples, channels) `x` for (samples,) `y` by backward elimination.

    Returns
    -------
    channels : (selected,)
        Those of the round with the lowest PLS RMSECV.
    curve : (rounds, 2)
        The channel count and the RMSECV of each round, in ascending order of count.
    """
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    rounds = [np.arange(x.shape[1])]
    while (count := int(len(rounds[-1]) * _RETAINED_FRACTION)) >= _MIN_CHANNELS:
        channels = rounds[-1]
        importances = compute_importances(x[:, channels], y, tree_count, seed + len(rounds))
        # Channels that no tree used tie at zero. Ties are broken at random, not by index.
        tie_breaks = np.random.default_rng(seed).random(len(channels))
        rounds.append(np.sort(channels[np.lexsort((tie_breaks, -importances))[:count]]))
    rounds.reverse()
    errors = np.array([cross_validate(x[:, subset], y[:, None]).rmsecv.min() for subset in rounds])
    return rounds[find_best_index(errors)], np.column_stack([list(map(len, rounds)), errors])


def compute_importances(x: Floats, y: Floats, tree_count: int, seed: int) -> Floats:
    """Compute a random forest's out-of-bag permutation importances.

    Parameters
    ----------
    x, y : (samples, channels), (samples,)
    tree_count, seed : int

    Returns
    -------
    importances : (channels,)
        The mean increase in a tree's out-of-bag squared error when the channel is permuted, in
        units of the variance of `y`.

    References
    ----------
    Breiman, Machine Learning 45, 2001.
    """
    # Trees use single precision and an absolute threshold for ties. Standardising and rounding
    # both arrays makes the forest independent of their units.
    scale = np.sqrt(len(y))
    inputs = np.asfortranarray(normalize_columns(x) * scale, dtype=np.float32)
    y = (normalize_columns(y[:, None])[:, 0] * scale).astype(np.float32).astype(np.float64)
    rng, tree_rng = np.random.default_rng(seed), np.random.RandomState(seed)
    tree = DecisionTreeRegressor(
        max_features="sqrt", min_samples_leaf=_MIN_LEAF_SAMPLES, random_state=tree_rng
    )
    total = np.zeros(x.shape[1])
    with config_context(skip_parameter_validation=True, assume_finite=True):
        for _ in range(tree_count):
            draw_counts = np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
            tree.fit(inputs, y, sample_weight=draw_counts.astype(np.float64), check_input=False)
            out_of_bag = np.flatnonzero(draw_counts == 0)
            if out_of_bag.size:
                channels, increases = _permute_channels(tree.tree_, inputs, y, out_of_bag, rng)
                total[channels] += increases
    return total / tree_count


def _permute_channels(
    tree: Any, inputs: Any, y: Floats, rows: Ints, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return the channels that `tree` splits `rows` on, and the error increase of permuting each.

    A permutation can change a sample's leaf only if its path splits on that channel, so only those
    (channel, sample) pairs traverse the tree again, in one batch. Each pair reads its channel from
    a donor row, so no spectrum is copied.
    """
    left, right = tree.children_left.copy(), tree.children_right.copy()
    leaves = np.flatnonzero(left < 0)
    left[leaves] = right[leaves] = leaves
    feature, threshold, value = tree.feature, tree.threshold, tree.value[:, 0, 0]

    def iter_nodes(samples: Ints, permuted_channels: Ints, donors: Ints) -> Iterator[Ints]:
        node = np.zeros(len(samples), dtype=np.intp)
        yield node
        for _ in range(tree.max_depth):
            channel = np.maximum(feature[node], 0)
            x = inputs[np.where(channel == permuted_channels, donors, samples), channel]
            node = np.where(x <= threshold[node], left[node], right[node])
            yield node

    rows, row_count = rng.permutation(rows), len(rows)
    paths = np.array(list(iter_nodes(rows, np.full(row_count, -1), rows)))
    pairs = np.unique(feature[paths] * row_count + np.arange(row_count))
    pair_channels, pair_rows = np.divmod(pairs[pairs >= 0], row_count)
    channels, channel_index = np.unique(pair_channels, return_inverse=True)
    # The rows are in random order, so a random cyclic shift of them is a random permutation.
    shifts = rng.integers(row_count, size=len(channels))
    samples, donors = rows[pair_rows], rows[(pair_rows + shifts[channel_index]) % row_count]
    *_, leaves = iter_nodes(samples, pair_channels, donors)
    increases = (value[leaves] - y[samples]) ** 2 - (value[paths[-1, pair_rows]] - y[samples]) ** 2
    return channels, np.bincount(channel_index, increases) / row_count
