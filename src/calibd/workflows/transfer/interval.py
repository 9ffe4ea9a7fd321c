"""The prediction interval of a transferred model.

The error variance is the calibration's variance plus an excess variance that the transfer adds.
Held-out standards estimate the excess, but a few do so imprecisely and one cannot, so their
estimate is pooled with a prior from the spectra alone. The prior uses the *sensitivity*: the
variance that unobserved spectral differences like the observed ones would add to the predictions.

The constants minimise the quantile loss of the interval over every method, on public NIR pairs and
simulated ones, with the seeds 3 to 5 of benchmarks/intervals.py. Its results use other seeds.
"""

import numpy as np
from numpy.polynomial.legendre import legvander

from calibd.arrays import Floats
from calibd.calibration.domain_transfer import TransferredCalibrationSet, is_different_material
from calibd.calibration.intervals import OPTIMISM, build_interval, compute_t_quantile
from calibd.model.domain import Domain, Interval
from calibd.model.predictor import Predictor
from calibd.numerics.scale import find_hampel_outliers
from calibd.transfer.data import TransferData

# The fractions of the variance that are proportional to T² and to Q. The first also down-weights
# Kennard–Stone standards, which are the extreme samples.
_T2_FRACTION, _Q_FRACTION = 0.3, 0.15
# The bounds of a typical scan's ratio of Q to its limit.
_TYPICAL_Q_BOUNDS = (0.1, 1.0)

# The fraction of a held-out standard's squared residual that new samples show. The rest comes from
# fitting with one standard fewer.
_HELD_OUT_FACTOR = 0.9
# The weight of the prior, in standards.
_PRIOR_WEIGHT = 3.0
# The prior's coefficients of the excess on the transferred calibration set, and of the sensitivity.
_CALIBRATION_EXCESS_WEIGHT = 0.9
_SENSITIVITY_WEIGHT = 0.3
# A recalibration is fitted to be insensitive to the differences, which halves their effect.
_RECALIBRATION_FACTOR = 0.5
# A single standard's deviation from the typical sample goes into the offset undetected. It raises
# the sensitivity by the first factor. It also adds a bias: this fraction of the shift that the
# offset gives the predictions, whose square is capped at this multiple of the calibration variance.
_SINGLE_STANDARD_FACTOR = 1.7
_SINGLE_BIAS_FRACTION, _MAX_SINGLE_BIAS_RATIO = 0.4, 3.0
# Standards of another material do not show how well the product transfers. On corn, glass leaves
# this multiple of the prior.
_OTHER_MATERIAL_FACTOR = 6.0
# Both estimates include scan noise, which the calibration variance already has. The excess is
# therefore reduced by up to this multiple of that variance.
_NOISE_OVERLAP = 1.25

# A recalibration averages over its settings, which halves the selection bias of its RMSECV.
_AVERAGED_OPTIMISM = OPTIMISM / 2
# That RMSECV excludes lab values beyond this many standard deviations. New samples are assumed to
# have the same fraction of such outliers, up to this maximum.
_OUTLIER_Z = 3.5
_MAX_OUTLIER_FRACTION = 0.03

# Without standards: the coefficients of the variance of the mean prediction, of its squared bias,
# of the predictions' surplus variance, and of the sensitivity.
_UNPAIRED_WEIGHTS = np.array([4.5, 0.4, 0.13, 0.04])

# Baseline, gain, axis shift and bandwidth vary along the axis as polynomials of up to this degree.
_MAX_DEGREE = 3
_CHANNELS_PER_DEGREE = 16
# The sensitivity is a finite difference with this step, over this many shifts along the axis of up
# to this many residual spectra.
_DIFFERENCE_STEP = 0.01
_SHIFT_COUNT = 24
_MAX_RESIDUAL_SPECTRA = 8


def estimate_interval(
    data: TransferData,
    predictor: Predictor,
    held_out: Floats,
    transferred: TransferredCalibrationSet,
    domain: Domain,
    primary_interval: Interval,
    rmsecv: Floats | None = None,
) -> Interval:
    """Estimate the 95% prediction interval of a transferred predictor.

    Parameters
    ----------
    data : TransferData
        What the transfer was fitted on.
    predictor : Predictor
        The transferred predictor, which takes the secondary's channels.
    held_out : (standards, targets)
        Each standard's prediction by a fit without it, or NaN.
    transferred : TransferredCalibrationSet
        The calibration set as the secondary would measure it.
    domain : Domain
        The T² and Q limits of the secondary's scans.
    primary_interval : Interval
        The interval of the model on the primary.
    rmsecv : (targets,), optional
        If `predictor` is a recalibration, its RMSECV on the primary.
    """
    variance = (primary_interval.error if rmsecv is None else rmsecv) ** 2
    t2, q = domain.compute_ratios(transferred.expected_spectra)
    typical_t2 = float(t2.mean()) or 1.0
    measured_q = np.median(domain.compute_ratios(transferred.loo_scans + transferred.offset)[1])
    typical_q = float(np.clip(max(measured_q, q.mean()), *_TYPICAL_Q_BOUNDS))

    if len(held_out):
        standard_t2 = domain.compute_ratios(data.secondary)[0]
        leverage = 1 - _T2_FRACTION + _T2_FRACTION * standard_t2 / typical_t2
        references = [data.regression(data.primary)]
        if rmsecv is not None:
            # A recalibration may be much better than the primary model, so it is also compared
            # with itself. Each reference adds its own error, so the lower sum is the more accurate.
            references.append(predictor(transferred.loo_standards))
        squares = (held_out - np.array(references)) ** 2 / leverage[:, None]
        observed = np.nansum(squares, axis=1).min(axis=0)
        prior = _estimate_prior(data, predictor, transferred, None if rmsecv is None else variance)
        count = np.isfinite(held_out).sum(axis=0)
        excess = (_HELD_OUT_FACTOR * observed + _PRIOR_WEIGHT * prior) / (count + _PRIOR_WEIGHT)
        if is_different_material(data.spectra, data.primary):
            excess = _OTHER_MATERIAL_FACTOR * prior
        excess *= excess / np.maximum(excess + _NOISE_OVERLAP * variance, np.finfo(float).tiny)
        if len(held_out) == 1:
            mean = transferred.expected_spectra.mean(axis=0, keepdims=True)
            bias = _SINGLE_BIAS_FRACTION * (predictor(mean) - predictor(mean - transferred.offset))
            excess += np.minimum(bias[0] ** 2, _MAX_SINGLE_BIAS_RATIO * variance)
    else:
        excess = _estimate_unpaired_excess(data, predictor, transferred)

    lab_counts = np.isfinite(data.values).sum(axis=0)
    if rmsecv is None:
        factor = compute_t_quantile(lab_counts - 1.0) * (1 + OPTIMISM / lab_counts)
    else:
        residuals = predictor(transferred.expected_spectra) - data.values
        outliers = np.array([*map(_estimate_outlier_fraction, residuals.T, rmsecv, strict=True)])
        quantile = compute_t_quantile(lab_counts - 1.0, outliers)
        factor = quantile * (1 + _AVERAGED_OPTIMISM / lab_counts)
    squared_width = factor**2 * variance + compute_t_quantile(np.array(np.inf)) ** 2 * excess
    fractions = np.full_like(variance, _T2_FRACTION), _Q_FRACTION
    error = np.sqrt(variance + excess)
    return build_interval(squared_width, error, fractions, typical_t2, typical_q)


