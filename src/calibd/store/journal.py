"""Reading one instrument's journal, and replaying it through a monitor."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from calibd.errors import CalibdError
from calibd.messages.codec import format_time
from calibd.messages.inbound import Lab, Scan
from calibd.messages.outbound import Event, Result
from calibd.model.model import Model
from calibd.monitor.lab_values import format_value_change
from calibd.monitor.monitor import Configured, Input, Monitor
from calibd.store.rows import SNAPSHOT, UNUSABLE, SinkOffset, compute_checksum, decode_record
from calibd.store.store import PAGE_ROWS, Store

type ReplayOutput = tuple[Scan, Result] | Event

decode_input = msgspec.json.Decoder(Input).decode

_IN_JSON_ARRAY = "IN (SELECT value FROM json_each(?))"
# Inside a JSON string these quotes would be escaped, so no field value can match.
_CHECK_STATUS_JSON = b'"status":"check"'


class JournalError(CalibdError):
    """Part of one instrument's journal is missing or unreadable."""


class Snapshot(NamedTuple):
    """Locates the monitor's state after the scan `after_seq` and every entry before `id`."""

    id: int
    after_seq: int
    time: float


class Entry(NamedTuple):
    """A monitor input other than a scan, with its arrival time."""

    time: float
    input: Input


