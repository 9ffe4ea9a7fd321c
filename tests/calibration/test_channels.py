"""Detection of detector joins and of unusable ends."""

import numpy as np

from calibd.calibration.channels import find_joins, find_low_noise_window
from tests.support.transfer_fixture import get_transfer_fixture


def test_discontinuity_is_a_join_but_a_hot_channel_is_not():
    spectra = get_transfer_fixture().calibration.values.copy()
    positions = np.arange(spectra.shape[1])
    assert find_joins(spectra, positions) == ()
    spectra[:, 30] += 0.1
    spectra[:, 70:] += np.random.default_rng(0).normal(0, 0.1, (len(spectra), 1))
    assert find_joins(spectra, positions) == (70,)


def test_wide_channel_on_a_slope_is_not_a_join():
    positions = np.arange(100) + 0.5 * (np.arange(100) >= 40)
    spectra = np.outer(np.linspace(1, 2, 10), np.exp(-(((positions - 55) / 20) ** 2)))
    assert find_joins(spectra, np.arange(100)) == (40,)
    assert find_joins(spectra, positions) == ()


def test_noisy_and_saturated_ends_are_trimmed():
    spectra = get_transfer_fixture().calibration.values.copy()
    assert find_low_noise_window(spectra, 30) == (0, 120)
    spectra[:, :6] = 9.0
    spectra[:, 105:] += np.random.default_rng(0).normal(0, 0.1, (len(spectra), 15))
    start, stop = find_low_noise_window(spectra, 30)
    assert start == 6
    assert 103 <= stop <= 105
