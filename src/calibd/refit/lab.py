"""The lab-value strategy: a bias, or with enough values a slope or a ridge update ("rebuild")."""

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats
from calibd.drift.projection import get_expected_rmsep
from calibd.errors import InputError
from calibd.model.model import Model
from calibd.model.regression import Regression, average_regressions
from calibd.model.steps import apply_steps
from calibd.monitor import lab_validation
from calibd.monitor.lab_validation import MIN_LABS_FOR_BIAS, MIN_LABS_TO_EXTEND_DOMAIN
from calibd.monitor.refits import RefitRequest
from calibd.monitor.scoring import predict_targets
from calibd.numerics.pca import project_out
from calibd.numerics.scale import compute_rms
from calibd.refit import strategy
from calibd.refit.strategy import Proposal, StandardsRequiredError, has_valid_prediction

_MIN_LABS_FOR_RIDGE = 20
# The maximum leave-one-out RMSE, relative to the active model's and to a simpler adjustment's.
_MAX_RATIO_TO_ACTIVE = 0.9
_MAX_RATIO_TO_SIMPLER = 0.8
# Relative to the largest squared singular value of the spectra.
_RIDGE_PENALTIES = 10.0 ** -np.arange(1.0, 7.0)
# A slope outside this range would distort the process's variation. A lab that repeats one value
# would call for a slope of 0.
_MIN_SLOPE, _MAX_SLOPE = 0.6, 1.6
_NORMAL_95_QUANTILE = 1.96
# The fraction of the labelled spectra that an extended domain must accept.
_MIN_VALID_FRACTION = 0.8


class _Adjustment(Struct, frozen=True, eq=False):
    """slope·prediction + spectrum·weights + offset, and its leave-one-out RMSE."""

    name: str
    slope: float
    weights: Floats
    offset: float
    rmse: float


def propose_model(request: RefitRequest) -> Proposal:
    """Adjust the base model's regression to the lab values, target by target."""
    base, active, labs = request.base, request.active, request.labs
    assert labs
    if labs.reopened:
        active = structs.replace(active, predictor=base.predictor)
    elif len(labs.keys) < MIN_LABS_FOR_BIAS:
        raise InputError(f"{len(labs.keys)} lab values are too few; {MIN_LABS_FOR_BIAS} are needed")
    base_regression, regression = strategy.get_regression(base), strategy.get_regression(active)
    spectra = apply_steps(active.correction, labs.spectra)
    base_predictions, predictions = base_regression(spectra), regression(spectra)
    stated_rmsep = get_expected_rmsep(active)
    rmsep = np.zeros(len(base.targets)) if stated_rmsep is None else stated_rmsep.copy()
    is_drifted = request.change_confirmed and len(spectra) > 0
    out_of_domain = is_drifted and has_valid_prediction(active, labs.spectra).mean() < 1 / 2

    changes, used_rows = [], set()
    for index, target in enumerate(base.targets):
        values, predicted = labs.values[:, index], predictions[:, index]
        finding = lab_validation.check_bias_slope_sep(predicted, values, labs.weights, rmsep[index])
        if not (finding or out_of_domain):
            continue
        residuals = predicted - values
        rows = finding.rows if finding else np.flatnonzero(np.isfinite(values))
        if len(rows) and not finding:
            rows = rows[lab_validation.find_inliers(residuals[rows], rmsep[index])]
        if out_of_domain and labs.weights[rows].sum() < MIN_LABS_TO_EXTEND_DOMAIN * 3 / 4:
            raise StandardsRequiredError(f"too few varied {target} values to extend the domain")
        fit = _fit_adjustment(spectra[rows], base_predictions[rows, index], values[rows])
        old_rmse = float(compute_rms(residuals[rows]))
        rmsep[index] = max(rmsep[index], min(fit.rmse, old_rmse))
        if fit.rmse < _MAX_RATIO_TO_ACTIVE * old_rmse:
            mask = np.arange(len(base.targets)) == index
            update = Regression.from_steps((), np.outer(fit.weights, mask), fit.offset * mask)
            adjusted = average_regressions([base_regression, update], [fit.slope, 1.0])
            regression = strategy.merge_regressions(mask, adjusted, regression)
            changes.append(f"a {fit.name} for {target}, error {old_rmse:.3g} → {fit.rmse:.3g}")
        elif not out_of_domain:
            continue
        used_rows.update(rows.tolist())

    keys = tuple(labs.keys[row] for row in sorted(used_rows))
    note = f"from {len(keys)} lab values, each left out in turn: {'; '.join(changes) or 'no bias'}"
    if not keys:
        if not labs.reopened:
            raise StandardsRequiredError("no bias, slope or rebuild lowers the leave-one-out error")
        note = "removes the lab adjustment, which the corrected values no longer call for"
    model = structs.replace(active, predictor=regression)
    if out_of_domain:
        model = _extend_domain(model, labs.spectra[sorted(used_rows)], rmsep)
    shifts = predict_targets(model, labs.spectra) - base_predictions
    setting = "max_correction_sd" if request.change_confirmed else "max_lab_bias_sd"
    reason = strategy.check_prediction_shift(request, shifts.sum(0) / max(len(shifts), 1), setting)
    return Proposal(strategy.record_refit(request, model, "lab", note), note, reason, lab_keys=keys)


