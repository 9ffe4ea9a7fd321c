"""The disk is full or slow, or a file on it is damaged."""

import contextlib
import shutil
import signal
import sqlite3

import psutil
import pytest

from calibd.messages.kinds import EventType
from tests.support.fault_injection import enable_fault_injection
from tests.support.mqtt_recording import query_store, wait_until_not_ready
from tests.support.processes import TIMEOUT_S, DaemonProcess

# A file size limit that is sufficient for the log, but not for the store.
FULL_DISK_BYTES = 20_000


def limit_file_size(daemon, size):
    """Make the kernel refuse the daemon's writes beyond `size` bytes, as on a full disk."""
    if not hasattr(psutil, "RLIMIT_FSIZE"):
        pytest.skip("needs Linux, to limit another process")
    process = psutil.Process(daemon.process.pid)
    _, hard_limit = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (hard_limit if size is None else size, hard_limit))


def wait_for_fatal_error(daemon):
    assert daemon.process.wait(TIMEOUT_S) == 2
    assert "Traceback" not in daemon.log
    return daemon.log.splitlines()[-1]


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_on_a_full_disk_scans_wait_in_the_broker(daemon, recorder, line, protocol):
    daemon.configure({"line1": line.path}, mqtt=f'protocol = "{protocol}"').start()
    recorder.send_scans(20).wait_for_results()
    limit_file_size(daemon, FULL_DISK_BYTES)
    recorder.send_scans(1000)
    recorder.wait_for_status(online=True, status="failure", advice_contains="free disk space")
    wait_until_not_ready(daemon, "cannot be written")
    assert recorder.count_results() == 20

    limit_file_size(daemon, None)
    recorder.assert_delivery_guarantees(daemon)
    recorder.wait_for_status(online=True, advice="")
    assert daemon.get("/readyz")[0] == 200


def test_daemon_stops_and_restarts_on_a_full_disk(daemon, recorder):
    daemon.start()
    recorder.send_scans(20).wait_for_results()
    limit_file_size(daemon, FULL_DISK_BYTES)
    recorder.send_scans(50)
    wait_until_not_ready(daemon, "cannot be written")
    assert daemon.stop() == 0
    recorder.wait_for_status(online=False, advice_contains="stopped")

    limit_file_size(daemon.launch(), FULL_DISK_BYTES)
    assert "check the disk's space" in wait_for_fatal_error(daemon)
    daemon.start()
    recorder.assert_delivery_guarantees(daemon)


def test_first_start_on_a_full_disk_does_not_block_the_next_start(daemon, recorder):
    limit_file_size(daemon.launch(), 2000)
    assert "check the disk's space" in wait_for_fatal_error(daemon)
    daemon.start()
    recorder.send_scans(5).assert_delivery_guarantees(daemon)


def test_slow_disk_makes_larger_commits_and_a_stalled_one_is_reported(daemon, recorder):
    faults = enable_fault_injection(daemon)
    faults.set_fault("disk", 0.05)
    daemon.start()
    recorder.send_scans(1000).assert_delivery_guarantees(daemon)
    assert daemon.get_metric("calibd_commit_seconds_count") < 150

    faults.set_fault("disk", 3600)
    recorder.send_scans(5)
    recorder.wait_for_status(status="failure", advice_contains="has not finished a write")
    assert recorder.count_results() == 1000 and daemon.get("/healthz")[0] == 200
    daemon.kill()
    faults.set_fault("disk", 0)
    daemon.start()
    recorder.assert_delivery_guarantees(daemon)


def test_duplicate_is_not_published_before_its_result_is_stored(daemon, recorder, line):
    faults = enable_fault_injection(daemon)
    daemon.start()
    # So that the next scans are taken as a batch.
    recorder.send_scans(50).wait_for_results()
    faults.set_fault("disk", 3600)
    duplicate = {"id": "twice", "values": line.scans[0].tolist()}
    for _ in range(10):
        recorder.publish("scan", duplicate)
    recorder.wait_for_status(advice_contains="has not finished a write")
    assert "twice" not in recorder.results["line1"]


def test_second_daemon_on_the_same_state_is_refused(daemon, recorder, mosquitto, cli):
    daemon.start()
    with DaemonProcess(daemon.directory, mosquitto.port) as second:
        second.log_path = daemon.directory / "second.log"
        assert "in use by another calibd" in wait_for_fatal_error(second.launch())
    recorder.send_scans(5).assert_delivery_guarantees(daemon)
    assert cli("service", daemon.config, "on").status == 0
    assert daemon.get_metric("calibd_connections_total") == 1


