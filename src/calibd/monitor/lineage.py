"""One product's active, earlier and candidate models."""

from functools import cached_property

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats
from calibd.drift.projection import get_drift_projection
from calibd.messages.kinds import RefitKind
from calibd.model.model import Model
from calibd.model.prediction import Prediction
from calibd.monitor.refits import REFIT_TRAITS, RefitJob, RefitOutcome
from calibd.numerics.splits import select_kennard_stone
from calibd.spectra.pairing import IdIndex
from calibd.status import Status

# Bounds on the snapshot size.
_MAX_HISTORY = 100
_MAX_LAB_KEYS = 100
_SECONDS_PER_DAY = 86_400.0
# With ten standards, a transfer is about as accurate as a recalibration.
_RECOMMENDED_STANDARD_COUNT = 10
# Kennard-Stone selection among more samples would delay the scans.
_MAX_SELECTION_SAMPLES = 300


def is_transferred(model: Model) -> bool:
    """Return whether `model` was made for a secondary instrument."""
    return model.provenance.origin in ("transfer", "refit") or bool(model.instrument)


class ModelVersion(Struct, frozen=True, forbid_unknown_fields=True):
    """One model in a product's lineage.

    Attributes
    ----------
    model, base
        Its id, and that of the commissioned model that it corrects; equal if it corrects none.
    kind
        The refit that produced it; None for a configured model.
    epoch, base_epoch
        The epochs in which it and `base` were created.
    lab_keys
        The lab values that it was fitted to.
    masks_fault
        Whether those compensate for an instrument change that the spectra still show.
    """

    model: str
    base: str
    epoch: int
    base_epoch: int
    kind: RefitKind | None = None
    provisional: bool = False
    lab_keys: tuple[str, ...] = ()
    masks_fault: bool = False

    def create_successor(
        self, kind: RefitKind, outcome: RefitOutcome, epoch: int, in_alarm: bool, reopened: bool
    ) -> ModelVersion:
        """Create the version of a candidate that was fitted while this one was active.

        Parameters
        ----------
        in_alarm
            Whether the process scans show drift.
        reopened
            Whether a lab refit replaces the earlier ones, because a lab value was corrected.
        """
        model = outcome.model
        if REFIT_TRAITS[kind].new_base:
            return ModelVersion(model, model, epoch, epoch, kind, outcome.provisional)
        version = structs.replace(self, model=model, kind=kind, epoch=epoch)
        if kind != RefitKind.LAB:
            return structs.replace(version, provisional=outcome.provisional)
        lab_keys = outcome.lab_keys if reopened else self.lab_keys + outcome.lab_keys
        keys = tuple(dict.fromkeys(lab_keys))[-_MAX_LAB_KEYS:]
        provisional = self.provisional and not outcome.lab_keys
        masked = self.masks_fault or bool(in_alarm and outcome.lab_keys)
        return structs.replace(version, provisional=provisional, lab_keys=keys, masks_fault=masked)

    def is_refinable(self, epoch: int) -> bool:
        """Return whether it was fitted to standards of `epoch`, so that more would improve it."""
        return self.kind == RefitKind.STANDARDS and self.epoch == epoch


class ShadowCandidate(Struct, forbid_unknown_fields=True):
    """A model that is scored in shadow until it is approved.

    Attributes
    ----------
    scan_count, valid_prediction_count, compared_count
        The scans that it scored, that it predicted, and that both it and the active model did.
    difference_sums
        By target: the sum over the compared scans of its prediction minus the active model's.
    """

    version: ModelVersion
    message: str
    scan_count: int = 0
    valid_prediction_count: int = 0
    compared_count: int = 0
    difference_sums: dict[str, float] = {}

    def update(self, shadow: Prediction, active: Prediction, rows: list[int]) -> None:
        """Add the `shadow` predictions for the given `rows` of the `active` predictions."""
        self.scan_count += len(rows)
        self.valid_prediction_count += sum(Status(code).has_number for code in shadow.status_code)
        active_columns = dict(zip(active.targets, active.values.T, strict=False))
        differences = {
            target: column - active_columns[target][rows]
            for target, column in zip(shadow.targets, shadow.values.T, strict=False)
            if target in active_columns
        }
        compared = np.isfinite(np.array(list(differences.values()))).all(axis=0)
        for target, column in differences.items():
            total = self.difference_sums.get(target, 0.0)
            self.difference_sums[target] = total + float(column[compared].sum())
        self.compared_count += int(compared.sum()) if differences else 0

    def get_statistics(self) -> dict[str, float]:
        """Return the value of `ProductSummary.shadow`."""
        if not self.scan_count:
            return {}
        count, valid_fraction = self.compared_count, self.valid_prediction_count / self.scan_count
        means = {target: total / count for target, total in self.difference_sums.items() if count}
        return {"scans": float(self.scan_count), "share_with_number": valid_fraction} | means


