"""The fault-correction ("explained") strategy, which needs only process scans.

Baseline and wavelength faults have spectral shapes that mixtures of product spectra lack. Only
those shapes are corrected, so a process shift is preserved. Every test compares the window's mean
with the variation of a *single* sample, and never divides by the number of scans: a steady process
is one sample, however often it is scanned.
"""

import numpy as np
from msgspec import structs

from calibd.arrays import Floats
from calibd.drift import fault_basis
from calibd.drift.covariance import compute_covariance_envelope
from calibd.drift.fault_basis import BANDWIDTH, BASELINE, FAULT_TERMS, SHIFT, STRETCH
from calibd.drift.projection import SCORE_COUNT, get_drift_projection
from calibd.errors import InputError
from calibd.model.model import Model
from calibd.model.steps import apply_steps
from calibd.monitor.refits import RefitRequest
from calibd.monitor.scoring import predict_targets
from calibd.refit import fault_estimator, strategy
from calibd.refit.fault_estimator import ALL_TERMS, FaultEstimator, select_terms
from calibd.refit.strategy import Proposal, StandardsRequiredError
from calibd.spectra.axis import Axis

# A scan is excluded if it is this many median distances from the window's median.
_MAX_DISTANCE_RATIO = 3.0
# In standard deviations of one sample, for the whole fault and for its effect on a prediction.
_MIN_Z = 4.0
# With this many distinct samples no single one dominates, and only a shift of the whole process
# can imitate a fault, by at most as many standard deviations as it has shifted. The relaxed limit
# applies only after the drift detector has raised an alarm by its own, stricter, limits.
_MIN_SAMPLES_FOR_RELAXED_Z = 6.0
_RELAXED_MIN_Z = 2.1
# In the same unit, for the residual in the broad basis functions by which instruments differ.
_MAX_RESPONSE_Z = 3.5
# The residual limits grow at this rate with the process shift in standard deviations, up to this
# shift. Measured on corn, whose small calibration set gives the steepest rate of the public sets.
_LEVERAGE_RATE, _MAX_PROCESS_SHIFT_SD = 0.6, 2.5
# The last third of the window tests a fit to the rest, which may leave this fraction of its fault.
_TEST_DIVISOR = 3
_MAX_REMAINING_FRACTION = 0.5
# A change this large in the fraction of scans with a valid prediction is material in itself.
_MIN_VALID_FRACTION_CHANGE = 0.1
# If the corrected scans' median Q ratio exceeds the first, the Q limit is raised to the quantile
# given by the second, by at most the third factor.
_MAX_MEDIAN_Q, _Q_QUANTILE, _MAX_Q_INFLATION = 0.8, 0.99, 10.0


def propose_model(request: RefitRequest) -> Proposal:
    """Correct a baseline, axis or bandwidth fault, if nothing else explains the change as well."""
    base, max_shift = request.base, request.settings.max_shift
    if base.pulse:
        # The next reference pulse would remove the fault too, and so correct it twice.
        raise StandardsRequiredError("THz drift is corrected by a new reference pulse")
    if (estimator := fault_estimator.get_fault_estimator(base)) is None:
        raise StandardsRequiredError("the model lacks a calibration set with enough samples")
    scans = strategy.select_recent_spectra(request, request.active)
    distances = estimator.covariance.compute_distances(scans - np.median(scans, axis=0))
    typical_distance = max(np.median(distances), estimator.typical_distance)
    scans = scans[distances <= _MAX_DISTANCE_RATIO * typical_distance]

    model, fault = _fit_correction(request, estimator, scans)
    model, note = _inflate_q_limit(request, model, scans), _format_fault(fault, base.used_axis)
    model = strategy.record_refit(request, model, "explained", note, provisional=bool(fault.any()))
    shift = (predict_targets(model, scans) - predict_targets(base, scans)).mean(axis=0)
    reason = strategy.check_prediction_shift(request, shift, "max_correction_sd")
    if (fraction := (abs(fault[SHIFT]) + abs(fault[STRETCH])) / scans.shape[1]) > max_shift:
        reason = f"the axis has moved by {fraction:.2g} of its span, and max_shift is {max_shift:g}"
    return Proposal(model, f"{note}, from {len(scans)} scans", reason)