def _estimate_outlier_fraction(residuals: Floats, rmsecv: float) -> float:
    """Return the capped fraction of outliers among one target's (samples,) `residuals`."""
    residuals = residuals[np.isfinite(residuals)]
    outliers = find_hampel_outliers(residuals, _OUTLIER_Z, min_sd=rmsecv)
    return min(float(outliers.mean()), _MAX_OUTLIER_FRACTION)


def _estimate_prior(
    data: TransferData,
    predictor: Predictor,
    transferred: TransferredCalibrationSet,
    variance: Floats | None,
) -> Floats:
    """Return the (targets,) excess variance from the spectra alone.

    `variance` is the error variance of a recalibration, or None for any other method.
    """
    weight = _SENSITIVITY_WEIGHT * (1 if variance is None else _RECALIBRATION_FACTOR)
    weight *= _SINGLE_STANDARD_FACTOR if len(transferred.loo_residuals) == 1 else 1
    if variance is None:
        variance = np.nanmean((data.regression(data.spectra) - data.values) ** 2, axis=0)
    mse = np.nanmean((predictor(transferred.expected_spectra) - data.values) ** 2, axis=0)
    # A weighted geometric mean, as a large difference transfers well if it is smooth or if the
    # standards predict it.
    rough, unpredicted = (
        np.cbrt(_compute_sensitivity(predictor, transferred, differences))
        for differences in (_compute_rough_offset(transferred), transferred.loo_residuals)
    )
    excess = np.maximum(mse - variance, 0)
    return _CALIBRATION_EXCESS_WEIGHT * excess + weight * rough**2 * unpredicted


def _estimate_unpaired_excess(
    data: TransferData, predictor: Predictor, transferred: TransferredCalibrationSet
) -> Floats:
    """Return the (targets,) excess variance, from the moments of predictions and of lab values."""
    predicted, lab_variance = predictor(data.unlabelled), np.nanvar(data.values, axis=0)
    terms = [
        lab_variance * (1 / len(predicted) + 1 / len(data.values)),
        (predicted.mean(axis=0) - np.nanmean(data.values, axis=0)) ** 2,
        np.maximum(predicted.var(axis=0) - lab_variance, 0),
        _compute_sensitivity(predictor, transferred, _compute_rough_offset(transferred)),
    ]
    return _UNPAIRED_WEIGHTS @ np.array(terms)


def _compute_rough_offset(transferred: TransferredCalibrationSet) -> Floats:
    """Return the (1, channels) offset less its smooth baseline, gain, shift and bandwidth terms."""
    mean = transferred.spectra.mean(axis=0)
    degree = int(np.clip(len(mean) // _CHANNELS_PER_DEGREE - 1, 0, _MAX_DEGREE))
    polynomials, slope = legvander(np.linspace(-1, 1, len(mean)), degree), np.gradient(mean)
    shapes = (np.ones_like(mean), mean, slope, np.gradient(slope))
    basis = np.linalg.qr(np.hstack([polynomials * shape[:, None] for shape in shapes]))[0]
    remainder: Floats = transferred.offset - basis @ (transferred.offset @ basis)
    return remainder[None]


def _compute_sensitivity(
    predictor: Predictor, transferred: TransferredCalibrationSet, differences: Floats
) -> Floats:
    """Return the (targets,) mean squared response to shifts of (n, channels) `differences`."""
    mean, width = transferred.expected_spectra.mean(axis=0), differences.shape[1]
    mirrored = np.pad(differences[:_MAX_RESIDUAL_SPECTRA], ((0, 0), (width, width)), "reflect")
    starts = np.linspace(0, 2 * width - 2, _SHIFT_COUNT, endpoint=False, dtype=np.intp)
    probes = np.vstack([mirrored[:, start : start + width] for start in starts])
    change = predictor(mean + _DIFFERENCE_STEP * probes) - predictor(mean[None])
    return np.mean((change / _DIFFERENCE_STEP) ** 2, axis=0)