def _fit_adjustment(spectra: Floats, predicted: Floats, values: Floats) -> _Adjustment:
    """Return the simplest adjustment of (samples,) predictions that no other clearly beats."""
    count, zeros, errors = len(values), np.zeros(spectra.shape[1]), values - predicted
    bias = float(errors.mean())
    x, y = predicted - predicted.mean(), errors - bias
    best = _Adjustment("bias", 1.0, zeros, bias, _compute_loo_rmse(y, 1 / count))
    candidates = []
    if count >= lab_validation.MIN_LABS_FOR_SLOPE and x.any():
        gain = float(x @ y / (x @ x))
        rmse = _compute_loo_rmse(y - gain * x, 1 / count + x**2 / (x @ x))
        offset = float(bias - gain * predicted.mean())
        candidates.append(_Adjustment("slope", 1 + gain, zeros, offset, rmse))
    if count >= _MIN_LABS_FOR_RIDGE and x.any():
        candidates.append(_fit_ridge(spectra, y, bias))
    for candidate in candidates:
        slope = candidate.slope + x @ (spectra @ candidate.weights) / (x @ x)
        if candidate.rmse < _MAX_RATIO_TO_SIMPLER * best.rmse and _MIN_SLOPE < slope < _MAX_SLOPE:
            best = candidate
    return best


def _fit_ridge(spectra: Floats, y: Floats, bias: float) -> _Adjustment:
    """Fit the errors `bias` + `y` by ridge regression, so that the old regression is the prior."""
    mean = spectra.mean(axis=0)
    u, s, vt = np.linalg.svd(spectra - mean, full_matrices=False)
    fits = []
    for penalty in _RIDGE_PENALTIES * s[0] ** 2:
        shrinkage = s**2 / (s**2 + penalty)
        rmse = _compute_loo_rmse(y - u @ (shrinkage * (y @ u)), 1 / len(y) + u**2 @ shrinkage)
        weights = (s / (s**2 + penalty) * (y @ u)) @ vt
        fits.append(_Adjustment("rebuild", 1.0, weights, float(bias - mean @ weights), rmse))
    return min(fits, key=lambda fit: fit.rmse)


def _compute_loo_rmse(residuals: Floats, leverage: Floats | float) -> float:
    return float(compute_rms(residuals / np.maximum(1 - leverage, np.finfo(np.float64).eps)))


def _extend_domain(model: Model, spectra: Floats, rmsep: Floats) -> Model:
    """Extend the applicability domain to `spectra`, and widen the interval to (targets,) `rmsep`.

    The mean moves only orthogonally to the loadings, so that T² still shows the process's
    position, unless the change has also taken the scans past the T² limit.
    """
    domain, interval = model.domain, model.interval
    assert domain and interval
    centered = apply_steps(model.correction, spectra) - domain.mean
    residuals = project_out(centered, domain.loadings)
    loo_residuals = (residuals - residuals.mean(axis=0)) * len(spectra) / (len(spectra) - 1)
    t2 = domain.compute_ratios(domain.mean + centered.mean(axis=0, keepdims=True))[0][0]
    mean = domain.mean + (centered if t2 > 1 else residuals).mean(axis=0)
    q_limit = max(domain.q_limit, float(np.vecdot(loo_residuals, loo_residuals).max()))
    domain = structs.replace(domain, mean=mean, q_limit=q_limit)
    base = interval.base + _NORMAL_95_QUANTILE**2 * (rmsep**2 - interval.error**2)
    interval = structs.replace(interval, base=base, error=rmsep)
    model = structs.replace(model, domain=domain, interval=interval)
    if (fraction := has_valid_prediction(model, spectra).mean()) < _MIN_VALID_FRACTION:
        raise StandardsRequiredError(f"only {fraction:.0%} of the scans lie in the extended domain")
    return model
