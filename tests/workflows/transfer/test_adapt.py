from copy import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

import calibd
from calibd import Axis, InputError
from calibd.calibration.channels import find_secondary_window
from calibd.io.lab import join_lab
from calibd.model import file
from calibd.model.model import decode_model
from calibd.transfer.registry import METHODS
from tests.support.transfer_fixture import (
    compute_rmsep,
    get_transfer_fixture,
    get_transferred_model,
    join_notes,
    replace_column,
    replace_values,
)

FIXTURE = get_transfer_fixture()


def compute_coverage(model, scans):
    """Return the fraction of values that are published, and the interval coverage of those."""
    prediction = model.predict(scans)
    lab_values = np.column_stack([scans.get_numbers(name) for name in prediction.targets])
    errors = np.abs(prediction.values - lab_values)
    published = np.isfinite(errors)
    return published.mean(), np.sum(errors <= prediction.half_width) / published.sum()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_an_interval_with_nominal_coverage(method):
    paired = METHODS[method].min_standards > 0
    scans = FIXTURE.get_standards(10) if paired else FIXTURE.secondary_test.take(range(40))
    model = decode_model(
        file.encode_model(calibd.transfer_model(FIXTURE.model, scans, method=method))
    )
    valid_fraction, coverage = compute_coverage(model, FIXTURE.secondary_test)
    assert valid_fraction >= 0.97
    assert coverage >= 0.9
    assert model.interval.error[0] < 4 * compute_rmsep(model, FIXTURE.secondary_test)
    assert (model.provenance.method, model.provenance.provisional) == (method, not paired)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 20])
def test_interval_keeps_coverage_from_one_standard_upward(count):
    fractions = [
        compute_coverage(
            calibd.transfer_model(fixture.model, fixture.get_standards(count)),
            fixture.secondary_test,
        )
        for fixture in map(get_transfer_fixture, range(4))
    ]
    valid_fraction, coverage = np.mean(fractions, axis=0)
    assert valid_fraction >= 0.97
    assert 0.92 <= coverage <= (0.985 if count >= 5 else 1)


def test_inaccurate_transfer_gets_a_wide_interval():
    inaccurate, scans = get_transferred_model("ds", 2), FIXTURE.secondary_test
    assert compute_rmsep(inaccurate, scans) > 3 * compute_rmsep(get_transferred_model(), scans)
    assert compute_coverage(inaccurate, scans)[1] > 0.9


def test_large_smooth_difference_barely_widens_the_interval():
    def add_gain_and_offset(spectra):
        return replace_values(spectra, np.linspace(1.2, 1.6, 120) * spectra.values + 0.5)

    model = calibd.transfer_model(FIXTURE.model, add_gain_and_offset(FIXTURE.get_standards(10)))
    scans = add_gain_and_offset(FIXTURE.secondary_test)
    assert model.interval.error[0] < 1.2 * compute_rmsep(model, scans)


def test_glass_standards_get_a_note_and_keep_coverage(data):
    primary_scans, secondary_scans, primary_glass, secondary_glass = (
        calibd.read_spectra(data / "corn" / f"{name}.csv")
        for name in ("m5", "mp5", "m5_glass", "mp5_glass")
    )
    primary = calibd.fit(primary_scans.take(range(0, 80, 2)), ["moisture", "oil", "protein"])
    model = calibd.transfer_model(primary, secondary_glass, primary_glass)
    assert "unlike its calibration samples" in join_notes(model)
    prediction = model.predict(secondary_scans.take(range(1, 80, 2)))
    lab_values = np.column_stack([primary_scans.get_numbers(name)[1::2] for name in model.targets])
    assert np.mean(np.abs(prediction.values - lab_values) > prediction.half_width) < 0.1
    assert np.isnan(model.predict(secondary_glass).values).all()


@pytest.mark.parametrize("method", ["auto", "pds"])
@pytest.mark.parametrize(("signal_scale", "target_scale"), [(1000, 1e-6), (1e-3, 1e6)])
def test_results_are_invariant_to_signal_and_target_scale(method, signal_scale, target_scale):
    def predict_scaled(signal_scale, target_scale):
        primary_scans, standards, scans = (
            replace_values(table, signal_scale * table.values)
            for table in (FIXTURE.calibration, FIXTURE.get_standards(5), FIXTURE.secondary_test)
        )
        primary = calibd.fit(
            replace_column(primary_scans, "y", target_scale * primary_scans.get_numbers("oil")), "y"
        )
        result = calibd.transfer_model(primary, standards, method=method).predict(scans)
        values, half_width = result["y"] / target_scale, result.half_width[:, 0] / target_scale
        return values, half_width, result.t2, result.q

    assert_allclose(predict_scaled(signal_scale, target_scale), predict_scaled(1, 1), rtol=1e-4)


