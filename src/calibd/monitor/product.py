"""One product's models and evidence, and the refits that the evidence calls for."""

from collections.abc import Container, Sequence
from typing import Any

from msgspec import structs

from calibd.arrays import Floats
from calibd.drift import DetectorState, create_detector
from calibd.drift.detector import DriftDetector, DriftGrade, DriftSignal
from calibd.messages.inbound import Scan
from calibd.messages.kinds import DriftCause, EventType, RefitKind
from calibd.messages.outbound import Event, Result
from calibd.model.model import Model
from calibd.monitor.archive import Archive
from calibd.monitor.lab_validation import LabInputs
from calibd.monitor.lineage import BaseModelCache, ModelVersion
from calibd.monitor.refits import EVIDENCE_KINDS, REFIT_TRAITS, RefitJob
from calibd.monitor.scoring import ScoredBatch, conform_scans, escalate_status, select_valid_spectra
from calibd.monitor.settings import Policy
from calibd.monitor.snapshot import MonitorState
from calibd.monitor.standards import FULL_SET_STANDARDS, MIN_UNATTENDED_STANDARDS
from calibd.status import Status

# A deployed model is validated on this many of the latest scans.
_MAX_RECENT_SCANS = 64
# A small change may precede its estimated onset by this many scans.
_MAX_ONSET_LAG_SCANS = 128
_EXCEEDS_INTERVAL_REASON = "instrument drift probably exceeds the interval"
_STATUS_BY_GRADE = {
    DriftGrade.SUSPECTED: (Status.MAINTENANCE, "instrument drift is suspected"),
    DriftGrade.EXCEEDS_INTERVAL: (Status.OUT_OF_SPEC, _EXCEEDS_INTERVAL_REASON),
}


class MonitorContext:
    """What the coordinators of one instrument share.

    Attributes
    ----------
    now
        The time of the input that is being processed. `Monitor` sets it.
    events
        The events that `Monitor.take_events` has not yet returned.
    """

    def __init__(self, name: str, state: MonitorState, archive: Archive) -> None:
        self.name, self.state, self.archive = name, state, archive
        self.events: list[Event] = []
        self.now = 0.0

    def emit_event(self, event_type: EventType, message: str, **fields: Any) -> None:
        """Record an event at the current time, with these further `Event` fields."""
        self.events.append(Event(type=event_type, time=self.now, message=message, **fields))

    def convert_pulses(self, scans: Sequence[Scan], model: Model) -> Sequence[Scan]:
        """Return `scans` with raw THz pulses converted to spectra, if `model` accepts pulses."""
        if model.pulse is None:
            return scans
        return self.state.references.convert_pulses(scans, model.pulse, self.archive)

    def start_next_refit(self) -> None:
        """Start the first queued refit, unless it is already running."""
        if job := self.state.refits.start_next():
            message = f"refit {job.refit_id} has started, from {REFIT_TRAITS[job.kind].evidence}"
            model = self.state.products[job.product].lineage.active.model
            fields = {"product": job.product, "model": model, "actor": job.actor}
            self.emit_event(EventType.REFIT_STARTED, message, **fields)


