"""The pairs of instruments on which transfer accuracy is measured."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from calibd import Axis, Spectra
from calibd.arrays import Floats, Ints
from calibd.calibration.preprocessing import find_crop_window
from calibd.io.lab import join_lab
from calibd.io.readers import read_spectra
from calibd.sim import faults
from calibd.sim.instrument import SimulatedInstrument
from calibd.spectra.pairing import pair_spectra
from calibd.spectra.resample import build_resampler

CORN_TARGETS = ("moisture", "oil", "protein", "starch")
SUGARCANE_TARGETS = ("TS", "CP", "ADF", "IVOMD")
# Outside this range the tablets' channels are noise.
TABLET_RANGE_NM = (600, 1792)
# The id of the wheat sample whose scan on a2 is corrupt.
CORRUPT_WHEAT = "20140190"


class InstrumentPair(NamedTuple):
    """The same samples, row by row, on two instruments. `primary` holds the lab values."""

    primary: Spectra
    secondary: Spectra
    targets: tuple[str, ...]

    def split_rows(self, seed: int) -> list[Ints]:
        """Split a seeded permutation into min(200, 70%) calibration rows and the test rows."""
        order = np.random.default_rng(seed).permutation(len(self.primary))
        return np.split(order, [min(200, round(0.7 * len(order)))])


@cache
def load_protocol_pairs(data_directory: Path) -> dict[str, list[InstrumentPair]]:
    """Load the pairs on which the accuracy targets are defined, by data set."""
    return {
        "corn": _load_pairs(data_directory, "corn", "m5>mp5 m5>mp6 mp5>mp6", CORN_TARGETS),
        "tablet": _load_pairs(data_directory, "tablet", "instrument1>instrument2", ("assay",)),
        "wheat": _load_pairs(data_directory, "wheat", "a1>a2 a1>a3 a3>a2 a1>a4", ("protein",)),
    }


@cache
def load_confirmation_pairs(data_directory: Path) -> dict[str, list[InstrumentPair]]:
    """Load other directions, targets and makers, and real pairs with simulated differences."""
    real_pairs = [
        *_load_pairs(data_directory, "corn", "mp6>mp5", CORN_TARGETS),
        *_load_pairs(data_directory, "wheat", "a2>a4", ("protein",)),
    ]
    return {
        "corn, reversed": _load_pairs(
            data_directory, "corn", "mp5>m5 mp6>m5 mp6>mp5", CORN_TARGETS
        ),
        "tablet, reversed": _load_pairs(
            data_directory, "tablet", "instrument2>instrument1", ("assay",)
        ),
        "tablet weight": _load_pairs(
            data_directory, "tablet", "instrument1>instrument2", ("weight",)
        ),
        "wheat, other pairs": _load_pairs(
            data_directory, "wheat", "a2>a1 a4>a3 a2>a4", ("protein",)
        ),
        "sugarcane, across makers": _load_pairs(
            data_directory,
            "sugarcane",
            "Nirscan_nano>Micronir1700rep1 Micronir1700rep2>Nirscan_nano",
            SUGARCANE_TARGETS,
        ),
    } | {
        f"simulated: {name}": [_degrade_secondary(pair, name) for pair in real_pairs]
        for name in ("resolution", "axis warp", "nonlinear gain", "noise", "all four")
    }


@cache
def load_reserve_pairs(data_directory: Path) -> dict[str, list[InstrumentPair]]:
    """Load the pairs held out of the last tuning, some with a simulated change of maker."""
    real_pairs = [
        *_load_pairs(data_directory, "corn", "mp5>mp6", CORN_TARGETS),
        *_load_pairs(data_directory, "tablet", "instrument2>instrument1", ("assay",)),
        *_load_pairs(data_directory, "wheat", "a2>a3 a4>a2", ("protein",)),
    ]
    return {
        "wheat, last pairs": _load_pairs(
            data_directory, "wheat", "a4>a1 a3>a4 a2>a3", ("protein",)
        ),
        "sugarcane, other repeats": _load_pairs(
            data_directory,
            "sugarcane",
            "Nirscan_nano>Micronir1700rep2 Micronir1700rep1>Nirscan_nano",
            SUGARCANE_TARGETS,
        ),
        "simulated: to another maker": [
            pair._replace(secondary=_simulate_other_maker(pair.secondary)) for pair in real_pairs
        ],
        "simulated: from another maker": [
            pair._replace(primary=_simulate_other_maker(pair.primary)) for pair in real_pairs
        ],
    }


def _load_pairs(
    data_directory: Path, data_set: str, names: str, targets: tuple[str, ...]
) -> list[InstrumentPair]:
    """Load the pairs in `names`, a space-separated list of "primary>secondary" file stems."""
    pairs = (
        pair_spectra(
            *(_read_instrument(data_directory / data_set, name) for name in direction.split(">"))
        )
        for direction in names.split()
    )
    return [InstrumentPair(pair.primary, pair.secondary, targets) for pair in pairs]


@cache
def _read_instrument(directory: Path, name: str) -> Spectra:
    if directory.name == "sugarcane":
        return join_lab(read_spectra(directory / f"{name}.CSV"), directory / "References.csv")
    spectra = read_spectra(directory / f"{name}.csv")
    if directory.name == "tablet":
        start, stop = find_crop_window(spectra.axis, *TABLET_RANGE_NM)
        axis, values = spectra.axis.slice_channels(start, stop), spectra.values[:, start:stop]
        return structs.replace(spectra, axis=axis, values=values)
    return spectra.take([row for row, name in enumerate(spectra.ids) if name != CORRUPT_WHEAT])


def _degrade_secondary(pair: InstrumentPair, name: str) -> InstrumentPair:
    """Add the fault `name`, several times as large as those between one maker's instruments."""
    values, axis = pair.secondary.values, pair.secondary.axis
    noise, span = _estimate_noise_sd(values), np.ptp(values)
    changes = {
        "resolution": [faults.broaden_bands(5)],
        "axis warp": [
            faults.shift_axis(1.5, 2.5),
            faults.shift_band(np.arange(len(axis)), 300, 60, 2),
        ],
        # Stray light flattens the strongest bands.
        "nonlinear gain": [faults.scale_gain(0.85, 0.1), lambda x: span * np.tanh(x / span)],
        "noise": [],
    }
    changes["all four"] = [change for group in changes.values() for change in group]
    instrument = SimulatedInstrument(
        changes[name], noise=noise if name in ("noise", "all four") else 0
    )
    return pair._replace(secondary=instrument.scan_table(pair.secondary))


def _simulate_other_maker(spectra: Spectra) -> Spectra:
    """Simulate lower resolution, another path and reference, and 150 equispaced wavenumbers."""
    values, wavelengths = spectra.values, spectra.axis.values
    span = np.ptp(values.mean(axis=0))
    response = [
        faults.broaden_bands(5),
        faults.shift_axis(3, -1),
        faults.scale_gain(1.2, 0.12),
        faults.add_baseline(0.5 * span, 0.2 * span, -0.15 * span),
        faults.change_lamp(0.03 * span, seed=8),
    ]
    axis = Axis.from_values(
        1 / np.linspace(1 / wavelengths[-15], 1 / wavelengths[60], 150), spectra.axis.unit
    )
    coarse = build_resampler(spectra.axis, axis)(
        SimulatedInstrument(response, noise=0).scan(values)
    )
    scans = SimulatedInstrument(noise=_estimate_noise_sd(coarse)).scan(coarse)
    return structs.replace(spectra, axis=axis, values=scans)


def _estimate_noise_sd(values: Floats) -> float:
    """Return the SD of white noise with the variance of the tenth principal component."""
    singular_values = np.linalg.svd(values - values.mean(axis=0), compute_uv=False)
    return float(singular_values[9] / np.sqrt(values.size))