class Journal:
    """One instrument's scans, inputs, snapshots and outputs. It implements the monitor's `Archive`.

    Attributes
    ----------
    max_visible_seq : int
        The `Archive` methods hide later scans, so that a replay cannot look ahead.
    """

    def __init__(self, store: Store, instrument: str) -> None:
        self.store = store
        self.instrument = instrument
        self.max_visible_seq = sys.maxsize

    def fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        """Run a query whose first parameter is the instrument."""
        return self.store.fetch_rows(sql, self.instrument, *parameters)

    def get_model(self, model_id: str) -> Model:
        """Load a model from the repository."""
        return self.store.models.load_model(model_id)

    def get_scans(self, seqs: Sequence[int]) -> list[Scan]:
        """Return the stored scans with these sequence numbers."""
        return self._select_scans("", f"seq {_IN_JSON_ARRAY}", to_json_array(seqs))

    def find_scans_by_sample(self, sample: str) -> list[Scan]:
        """Return the scans of a lab sample."""
        return self._select_scans("INDEXED BY scans_by_sample", "sample = ?", sample)

    def find_scans_between(self, start: float, stop: float) -> list[Scan]:
        """Return the scans with a measurement time in [start, stop]."""
        return self._select_scans("INDEXED BY scans_by_time", "time BETWEEN ? AND ?", start, stop)

    def _select_scans(self, index: str, condition: str, *parameters: object) -> list[Scan]:
        # The unary plus stops SQLite from scanning the index on `seq` up to `max_visible_seq`.
        sql = f"""SELECT seq, received, product, record FROM scans {index}
                  WHERE instrument = ? AND {condition} AND +seq <= ? ORDER BY seq"""
        rows = self.fetch_rows(sql, *parameters, self.max_visible_seq)
        return [
            msgspec.structs.replace(decode_record(record).to_scan(seq, received), product=product)
            for seq, received, product, record in rows
        ]

    def find_last_reference(self, after_seq: int, before_seq: int) -> Scan | None:
        """Return the last accepted THz reference pulse strictly between two sequence numbers."""
        sql = """SELECT seq, record FROM scans WHERE instrument = ? AND seq > ? AND seq < ?
                 AND instr(result, ?) ORDER BY seq DESC LIMIT 1"""
        while rows := self.fetch_rows(sql, after_seq, before_seq, _CHECK_STATUS_JSON):
            before_seq, record = rows[0]
            if decode_record(record).reference:
                return self.get_scans([before_seq])[0]
        return None

    def find_results_by_digest(self, digests: Sequence[int]) -> dict[bytes, bytes]:
        """Map each stored record that has one of `digests` to its result payload."""
        sql = f"""SELECT record, result FROM scans INDEXED BY scans_by_digest
                  WHERE instrument = ? AND digest {_IN_JSON_ARRAY} AND digest IS NOT NULL"""
        return dict(self.fetch_rows(sql, to_json_array(digests)))

    def read_results(self, after_seq: int) -> list[tuple[int, bytes]]:
        """Return the next page of (seq, result payload)."""
        sql = "SELECT seq, result FROM scans WHERE instrument = ? AND seq > ? ORDER BY seq LIMIT ?"
        return self.fetch_rows(sql, after_seq, PAGE_ROWS)

    def read_events(self, after_number: int) -> list[tuple[int, bytes]]:
        """Return the next page of (number, event payload)."""
        sql = """SELECT number, message FROM events WHERE instrument = ? AND number > ?
                 ORDER BY number LIMIT ?"""
        return self.fetch_rows(sql, after_number, PAGE_ROWS)

    def get_sink_offset(self, sink: str) -> SinkOffset:
        """Return the last committed offset of `sink`, or zeros if it has none."""
        sql = f"SELECT * FROM {self.store.offsets_table} WHERE instrument = ? AND sink = ?"
        rows = self.fetch_rows(sql, sink)
        return SinkOffset(*rows[0]) if rows else SinkOffset(self.instrument, sink, 0, 0)

    def get_first_seq(self) -> int:
        """Return the `seq` of the oldest stored scan, or of the next scan if none is stored."""
        return self._aggregate_rows("min(seq)", "scans") or self.get_last_seq() + 1

    def get_last_seq(self) -> int:
        """Return the `seq` of the latest scan, even if retention has deleted it."""
        acknowledged = self._aggregate_rows("max(result_seq)", self.store.offsets_table)
        return max(self._aggregate_rows("max(seq)", "scans"), acknowledged)

    def get_last_event_number(self) -> int:
        """Return the number of the latest event, even if retention has deleted it."""
        acknowledged = self._aggregate_rows("max(event_number)", self.store.offsets_table)
        return max(self._aggregate_rows("max(number)", "events"), acknowledged)

    def _aggregate_rows(self, aggregate: str, table: str) -> int:
        return self.fetch_rows(f"SELECT {aggregate} FROM {table} WHERE instrument = ?")[0][0] or 0

    def has_command(self, command_id: str) -> bool:
        """Return whether the audit log has a remote command with this id."""
        sql = "SELECT 1 FROM audit WHERE instrument = ? AND order_id = ?"
        return bool(self.fetch_rows(sql, command_id))

    def describe_lab_correction(self, lab: Lab) -> str:
        """Describe the stored lab values that `lab` changes; "" if it changes none.

        The monitor cannot do this: it keeps only recent samples, and only its targets' values.
        """
        sql = """SELECT body FROM entries INDEXED BY labs_by_sample
                 WHERE instrument = ? AND kind = 'lab' AND coalesce(
                     nullif(json_extract(CAST(body AS TEXT), '$.sample'), ''),
                     json_extract(CAST(body AS TEXT), '$.time')
                 ) = ? ORDER BY id"""
        stored_values = {
            name.casefold(): value
            for (body,) in self.fetch_rows(sql, lab.sample or lab.time)
            for name, value in msgspec.json.decode(body, type=Lab).values.items()
        }
        changes = ", ".join(
            format_value_change(name, old, new)
            for name, new in lab.values.items()
            if (old := stored_values.get(name.casefold())) not in (None, new)
        )
        prefix = "sample" if lab.sample else "the sample of"
        return changes and f"{prefix} {lab.sample or format_time(lab.time or 0)}: {changes}"

    def get_configured_model_ids(self) -> dict[str, str]:
        """Return the model ids of the last recorded configuration, by product."""
        sql = """SELECT body FROM entries WHERE instrument = ? AND kind = 'configured'
                 ORDER BY id DESC LIMIT 1"""
        rows = self.fetch_rows(sql)
        return msgspec.json.decode(rows[0][0], type=Configured).models if rows else {}

    def list_snapshots(self) -> list[Snapshot]:
        """Return the stored snapshots, oldest first."""
        sql = """SELECT id, after_seq, time FROM entries WHERE instrument = ? AND kind = ?
                 ORDER BY id"""
        return [Snapshot(*row) for row in self.fetch_rows(sql, SNAPSHOT)]

    def read_snapshot(self, snapshot: Snapshot) -> bytes | None:
        """Return the serialized monitor state, or None if the state was reset at `snapshot`.

        Raises
        ------
        JournalError
            If the snapshot is missing or fails its checksum.
        """
        rows = self.store.fetch_rows("SELECT body FROM entries WHERE id = ?", snapshot.id)
        if not rows:
            raise self._make_gap_error(snapshot.after_seq)
        body = bytes(rows[0][0])
        if body and compute_checksum(body[:-4]) != body[-4:]:
            name = f"the snapshot of {self.instrument} after scan {snapshot.after_seq}"
            raise JournalError(f"{self.store.path}: {name} is damaged")
        return body[:-4] or None

    def read_entries(
        self, start: Snapshot | None = None, stop: Snapshot | None = None
    ) -> Iterator[tuple[int, Entry]]:
        """Yield (preceding seq, entry) for the non-scan inputs between two snapshots."""
        # Without the unary plus, SQLite would sort all of the instrument's entries for each page.
        sql = """SELECT id, after_seq, time, body FROM entries WHERE +instrument = ?
                 AND id > ? AND id < ? AND kind NOT IN (?, ?) ORDER BY id LIMIT ?"""
        last_id, stop_id = start.id if start else 0, stop.id if stop else sys.maxsize
        while rows := self.fetch_rows(sql, last_id, stop_id, SNAPSHOT, UNUSABLE, PAGE_ROWS):
            yield from ((seq, Entry(time, decode_input(body))) for _, seq, time, body in rows)
            last_id = rows[-1][0]

    def read_inputs(
        self, start: Snapshot, stop: Snapshot | None = None
    ) -> Iterator[list[Scan] | Entry]:
        """Yield the monitor's inputs between two snapshots in order, with scans in pages.

        During iteration, `max_visible_seq` is the last scan before the current item.

        Raises
        ------
        JournalError
            If a scan is missing, or a record cannot be decoded.
        """
        last_seq = stop.after_seq if stop else self.get_last_seq()
        self.max_visible_seq = seq = start.after_seq
        sql = """SELECT seq, received, record FROM scans
                 WHERE instrument = ? AND seq > ? AND seq <= ? ORDER BY seq"""
        try:
            for after_seq, entry in chain(self.read_entries(start, stop), [(last_seq, None)]):
                while (count := min(after_seq - seq, PAGE_ROWS)) > 0:
                    rows = self.fetch_rows(sql, seq, seq + count)
                    if len(rows) < count:
                        raise self._make_gap_error(seq)
                    yield [decode_record(record).to_scan(*arrival) for *arrival, record in rows]
                    self.max_visible_seq = seq = seq + count
                if entry:
                    yield entry
        except msgspec.DecodeError as error:
            name = f"a record after scan {seq} of {self.instrument}"
            raise JournalError(f"{self.store.path}: {name} cannot be read ({error})") from None
        finally:
            self.max_visible_seq = sys.maxsize

    def load_monitor(self, snapshot: Snapshot) -> Monitor:
        """Return a monitor in the state of `snapshot`, with this journal as its archive."""
        return Monitor(self.instrument, self, self.read_snapshot(snapshot))

    def replay_inputs(
        self, monitor: Monitor, start: Snapshot, stop: Snapshot | None = None
    ) -> Iterator[ReplayOutput]:
        """Feed `monitor` the inputs between two snapshots, and yield its results and events."""
        for item in self.read_inputs(start, stop):
            if isinstance(item, Entry):
                monitor.handle_input(item.input, item.time)
            else:
                yield from zip(item, monitor.score_scans(item), strict=True)
            yield from monitor.take_events()

    def recover_monitor(self, snapshot: Snapshot) -> Monitor:
        """Rebuild the monitor as of the last commit, by replaying from `snapshot`."""
        monitor = self.load_monitor(snapshot)
        for _ in self.replay_inputs(monitor, snapshot):
            pass
        return monitor

    def _make_gap_error(self, after_seq: int) -> JournalError:
        return JournalError(
            f"{self.store.path}: rows after scan {after_seq} of {self.instrument} are missing; "
            "retention has just deleted them, or the store is damaged"
        )


def to_json_array(numbers: Sequence[int]) -> str:
    """Encode Python or NumPy integers as the argument of SQLite's `json_each`."""
    return str(list(map(int, numbers)))
