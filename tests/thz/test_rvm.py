"""KO-RVM through its public estimator."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from calibd.errors import InputError
from calibd.thz import KernelOptimizedRVM

X = np.linspace(0.9, 6, 6349)


def compute_transmittance(x, centers=(1.3, 2.0, 2.2, 3.1, 3.9, 4.4, 5.0, 5.6)):
    widths = np.resize([0.02, 0.1, 0.05], len(centers))
    return np.exp(-(0.6 / (1 + ((x[:, None] - centers) / widths) ** 2)).sum(axis=1))


def fit_noisy(x, t, noise=0.015, **options):
    noisy = t + np.random.default_rng(0).normal(0, noise, x.size)
    return KernelOptimizedRVM(**options).fit(x[:, None], noisy)


@pytest.fixture(scope="module")
def model():
    return fit_noisy(X, compute_transmittance(X))


def test_long_spectrum_is_denoised_with_few_vectors(model):
    assert len(model.centers_) <= 0.015 * X.size
    assert np.sqrt(np.mean((model.predict(X[:, None]) - compute_transmittance(X)) ** 2)) < 0.0029
    assert model.noise_ == pytest.approx(0.015, rel=0.05)


def test_fitted_attributes_reproduce_the_prediction(model):
    expected = np.exp(-(((X[:, None] - model.centers_) / model.widths_) ** 2)) @ model.weights_
    np.testing.assert_allclose(model.predict(X[:, None]), expected, atol=1e-10)
    assert np.isin(model.centers_, X).all()


def test_two_gaussians_are_recovered_with_their_widths():
    t = np.exp(-(((X - 2) / 0.05) ** 2)) + 0.5 * np.exp(-(((X - 4.5) / 0.45) ** 2))
    for options in {}, {"width": 0.15}:
        fitted = fit_noisy(X, t, **options)
        assert len(fitted.centers_) <= 4
        for center, width, height in (2, 0.05, 1), (4.5, 0.45, 0.5):
            nearby = np.abs(fitted.centers_ - center) < width
            weights = fitted.weights_[nearby]
            assert weights.sum() == pytest.approx(height, rel=0.03)
            mean_width = fitted.widths_[nearby] @ weights / weights.sum()
            assert mean_width == pytest.approx(width, rel=0.05)


def test_width_parameter_fixes_the_geometric_mean():
    x = X[::8]
    fitted = fit_noisy(x, compute_transmittance(x), width=0.08)
    assert np.exp(np.log(fitted.widths_).mean()) == pytest.approx(0.08)
    assert fitted.widths_.max() > 4 * fitted.widths_.min()
    assert np.std(fitted.predict(x[:, None]) - compute_transmittance(x)) < 0.015


def test_similarity_is_invariant_to_axis_gain_and_slope(model):
    other_x = 1 / np.linspace(1 / 6.5, 1 / 1.1, 900)
    same = fit_noisy(other_x, 0.7 * compute_transmittance(other_x) + 0.02 * other_x, noise=0.005)
    other_lines = compute_transmittance(other_x, (1.7, 2.7, 3.5, 4.7))
    different = fit_noisy(other_x, other_lines, noise=0.005)
    assert model.similarity(same) > 0.99 and model.similarity(different) < 0.3


def test_pure_noise_gives_no_vectors():
    assert len(fit_noisy(X, 0 * X).centers_) == 0


@settings(max_examples=25)
@given(points=st.integers(16, 400), log_noise=st.floats(-6, -1), log_scale=st.floats(-9, 9))
def test_fit_is_accurate_at_any_length_noise_and_scale(points, log_noise, log_scale):
    x, scale = np.linspace(0, 1, points), 10**log_scale
    t = 1 + np.exp(-(((x - 0.5) / 0.3) ** 2))
    fitted = fit_noisy(x * scale, t * scale, noise=scale * 10**log_noise)
    assert np.std(fitted.predict(x[:, None] * scale) / scale - t) < 0.05 + 2 * 10**log_noise


def test_max_vectors_limits_the_vector_count(model):
    limited = clone(model).set_params(max_vectors=10).fit(X[:, None], compute_transmittance(X))
    assert len(limited.centers_) == 10


@pytest.mark.parametrize(
    ("options", "columns", "message"), [({"width": -1}, 1, "positive"), ({}, 2, "2 columns")]
)
def test_invalid_input_raises_a_descriptive_error(options, columns, message):
    with pytest.raises(InputError, match=message):
        KernelOptimizedRVM(**options).fit(np.tile(X[:50, None], columns), X[:50])


@pytest.mark.parametrize("seed", range(5))
def test_curve_does_not_overshoot_between_points(seed):
    rng, x = np.random.default_rng(seed), np.linspace(0, 3, 90)
    t = np.exp(-x) + rng.normal(0, 1, x.size) * np.where(x < 0.3, 0.1, 0.001)
    model = KernelOptimizedRVM().fit(x[:, None], t)
    interpolated = model.predict(np.linspace(0, 3, 2000)[:, None])
    assert model.widths_.min() > 0.99 * x[1] and interpolated.max() < t.max() + 0.1