class Product:
    """Coordinates the components of one product: evaluates its evidence, and requests refits.

    It keeps the models of its lineage loaded, since the archive may read them from disk.

    Attributes
    ----------
    model, base, shadow_model
        The active model, its commissioned base, and the candidate that awaits approval.
    detector
        None if the base model has no drift projection.
    """

    def __init__(self, name: str, context: MonitorContext) -> None:
        self.name, self._context = name, context
        self._instrument, self._store = context.state, context.state.standards
        self.state = state = context.state.products[name]
        self.lineage, self.labs, self.standards = state.lineage, state.labs, state.standards
        self.base = BaseModelCache(context.archive.get_model(self.lineage.active.base))
        self.model = self.base.model
        self.shadow_model: Model | None = None
        self.detector: DriftDetector[DetectorState] | None = None
        self.load_models()
        self._create_detector(state.detector, burn_in=False)

    @property
    def in_alarm(self) -> bool:
        """Whether the process scans show instrument drift."""
        return self.detector is not None and self.detector.in_alarm

    @property
    def lab_inputs(self) -> LabInputs:
        """The arguments of the methods of `labs`."""
        records, projection = self._instrument.labs.records, self.base.projection
        drift_flags = self.in_alarm, self.state.needs_standards
        return LabInputs(self.model, projection, records, self._load_spectra, *drift_flags)

    @property
    def lab_keys(self) -> set[str]:
        """The lab values that are matched to its scans, or that its model was fitted to."""
        return {match.key for match in self.labs.matches}.union(self.lineage.active.lab_keys)

    def emit_event(self, event_type: EventType, message: str, **fields: Any) -> None:
        """Record an event about this product. Its `model` defaults to the active one."""
        fields.setdefault("model", self.model.id)
        self._context.emit_event(event_type, message, product=self.name, **fields)

    # Models

    def load_models(self) -> None:
        """Load the models that the lineage refers to."""
        active, candidate = self.lineage.active, self.lineage.candidate
        loaded = {m.id: m for m in (self.model, self.base.model, self.shadow_model) if m}

        def get_model(model_id: str) -> Model:
            return loaded.get(model_id) or self._context.archive.get_model(model_id)

        self.model = loaded[active.model] = get_model(active.model)
        if active.base != self.base.model.id:
            self.base = BaseModelCache(get_model(active.base))
        self.shadow_model = get_model(candidate.version.model) if candidate else None

    def switch_model(
        self, version: ModelVersion, reason: str, actor: str, reset: bool, burn_in: bool = False
    ) -> None:
        """Make `version` active from the next scan on, and evaluate the evidence again.

        Parameters
        ----------
        reset
            Whether to discard the in-control statistics, as a new base model always does.
        burn_in
            Whether the detector then assumes that the next sample is in control.
        """
        previous = self.lineage.active
        self.cancel_refits("the active model has changed", EVIDENCE_KINDS)
        self.lineage.set_active(version)
        self.state.needs_standards = False
        self.load_models()
        same_base = version.base == previous.base
        if same_base and not reset:
            self._restart_detector()
        else:
            self._create_detector(None, burn_in)
        message = f"model {version.model} replaces {previous.model}: {reason}"
        self.emit_event(EventType.MODEL_ACTIVATED, message, actor=actor)

        self.labs.rescore_matches(self.lab_inputs)
        self.evaluate_labs(allow_refit=False)
        # A correction restores the first spectra of the check standards; a recalibration does not.
        keep_references = same_base or bool(self.base.model.correction)
        self.standards.reset_deviations(keep_references=keep_references)
        if not REFIT_TRAITS[version.kind].skips_standards:
            for scan in self._store.get_scans():
                self.compare_standard(scan)
            self.evaluate_standards()

    def _confirm_model(self, evidence: str) -> None:
        if self.lineage.active.provisional:
            self.lineage.confirm_active()
            self.emit_event(EventType.CORRECTION_CONFIRMED, f"{evidence} confirms the correction")

    # Refits

    def has_refit(self, kinds: Container[RefitKind | None] = REFIT_TRAITS) -> bool:
        """Return whether a refit of one of `kinds`, by default any, is running or queued."""
        return self._instrument.refits.has_job(self.name, kinds)

    def request_refit(self, job: RefitJob) -> None:
        """Queue `job`, unless the policy is `locked`."""
        if self._instrument.settings.policy != Policy.LOCKED:
            self._instrument.refits.add_job(job)
            self._context.start_next_refit()

    def cancel_refits(self, reason: str, kinds: Container[RefitKind | None]) -> None:
        """Drop this product's jobs and its candidate, if they have one of `kinds`."""
        for job in self._instrument.refits.remove_jobs(self.name, kinds):
            if job.refit_id:
                message = f"refit {job.refit_id} was dropped: {reason}"
                self.emit_event(EventType.REFIT_REJECTED, message)
        if (candidate := self.lineage.candidate) and candidate.version.kind in kinds:
            message = f"candidate {candidate.version.model} was dropped: {reason}"
            self.emit_event(EventType.REFIT_REJECTED, message, model=candidate.version.model)
            self.lineage.set_candidate(None)
            self.shadow_model = None

    def cancel_all_refits(self, reason: str) -> None:
        """Drop this product's jobs, its candidate and its pending deployment."""
        self.cancel_refits(reason, REFIT_TRAITS)
        self.lineage.set_pending_deploy(None)

    # Process scans

    def update_drift(
        self, scans: list[Scan], batch: ScoredBatch, is_evidence: bool
    ) -> list[DriftSignal]:
        """Monitor the valid rows of a batch of process `scans`, and apply their drift grades.

        Returns
        -------
        signals
            The detector's signals, whose `row` is an index into `batch.valid_rows`.
        """
        results, prediction, rows = batch.results, batch.prediction, batch.valid_rows
        detector = self.detector
        if (candidate := self.lineage.candidate) and (model := self.shadow_model):
            converted = self._context.convert_pulses([scans[row] for row in rows], model)
            candidate.update(model.scorer(conform_scans(model, converted)[0]), prediction, rows)
        if not is_evidence:
            if detector and detector.grade:
                escalate_status([results[row] for row in rows], *_STATUS_BY_GRADE[detector.grade])
            return []
        seqs = [scans[row].seq for row in rows]
        self.state.recent_seqs = (self.state.recent_seqs + seqs)[-_MAX_RECENT_SCANS:]
        if detector is None:
            return []
        spectra, values, q = batch.spectra, prediction.values, prediction.q
        if len(rows) < len(results):
            spectra, values, q = spectra[rows], values[rows], q[rows]
        out_of_spec = Status.OUT_OF_SPEC
        refused = [results[row].status is out_of_spec for row in rows]
        output = detector.update(seqs, spectra, values, q, refused)
        for index, grade in output.grades.items():
            escalate_status([results[rows[index]]], *_STATUS_BY_GRADE[grade])
        return output.signals

    def apply_alarms(self, results: list[Result]) -> None:
        """Escalate the status of `results` for the current lab and standards alarms."""
        if self.labs.alarm:
            status = Status.OUT_OF_SPEC if self.labs.exceeds_interval else Status.MAINTENANCE
            escalate_status(results, status, self.labs.alarm)
        if self.standards.alarm:
            escalate_status(results, Status.MAINTENANCE, self.standards.alarm)

    def estimate_change_point(self, alarm: DriftSignal) -> int:
        """Return the last scan before the change that raised `alarm`.

        Process scans cannot show whether standards scanned near the onset preceded the change. If
        those show the same shift, they follow it and are tried again; otherwise they precede it.
        """
        onset_seq, session_start_seq = alarm.onset_seq, self._store.session_start_seq
        session = self._store.get_scans(session_start_seq)
        compared = [scan for scan in session if scan.standard in self.standards.deviations]
        scans, spectra = select_valid_spectra(self.model, compared)
        if not scans or scans[-1].seq < onset_seq - _MAX_ONSET_LAG_SCANS:
            return onset_seq
        assert alarm.has_same_shift
        if not alarm.has_same_shift(spectra):
            # A glass standard resembles no process scan, but may still deviate from its reference.
            return onset_seq if self.standards.alarm else max(onset_seq, scans[-1].seq)
        if not (self.standards.alarm and self.has_refit([RefitKind.STANDARDS])):
            self.cancel_refits("process scans now show the change as well", [RefitKind.STANDARDS])
            self.mark_standards_tried(0)
        return min(onset_seq, session_start_seq)

    def request_fault_correction(self) -> None:
        """Request a refit from the detector's window, unless a better one is under way."""
        candidate, policy = self.lineage.candidate, self._instrument.settings.policy
        # A correction that a cap holds back is refitted: the fault moves, and the cap expires.
        replaceable = not candidate or (
            candidate.version.kind == RefitKind.FAULT_CORRECTION and policy == Policy.AUTO
        )
        if replaceable and not self.has_refit([RefitKind.STANDARDS]):
            self.request_refit(RefitJob(self.name, RefitKind.FAULT_CORRECTION))

    def clear_drift(self, message: str) -> None:
        """Report the end of a drift alarm, and drop the correction that it called for."""
        self.state.needs_standards = False
        self.emit_event(EventType.DRIFT_CLEARED, message)
        self.cancel_refits("the drift alarm has cleared", [RefitKind.FAULT_CORRECTION])

    def start_service(self) -> None:
        """Restart drift detection. An alarm remains as a warning until scans are in control."""
        was_in_alarm, self.state.needs_standards = self.in_alarm, False
        self.lineage.record_service()
        self._restart_detector()
        if self.detector and was_in_alarm:
            self.detector.set_external_warning()

    def _create_detector(self, state: DetectorState | None, burn_in: bool) -> None:
        self.detector = self.state.detector = None
        if projection := self.base.projection:
            self.detector = create_detector(projection, self.model, state, burn_in)
            self.state.detector = self.detector.state

    def _restart_detector(self) -> None:
        if self.detector:
            self.detector.restart(self.model)
            self.state.detector = self.detector.state

    # Lab values

    def evaluate_labs(self, *, allow_refit: bool = True) -> None:
        """Raise or clear the lab alarm, confirm a provisional model, and request a lab refit."""
        had_alarm = self.labs.alarm
        confirming_key, needs_refit = self.labs.update_alarm(self.lab_inputs)
        if (alarm := self.labs.alarm) and not had_alarm:
            self.emit_event(EventType.DRIFT_DETECTED, alarm, cause=DriftCause.UNDETERMINED)
        elif had_alarm and not alarm:
            self.emit_event(EventType.DRIFT_CLEARED, "the predictions agree with the lab again")
            self.cancel_refits("the lab alarm has cleared", [RefitKind.LAB])
        if confirming_key:
            self._confirm_model(f"the lab value of {confirming_key}")
        if allow_refit and (self.labs.reopened or (needs_refit and not self.lineage.candidate)):
            self.request_refit(RefitJob(self.name, RefitKind.LAB))

    def _load_spectra(self, seqs: list[int]) -> tuple[list[Scan], Floats]:
        scans = self._context.convert_pulses(self._context.archive.get_scans(seqs), self.model)
        return select_valid_spectra(self.model, scans)

    # Standards

    def compare_standard(self, scan: Scan) -> None:
        """Record the deviation of a stored standard under the active model."""
        suspect = self.in_alarm or self.lineage.active.provisional
        self.standards.compare_scan(scan, self.model, self.base, suspect)

    def evaluate_standards(self) -> None:
        """Raise or clear the standards alarm, and confirm a provisional model."""
        store, check, had_alarm = self._store, self.standards, self.standards.alarm
        if not check.deviations:
            return
        check.update_alarm()
        if check.alarm and not had_alarm and not self.in_alarm:
            message = f"{check.alarm} with the model: they or the instrument have changed"
            self.emit_event(EventType.DRIFT_DETECTED, message, cause=DriftCause.UNDETERMINED)
            if len(store.measurements) < MIN_UNATTENDED_STANDARDS:
                self.emit_event(EventType.STANDARDS_NEEDED, self.format_standards_request())
        elif had_alarm and not check.alarm and not self.in_alarm:
            self.emit_event(EventType.DRIFT_CLEARED, "most of the standards agree with the model")
            self.cancel_refits("the standards agree with the active model", [RefitKind.STANDARDS])
        if check.confirms_model(store.latest_id):
            self._confirm_model(f"standard {store.latest_id}")

    def request_standards_refit(self, *, new_alarm: bool = False) -> None:
        """Request a refit if there are untried standards and a reason to use them."""
        store, active, deploy = self._store, self.lineage.active, self.lineage.pending_deploy
        if self.state.tried_revision == store.revision or not store.measurements:
            return
        if self.has_refit([RefitKind.STANDARDS, RefitKind.DEPLOY]):
            return
        if deploy:
            job = structs.replace(deploy, refit_id=0, commanded=False)
        else:
            job, epoch = RefitJob(self.name, RefitKind.STANDARDS), self._instrument.epoch
            suspect = new_alarm or self.standards.alarm or (self.detector and self.detector.grade)
            improvable = active.kind == RefitKind.JSDA or active.is_refinable(epoch)
            full_set = len(store.get_scans(store.session_start_seq)) >= FULL_SET_STANDARDS
            if not (self.model.predictor.predicts_numbers and (suspect or improvable or full_set)):
                return
            known_ids, references = self.base.known_ids, self.standards.references
            if not any(name in known_ids or name in references for name in store.measurements):
                return
        self.mark_standards_tried(store.revision)
        self.request_refit(job)

    def mark_standards_tried(self, revision: int) -> None:
        """Request no unattended refit from standards while the store has this `revision`."""
        self.state.tried_revision = revision

    def request_standards(self) -> None:
        """Ask the operator for standards, once per alarm."""
        if not self.state.needs_standards:
            self.state.needs_standards = True
            self.emit_event(EventType.STANDARDS_NEEDED, self.format_standards_request())

    def format_standards_request(self) -> str:
        """Return a sentence that names the standards to scan next."""
        recommended, scanned = self.base.recommended_standards, self._store.measurements
        names = [name for name in recommended if name not in scanned] or recommended
        if not names:
            return "Transfer the model again: it holds no standards to compare with."
        action = "Measure a reference pulse, and then scan" if self.model.pulse else "Scan"
        if len(names) == 1:
            return f"{action} standard {names[0]}."
        return f"{action} standards {', '.join(names[:-1])} and {names[-1]}."
