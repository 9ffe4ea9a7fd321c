"""A simulated THz time-domain spectrometer, and dielectric samples for it."""

import csv
from collections.abc import Sequence
from copy import replace
from itertools import cycle
from pathlib import Path

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.spectra.optics.recipes import build_pulse_table
from calibd.spectra.optics.slab import LIGHT_MM_PER_PS
from calibd.spectra.optics.transmission import Complexes
from calibd.spectra.pulse import Measurement, Pulse
from calibd.spectra.table import Spectra

# The FFT is this many times longer than the trace, so that late echoes do not wrap around.
_PADDING_FACTOR = 16


class Material(Struct, frozen=True):
    """A dielectric with Lorentz oscillators.

    Attributes
    ----------
    n : float
        The refractive index above its lines.
    loss : float
        The background α in cm⁻¹ at 1 THz. It grows with the square of the frequency.
    lines : tuple of (float, float, float)
        For each oscillator, its frequency and full width in THz, and its peak α in cm⁻¹.
    """

    n: float
    loss: float = 0.0
    lines: tuple[tuple[float, float, float], ...] = ()

    def compute_index(self, frequency_thz: Floats) -> Complexes:
        """Compute the complex refractive index n − iκ."""
        f = frequency_thz
        kappa_per_alpha = LIGHT_MM_PER_PS / 10 / (4 * np.pi)
        permittivity = self.n**2 - 2j * self.n * self.loss * f * kappa_per_alpha
        for center, width, peak in self.lines:
            strength = 2 * self.n * peak * kappa_per_alpha * width
            permittivity = permittivity + strength / (center**2 - f**2 + 1j * width * f)
        return np.sqrt(permittivity)

    def compute_absorption(self, frequency_thz: Floats) -> Floats:
        """Compute the power absorption coefficient α in cm⁻¹."""
        kappa = -self.compute_index(frequency_thz).imag
        return 40 * np.pi * frequency_thz * kappa / LIGHT_MM_PER_PS


# Rough approximations of the real materials.
MATERIALS = {
    "HDPE": Material(1.53, 0.3, ((2.2, 0.15, 2.0),)),
    "PET": Material(1.74, 12.0),
    "PS": Material(1.59, 1.8),
    "lactose": Material(1.78, 5.0, ((0.53, 0.03, 30.0), (1.2, 0.05, 8.0), (1.37, 0.05, 60.0))),
}
# For testing that a classifier trained on `MATERIALS` answers "unknown".
UNKNOWN_MATERIALS = {
    "glucose": Material(1.82, 6.0, ((1.44, 0.07, 45.0), (1.8, 0.1, 20.0), (2.1, 0.1, 40.0)))
}


class ThzInstrument(Struct, frozen=True, kw_only=True):
    """A spectrometer whose pulse is the second derivative of a Gaussian.

    Attributes
    ----------
    points, step_ps, start_ps
        The time axis.
    peak_ps, width_ps : float
        The arrival time of the reference pulse, and its width, which sets the bandwidth.
    gain : float
        The peak of the reference pulse.
    noise : float
        The standard deviation of each point, in the unit of `gain`.
    defocus : float
        The loss in nepers per THz that any sample causes by shifting the focus. The reference does
        not cancel it, so it differs between instruments.
    """

    points: int = 1024
    step_ps: float = 0.05
    start_ps: float = 0.0
    peak_ps: float = 10.0
    width_ps: float = 0.3
    gain: float = 1.0
    noise: float = 2e-4
    defocus: float = 0.0

    def measure_pulse(
        self, rng: np.random.Generator, material: Material | None = None, thickness_mm: float = 0.0
    ) -> Pulse:
        """Simulate the pulse through a slab, with all its echoes, or by default the reference."""
        size = _PADDING_FACTOR * self.points
        f = np.fft.rfftfreq(size, self.step_ps).astype(np.float64)
        spectrum = (f * self.width_ps) ** 2 * np.exp(-((np.pi * f * self.width_ps) ** 2)) + 0j
        spectrum *= self.gain / np.fft.irfft(spectrum, size)[0]
        spectrum *= np.exp(-2j * np.pi * f * (self.peak_ps - self.start_ps))
        if material:
            index, x = material.compute_index(f), 2 * np.pi * f * thickness_mm / LIGHT_MM_PER_PS
            rho = ((index - 1) / (index + 1)) ** 2
            slab = (1 - rho) * np.exp(-1j * (index - 1) * x) / (1 - rho * np.exp(-2j * index * x))
            spectrum *= slab * np.exp(-self.defocus * f)
        signal = np.fft.irfft(spectrum, size)[: self.points]
        time_ps = self.start_ps + self.step_ps * np.arange(self.points)
        return Pulse(time_ps, signal + rng.normal(0, self.noise, self.points))

    def with_drift(self, gain: float = 1.0, delay_ps: float = 0.0) -> ThzInstrument:
        """Return a copy whose pulse is multiplied by `gain` and delayed by `delay_ps`."""
        return replace(self, gain=self.gain * gain, peak_ps=self.peak_ps + delay_ps)


class Slab(Struct, frozen=True):
    """A sample of the material `name`. `thickness_mm` includes a measurement error."""

    id: str
    name: str
    material: Material
    thickness_mm: float
    true_thickness_mm: float


def draw_slabs(
    rng: np.random.Generator, count: int, materials: dict[str, Material] = MATERIALS
) -> list[Slab]:
    """Draw samples 0.4 to 1.5 mm thick, cycling through `materials` and perturbing n and loss."""
    slabs = []
    for number, (name, nominal) in zip(range(1, count + 1), cycle(materials.items())):
        n_ratio, loss_ratio, thickness_ratio = (1 + rng.normal(0, (0.003, 0.05, 0.005))).tolist()
        material = replace(nominal, n=nominal.n * n_ratio, loss=nominal.loss * loss_ratio)
        d = round(rng.uniform(0.4, 1.5), 3)
        slabs.append(Slab(f"{name}-{number}", name, material, d, d * thickness_ratio))
    return slabs


def measure_slabs(
    instrument: ThzInstrument, slabs: Sequence[Slab], rng: np.random.Generator
) -> Spectra:
    """Measure `slabs` against one reference, giving a pulse table with a `material` column."""
    reference, measurements = instrument.measure_pulse(rng), []
    for slab in slabs:
        pulse = instrument.measure_pulse(rng, slab.material, slab.true_thickness_mm)
        measurements.append(Measurement(pulse, reference, slab.thickness_mm))
    columns = {"material": tuple(slab.name for slab in slabs)}
    return build_pulse_table([slab.id for slab in slabs], measurements, columns, "simulated pulses")


def write_index(directory: Path, spectra: Spectra) -> Path:
    """Write the pulses of a `measure_slabs` table and their index, and return the index's path."""
    directory.mkdir(parents=True, exist_ok=True)
    pulses = {f"{name}.csv": m.sample for name, m in zip(spectra.ids, spectra.pulses, strict=True)}
    for name, pulse in (pulses | {"reference.csv": spectra.pulses[0].reference}).items():
        table = np.column_stack([pulse.time_ps, pulse.signal])
        np.savetxt(directory / name, table, "%.9g", ",", header="time (ps),field", comments="")
    with (directory / "index.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "reference", "thickness_mm", *spectra.columns])
        for name, m, *cells in zip(pulses, spectra.pulses, *spectra.columns.values(), strict=True):
            writer.writerow([name, "reference.csv", m.thickness_mm, *cells])
    return directory / "index.csv"