def test_damaged_store_stops_the_daemon_and_scans_wait_for_the_backup(daemon, recorder, tmp_path):
    daemon.start()
    recorder.send_scans(200).wait_for_results()
    daemon.stop()
    path = daemon.state_dir / "calibd.db"
    intact = path.read_bytes()
    (root,) = query_store(
        daemon, "SELECT rootpage FROM sqlite_master WHERE name = 'scans_by_digest'"
    )[0]
    start = (root - 1) * 4096
    recorder.send_scans(20)
    for damaged in (
        b"",
        b"not a database" * 1000,
        intact[: len(intact) // 2],
        # Detected only when a scan is looked up.
        intact[:start] + b"\xa5" * 4096 + intact[start + 4096 :],
    ):
        path.write_bytes(damaged)
        assert "calibd.db is damaged" in wait_for_fatal_error(daemon.launch())
    path.write_bytes(intact)
    daemon.start()
    recorder.assert_delivery_guarantees(daemon)


def test_store_that_is_removed_while_in_use_stops_the_daemon(daemon):
    daemon.start()
    shutil.rmtree(daemon.state_dir)
    assert "removed or replaced" in wait_for_fatal_error(daemon)


def test_store_locked_by_another_program_is_waited_for(daemon, recorder):
    daemon.start()
    with contextlib.closing(sqlite3.connect(daemon.state_dir / "calibd.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        recorder.send_scans(5)
        wait_until_not_ready(daemon, "locked")
    recorder.assert_delivery_guarantees(daemon)


def test_damaged_snapshot_falls_back_to_the_previous_one(daemon, recorder):
    daemon.start()
    recorder.send_scans(50).wait_for_results()
    daemon.stop()
    corrupted_body = "CAST(substr(body, 1, 5) || 'x' || substr(body, 7) AS BLOB)"
    query_store(
        daemon,
        f"UPDATE entries SET body = {corrupted_body} WHERE id = (SELECT max(id) FROM entries)",
    )
    daemon.start()
    recorder.send_scans(5).assert_delivery_guarantees(daemon)
    assert "trying the snapshot before" in daemon.log


def test_damaged_model_file_stops_only_its_instrument_until_it_is_repaired(
    daemon, recorder, line, tmp_path
):
    other = tmp_path / "line2.calib"
    other.write_bytes(line.path.read_bytes()[:-100])
    daemon.configure({"line1": line.path, "line2": other}).launch()
    wait_until_not_ready(daemon, "line2.calib: the model file is damaged")
    recorder.wait_for_status(online=True)
    recorder.send_scans(5).assert_delivery_guarantees(daemon)

    shutil.copy(line.path, other)
    daemon.process.send_signal(signal.SIGHUP)
    recorder.wait_for_status("line2", online=True)
    recorder.send_scans(5, "line2").assert_delivery_guarantees(daemon)


def test_either_copy_of_a_model_replaces_a_damaged_one(daemon, recorder, line, tmp_path):
    configured = shutil.copy(line.path, tmp_path / "line1.calib")
    stored_copy = daemon.state_dir / "models" / f"{line.model.id}.calib"
    daemon.configure({"line1": configured}).start().stop()

    stored_copy.write_bytes(b"damaged")
    daemon.start().stop()
    assert stored_copy.read_bytes() == line.path.read_bytes()

    configured.write_bytes(b"damaged")
    daemon.start()
    assert "line1.calib" in recorder.wait_for_event(EventType.MODEL_FILE_UNUSABLE)["message"]
    assert recorder.send_scans().get_ordered_results()[0]["model"] == line.model.id


def test_instrument_with_lost_state_stays_offline_until_rollback(daemon, recorder, line, cli):
    daemon.configure({"line1": line.path, "line2": line.path}).start()
    recorder.send_scans(5).wait_for_results()
    daemon.stop()
    query_store(
        daemon, "UPDATE entries SET body = x'00' WHERE instrument = 'line1' AND kind = 'snapshot'"
    )
    daemon.launch()
    wait_until_not_ready(daemon, "calibd rollback")
    recorder.send_scans(5).send_scans(5, "line2").wait_for_results("line2")
    assert recorder.count_results() == 5

    assert cli("rollback", daemon.config, "--instrument", "line1", "--who", "ana").status == 0
    recorder.assert_delivery_guarantees(daemon)
    assert query_store(daemon, "SELECT who FROM audit WHERE action = 'rollback'") == [("ana",)]
    daemon.stop()
    daemon.start()
    recorder.send_scans().assert_delivery_guarantees(daemon)