def test_expected_spectra_approximate_the_secondary_measurements():
    truth = FIXTURE.secondary_calibration.values
    before = np.linalg.norm(FIXTURE.calibration.values - truth)
    assert np.linalg.norm(get_transferred_model().expected_spectra - truth) < 0.1 * before


def test_standards_are_paired_by_id_and_replicates_averaged():
    standards = FIXTURE.get_standards(10)
    duplicates = standards.take([*range(9, -1, -1), *range(10)])
    duplicates = replace_values(
        duplicates, duplicates.values + np.repeat([[0.01], [-0.01]], 10, axis=0)
    )
    model = calibd.transfer_model(FIXTURE.model, duplicates, method="sst")
    expected = compute_rmsep(get_transferred_model("sst"), FIXTURE.secondary_test)
    assert compute_rmsep(model, FIXTURE.secondary_test) == pytest.approx(expected)


def test_swapped_invalid_and_unmatched_standards_are_reported_and_excluded():
    standards = FIXTURE.get_standards(12)
    values = standards.values[[1, 0, *range(2, 12)]]
    values[2, 7] = np.nan
    ids = (*standards.ids[:-1], "unmatched")
    model = calibd.transfer_model(FIXTURE.model, replace(standards, ids=ids, values=values))
    assert set(model.standards.ids) == set(ids[3:-1])
    assert all(name in join_notes(model) for name in (*ids[:3], "unmatched"))


def test_lab_values_come_from_the_calibration_set_or_from_a_column():
    standards = replace(FIXTURE.get_standards(4), columns={})
    model = calibd.transfer_model(FIXTURE.model, standards)
    rows = [FIXTURE.calibration.ids.index(name) for name in model.standards.ids]
    assert_array_equal(model.standards.values, FIXTURE.model.primary.calibration.values[rows])

    # Other samples, whose ids coincide with those of calibration samples.
    primary_scans, secondary_scans = (
        replace(table.take(range(4)), ids=FIXTURE.calibration.ids[:4], columns={})
        for table in (FIXTURE.test, FIXTURE.secondary_test)
    )
    model = calibd.transfer_model(
        FIXTURE.model, replace_column(secondary_scans, "protein", [8, 9, "", 7]), primary_scans
    )
    assert_array_equal(model.standards.values.T, [[np.nan] * 4, [8, 9, np.nan, 7]])


def test_second_transfer_starts_from_the_primary_calibration():
    parent = get_transferred_model("ds", 5)
    retransferred = calibd.transfer_model(parent, FIXTURE.get_standards(10), instrument="line2")
    scans = FIXTURE.secondary_test
    assert_allclose(
        retransferred.predict(scans)["protein_high"],
        get_transferred_model().predict(scans)["protein_high"],
    )
    assert (retransferred.provenance.parent, retransferred.instrument) == (parent.id, "line2")


@pytest.mark.parametrize("method", ["auto", "pds", "dtw"])
def test_model_takes_raw_arrays_on_the_secondary_axis_and_unit(method):
    wavenumbers = np.linspace(1e7 / 2498, 1e7 / 1100, 260)

    def convert_to_reflectance(spectra):
        values = CubicSpline(spectra.axis.values, spectra.values, axis=1)(1e7 / wavenumbers)
        axis = Axis.from_values(wavenumbers, "cm-1")
        return replace(spectra, axis=axis, values=10**-values, unit="reflectance")

    primary = calibd.fit(FIXTURE.calibration, "moisture", crop=(1200, 2400))
    model = calibd.transfer_model(
        primary, convert_to_reflectance(FIXTURE.get_standards(10)), method=method
    )
    scans = convert_to_reflectance(FIXTURE.secondary_test)
    assert 0 < model.window[0] < model.window[1] < 260
    assert_array_equal(model.predict(scans.values).values, model.predict(scans).values)
    assert min(compute_coverage(model, scans)) > 0.9
    assert compute_rmsep(model, scans) < 2 * compute_rmsep(primary, FIXTURE.test)


