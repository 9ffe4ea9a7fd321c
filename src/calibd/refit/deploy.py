"""The deployment strategy: transfer a new model if it needs that, and test it on recent scans."""

import numpy as np
from msgspec import structs

from calibd.drift.projection import get_expected_rmsep
from calibd.errors import InputError
from calibd.model.model import Model
from calibd.model.records import Standards
from calibd.monitor.lineage import is_transferred
from calibd.monitor.refits import RefitRequest
from calibd.monitor.scoring import conform_scans, predict_targets, select_valid_spectra
from calibd.refit.standards import pair_standards, transfer_with_standards
from calibd.refit.strategy import Proposal, StandardsRequiredError, has_valid_prediction
from calibd.spectra.resample import build_resampler

# The new model must give a value for this fraction of the recent scans, or else for this fraction
# of as many as the active model does, but never for less than the complement of the first.
_MIN_VALID_FRACTION = 0.8
_MIN_RELATIVE_VALID_FRACTION = 0.9
# The mean predictions of two valid models differ by less than this multiple of their joint RMSEP.
_MAX_MEAN_DIFFERENCE_RMSEP = 3.0
# Replicate scans of a set differ by less than this fraction of the variation between its samples;
# unrelated samples differ by more than all of it.
_MAX_REPLICATE_RATIO = 0.7


def propose_model(request: RefitRequest) -> Proposal:
    """Prepare `request.other_model` for this instrument, and compare it with the active model."""
    model, base, message, reason = request.other_model, request.base, "it was deployed", ""
    assert model
    if not is_transferred(model) and model.predictor.linear_form:
        standards = _collect_standards(request, model)
        if is_transferred(base) or not request.as_commissioned:
            if not standards.ids:
                raise StandardsRequiredError(
                    "it is a primary's model, and no standard of it has been scanned in this epoch"
                )
            message = f"{model.id} was deployed, and transferred from standards"
            local = structs.replace(model, axis=base.axis, unit=base.unit, window=base.window)
            model, reason, *_ = transfer_with_standards(request, local, standards, model.id)
    summary, disagreement = _test_on_recent_scans(request, model)
    return Proposal(model, f"{message}; {summary}", reason or disagreement, bool(reason))


def _collect_standards(request: RefitRequest, model: Model) -> Standards:
    """Pair the epoch's standards with their spectra on the primary of the new `model`."""
    base, previous = request.base, request.base.standards
    if model.primary.unit != base.primary.unit:
        raise InputError("its spectra are in another unit; transfer it, and deploy the result")
    scans, spectra = select_valid_spectra(base, request.standards)
    ids = [scan.standard for scan in scans]
    if previous and request.as_commissioned and not base.correction:
        # Later rows take precedence, so a new scan of a standard replaces the commissioning one.
        ids, spectra = [*previous.ids, *ids], np.vstack([previous.secondary, spectra])
    if previous and previous.ids:
        primary = build_resampler(base.primary.axis, model.primary.axis)(previous.primary)
        values = np.full((len(primary), len(model.targets)), np.nan)
        inherited = Standards(previous.ids, primary, previous.secondary, values)
        if not _is_in_calibration_set(model, inherited):
            # The primary is the same instrument, so the old model's scans on it remain valid.
            model = structs.replace(model, standards=inherited)
    return pair_standards(model, ids, spectra)


def _is_in_calibration_set(model: Model, standards: Standards) -> bool:
    """Compare the spectra as well as the ids, since another file's s001 may be another sample."""
    pairs = pair_standards(model, standards.ids, standards.primary)
    if not model.primary.calibration or len(pairs.ids) < len(standards.ids):
        return False
    # Centring removes a change of the primary in the meantime, which shifts all spectra equally.
    new, old = (rows - rows.mean(axis=0) for rows in (pairs.primary, pairs.secondary))
    difference, variation = np.linalg.norm(np.diff(new - old)), np.linalg.norm(np.diff(old))
    return bool(difference <= _MAX_REPLICATE_RATIO * variation)


def _test_on_recent_scans(request: RefitRequest, model: Model) -> tuple[str, str]:
    """Return a summary of the test and an approval reason, or reject `model`."""
    active = request.active
    if not request.scans:
        if len(model.axis) != len(active.axis):
            raise InputError(f"it needs {model.axis}, but the instrument sends {active.axis}")
        return "there were no recent scans to check it on", ""
    spectra, errors = conform_scans(model, request.scans)
    if len(errors) == len(spectra):
        raise InputError(f"it cannot read this instrument's scans: {errors[0]}")
    old_spectra = conform_scans(active, request.scans)[0]
    valid = has_valid_prediction(model, spectra)
    old_valid = has_valid_prediction(active, old_spectra)
    summary = f"{valid.sum()} of the last {len(valid)} scans have a valid prediction"
    required = min(_MIN_VALID_FRACTION, _MIN_RELATIVE_VALID_FRACTION * old_valid.mean())
    if valid.mean() < max(required, 1 - _MIN_VALID_FRACTION):
        raise (InputError if is_transferred(model) else StandardsRequiredError)(f"only {summary}")

    rmsep, old_rmsep = get_expected_rmsep(model), get_expected_rmsep(active)
    both = valid & old_valid
    if rmsep is None or old_rmsep is None or request.change_confirmed or not both.any():
        return summary, ""
    means = predict_targets(model, spectra[both]).mean(axis=0)
    old_means = predict_targets(active, old_spectra[both]).mean(axis=0)
    for target, mean, error in zip(model.targets, means, rmsep, strict=True):
        if target in active.targets:
            index = active.targets.index(target)
            bias = mean - old_means[index]
            if abs(bias) > _MAX_MEAN_DIFFERENCE_RMSEP * np.hypot(error, old_rmsep[index]):
                return summary, f"its {target} differs from the active model's by {bias:+.3g}"
    return summary, ""
