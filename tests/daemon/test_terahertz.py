"""Raw THz pulses through Mosquitto."""

import numpy as np
import pytest

import calibd
from calibd.messages.scans import get_pulse_fields
from calibd.sim.thz import ThzInstrument, draw_slabs, measure_slabs
from tests.support.csv_output import parse_csv


async def test_streamed_real_pulses_match_predict(data, tmp_path, cli, daemon, mqtt_client):
    index, model = data / "thz_polymers/index.csv", tmp_path / "polymers.calib"
    assert cli("fit", index, "--target", "material", "-o", model).status == 0
    predicted = parse_csv(cli("predict", model, index).out)
    daemon.configure({"line1": model}).start()

    assert (await cli.in_thread("send", daemon.config, index)).status == 0
    received = mqtt_client.received["line1", "result"]
    await mqtt_client.wait_until(lambda: received and received[-1]["id"] == predicted[-1]["id"])

    results = [result for result in received if result["status"] != "check"]
    for result, row in zip(results, predicted, strict=True):
        assert (result["id"], result["material"] or "") == (row["id"], row["material"])
        if result["material"]:
            assert result["material_confidence"] == pytest.approx(
                float(row["material_confidence"]), abs=1e-6
            )


async def test_reference_survives_a_crash_and_pulses_can_be_exported(
    tmp_path, cli, daemon, mqtt_client
):
    rng, instrument = np.random.default_rng(0), ThzInstrument()
    calibd.save(
        calibd.fit(measure_slabs(instrument, draw_slabs(rng, 40), rng), ["material"]),
        tmp_path / "m.calib",
    )
    (slab,) = draw_slabs(rng, 1)
    pulse = instrument.measure_pulse(rng, slab.material, slab.true_thickness_mm)
    sample = get_pulse_fields(pulse) | {"thickness_mm": slab.thickness_mm, "sample": "s1"}
    daemon.configure({"line1": tmp_path / "m.calib"}).start()
    await mqtt_client.publish("scan", sample | {"id": "early"})
    await mqtt_client.publish(
        "scan", get_pulse_fields(instrument.measure_pulse(rng)) | {"kind": "reference", "id": "r"}
    )
    await mqtt_client.wait_for_results(2)
    daemon.kill()
    daemon.start()
    await mqtt_client.publish("lab", {"sample": "s1", "values": {"density": 0.95}})
    await mqtt_client.publish("scan", sample | {"id": "late"})
    received = mqtt_client.received["line1", "result"]
    await mqtt_client.wait_until(lambda: received[-1]["id"] == "late")

    assert received[0]["status"] == "failure" and "reference" in received[0]["reason"]
    assert (received[1]["status"], received[-1]["material"]) == ("check", slab.name)
    (tmp_path / "out.csv").write_text(
        (await cli.in_thread("export", daemon.config, "--scans")).out, "utf-8"
    )
    assert calibd.load(tmp_path / "m.calib").predict(tmp_path / "out.csv")["material"] == [
        slab.name
    ]
