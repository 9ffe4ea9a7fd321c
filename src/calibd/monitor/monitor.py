"""One instrument's state machine: scans, lab values and commands in; results and events out."""

from collections.abc import Sequence

from msgspec import Struct, structs

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.messages.inbound import Command, Context, Lab, Scan
from calibd.messages.kinds import DriftCause, EventType
from calibd.messages.outbound import Event, Reply, Result
from calibd.monitor.archive import Archive
from calibd.monitor.classification import PROCESS_ROLES, ScanRole, ServiceState
from calibd.monitor.inputs import InputHandler
from calibd.monitor.lifecycle import Lifecycle
from calibd.monitor.product import MonitorContext, Product
from calibd.monitor.refits import RefitOutcome, RefitRequest
from calibd.monitor.scoring import ScoredBatch, escalate_status
from calibd.monitor.settings import MonitorSettings
from calibd.monitor.snapshot import MonitorState, decode_snapshot, encode_snapshot
from calibd.monitor.summary import Summary, build_summary
from calibd.status import Status

# A scan with one of these roles changes the state for the next scan, so it is scored alone.
_UNBATCHED_ROLES = (ScanRole.STANDARD, ScanRole.REFERENCE)


class Configured(Struct, frozen=True, tag="configured"):
    """The configuration, passed at every start and reload: model ids by product, and settings."""

    models: dict[str, str]
    settings: MonitorSettings


Input = Configured | Lab | Context | Command | RefitOutcome


