"""DTW against the textbook recurrence and known warps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibd.transfer import DTW
from calibd.transfer.dtw import find_warping_paths
from tests.support.instruments import make_random_spectra


def compute_reference_cost(cost):
    total = np.full((cost.shape[0] + 1, cost.shape[1] + 1), np.inf)
    total[0, 0] = 0
    for i, j in np.ndindex(cost.shape):
        total[i + 1, j + 1] = cost[i, j] + min(total[i, j], total[i, j + 1], total[i + 1, j])
    return total[-1, -1]


@given(st.integers(2, 25), st.integers(2, 25), st.integers(0, 30), st.integers(0, 99))
def test_path_is_connected_and_optimal_within_band(rows, columns, band, seed):
    rng = np.random.default_rng(seed)
    primary, secondary = rng.normal(size=(6, rows)), rng.normal(size=(6, columns))
    nominal = np.rint(np.linspace(0, columns - 1, rows)).astype(int)
    [(first, last)] = find_warping_paths([(secondary, primary)], nominal, band)

    assert (first[0], last[-1]) == (0, columns - 1)
    assert (first <= last).all()
    assert set(first[1:] - last[:-1]) <= {0, 1}
    cost = 1 - np.corrcoef(primary.T, secondary.T)[:rows, rows:]
    path_cost = sum(cost[i, first[i] : last[i] + 1].sum() for i in range(rows))
    in_band = np.abs(np.arange(columns) - nominal[:, None]) <= band
    assert (
        compute_reference_cost(cost) - 1e-8
        <= path_cost
        <= compute_reference_cost(np.where(in_band, cost, 1e9)) + 1e-8
    )


def test_local_warp_is_recovered():
    primary, channels = make_random_spectra(40, 400), np.arange(400)
    source = channels + np.rint(7 * np.exp(-(((channels - 200) / 50) ** 2))).astype(int)
    secondary = 0.9 * primary[:, source] + 0.2
    method = DTW().fit(secondary[:30], primary[:30])
    assert np.abs(source[method.path_[:, 1]] - method.path_[:, 0]).max() <= 1
    assert np.std(method.transform(secondary[30:]) - primary[30:]) < 0.03 * primary.std()


def test_each_channel_is_least_squares_fit_on_its_matches():
    secondary = make_random_spectra(30, 90)
    primary = (secondary[:, ::2] + secondary[:, 1::2]) + 0.01 * make_random_spectra(30, 45, seed=1)
    method = DTW(band=1, n_components=6).fit(secondary, primary)
    assert len(method.path_) >= 90
    for channel in range(45):
        matches = method.path_[method.path_[:, 0] == channel, 1]
        design = np.column_stack([np.ones(30), secondary[:, matches]])
        expected = design @ np.linalg.lstsq(design, primary[:, channel])[0]
        np.testing.assert_allclose(method.transform(secondary)[:, channel], expected, atol=1e-8)


def test_constant_channel_is_replaced_by_its_neighbour():
    primary = make_random_spectra(20)
    secondary = np.where(np.arange(200) == 70, 0.3, primary)
    method = DTW().fit(secondary, primary)
    assert 70 not in method.path_[:, 1]
    assert np.corrcoef(method.transform(secondary)[:, 70], primary[:, 70])[0, 1] > 0.95


def test_long_run_is_subsampled_to_few_taps():
    primary = make_random_spectra(8)
    repeats = np.where(np.arange(200) == 100, 60, 1)
    secondary = np.repeat(primary, repeats, axis=1)
    method = DTW(band=64, n_components=3).fit(secondary, primary)
    assert np.sum(method.path_[:, 0] == 100) == 60
    assert method.steps_[0].taps.shape[1] <= 6
    new = make_random_spectra(5, seed=4)
    np.testing.assert_allclose(method.transform(np.repeat(new, repeats, axis=1)), new, atol=1e-9)


@pytest.mark.parametrize("direction", [1, -1])
def test_wider_secondary_is_matched_on_overlapping_range(direction):
    wide, axis = make_random_spectra(20, 300), np.arange(300.0)
    primary, secondary = wide[:, 50:250], wide[:, ::direction]
    method = DTW().fit(
        secondary, primary, secondary_axis=axis[::direction], primary_axis=axis[50:250]
    )
    np.testing.assert_array_equal(axis[::direction][method.path_[:, 1]], axis[50:250])
