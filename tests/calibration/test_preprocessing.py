"""Preprocessing steps against SciPy's and chemotools'."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import savgol_filter

from calibd import Axis, InputError
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay, find_crop_window
from calibd.model.steps import apply_steps

# chemotools' docstrings contain invalid escape sequences, which Python warns of on import.
with warnings.catch_warnings(action="ignore"):
    from chemotools.scatter import MultiplicativeScatterCorrection, StandardNormalVariate

AXIS = Axis.from_values(np.arange(150.0))
SPECTRA = np.random.default_rng(0).normal(size=(30, 150)).cumsum(axis=1) + np.arange(150)


@pytest.mark.parametrize("row_count", [1, 30])
@pytest.mark.parametrize("settings", [(5, 2, 0), (15, 2, 1), (21, 3, 2)])
def test_savitzky_golay_matches_scipy(settings, row_count):
    filtered = SavitzkyGolay(*settings).build_step(AXIS)(SPECTRA[:row_count])
    assert_allclose(filtered, savgol_filter(SPECTRA[:row_count], *settings), atol=1e-9)


def test_filter_does_not_cross_a_detector_join():
    ramp_with_steps = AXIS.values + 100 * (AXIS.values >= 60) + 50 * (AXIS.values >= 146)
    step = SavitzkyGolay(11, 2, 1).build_step(Axis(AXIS.values, "", (60, 146)))
    assert_allclose(step(ramp_with_steps[None]), 1)


@pytest.mark.parametrize(
    ("name", "peer"), [("snv", StandardNormalVariate), ("msc", MultiplicativeScatterCorrection)]
)
def test_scatter_correction_matches_chemotools(name, peer):
    corrected = apply_steps(PreprocessingConfig(name).build_steps(AXIS, SPECTRA), SPECTRA)
    assert_allclose(corrected, peer().fit_transform(SPECTRA), atol=1e-9)


@pytest.mark.parametrize("settings", [(4,), (5, 5), (5, 1, 2), (-3,)])
def test_invalid_filter_settings_are_rejected(settings):
    with pytest.raises(InputError, match="odd window"):
        SavitzkyGolay(*settings)


def test_crop_window_is_found_on_a_descending_axis():
    assert find_crop_window(Axis.from_values([50, 40, 30, 20, 10]), 20, 45) == (1, 4)


def test_crop_outside_the_axis_is_rejected():
    with pytest.raises(InputError, match="keeps 0"):
        find_crop_window(AXIS, 200, 300)
