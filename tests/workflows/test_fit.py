from copy import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression

import calibd
from calibd import InputError
from calibd.calibration.preprocessing import PreprocessingConfig
from tests.support.transfer_fixture import (
    compute_rmsep,
    get_transfer_fixture,
    join_notes,
    replace_column,
    replace_values,
)

FIXTURE = get_transfer_fixture()


@pytest.fixture
def samples():
    return FIXTURE.calibration


def compute_baseline_rmsep():
    return compute_rmsep(FIXTURE.model, FIXTURE.test)


def test_model_matches_sklearn_pls_and_rmsecv_estimates_test_error(samples):
    model, test = FIXTURE.model, FIXTURE.test
    assert model.provenance.notes[0] == "preprocessing: none"
    peer = PLSRegression(model.primary.components[0], scale=False)
    peer.fit(samples.values, samples.get_numbers("moisture"))
    assert_allclose(model.predictor(test.values)[:, 0], peer.predict(test.values))
    assert model.provenance.metrics["rmsecv"]["moisture"] == pytest.approx(
        compute_baseline_rmsep(), rel=0.25
    )


def test_interval_coverage_is_95_percent():
    covered = []
    for seed in range(6):
        fixture = get_transfer_fixture(seed)
        prediction, test = fixture.model.predict(fixture.test), fixture.test
        lab_values = np.column_stack([test.get_numbers(target) for target in prediction.targets])
        covered.append(np.abs(prediction.values - lab_values) <= prediction.half_width)
    assert 0.93 < np.mean(covered) < 0.97


@pytest.mark.parametrize(("signal_scale", "target_scale"), [(1000, 1e-6), (1e-3, 1e6)])
def test_results_are_invariant_to_signal_and_target_scale(samples, signal_scale, target_scale):
    def predict_scaled(a, b):
        table = replace_column(
            replace_values(samples, a * samples.values), "y", b * samples.get_numbers("oil")
        )
        standards = FIXTURE.get_standards(5)
        model = calibd.transfer_model(
            calibd.fit(table, "y"), replace_values(standards, a * standards.values)
        )
        prediction = model.predict(a * FIXTURE.secondary_test.values[:30])
        return prediction["y"] / b, prediction["y_high"] / b, prediction.t2, prediction.q

    assert_allclose(predict_scaled(signal_scale, target_scale), predict_scaled(1, 1), rtol=1e-5)


def test_missing_and_censored_lab_values_become_nan_and_are_reported(samples):
    cells = ["", "NA", "<0.1", *samples.get_text("moisture")[3:]]
    model = calibd.fit(replace_column(samples, "moisture", cells), ["moisture", "oil"])
    assert f"no number for moisture: {', '.join(map(repr, samples.ids[:3]))}" in join_notes(model)
    assert np.isnan(model.primary.calibration.values[:3]).tolist() == [[True, False]] * 3
    assert compute_rmsep(model, FIXTURE.test) < 1.1 * compute_baseline_rmsep()


@pytest.mark.parametrize("factor", [10, 0.1, 0])
def test_gross_lab_outlier_is_reported_and_excluded(samples, factor):
    lab_values = samples.get_numbers("moisture")
    lab_values[[5, 40]] *= factor
    corrupted = replace_column(samples, "moisture", lab_values)
    model = calibd.fit(corrupted, "moisture")
    ids = f"{samples.ids[5]!r}, {samples.ids[40]!r}"
    assert f"moisture is a gross outlier: {ids}" in join_notes(model)
    assert compute_rmsep(model, FIXTURE.test) < 1.1 * compute_baseline_rmsep()
    unscreened = calibd.fit(corrupted, "moisture", keep_outliers=True)
    assert compute_rmsep(unscreened, FIXTURE.test) > 2 * compute_baseline_rmsep()


def test_mild_lab_outlier_is_reported_and_kept(samples):
    lab_values = samples.get_numbers("moisture")
    lab_values[5] += 8 * compute_baseline_rmsep()
    model = calibd.fit(replace_column(samples, "moisture", lab_values), "moisture")
    assert f"check the lab's moisture: {samples.ids[5]!r}" in join_notes(model)
    assert model.primary.calibration.values[5, 0] == lab_values[5]


def test_invalid_and_outlying_spectra_are_reported_and_excluded(samples):
    values = samples.values.copy()
    values[3], values[4, 50], values[11], values[12] = 0, np.nan, values[11, ::-1], 100 * values[12]
    model = calibd.fit(replace_values(samples, values), "moisture")
    excluded = [samples.ids[row] for row in (3, 4, 11, 12)]
    assert set(samples.ids) - set(model.primary.calibration.ids) == set(excluded)
    assert all(name in join_notes(model) for name in excluded)
    assert compute_rmsep(model, FIXTURE.test) < 1.1 * compute_baseline_rmsep()


