"""Event sourcing of the monitor: every input is journalled with the output that it caused."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from calibd.config.models import load_configured_models
from calibd.config.settings import InstrumentSettings
from calibd.connectors.base import OutputBatch
from calibd.errors import CalibdError, InputError
from calibd.messages.codec import encode_json
from calibd.messages.inbound import Command, Lab, Scan, ScanRecord
from calibd.messages.kinds import EventType
from calibd.messages.outbound import Event, Reply, Result, encode_event, encode_result
from calibd.messages.scans import mark_invalid
from calibd.monitor.monitor import Configured, Input, Monitor
from calibd.store import rows
from calibd.store.journal import Journal, JournalError
from calibd.store.retention import DAY_S
from calibd.store.rows import AuditRow, EntryRow, EventRow, ScanRow, WriteBatch
from calibd.store.schema import StoreError

log = logging.getLogger(__name__)

# These bound the replay at a restart, and the granularity of retention, which truncates the
# journal only at a snapshot.
_SNAPSHOT_INTERVAL_SCANS = 2000
_SNAPSHOT_INTERVAL_S = 3600.0
_IDLE_SNAPSHOT_INTERVAL_S = DAY_S / 2
# The audit log's actor for a lab value that names none, and for the daemon's own decisions.
_UNKNOWN_ACTOR = "(not stated)"
_DAEMON_ACTOR = "calibd"


class LostStateError(CalibdError):
    """An instrument's state cannot be restored from its journal and its models."""


class ReceivedScan(NamedTuple):
    """A decoded scan message, with its arrival time and its original payload."""

    record: ScanRecord
    received: float
    payload: bytes


