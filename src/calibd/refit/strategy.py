"""The interface of a refit strategy, and the operations that several strategies share.

A strategy fits a candidate from a `RefitRequest`, and ends in one of three ways:

- It accepts the candidate by returning a `Proposal`.
- It requires approval by returning a `Proposal` with an `approval_reason`.
- It rejects the refit by raising `InputError`, or `StandardsRequiredError` if standards would help.

The monitor requests only a deployment for a classifier, so every other strategy can rely on
`request.base` to predict numbers.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Bools, Floats
from calibd.errors import InputError
from calibd.model.model import Model
from calibd.model.records import Provenance
from calibd.model.regression import Regression, average_regressions
from calibd.monitor.refits import RefitRequest
from calibd.monitor.scoring import select_valid_spectra
from calibd.status import Status

type RefitStrategy = Callable[[RefitRequest], Proposal]

# The smallest window from which a refit without labels is attempted.
_MIN_SCANS = 24


class Proposal(Struct, frozen=True, eq=False):
    """The result of a strategy.

    Attributes
    ----------
    model : Model or None
        The candidate. Only `run_refit` uses None, to record a rejection.
    message : str
        What the candidate changes, and the evidence for it.
    approval_reason : str
        Why the candidate needs approval under any policy; empty if it does not.
    resolvable_by_standards : bool
        Whether scanning standards is an alternative to that approval.
    lab_keys : tuple of str
        The lab values from which the candidate was fitted.
    """

    model: Model | None
    message: str
    approval_reason: str = ""
    resolvable_by_standards: bool = True
    lab_keys: tuple[str, ...] = ()


class StandardsRequiredError(InputError):
    """The evidence does not support a refit, and only standards can resolve the problem."""


def record_refit(
    request: RefitRequest, model: Model, method: str, note: str, *, provisional: bool = False
) -> Model:
    """Return `model` with the provenance of a refit of the request's active model.

    `method` and `note` are hashed into the model's id, so a replay depends on their exact text.
    """
    provenance = Provenance("refit", method, request.active.id, provisional, notes=(note,))
    return structs.replace(model, provenance=provenance)


def select_recent_spectra(request: RefitRequest, model: Model) -> Floats:
    """Return the request's valid process scans as (scans, channels), or reject too few of them."""
    spectra = select_valid_spectra(model, request.scans)[1]
    if len(spectra) < _MIN_SCANS:
        raise InputError(f"{len(spectra)} recent scans are too few; {_MIN_SCANS} are required")
    return spectra


def has_valid_prediction(model: Model, spectra: Floats) -> Bools:
    """Flag the (scans, channels) spectra for which `model` would publish a value."""
    return np.array([Status(code).has_number for code in model.scorer(spectra).status_code])


def get_regression(model: Model) -> Regression:
    """Return the linear form of the model's predictor, or reject a model that has none."""
    if (regression := model.predictor.linear_form) is None:
        raise InputError("this refit needs a linear model; transfer it again and deploy the result")
    return regression


def merge_regressions(mask: Bools, selected: Regression, default: Regression) -> Regression:
    """Combine `selected` for the targets in the (targets,) `mask` with `default` for the others."""
    merged = average_regressions([selected, default], [1.0 * mask, 1.0 - mask])
    return Regression(tuple(term for term in merged.terms if term.weights.any()), merged.intercept)


def check_prediction_shift(request: RefitRequest, shift: Floats, setting: str) -> str:
    """Return an approval reason if a correction is larger than a setting allows, or else "".

    Parameters
    ----------
    shift : (targets,)
        The mean change in the predictions, relative to the base model's.
    setting : str
        The `MonitorSettings` field that holds the limit, in calibration standard deviations.
    """
    base, limit = request.base, getattr(request.settings, setting)
    if base.expected_spectra is None:
        return ""
    shift_sd = np.abs(shift) / base.predictor(base.expected_spectra).std(axis=0)
    if shift_sd.max() <= limit:
        return ""
    return (
        f"it moves {base.targets[shift_sd.argmax()]} by {shift_sd.max():.1f} standard "
        f"deviations since the last standards, and {setting} is {limit:g}"
    )