class ModelLineage(Struct, forbid_unknown_fields=True):
    """The versions of one product's model.

    Attributes
    ----------
    configured
        The id of the model in the configuration.
    history
        The rollback targets, latest last.
    pending_deploy
        A deployed primary model that waits for standards.
    changed_since_commissioning
        Whether the instrument is known to have changed since the base model was created.
    rolled_back
        Whether the last model change was a rollback, so that the next refit needs approval.
    activation_times
        Of the rate-limited activations in the last day.
    """

    configured: str
    active: ModelVersion
    history: list[ModelVersion] = []
    candidate: ShadowCandidate | None = None
    pending_deploy: RefitJob | None = None
    changed_since_commissioning: bool = False
    rolled_back: bool = False
    activation_times: list[float] = []

    def set_configured(self, model_id: str) -> None:
        """Record a newly configured model."""
        self.configured = model_id

    def set_active(self, version: ModelVersion) -> None:
        """Make `version` active, and drop any candidate."""
        self.active, self.candidate = version, None

    def set_candidate(self, candidate: ShadowCandidate | None) -> None:
        """Replace or drop the candidate."""
        self.candidate = candidate

    def set_pending_deploy(self, job: RefitJob | None) -> None:
        """Replace or drop the deployment that waits for standards."""
        self.pending_deploy = job

    def confirm_active(self) -> None:
        """End the provisional state of the active model."""
        self.active = structs.replace(self.active, provisional=False)

    def is_refinement(self, kind: RefitKind | None, epoch: int) -> bool:
        """Return whether a refit of `kind` only repeats the active one with more standards."""
        return kind == self.active.kind and self.active.is_refinable(epoch) and bool(self.history)

    def record_activation(self, version: ModelVersion, epoch: int, in_alarm: bool) -> None:
        """Update the history for `version`, which is about to replace the active model."""
        if not self.is_refinement(version.kind, epoch):
            self.history = [*self.history, self.active][-_MAX_HISTORY:]
        if self.candidate and self.candidate.version == version:
            self.candidate = None
        self.rolled_back = False
        if REFIT_TRAITS[version.kind].new_base:
            self.changed_since_commissioning = False
        elif version.kind != RefitKind.LAB or in_alarm:
            self.changed_since_commissioning = True

    def record_rollback(self, model_id: str) -> ModelVersion | None:
        """Cut the history at its last entry with `model_id`, or its last if "", and return that."""
        self.rolled_back = True
        while self.history:
            if model_id in ("", (version := self.history.pop()).model):
                self.changed_since_commissioning |= version.base != self.active.base
                return version
        return None

    def record_service(self) -> None:
        """Record that a service visit has changed the instrument."""
        self.changed_since_commissioning, self.rolled_back = True, False

    def count_recent_activations(self, now: float) -> int:
        """Return the number of rate-limited activations within a day of `now`."""
        times = self.activation_times
        self.activation_times = [time for time in times if abs(now - time) < _SECONDS_PER_DAY]
        return len(self.activation_times)

    def add_activation_time(self, now: float) -> None:
        """Count a rate-limited activation."""
        self.activation_times.append(now)


class BaseModelCache:
    """A commissioned `model`, with its drift `projection` and other data derived from it alone."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.projection = get_drift_projection(model)

    @cached_property
    def known_ids(self) -> IdIndex:
        """The samples whose primary spectrum the model holds."""
        calibration, standards = self.model.primary.calibration, self.model.standards
        ids = (*(standards.ids if standards else ()), *(calibration.ids if calibration else ()))
        return IdIndex(ids, "the model")

    @cached_property
    def recommended_standards(self) -> tuple[str, ...]:
        """The transfer's standards, which the plant has, padded with calibration samples if few."""
        calibration, standards = self.model.primary.calibration, self.model.standards
        ids = list(standards.ids if standards else ())
        if calibration and len(ids) < _RECOMMENDED_STANDARD_COUNT // 2:
            step = -(-len(calibration.ids) // _MAX_SELECTION_SAMPLES)
            spectra = calibration.spectra[::step]
            rows = select_kennard_stone(spectra, min(_RECOMMENDED_STANDARD_COUNT, len(spectra)))
            ids += [calibration.ids[step * row] for row in rows]
        return tuple(dict.fromkeys(ids))[:_RECOMMENDED_STANDARD_COUNT]

    @np.errstate(all="ignore")
    def predict(self, spectrum: Floats) -> Floats:
        """Predict (targets,) from one corrected spectrum, without status checks or lab bias."""
        return self.model.predictor(spectrum[None])[0]

    def predict_standard(self, standard: str) -> Floats:
        """Return the expected (targets,) predictions for one of `known_ids`."""
        standards, primary = self.model.standards, self.model.primary
        if standards and standard in standards.ids:
            return self.predict(standards.secondary[standards.ids.index(standard)])
        assert primary.calibration
        rows = [row for row, name in enumerate(primary.calibration.ids) if name == standard]
        return primary.predictor(primary.calibration.spectra[rows]).mean(axis=0)
