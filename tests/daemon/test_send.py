"""`calibd send`, with files and with a watched directory."""

import sys

import pytest

from tests.support.processes import ChildProcess, wait_until


def write_scan_file(directory, name, line, row):
    pairs = zip(line.model.axis.values, line.scans[row], strict=True)
    (directory / f"{name}.csv").write_text(
        "nm,absorbance\n" + "".join(f"{x},{y}\n" for x, y in pairs)
    )


def test_sending_without_a_subscriber_is_an_error(daemon, line, tmp_path, cli):
    write_scan_file(tmp_path, "a", line, 0)
    outcome = cli("send", daemon.config, tmp_path / "a.csv")
    assert outcome.status == 2 and "start `calibd run`" in outcome.err


def test_unreachable_broker_is_named_in_the_error(daemon, mosquitto, line, tmp_path, cli):
    write_scan_file(tmp_path, "a", line, 0)
    mosquitto.stop()
    outcome = cli("send", daemon.config, tmp_path / "a.csv")
    assert outcome.status == 2 and f"127.0.0.1:{mosquitto.port}" in outcome.err


async def test_each_watched_file_is_sent_once_across_restarts(daemon, mqtt_client, line, tmp_path):
    directory = tmp_path / "drop"
    directory.mkdir()
    write_scan_file(directory, "first", line, 0)
    argv = [sys.executable, "-m", "calibd", "send", daemon.config, "--watch", directory]
    with ChildProcess(argv, tmp_path / "watch.log") as watcher:
        watcher.launch()
        wait_until(lambda: watcher.assert_running() and "reconnecting" in watcher.log)
        daemon.start()
        wait_until(lambda: "first.csv: sent" in watcher.log)
        watcher.kill()
        write_scan_file(directory, "second", line, 1)
        watcher.launch()
        results = await mqtt_client.wait_for_results(2)

    assert [(result["seq"], result["id"]) for result in results] == [(1, "first"), (2, "second")]
    expected = line.model.predict(line.scans[:2])["moisture"]
    assert [result["moisture"] for result in results] == pytest.approx(list(expected))
