"""Simulated spectra of a primary and a secondary instrument, for transfer tests."""

from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from calibd import Axis, Spectra, fit
from calibd.calibration.preprocessing import PreprocessingConfig
from calibd.numerics.splits import select_kennard_stone
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import SimulatedProcess

TARGETS = ("moisture", "protein")


class SimulatedPair(NamedTuple):
    """Scans of one simulated process on a primary and a secondary instrument.

    Attributes
    ----------
    calibration : Spectra
        60 samples on the primary.
    population : Spectra
        The same samples on the secondary.
    standards : Spectra
        A Kennard–Stone subset of `population`.
    unseen : Spectra
        40 other samples on the secondary.
    """

    calibration: Spectra
    population: Spectra
    standards: Spectra
    unseen: Spectra


@cache
def simulate_pair(channel_count=100, standard_count=12):
    samples = SimulatedProcess(3, channels=channel_count).collect_samples(100)
    calibration = SimulatedInstrument().scan_table(samples.take(range(60)))
    scans = make_secondary().scan_table(samples)
    rows = select_kennard_stone(calibration.values, standard_count)
    return SimulatedPair(
        calibration, scans.take(range(60)), scans.take(rows), scans.take(range(60, 100))
    )


@cache
def fit_primary_model(preprocessing=None):
    return fit(
        simulate_pair().calibration,
        TARGETS,
        preprocessing=preprocessing or PreprocessingConfig(),
        crop=(1100, 2498),
    )


def get_lab_values(spectra):
    return np.column_stack([spectra.get_numbers(name) for name in TARGETS])


def interpolate_spectra(spectra, positions):
    """Resample `spectra` at `positions` in nm with a cubic spline."""
    values = CubicSpline(spectra.axis.values, spectra.values, axis=1)(positions)
    return structs.replace(spectra, axis=Axis.from_values(positions, "nm"), values=values)


def make_random_spectra(row_count, channel_count=200, seed=0):
    """Return Gaussian-filtered white noise: only neighbouring channels are correlated."""
    return gaussian_filter1d(
        np.random.default_rng(seed).normal(size=(row_count, channel_count)), 4, axis=1
    )
