"""Partitions of samples: cross-validation folds and Kennard–Stone selection."""

from collections.abc import Hashable, Iterable

import numpy as np

from calibd.arrays import Floats, Ints

# The training rows and the test rows of one fold.
type Split = tuple[Ints, Ints]

DEFAULT_FOLD_COUNT = 10
# Rows of the distance matrix held at once, which keeps memory linear in the sample count.
_DISTANCE_BLOCK_ROWS = 512


def assign_folds(groups: Iterable[Hashable], fold_count: int = DEFAULT_FOLD_COUNT) -> Ints:
    """Assign groups to folds round-robin, in order of first appearance.

    Parameters
    ----------
    groups : iterable of length samples
        A key for each row, such as its sample id. Rows with equal keys share a fold.
    fold_count : int

    Returns
    -------
    folds : (samples,)
        The fold index of each row.
    """
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(key, len(indices)) % fold_count for key in groups], np.intp)


def split_by_fold(folds: Ints) -> list[Split]:
    """Return the (training rows, test rows) of each distinct index in (samples,) `folds`."""
    return [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]


def split_interleaved(row_count: int, max_fold_count: int = DEFAULT_FOLD_COUNT) -> list[Split]:
    """Split rows by index modulo `max_fold_count`; leave-one-out if there are no more rows."""
    return split_by_fold(np.arange(row_count) % max_fold_count)


def select_kennard_stone(spectra: Floats, count: int) -> Ints:
    """Select samples that span a set of spectra.

    The two most distant samples come first. Each later one maximises the minimum Euclidean
    distance to those already selected.

    Parameters
    ----------
    spectra : (samples, channels)
    count : int

    Returns
    -------
    rows : (min(count, samples),)
        In order of selection.

    References
    ----------
    Kennard and Stone (1969).
    """
    centered = spectra - spectra.mean(axis=0)
    squares = np.vecdot(centered, centered)

    def compute_squared_distances(start: int, row_count: int = 1) -> Floats:
        rows = slice(start, start + row_count)
        return squares[rows, None] + squares - 2 * centered[rows] @ centered.T

    starts = range(0, len(spectra), _DISTANCE_BLOCK_ROWS)
    maxima = [compute_squared_distances(i, _DISTANCE_BLOCK_ROWS).max(axis=1) for i in starts]
    row = int(np.concatenate(maxima).argmax())
    # The lower index of the first pair leads, so that rounding cannot decide the order.
    row = min(row, int(compute_squared_distances(row).argmax()))
    selected = []
    min_distances = np.full(len(spectra), np.inf)
    for _ in range(min(count, len(spectra))):
        selected.append(row)
        min_distances = np.minimum(min_distances, compute_squared_distances(row)[0])
        min_distances[row] = -np.inf
        row = int(min_distances.argmax())
    return np.array(selected, dtype=np.intp)
