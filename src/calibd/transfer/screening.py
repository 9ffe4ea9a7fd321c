"""Detection of corrupt and swapped standards before a transfer.

Each standard is compared between the instruments in a few views of its spectrum. The limits lie
just above what valid standards reach in thousands of draws from the public instrument pairs.
"""

import numpy as np
from msgspec import Struct
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import euclidean_distances

from calibd.arrays import Floats, Ints
from calibd.model.steps import apply_steps
from calibd.spectra.axis import Axis
from calibd.transfer.algebra import center_columns, divide_or_zero
from calibd.transfer.axes import find_overlap
from calibd.transfer.priors import compute_dct
from calibd.transfer.response import MIN_DERIVATIVE_CHANNELS, compute_taper

# Of two standards, neither can be identified as the outlier.
_MIN_STANDARDS = 3
# The limit on a standard's difference as a multiple of the median, given many standards.
_SHAPE_LIMIT = 6.0
# The limit for level and noise, which vary more: repacking shifts a whole spectrum, and dark
# samples are noisier.
_LEVEL_NOISE_LIMIT = 15.0
# An atypical sample may differ more between the instruments, by this fraction of its distance from
# the other samples.
_ATYPICAL_ALLOWANCE = 0.15
# For a swap, the given pairing's distance must exceed both the alternative's and the median
# distance by this factor.
_MIN_SWAP_RATIO = 2.0
# The Gaussian width, as a fraction of the axis, that keeps absorption bands and removes noise.
_SMOOTHING_WIDTH = 0.01
# A difference below this fraction of a spectrum is rounding error.
_MIN_DISTANCE = 1e-6
# Above this magnitude, sums of squares can overflow.
_MAX_MAGNITUDE = 1e100


class RejectedStandard(Struct, frozen=True):
    """A standard that screening excludes.

    Attributes
    ----------
    row : int
    reason : str
        A predicate that follows the standard's name: "standard 17 " + reason.
    matched_row : int or None
        For a swap, the row whose primary spectrum matches this row's secondary spectrum.
    """

    row: int
    reason: str
    matched_row: int | None = None


class _FeatureView:
    """One representation of the standards, with the `limit` on their relative difference in it.

    `features` stacks the primary's rows on the secondary's. Each instrument's (standards, features)
    half is scaled to a median row norm of 1.
    """

    def __init__(
        self, name: str, limit: float, features: Floats, identifies_samples: bool = True
    ) -> None:
        self.name, self.limit, self.identifies_samples = name, limit, identifies_samples
        self.primary, self.secondary = (
            divide_or_zero(half, np.median(np.linalg.norm(half, axis=1), keepdims=True))
            for half in np.split(features, 2)
        )


def screen_standards(
    primary_axis: Axis, primary: Floats, secondary_axis: Axis, secondary: Floats
) -> tuple[RejectedStandard, ...]:
    """Find the corrupt and swapped standards.

    A flat or non-finite spectrum is always detected. The other tests need three standards, of
    which the majority is valid.

    Parameters
    ----------
    primary_axis, secondary_axis : Axis
    primary, secondary : (standards, primary channels), (standards, secondary channels)
        The same samples on the two instruments.

    Returns
    -------
    rejected : tuple of RejectedStandard
        In row order.
    """
    rejected: dict[int, RejectedStandard] = {}
    for name, spectra in ("primary", primary), ("secondary", secondary):
        is_flat = (spectra == spectra[:, :1]).all(axis=1)
        for row in np.flatnonzero(is_flat | ~(np.abs(spectra) < _MAX_MAGNITUDE).all(1)).tolist():
            rejected[row] = RejectedStandard(row, f"is flat or not finite on the {name}")
    usable = np.setdiff1d(np.arange(len(primary)), list(rejected))
    if len(usable) >= _MIN_STANDARDS:
        overlap = find_overlap(primary_axis, secondary_axis, binned=True)
        xp, xs = primary[usable, overlap.channels], apply_steps(overlap.steps, secondary[usable])
        views = _build_views(overlap.axis, np.vstack([xp, xs]))
        remaining = np.arange(len(usable))
        # One fault at a time: a corrupt scan can mask a swap, which then appears corrupt itself.
        while len(remaining) >= _MIN_STANDARDS:
            faults = _find_swaps(views, remaining) or _find_worst_outlier(views, remaining)
            if not faults:
                break
            for fault in faults:
                row = int(usable[fault.row])
                matched_row = None if fault.matched_row is None else int(usable[fault.matched_row])
                rejected[row] = RejectedStandard(row, fault.reason, matched_row)
            remaining = np.setdiff1d(remaining, [fault.row for fault in faults])
    return tuple(rejected[row] for row in sorted(rejected))


