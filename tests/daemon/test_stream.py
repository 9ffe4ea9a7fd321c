"""The scan pipeline, with real Mosquitto and the daemon as its own process."""

import json
from datetime import datetime

import msgspec
import numpy as np
import pytest

from calibd.messages.codec import MAX_PAYLOAD_BYTES
from calibd.messages.kinds import EventType
from tests.support.csv_output import parse_csv
from tests.support.mqtt_async import open_test_client
from tests.support.processes import DaemonProcess, find_free_port, wait_until

PROTOCOLS = pytest.mark.parametrize("protocol", ["5", "3.1.1"])


def get_moisture(results):
    return np.array([result["moisture"] for result in results], dtype=float)


def write_csv_subset(source, directory, name, rows):
    header, *lines = source.read_text().splitlines()
    (directory / name).write_text("\n".join([header, *lines[rows]]))
    return directory / name


@PROTOCOLS
async def test_streamed_corn_results_match_predict(
    data, tmp_path, cli, daemon, mqtt_client, protocol
):
    calibration = write_csv_subset(data / "corn/m5.csv", tmp_path, "m5.csv", slice(60))
    standards = write_csv_subset(data / "corn/mp5.csv", tmp_path, "standards.csv", slice(0, 60, 4))
    scans = write_csv_subset(data / "corn/mp5.csv", tmp_path, "scans.csv", slice(60, None))
    primary, model = tmp_path / "m5.calib", tmp_path / "mp5.calib"
    assert (
        cli("fit", calibration, "--target", "moisture", "--target", "oil", "-o", primary).status
        == 0
    )
    assert cli("transfer", primary, "--secondary", standards, "-o", model).status == 0
    predicted = parse_csv(cli("predict", model, scans).out)
    daemon.configure({"line1": model}, mqtt=f'protocol = "{protocol}"').start()

    assert (await cli.in_thread("send", daemon.config, scans)).status == 0
    results = await mqtt_client.wait_for_results(20)

    assert [result["seq"] for result in results] == list(range(1, 21))
    for result, row in zip(results, predicted, strict=True):
        assert [result[key] for key in ("id", "model", "status")] == [
            row[key] for key in ("id", "model", "status")
        ]
        for key in ("moisture", "moisture_low", "moisture_high", "oil", "t2", "q"):
            assert result[key] == (pytest.approx(float(row[key]), rel=1e-6) if row[key] else None)
    true_values = np.loadtxt(scans, delimiter=",", skiprows=1, usecols=1)
    # Uncorrected, the error is 1.5.
    assert np.sqrt(np.nanmean((get_moisture(results) - true_values) ** 2)) < 0.3


async def test_unusable_message_fails_with_its_reason_and_the_stream_continues(
    daemon, mqtt_client, line
):
    valid_values = line.scans[0].tolist()
    reason_by_payload = {
        b"": "empty",
        b"\xff\x00garbage": "not JSON",
        b"[" * 100_000: "nested",
        b" " * (MAX_PAYLOAD_BYTES + 1): "limit",
        b'{"id": "x"}': "no `values`",
        json.dumps({"values": valid_values[:-1]}).encode(): "119",
        json.dumps({"values": [None, *valid_values[1:]]}).encode(): "",
        json.dumps({"values": [1.0] * 120}).encode(): "flat",
    }
    daemon.start()
    for payload in reason_by_payload:
        await mqtt_client.publish("scan", payload)
    await mqtt_client.publish_scan(line.scans[0])
    *failures, last = await mqtt_client.wait_for_results(len(reason_by_payload) + 1)

    for result, reason in zip(failures, reason_by_payload.values(), strict=True):
        assert (result["status"], result["status_code"]) == ("failure", 1)
        assert result["reason"] and reason in result["reason"]
        assert list(result) == list(last)
        assert result["moisture"] is result["moisture_low"] is None
    assert last["status"] == "normal"


async def test_msgpack_and_a_bare_array_give_the_same_prediction(daemon, mqtt_client, line):
    daemon.start()
    spectrum = line.scans[0]
    packed = msgspec.msgpack.encode({"id": 7, "values": spectrum.astype("<f4").tobytes()})
    await mqtt_client.publish("scan/msgpack", packed)
    await mqtt_client.publish("scan", spectrum.tolist())
    results = await mqtt_client.wait_for_results(2)
    assert results[0]["id"] == "7"
    np.testing.assert_allclose(
        get_moisture(results), line.model.predict(spectrum)["moisture"][0], 1e-5
    )


async def test_custom_topic_and_field_paths_are_decoded(daemon, mqtt_client, line, tmp_path, cli):
    layout = """[instrument.scan]
        topic = "hall3/nir"
        fields = { values = "data.0.absorbance", id = "meta.no", time = "ts" }"""
    daemon.configure({"line1": line.path}, instrument=layout).start()
    custom_message = {
        "meta": {"no": 12},
        "ts": 1_700_000_000_500,
        "data": [{"absorbance": list(line.scans[0])}],
    }
    await mqtt_client.client.publish("hall3/nir", json.dumps(custom_message), qos=1)
    (result,) = await mqtt_client.wait_for_results(1)
    assert (result["id"], result["status"]) == ("12", "normal")
    assert datetime.fromisoformat(result["time"]).timestamp() == 1_700_000_000.5

    table = tmp_path / "one.csv"
    table.write_text(
        f"id,{','.join(map(str, line.model.axis.values))}\na,{','.join(map(str, line.scans[0]))}\n"
    )
    await cli.in_thread("send", daemon.config, table)
    assert (await mqtt_client.wait_for_results(2))[1]["moisture"] == pytest.approx(
        result["moisture"]
    )


