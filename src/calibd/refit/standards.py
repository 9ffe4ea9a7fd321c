"""The standards strategy: a new transfer, or an offset from check standards.

A check standard has no spectrum on the primary, so it is compared with its own first scan. Both
kinds of refit are validated by leaving out one standard at a time.
"""

from collections.abc import Sequence
from itertools import compress
from statistics import median_high

import numpy as np
from msgspec import structs

from calibd.arrays import Bools, Floats
from calibd.drift.covariance import CalibrationCovariance, has_enough_samples
from calibd.errors import InputError
from calibd.model.model import Model
from calibd.model.records import Standards
from calibd.model.steps import build_offset_step
from calibd.monitor.refits import RefitRequest
from calibd.monitor.scoring import predict_targets, select_valid_spectra
from calibd.monitor.standards import MIN_UNATTENDED_STANDARDS
from calibd.numerics.scale import compute_rms
from calibd.refit import strategy
from calibd.refit.fault_estimator import FaultEstimator, get_fault_estimator
from calibd.refit.strategy import Proposal, StandardsRequiredError
from calibd.spectra.axis import Axis
from calibd.spectra.pairing import IdIndex, group_rows_by_id
from calibd.transfer.registry import create_method
from calibd.workflows.transfer.adapt import adapt_model
from calibd.workflows.transfer.inputs import build_transfer_inputs

# The candidate's leave-one-out RMSE may be at most this fraction of the incumbent's.
_MAX_RMSE_RATIO = 0.7
# From this many standards, a transfer is more accurate than that comparison is precise. If the
# instrument has changed, the relaxed ratio then applies.
_MIN_STANDARDS_FOR_RELAXED_TEST = 8
_RELAXED_RMSE_RATIO = 1.5
# A check standard is excluded if its change is this many median distances from the median change.
_MAX_DISTANCE_RATIO = 5.0
# Relative to a typical sample's Mahalanobis distance. Product is within a few, glass at hundreds.
_MAX_PRODUCT_DISTANCE = 10.0
# A change may be one of composition if it is within this relative distance, and the instrument
# faults leave more than this fraction of its effect on the predictions unexplained.
_MAX_COMPOSITION_DISTANCE = 1.5
_MIN_UNEXPLAINED_FRACTION = 0.5


def propose_model(request: RefitRequest) -> Proposal:
    """Refit from transfer standards, or from check standards if the former are too few."""
    scans, spectra = select_valid_spectra(request.base, request.standards)
    ids = [scan.standard for scan in scans]
    standards = pair_standards(request.base, ids, spectra)
    rows = [row for row, key in enumerate(ids) if key in request.check_standard_references]
    if len(standards.ids) < min(len(rows), MIN_UNATTENDED_STANDARDS):
        return _propose_offset(request, [ids[row] for row in rows], spectra[rows])
    if not standards.ids:
        raise StandardsRequiredError("no known standard was scanned since the instrument changed")
    return _propose_transfer(request, standards)


def _propose_transfer(request: RefitRequest, standards: Standards) -> Proposal:
    """Transfer again, and keep the incumbent's regression for each target that does not improve."""
    base, parent, incumbent = request.base, request.active.id, request.other_model or request.active
    model, reason, predictions, notes = transfer_with_standards(request, base, standards, parent)
    assert model.standards
    spectra, count = model.standards.secondary, len(model.standards.ids)
    message = f"transferred from {count} standard{'s' * (count > 1)}"
    if count > 1:
        # The primary's predictions, because lab values would add their error to both sides.
        reference = model.primary.predictor(model.standards.primary)
        old_rmse = compute_rms(predict_targets(incumbent, spectra) - reference, 0)
        new_rmse = compute_rms(predictions - reference, 0)
        valid_fraction = strategy.has_valid_prediction(incumbent, spectra).mean()
        has_changed = request.change_confirmed or valid_fraction < 1 / 2
        is_relaxed = has_changed and count >= _MIN_STANDARDS_FOR_RELAXED_TEST
        is_better = new_rmse < (_RELAXED_RMSE_RATIO if is_relaxed else _MAX_RMSE_RATIO) * old_rmse
        if not is_better.any() and not has_changed:
            raise InputError(f"it is no better; {_format_errors(model, old_rmse, new_rmse)}")
        if not is_better.all():
            previous = strategy.get_regression(incumbent).prepend_steps(incumbent.correction)
            merged = strategy.merge_regressions(is_better, strategy.get_regression(model), previous)
            model = structs.replace(model, predictor=merged)
        message += f"; {_format_errors(model, old_rmse, np.where(is_better, new_rmse, old_rmse))}"
    return Proposal(model, "; ".join([message, *notes]), reason)


