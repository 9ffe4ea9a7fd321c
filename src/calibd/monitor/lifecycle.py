"""The model life cycle: from a sign of drift, through a refit, to a new active model."""

from enum import StrEnum, auto

from msgspec import structs

from calibd.drift.detector import DriftEvent, DriftEvidence, DriftSignal
from calibd.errors import InputError
from calibd.messages.inbound import Scan
from calibd.messages.kinds import EventType, RefitKind
from calibd.messages.outbound import Reply
from calibd.monitor.lineage import ModelLineage, ModelVersion, ShadowCandidate, is_transferred
from calibd.monitor.product import MonitorContext, Product
from calibd.monitor.refits import EVIDENCE_KINDS, REFIT_TRAITS, RefitJob, RefitOutcome, RefitRequest
from calibd.monitor.settings import MonitorSettings, Policy
from calibd.monitor.snapshot import ProductState
from calibd.monitor.standards import DISAGREEMENT_RMSEP
from calibd.spectra.pairing import normalize_id


class LifecycleStage(StrEnum):
    """The state of a product's life cycle, in ascending precedence. The values are published.

    An alarm leads from `WATCHING` to `GATHERING_EVIDENCE`, or to `DRIFT_DETECTED` if the policy is
    `locked`. A queued refit leads to `FITTING`. Its outcome leads back to `WATCHING` if it is
    activated, to `AWAITING_APPROVAL` if it is held, and to `GATHERING_EVIDENCE` if it is rejected.
    """

    WATCHING = auto()
    DRIFT_DETECTED = auto()
    GATHERING_EVIDENCE = auto()
    AWAITING_APPROVAL = auto()
    FITTING = auto()