async def test_only_an_identical_scan_with_an_idempotency_key_is_a_duplicate(
    daemon, mqtt_client, line
):
    daemon.start()
    await mqtt_client.publish_scan(line.scans[0], id="a")
    await mqtt_client.wait_for_results(1)
    daemon.stop()
    await mqtt_client.publish_scan(line.scans[0], id="a")
    await mqtt_client.publish_scan(line.scans[1], id="a")
    await mqtt_client.publish_scan(line.scans[2])
    await mqtt_client.publish_scan(line.scans[2])
    await mqtt_client.publish_scan(line.scans[3], counter=1)
    await mqtt_client.publish_scan(line.scans[3], counter=1)
    daemon.start()
    results = sorted(await mqtt_client.wait_for_results(7), key=lambda result: result["seq"])

    assert [result["seq"] for result in results] == [1, 1, 2, 3, 4, 5, 5]
    assert results[0] == results[1] and results[5] == results[6]
    assert daemon.get_metric("calibd_scans_total") == 4
    assert daemon.get_metric("calibd_repeated_scans_total") == 2


@PROTOCOLS
async def test_retained_scan_is_skipped(daemon, mqtt_client, line, protocol):
    await mqtt_client.publish("scan", {"id": "old", "values": line.scans[0].tolist()}, retain=True)
    daemon.configure({"line1": line.path}, mqtt=f'protocol = "{protocol}"').start()
    await mqtt_client.publish("scan", {"id": "live", "values": line.scans[1].tolist()}, retain=True)
    assert [(result["seq"], result["id"]) for result in await mqtt_client.wait_for_results(1)] == [
        (1, "live")
    ]


async def test_status_follows_start_silence_stop_and_crash(daemon, mqtt_client, line):
    daemon.configure({"line1": line.path}, instrument="silence_s = 1").start()
    assert (await mqtt_client.wait_for_status(online=True))["model"] == line.model.id
    await mqtt_client.wait_for_status(online=True, status="failure")
    await mqtt_client.wait_for_event(EventType.INSTRUMENT_SILENT)
    await mqtt_client.publish_scan(line.scans[0])
    await mqtt_client.wait_until(
        lambda: any(
            s["last_scan"] and s["status"] == "normal"
            for s in mqtt_client.received["line1", "status"]
        )
    )

    assert daemon.stop() == 0
    assert "stopped" in (await mqtt_client.wait_for_status(online=False))["advice"]
    assert "Traceback" not in daemon.log
    daemon.start()
    assert (await mqtt_client.wait_for_status(online=True))["last_scan"]
    daemon.kill()
    assert (
        "crashed" in (await mqtt_client.wait_for_status(online=False, status="failure"))["advice"]
    )


async def test_instruments_keep_their_own_numbering_and_metrics(daemon, mqtt_client, line):
    unusual_name = 'hall "3" ü\\'
    daemon.configure({"line1": line.path, unusual_name: line.path}).start()
    await mqtt_client.publish_scan(line.scans[0])
    for spectrum in line.scans[:3]:
        await mqtt_client.publish_scan(spectrum, unusual_name)
    latest = (await mqtt_client.wait_for_results(3, unusual_name))[-1]

    assert (latest["seq"], latest["instrument"]) == (3, unusual_name)
    assert daemon.get_metric("calibd_scans_total", instrument="line1") == 1
    assert (
        daemon.get_metric("calibd_prediction", instrument=unusual_name, target="moisture")
        == latest["moisture"]
    )
    assert daemon.get("/healthz") == (200, "ok\n")
    await mqtt_client.publish("scan", b"?", unusual_name)
    await mqtt_client.wait_for_results(4, unusual_name)
    assert daemon.get_metric("calibd_prediction", instrument=unusual_name) is None


async def test_scan_on_the_former_topic_is_stored_as_a_failure(daemon, mqtt_client, line):
    daemon.start().stop()
    await mqtt_client.publish_scan(line.scans[0])
    daemon.configure({"line1": line.path}, instrument='scan.topic = "hall3/nir"').start()
    (result,) = await mqtt_client.wait_for_results(1)
    assert result["status"] == "failure" and "no longer" in result["reason"]


async def test_embedded_broker_delivers_large_and_many_scans(tmp_path, line):
    with DaemonProcess(tmp_path, find_free_port()) as daemon:
        daemon.configure({"line1": line.path}, mqtt="embedded = true").start()
        async with open_test_client(daemon.port) as mqtt_client:
            await mqtt_client.wait_for_status(online=True)
            # Above the broker's default limit of 20,480 bytes.
            await mqtt_client.publish_scan(line.scans[0], note="x" * 50_000)
            for spectrum in line.scans[1:300]:
                await mqtt_client.publish_scan(spectrum)
            results = await mqtt_client.wait_for_results(300)
        wait_until(lambda: daemon.get_metric("calibd_unpublished_results") == 0)
        assert daemon.stop() == 0
    np.testing.assert_allclose(
        get_moisture(results), line.model.predict(line.scans[:300])["moisture"]
    )