def _build_views(axis: Axis, spectra: Floats) -> list[_FeatureView]:
    """Build the views of `spectra`: the primary's standards stacked on the secondary's."""
    level = _FeatureView("level", _LEVEL_NOISE_LIMIT, spectra)
    if len(axis) < MIN_DERIVATIVE_CHANNELS:
        return [level]
    taper = compute_taper(axis)
    curvature = np.diff(spectra, 2)
    slopes = spectra[:, 2:] - spectra[:, :-2]
    slopes -= np.average(slopes, axis=1, weights=taper)[:, None]
    slopes = _apply_low_pass(slopes * taper)
    shape = divide_or_zero(slopes, np.linalg.norm(slopes, axis=1, keepdims=True))
    noise = curvature * (taper > 0)
    return [
        level,
        _FeatureView("shape", _SHAPE_LIMIT, shape),
        _FeatureView("bands", _SHAPE_LIMIT, _apply_low_pass(curvature * taper)),
        _FeatureView("noise", _LEVEL_NOISE_LIMIT, noise, identifies_samples=False),
    ]


def _apply_low_pass(spectra: Floats) -> Floats:
    """Apply a Gaussian filter. The result stays in the cosine basis, which preserves distances."""
    cosines = compute_dct(spectra)[:, : round(1 / _SMOOTHING_WIDTH)]
    return cosines * np.exp(-((np.pi * _SMOOTHING_WIDTH * np.arange(cosines.shape[1])) ** 2) / 2)


def _find_swaps(views: list[_FeatureView], rows: Ints) -> list[RejectedStandard]:
    """Find the cycles of the optimal assignment that are much closer than the given pairing."""
    pairs = ((v.secondary[rows], v.primary[rows]) for v in views if v.identifies_samples)
    distances = [euclidean_distances(center_columns(xs), center_columns(xp)) for xs, xp in pairs]
    cost = np.log(_MIN_DISTANCE + np.array(distances)).mean(axis=0)
    # The given pairing is discounted, so that a valid standard does not join its neighbours' cycle.
    index, match = linear_sum_assignment(np.exp(2 * cost) / _MIN_SWAP_RATIO ** np.eye(len(rows)))
    _, cycle = connected_components(coo_array((np.ones(len(rows)), (index, match))), directed=False)
    matched_cost = cost[index, match]
    gain = cost.diagonal() - np.maximum(matched_cost, np.median(matched_cost))
    is_significant = np.bincount(cycle, gain) / np.bincount(cycle) > np.log(_MIN_SWAP_RATIO)
    swapped = np.flatnonzero(is_significant[cycle] & (gain > 0))
    if len(swapped) > 1:
        # The other rows keep their given pairing, so the swapped rows are matched among themselves.
        swap_cost = cost[np.ix_(swapped, swapped)] + np.diag(np.full(len(swapped), np.inf))
        match[swapped] = swapped[linear_sum_assignment(swap_cost)[1]]
    reason = "appears to be swapped with another on the secondary"
    return [RejectedStandard(int(rows[i]), reason, int(rows[match[i]])) for i in swapped]


def _find_worst_outlier(views: list[_FeatureView], rows: Ints) -> list[RejectedStandard]:
    """Find the standard whose difference exceeds a view's limit by the largest factor, if any."""
    # The median difference is itself uncertain with few standards.
    limit_inflation = 1 + 1 / (len(rows) - 2)
    max_excess, outliers = 1.0, []
    for view in views:
        xp, xs = view.primary[rows], view.secondary[rows]
        distance, on_primary, on_secondary = map(_compute_majority_radius, (xs - xp, xp, xs))
        allowance = _ATYPICAL_ALLOWANCE * np.minimum(on_primary, on_secondary)
        ratios = distance / (np.hypot(np.sort(distance)[len(rows) // 2], allowance) + _MIN_DISTANCE)
        worst = int(ratios.argmax())
        if (excess := ratios[worst] / (view.limit * limit_inflation)) > max_excess:
            instrument = "primary" if on_primary[worst] > on_secondary[worst] else "secondary"
            reason = (
                f"has {ratios[worst]:.0f} times the typical difference in {view.name} between the "
                f"instruments: its scan on the {instrument} appears corrupt, or of another sample"
            )
            max_excess, outliers = excess, [RejectedStandard(int(rows[worst]), reason)]
    return outliers


def _compute_majority_radius(points: Floats) -> Floats:
    """Return the (rows,) radius around each row that contains a majority of the rows."""
    distances = euclidean_distances(points - np.median(points, axis=0))
    return np.sort(distances, axis=1)[:, len(points) // 2]
