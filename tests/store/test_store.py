import sqlite3
from contextlib import closing

import pytest

from calibd.errors import InputError
from calibd.messages.codec import encode_json
from calibd.messages.inbound import Lab, ScanRecord
from calibd.store import schema
from calibd.store.journal import Journal
from calibd.store.retention import Pruner
from calibd.store.rows import (
    SNAPSHOT,
    AuditRow,
    EntryRow,
    ScanRow,
    SinkOffset,
    WriteBatch,
    encode_record,
)
from calibd.store.schema import MIGRATIONS, StoreError
from calibd.store.store import open_for_reading, open_for_writing

RECORD = encode_record(ScanRecord(values=bytes(8)))
AUDIT_ROW = AuditRow(1.0, "a", "deploy", "ana", "new lamp", "", "abc", "done", "")


def make_scan_rows(name, seqs):
    return [ScanRow(name, n, n, n, f"s{n}", "", n, b"%d" % n, RECORD) for n in seqs]


def test_commit_is_atomic(store):
    store.commit([WriteBatch(scans=make_scan_rows("a", range(1, 200)))])
    with pytest.raises(sqlite3.IntegrityError):
        store.commit(
            [
                WriteBatch(scans=make_scan_rows("b", [1]), audit=[AUDIT_ROW]),
                WriteBatch(scans=make_scan_rows("a", [7])),
            ]
        )
    assert Journal(store, "a").read_results(0) == [(n, b"%d" % n) for n in range(1, 200)]
    assert (Journal(store, "b").get_last_seq(), list(store.read_audit_log())) == (0, [])


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE audit SET who = 'bo'",
        "DELETE FROM audit",
        "REPLACE INTO audit VALUES (1, 2, 'a', 'deploy', 'bo', '', '', '', '', '')",
    ],
)
def test_audit_log_is_append_only(store, sql):
    store.commit([WriteBatch(audit=[AUDIT_ROW])])
    with (
        pytest.raises(sqlite3.IntegrityError, match="append-only"),
        store.begin_transaction() as writer,
    ):
        writer.execute(sql)
    store.commit([WriteBatch(audit=[AUDIT_ROW])])
    assert list(store.read_audit_log()) == [AUDIT_ROW, AUDIT_ROW]


def test_lab_correction_is_distinguished_from_a_repeat_or_a_new_value(store):
    labs = [
        Lab(sample="s1", values={"moisture": 100.0, "fat": 3.0}),
        Lab(sample="s1", values={"moisture": 10.0}),
        Lab(time=1.7e9 + 0.25, values={"fat": 4.0}),
    ]
    store.commit(
        [WriteBatch(entries=[EntryRow("a", 0, 0, "lab", encode_json(lab)) for lab in labs])]
    )
    describe_correction = Journal(store, "a").describe_lab_correction
    assert not any(map(describe_correction, [*labs[1:], Lab(sample="s1", values={"ash": 1.0})]))
    assert not Journal(store, "b").describe_lab_correction(labs[0])
    changed = Lab(sample="s1", values={"Moisture": 11.0, "fat": None})
    assert (
        describe_correction(changed) == "sample s1: Moisture from 10 to 11, fat from 3 to no value"
    )
    assert "fat from 4 to 5" in describe_correction(Lab(time=labs[2].time, values={"fat": 5.0}))


def get_schema_version(connection):
    return connection.execute("PRAGMA user_version").fetchone()[0]