def _propose_offset(request: RefitRequest, ids: list[str], spectra: Floats) -> Proposal:
    """Subtract the mean change in the (check standards, channels) `spectra` from every scan."""
    base, incumbent = request.base, request.other_model or request.active
    references = np.array([request.check_standard_references[key] for key in ids])
    is_product = _flag_product_spectra(base.expected_spectra, base.used_axis, references)
    is_used = is_product | (is_product.sum() < MIN_UNATTENDED_STANDARDS)
    changes = spectra - references
    distances = np.linalg.norm(changes - np.median(changes[is_used], axis=0), axis=1)
    is_used &= distances <= _MAX_DISTANCE_RATIO * median_high(distances[is_used])
    spectra, changes, count = spectra[is_used], changes[is_used], int(is_used.sum())

    note = f"subtracts the mean change in {count} check standard{'s' * (count > 1)}"
    residuals = np.zeros((count, len(base.targets)))
    if count > 1:
        reference = base.predictor(references[is_used])
        loo_changes = (changes.sum(axis=0) - changes) / (count - 1)
        residuals = base.predictor(spectra - loo_changes) - reference
        old_rmse = compute_rms(predict_targets(incumbent, spectra) - reference, 0)
        new_rmse = compute_rms(residuals, 0)
        summary = _format_errors(base, old_rmse, new_rmse)
        # The ratio applies to the geometric mean over the targets.
        if not np.prod(new_rmse) < np.prod(_MAX_RMSE_RATIO * old_rmse):
            raise InputError(f"it is no better on the check standards; {summary}")
        note += f"; {summary}"
    if not is_used.all():
        note += f"; left out as unlike the others: {', '.join(compress(ids, ~is_used))}"

    change = changes.mean(axis=0)
    model = structs.replace(base, correction=(build_offset_step(-change),))
    reason = _get_approval_reason(request, base, residuals, change, is_product[is_used])
    return Proposal(strategy.record_refit(request, model, "check standards", note), note, reason)


def _format_errors(model: Model, old_rmse: Floats, new_rmse: Floats) -> str:
    changes = map("{} {:.3g} → {:.3g}".format, model.targets, old_rmse, new_rmse, strict=True)
    return f"error on each when left out: {', '.join(changes)}"


def pair_standards(model: Model, ids: Sequence[str], spectra: Floats) -> Standards:
    """Pair (scans, channels) `spectra` by id with the primary spectra that `model` stores.

    Scans with an unknown id are dropped, and the last scan of each id is used. The model's own
    standards take precedence over its calibration set, whose replicates are averaged.
    """
    primary, values = {}, {}
    if calibration := model.primary.calibration:
        for key, rows in group_rows_by_id(calibration.ids).items():
            primary[key] = calibration.spectra[rows].mean(axis=0)
            values[key] = np.fmax.reduce(calibration.values[rows])
    if model.standards:
        primary.update(zip(model.standards.ids, model.standards.primary, strict=True))
        values.update(zip(model.standards.ids, model.standards.values, strict=True))
    index = IdIndex(primary, "the model")
    matches = {match: row for row, key in enumerate(ids) if (match := index.find_id(key))}
    paired_spectra = np.reshape([primary[key] for key in matches], (-1, len(model.primary.axis)))
    paired_values = np.reshape([values[key] for key in matches], (-1, len(model.targets)))
    return Standards(tuple(matches), paired_spectra, spectra[list(matches.values())], paired_values)


