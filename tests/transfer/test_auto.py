"""`auto` on simulated and real pairs, with and without a calibration set and lab values."""

from functools import cache

import numpy as np
import pytest
from msgspec import structs

from benchmarks.accuracy_pairs import load_confirmation_pairs, load_protocol_pairs
from calibd import InputError, fit, transfer_model
from calibd.calibration.pls import cross_validate, fit_pls
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.model.regression import Regression
from calibd.numerics.splits import select_kennard_stone
from calibd.spectra.axis import Axis
from calibd.transfer import SST, Auto, Offset
from calibd.workflows.transfer.inputs import load_transfer_inputs
from tests.support.instruments import (
    TARGETS,
    fit_primary_model,
    get_lab_values,
    interpolate_spectra,
    make_random_spectra,
    simulate_pair,
)


@cache
def get_data():
    pair = simulate_pair()
    return load_transfer_inputs(fit(pair.calibration, TARGETS), pair.standards).data


def get_imported_data():
    data = get_data()
    return structs.replace(data, spectra=data.spectra[:0], values=data.values[:0], components=())


def compute_rmse(predicted, truth):
    return np.sqrt(np.nanmean((predicted - truth) ** 2, axis=0))


def fit_pls_regression(spectra, values):
    components = cross_validate(spectra, values).select_components()
    return Regression.from_steps((), *fit_pls(spectra, values, components))


def compute_rmsep_ratio(predicted):
    """Return the largest ratio over the targets of the test RMSEP to a recalibration's."""
    population, unseen = simulate_pair().population, simulate_pair().unseen
    recalibrated = fit_pls_regression(population.values, get_lab_values(population))(unseen.values)
    truth = get_lab_values(unseen)
    return (compute_rmse(predicted, truth) / compute_rmse(recalibrated, truth)).max()


def predict_unseen(data):
    return Auto().adapt(data)(simulate_pair().unseen.values)


@pytest.mark.parametrize(("count", "limit"), [(1, 2.5), (2, 1.5), (3, 1.3), (5, 1.2), (12, 1.15)])
def test_rmsep_approaches_recalibration_from_one_standard_upward(count, limit):
    assert compute_rmsep_ratio(get_data().regression(simulate_pair().unseen.values)) > 5
    assert compute_rmsep_ratio(predict_unseen(get_data().with_standards(np.arange(count)))) < limit


@pytest.mark.parametrize(("count", "baselines"), [(1, [Offset]), (5, [Offset, SST]), (8, [SST])])
def test_beats_offset_and_sst_without_calibration_set(count, baselines):
    data = get_imported_data().with_standards(np.arange(count))
    for baseline in baselines:
        baseline_ratio = compute_rmsep_ratio(baseline().adapt(data)(simulate_pair().unseen.values))
        assert compute_rmsep_ratio(predict_unseen(data)) < 0.8 * baseline_ratio


@pytest.mark.parametrize("make_data", [get_data, get_imported_data])
def test_held_out_prediction_equals_fit_without_that_standard(make_data):
    data = make_data().with_standards(np.arange(6))
    expected = Auto().adapt(data.with_standards(np.arange(1, 6)))(data.secondary[:1])
    assert Auto().predict_held_out(data)[0] == pytest.approx(expected[0], abs=2e-3)
    # If the held-out scan leaked into the fit, its prediction would not follow its replacement.
    modified = data.secondary.copy()
    modified[0] = data.secondary[1]
    predicted = Auto().predict_held_out(structs.replace(data, secondary=modified))
    assert predicted[0] == pytest.approx(data.standard_values[1], abs=0.2)


def test_held_out_prediction_of_single_standard_is_nan():
    assert np.isnan(Auto().predict_held_out(get_data().with_standards(np.arange(1)))).all()


@pytest.mark.parametrize(("signal_scale", "target_scale"), [(1e3, 1e-6), (1e-4, 1e6)])
def test_predictions_are_invariant_to_units(signal_scale, target_scale):
    data = get_data()
    scaled = structs.replace(
        data,
        **{
            name: getattr(data, name) * signal_scale for name in ("spectra", "primary", "secondary")
        },
        values=data.values * target_scale,
        standard_values=data.standard_values * target_scale,
    )
    predicted = Auto().adapt(scaled)(simulate_pair().unseen.values * signal_scale) / target_scale
    assert predicted == pytest.approx(predict_unseen(data), abs=1e-5)


def test_missing_lab_values_do_not_affect_other_targets():
    values = get_data().values.copy()
    values[::3, 0] = np.nan
    predicted = predict_unseen(structs.replace(get_data(), values=values))
    assert predicted[:, 1] == pytest.approx(predict_unseen(get_data())[:, 1], abs=0.01)
    assert compute_rmsep_ratio(predicted) < 1.3


@pytest.mark.parametrize("field", ["values", "standard_values"])
@pytest.mark.parametrize("make_data", [get_data, get_imported_data])
def test_tenfold_lab_value_is_rejected_as_outlier(make_data, field):
    values = getattr(make_data(), field).copy()
    values[4:5] *= 10
    predicted = predict_unseen(structs.replace(make_data(), **{field: values}))
    assert predicted == pytest.approx(predict_unseen(make_data()), abs=0.04)


