"""Classifiers from pulses and from NIR spectra: fitting, the file, transfer and the commands."""

import io
import json
from copy import replace

import numpy as np
import pandas as pd
import pytest

import calibd
from benchmarks.thz_polymers import PolymerDataset
from calibd.errors import InputError
from calibd.sim.thz import (
    MATERIALS,
    UNKNOWN_MATERIALS,
    Material,
    ThzInstrument,
    draw_slabs,
    measure_slabs,
    write_index,
)
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra

PRIMARY = ThzInstrument()
SECONDARY = ThzInstrument(
    points=900, step_ps=0.06, start_ps=100, peak_ps=108, gain=40, noise=0.01, defocus=0.15
)
MATERIALS_WITH_LINES = {
    "lactose": MATERIALS["lactose"],
    "maltose": Material(1.8, 5.0, ((1.1, 0.06, 30.0), (1.6, 0.08, 40.0))),
}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def training_set():
    rng = np.random.default_rng(0)
    return measure_slabs(PRIMARY, draw_slabs(rng, 60), rng)


@pytest.fixture(scope="module")
def model(training_set):
    return calibd.fit(training_set, "material")


def get_expected_labels(spectra):
    return [
        "unknown" if name in UNKNOWN_MATERIALS else name for name in spectra.get_text("material")
    ]


def compute_accuracy(model, spectra):
    return np.mean(np.array(model.predict(spectra)["material"]) == get_expected_labels(spectra))


@pytest.mark.parametrize("features", ["whitened", "rbf-kpca", "kpca", "pca"])
def test_feature_model_round_trips_and_rejects_unknown_materials(
    training_set, features, rng, tmp_path
):
    calibd.fit(training_set, "material", features=features).save(tmp_path / "m.calib")
    loaded = calibd.load(tmp_path / "m.calib")
    test_set = measure_slabs(PRIMARY, draw_slabs(rng, 40, MATERIALS | UNKNOWN_MATERIALS), rng)
    assert loaded.provenance.method == features
    assert compute_accuracy(loaded, test_set) >= 0.95
    assert {*loaded.predict(test_set.take(range(4, 40, 5))).status} == {"out_of_spec"}


def test_single_scan_matches_batch_result(model, training_set):
    batch = model.predict(training_set).to_rows()[7]
    single = model.predict(training_set.take([7])).to_rows()[0]
    assert single == pytest.approx(batch, abs=1e-5)


def test_transferred_classifier_is_accurate_on_the_secondary(model, rng):
    standards = draw_slabs(rng, 8)
    scans = (measure_slabs(instrument, standards, rng) for instrument in (SECONDARY, PRIMARY))
    transferred = calibd.transfer_model(model, *scans)
    test_set = measure_slabs(SECONDARY, draw_slabs(rng, 60, MATERIALS | UNKNOWN_MATERIALS), rng)
    assert compute_accuracy(model, test_set) < 0.8
    assert compute_accuracy(transferred, test_set) >= 0.95
    assert transferred.pulse.time_ps.size == 900


@pytest.mark.parametrize("seed", range(3))
def test_transferred_classifier_errs_only_towards_unknown(model, seed):
    rng = np.random.default_rng(seed)
    standards = draw_slabs(rng, 8)
    scans = (measure_slabs(instrument, standards, rng) for instrument in (SECONDARY, PRIMARY))
    test_set = measure_slabs(SECONDARY, draw_slabs(rng, 50, MATERIALS | UNKNOWN_MATERIALS), rng)
    names = np.array(calibd.transfer_model(model, *scans).predict(test_set)["material"])
    correct = names == get_expected_labels(test_set)
    assert correct.mean() >= 0.9 and {*names[~correct]} <= {"unknown"}


def test_method_without_spectral_map_is_rejected_for_a_classifier(model, training_set):
    with pytest.raises(InputError, match="choose from auto, "):
        calibd.transfer_model(model, training_set.take(range(8)), method="rebuild")


def test_numeric_target_from_pulses_is_fitted_by_pls_and_transferred(rng):
    def measure_tablets(instrument, concentrations, seed):
        slabs = draw_slabs(np.random.default_rng(seed), len(concentrations))
        pellets = [
            replace(slab, material=Material(1.5, 1.0, ((1.37, 0.06, concentration),)))
            for slab, concentration in zip(slabs, concentrations, strict=True)
        ]
        columns = {"lactose": tuple(map(str, concentrations))}
        return replace(measure_slabs(instrument, pellets, rng), columns=columns)

    def compute_rmsep(model):
        predicted = model.predict(measure_tablets(SECONDARY, truth, 2))["lactose"]
        return np.sqrt(np.mean((predicted - truth) ** 2))

    concentrations, truth = rng.uniform(2, 20, 40), rng.uniform(4, 18, 15)
    calibration = measure_tablets(PRIMARY, concentrations, 0)
    model = calibd.fit(calibration, "lactose")
    assert model.pulse.quantity == "absorption"
    standards = measure_tablets(SECONDARY, concentrations[:10], 0)
    assert compute_rmsep(calibd.transfer_model(model, standards)) < 0.3


