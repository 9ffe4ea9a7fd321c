"""Estimates of scale: the root mean square, the MAD, and the Hampel outlier test built on it."""

from collections.abc import Callable

import numpy as np

from calibd.arrays import Bools, Floats

# 1 / Φ⁻¹(3/4), which makes the median absolute deviation consistent for a normal distribution.
_MAD_TO_SD = 1.4826


def compute_rms(values: Floats, axis: int | None = None, *, skip_nan: bool = False) -> Floats:
    """Compute the root mean square along `axis`, or over all elements.

    NaN propagates unless `skip_nan` is set.
    """
    mean: Callable[..., Floats] = np.nanmean if skip_nan else np.mean
    return np.sqrt(mean(values**2, axis))


def estimate_robust_sd(values: Floats, center: float | None = None) -> float:
    """Estimate the standard deviation from the median absolute deviation (MAD).

    Parameters
    ----------
    values : (n,)
        NaN is ignored. The result is NaN if no value remains.
    center : float, optional
        The location from which deviations are measured; by default the median.
    """
    center = _compute_median(values) if center is None else center
    return _MAD_TO_SD * _compute_median(np.abs(values - center))


def find_hampel_outliers(values: Floats, threshold: float, min_sd: float = 0.0) -> Bools:
    """Flag values more than `threshold` robust standard deviations from the median.

    Parameters
    ----------
    values : (n,)
        NaN is ignored, and is never flagged.
    threshold : float
    min_sd : float
        A lower bound on the robust standard deviation, which is 0 if most values are equal.

    Returns
    -------
    is_outlier : (n,)
    """
    median = _compute_median(values)
    return np.abs(values - median) > threshold * max(min_sd, estimate_robust_sd(values, median))


def _compute_median(values: Floats) -> float:
    # Equal to np.nanmedian, at a tenth of its overhead on the short arrays of the monitor.
    ordered = np.sort(values[~np.isnan(values)])
    count = len(ordered)
    return float(ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if count else np.nan