def transfer_with_standards(
    request: RefitRequest, model: Model, standards: Standards, parent_id: str
) -> tuple[Model, str, Floats, tuple[str, ...]]:
    """Transfer `model` by the `auto` method, using only product-like standards if there are enough.

    Returns
    -------
    candidate : Model
        Its `standards` are those that passed the screening.
    approval_reason : str
    predictions : (standards, targets)
        Of each of those standards by a transfer without it.
    notes : tuple of str
        One for each standard that the screening excluded.
    """
    calibration = model.primary.calibration
    product = calibration.spectra if calibration else None
    is_product = _flag_product_spectra(product, model.primary.axis, standards.primary)
    if is_product.sum() >= MIN_UNATTENDED_STANDARDS:
        ids, *arrays = structs.astuple(standards)
        standards = Standards(tuple(compress(ids, is_product)), *(a[is_product] for a in arrays))
        is_product = is_product[is_product]
    inputs, method = build_transfer_inputs(model, standards), create_method("auto")
    candidate = adapt_model(model, inputs, method, instrument=request.instrument, origin="refit")
    provenance = structs.replace(candidate.provenance, parent=parent_id)

    data = inputs.data
    predictions = method.predict_held_out(data)
    residuals = predictions - data.regression(data.primary)
    change = _compute_change(model, inputs.ids, data.secondary) if model is request.base else None
    reason = _get_approval_reason(request, model, residuals, change, is_product)
    return structs.replace(candidate, provenance=provenance), reason, predictions, inputs.notes


def _flag_product_spectra(product: Floats | None, axis: Axis, spectra: Floats) -> Bools:
    """Flag the `spectra` that resemble the `product` spectra; all, if those are too few to tell."""
    if product is None or not has_enough_samples(product):
        return np.ones(len(spectra), dtype=np.bool_)
    estimator = FaultEstimator(CalibrationCovariance(product, axis))
    distances = estimator.covariance.compute_distances(spectra - estimator.mean)
    return distances < _MAX_PRODUCT_DISTANCE * estimator.typical_distance


def _get_approval_reason(
    request: RefitRequest, model: Model, residuals: Floats, change: Floats | None, is_product: Bools
) -> str:
    """Return why a refit of `model` from standards needs approval, or "".

    Parameters
    ----------
    residuals : (standards, targets)
        The leave-one-out prediction errors.
    change : (channels,) or None
        The mean change in the standards' spectra since commissioning, if known.
    is_product : array of bool
        `_flag_product_spectra` of the standards.
    """
    if not is_product.all():
        return "its standards are a different material from the product, such as glass"
    if len(residuals) < MIN_UNATTENDED_STANDARDS:
        return f"it is fitted from fewer than {MIN_UNATTENDED_STANDARDS} standards"
    calibration = model.primary.calibration
    if calibration and (compute_rms(residuals, 0) > np.nanstd(calibration.values, axis=0)).any():
        return "its leave-one-out error exceeds the standard deviation of the calibration values"
    # If process scans confirm a change of the instrument, the standards have not merely aged.
    if change is not None and not request.change_confirmed and _is_compositional(model, change):
        return "the change in its standards resembles one of composition, as when grain dries out"
    return ""


def _compute_change(base: Model, ids: Sequence[str], spectra: Floats) -> Floats | None:
    """Return the mean change in the standards whose spectra at commissioning `base` records."""
    before: dict[str, Floats] = {}
    calibration, expected = base.primary.calibration, base.expected_spectra
    if calibration and expected is not None and len(expected) == len(calibration.ids):
        before.update(zip(calibration.ids, expected, strict=True))
    if base.standards:
        before.update(zip(base.standards.ids, base.standards.secondary, strict=True))
    changes = [spectra[row] - before[key] for row, key in enumerate(ids) if key in before]
    return np.mean(changes, axis=0) if changes else None


def _is_compositional(base: Model, change: Floats) -> bool:
    if base.expected_spectra is None or (estimator := get_fault_estimator(base)) is None:
        return False
    covariance, predict, mean = estimator.covariance, base.predictor, estimator.mean[None]
    distance = covariance.compute_distances(change[None])[0]
    basis = np.vstack([estimator.basis, estimator.gain_basis])
    fault = covariance.fit_gls_coefficients(basis, change[None]) @ basis
    effect, fault_effect = ((predict(mean + part) - predict(mean))[0] for part in (change, fault))
    target = np.argmax(np.abs(effect) / predict(base.expected_spectra).std(axis=0))
    is_unexplained = np.abs(effect - fault_effect) > _MIN_UNEXPLAINED_FRACTION * np.abs(effect)
    is_small = distance <= _MAX_COMPOSITION_DISTANCE * estimator.typical_distance
    return bool(is_small and is_unexplained[target])
