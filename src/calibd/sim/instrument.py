"""A simulated NIR spectrometer with a fixed response, switchable faults and noise."""

from collections.abc import Sequence
from copy import replace

import numpy as np

from calibd.arrays import Floats
from calibd.sim.faults import Fault, add_baseline, broaden_bands, scale_gain, shift_axis
from calibd.spectra.table import Spectra


class SimulatedInstrument:
    """Applies `response`, then `faults`, then white noise.

    Parameters
    ----------
    response : sequence of Fault
        The permanent difference from the primary. If it is empty, the instrument is the primary,
        or the one on which real spectra were measured.
    noise : float
        The standard deviation in absorbance. The default is that of a good dispersive instrument.
    seed : int

    Attributes
    ----------
    faults : list of Fault
        May be modified between scans.
    """

    def __init__(
        self, response: Sequence[Fault] = (), *, noise: float = 5e-5, seed: int = 0
    ) -> None:
        self.faults: list[Fault] = []
        self._response = tuple(response)
        self._noise = noise
        self._rng = np.random.default_rng(seed)

    def scan(self, spectra: Floats) -> Floats:
        """Measure (scans, channels) true spectra."""
        for distort in (*self._response, *self.faults):
            spectra = distort(spectra)
        return spectra + self._noise * self._rng.standard_normal(spectra.shape)

    def scan_table(self, table: Spectra) -> Spectra:
        """Measure a table of true spectra, keeping its ids and columns."""
        return replace(table, values=self.scan(table.values))


def make_secondary(seed: int = 1) -> SimulatedInstrument:
    """Create an instrument that differs from the primary as two units of one model do."""
    axis_errors = shift_axis(0.4, 0.15), broaden_bands(0.8)
    photometric_errors = scale_gain(0.96, 0.02), add_baseline(0.02, 0.01)
    return SimulatedInstrument(axis_errors + photometric_errors, seed=seed)
