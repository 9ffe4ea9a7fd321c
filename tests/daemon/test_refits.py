"""Drift, refits and the control commands, over real MQTT."""

import json

import numpy as np
import pytest

import calibd
from calibd.messages.kinds import EventType
from calibd.sim import faults
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import SimulatedProcess
from tests.support.csv_output import parse_csv
from tests.support.processes import DaemonProcess


class ScanStream:
    """Streams a simulated process through the secondary, and keeps the true values by scan id."""

    def __init__(self, client, name="line1"):
        self.client, self.name = client, name
        self.process = SimulatedProcess(seed=5, channels=120)
        self.instrument = make_secondary()
        self.true_values = {}

    async def send_scans(self, count, **fields):
        samples = self.process.draw_samples(count)
        ids = [f"s{len(self.true_values) + row}" for row in range(count)]
        self.true_values |= zip(ids, samples.values[:, 0].tolist(), strict=True)
        for name, values in zip(ids, self.instrument.scan(samples.spectra), strict=True):
            await self.client.publish_scan(values, self.name, id=name, sample=name, **fields)
        return ids

    def get_results_by_id(self):
        return {result["id"]: result for result in self.client.received[self.name, "result"]}

    async def score_scans(self, count, **fields):
        ids = await self.send_scans(count, **fields)
        await self.client.wait_until(lambda: ids[-1] in self.get_results_by_id())
        return [self.get_results_by_id()[name] for name in ids]

    async def send_standards(self, table):
        for name, values in zip(table.ids, self.instrument.scan(table.values), strict=True):
            await self.client.publish_scan(values, self.name, standard=name)

    def compute_rmsep(self, results):
        errors = [
            r["moisture"] - self.true_values[r["id"]] for r in results if r["moisture"] is not None
        ]
        assert len(errors) > 0.9 * len(results)
        return np.sqrt(np.mean(np.square(errors)))


def parse_csv_output(outcome):
    assert outcome.status == 0, outcome.err
    return parse_csv(outcome.out)


async def change_lamp(stream, line):
    await stream.score_scans(30)
    stream.instrument.faults.append(faults.change_lamp(0.02))
    await stream.score_scans(60)
    await stream.client.wait_for_event(EventType.STANDARDS_NEEDED, stream.name)
    await stream.send_standards(line.standards)
    await stream.score_scans(1)


async def test_drift_refit_restart_and_rollback_lose_no_scan(daemon, mqtt_client, line, cli):
    stream = ScanStream(mqtt_client)
    daemon.start()
    baseline_rmsep = stream.compute_rmsep(await stream.score_scans(150))

    stream.instrument.faults.append(faults.shift_axis(0.5))
    await stream.score_scans(250)
    assert (await mqtt_client.wait_for_event(EventType.DRIFT_DETECTED))["cause"] != "process"
    refitted_id = (await mqtt_client.wait_for_event(EventType.MODEL_ACTIVATED))["model"]
    corrected = await stream.score_scans(100)
    assert {(r["model"], r["provisional"]) for r in corrected} == {(refitted_id, True)}
    assert stream.compute_rmsep(corrected) < 1.5 * baseline_rmsep

    await stream.send_scans(40)
    daemon.kill()
    await stream.send_scans(40)
    daemon.start()
    assert {result["model"] for result in await stream.score_scans(20)} == {refitted_id}
    status = json.loads((await cli.in_thread("status", daemon.config, "--json")).out)
    assert (status["model"], status["online"]) == (refitted_id, True)

    outcome = await cli.in_thread("rollback", daemon.config, "--who", "shift B", "--why", "=a test")
    assert outcome.status == 0
    assert {result["model"] for result in await stream.score_scans(20)} == {line.model.id}

    results_by_id = stream.get_results_by_id()
    assert [results_by_id[name]["seq"] for name in stream.true_values] == list(
        range(1, len(stream.true_values) + 1)
    )
    assert all(
        result == results_by_id[result["id"]] for result in mqtt_client.received["line1", "result"]
    )

    audit = parse_csv_output(await cli.in_thread("audit", daemon.config))
    changes = [(row["model"], row["who"]) for row in audit if row["action"] == "model_activated"]
    assert changes[-2:] == [(refitted_id, "calibd"), (line.model.id, "shift B")]
    assert [row["why"] for row in audit if row["action"] == "rollback"] == ["'=a test"]

    exported = parse_csv_output(await cli.in_thread("export", daemon.config))
    replayed = parse_csv_output(await cli.in_thread("replay", daemon.config))
    for stored, recomputed, result in zip(
        exported, replayed, map(results_by_id.get, stream.true_values), strict=True
    ):
        for key in ("id", "status", "model"):
            assert stored[key] == recomputed[key] == result[key]
        for row in (stored, recomputed):
            assert (float(row["moisture"]) if row["moisture"] else None) == pytest.approx(
                result["moisture"]
            )

    locked = parse_csv_output(await cli.in_thread("replay", daemon.config, "--policy", "locked"))
    assert len(locked) == len(exported) and {row["model"] for row in locked} == {line.model.id}


async def test_candidate_waits_for_approval_across_a_restart(daemon, mqtt_client, line, cli):
    stream = ScanStream(mqtt_client)
    daemon.configure({"line1": line.path}, instrument='drift.policy = "approve"').start()
    assert "no model awaits" in (await cli.in_thread("approve", daemon.config)).err
    await change_lamp(stream, line)
    candidate = (await mqtt_client.wait_for_event(EventType.APPROVAL_NEEDED))["model"]
    daemon.stop()
    daemon.start()
    assert {result["model"] for result in await stream.score_scans(5)} == {line.model.id}

    assert (await cli.in_thread("approve", daemon.config)).status == 0
    results = await stream.score_scans(50)
    assert {result["model"] for result in results} == {candidate}
    assert stream.compute_rmsep(results) < 0.1