def test_transfer_between_handhelds_of_two_vendors_keeps_coverage(data):
    directory = data / "sugarcane"
    primary_scans = join_lab(
        calibd.read_spectra(directory / "Nirscan_nano.CSV"), directory / "References.csv"
    )
    secondary_scans = join_lab(
        calibd.read_spectra(directory / "Micronir1700rep1.CSV"), directory / "References.csv"
    )
    primary = calibd.fit(primary_scans.take(range(0, 60, 2)), "TS")
    valid_fraction, coverage = compute_coverage(
        calibd.transfer_model(primary, secondary_scans.take(range(0, 60, 6))),
        secondary_scans.take(range(1, 60, 2)),
    )
    assert valid_fraction >= 0.9
    assert coverage >= 0.85


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda s: replace(s, ids=tuple("abcde")), "shares no id"),
        (lambda s: replace_values(s, 0 * s.values), "every spectrum is flat"),
        (
            lambda s: replace(s, axis=Axis.from_values(s.axis.values / 4, "nm")),
            "needs 1100–2498 nm",
        ),
        (lambda s: replace_values(s, 10**-s.values), "inverted.*--unit"),
        (lambda s: replace_values(s, 100 * 10**-s.values), "inverted.*--unit"),
        (lambda s: replace_values(s, s.values[:, ::-1]), "reverse channel order"),
    ],
)
def test_invalid_standards_raise_input_error(corrupt, message):
    with pytest.raises(InputError, match=message):
        calibd.transfer_model(FIXTURE.model, corrupt(FIXTURE.get_standards(5)))


def transfer_corrupted(corrupt):
    """Return the model and the test scans of a secondary whose spectra all pass `corrupt`."""
    model = calibd.transfer_model(FIXTURE.model, corrupt(FIXTURE.get_standards(10)))
    return model, corrupt(FIXTURE.secondary_test)


@pytest.mark.parametrize("factor", [1e-3, 3, 1e3])
def test_transfer_is_invariant_to_the_secondary_gain(factor):
    model, scans = transfer_corrupted(
        lambda spectra: replace_values(spectra, factor * spectra.values)
    )
    prediction = model.predict(scans)
    expected = get_transferred_model().predict(FIXTURE.secondary_test)
    assert np.nanmean(np.abs(prediction.values - expected.values) / expected.half_width) < 0.05
    assert_allclose(model.interval.error, get_transferred_model().interval.error, rtol=0.05)
    assert_allclose(np.median(prediction.q), np.median(expected.q), rtol=0.2)


@pytest.mark.parametrize("end", [0.0, 5.0, np.nan, "noise"])
def test_dead_end_channels_of_the_secondary_are_dropped(end):
    def corrupt(spectra):
        values = spectra.values.copy()
        noise = np.random.default_rng(0).normal(0, 0.3, values[:, 105:].shape)
        values[:, 105:] = values[:, 105:] + noise if end == "noise" else end
        return replace_values(spectra, values)

    model, scans = transfer_corrupted(corrupt)
    assert model.window[0] == 0
    assert 100 <= model.window[1] <= 105
    assert "constant or very noisy" in join_notes(model)
    assert compute_coverage(model, scans)[0] > 0.97
    baseline = compute_rmsep(get_transferred_model(), FIXTURE.secondary_test)
    assert compute_rmsep(model, scans) < 1.2 * baseline


def test_sharp_bands_in_end_channels_are_not_classified_as_noise():
    positions = np.arange(400.0)
    heights = np.random.default_rng(0).normal(size=(2, 20, 1))
    broad = heights[0] * np.sin(positions / 40)
    noise = np.random.default_rng(1).normal(0, 1e-5, (2, 20, 400))
    sharp = heights[1] * np.sin(positions) * (positions > 340)
    secondary, primary = broad + sharp + noise[0], broad + noise[1]
    assert find_secondary_window(secondary, positions, primary, positions) == (0, 400)


def test_low_resolution_secondary_keeps_accuracy_and_coverage(data):
    primary_scans, secondary_scans = (
        calibd.read_spectra(data / "corn" / f"{name}.csv") for name in ("m5", "mp5")
    )
    axis = Axis.from_values(secondary_scans.axis.values[::37])
    secondary_scans = replace(secondary_scans, axis=axis, values=secondary_scans.values[:, ::37])
    test = np.arange(80) % 3 == 0
    model = calibd.fit(primary_scans.take(np.flatnonzero(~test)), "protein")
    ids = calibd.select_standards(model, 10)
    model = calibd.transfer_model(
        model, secondary_scans.take([secondary_scans.ids.index(name) for name in ids])
    )
    scans = secondary_scans.take(np.flatnonzero(test))
    assert compute_rmsep(model, scans, "protein") < 0.5 * primary_scans.get_numbers("protein").std()
    assert compute_coverage(model, scans)[1] > 0.9


@pytest.mark.parametrize("method", ["auto", "pds", "shenk"])
def test_model_is_invariant_to_the_row_order_of_the_primary(method):
    def transfer_rows(rows):
        secondary_scans = FIXTURE.secondary_test.take(range(14))
        primary_scans = FIXTURE.test.take(rows)
        return calibd.transfer_model(FIXTURE.model, secondary_scans, primary_scans, method=method)

    assert transfer_rows(np.random.default_rng(0).permutation(14)).id == transfer_rows(range(14)).id
