from datetime import UTC, datetime

import numpy as np
import pytest
from msgspec import structs

import calibd
from calibd.messages.inbound import Lab
from calibd.sim.instrument import make_secondary
from calibd.sim.process import SimulatedProcess
from calibd.spectra.optics.recipes import apply_recipe
from calibd.store.store import PAGE_ROWS


def format_iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def export_scans(cli, history, *options):
    outcome = cli("export", history.config, "--scans", *options)
    assert outcome.status == 0, outcome.err
    path = history.config.with_name("exported.csv")
    path.write_text(outcome.out, encoding="utf-8")
    return path


def test_results_match_published_and_formulas_are_escaped(create_history, line, run_csv_command):
    history = create_history(line.model)
    history.send_spectra(line.scans[: PAGE_ROWS + 10])
    history.send_messages([{"id": "=1+1", "sample": 'a,"b"\n@c', "values": [1, 2]}])

    *valid_rows, invalid_row = run_csv_command("export", history.config)
    assert list(invalid_row) == list(history.published[0])
    for row, result in zip(valid_rows, history.published[:-1], strict=True):
        assert (int(row["seq"]), row["time"]) == (result["seq"], result["time"])
        assert float(row["protein_high"]) == result["protein_high"]
    assert (invalid_row["id"], invalid_row["sample"], invalid_row["moisture"]) == (
        "'=1+1",
        'a,"b"\n@c',
        "",
    )


def test_filters_select_by_time_and_product_with_each_models_columns(
    create_history, line, run_csv_command
):
    fat_model = structs.replace(line.model, targets=("moisture", "fat"))
    history = create_history({"a": line.model, "b": fat_model})
    start_time = history.now
    history.send_spectra(line.scans[:5], product="a")
    history.send_spectra(line.scans[:5], product="b")
    history.send_spectra(line.scans[:1], product="a", time=start_time - 100)

    def export_seqs(*options):
        return [int(row["seq"]) for row in run_csv_command("export", history.config, *options)]

    filled = [
        (bool(r["protein"]), bool(r["fat"])) for r in run_csv_command("export", history.config)
    ]
    assert filled == [(True, False)] * 5 + [(False, True)] * 5 + [(True, False)]
    assert "protein" not in run_csv_command("export", history.config, "--product", "b")[0]
    assert export_seqs(
        "--since", format_iso(start_time + 4), "--until", format_iso(start_time + 7)
    ) == [4, 5, 6, 7]
    assert export_seqs("--until", format_iso(start_time + 2)) == [1, 2, 11]
    assert export_seqs("--product", "a", "--since", format_iso(start_time + 4)) == [4, 5]
    assert export_seqs("--since", format_iso(start_time + 100)) == []


@pytest.mark.parametrize("unit", ["absorbance", "percent_reflectance"])
def test_model_fitted_on_the_export_accepts_the_instruments_scans(
    create_history, cli, tmp_path, unit
):
    """The first model is cropped, and the scans state neither their axis nor their unit."""
    samples = SimulatedProcess(seed=3, channels=120).collect_samples(PAGE_ROWS + 100)
    table = make_secondary().scan_table(samples)
    values = table.values if unit == "absorbance" else 100 * 10**-table.values
    table = structs.replace(table, values=values, unit=unit)
    truth = table.get_numbers("moisture")
    history = create_history(calibd.fit(table.take(range(60)), ["moisture"], crop=(1300, 2300)))
    history.send_spectra(values[:-40])
    for seq, value in enumerate(truth[:-40].tolist(), 1):
        history.send_lab(f"s{seq}", moisture=value)

    path = export_scans(cli, history)
    np.testing.assert_allclose(calibd.read_spectra(path).values, values[:-40], rtol=1e-12)
    fitted = cli("fit", path, "--target", "moisture", "-o", tmp_path / "new.calib")
    assert fitted.status == 0, fitted.err
    residuals = calibd.load(tmp_path / "new.calib").predict(values[-40:])["moisture"] - truth[-40:]
    assert np.isfinite(residuals).mean() > 0.9 and np.nanstd(residuals) < 0.1 * truth.std()


def test_scans_are_resampled_to_the_axis_of_the_last(create_history, line, cli):
    history, axis = create_history(line.model), line.model.axis.values
    history.send_spectra(line.scans[:1])
    history.send_spectra(line.scans[:1, ::-1], axis=(1e7 / axis[::-1]).tolist(), axis_unit="cm-1")
    for sample in ("s1", "s2"):
        history.send_lab(sample, moisture=10.0)
    table = calibd.read_spectra(export_scans(cli, history))
    assert table.axis.unit == "cm-1"
    np.testing.assert_allclose(table.values, line.scans[[0, 0], ::-1], rtol=1e-9)


