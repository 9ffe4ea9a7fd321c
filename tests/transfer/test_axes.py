"""The range that two instruments share."""

import numpy as np
import pytest

from calibd import InputError
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.model.steps import apply_steps
from calibd.spectra.axis import Axis
from calibd.transfer.axes import find_overlap, restrict_steps
from tests.support.instruments import make_random_spectra

PRIMARY = Axis.from_values(np.arange(1000.0, 1400, 4))


@pytest.mark.parametrize("binned", [False, True])
def test_descending_secondary_is_resampled_onto_covered_channels(binned):
    secondary = Axis.from_values(np.arange(1500.0, 1100, -1))
    overlap = find_overlap(PRIMARY, secondary, binned=binned)
    assert (overlap.axis.values[[0, -1]] == [1100, 1396]).all()
    resampled = apply_steps(overlap.steps, np.sin(secondary.values[None] / 50))[0]
    assert resampled == pytest.approx(np.sin(PRIMARY.values[overlap.channels] / 50), abs=0.01)


def test_binning_four_channels_halves_their_noise():
    secondary = Axis.from_values(np.arange(990.5, 1410))
    noise = np.random.default_rng(0).normal(size=(200, len(secondary)))
    binned = apply_steps(find_overlap(PRIMARY, secondary, binned=True).steps, noise)
    assert binned.std() == pytest.approx(0.5, abs=0.02)


def test_error_for_disjoint_ranges_names_both():
    with pytest.raises(InputError, match=r"2000–2099.*1000–1396"):
        find_overlap(PRIMARY, Axis.from_values(np.arange(2000.0, 2100)))


@pytest.mark.parametrize("scatter", ["", "snv", "msc"])
def test_restricted_steps_equal_preprocessing_of_cropped_spectra(scatter):
    spectra, preprocessing = (
        make_random_spectra(5, 100) + np.linspace(0, 3, 100),
        PreprocessingConfig(scatter, SavitzkyGolay(7, 2, 1)),
    )
    mask, cropped = np.isin(np.arange(100), np.arange(20, 70)), spectra[:, 20:70]
    actual = apply_steps(restrict_steps(preprocessing.build_steps(PRIMARY, spectra), mask), cropped)
    expected = apply_steps(
        preprocessing.build_steps(PRIMARY.slice_channels(20, 70), cropped), cropped
    )
    assert actual == pytest.approx(expected[:, 3:-3])