class Monitor:
    """Scores an instrument's scans, detects drift, and runs the life cycle of its models.

    Its state depends only on its inputs and their order, not on how scans are batched, so that
    replaying a journal restores it.

    Parameters
    ----------
    name
        The instrument's name.
    archive
        Its models and earlier scans.
    snapshot
        The output of `create_snapshot` to resume from. Without one, the first input must be
        `Configured`.
    """

    def __init__(self, name: str, archive: Archive, snapshot: bytes | None = None) -> None:
        self._state = decode_snapshot(snapshot) if snapshot else MonitorState()
        self._context = MonitorContext(name, self._state, archive)
        self._lifecycle = Lifecycle(self._context)
        self._inputs = InputHandler(self._lifecycle)
        self._spectrum: Floats | None = None
        self._spectrum_model = ""

    @property
    def pending_refit_id(self) -> int | None:
        """The id of the refit that awaits its `RefitOutcome`, also after a restart."""
        return self._state.refits.pending_id

    def build_refit_request(self) -> RefitRequest:
        """Build the request for `pending_refit_id`. It reads the archive and changes no state."""
        return self._lifecycle.build_refit_request()

    def take_events(self) -> list[Event]:
        """Return the events since the last call."""
        events, self._context.events = self._context.events, []
        return events

    def get_summary(self) -> Summary:
        """Return the current status, advice and statistics."""
        return build_summary(self._lifecycle, self._spectrum, self._spectrum_model)

    def create_snapshot(self) -> bytes:
        """Serialize the complete state."""
        return encode_snapshot(self._state)

    def handle_input(self, entry: Input, now: float) -> Reply:
        """Process an input other than a scan, at the time `now`. A refusal is a failed reply."""
        self._context.now = now
        try:
            match entry:
                case Context():
                    self._state.classifier.set_context(entry)
                    return Reply(True, "")
                case Configured():
                    self._lifecycle.apply_configuration(entry.models, entry.settings)
                    return Reply(True, "configured")
                case Lab():
                    return self._inputs.add_lab(entry)
                case Command():
                    return Reply(True, self._inputs.execute_command(entry))
                case RefitOutcome():
                    return self._lifecycle.handle_refit_outcome(entry)
        except InputError as error:
            return Reply(False, str(error))
        finally:
            self._context.start_next_refit()

    def score_scans(self, scans: Sequence[Scan]) -> list[Result]:
        """Return one result for each scan, including unusable ones.

        Consecutive scans with the same product and role are scored as one batch.
        """
        state, context = self._state, self._context
        classifier, counter, labs = state.classifier, state.counter, state.labs
        changeover_scans = state.settings.changeover_scans
        results: list[Result] = []
        batch: list[Scan] = []
        batch_label, batch_role = "", ScanRole.EVIDENCE

        def flush_batch() -> None:
            if batch:
                results.extend(self._score_batch(batch, batch_label, batch_role))
                batch.clear()

        for scan in scans:
            if classifier.next_standard:
                scan = classifier.apply_announced_standard(scan)
            label = scan.product or classifier.context.product
            role = classifier.classify_scan(scan, label, changeover_scans)
            if role not in PROCESS_ROLES:
                if classifier.service_state is not ServiceState.OPERATING:
                    self._lifecycle.exclude_scan(scan.seq)
                if role in _UNBATCHED_ROLES:
                    flush_batch()
            is_counted = scan.counter is not None or counter.last is not None
            # The event for a gap must follow the events of the scans before it.
            gap = scan.counter is not None and scan.counter != (counter.last or 0) + 1
            if role is not batch_role or label != batch_label or gap:
                flush_batch()
                batch_label, batch_role = label, role
            if is_counted and (message := counter.update(scan)):
                context.now = scan.received
                context.emit_event(EventType.COUNTER_GAP, message)
            batch.append(scan)
            if labs.pending_keys and (keys := labs.find_pending_keys(scan)):
                flush_batch()
                scored = zip(scans, results, strict=False)
                unstored = [structs.replace(s, product=result.product) for s, result in scored]
                for key in keys:
                    self._inputs.match_lab(key, unstored)
                context.start_next_refit()
        flush_batch()
        return results

    def _score_batch(self, scans: list[Scan], label: str, role: ScanRole) -> list[Result]:
        state, context, lifecycle = self._state, self._context, self._lifecycle
        context.now = scans[0].received
        product = lifecycle.find_product(label)
        if product is None and not label and role not in PROCESS_ROLES:
            product = next(iter(lifecycle.products.values()), None)
        if product is None:
            results = [self._reject_unknown_product(scan, label) for scan in scans]
        elif role is ScanRole.REFERENCE:
            results = [self._handle_reference(product, scans[0], label)]
        else:
            model, provisional = product.model, product.lineage.active.provisional
            converted = context.convert_pulses(scans, model)
            batch = ScoredBatch(model, converted, label, provisional)
            results = batch.results
            self._spectrum, self._spectrum_model = batch.spectra[-1].copy(), model.id
            if role in PROCESS_ROLES:
                self._handle_process_scans(product, scans, batch, role is ScanRole.EVIDENCE)
            elif role is not ScanRole.STANDARD:
                escalate_status(results, Status.CHECK, role.value)
            elif results[0].status is not Status.FAILURE:
                escalate_status(results, Status.CHECK, lifecycle.add_standard(converted[0]))
                context.start_next_refit()
        for scan, result in zip(scans, results, strict=True):
            if scan.warning:
                result.reason = "; ".join(filter(None, [result.reason, scan.warning]))
        last = scans[-1]
        state.seq, state.received, state.scan_time = last.seq, last.received, last.time
        state.status, state.reason = results[-1].status, results[-1].reason
        context.now = last.received
        return results

    def _handle_process_scans(
        self, product: Product, scans: list[Scan], batch: ScoredBatch, is_evidence: bool
    ) -> None:
        """Update the drift statistics, and escalate the results for alarms and overdue checks."""
        state, results = self._state, batch.results
        state.standards.end_session()
        if state.standards.measurements:
            for other in self._lifecycle.products.values():
                other.request_standards_refit()
        if not (rows := batch.valid_rows):
            return
        start = 0
        for signal in product.update_drift(scans, batch, is_evidence):
            # A signal may clear the lab and standards alarms, which still apply up to its scan.
            row = rows[signal.row]
            product.apply_alarms(results[start : row + 1])
            start, self._context.now = row + 1, scans[row].received
            self._lifecycle.handle_drift_signal(product, signal)
            self._context.start_next_refit()
        product.apply_alarms(results[start:])

        if state.settings.check_hours:
            overdue = [results[row] for row in rows if state.is_check_overdue(scans[row].received)]
            escalate_status(overdue, Status.MAINTENANCE, "a check is overdue")
        if recipe := product.model.pulse:
            max_age_h = state.settings.reference_hours
            for row in rows:
                if reason := state.references.check_staleness(scans[row], recipe, max_age_h):
                    escalate_status([results[row]], Status.MAINTENANCE, reason)

    def _handle_reference(self, product: Product, scan: Scan, label: str) -> Result:
        model, emit_event = product.model, self._context.emit_event
        status, reason = Status.CHECK, ScanRole.REFERENCE.value
        if scan.error:
            status, reason = Status.FAILURE, scan.error
        elif model.pulse:
            try:
                drift_messages = self._state.references.add_reference(scan, model.pulse)
            except InputError as error:
                suffix = "; the previous reference stays" if self._state.references.current else ""
                status, reason = Status.FAILURE, f"{error}{suffix}"
                emit_event(EventType.REFERENCE_REFUSED, f"a reference was refused: {reason}")
            else:
                reason = "a reference pulse was measured"
                emit_event(EventType.REFERENCE_ACCEPTED, "a new reference is active")
                for message in drift_messages:
                    emit_event(EventType.DRIFT_DETECTED, message, cause=DriftCause.INSTRUMENT)
        provisional, fields = product.lineage.active.provisional, dict.fromkeys(model.result_fields)
        return Result(label, model.id, status, reason, provisional, fields)

    def _reject_unknown_product(self, scan: Scan, label: str) -> Result:
        products = self._lifecycle.products
        error = f"the product {label!r} is unknown" if label else "no product was named"
        reason = scan.error or f"{error}; there are models for {', '.join(products)}"
        fields = dict.fromkeys(name for p in products.values() for name in p.model.result_fields)
        return Result(label, "", Status.FAILURE, reason, provisional=False, fields=fields)
