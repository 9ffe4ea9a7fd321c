"""Stores of every schema version open with all their data."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from calibd.messages.inbound import Lab
from calibd.store.journal import Journal
from calibd.store.rows import SinkOffset
from calibd.store.schema import FILE_NAME, MIGRATIONS
from calibd.store.store import open_for_reading, open_for_writing
from tests.support.mqtt_recording import RecordingMqttClient, query_store
from tests.support.processes import wait_until

VERSIONS = pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))


def restore_dump(version, state_dir):
    state_dir.mkdir()
    with closing(sqlite3.connect(state_dir / FILE_NAME)) as connection:
        connection.executescript(Path(__file__).with_name(f"version-{version}.sql").read_text())
    return state_dir


def get_schema(store):
    rows = store.fetch_rows("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
    return {name: sql.split() for name, sql in rows}, store.fetch_rows("PRAGMA user_version")


@VERSIONS
def test_migration_gives_the_current_schema_and_keeps_the_rows(version, store, tmp_path):
    with open_for_writing(restore_dump(version, tmp_path / "old")) as old:
        assert get_schema(old) == get_schema(store)
        journal = Journal(old, "line1")
        (scan,) = journal.find_scans_by_sample("s2")
        assert (scan.seq, scan.id, scan.counter) == (2, "a-2", 2)
        assert scan.values.tolist() == [0.5, 0.5]
        labs = [entry.input for _, entry in journal.read_entries()]
        assert labs == [Lab(sample="s1", values={"moisture": 10.2})]
        assert [(row.actor, row.reason) for row in old.read_audit_log()] == [
            ("shift B", "new lamp")
        ]
        assert journal.has_command("order-1") and journal.get_last_event_number() == 1
        assert journal.get_sink_offset("mqtt") == SinkOffset("line1", "mqtt", 1, 1)


@VERSIONS
def test_daemon_resumes_from_a_migrated_store(version, daemon, mosquitto, line):
    """Scan 2 was never published, and scan 1 is redelivered."""
    restore_dump(version, daemon.state_dir)
    stored = dict(query_store(daemon, "SELECT seq, result FROM scans"))
    with RecordingMqttClient(mosquitto.port, line.scans) as client:
        daemon.start()
        client.publish("scan", {"id": "a-1", "sample": "s1", "counter": 1, "values": [0.25, 0.5]})
        client.send_scans()
        wait_until(lambda: client.count_results() == 3, "the results")
        assert [client.results["line1"][id] for id in ("a-1", "a-2")] == [[stored[1]], [stored[2]]]
        assert client.get_ordered_results()[0]["seq"] == 3


@VERSIONS
def test_read_only_commands_do_not_migrate_or_write(version, cli, tmp_path):
    path = restore_dump(version, tmp_path / "state") / FILE_NAME
    config = tmp_path / "calibd.toml"
    config.write_text("[[instrument]]\nname = 'line1'\nmodel = 'line1.calib'")
    original = path.read_bytes()
    # A write transaction, as a running daemon of that version would hold, blocks any other writer.
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        path.chmod(0o444)
        assert "a-2" in cli("export", config).out
        assert "shift B,new lamp" in cli("audit", config).out
        with open_for_reading(path.parent) as store:
            journal = Journal(store, "line1")
            assert journal.get_sink_offset("mqtt") == SinkOffset("line1", "mqtt", 1, 1)
            assert (journal.get_last_seq(), journal.get_last_event_number()) == (2, 1)
    assert path.read_bytes() == original