def test_empty_saturated_and_noisy_end_channels_are_dropped(samples):
    def corrupt_ends(spectra):
        values = spectra.values.copy()
        values[:, :2], values[:, 2:8] = np.nan, 5.0
        values[:, -12:] += np.random.default_rng(len(values)).normal(0, 0.3, (len(values), 12))
        return replace_values(spectra, values)

    model, test = calibd.fit(corrupt_ends(samples), "moisture"), corrupt_ends(FIXTURE.test)
    assert model.window[0] == 8
    assert 104 <= model.window[1] <= 108
    assert compute_rmsep(model, test) < 1.2 * compute_baseline_rmsep()
    assert np.mean(model.predict(test).status_code == 0) > 0.93


def test_snv_is_selected_for_multiplicative_scatter(samples):
    def add_scatter(spectra):
        gains = np.random.default_rng(len(spectra)).uniform(0.5, 1.5, (len(spectra), 1))
        return replace_values(spectra, spectra.values * gains)

    model, test = calibd.fit(add_scatter(samples), "moisture"), add_scatter(FIXTURE.test)
    assert "SNV" in join_notes(model)
    raw = calibd.fit(add_scatter(samples), "moisture", preprocessing=PreprocessingConfig())
    assert compute_rmsep(model, test) < 0.8 * compute_rmsep(raw, test)


def test_replicates_share_a_cross_validation_fold(samples):
    noise = np.random.default_rng(0).normal(size=20)
    triplicates = replace_column(samples.take(range(20)), "y", noise).take(np.repeat(range(20), 3))
    model = calibd.fit(triplicates, "y")
    assert model.provenance.metrics["r2"]["y"] < 0.3
    assert "poor fit for y" in join_notes(model)


@pytest.mark.parametrize("count", [5, 8, 15])
def test_interval_keeps_coverage_with_few_samples(samples, count):
    # The coverage of one small calibration varies widely, so it is averaged over 20.
    rng, ratios = np.random.default_rng(0), []
    for _ in range(20):
        subset = samples.take(rng.choice(len(samples), count, replace=False))
        prediction = calibd.fit(subset, "moisture").predict(FIXTURE.test)
        errors = prediction["moisture"] - FIXTURE.test.get_numbers("moisture")
        ratios.append(errors / prediction.half_width.T)
    assert np.isfinite(ratios).mean() > 0.9
    assert np.mean(np.abs(ratios) > 1) < 0.07


def test_noise_free_and_two_channel_spectra_are_fitted(samples):
    concentrations = np.random.default_rng(0).uniform(1, 2, (80, 2))
    pure_spectra = samples.values[:2] - [[0], [0.2]]
    for channels in (120, 2):
        axis = samples.axis.slice_channels(0, channels)
        exact = replace(samples, axis=axis, values=concentrations @ pure_spectra[:, :channels])
        model = calibd.fit(replace_column(exact, "y", concentrations[:, 0]), "y")
        assert model.predict([1.5, 1.4] @ pure_spectra[:, :channels])["y"] == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("targets", "field"),
    [(["q"], "q"), (["Status"], "Status"), (["a", "a_low"], "a_low"), (["a", "A"], "A")],
)
def test_target_name_that_collides_with_a_result_field_is_rejected(samples, targets, field):
    with pytest.raises(InputError, match=f"would publish '{field}'.*--rename"):
        calibd.fit(samples, targets)


def test_target_can_be_renamed(samples):
    model = calibd.fit(
        replace_column(samples, "q", samples.get_text("oil")), "q", rename={"q": "quality"}
    )
    assert model.targets == ("quality",)


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda s: s.take(range(4)), {}, "4 samples .* needs 5"),
        (lambda s: s.take([0, 1] * 9), {}, "2 samples .* different ids"),
        (lambda s: replace_column(s, "oil", [3] * 80), {}, "every value of 'oil' is 3"),
        (lambda s: replace_column(s, "oil", [""] * 80), {}, "0 samples"),
        (lambda s: replace_values(s, s.values * 0), {}, "0 samples .* flat"),
        (
            lambda s: replace_values(s, s.values * 0 + s.values[0]),
            {},
            "all the spectra are the same",
        ),
        (lambda s: s, {"components": 0}, "1 to 79 are possible"),
        (lambda s: s, {"crop": (1, 2)}, "keeps 0"),
        (lambda s: s, {"rename": {"fat": "x"}}, "cannot rename"),
    ],
)
def test_invalid_calibration_input_raises_input_error(samples, corrupt, options, message):
    with pytest.raises(InputError, match=message):
        calibd.fit(corrupt(samples), "oil", **options)


def test_corrupt_scan_in_wheat_data_is_excluded(data):
    model = calibd.fit(calibd.read_spectra(data / "wheat" / "a2.csv"), "protein")
    assert "spectrum is a gross outlier: '20140190'\n" in join_notes(model)


def test_selected_standards_are_distinct_samples(samples):
    model = calibd.fit(samples.take(np.repeat(range(12), 2)), "oil")
    assert sorted(calibd.select_standards(model, 12)) == sorted(samples.ids[:12])
    with pytest.raises(InputError, match="1 to 12"):
        calibd.select_standards(model, 13)
