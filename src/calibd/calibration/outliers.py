"""Outliers in a calibration set: gross ones to exclude, and large residuals to report."""

import numpy as np

from calibd.arrays import Bools, Floats, Ints
from calibd.calibration.limits import CrossValidatedPca
from calibd.calibration.pls import cross_validate
from calibd.numerics.scale import estimate_robust_sd

# In robust standard deviations. A normal value exceeds the first once in 2,000.
_OUTLIER_Z, _GROSS_OUTLIER_Z = 3.5, 6.0
# A spectral outlier also has this ratio to the median Q or T²; valid spectra stay below about 30.
_MIN_MEDIAN_RATIO = 100.0
# A reference outlier's residual also exceeds this many standard deviations of the lab values.
_MIN_RESIDUAL_TO_SD = 1.5
# Above this fraction the outliers are a second population, and the user must decide.
_MAX_EXCLUDED_FRACTION = 0.1


def find_spectral_outliers(pca: CrossValidatedPca) -> Bools:
    """Flag the (samples,) spectra whose Q or T² is so extreme that the scan must be faulty."""
    log_q = np.log(pca.q)
    log_limit = max(np.log(_MIN_MEDIAN_RATIO), _OUTLIER_Z * estimate_robust_sd(log_q))
    # Two scans with the same fault mask each other in Q, but not in T².
    t2_limit = _MIN_MEDIAN_RATIO * max(np.median(pca.t2), len(pca.variances))
    outliers = (log_q - np.median(log_q) > log_limit) | (pca.t2 > t2_limit)
    return outliers & (outliers.sum() <= max(1, _MAX_EXCLUDED_FRACTION * len(outliers)))


def find_reference_outliers(spectra: Floats, values: Floats, folds: Ints) -> Bools:
    """Flag the (samples, targets) lab values that a PLS model of the other samples contradicts.

    The largest residuals are excluded first, and the rest are tested again without them. The
    parameters are those of `cross_validate`.
    """
    outliers = np.zeros(values.shape, bool)
    max_counts = np.maximum(1, _MAX_EXCLUDED_FRACTION * np.isfinite(values).sum(axis=0))
    while True:
        remaining = np.where(outliers, np.nan, values)
        residuals = cross_validate(spectra, remaining, folds).residuals
        flagged = np.zeros_like(outliers)
        for target, lab_values in enumerate(remaining.T):
            has_value = np.isfinite(lab_values)
            errors = np.abs(residuals[:, has_value, target])
            # The median selects the components, because an outlier would dominate the mean square.
            errors = errors[np.median(errors, axis=1).argmin()]
            z_limit = _GROSS_OUTLIER_Z * estimate_robust_sd(errors, center=0)
            lab_limit = _MIN_RESIDUAL_TO_SD * (estimate_robust_sd(lab_values[has_value]) or np.inf)
            flagged[has_value, target] = errors > max(z_limit, lab_limit, errors.max() / 2)
        flagged &= (outliers | flagged).sum(axis=0) <= max_counts
        if not flagged.any():
            return outliers
        outliers |= flagged


def flag_large_residuals(residuals: Floats) -> Bools:
    """Flag the (samples, targets) cross-validated residuals that are worth a warning."""
    robust_sd = [estimate_robust_sd(column) for column in residuals.T]
    return np.abs(residuals) > _OUTLIER_Z * np.maximum(robust_sd, np.nanstd(residuals, axis=0))