def _fit_correction(
    request: RefitRequest, estimator: FaultEstimator, scans: Floats
) -> tuple[Model, Floats]:
    """Return the corrected model and the fault's (terms,) coefficients, if they pass every test."""
    base, steps = request.base, request.base.correction
    window = apply_steps(steps, scans)
    mean = window.mean(axis=0, keepdims=True)
    reference = _select_reference(request, estimator, mean)

    def compute_deviations(fault: Floats) -> Floats:
        corrected = estimator.remove_fault(fault, window)
        return corrected - corrected.mean(axis=0)

    # On a secondary, samples may vary more than the transferred calibration set predicts.
    full_fault = estimator.fit_fault(mean, reference, ALL_TERMS)
    deviations = compute_deviations(full_fault)
    covariance = _widen_to_rows(estimator.fault_covariance, estimator.fit_linearized(deviations))
    is_varied = estimator.count_effective_samples(window) >= _MIN_SAMPLES_FOR_RELAXED_Z
    min_z = _RELAXED_MIN_Z if request.change_confirmed and is_varied else _MIN_Z
    projection, z_score = select_terms(full_fault, covariance)
    if z_score < min_z:
        projection = np.zeros_like(projection)
    fault = estimator.fit_fault(mean, reference, projection)

    corrected = estimator.remove_fault(fault, mean)
    _check_residual(base, estimator, corrected, reference, mean - corrected, deviations, z_score)
    if fault.any():
        _check_alternatives(estimator, fault, mean - reference, corrected - reference)
        fault = estimator.fit_fault(mean, reference, projection, compute_deviations(fault))
        steps += (fault_basis.build_correction_step(fault, estimator.mean, base.used_axis),)
    model = structs.replace(request.active, correction=steps)

    # What the active model's correction leaves of the fault, in each scan.
    remaining = estimator.fit_linearized(apply_steps(request.active.correction, scans) - reference)
    if select_terms(remaining.mean(axis=0), covariance)[1] < min_z:
        raise StandardsRequiredError(f"the change is under {min_z:g} SD of one sample's variation")
    limit_faults = (projection @ np.linalg.cholesky(min_z**2 * covariance)).T @ estimator.basis
    _check_effect(request, model, scans, estimator.mean[None], limit_faults)

    split = len(window) - len(window) // _TEST_DIVISOR
    train, test = (part.mean(axis=0, keepdims=True) for part in np.split(window, [split]))
    test = estimator.remove_fault(estimator.fit_fault(train, reference, projection), test)
    z_before = select_terms(remaining[split:].mean(axis=0), covariance)[1]
    z_after = select_terms(estimator.fit_linearized(test - reference)[0], covariance)[1]
    if not z_after < max(_MAX_REMAINING_FRACTION * z_before, min_z):
        raise InputError("the fault is still changing: a fit to the earlier scans fails the later")
    return model, fault


def _select_reference(request: RefitRequest, estimator: FaultEstimator, mean: Floats) -> Floats:
    """Select the calibration mean or the in-control process mean, whichever fits `mean` better."""
    if request.in_control_spectrum is None:
        return estimator.mean
    if request.masks_fault:
        return request.in_control_spectrum

    def compute_distance(reference: Floats) -> float:
        corrected = estimator.remove_fault(estimator.fit_fault(mean, reference, ALL_TERMS), mean)
        return estimator.covariance.compute_distances(corrected - reference).item()

    return min(estimator.mean, request.in_control_spectrum, key=compute_distance)


def _check_residual(
    base: Model,
    estimator: FaultEstimator,
    corrected: Floats,
    reference: Floats,
    removed: Floats,
    deviations: Floats,
    z_score: float,
) -> None:
    """Require the (1, channels) `corrected` mean to be as close to `reference` as a sample is.

    Resampling leaves a part of the fault, so both limits grow with its size, which is given as the
    `removed` spectrum and as a `z_score`. `deviations` are the window's centred scans.
    """
    assert base.expected_spectra is not None
    # A process far from the calibration mean leaves a larger residual, as a sample there would.
    calibration = base.predictor(base.expected_spectra)
    shift = np.abs(base.predictor(corrected) - calibration.mean(axis=0)) / calibration.std(axis=0)
    leverage = np.hypot(1, _LEVERAGE_RATE * min(shift.max(), _MAX_PROCESS_SHIFT_SD))

    # All terms are removed here, including those that were too small to be selected.
    covariance, residual = estimator.covariance, corrected - reference
    distance = covariance.compute_residual_distances(estimator.basis, residual).item()
    distances = covariance.compute_residual_distances(estimator.basis, deviations)
    typical = max(estimator.typical_distance, np.median(distances))
    allowance = fault_basis.RESIDUAL_FAULT_FRACTION * covariance.compute_distances(removed).item()
    if not distance < np.hypot(typical * leverage, allowance):
        raise StandardsRequiredError(
            "baseline and axis faults do not explain the change: the residual distance is "
            f"{distance / typical:.1f} times that of a typical sample"
        )
    if projection := get_drift_projection(base):
        broad = slice(len(FAULT_TERMS), None)
        weights = projection.weights[:, SCORE_COUNT:][:, broad]
        widened = _widen_to_rows(projection.covariance[broad, broad], deviations @ weights)
        coordinates = residual[0] @ weights
        response_z = np.sqrt(coordinates @ np.linalg.solve(widened, coordinates))
        allowance = fault_basis.RESIDUAL_FAULT_FRACTION * z_score
        if response_z > np.hypot(_MAX_RESPONSE_Z * leverage, allowance):
            raise StandardsRequiredError("the response has changed beyond baseline and axis faults")