def test_library_classifies_spectra_on_another_axis_and_publishes_features(rng, tmp_path):
    def simulate_table(axis, materials):
        frequency_thz = axis.to_unit("THz").values
        values = np.array(
            [material.compute_absorption(frequency_thz) for material in materials.values()]
        )
        names = tuple(materials)
        return Spectra(
            names, axis, values + rng.normal(0, 0.3, values.shape), "", {"material": names}
        )

    library = simulate_table(
        Axis.from_values(np.linspace(0.3, 2.5, 400), "THz"), MATERIALS_WITH_LINES
    )
    calibd.fit(library, "material", publish_features=True).save(tmp_path / "m.calib")
    scans = simulate_table(
        Axis.from_values(np.linspace(90, 8, 310), "cm-1"), MATERIALS_WITH_LINES | UNKNOWN_MATERIALS
    )
    values = np.vstack([0.6 * scans.values + 3, np.full(310, np.nan)])
    rows = calibd.load(tmp_path / "m.calib").predict(values, axis=scans.axis).to_rows()
    assert [row["material"] for row in rows] == ["lactose", "maltose", "unknown", None]
    centers, _, _ = np.array(json.loads(rows[0]["material_features"])).T
    assert rows[0]["material_vectors"] == centers.size and np.abs(centers - 0.53).min() < 0.01


def test_nir_classifier_reports_an_untrained_instrument_as_unknown(data):
    corn = {
        name: calibd.read_spectra(data / "corn" / f"{name}.csv") for name in ("m5", "mp5", "mp6")
    }
    values = np.vstack([corn[name].values[:50] for name in ("mp5", "mp6")])
    columns = {"scanned_on": ("mp5",) * 50 + ("mp6",) * 50}
    model = calibd.fit(
        Spectra(corn["mp5"].ids[:50] * 2, corn["mp5"].axis, values, "", columns), "scanned_on"
    )
    for name, expected in ("mp5", "mp5"), ("mp6", "mp6"), ("m5", "unknown"):
        assert model.predict(corn[name].values[50:])["scanned_on"].count(expected) >= 28


def test_polymers_are_classified_on_held_out_days(data):
    polymers = PolymerDataset(data)
    accuracy, error_rate, thick_accuracy = polymers.score_held_out_days(
        polymers.is_multi_day, group="day"
    )
    assert accuracy >= 0.92 and error_rate <= 0.02 and thick_accuracy >= 0.97
    assert (
        polymers.compute_rejection_rate("PET") > 0.5
        and polymers.compute_rejection_rate("PVC") > 0.5
    )


def test_unlabelled_rows_are_excluded_and_single_class_is_rejected(training_set):
    labels = ("", "unknown", *training_set.get_text("material")[2:])
    fitted = calibd.fit(
        replace(training_set, columns={"material": labels}), "material", features="pca"
    )
    assert fitted.predictor.classes == tuple(sorted(MATERIALS))
    assert any("'HDPE-1', 'PET-2'" in note for note in fitted.provenance.notes)
    with pytest.raises(InputError, match="at least two"):
        calibd.fit(training_set.take(range(0, 60, 4)), "material")


def test_commands_accept_a_pulse_index(cli, training_set, rng, tmp_path):
    days = tuple(str(row // 20) for row in range(60))
    index = write_index(
        tmp_path / "a", replace(training_set, columns={**training_set.columns, "day": days})
    )
    first, second, report = tmp_path / "a.calib", tmp_path / "b.calib", tmp_path / "fit.html"
    result = cli(
        "fit", index, "--target", "material", "--group", "day", "--report", report, "-o", first
    )
    assert result.status == 0 and "leaving out each day" in result.err
    assert "rbf-kpca" in report.read_text(encoding="utf-8")

    standards = draw_slabs(np.random.default_rng(0), 8)
    secondary_index = write_index(tmp_path / "b", measure_slabs(SECONDARY, standards, rng))
    assert cli("transfer", first, "--secondary", secondary_index, "-o", second).status == 0
    assert "lactose" in cli("inspect", second).out
    assert "100" in cli("validate", second, secondary_index).out

    np.savetxt(tmp_path / "b" / "PS-3.csv", np.column_stack([0.06 * np.arange(99), np.ones(99)]))
    output = cli("predict", second, secondary_index).out
    predicted = pd.read_csv(io.StringIO(output)).set_index("id")
    assert (predicted.status["PS-3"], predicted.reason["PS-3"]) == ("failure", "the pulse is flat")
    assert predicted.material.dropna().tolist() == [s.name for s in standards if s.id != "PS-3"]

    (tmp_path / "table.csv").write_text(cli("convert", index).out, encoding="utf-8")
    converted = pd.read_csv(io.StringIO(cli("predict", first, tmp_path / "table.csv").out))
    assert tuple(converted.material) == training_set.get_text("material")