def test_each_scan_has_its_latest_lab_values(create_history, line, cli):
    history = create_history(line.model, "drift.lab_window_s = 0.4")
    history.send_lab("s1", moisture=9.0)
    history.send_spectra(line.scans[:4])
    history.send_spectra(line.scans[4:6], sample="=twice")
    history.send_spectra(np.zeros((1, 120)))
    history.send_spectra(line.scans[7:8], sample="")
    history.send_lab("s2", moisture=100.0, protein=8.0)
    history.send_lab("s2", Moisture=10.0, **{"1001": 3.0})
    history.send_lab("s3", moisture=11.0)
    history.send_lab("s3", moisture=None)
    for sample in ("=twice", "s7", "never scanned"):
        history.send_lab(sample, moisture=12.0)
    history.send_input(Lab(time=history.now, values={"moisture": 13.0}))

    table = calibd.read_spectra(export_scans(cli, history))
    assert table.ids == ("s1", "s2", "=twice", "=twice", "scan8")
    assert table.get_numbers("moisture").tolist() == [9, 10, 12, 12, 13]
    assert (table.get_numbers("protein")[1], table.get_numbers("lab 1001")[1]) == (8, 3)
    np.testing.assert_array_equal(table.values, line.scans[[0, 1, 4, 5, 7]])


def test_mixed_products_require_the_product_option(create_history, line, cli):
    history = create_history({"a": line.model, "b": line.model})
    for seq, product in enumerate("ab", 1):
        history.send_spectra(line.scans[:1], product=product)
        history.send_lab(f"s{seq}", moisture=10.0)
    assert "--product: 'a', 'b'" in cli("export", history.config, "--scans").err
    assert calibd.read_spectra(export_scans(cli, history, "--product", "b")).ids == ("s2",)


def test_pulse_is_exported_with_the_reference_in_force(create_history, terahertz, cli, tmp_path):
    """Retention deletes the first reference, one is rejected, and the last is in no snapshot."""
    history, slabs = create_history(terahertz.model), terahertz.slabs
    first, second = terahertz.make_reference(), terahertz.make_reference(0.7)
    pulses = [
        terahertz.make_sample(slab, 0.7 if row >= 12 else 1) for row, slab in enumerate(slabs)
    ]
    history.send_messages([first])
    history.truncate_journal()
    for slab in slabs:
        history.send_lab(slab.id, index=slab.material.n)
    history.send_messages([*pulses[:12], second, terahertz.make_reference(0.01), *pulses[12:]])

    assert cli("export", history.config, "--pulses", tmp_path / "pulses").status == 0
    index = tmp_path / "pulses/index.csv"
    raw, computed = calibd.read_spectra(index), calibd.read_spectra(export_scans(cli, history))
    assert raw.ids == computed.ids == tuple(slab.id for slab in slabs)
    for measurement, sent, reference in zip(
        raw.pulses, pulses, [first] * 12 + [second] * 12, strict=True
    ):
        assert measurement.sample.signal.tolist() == sent["values"]
        assert measurement.reference.signal.tolist() == reference["values"]
        assert measurement.thickness_mm == sent["thickness_mm"]
    np.testing.assert_allclose(
        computed.values, apply_recipe(terahertz.model.pulse, raw).values, atol=1e-6
    )
    assert cli("fit", index, "--target", "index", "-o", tmp_path / "new.calib").status == 0
    assert calibd.load(tmp_path / "new.calib").pulse
    assert "not empty" in cli("export", history.config, "--pulses", index.parent).err


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--since", "yesterday"], "'yesterday' is not like"),
        (["--since", "2027-01-02", "--until", "2027-01-01"], "--since is after --until"),
        (["--scans", "--until", "2001-01-01"], "has a lab value"),
        (["--pulses", "new"], "not a raw THz pulse"),
        (["--instrument", "line2"], "line2"),
    ],
)
def test_invalid_option_is_reported(
    create_history, line, cli, monkeypatch, tmp_path, options, expected_error
):
    monkeypatch.chdir(tmp_path)
    history = create_history(line.model)
    history.send_spectra(line.scans[:1])
    history.send_lab("s1", moisture=10.0)
    outcome = cli("export", history.config, *options)
    assert (outcome.status, outcome.out) == (2, "") and expected_error in outcome.err
