"""Autocorrelated sample streams with known true values."""

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra

# The lag-1 autocorrelation of a stream, which gives a correlation time of about ten scans.
_AUTOCORRELATION = 0.9

# An approximation of a grain. For each constituent: its mean and its standard deviation in
# percent, and its bands as (centre in nm, width in nm, absorbance per percent).
_CONSTITUENTS = {
    "moisture": (10.0, 0.5, ((1190, 35, 0.001), (1450, 45, 0.008), (1935, 42, 0.016))),
    "protein": (9.0, 0.6, ((1510, 40, 0.003), (2055, 30, 0.006), (2180, 35, 0.007))),
    "oil": (4.0, 0.3, ((1210, 22, 0.005), (1725, 18, 0.009), (2310, 16, 0.014))),
    "starch": (
        64.0,
        1.0,
        ((1200, 40, 0.001), (1560, 70, 0.002), (1780, 45, 0.001), (2100, 55, 0.004)),
    ),
    "fibre": (8.0, 0.5, ((1490, 35, 0.003), (2270, 25, 0.006), (2480, 60, 0.020))),
}
# Particle size adds an offset and a slope, each with this standard deviation in absorbance.
_SCATTER_SD = 0.004
# The standard error of a lab value, as a fraction of the constituent's standard deviation.
_LAB_ERROR_FRACTION = 0.08


class ProcessSamples(Struct, frozen=True, eq=False):
    """Samples drawn from a process.

    Attributes
    ----------
    spectra : (samples, channels)
        Without instrument faults or noise.
    values : (samples, targets)
        The true values.
    """

    spectra: Floats
    values: Floats


class _AutoregressiveNoise:
    """Independent AR(1) series, each with zero mean and unit variance."""

    def __init__(self, series_count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._state = rng.standard_normal(series_count)

    def draw_rows(self, count: int, autocorrelation: float) -> Floats:
        """Return the next (count, series) values."""
        rows = self._rng.normal(0, np.sqrt(1 - autocorrelation**2), (count, self._state.size))
        for row in rows:
            row += autocorrelation * self._state
            self._state = row
        return rows


class SimulatedProcess:
    """A stream of Beer–Lambert mixtures of Gaussian bands over 1100–2498 nm.

    Attributes
    ----------
    axis : Axis
    targets : tuple of str
        The constituents whose values are reported.
    shift_sd : float
        A shift of the first target's mean, in standard deviations. May be set between draws.
    autocorrelation : float
        Of successive samples: 0 makes them independent, and 1 identical. May be set between draws.
    """

    targets = ("moisture", "protein", "oil")

    def __init__(
        self, seed: int = 0, *, channels: int = 350, autocorrelation: float = _AUTOCORRELATION
    ) -> None:
        self.axis = Axis(np.linspace(1100.0, 2498.0, channels), "nm")
        self.shift_sd = 0.0
        self.autocorrelation = autocorrelation
        self._seed = seed
        means, sds, bands = zip(*_CONSTITUENTS.values(), strict=True)
        absorptivities = [
            np.exp(-0.5 * ((self.axis.values[:, None] - centers) / widths) ** 2) @ heights
            for centers, widths, heights in map(np.transpose, bands)
        ]
        scatter = np.ones(channels), np.linspace(0.0, 1.0, channels)
        self._components = np.array([*absorptivities, *scatter])
        self._means = np.array([*means, 0.15, 0.1])
        self._sds = np.array([*sds, _SCATTER_SD, _SCATTER_SD])
        self._noise = _AutoregressiveNoise(self._sds.size, np.random.default_rng([seed, 0]))

    def draw_samples(self, count: int) -> ProcessSamples:
        """Return the next `count` samples of the stream."""
        z_scores = self._noise.draw_rows(count, self.autocorrelation)
        z_scores[:, 0] += self.shift_sd
        return self._mix_components(z_scores)

    def collect_samples(self, count: int) -> Spectra:
        """Return a calibration set: independent samples with noisy lab values.

        The stream does not advance, so repeated calls return the same table.
        """
        rng = np.random.default_rng([self._seed, 1])
        samples = self._mix_components(rng.standard_normal((count, self._sds.size)))
        lab = rng.normal(samples.values, _LAB_ERROR_FRACTION * self._sds[: len(self.targets)])
        ids = tuple(f"s{row + 1:03d}" for row in range(count))
        cells = (tuple(f"{value:.4f}" for value in column) for column in lab.T)
        columns = dict(zip(self.targets, cells, strict=True))
        return Spectra(ids, self.axis, samples.spectra, "absorbance", columns, "simulation")

    def _mix_components(self, z_scores: Floats) -> ProcessSamples:
        amounts = self._means + z_scores * self._sds
        return ProcessSamples(amounts @ self._components, amounts[:, : len(self.targets)])


class RealProcess:
    """A stream resampled from measured spectra.

    Parameters
    ----------
    spectra : (samples, channels)
    values : (samples,) or (samples, targets)
    seed : int
    autocorrelation : float
        Without `blend`, each sample is repeated for 1 / (1 − `autocorrelation`) scans on average.
    blend : bool
        Whether to draw AR(1) mixtures of all the samples instead of single ones. The mixtures have
        the samples' mean and covariance, and never repeat.

    Attributes
    ----------
    spectra : (samples, channels)
        To swap instruments in mid-stream, assign the same samples measured on another.
    shift_sd : float
        A shift of the first target's mean, in standard deviations. The spectra shift by their
        regression on that target.
    """

    def __init__(
        self,
        spectra: Floats,
        values: Floats,
        seed: int = 0,
        *,
        autocorrelation: float = _AUTOCORRELATION,
        blend: bool = False,
    ) -> None:
        self.spectra = spectra
        self.shift_sd = 0.0
        self.autocorrelation = autocorrelation
        self._values = values.reshape(len(spectra), -1)
        self._rng = np.random.default_rng(seed)
        self._noise = _AutoregressiveNoise(len(spectra), self._rng) if blend else None
        self._row = int(self._rng.integers(len(spectra)))

    def draw_samples(self, count: int) -> ProcessSamples:
        """Return the next `count` samples of the stream."""
        size = len(self.spectra)
        if self._noise:
            weights = self._noise.draw_rows(count, self.autocorrelation) / np.sqrt(size)
            weights += 1 / size - weights.mean(axis=1, keepdims=True)
        else:
            weights = np.zeros((count, size))
            for scan in range(count):
                if self._rng.random() >= self.autocorrelation:
                    self._row = int(self._rng.integers(size))
                weights[scan, self._row] = 1
        if self.shift_sd:
            target = self._values[:, 0]
            weights += self.shift_sd * (target - target.mean()) / (size * target.std())
        return ProcessSamples(weights @ self.spectra, weights @ self._values)
