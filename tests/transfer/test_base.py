"""The scikit-learn interface of the estimators, and their input validation."""

import pickle

import numpy as np
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

from calibd import Axis, InputError
from calibd.transfer import DS, JSDA, METHODS, PDS, SBC, SST, Offset, SpectralMap
from tests.support.instruments import get_lab_values, interpolate_spectra, simulate_pair

_SKIPPED_CHECKS = {
    "check_array_api_input": "only NumPy arrays are supported",
    "check_estimators_pickle": "the subclass is local; a registered class is pickled below",
    "check_fit2d_1sample": "it expects scikit-learn's error message for too few samples",
}


def make_paired_estimator(method):
    """Subclass `method` to use X for both instruments, as the checks only call fit(X, y)."""

    def fit_map(self, X, y=None):
        return method.fit(self, X, primary=X)

    def fit_model(self, X, y):
        return method.fit(self, X, y, secondary=X, primary=X)

    fit = fit_map if issubclass(method, SpectralMap) else fit_model
    return type(f"Paired{method.__name__}", (method,), {"fit": fit})()


@pytest.mark.parametrize("name", METHODS)
def test_passes_scikit_learn_estimator_checks(name):
    estimator = make_paired_estimator(METHODS[name])
    for instance, check in estimator_checks_generator(estimator):
        if check.func.__name__ not in _SKIPPED_CHECKS:
            check(instance)


def get_standards():
    calibration, _, scans, _ = simulate_pair()
    rows = [calibration.ids.index(name) for name in scans.ids]
    return scans.values, calibration.values[rows]


def test_frozen_map_precedes_primary_model_in_pipeline():
    calibration, _, _, unseen = simulate_pair()
    pls = PLSRegression(7).fit(calibration.values, get_lab_values(calibration))
    pipeline = make_pipeline(FrozenEstimator(SST().fit(*get_standards())), FrozenEstimator(pls))
    assert np.abs(pipeline.predict(unseen.values) - get_lab_values(unseen)).mean() < 0.06


def test_pipeline_passes_primary_as_fit_parameter():
    calibration, population, _, unseen = simulate_pair()
    pipeline = make_pipeline(PDS(), PLSRegression(7))
    pipeline.fit(population.values, get_lab_values(population), pds__primary=calibration.values)
    assert np.abs(pipeline.predict(unseen.values) - get_lab_values(unseen)).mean() < 0.06


def test_missing_or_1d_primary_spectra_are_rejected():
    secondary, _ = get_standards()
    with pytest.raises(InputError, match="needs the primary's spectra"):
        SST().fit(secondary, np.arange(len(secondary)))
    with pytest.raises(InputError, match="needs the primary's spectra"):
        DS().fit(secondary)


def test_unequal_row_counts_are_rejected():
    secondary, primary = get_standards()
    with pytest.raises(InputError, match="12 secondary spectra, but 11 primary"):
        SST().fit(secondary, primary[1:])


def test_different_channel_counts_require_axes():
    secondary, primary = get_standards()
    finer = interpolate_spectra(simulate_pair().standards, np.linspace(1100, 2498, 199))
    with pytest.raises(InputError, match="pass both secondary_axis"):
        Offset().fit(finer.values, primary)
    axes = {
        "secondary_axis": finer.axis.values,
        "primary_axis": simulate_pair().calibration.axis.values,
    }
    mapped = Offset().fit(finer.values, primary, **axes).transform(finer.values)
    np.testing.assert_allclose(mapped, secondary + (primary - secondary).mean(axis=0))


def test_wavenumber_axis_is_converted_to_unitless_primary_axis():
    secondary, primary = get_standards()
    nm = simulate_pair().calibration.axis.values
    axes = {"secondary_axis": Axis.from_values(1e7 / nm, "cm-1"), "primary_axis": nm}
    frame = (
        Offset().set_output(transform="pandas").fit(secondary, primary, **axes).transform(secondary)
    )
    np.testing.assert_allclose(frame.to_numpy(), secondary + (primary - secondary).mean(axis=0))


def test_missing_edge_channels_repeat_nearest_channel():
    secondary, primary = get_standards()
    axis = simulate_pair().calibration.axis.values
    method = Offset().fit(secondary[:, 4:], primary, secondary_axis=axis[4:], primary_axis=axis)
    padded = secondary[:, np.maximum(np.arange(100), 4)]
    np.testing.assert_allclose(
        method.transform(secondary[:, 4:]), padded + (primary - padded).mean(0)
    )


@pytest.mark.parametrize("method", [SST(0), SST(2.5), PDS(half_window=-1), PDS(n_components="2")])
def test_invalid_parameters_are_rejected(method):
    with pytest.raises(InputError, match="must be an integer of at least"):
        method.fit(*get_standards())


def test_clone_with_fitted_params_holds_tuned_values():
    method = PDS().fit(*get_standards())
    assert method.half_window is None
    clone = method.clone_with_fitted_params()
    assert (clone.half_window, clone.n_components) == (method.half_window_, method.n_components_)
    assert f"half_window = {method.half_window_}" in method.get_notes()[0]


def test_predictions_are_1d_for_1d_lab_values():
    calibration, population, _, unseen = simulate_pair()
    y = calibration.get_numbers("moisture")
    predicted = (
        JSDA().fit(calibration.values, y, secondary=population.values).predict(unseen.values)
    )
    np.testing.assert_allclose(predicted, unseen.get_numbers("moisture"), atol=0.2)


def test_regressor_requires_secondary_spectra_and_standards():
    calibration, population, _, _ = simulate_pair()
    with pytest.raises(InputError, match="needs the secondary's spectra"):
        JSDA().fit(calibration.values, get_lab_values(calibration))
    with pytest.raises(InputError, match="needs 1 or more standards"):
        SBC().fit(calibration.values, get_lab_values(calibration), secondary=population.values)


def test_fitted_estimator_survives_pickling():
    secondary, primary = get_standards()
    method = SST().fit(secondary, primary)
    copy = pickle.loads(pickle.dumps(method))
    np.testing.assert_array_equal(copy.transform(secondary), method.transform(secondary))