def test_lab_values_of_new_standards_improve_a_small_calibration():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 12)) @ make_random_spectra(12, 80) + 1e-3 * rng.normal(size=(150, 80))
    y, scans = x[:, 20] - x[:, 50], 1.05 * x + 0.1
    standards, errors = {"secondary": scans[12:50], "primary": x[12:50]}, []
    for lab_values in None, y[12:50]:
        method = Auto().fit(x[:12], y[:12], standard_values=lab_values, **standards)
        errors.append(compute_rmse(method.predict(scans[50:]), y[50:]))
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize(
    "preprocessing",
    [
        PreprocessingConfig("snv"),
        PreprocessingConfig("msc", SavitzkyGolay(7, 2, 1)),
        PreprocessingConfig("", SavitzkyGolay(7)),
    ],
)
@pytest.mark.parametrize("end_nm", [2498, 2200])
def test_prescribed_preprocessing_is_kept_on_full_and_partial_range(preprocessing, end_nm):
    positions = np.linspace(end_nm, 1100, 140)
    standards, unseen = (
        interpolate_spectra(table, positions)
        for table in (simulate_pair().standards, simulate_pair().unseen)
    )
    model = transfer_model(fit_primary_model(preprocessing), standards)
    scans = model.conform(unseen.values)
    rmsep = compute_rmse(model.predictor(scans), get_lab_values(unseen))
    assert (rmsep < 2 * model.primary.error).all()
    assert any("recalibrated on" in note for note in model.provenance.notes) == (end_nm < 2498)
    if preprocessing.scatter:
        assert model.predictor(1.5 * scans + 0.2) == pytest.approx(model.predictor(scans))


def test_partial_range_is_rejected_without_calibration_set():
    data = get_imported_data()
    axis, scans = data.secondary_axis.slice_channels(0, 60), data.secondary[:, :60]
    with pytest.raises(InputError, match="no calibration set"):
        Auto().adapt(structs.replace(data, secondary_axis=axis, secondary=scans, unlabelled=scans))


@pytest.mark.parametrize("channels", [2, 7, 16, 40])
@pytest.mark.parametrize("standards", [[0], [0, 0, 0], [0, 1, 2, 3]])
def test_exact_offset_is_removed_with_few_channels(channels, standards):
    x = np.random.default_rng(0).normal(size=(80, channels))
    y = np.column_stack([x[:, 0] - x[:, 1], np.full(80, 3.0)])
    for offset in 0.0, np.sin(np.arange(channels)):
        method = Auto().fit(x[:60], y[:60], secondary=x[standards] + offset, primary=x[standards])
        limit = 0.02 if len(set(standards)) > 1 or channels < 16 else 0.2
        assert compute_rmse(method.predict(x[60:] + offset), y[60:]).max() < limit


def test_shift_of_narrow_lines_is_corrected():
    rng, positions = np.random.default_rng(0), np.arange(1200.0)
    centers, concentrations = rng.uniform(20, 1180, (10, 12, 1)), rng.uniform(0, 1, (120, 10))

    def simulate_scans(shift):
        lines = np.exp(-(((positions - centers - shift) / 4) ** 2) / 2).sum(axis=1)
        return concentrations @ lines + 0.003 * rng.normal(size=(120, 1200))

    x, scans, y = simulate_scans(0), simulate_scans(1.5), concentrations[:, 0]
    method = Auto().fit(x[:80], y[:80], secondary=scans[:4], primary=x[:4])
    assert compute_rmse(method.predict(scans[80:]), y[80:]) < 0.02 * y.std()


def test_offset_step_at_detector_join_is_corrected():
    data, step = get_data(), 0.3 * (np.arange(100) >= 40)
    axis = Axis(data.primary_axis.values, "nm", joins=(40,))
    stepped = structs.replace(
        data,
        primary_axis=axis,
        secondary_axis=axis,
        spectra=data.spectra + step,
        primary=data.primary + step,
        secondary=data.secondary - step,
    )
    assert compute_rmsep_ratio(Auto().adapt(stepped)(simulate_pair().unseen.values - step)) < 1.2


def test_scatter_correction_keeps_slope_under_gain_and_large_offset():
    rng, bands = np.random.default_rng(0), make_random_spectra(6, 200, seed=1)
    concentrations = rng.normal(size=(160, 5))
    x = (bands[0] + 0.03 * concentrations @ bands[1:]) * rng.uniform(0.6, 1.4, (160, 1))
    scans = 1.3 * x * rng.uniform(0.9, 1.1, (160, 1)) + 1.5 * make_random_spectra(1, 200, seed=2)
    x, scans = (spectra + 1e-4 * rng.normal(size=x.shape) for spectra in (x, scans))
    y = concentrations[:, 0]
    method = Auto().fit(x[:100], y[:100], secondary=scans[:5], primary=x[:5])
    assert compute_rmse(method.predict(scans[100:]), y[100:]) < 0.2


def test_rmsecv_matches_rmsep_of_unseen_samples():
    method, unseen = Auto(), simulate_pair().unseen
    rmsep = compute_rmse(method.adapt(get_data())(unseen.values), get_lab_values(unseen))
    assert method.error_ == pytest.approx(rmsep, rel=0.35)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("corn", 1.1), ("tablet", 1.05), ("wheat", 0.95), ("sugarcane, across makers", 1.6)],
)
def test_ten_real_standards_approach_recalibration_rmsep(data, name, limit):
    pair = (load_protocol_pairs(data).get(name) or load_confirmation_pairs(data)[name])[0]
    primary, secondary, targets = pair
    train, test = pair.split_rows(7)
    values = np.column_stack([primary.get_numbers(target) for target in targets])
    rows = train[select_kennard_stone(primary.values[train], 10)]
    model = transfer_model(fit(primary.take(train), targets), secondary.take(rows))
    transferred = model.predictor(model.conform(secondary.values[test]))
    recalibration = fit_pls_regression(secondary.values[train], values[train])
    baseline_rmsep = compute_rmse(recalibration(secondary.values[test]), values[test])
    assert np.mean(compute_rmse(transferred, values[test]) / baseline_rmsep) < limit
