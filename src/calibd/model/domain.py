"""A model's applicability domain and prediction interval, and the status that follows from them."""

from collections.abc import Sequence
from math import isfinite

import numpy as np
from msgspec import Struct, field

from calibd.arrays import Floats
from calibd.model.shapes import check_array, check_condition
from calibd.status import Status

# A Q ratio between 1 and this gives `maintenance` and keeps the value: on public NIR sets valid
# scans reach it, and invalid ones start many times higher.
MAX_Q_RATIO = 3.0
# Another instrument raises T² and Q together, and a process upset only T². So above its limit, Q
# is accepted only while the product of the two ratios is at most this.
_MAX_RATIO_PRODUCT = 2.0
# Four times the Mahalanobis distance of the T² limit. No linear calibration holds that far out.
_MAX_T2_RATIO = 16.0

StatusReason = tuple[Status, str]
NORMAL: StatusReason = (Status.NORMAL, "")
_EXTRAPOLATION: StatusReason = (Status.MAINTENANCE, "the value is an extrapolation")


class Domain(Struct, frozen=True, eq=False):
    """A PCA model of the instrument's own spectra, before any transfer.

    Testing the scan as it was measured works for every transfer method, including those that map
    any input into the span of their standards.

    Attributes
    ----------
    mean : ndarray of shape (channels,)
    loadings : ndarray of shape (channels, components)
        Orthonormal.
    variances : ndarray of shape (components,)
        Of the scores (x − mean) · loadings.
    t2_limit, q_limit : float
        The limits of Σ scores² / variances, and of the squared norm of the residual.
    q_growth : float
        The Q limit is q_limit · (1 + q_growth · t2). The loadings are estimates, so a sample far
        out along them has a larger residual, and a process upset must not be rejected for that.
    min_signal_scale : float
        A scan with a lower signal scale (`compute_scale_weights`) is empty, whatever its T² and Q.
    """

    mean: Floats
    loadings: Floats
    variances: Floats
    t2_limit: float
    q_limit: float
    q_growth: float = 0.0
    min_signal_scale: float = field(default=-np.inf, name="faintest")

    def compute_ratios(self, spectra: Floats) -> tuple[Floats, Floats]:
        """Return T² and Q of (scans, channels) spectra as (scans,) ratios to their limits."""
        centred = spectra - self.mean
        squares = (centred @ self.loadings) ** 2
        t2 = squares @ (1 / self.variances) / self.t2_limit
        q = np.abs(np.vecdot(centred, centred) - squares.sum(axis=1))
        return t2, q / (self.q_limit * (1 + self.q_growth * t2))

    def check_shapes(self, channel_count: int) -> None:
        """Raise ValueError unless the arrays fit `channel_count` and the limits are usable."""
        check_array("mean spectrum", self.mean, channel_count)
        check_array("variances", self.variances, None)
        check_array("loadings", self.loadings, channel_count, len(self.variances))
        check_condition(len(self.variances) <= channel_count, "more components than channels")
        limits = np.array([self.t2_limit, self.q_limit, *self.variances])
        valid = np.isfinite(limits).all() and limits.min() > 0 and 0 <= self.q_growth < np.inf
        check_condition(valid and self.min_signal_scale < 1, "a limit is not a positive number")


class Interval(Struct, frozen=True, eq=False):
    """The 95% prediction interval, with half-width √(base + per_t2 · t2 + per_q · q).

    Attributes
    ----------
    base, per_t2, per_q : ndarray of shape (targets,)
    error : ndarray of shape (targets,)
        The expected RMSEP on this instrument, including the transfer's error.
    """

    base: Floats
    per_t2: Floats
    per_q: Floats
    error: Floats

    def compute_half_width(self, t2: Floats, q: Floats) -> Floats:
        """Return the (scans, targets) half-widths for the (scans,) ratios `t2` and `q`."""
        return np.sqrt(self.base + t2[:, None] * self.per_t2 + q[:, None] * self.per_q)


def compute_scale_weights(mean: Floats) -> Floats:
    """Return weights w such that x · w, the signal scale, is the slope of x against `mean`.

    The signal scale is 1 for `mean` itself, and 0 for a flat scan.
    """
    centred = mean - mean.mean()
    return centred / (centred @ centred or 1.0)


def check_signal_validity(
    q: float, saturated_count: float, channel_count: int, max_saturated_count: int
) -> StatusReason:
    """Return `failure` for a non-finite, flat or saturated scan, and otherwise `NORMAL`.

    `saturated_count` is the number of channels that equal the scan's maximum.
    """
    if not isfinite(q):
        return Status.FAILURE, "the spectrum holds values that are missing, infinite or too large"
    if saturated_count == channel_count:
        return Status.FAILURE, "the spectrum is flat"
    if saturated_count > max_saturated_count:
        return Status.FAILURE, f"the spectrum is saturated in {saturated_count:.0f} channels"
    return NORMAL


def check_applicability_domain(
    t2: float, q: float, is_empty: bool, values: Sequence[float], ranges: Sequence[Sequence[float]]
) -> StatusReason:
    """Return the status of a valid scan. High T² is a process upset only while Q is normal.

    Parameters
    ----------
    t2, q : float
        Ratios to their limits.
    is_empty : bool
        Whether the signal scale is below `Domain.min_signal_scale`.
    values, ranges : sequence
        Each target's prediction, and the (low, high) of its calibration range.
    """
    q_accepted = q <= 1 or (q <= MAX_Q_RATIO and q * t2 <= _MAX_RATIO_PRODUCT)
    if not (q_accepted and t2 <= _MAX_T2_RATIO and isfinite(sum(values))):
        return Status.OUT_OF_SPEC, "the spectrum is of a kind that the model does not know"
    if is_empty:
        return Status.OUT_OF_SPEC, "the spectrum is far too faint: check the sample and unit"
    if t2 > 1:
        return _EXTRAPOLATION
    for value, (low, high) in zip(values, ranges, strict=False):
        if not low <= value <= high:
            return _EXTRAPOLATION
    if q > 1:
        return Status.MAINTENANCE, "the spectrum differs a little from those that the model knows"
    return NORMAL