def test_migration_keeps_rows_and_rolls_back_on_failure(tmp_path):
    with open_for_writing(tmp_path) as store:
        store.commit([WriteBatch(scans=make_scan_rows("a", [1, 2]))])
    add_column = "ALTER TABLE scans ADD COLUMN note TEXT DEFAULT 'none'"
    with closing(schema.open_connection(store.path)) as connection:
        with pytest.raises(sqlite3.OperationalError):
            schema.migrate_schema(
                connection, store.path, [*MIGRATIONS, add_column, "DELETE FROM scans; OOPS"]
            )
        assert get_schema_version(connection) == len(MIGRATIONS) + 1
        rows = connection.execute("SELECT seq, note FROM scans").fetchall()
        assert rows == [(1, "none"), (2, "none")]

    with pytest.raises(StoreError, match="upgrade it"), open_for_writing(tmp_path):
        pass
    with pytest.raises(StoreError, match="another version"), open_for_reading(tmp_path):
        pass


def test_lock_excludes_a_second_writer_but_not_readers(store):
    store.commit([WriteBatch(audit=[AUDIT_ROW])])
    with pytest.raises(StoreError, match="in use"), open_for_writing(store.path.parent):
        pass
    with open_for_reading(store.path.parent) as reader:
        assert list(reader.read_audit_log("a")) == [AUDIT_ROW]


def test_model_repository_rejects_an_invalid_id_and_a_mismatched_file(store, line):
    store.models.add_model(line.model)
    directory = store.path.parent / "models"
    (directory / f"{line.model.id}.calib").rename(directory / f"{line.primary.id}.calib")
    with pytest.raises(InputError, match="holds the model"):
        store.models.load_model(line.primary.id)
    with pytest.raises(InputError, match="no model"):
        store.models.load_model("../calibd")


def test_query_cost_is_independent_of_the_scan_count(tmp_path, monkeypatch):
    """SQLite's count of virtual machine steps reveals a table scan without any timing."""
    steps, connect = [], schema.open_connection

    def open_counting_connection(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 10)
        return connection

    def count_steps(count):
        with open_for_writing(tmp_path / str(count)) as store:
            for name in "ab":
                batch = WriteBatch(
                    scans=make_scan_rows(name, range(1, count + 1)),
                    entries=[EntryRow(name, n, n, SNAPSHOT, b"") for n in (0, count - 10)],
                    sink_offsets=[SinkOffset(name, "mqtt", count, 0)],
                )
                store.commit([batch])
            journal, pruner = (
                Journal(store, "b"),
                Pruner(store, sinks=["mqtt"], max_age_s=0, max_bytes=0),
            )
            steps.clear()
            assert (
                journal.get_first_seq(),
                journal.get_last_seq(),
                journal.get_last_event_number(),
            ) == (1, count, 0)
            assert [scan.seq for scan in journal.get_scans([5, 500])] == [5, 500]
            assert [scan.seq for scan in journal.find_scans_by_sample("s7")] == [7]
            assert [scan.seq for scan in journal.find_scans_between(7, 8)] == [7, 8]
            assert journal.find_results_by_digest([9]) == {RECORD: b"9"}
            assert journal.read_results(500)[0] == (501, b"501")
            assert len(next(journal.read_inputs(journal.list_snapshots()[-1]))) == 10
            assert not journal.has_command("x") and not journal.get_configured_model_ids()
            store.check_instrument("b")
            assert pruner.find_expired(1e9) and pruner.delete_step(*pruner.find_excess())
            return len(steps)

    monkeypatch.setattr(schema, "open_connection", open_counting_connection)
    assert count_steps(20_000) < 1.1 * count_steps(1000)


def test_each_sink_has_its_own_offset(store):
    offsets = [SinkOffset("a", "mqtt", 5, 1), SinkOffset("a", "opcua", 9, 0)]
    store.commit([WriteBatch(sink_offsets=[SinkOffset("a", "mqtt", 2, 0)])])
    store.commit([WriteBatch(sink_offsets=offsets)])
    journal = Journal(store, "a")
    assert [journal.get_sink_offset(sink) for sink in ("mqtt", "opcua")] == offsets
    assert Journal(store, "b").get_sink_offset("mqtt") == SinkOffset("b", "mqtt", 0, 0)
    assert (journal.get_last_seq(), journal.get_last_event_number()) == (9, 1)