class Lifecycle:
    """Coordinates an instrument's products: begins epochs, and activates or holds candidates.

    An epoch is the period since the last instrument change. Only its evidence is used in a refit.
    """

    def __init__(self, context: MonitorContext) -> None:
        self.context, self._state = context, context.state
        self.products = {name: Product(name, context) for name in context.state.products}

    def find_product(self, label: str) -> Product | None:
        """Return the product `label`. A model configured without a product serves every label."""
        return self.products.get(label) or self.products.get("")

    def get_stage(self, product: Product) -> LifecycleStage:
        """Return the stage of `product`, which is derived so that it cannot become stale."""
        if product.has_refit():
            return LifecycleStage.FITTING
        if product.lineage.candidate:
            return LifecycleStage.AWAITING_APPROVAL
        has_alarm = product.in_alarm or product.labs.alarm or product.standards.alarm
        if has_alarm or product.lineage.pending_deploy:
            locked = self._state.settings.policy == Policy.LOCKED
            return LifecycleStage.DRIFT_DETECTED if locked else LifecycleStage.GATHERING_EVIDENCE
        return LifecycleStage.WATCHING

    def apply_configuration(self, model_ids: dict[str, str], settings: MonitorSettings) -> None:
        """Activate each changed model. A product with an unchanged one keeps its state."""
        state, context = self._state, self.context
        models = {name: context.archive.get_model(key) for name, key in model_ids.items()}
        was_locked, state.settings = state.settings.policy == Policy.LOCKED, settings
        state.record_check(state.last_check_time or context.now)
        for name, product in list(self.products.items()):
            if name not in models or settings.policy == Policy.LOCKED:
                product.cancel_all_refits("the configuration has changed")
            elif was_locked and product.detector:
                product.detector.reset_backoff()
            if name not in models:
                del self.products[name], state.products[name]

        for name, model in models.items():
            epoch, provisional = state.epoch, model.provenance.provisional
            version = ModelVersion(model.id, model.id, epoch, epoch, provisional=provisional)
            if name not in self.products:
                state.products[name] = ProductState(ModelLineage(model.id, version))
                self.products[name] = Product(name, context)
                message = f"model {model.id} was loaded from the configuration"
                self.products[name].emit_event(EventType.MODEL_LOADED, message)
            product = self.products[name]
            if product.lineage.configured != model.id:
                product.lineage.set_configured(model.id)
                product.mark_standards_tried(state.standards.revision)
                product.cancel_all_refits("another model was configured")
                self.activate_model(product, version, "it is new in the configuration")
            if not is_transferred(product.base.model):
                message = (
                    f"model {product.base.model.id} has not been transferred. It is valid only "
                    "on the instrument that it was calibrated on"
                )
                product.emit_event(EventType.UNTRANSFERRED_MODEL, message)

    # Epochs and evidence

    def begin_epoch(self, start_seq: int) -> None:
        """Discard the standards, lab values and refits of the scans up to `start_seq`."""
        state = self._state
        state.epoch, state.epoch_start_seq = state.epoch + 1, start_seq
        state.standards.discard_until(start_seq)
        for product in self.products.values():
            product.labs.discard_until(start_seq)
            product.standards.prune_deviations(state.standards, new_epoch=True)
            product.cancel_refits("a new epoch has begun", EVIDENCE_KINDS)

    def exclude_scan(self, seq: int) -> None:
        """Move the start of the epoch past a scan that was taken during service or warm-up."""
        self._state.epoch_start_seq = seq
        for product in self.products.values():
            product.labs.set_start(seq)

    def handle_drift_signal(self, product: Product, signal: DriftSignal) -> None:
        """Act on a signal from the detector of `product`."""
        match signal.event:
            case DriftEvent.ALARM | DriftEvent.PROCESS_SHIFT:
                product.emit_event(EventType.DRIFT_DETECTED, signal.message, cause=signal.cause)
                if signal.event is DriftEvent.ALARM:
                    self._handle_alarm(product, signal)
            case DriftEvent.WINDOW_READY:
                product.request_fault_correction()
            case DriftEvent.ALARM_CLEARED:
                product.clear_drift(signal.message)
            case DriftEvent.PROCESS_SHIFT_CLEARED:
                product.emit_event(EventType.DRIFT_CLEARED, signal.message, cause=signal.cause)

    def _handle_alarm(self, product: Product, alarm: DriftSignal) -> None:
        others = [other for other in self.products.values() if other is not product]
        onset_seq = product.estimate_change_point(alarm)
        if onset_seq > self._state.epoch_start_seq and not any(other.in_alarm for other in others):
            self.begin_epoch(onset_seq)
            for other in others:
                if other.detector:
                    other.detector.set_external_warning()
        if self._state.settings.policy != Policy.LOCKED:
            message = "collecting scans to explain the drift"
            product.emit_event(EventType.GATHERING_EVIDENCE, message)
        product.request_standards_refit(new_alarm=True)

    def add_standard(self, scan: Scan) -> str:
        """Store and evaluate a valid spectrum of a standard, and return its result's `reason`."""
        state, store, products = self._state, self._state.standards, self.products.values()
        store.begin_session(scan.seq)
        try:
            matches = [product.base.known_ids.find_id(scan.standard) for product in products]
        except InputError as error:
            return str(error)
        name = min(filter(None, matches), default=normalize_id(scan.standard))
        # Evaluated first, since a new epoch discards the standards of earlier sessions.
        refit_due = store.add_scan(structs.replace(scan, standard=name)) and store.is_refit_point()
        state.record_check(scan.received)

        for product in products:
            product.standards.prune_deviations(store)
            product.compare_standard(store.measurements[name].scan)
            # Standards that agreed in an earlier session predate the change that this one shows.
            if (
                product.standards.get_max_deviation(name) > DISAGREEMENT_RMSEP
                and state.epoch_start_seq < store.session_start_seq
                and not any(map(self._is_handling_change, products))
            ):
                self.begin_epoch(store.session_start_seq)
            product.evaluate_standards()
            if refit_due:
                product.request_standards_refit()

        checks, prefix = [product.standards for product in products], f"standard {scan.standard}"
        if deviations := [c.get_max_deviation(name) for c in checks if name in c.deviations]:
            verdict = "is off by" if max(deviations) > DISAGREEMENT_RMSEP else "agrees, within"
            return f"{prefix} {verdict} {max(deviations):.1f} times the model's error"
        if any(matches):
            return f"{prefix} was measured"
        if any(name in check.references for check in checks):
            return f"{prefix} is new to the model; its later scans are held against this"
        return f"{prefix} is unknown to the model, and cannot be used"

    def _is_handling_change(self, product: Product) -> bool:
        """Return whether a deviating standard belongs to the change that began this epoch."""
        active, fitted = product.lineage.active, product.base.model.standards
        if product.in_alarm or product.standards.alarm or active.provisional:
            return True
        # The model may have been fitted to the first few of a set that is still being scanned. A
        # standard that it was fitted to and that now deviates indicates a new change.
        is_unfitted = fitted is not None and self._state.standards.latest_id not in fitted.ids
        return is_unfitted and active.is_refinable(self._state.epoch)

    # Refits

    def build_refit_request(self) -> RefitRequest:
        """Collect the evidence for the running job."""
        state, context, job = self._state, self.context, self._state.refits.jobs[0]
        product = self.products[job.product]
        lineage, active = product.lineage, product.lineage.active
        is_refinement = lineage.is_refinement(job.kind, state.epoch)
        other_id = lineage.history[-1].model if is_refinement else job.model
        other_model = context.archive.get_model(other_id) if other_id else None

        recent_seqs = product.state.recent_seqs
        drift = product.detector.get_evidence() if product.detector else DriftEvidence(recent_seqs)
        seqs = recent_seqs if job.kind == RefitKind.DEPLOY else drift.window_seqs
        start_seq = max(state.epoch_start_seq, drift.onset_seq)
        scans = context.archive.get_scans([seq for seq in seqs if seq > start_seq])
        corrected = REFIT_TRAITS[active.kind].confirms_change and active.epoch == state.epoch
        changed = lineage.changed_since_commissioning or product.in_alarm or product.standards.alarm
        is_lab_refit = job.kind == RefitKind.LAB
        return RefitRequest(
            refit_id=job.refit_id,
            kind=job.kind,
            instrument=context.name,
            settings=state.settings,
            active=product.model,
            base=product.base.model,
            other_model=other_model,
            scans=list(context.convert_pulses(scans, other_model or product.model)),
            standards=state.standards.get_scans(),
            standards_revision=state.standards.revision,
            check_standard_references=product.standards.references,
            labs=product.labs.build_evidence(product.lab_inputs) if is_lab_refit else None,
            in_control_spectrum=drift.in_control_spectrum,
            masks_fault=active.masks_fault,
            change_confirmed=product.in_alarm or (job.kind == RefitKind.STANDARDS and corrected),
            as_commissioned=not changed,
        )

    def handle_refit_outcome(self, outcome: RefitOutcome) -> Reply:
        """Retry, restart, reject, hold or activate the running job."""
        state, refit_id = self._state, outcome.refit_id
        if state.refits.pending_id != refit_id:
            return Reply(False, f"refit {refit_id} is no longer pending")
        job = state.refits.finish_job()
        product = self.products[job.product]
        lineage, failure = product.lineage, Reply(False, outcome.message)
        if not outcome.completed:
            message = f"refit {refit_id} failed: {outcome.message}"
            product.emit_event(EventType.REFIT_REJECTED, message)
            state.refits.retry_job(job)
            return failure
        is_waiting_deploy = job.kind == RefitKind.DEPLOY and lineage.pending_deploy
        if job.kind == RefitKind.STANDARDS or is_waiting_deploy:
            if not job.commanded and outcome.standard_count < len(state.standards.measurements):
                message = f"refit {refit_id} restarts, since more standards were scanned"
                product.emit_event(EventType.REFIT_SUPERSEDED, message)
                product.mark_standards_tried(state.standards.revision)
                state.refits.restart_job(job)
                return failure
            product.mark_standards_tried(outcome.standards_revision)

        epoch, in_alarm, reopened = state.epoch, product.in_alarm, product.labs.reopened
        if job.kind == RefitKind.LAB:
            product.labs.set_reopened(False)
        elif job.kind == RefitKind.DEPLOY:
            lineage.set_pending_deploy(job if outcome.needs_standards else None)
        if not outcome.model:
            self._handle_rejection(product, job, outcome)
            return failure
        version = lineage.active.create_successor(job.kind, outcome, epoch, in_alarm, reopened)
        return Reply(True, self._handle_candidate(job, outcome, version))

    def _handle_rejection(self, product: Product, job: RefitJob, outcome: RefitOutcome) -> None:
        message, actor = f"refit {job.refit_id} was rejected: {outcome.message}", job.actor
        product.emit_event(EventType.REFIT_REJECTED, message, actor=actor)
        if not outcome.needs_standards:
            return
        if job.kind == RefitKind.DEPLOY:
            message = f"Model {job.model} is pending. {product.format_standards_request()}"
            product.emit_event(EventType.STANDARDS_NEEDED, message, model=job.model, actor=actor)
        elif product.in_alarm or product.labs.alarm:
            product.request_standards()
            if job.kind == RefitKind.FAULT_CORRECTION:
                product.evaluate_labs()

    def _handle_candidate(self, job: RefitJob, outcome: RefitOutcome, version: ModelVersion) -> str:
        """Activate a validated candidate or hold it for approval, and return the reply."""
        product = self.products[job.product]
        settings, lineage, model_id = self._state.settings, product.lineage, version.model
        message = f"{outcome.message} ({job.reason})" if job.reason else outcome.message
        product.emit_event(EventType.REFIT_VALIDATED, message, model=model_id, actor=job.actor)

        rate_limited = not job.commanded and REFIT_TRAITS[job.kind].rate_limited
        activation_count = lineage.count_recent_activations(self.context.now)
        if outcome.approval_reason:
            reason = outcome.approval_reason
        elif settings.policy == Policy.APPROVE:
            reason = "the policy is `approve`"
        elif lineage.rolled_back and not job.commanded and job.kind != RefitKind.DEPLOY:
            reason = "the last refit was rolled back"
        elif rate_limited and activation_count >= settings.max_refits_per_day:
            reason = f"there have been {activation_count} refits within a day"
        else:
            if rate_limited:
                lineage.add_activation_time(self.context.now)
            self.activate_model(product, version, message, job.actor)
            return f"model {model_id} is active: {message}"
        lineage.set_candidate(ShadowCandidate(version, message))
        product.load_models()
        message = f"model {model_id} runs in shadow until it is approved, since {reason}: {message}"
        product.emit_event(EventType.APPROVAL_NEEDED, message, model=model_id, actor=job.actor)
        if outcome.needs_standards:
            product.request_standards()
        return message

    def activate_model(
        self, product: Product, version: ModelVersion, reason: str, actor: str = ""
    ) -> None:
        """Add `version` to the lineage of `product`, and share it if it corrects a fault."""
        is_lab_refit = version.kind == RefitKind.LAB
        product.lineage.record_activation(version, self._state.epoch, product.in_alarm)
        if is_lab_refit:
            product.labs.discard_before(version.lab_keys)
        # A lab refit during an alarm leaves the fault in the spectra, as the new in-control state.
        reset = is_lab_refit and product.in_alarm
        product.switch_model(version, reason, actor, reset, REFIT_TRAITS[version.kind].burn_in)
        if version.kind == RefitKind.FAULT_CORRECTION:
            for name, other in self.products.items():
                if other is not product and other.lineage.active.base_epoch == version.base_epoch:
                    other.request_refit(RefitJob(name, RefitKind.SHARED_CORRECTION, version.model))
