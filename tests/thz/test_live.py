"""THz regression and library models in the daemon, through Mosquitto."""

import json
import time
from copy import replace

import numpy as np
import pytest

import calibd
from calibd.messages.scans import build_scan_messages, get_pulse_fields
from calibd.sim.thz import (
    MATERIALS,
    UNKNOWN_MATERIALS,
    Material,
    ThzInstrument,
    draw_slabs,
    measure_slabs,
)
from calibd.spectra.axis import Axis
from calibd.spectra.optics.recipes import apply_recipe
from calibd.spectra.table import Spectra

INSTRUMENT = ThzInstrument()


def measure_pellets(rng, count, instrument=INSTRUMENT):
    contents = rng.uniform(2, 20, count)
    pellets = [
        replace(slab, material=Material(1.5, 1.0, ((1.37, 0.06, content),)))
        for slab, content in zip(draw_slabs(rng, count), contents, strict=True)
    ]
    columns = {"lactose": tuple(map(str, contents))}
    return replace(measure_slabs(instrument, pellets, rng), columns=columns)


async def test_regression_survives_a_stale_reference_a_restart_and_drift(
    tmp_path, daemon, mqtt_client
):
    rng = np.random.default_rng(0)
    model = calibd.fit(measure_pellets(rng, 60), "lactose")
    model.save(tmp_path / "m.calib")
    daemon.configure({"line1": tmp_path / "m.calib"}).start()

    async def publish_and_wait(messages):
        received = mqtt_client.received["line1", "result"]
        for message in messages:
            await mqtt_client.publish("scan", message)
        await mqtt_client.wait_until(lambda: received and received[-1]["id"] == messages[-1]["id"])
        return received[-len(messages) :]

    before = measure_pellets(rng, 2)
    reference, first, second = build_scan_messages(before)
    _, stale = await publish_and_wait([reference | {"time": time.time() - 7 * 86_400}, first])
    assert stale["status"] == "maintenance" and "reference is more than" in stale["reason"]
    assert stale["lactose"] == pytest.approx(before.get_numbers("lactose")[0], abs=0.5)
    precomputed = {"id": "ready", "values": apply_recipe(model.pulse, before).values[0].tolist()}
    (result,) = await publish_and_wait([precomputed])
    assert (result["status"], result["lactose"]) == ("normal", pytest.approx(stale["lactose"]))

    daemon.kill()
    daemon.start()
    assert (await publish_and_wait([second]))[0]["status"] == "maintenance"
    after = measure_pellets(rng, 100, INSTRUMENT.with_drift(gain=0.8, delay_ps=0.2))
    _, *results = await publish_and_wait(list(build_scan_messages(after)))
    assert "+0.200 ps" in (await mqtt_client.wait_for_event("drift_detected"))["message"]
    values = np.array([result["lactose"] for result in results], dtype=float)
    has_value = np.isfinite(values)
    assert has_value.mean() >= 0.9
    assert not any("reference" in result["reason"] for result in results)
    np.testing.assert_allclose(values[has_value], after.get_numbers("lactose")[has_value], atol=0.5)


async def test_library_classifies_a_scan_on_another_axis_and_publishes_features(
    tmp_path, daemon, mqtt_client
):
    rng, f = np.random.default_rng(0), np.linspace(0.3, 2.5, 400)
    materials = {"lactose": MATERIALS["lactose"]} | UNKNOWN_MATERIALS
    values = np.array([material.compute_absorption(f) for material in materials.values()])
    library = Spectra(
        tuple(materials), Axis.from_values(f, "THz"), values, "", {"material": tuple(materials)}
    )
    calibd.fit(library, "material", publish_features=True).save(tmp_path / "m.calib")
    daemon.configure({"line1": tmp_path / "m.calib"}).start()

    axis = Axis.from_values(np.linspace(90, 8, 310), "cm-1")
    scan = materials["glucose"].compute_absorption(axis.to_unit("THz").values)
    scan += rng.normal(0, 0.3, scan.size)
    await mqtt_client.publish_scan(scan, axis=axis.values.tolist(), axis_unit="cm-1")
    await mqtt_client.publish("scan", get_pulse_fields(INSTRUMENT.measure_pulse(rng)))
    classified, pulse = await mqtt_client.wait_for_results(2)

    centers, widths, weights = np.array(json.loads(classified["material_features"])).T
    curve = np.exp(-(((f[:, None] - centers) / widths) ** 2)) @ weights
    assert classified["material"] == "glucose" and np.abs(curve - values[1]).max() < 2
    assert pulse["status"] == "failure" and pulse.keys() == classified.keys()
