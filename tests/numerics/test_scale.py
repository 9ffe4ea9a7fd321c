import numpy as np
import pytest
from scipy.stats import median_abs_deviation

from calibd.numerics.scale import compute_rms, estimate_robust_sd, find_hampel_outliers


def test_rms_reduces_all_elements_or_one_axis():
    values = np.array([[1.0, -2.0], [-7.0, 2.0]])
    assert compute_rms(values) == pytest.approx(np.linalg.norm(values) / 2)
    np.testing.assert_allclose(compute_rms(values, axis=0), [5, 2])


def test_rms_propagates_nan_unless_skipped():
    values = np.array([1.0, np.nan, 7.0])
    assert np.isnan(compute_rms(values))
    assert compute_rms(values, skip_nan=True) == 5


@pytest.mark.parametrize("count", [1, 2, 9, 100])
def test_robust_sd_matches_scipy_and_ignores_nan(count):
    values = np.random.default_rng(count).normal(3, 2, count)
    expected = median_abs_deviation(values, scale="normal")
    assert estimate_robust_sd(np.append(values, np.nan)) == pytest.approx(expected, rel=1e-5)


def test_robust_sd_is_measured_from_the_given_center():
    assert estimate_robust_sd(np.array([9.0, 10.0, 11.0]), center=0) == pytest.approx(14.826)


@pytest.mark.parametrize("values", [[], [np.nan]])
def test_input_without_numbers_has_no_scale_and_no_outliers(values):
    assert np.isnan(estimate_robust_sd(np.array(values)))
    assert not find_hampel_outliers(np.array(values), 3).any()


def test_hampel_test_flags_values_beyond_the_threshold():
    # The median is 0 and the MAD is 1, so the limit is 3 × 1.4826 = 4.448.
    values = np.array([-4.5, -1, -1, 0, 1, 1, 4.4, np.nan])
    assert np.flatnonzero(find_hampel_outliers(values, 3)).tolist() == [0]


def test_min_sd_bounds_a_zero_mad():
    values = np.array([0, 0, 0, 0, 0.1, 5])
    assert np.flatnonzero(find_hampel_outliers(values, 3)).tolist() == [4, 5]
    assert np.flatnonzero(find_hampel_outliers(values, 3, min_sd=1)).tolist() == [5]
