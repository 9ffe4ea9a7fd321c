"""Batched PLS against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from calibd.calibration.pls import cross_validate, fit_pls
from calibd.numerics.splits import assign_folds


def make_data(sample_count, channel_count):
    """Return spectra and two targets, of which the second has missing values."""
    rng = np.random.default_rng(0)
    spectra = 5 + rng.normal(size=(sample_count, channel_count)).cumsum(axis=1)
    values = spectra[:, [1, channel_count // 2]] + rng.normal(size=(sample_count, 2))
    values[[3, 7], 1] = np.nan
    return spectra, values


@pytest.mark.parametrize("shape", [(40, 200), (600, 12)])
def test_each_target_matches_scikit_learn_on_its_labelled_rows(shape):
    spectra, values = make_data(*shape)
    weights, intercept = fit_pls(spectra, values, (3, 8))
    for target, component_count in enumerate((3, 8)):
        rows = np.isfinite(values[:, target])
        peer = PLSRegression(component_count, scale=False).fit(spectra[rows], values[rows, target])
        assert_allclose(spectra @ weights[:, target] + intercept[target], peer.predict(spectra))


@pytest.mark.parametrize("shape", [(40, 200), (600, 12)])
def test_cross_validation_equals_refitting_every_fold(shape):
    spectra, values = make_data(*shape)
    folds = assign_folds(np.arange(len(spectra)) // 2)
    residuals = cross_validate(spectra, values, folds, 8).get_residuals((8, 2))
    for target, component_count in enumerate((8, 2)):
        rows = np.isfinite(values[:, target])
        peer, y = PLSRegression(component_count, scale=False), values[rows, target]
        expected = cross_val_predict(peer, spectra[rows], y, cv=PredefinedSplit(folds[rows])) - y
        assert_allclose(residuals[rows, target], expected, atol=1e-9)
        assert np.isnan(residuals[~rows, target]).all()


def test_components_beyond_the_rank_do_not_change_the_fit():
    rng = np.random.default_rng(0)
    concentrations = rng.normal(size=(30, 3))
    spectra, values = concentrations @ rng.normal(size=(3, 50)), concentrations[:, :1]
    assert cross_validate(spectra, values).select_components() == (3,)
    weights, intercept = fit_pls(spectra, values, 15)
    assert_allclose(spectra @ weights + intercept, values, atol=1e-9)