async def test_service_and_a_standard_give_check(daemon, mqtt_client, line, cli):
    stream = ScanStream(mqtt_client)
    daemon.configure({"line1": line.path}, instrument="drift.warm_up_s = 0").start()
    await cli.in_thread("service", daemon.config, "on")
    (during,) = await stream.score_scans(1)
    await cli.in_thread("service", daemon.config, "off")
    await cli.in_thread("measure", daemon.config, "--standard", line.standards.ids[0])
    await mqtt_client.publish_scan(stream.instrument.scan(line.standards.values[:1])[0])
    (after,) = await stream.score_scans(1)

    standard = mqtt_client.received["line1", "result"][1]
    assert (during["status"], during["moisture"], standard["status"]) == ("check", None, "check")
    assert line.standards.ids[0] in standard["reason"]
    assert after["moisture"] is not None


async def test_context_selects_the_product_model(daemon, mqtt_client, line, tmp_path):
    stream = ScanStream(mqtt_client)
    calibd.save(line.primary, tmp_path / "b.calib")
    products = f"products = {{ a = '{line.path}', b = '{tmp_path / 'b.calib'}' }}"
    await mqtt_client.publish("context", {"product": "a"}, retain=True)
    daemon.configure({"line1": None}, instrument=products).start()
    results = (
        await stream.score_scans(1)
        + await stream.score_scans(1, product="b")
        + await stream.score_scans(1, product="c")
    )
    await mqtt_client.publish("context", b"{oops")
    results += await stream.score_scans(1)

    assert [result["model"] for result in results] == [line.model.id, line.primary.id, "", ""]
    assert [result["status"] for result in results[2:]] == ["failure", "failure"]
    await mqtt_client.wait_for_event(EventType.CONTEXT_UNREADABLE)


async def test_exported_scans_carry_corrected_lab_values_and_can_be_fitted(
    daemon, mqtt_client, cli, tmp_path
):
    stream = ScanStream(mqtt_client)
    daemon.start()
    await stream.score_scans(60)
    sampled = list(stream.true_values)[::2]
    await mqtt_client.publish(
        "lab", {"sample": "s0", "values": {"moisture": 10 * stream.true_values["s0"]}}
    )
    for name in sampled:
        await mqtt_client.publish(
            "lab",
            {"sample": name, "values": {"moisture": stream.true_values[name]}, "who": "lab 2"},
        )
    await stream.score_scans(1)

    table = tmp_path / "labelled.csv"
    table.write_text(
        (await cli.in_thread("export", daemon.config, "--scans")).out, encoding="utf-8"
    )
    spectra = calibd.read_spectra(table)
    assert list(spectra.ids) == sampled
    assert spectra.get_numbers("moisture").tolist() == [
        stream.true_values[name] for name in sampled
    ]
    assert calibd.fit(spectra, ["moisture"]).primary.error[0] < 0.05
    audit = parse_csv_output(await cli.in_thread("audit", daemon.config))
    assert [row["who"] for row in audit if row["action"] == "lab_corrected"] == ["lab 2"]


async def test_new_primary_is_deployed_to_the_fleet(
    daemon, mqtt_client, line, mosquitto, cli, tmp_path
):
    (tmp_path / "key").write_text("k" * 32)
    commands = f"[commands]\nenabled = true\nkey_file = '{tmp_path / 'key'}'"
    daemon.configure(
        {"line1": line.path, "line2": line.path}, tables=commands, instrument="drift.warm_up_s = 0"
    )
    daemon.start()
    remote_config = (
        DaemonProcess(tmp_path / "remote_config", mosquitto.port)
        .configure({}, tables=commands)
        .config
    )
    streams = [ScanStream(mqtt_client, name) for name in ("line1", "line2")]
    # A service visit ends the epoch of line2's standards.
    for state in ("on", "off"):
        assert (
            await cli.in_thread("service", remote_config, state, "--instrument", "line2")
        ).status == 0
    for stream in streams:
        await stream.score_scans(60)
    samples = SimulatedInstrument().scan_table(
        SimulatedProcess(seed=9, channels=120).collect_samples(150)
    )
    calibd.save(calibd.fit(samples, ["moisture", "protein"]), tmp_path / "new.calib")

    listed = (await cli.in_thread("status", remote_config)).out
    outcome = await cli.in_thread("deploy", remote_config, tmp_path / "new.calib", "--all")

    assert "line1" in listed and "line2" in listed
    assert outcome.status == 2 and "line1: " in outcome.out and "line2: " in outcome.err
    deployed = await streams[0].score_scans(50)
    assert line.model.id not in {result["model"] for result in deployed}
    assert streams[0].compute_rmsep(deployed) < 0.1
    assert (await streams[1].score_scans(1))[0]["model"] == line.model.id
    await mqtt_client.wait_for_event(EventType.STANDARDS_NEEDED, "line2")


def test_commands_fail_when_no_daemon_runs(daemon, cli):
    for command in ("refit", "audit", "export", "replay"):
        outcome = cli(command, daemon.config)
        assert outcome.status == 2 and "daemon" in outcome.err
