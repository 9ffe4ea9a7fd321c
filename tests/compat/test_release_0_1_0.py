"""Files that release 0.1.0 (commit 0867d4c) stored open with the same content.

That release wrote release-0.1.0.zip from simulated spectra. Never regenerate it. It holds model
files, a state directory, and under expected/ what the release printed and published for them.
The daemon was killed, so each NIR journal continues past its last snapshot. The instruments are:

- lab: a lab refit, a corrected lab value, and a lab value that waits for its scan
- standards: a refit from standards
- drifting: a provisional fault correction, and the first scans of another fault
- products: two products, and a candidate that awaits approval
- thz: a classifier and its reference pulse
"""

import json
import re
import zipfile
from pathlib import Path

import pytest

import calibd
from calibd.model.file import encode_model
from calibd.model.model import decode_model
from tests.support.csv_output import parse_csv
from tests.support.processes import DaemonProcess

ARCHIVE = Path(__file__).with_name("release-0.1.0.zip")
INSTRUMENTS = ("lab", "standards", "drifting", "products", "thz")
with zipfile.ZipFile(ARCHIVE) as archive:
    PREDICTIONS = json.loads(archive.read("expected/predictions.json"))
    RESTART = json.loads(archive.read("expected/restart.json"))


@pytest.fixture
def site(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


def configure_daemon(site, port):
    return DaemonProcess(site, port).configure({}, tables=(site / "instruments.toml").read_text())


def read_expected_rows(site, name):
    return parse_csv((site / "expected" / name).read_text(encoding="utf-8"))


def assert_rows_match(rows, expected_rows):
    """A later release may add fields, and another processor may round differently."""
    assert len(rows) == len(expected_rows) > 0
    for row, expected in zip(rows, expected_rows, strict=True):
        assert {key: row[key] for key in expected} == {
            key: pytest.approx(value, rel=1e-6) if isinstance(value, float) else value
            for key, value in expected.items()
        }


@pytest.mark.parametrize("name", PREDICTIONS)
def test_model_file_keeps_its_id_and_predictions(site, name):
    model, expected = calibd.load(site / name), PREDICTIONS[name]
    prediction = model.predict(site / expected["spectra"])
    assert model.id == decode_model(encode_model(model)).id == expected["id"]
    assert prediction.status == expected["status"]
    assert_rows_match(prediction.to_rows(), expected["rows"])


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_export_is_unchanged_and_replay_reports_no_difference(site, cli, instrument):
    arguments = configure_daemon(site, 1883).config, "--instrument", instrument
    expected = read_expected_rows(site, f"export-{instrument}.csv")
    assert_rows_match(parse_csv(cli("export", *arguments).out), expected)

    replay = cli("replay", *arguments)
    counts = re.findall(r"\d+", replay.err.splitlines()[-1])
    assert counts == [str(len(expected)), "0", "0"]
    keys = ("seq", "status", "reason", "model", "product", "provisional")
    assert_rows_match(parse_csv(replay.out), [{key: row[key] for key in keys} for row in expected])


def test_audit_log_and_lab_values_are_unchanged(site, cli):
    config = configure_daemon(site, 1883).config
    assert_rows_match(parse_csv(cli("audit", config).out), read_expected_rows(site, "audit.csv"))
    labelled = cli("export", config, "--instrument", "lab", "--scans").out
    assert_rows_match(parse_csv(labelled), read_expected_rows(site, "labelled.csv"))


async def test_daemon_resumes_as_the_release_did(site, mosquitto, mqtt_client, cli):
    with configure_daemon(site, mosquitto.port).start() as daemon:
        for name, expected in RESTART["statuses"].items():
            status = await mqtt_client.wait_for_status(name, online=True)
            keys = ("status", "model", "product", "provisional", "stage", "candidate", "last_scan")
            assert [status[key] for key in keys] == [expected[key] for key in keys]

        for step in RESTART["steps"]:
            name = step["instrument"]
            if "command" in step:
                reply = await cli.in_thread(*step["command"], daemon.config, "--instrument", name)
                assert reply.status == 0, reply.err
                continue
            # The count also shows that no result that the release published is sent again.
            start = len(mqtt_client.received[name, "result"])
            for scan in step["scans"]:
                await mqtt_client.publish("scan", scan, name)
            results = await mqtt_client.wait_for_results(start + len(step["scans"]), name)
            assert_rows_match(results[start:], step["results"])

        for name, event_types in RESTART["events"].items():
            await mqtt_client.wait_for_event(event_types[-1], name)
            assert [event["type"] for event in mqtt_client.received[name, "event"]] == event_types
        assert daemon.stop() == 0

    audit = parse_csv((await cli.in_thread("audit", daemon.config)).out)
    expected = read_expected_rows(site, "audit.csv")
    assert_rows_match(audit[: len(expected)], expected)
    for name in INSTRUMENTS:
        replay = await cli.in_thread("replay", daemon.config, "--instrument", name)
        assert re.findall(r"\d+", replay.err.splitlines()[-1])[1:] == ["0", "0"]
