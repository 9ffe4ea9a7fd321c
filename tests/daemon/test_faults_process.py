"""Kills, stops, floods, clock steps, and faults of the monitor itself."""

import signal
from datetime import datetime

import pytest

from benchmarks import load
from benchmarks.faults import count_replay_differences, drain_backlog, run_fault_campaign
from benchmarks.soak import run_soak
from calibd.messages.kinds import EventType
from tests.support.fault_injection import enable_fault_injection
from tests.support.mqtt_recording import query_store
from tests.support.processes import wait_until
from tests.support.requirements import find_mosquitto

YEAR_S = 365 * 86_400
PROTOCOLS = pytest.mark.parametrize("protocol", ["5", "3.1.1"])


@PROTOCOLS
def test_kills_and_broker_restarts_lose_nothing(tmp_path, protocol):
    report = run_fault_campaign(tmp_path, find_mosquitto(), protocol, kills=5, restarts=1)
    assert report.scans > 100
    assert not any(report.faults.values()), report.faults


def test_backlog_is_not_held_in_memory(tmp_path):
    report = drain_backlog(tmp_path, find_mosquitto(), "5", scans=8000)
    assert report.lost == 0
    assert report.peak_mb - report.idle_mb < report.sent_mb / 2


def test_many_instruments_at_a_steady_rate_lose_nothing(tmp_path):
    report = run_soak(
        tmp_path, load.simulate_workload(120), instruments=20, rate=10, seconds=1.5, size_mb=100
    )
    assert len(report.latency_ms) == report.sent == 300 and report.numbers > 0.95 * report.sent


@PROTOCOLS
def test_stop_during_a_backlog_leaves_the_rest_in_the_broker(daemon, recorder, line, protocol):
    faults = enable_fault_injection(daemon)
    daemon.configure({"line1": line.path}, mqtt=f'protocol = "{protocol}"').start().stop()
    recorder.send_scans(3000).flush()
    faults.set_fault("disk", 0.3)
    daemon.start()
    wait_until(recorder.count_results)
    assert daemon.stop() == 0
    recorder.wait_for_status(online=False, advice_contains="stopped")
    assert query_store(daemon, "SELECT count(*) FROM scans")[0][0] < 3000

    faults.set_fault("disk", 0)
    daemon.start()
    recorder.assert_delivery_guarantees(daemon)
    assert "Traceback" not in daemon.log


def test_stop_during_the_start_is_clean(daemon, recorder, line):
    daemon.configure({f"line{number}": line.path for number in range(1, 301)}).launch()
    recorder.wait_for_status(online=True)
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log
    recorder.wait_for_status(online=False, advice_contains="stopped")
    assert query_store(daemon, "SELECT count(DISTINCT instrument) FROM entries")[0][0] < 300


@pytest.mark.parametrize(("prefix", "count"), [("", 10_000), ("slow", 500)])
def test_flood_or_slow_model_does_not_starve_another_instrument(
    daemon, recorder, line, prefix, count
):
    enable_fault_injection(daemon)
    daemon.configure({"line1": line.path, "line2": line.path}).start().stop()
    # Both wait in the broker, so the order of the store does not depend on this test's timing.
    recorder.send_scans(count, prefix=prefix).send_scans(100, "line2").flush()
    daemon.start()
    recorder.wait_for_results("line2")
    sql = """SELECT count(*) FROM scans WHERE instrument = 'line1'
             AND rowid < (SELECT max(rowid) FROM scans WHERE instrument = 'line2')"""
    assert query_store(daemon, sql)[0][0] < count / 2


def test_clock_step_drops_and_reorders_nothing(daemon, recorder, line):
    faults = enable_fault_injection(daemon)
    daemon.start()
    for offset in (0, YEAR_S, -YEAR_S, 0):
        faults.set_fault("clock", offset)
        recorder.send_scans(20).wait_for_results()
    assert daemon.get_metric("calibd_connections_total") == 1

    # Retention by age runs at the start, when a clock is most often wrong.
    daemon.stop()
    faults.set_fault("clock", 10 * YEAR_S)
    daemon.start()
    recorder.send_scans(20).wait_for_results()
    wait_until(lambda: query_store(daemon, "SELECT 1 FROM sink_offsets WHERE result_seq = 100"))
    daemon.stop()
    recorder.assert_delivery_guarantees(daemon)
    results = recorder.get_ordered_results()
    first, *others = (datetime.fromisoformat(r["received"]).timestamp() for r in results[::20])
    assert [round((time - first) / YEAR_S) for time in others] == [1, -1, 0, 10]
    assert all(result["moisture"] is not None for result in results[20:60])
    assert "instrument_silent" not in {event["type"] for event in recorder.events["line1"]}


def test_scan_that_makes_the_monitor_raise_fails_alone(daemon, recorder, line):
    enable_fault_injection(daemon)
    daemon.start().stop()
    for count in (40, 1, 0, 30):
        recorder.send_scans(count).send_scans(1, prefix="poison")
    recorder.publish("lab", {"sample": "poison", "values": {"moisture": 10}})
    recorder.send_scans(10).flush()
    daemon.start()
    results = recorder.get_ordered_results()

    expected = line.model.predict(line.scans[: len(results)])["moisture"]
    for result, moisture in zip(results, expected, strict=True):
        if result["id"].startswith("poison"):
            assert result["status"] == "failure" and "poisoned" in result["reason"]
        else:
            assert result["moisture"] == pytest.approx(moisture)
    assert "poisoned" in recorder.wait_for_event(EventType.INTERNAL_ERROR)["message"]
    assert daemon.log.count("Traceback") == 2

    daemon.kill()
    recorder.publish("scan", {"id": "poison40", "values": line.scans[40].tolist()})
    daemon.start()
    recorder.send_scans(5).assert_delivery_guarantees(daemon)


def test_reload_during_a_backlog_loses_nothing(daemon, recorder, line):
    daemon.start()
    recorder.send_scans(3000)
    wait_until(recorder.count_results)
    daemon.configure({"line1": line.path}, instrument="silence_s = 0")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in daemon.log)
    recorder.send_scans(10).assert_delivery_guarantees(daemon)


def test_retention_by_size_holds_a_running_store_to_its_limit(daemon, recorder, line):
    daemon.configure({"line1": line.path}, tables="[retention]\nsize_mb = 1").start()
    recorder.send_scans(4500).wait_for_results()
    wait_until(lambda: query_store(daemon, "SELECT count(*) FROM scans")[0][0] <= 2300, "retention")
    daemon.kill()
    daemon.start()
    assert [result["seq"] for result in recorder.send_scans().get_ordered_results()] == list(
        range(1, 4502)
    )
    daemon.stop()
    assert count_replay_differences(daemon, "line1") == 0
