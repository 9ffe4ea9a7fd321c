"""95% prediction intervals from cross-validated residuals."""

import numpy as np
from scipy.special import stdtrit

from calibd.arrays import Floats
from calibd.model.domain import Interval
from calibd.numerics.scale import compute_rms

COVERAGE = 0.95
# The fractions of a typical scan's error variance that are proportional to its T² and its Q. The
# first is the mean leverage, clipped to this range, whose lower bound allows for nonlinearity.
_T2_FRACTION_RANGE = (0.1, 0.5)
_Q_FRACTION = 0.1
# With this many residuals, the empirical quantile is as precise as the normal-theory one.
_EQUAL_WEIGHT_COUNT = 100
# Components and preprocessing are selected for low cross-validated errors, which biases those
# errors. On public NIR sets of 20 to 170 samples, test errors are larger by this / sample count.
OPTIMISM = 6.0
# The calibrated range extends this fraction of its width beyond the extreme lab values.
_RANGE_MARGIN = 0.1


def build_interval(
    squared_half_width: Floats, error: Floats, fractions: tuple[Floats, float], t2: float, q: float
) -> Interval:
    """Build an interval whose squared half-width is linear in T² and Q.

    Parameters
    ----------
    squared_half_width : (targets,)
        Its value at `t2` and `q`.
    error : (targets,)
        The expected RMSEP.
    fractions : (targets,) and float
        The parts of that value that are proportional to T² and to Q.
    t2, q : float
        A typical scan's ratios to the limits.
    """
    t2_fraction, q_fraction = fractions
    base = squared_half_width * (1 - t2_fraction - q_fraction)
    per_t2, per_q = squared_half_width * t2_fraction / t2, squared_half_width * q_fraction / q
    return Interval(base, per_t2, per_q, error)


def compute_t_quantile(dof: Floats, outlier_fraction: Floats | float = 0.0) -> Floats:
    """Return the two-sided Student's t quantile for `COVERAGE`, with at least 2 degrees of freedom.

    `outlier_fraction` of the values are assumed to lie outside the interval at any width.
    """
    return stdtrit(np.maximum(dof, 2), (1 + COVERAGE / (1 - outlier_fraction)) / 2)


def fit_interval(residuals: Floats, leverage: Floats, t2: Floats, q: Floats) -> Interval:
    """Fit the interval as a weighted mean of the empirical and the normal-theory quantile.

    Parameters
    ----------
    residuals : (samples, targets)
        Cross-validated; NaN where there is no lab value.
    leverage : (targets,)
        The model's mean leverage: components over samples.
    t2, q : (samples,)
        Cross-validated ratios to the limits.
    """
    fractions = np.clip(leverage / (1 + leverage), *_T2_FRACTION_RANGE), _Q_FRACTION
    typical = float(np.mean(t2)) or 1.0, float(np.mean(q)) or 1.0
    error = compute_rms(residuals, 0, skip_nan=True)
    unit_interval = build_interval(np.ones_like(error), error, fractions, *typical)
    scaled = np.abs(residuals) / unit_interval.compute_half_width(t2, q)

    counts = np.isfinite(residuals).sum(axis=0)
    parametric = compute_t_quantile(counts - 1.0) * compute_rms(scaled, 0, skip_nan=True)
    empirical = np.nanquantile(scaled, COVERAGE, axis=0, method="weibull")
    weight = counts / (counts + _EQUAL_WEIGHT_COUNT)
    half_width = (weight * empirical + (1 - weight) * parametric) * (1 + OPTIMISM / counts)
    return build_interval(half_width**2, error, fractions, *typical)


def compute_calibration_range(values: Floats) -> Floats:
    """Return (targets, 2) bounds outside which a prediction extrapolates these lab values."""
    low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    margin = _RANGE_MARGIN * (high - low)
    return np.column_stack([low - margin, high + margin])
