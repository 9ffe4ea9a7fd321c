"""Contract tests of every method in the registry."""

from functools import cache

import numpy as np
import pytest
from msgspec import structs

import calibd
from calibd import InputError, transfer_model
from calibd.calibration.pls import fit_pls
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.model.regression import Regression
from calibd.transfer import METHODS
from calibd.transfer.registry import create_method
from calibd.workflows.transfer.inputs import load_transfer_inputs
from tests.support.instruments import (
    fit_primary_model,
    get_lab_values,
    interpolate_spectra,
    simulate_pair,
)

parametrize_methods = pytest.mark.parametrize("name", METHODS)
PAIRED_METHODS = [name for name, method in METHODS.items() if method.min_standards]
# MSC removes offset and gain only, and the simulated secondary also shifts and broadens.
ACCURATE_METHODS = [name for name in METHODS if name != "msc"]


def create_fast_method(name):
    method = create_method(name)
    return method.set_params(n_trees=10) if name == "rf-dosc" else method


def get_scans(name):
    return simulate_pair().standards if name in PAIRED_METHODS else simulate_pair().population


@cache
def get_data(name):
    return load_transfer_inputs(fit_primary_model(), get_scans(name)).data


@cache
def get_fitted_method(name):
    method = create_fast_method(name)
    method.adapt(get_data(name))
    return method


def compute_relative_error(regression, spectra):
    """Return the largest ratio over the targets of RMSEP to the lab values' SD."""
    errors = regression(spectra.values) - get_lab_values(spectra)
    return (np.sqrt(np.mean(errors**2, axis=0)) / get_lab_values(spectra).std(axis=0)).max()


def test_registry_lists_every_command_line_name():
    names = "auto rebuild dtw jsda rf-dosc dosc pds ds sst shenk cca sbc offset msc tcr"
    assert list(METHODS) == names.split()
    assert all(getattr(calibd.transfer, method.__name__) is method for method in METHODS.values())


def test_misspelt_name_suggests_closest_match():
    with pytest.raises(InputError, match="did you mean rf-dosc"):
        create_method("rfdosc")


@pytest.mark.parametrize("name", ACCURATE_METHODS)
def test_predicts_unseen_samples_on_the_secondary(name):
    unseen = simulate_pair().unseen
    assert compute_relative_error(fit_primary_model().predictor, unseen) > 0.7
    assert compute_relative_error(get_fitted_method(name).regression_, unseen) < 0.35


@parametrize_methods
def test_saved_model_reproduces_regression(name, tmp_path):
    method = get_fitted_method(name).clone_with_fitted_params()
    model = transfer_model(fit_primary_model(), get_scans(name), method=method)
    model.save(tmp_path / "line.calib")
    prediction = calibd.load(tmp_path / "line.calib").predict(simulate_pair().unseen)
    has_value = np.isfinite(prediction.values[:, 0])
    assert has_value.mean() >= 0.9
    expected = get_fitted_method(name).regression_(simulate_pair().unseen.values)
    np.testing.assert_allclose(prediction.values[has_value], expected[has_value], rtol=1e-6)


@pytest.mark.parametrize("name", ACCURATE_METHODS)
def test_works_with_preprocessing(name):
    model = fit_primary_model(PreprocessingConfig("snv", SavitzkyGolay(7, 2, 1)))
    regression = create_fast_method(name).adapt(load_transfer_inputs(model, get_scans(name)).data)
    primary_error = compute_relative_error(model.predictor, simulate_pair().calibration)
    assert compute_relative_error(regression, simulate_pair().unseen) < 2 * primary_error + 0.1


@parametrize_methods
def test_works_with_finer_descending_axis(name):
    positions = np.linspace(2498, 1100, 163)
    scans, unseen = interpolate_spectra(get_scans(name), positions), simulate_pair().unseen
    data = load_transfer_inputs(fit_primary_model(), scans).data
    regression = create_fast_method(name).adapt(data)
    error = compute_relative_error(regression, interpolate_spectra(unseen, positions))
    assert error < compute_relative_error(get_fitted_method(name).regression_, unseen) + 0.1


