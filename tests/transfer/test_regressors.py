"""Each method that changes the model, against a direct implementation of its formula."""

import numpy as np
import pytest
from scipy.linalg import eig, fractional_matrix_power
from sklearn.linear_model import LinearRegression

from calibd import InputError
from calibd.numerics.pca import compute_thin_svd
from calibd.transfer import DOSC, JSDA, SBC, TCR
from calibd.transfer.dosc import compute_orthogonal_scores, fit_orthogonal_filter
from tests.support.instruments import simulate_pair


@pytest.fixture(scope="module")
def arrays():
    calibration, population, _, unseen = simulate_pair()
    return (
        calibration.values,
        calibration.get_numbers("protein"),
        population.values[:45],
        unseen.values,
    )


def test_jsda_matches_published_steps(arrays):
    xp, y, xs, new_scans = arrays
    cp, cs = xp - xp.mean(axis=0), xs - xs.mean(axis=0)
    basis = np.linalg.svd(np.vstack([cp, cs]))[2][:6].T
    a = fractional_matrix_power(np.cov((cp @ basis).T), -0.5)
    a = a @ fractional_matrix_power(np.cov((cs @ basis).T), 0.5)
    expected = (
        LinearRegression().fit(cp @ basis @ a, y).predict((new_scans - xs.mean(axis=0)) @ basis)
    )
    np.testing.assert_allclose(JSDA(6).fit(xp, y, secondary=xs).predict(new_scans), expected)


def test_jsda_limits_components_to_third_of_scan_count(arrays):
    xp, y, xs, _ = arrays
    assert JSDA().fit(xp, y, secondary=xs[:12]).n_components_[0] <= 4


def test_tcr_is_regression_on_kernel_transfer_components(arrays):
    xp, y, xs, new_scans = arrays
    mean = np.vstack([xp, xs]).mean(axis=0)
    x = np.vstack([xp, xs]) - mean
    k, e = x @ x.T, np.r_[np.full(60, 1 / 60), np.full(45, -1 / 45)]
    klk = k @ np.outer(e, e) @ k
    values, vectors = eig(k @ (np.eye(105) - 1 / 105) @ k, klk + 1e-4 * np.trace(klk) * np.eye(105))
    w = x.T @ vectors[:, np.argsort(-values.real)[:5]].real
    expected = LinearRegression().fit((xp - mean) @ w, y).predict((new_scans - mean) @ w)
    predicted = TCR(5, 1e-4).fit(xp, y, secondary=xs).predict(new_scans)
    np.testing.assert_allclose(predicted, expected, rtol=1e-5)


@pytest.mark.parametrize("method", [JSDA(), TCR()], ids=str)
def test_too_few_or_identical_scans_are_rejected(method, arrays):
    xp, y, xs, _ = arrays
    with pytest.raises(InputError, match="4 or more secondary spectra"):
        method.fit(xp, y, secondary=xs[:3])
    with pytest.raises(InputError, match="all the same"):
        method.fit(xp, y, secondary=xs[[0] * 9])


def test_dosc_filter_matches_published_formula(arrays):
    x, y = arrays[0] - arrays[0].mean(axis=0), arrays[1] - arrays[1].mean()
    fitted = (x @ np.linalg.pinv(x, rcond=1e-10) @ y)[:, None]
    t = np.linalg.svd(x - fitted @ np.linalg.pinv(fitted) @ x)[0][:, :2]
    t = x @ np.linalg.pinv(x, rcond=1e-2) @ t
    expected = x - t @ (x.T @ t @ np.linalg.inv(t.T @ t)).T

    vectors, singular_values, loadings = compute_thin_svd(x)
    scores = vectors * singular_values
    w, p = fit_orthogonal_filter(scores, compute_orthogonal_scores(scores, y)[:, :2], 1e-2)
    np.testing.assert_allclose((scores - scores @ w @ p.T) @ loadings.T, expected, atol=1e-10)


def test_dosc_removes_offset_and_gain(arrays):
    xp, y, _, _ = arrays
    offset = np.linspace(0.1, 0.3, 100)
    identical = DOSC(2, 1e-3, 5).fit(xp, y, secondary=xp[:8], primary=xp[:8])
    distorted = DOSC(2, 1e-3, 5).fit(xp, y, secondary=1.2 * xp[:8] + offset, primary=xp[:8])
    np.testing.assert_allclose(distorted.predict(1.2 * xp + offset), identical.predict(xp))
    assert np.std(identical.predict(xp) - y) < 0.15 * y.std()


def test_sbc_fits_slope_only_with_enough_standards(arrays):
    xp, y, _, _ = arrays
    eight_standards = SBC().fit(xp, y, secondary=0.8 * xp[:8], primary=xp[:8])
    two_standards = SBC().fit(xp, y, secondary=0.8 * xp[:2], primary=xp[:2])
    np.testing.assert_allclose([eight_standards.slope_[0], two_standards.slope_[0]], [1.25, 1.0])
    assert np.std(eight_standards.predict(0.8 * xp) - y) < 0.15 * y.std()
