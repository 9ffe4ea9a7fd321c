"""The posterior slope between two instruments' predictions."""

import numpy as np
import pytest

from calibd.transfer.recalibration import estimate_slope

EXPECTED = np.array([9.0, 10.5, 11.0, 13.0, 15.5])
NOISE = np.array([1.0, -1.0, 0.5, -1.0, 0.5])


@pytest.mark.parametrize("slope", [0.7, 1.0, 1.3])
@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_slope_is_recovered_at_low_noise(slope, noise):
    observed = slope * EXPECTED + 4 + noise * NOISE
    assert estimate_slope(EXPECTED, observed) == pytest.approx(slope, abs=0.005)


def test_slope_shrinks_to_one_at_high_noise():
    assert estimate_slope(EXPECTED, 1.3 * EXPECTED + 3 * NOISE) == pytest.approx(1, abs=0.03)


def test_identical_standards_give_slope_of_one():
    assert estimate_slope(np.ones(4), np.ones(4)) == pytest.approx(1)