class EventSourcedMonitor:
    """A monitor, recovered from `journal`, that accumulates the rows for its next commit.

    After each input or batch of scans, commit the rows of `take_output` before the next one: the
    monitor reads earlier scans from the journal, and is recovered from it after an exception.

    Attributes
    ----------
    monitor : Monitor
        Replaced by each recovery.
    seq : int
        The number of the last scan scored, which may not be committed yet.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.seq = self._snapshot_seq = journal.get_last_seq()
        self.monitor = self._recover_monitor()
        self._name = journal.instrument
        self._has_snapshot = bool(journal.list_snapshots())
        # 0 makes a snapshot due at once.
        self._snapshot_time = 0.0
        self._event_number = journal.get_last_event_number()
        self._output = OutputBatch()
        self._logged_errors: set[tuple[str, type]] = set()

    def _recover_monitor(self) -> Monitor:
        """Rebuild the monitor as of the last commit."""
        journal = self.journal
        if not (snapshots := journal.list_snapshots()):
            return Monitor(journal.instrument, journal)
        try:
            return journal.recover_monitor(snapshots[-1])
        except JournalError as error:
            if len(snapshots) == 1:
                raise
            log.warning("%s; trying the snapshot before", error)
            return journal.recover_monitor(snapshots[-2])

    def take_output(self) -> OutputBatch:
        """Return the output since the last call."""
        output, self._output = self._output, OutputBatch()
        return output

    def score_scans(self, batch: Sequence[ReceivedScan]) -> None:
        """Score the new scans of `batch`, and look up the results of the redelivered ones."""
        bodies = [rows.encode_record(item.record) for item in batch]
        digests = [
            rows.compute_digest(body) if item.record.has_idempotency_key else None
            for item, body in zip(batch, bodies, strict=True)
        ]
        keys = [digest for digest in digests if digest is not None]
        result_by_body = self._find_stored_results(batch, bodies, keys) if keys else {}
        # Whole records are compared only if a digest recurs, which saves hashing each one twice.
        may_have_duplicates = bool(result_by_body) or len(set(keys)) < len(keys)
        new_indices, duplicate_bodies = [], []
        for index, body in enumerate(bodies):
            if may_have_duplicates and digests[index] is not None:
                if body in result_by_body:
                    duplicate_bodies.append(body)
                    continue
                result_by_body[body] = b""
            new_indices.append(index)

        output = self._output
        scans, results = self._score_new_scans([batch[index] for index in new_indices])
        for index, scan, result in zip(new_indices, scans, results, strict=True):
            message = encode_result(self._name, scan, result)
            if duplicate_bodies:
                result_by_body[bodies[index]] = message
            # Scoring may have marked the record as invalid.
            body = rows.encode_record(batch[index].record) if scan.error else bodies[index]
            columns = scan.seq, scan.received, scan.time, scan.sample or None, result.product
            output.rows.scans.append(ScanRow(self._name, *columns, digests[index], message, body))
        self.seq += len(scans)
        output.scans += scans
        output.results += results
        output.duplicate_results += [result_by_body[body] for body in duplicate_bodies]
        self._record_events(self.monitor.take_events())

    def _find_stored_results(
        self, batch: Sequence[ReceivedScan], bodies: list[bytes], digests: list[int]
    ) -> dict[bytes, bytes]:
        """Return the stored results that have these digests, by encoded record."""
        if stored := self.journal.find_results_by_digest(digests):
            # A scan that made the monitor raise was stored as its payload, not as its record.
            unmatched = stored.keys() - set(bodies)
            by_payload = {rows.decode_record(body).payload: stored[body] for body in unmatched}
            for item, body in zip(batch, bodies, strict=True):
                if item.payload and item.payload in by_payload:
                    stored[body] = by_payload[item.payload]
        return stored

    def _score_new_scans(self, batch: list[ReceivedScan]) -> tuple[list[Scan], list[Result]]:
        scans = [
            record.to_scan(seq, received)
            for seq, (record, received, _) in enumerate(batch, self.seq + 1)
        ]
        try:
            return scans, self.monitor.score_scans(scans) if scans else []
        except StoreError:
            raise
        except Exception as error:
            self._recover_from_error("a scan could not be scored", error)
        # The source would redeliver a poison message for ever. So the batch is scored again scan
        # by scan, and each scan that raises becomes a `failure`.
        snapshot, start = self.monitor.create_snapshot(), 0
        results: list[Result] = []
        for index, (record, received, payload) in enumerate(batch):
            try:
                results += self.monitor.score_scans([scans[index]])
            except StoreError:
                raise
            except Exception as error:
                mark_invalid(record, format_error(error), payload)
                scans[index] = record.to_scan(scans[index].seq, received)
                self.monitor = Monitor(self._name, self.journal, snapshot)
                results[start:] = self.monitor.score_scans(scans[start : index + 1])
                self._record_events(self.monitor.take_events())
                snapshot, start = self.monitor.create_snapshot(), index + 1
        return scans, results

    def _recover_from_error(self, description: str, error: Exception) -> None:
        """Discard the monitor, whose state `error` may have left inconsistent."""
        # Logged once, so that an error on every scan does not fill the disk with tracebacks.
        if (key := (description, type(error))) not in self._logged_errors:
            self._logged_errors.add(key)
            log.error("%s: %s", self._name, description, exc_info=error)
        self.monitor = self._recover_monitor()

    def handle_input(self, entry: Input, now: float, command_id: str = "") -> Reply:
        """Apply and journal an input other than a scan, and return the monitor's reply."""
        kind = str(entry.__struct_config__.tag)
        try:
            reply = self.monitor.handle_input(entry, now)
        except Exception as error:
            if isinstance(error, StoreError) or not self._has_snapshot:
                raise
            self._recover_from_error(f"the {kind} could not be handled", error)
            kind, reply = rows.UNUSABLE, Reply(False, format_error(error))
            self.record_event(Event(type=EventType.INTERNAL_ERROR, time=now, message=reply.message))
        self.record_entry(kind, encode_json(entry), now)
        events = self.monitor.take_events()
        if isinstance(entry, Command):
            self.audit_command(entry, reply, now, command_id)
        elif isinstance(entry, Lab):
            self._audit_lab_correction(entry, events, now)
            if events:
                # A replay cannot match this value once retention has deleted its scan.
                self._snapshot_time = 0.0
        self._record_events(events, entry.reason if isinstance(entry, Command | Lab) else "")
        return reply

    def record_entry(self, kind: str, body: bytes, now: float) -> None:
        """Journal an entry after the last scan. A replay skips one of the kind `rows.UNUSABLE`."""
        self._output.rows.entries.append(EntryRow(self._name, self.seq, now, kind, body))

    def record_event(self, event: Event) -> None:
        """Number, journal and log an event."""
        self._event_number += 1
        message = encode_event(self._name, self._event_number, event)
        self._output.rows.events.append(EventRow(self._name, self._event_number, self.seq, message))
        self._output.events.append(event)
        log.info("%s: %s: %r", self._name, event.type, event.message)

    def _record_events(self, events: list[Event], reason: str = "") -> None:
        """Record the monitor's events. `reason` is the one given with the input, if any."""
        for event in events:
            self.record_event(event)
            if event.type in (EventType.MODEL_LOADED, EventType.MODEL_ACTIVATED):
                self._audit_event(event, event.actor or _DAEMON_ACTOR, reason)
                # A later version may decide differently, so a restart must not replay this.
                self._snapshot_time = 0.0

    def _audit_lab_correction(self, lab: Lab, events: list[Event], now: float) -> None:
        """Write the one audit row for a lab value that changes an earlier one.

        The monitor knows only its targets and recent samples, and the journal only what retention
        has kept. So either may be the one that detects the change.
        """
        detected = (event.message for event in events if event.type == EventType.LAB_CORRECTED)
        if change := next(detected, "") or self.journal.describe_lab_correction(lab):
            event = Event(type=EventType.LAB_CORRECTED, time=now, message=change)
            self._audit_event(event, lab.actor or _UNKNOWN_ACTOR, lab.reason)

    def _audit_event(self, event: Event, actor: str, reason: str) -> None:
        details = reason or event.message, event.product, event.model, event.message
        row = AuditRow(event.time, self._name, event.type, actor, *details, "")
        self._output.rows.audit.append(row)

    def audit_command(self, command: Command, reply: Reply, now: float, command_id: str) -> None:
        """Write the audit row for a command and its reply."""
        message = reply.message if reply.ok else f"refused: {reply.message}"
        request = command.action, command.actor, command.reason, command.product, command.model
        self._output.rows.audit.append(AuditRow(now, self._name, *request, message, command_id))

    def is_snapshot_due(self, now: float) -> bool:
        """Return whether enough scans or time have passed since the last snapshot."""
        count = self.seq - self._snapshot_seq
        interval_s = _SNAPSHOT_INTERVAL_S if count else _IDLE_SNAPSHOT_INTERVAL_S
        return count >= _SNAPSHOT_INTERVAL_SCANS or abs(now - self._snapshot_time) >= interval_s

    def record_snapshot(self, now: float) -> None:
        """Journal the monitor's state, followed by its checksum."""
        state = self.monitor.create_snapshot()
        self.record_entry(rows.SNAPSHOT, state + rows.compute_checksum(state), now)
        self._snapshot_seq, self._snapshot_time, self._has_snapshot = self.seq, now, True