def _check_alternatives(
    estimator: FaultEstimator, fault: Floats, change: Floats, residual: Floats
) -> None:
    """Require `fault`, with this `residual`, to fit (1, channels) `change` better than others."""
    alternative, alternative_distance = estimator.fit_alternative_hypothesis(change)
    # An alternative has one parameter, so each further term of the fault is penalised.
    penalty = fault_estimator.TERM_PENALTY * (np.count_nonzero(fault) - 1)
    if alternative_distance**2 <= estimator.covariance.compute_distances(residual) ** 2 + penalty:
        raise StandardsRequiredError(f"the change is better explained by {alternative}")
    if estimator.resembles_scatter(change, fault):
        raise StandardsRequiredError("the gain changed with the baseline, as it does with scatter")


def _check_effect(
    request: RefitRequest, model: Model, scans: Floats, mean: Floats, limit_faults: Floats
) -> None:
    """Require `model` to restore valid predictions, or to shift one by a significant amount.

    `limit_faults` (terms, channels) are independent faults at the limit of what the fit finds in
    one in-control sample. Their effects on the (1, channels) `mean` add in quadrature.
    """
    models, predict = (request.active, model), request.base.predictor
    old_valid, new_valid = (strategy.has_valid_prediction(m, scans).mean() for m in models)
    if new_valid - old_valid < -_MIN_VALID_FRACTION_CHANGE:
        raise StandardsRequiredError("the correction would leave more scans without a value")
    old_q, new_q = (np.median(m.scorer(scans).q) for m in models)
    if new_valid - old_valid >= _MIN_VALID_FRACTION_CHANGE or new_q < 1 < old_q:
        return
    min_shift = np.linalg.norm(predict(mean + limit_faults) - predict(mean), axis=0)
    shift = (predict_targets(model, scans) - predict_targets(request.active, scans)).mean(axis=0)
    if not (np.abs(shift) > min_shift).any():
        raise StandardsRequiredError("the correction's effect is within one sample's variation")


def _widen_to_rows(covariance: Floats, rows: Floats) -> Floats:
    return compute_covariance_envelope(covariance, rows.T @ rows / len(rows))


def _inflate_q_limit(request: RefitRequest, model: Model, scans: Floats) -> Model:
    """Raise the base model's Q limit to allow for resampling error, such as at the axis's ends."""
    if request.masks_fault or (domain := request.base.domain) is None:
        return model
    q = domain.compute_ratios(apply_steps(model.correction, scans))[1]
    if model.correction != request.base.correction and np.median(q) > _MAX_MEDIAN_Q:
        factor = np.clip(np.quantile(q, _Q_QUANTILE), 1, _MAX_Q_INFLATION)
        domain = structs.replace(domain, q_limit=domain.q_limit * float(factor))
    return structs.replace(model, domain=domain)


def _format_fault(fault: Floats, axis: Axis) -> str:
    if not fault.any():
        return "removes the correction: the fault is no longer present"
    spacing = (axis.values[-1] - axis.values[0]) / (len(axis) - 1)
    unit, parts = axis.unit or "axis units", []
    if fault[SHIFT]:
        parts.append(f"an axis shift of {fault[SHIFT] * spacing:+.3g} {unit}")
    if fault[STRETCH]:
        parts.append(f"an axis stretch of {fault[STRETCH] * spacing:+.3g} {unit} at the far end")
    if fault[BANDWIDTH]:
        parts.append("a wider bandwidth" if fault[BANDWIDTH] > 0 else "a narrower bandwidth")
    if fault[BASELINE].any():
        baseline = np.polyval(fault[BASELINE][::-1], fault_basis.get_normalized_axis(len(axis)))
        parts.append(f"a baseline of up to {np.abs(baseline).max():.2g}")
    return f"corrects {' and '.join(parts)}"
