"""The broker is unreachable, unresponsive, or shared with a daemon of the same client id."""

import signal

import psutil
import pytest

from tests.support.mqtt_recording import (
    RecordingMqttClient,
    has_exited,
    query_store,
    wait_until_not_ready,
)
from tests.support.processes import DaemonProcess, Mosquitto, find_free_port, wait_until
from tests.support.requirements import find_mosquitto

PROTOCOLS = pytest.mark.parametrize("protocol", ["5", "3.1.1"])


def test_daemon_retries_a_broker_that_is_unreachable_at_start(daemon, mosquitto, recorder):
    mosquitto.stop()
    daemon.launch()
    wait_until_not_ready(daemon, "cannot connect")
    assert [daemon.get(path)[0] for path in ("/readyz", "/healthz")] == [503, 200]
    mosquitto.start()
    recorder.wait_for_status(online=True)
    recorder.send_scans(20).assert_delivery_guarantees(daemon)


@PROTOCOLS
def test_keepalive_timeout_causes_a_reconnection(daemon, mosquitto, recorder, line, protocol):
    daemon.configure({"line1": line.path}, mqtt=f'protocol = "{protocol}"\nkeepalive_s = 2').start()
    recorder.send_scans(500)
    wait_until(recorder.count_results)
    mosquitto.process.send_signal(signal.SIGSTOP)
    wait_until_not_ready(daemon, "silent")
    mosquitto.process.send_signal(signal.SIGCONT)
    recorder.send_scans(100).assert_delivery_guarantees(daemon)
    recorder.wait_for_status(online=True)


def test_lost_session_is_reported(daemon, mosquitto, line):
    daemon.start()
    mosquitto.kill()
    mosquitto.start()
    wait_until(
        lambda: query_store(daemon, "SELECT 1 FROM events WHERE instr(message, 'session_lost')")
    )
    with RecordingMqttClient(mosquitto.port, line.scans) as recorder:
        recorder.wait_for_status(online=True)
        recorder.send_scans(5).assert_delivery_guarantees(daemon)


def test_duplicate_client_id_is_reported_and_loses_no_scan(
    daemon, mosquitto, recorder, line, tmp_path
):
    daemon.start()
    with DaemonProcess(tmp_path / "second_daemon", mosquitto.port) as second_daemon:
        second_daemon.configure({"line1": line.path}).launch()

        def send_and_find_events():
            recorder.send_scans()
            return [e for e in recorder.events["line1"] if e["type"] == "connection_contested"]

        assert "'calibd-line1'" in wait_until(send_and_find_events)[0]["message"]
        # Each may hold results that it has yet to publish.
        recorder.wait_for_results()
        assert second_daemon.stop() == 0
    recorder.send_scans(5).wait_for_results()


def test_result_refused_by_the_acl_is_retried_until_allowed(tmp_path, line):
    acl = tmp_path / "acl"
    allowed = (f"topic write calibd/+/{leaf}\n" for leaf in ("scan", "status", "event"))
    acl.write_text("topic read #\n" + "".join(allowed))
    with (
        Mosquitto(find_mosquitto(), tmp_path / "broker", f"acl_file {acl}").start() as broker,
        DaemonProcess(tmp_path / "daemon", broker.port) as daemon,
        RecordingMqttClient(broker.port, line.scans) as recorder,
    ):
        daemon.configure({"line1": line.path}).launch()
        recorder.wait_for_status(online=True)
        recorder.send_scans(5)
        wait_until(lambda: "check its ACL" in daemon.log)
        acl.write_text("topic readwrite #\n")
        broker.process.send_signal(signal.SIGHUP)
        recorder.assert_delivery_guarantees(daemon)


def test_embedded_broker_is_restarted_and_exits_with_the_daemon(tmp_path, line):
    with DaemonProcess(tmp_path, find_free_port()) as daemon:
        daemon.configure({"line1": line.path}, mqtt="embedded = true").start()
        parent = psutil.Process(daemon.process.pid)
        (broker,) = parent.children()
        broker.kill()
        wait_until(
            lambda: query_store(daemon, "SELECT 1 FROM events WHERE instr(message, 'session_lost')")
        )
        wait_until(lambda: daemon.get("/readyz")[0] == 200)
        with RecordingMqttClient(daemon.port, line.scans) as recorder:
            recorder.send_scans(50).assert_delivery_guarantees(daemon)
        assert "embedded broker died" in daemon.log

        (successor,) = parent.children()
        daemon.kill()
        wait_until(lambda: has_exited(successor), "the broker to exit")