def format_error(error: Exception) -> str:
    """Describe an exception for a result, an event or a reply."""
    return str(error) if isinstance(error, CalibdError) else f"internal error: {error!r:.200}"


def restore_monitor(
    settings: InstrumentSettings, journal: Journal
) -> tuple[EventSourcedMonitor, dict[str, str]]:
    """Recover an instrument's monitor, and apply its current settings. This blocks.

    Returns
    -------
    aggregate : EventSourcedMonitor
        With the new configuration and a snapshot as its uncommitted output.
    model_ids : dict
        The id of each product's configured model.

    Raises
    ------
    InputError
        If the monitor rejects the configuration, or a model file is unusable at the first start.
    LostStateError
        If the journal cannot be replayed.
    """
    model_ids, model_error = {}, None
    try:
        # First, since this replaces a damaged stored copy that the monitor is about to load.
        for product, model in load_configured_models(settings).items():
            journal.store.models.add_model(model)
            model_ids[product] = model.id
    except InputError as error:
        if not (model_ids := journal.get_configured_model_ids()):
            raise
        model_error = error
    try:
        aggregate = EventSourcedMonitor(journal)
    except StoreError, OSError:
        raise
    except Exception as error:
        # Falling back to the configured model would silently undo every correction since.
        raise LostStateError(
            f"its state cannot be restored: {format_error(error)}. Restore a backup, or reset it "
            "to the configured models with `calibd rollback`"
        ) from error

    now = time.time()
    if model_error:
        log.error("%s: %s", settings.name, model_error)
        message = f"{model_error}. The active models are unchanged."
        aggregate.record_event(Event(type=EventType.MODEL_FILE_UNUSABLE, time=now, message=message))
    if not (reply := aggregate.handle_input(Configured(model_ids, settings.drift), now)).ok:
        raise InputError(reply.message)
    aggregate.record_snapshot(now)
    return aggregate, model_ids


def build_state_reset(journal: Journal, command: Command) -> WriteBatch:
    """Build the empty snapshot, with its audit row, that makes the next start use a new monitor."""
    now, name = time.time(), journal.instrument
    message = "Its state was lost, so it was reset to the configured models."
    request = command.action, command.actor, command.reason
    entry = EntryRow(name, journal.get_last_seq(), now, rows.SNAPSHOT, b"")
    return WriteBatch(entries=[entry], audit=[AuditRow(now, name, *request, "", "", message, "")])
