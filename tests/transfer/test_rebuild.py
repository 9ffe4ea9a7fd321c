"""`rebuild` and its priors, against their formulas."""

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from calibd import InputError
from calibd.transfer import Rebuild
from calibd.transfer.priors import compute_dct, find_outliers, select_priors
from tests.support.instruments import make_random_spectra


def simulate_mixtures(samples=40, channels=60):
    rng = np.random.default_rng(1)
    concentrations = rng.normal(size=(samples, 4))
    x = concentrations @ make_random_spectra(4, channels) + 0.01 * rng.normal(
        size=(samples, channels)
    )
    return x, concentrations[:, 0] + 0.05 * rng.normal(size=samples)


def select_ridge_prior(x, y):
    [[(_, prior)]] = select_priors([compute_dct(x)], y[:, None], smooth=False)
    return prior


@pytest.mark.parametrize("channels", [20, 60])
def test_equals_ridge_regression_for_identical_instruments(channels):
    x, y = simulate_mixtures(channels=channels)
    method = Rebuild().fit(x, y, secondary=x[:5], primary=x[:5])
    ridge = Ridge(2 * select_ridge_prior(x, y).ridge).fit(x, y)
    assert method.predict(x) == pytest.approx(ridge.predict(x), abs=1e-8)


def test_becomes_insensitive_to_interference_in_standards():
    x, y = simulate_mixtures()
    band = np.linalg.lstsq(y[:, None], x)[0][0] + 0.5 * make_random_spectra(1, 60, seed=9)[0]
    secondary = x[:4] + np.array([[1.0], [-1], [2], [0]]) * band

    def compute_sensitivity(method):
        method.fit(x, y, secondary=secondary, primary=x[:4])
        return abs(np.diff(method.predict([x[0], x[0] + band]))[0])

    assert compute_sensitivity(Rebuild()) < 0.01
    assert compute_sensitivity(Rebuild(strength=0.0)) > 0.3


def test_negative_strength_is_rejected():
    x, y = simulate_mixtures()
    with pytest.raises(InputError, match="strength"):
        Rebuild(strength=-1.0).fit(x, y, secondary=x[:5], primary=x[:5])


@pytest.mark.parametrize("channels", [20, 60])
def test_ridge_maximises_likelihood_and_residuals_are_leave_one_out(channels):
    x, y = simulate_mixtures(channels=channels)
    prior, contrasts = select_ridge_prior(x, y), null_space(np.ones((1, len(y)))).T
    z, gram = contrasts @ y, contrasts @ x @ x.T @ contrasts.T

    def compute_log_likelihood(ridge):
        covariance = np.eye(len(z)) + gram / ridge
        noise = z @ np.linalg.solve(covariance, z) / len(z)
        return multivariate_normal(cov=noise * covariance).logpdf(z)

    assert compute_log_likelihood(prior.ridge) > max(
        compute_log_likelihood(prior.ridge * 2), compute_log_likelihood(prior.ridge / 2)
    )
    loo_predictions = cross_val_predict(Ridge(prior.ridge), x, y, cv=LeaveOneOut())
    assert prior.residuals == pytest.approx(y - loo_predictions, abs=1e-8)


@pytest.mark.parametrize("cosine", [10, 150])
def test_cutoff_follows_frequency_of_informative_cosines(cosine):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 400))
    y = x[:, cosine - 5 : cosine + 5].sum(axis=1) + 0.3 * rng.normal(size=600)
    [[(_, best), *_]] = select_priors([x], y[:, None], smooth=True)
    assert cosine / 2 < best.cutoff < cosine * 2


def test_preprocessing_with_best_fit_gets_all_weight():
    x, y = simulate_mixtures()
    scattered = x * np.random.default_rng(2).uniform(0.5, 1.5, (len(x), 1))
    [priors] = select_priors([compute_dct(scattered), compute_dct(x)], y[:, None], smooth=True)
    assert {prior.chain_index for _, prior in priors} == {1}
    assert sum(weight for weight, _ in priors) == pytest.approx(1)


def test_only_distant_finite_error_is_outlier():
    errors = np.column_stack([[0.1, -0.2, np.nan, 9.0, 0.0, 0.3], np.full(6, np.nan)])
    assert np.argwhere(find_outliers(errors)).tolist() == [[3, 0]]
