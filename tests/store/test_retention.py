import pytest

from calibd.messages.codec import encode_json
from calibd.messages.inbound import Lab, ScanRecord
from calibd.monitor.monitor import Configured
from calibd.monitor.settings import MonitorSettings
from calibd.store.journal import Entry, Journal, JournalError
from calibd.store.retention import DAY_S, Pruner
from calibd.store.rows import (
    SNAPSHOT,
    AuditRow,
    EntryRow,
    EventRow,
    ScanRow,
    SinkOffset,
    WriteBatch,
    encode_record,
)

START = 1.8e9
DAYS = 10
NOW = START + DAYS * DAY_S


def fill_journal(store, name="a", *, scans_per_day=300, size=8, unpublished=0):
    """Each day has a snapshot, then scans, a lab value and an event."""
    configured = encode_json(Configured({"": "abc"}, MonitorSettings()))
    batch = WriteBatch(entries=[EntryRow(name, 0, START, "configured", configured)])
    record = encode_record(ScanRecord(values=bytes(size)))
    for day in range(DAYS):
        time, first, last = START + day * DAY_S, day * scans_per_day, (day + 1) * scans_per_day
        lab = encode_json(Lab(values={"moisture": day}, sample="s"))
        batch.entries += [
            EntryRow(name, first, time, SNAPSHOT, b""),
            EntryRow(name, last, time, "lab", lab),
        ]
        batch.scans += [
            ScanRow(name, seq, time, time, None, "", None, b"{}", record)
            for seq in range(first + 1, last + 1)
        ]
        batch.events.append(EventRow(name, day + 1, first, b"{}"))
    batch.audit.append(AuditRow(START, name, "deploy", "ana", "", "", "abc", "", ""))
    batch.sink_offsets.append(SinkOffset(name, "mqtt", DAYS * scans_per_day - unpublished, DAYS))
    store.commit([batch])
    return Journal(store, name)


def apply_retention(store, now=NOW, days=1e6, size=1e12, sinks=("mqtt",)):
    pruner = Pruner(store, sinks=sinks, max_age_s=days * DAY_S, max_bytes=size)
    truncations = pruner.find_expired(now)
    while truncation := (truncations.pop() if truncations else pruner.find_excess()):
        while pruner.delete_step(*truncation):
            pass


def read_replay_inputs(journal):
    """Return the sequence numbers and the lab values that follow the oldest snapshot."""
    items = list(journal.read_inputs(journal.list_snapshots()[0]))
    seqs = [scan.seq for item in items if not isinstance(item, Entry) for scan in item]
    return seqs, [item.input.values["moisture"] for item in items if isinstance(item, Entry)]


def test_age_limit_keeps_a_replayable_suffix(store):
    journal = fill_journal(store)
    apply_retention(store, days=3.5)
    assert read_replay_inputs(journal) == (list(range(1801, 3001)), [6, 7, 8, 9])
    assert journal.get_first_seq() == 1801
    assert [number for number, _ in journal.read_events(0)] == [7, 8, 9, 10]
    assert journal.get_configured_model_ids() == {"": "abc"}
    assert len(list(store.read_audit_log())) == 1


@pytest.mark.parametrize("limit", [{"days": 0.1}, {"size": 1}])
@pytest.mark.parametrize(
    ("unpublished", "first"), [(0, 2701), (1500, 1501), (1501, 1201), (3000, 1)]
)
def test_unpublished_results_are_kept(store, limit, unpublished, first):
    journal = fill_journal(store, unpublished=unpublished)
    apply_retention(store, **limit)
    assert read_replay_inputs(journal)[0] == list(range(first, 3001))


def test_unpublished_events_are_kept(store):
    journal = fill_journal(store)
    store.commit([WriteBatch(sink_offsets=[SinkOffset("a", "mqtt", 3000, 2)])])
    apply_retention(store, size=1)
    assert [number for number, _ in journal.read_events(0)] == list(range(3, 11))


def test_numbering_continues_after_all_scans_are_deleted(store):
    journal = fill_journal(store)
    store.commit([WriteBatch(entries=[EntryRow("a", 3000, NOW, SNAPSHOT, b"")])])
    apply_retention(store, size=1)
    assert (journal.read_results(0), journal.get_last_seq(), journal.get_last_event_number()) == (
        [],
        3000,
        10,
    )


def test_largest_journal_is_truncated_first(store):
    many_scans, large_scans = (
        fill_journal(store, "many"),
        fill_journal(store, "heavy", scans_per_day=10, size=80_000),
    )
    limit = store.get_used_bytes() / 2
    apply_retention(store, size=limit)
    assert 0.7 * limit < store.get_used_bytes() <= limit
    assert many_scans.get_first_seq() == 1 < large_scans.get_first_seq()


@pytest.mark.parametrize("step_days", [-5000, 5000])
def test_clock_step_deletes_nothing(store, step_days):
    journal = fill_journal(store)
    apply_retention(store, now=NOW + step_days * DAY_S, days=DAYS + 1)
    assert journal.get_first_seq() == 1


def test_interrupted_truncation_is_replayable_and_resumed(store):
    journal = fill_journal(store)
    pruner = Pruner(store, sinks=["mqtt"], max_age_s=0, max_bytes=1e12)
    (truncation,) = pruner.find_expired(NOW)
    assert pruner.delete_step(*truncation)
    assert read_replay_inputs(journal) == (list(range(2701, 3001)), [9])
    assert journal.get_first_seq() < 2701
    apply_retention(store, days=0)
    assert journal.get_first_seq() == 2701


def test_concurrent_truncation_raises_in_a_replay(store):
    journal = fill_journal(store)
    inputs = journal.read_inputs(journal.list_snapshots()[0])
    next(inputs)
    apply_retention(store, size=1)
    with pytest.raises(JournalError, match="are missing"):
        list(inputs)


def test_event_count_is_bounded_while_no_scans_arrive(store):
    journal = fill_journal(store, scans_per_day=0)
    events = [EventRow("a", number, 0, b"{}") for number in range(11, 3001)]
    store.commit([WriteBatch(events=events, sink_offsets=[SinkOffset("a", "mqtt", 0, 3000)])])
    apply_retention(store, size=1)
    assert journal.read_events(0)[0][0] == 2001


@pytest.mark.parametrize(
    ("sinks", "first_seq", "first_event"),
    [(["mqtt", "opcua"], 601, 2), (["mqtt"], 2701, 10), (["mqtt", "added"], 2701, 10)],
)
def test_slowest_configured_sink_limits_truncation(store, sinks, first_seq, first_event):
    journal = fill_journal(store)
    store.commit([WriteBatch(sink_offsets=[SinkOffset("a", "opcua", 700, 1)])])
    apply_retention(store, size=1, sinks=sinks)
    assert (journal.get_first_seq(), journal.read_events(0)[0][0]) == (first_seq, first_event)