@parametrize_methods
@pytest.mark.parametrize(("signal_scale", "target_scale"), [(1000, 1e-6), (1e-3, 1e6)])
def test_predictions_are_invariant_to_units(name, signal_scale, target_scale):
    data = get_data(name)
    (term,) = data.regression.terms
    spectra = ("spectra", "primary", "secondary", "unlabelled")
    scaled = structs.replace(
        data,
        **{field: getattr(data, field) * signal_scale for field in spectra},
        values=data.values * target_scale,
        standard_values=data.standard_values * target_scale,
        regression=Regression.from_steps(
            (), term.weights * target_scale / signal_scale, data.regression.intercept * target_scale
        ),
    )
    unseen = simulate_pair().unseen.values
    predicted = create_fast_method(name).adapt(scaled)(unseen * signal_scale) / target_scale
    np.testing.assert_allclose(predicted, get_fitted_method(name).regression_(unseen), rtol=1e-5)


@parametrize_methods
def test_tolerates_constant_channels_and_missing_lab_values(name):
    data = get_data(name)
    is_constant = np.isin(np.arange(100), [0, 1, 2, 40, 99])
    values = data.values.copy()
    values[::7, 0] = np.nan
    spectra = ("spectra", "primary", "secondary", "unlabelled")
    changes = {field: np.where(is_constant, 0.1, getattr(data, field)) for field in spectra}
    primary_regression = Regression.from_steps((), *fit_pls(changes["spectra"], values, 7))
    changed = structs.replace(data, values=values, regression=primary_regression, **changes)
    regression = create_fast_method(name).adapt(changed)
    predicted = regression(np.where(is_constant, 0.1, simulate_pair().unseen.values))
    assert np.all(np.std(predicted - get_lab_values(simulate_pair().unseen), axis=0) < 0.3)


@pytest.mark.parametrize("name", PAIRED_METHODS)
def test_accepts_min_standards_and_rejects_fewer(name):
    min_count, data = METHODS[name].min_standards, get_data(name)
    method = get_fitted_method(name).clone_for_retuning()
    regression = method.adapt(data.with_standards(np.arange(min_count)))
    assert np.isfinite(regression(simulate_pair().unseen.values)).all()
    with pytest.raises(InputError, match=f"needs {min_count} or more standards"):
        create_fast_method(name).adapt(data.with_standards(np.arange(min_count - 1)))


@parametrize_methods
def test_calibration_set_is_required_only_if_declared(name):
    data = get_data(name)
    imported = structs.replace(
        data, spectra=data.spectra[:0], values=data.values[:0], components=()
    )
    if METHODS[name].needs_calibration_set:
        with pytest.raises(InputError, match="calibration set"):
            create_fast_method(name).adapt(imported)
    else:
        regression = create_fast_method(name).adapt(imported)
        assert compute_relative_error(regression, simulate_pair().unseen) < 0.35


@pytest.mark.parametrize(
    "name", [name for name in PAIRED_METHODS if METHODS[name].min_standards > 1]
)
def test_rejects_identical_standards(name):
    with pytest.raises(InputError, match="standards that differ"):
        create_fast_method(name).adapt(get_data(name).with_standards(np.zeros(5, dtype=int)))


@pytest.mark.parametrize("name", [n for n, m in METHODS.items() if m.needs_same_axis] + ["dtw"])
def test_rejects_secondary_with_insufficient_range(name):
    data = get_data(name)
    cropped = structs.replace(
        data,
        secondary_axis=data.secondary_axis.slice_channels(0, 60),
        secondary=data.secondary[:, :60],
        unlabelled=data.unlabelled[:, :60],
    )
    with pytest.raises(InputError, match="needs 1100–2498 nm"):
        create_fast_method(name).adapt(cropped)


@pytest.mark.parametrize(
    "name", [name for name in PAIRED_METHODS if name not in ("auto", "rebuild")]
)
def test_held_out_prediction_equals_fit_without_that_standard(name):
    data = get_data(name).with_standards(np.arange(6))
    method = get_fitted_method(name).refit_standards(data)
    expected_regression = method.clone_for_retuning().adapt(data.with_standards(np.arange(1, 6)))
    np.testing.assert_allclose(
        method.predict_held_out(data)[0], expected_regression(data.secondary[:1])[0]
    )
