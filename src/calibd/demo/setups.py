"""The NIR demo's two instruments, and the process that the secondary measures."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from calibd.errors import InputError
from calibd.io.csv_writer import write_spectra_csv
from calibd.io.readers import read_spectra
from calibd.numerics.splits import select_kennard_stone
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import RealProcess, SimulatedProcess
from calibd.spectra.pairing import pair_spectra
from calibd.spectra.table import Spectra

STANDARD_COUNT = 10
_SAMPLE_COUNT = 120
_CALIBRATION_FRACTION = 0.7
# Low, so that one minute of scans covers many independent samples.
_AUTOCORRELATION = 0.7
# Real spectra have their own noise; this only keeps two scans from being identical.
_MIN_NOISE = 1e-5


class DemoSetup(NamedTuple):
    """The inputs of the NIR demo.

    Attributes
    ----------
    calibration : Spectra
        The calibration set, measured on the primary.
    samples : Spectra
        The same samples, as input for `instrument`, the secondary.
    """

    description: str
    target: str
    calibration: Spectra
    samples: Spectra
    instrument: SimulatedInstrument
    process: SimulatedProcess | RealProcess


def create_simulated_setup() -> DemoSetup:
    """Simulate mixtures of absorption bands on two instruments."""
    process = SimulatedProcess(autocorrelation=_AUTOCORRELATION)
    samples = process.collect_samples(_SAMPLE_COUNT)
    calibration = SimulatedInstrument().scan_table(samples)
    description, target = "Two simulated NIR instruments", process.targets[0]
    return DemoSetup(description, target, calibration, samples, make_secondary(), process)


def load_real_setup(directory: Path) -> DemoSetup:
    """Use the first two tables in `directory` that have lab values.

    The stream consists of blends of the samples that are held out of the calibration.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    tables: list[tuple[Path, Spectra, str]] = []
    for path in sorted(directory.glob("*.csv")):
        table = read_spectra(path)
        targets = [name for name in table.columns if np.isfinite(table.get_numbers(name)).all()]
        tables += [(path, table, targets[0])] if targets else []
        if len(tables) == 2:
            break
    else:
        raise InputError(
            f"{directory}: the demo needs two CSV tables of the same samples with a lab value, "
            "one for each instrument"
        )
    (first, primary, target), (second, secondary, _) = tables
    pairs = pair_spectra(primary, secondary)
    order = np.random.default_rng(0).permutation(len(pairs.primary))
    calibration_rows, stream_rows = np.split(order, [round(_CALIBRATION_FRACTION * order.size)])
    spectra, values = pairs.secondary.values[stream_rows], pairs.primary.get_numbers(target)
    return DemoSetup(
        f"Real spectra, with {first.name} as the primary and {second.name} as the secondary",
        target,
        pairs.primary.take(calibration_rows),
        pairs.secondary.take(calibration_rows),
        SimulatedInstrument(noise=_MIN_NOISE),
        RealProcess(spectra, values[stream_rows], autocorrelation=_AUTOCORRELATION, blend=True),
    )


def write_tutorial_files(directory: Path) -> None:
    """Write the simulated calibration set and standards as CSV, without overwriting a file."""
    setup = create_simulated_setup()
    standards = setup.samples.take(select_kennard_stone(setup.calibration.values, STANDARD_COUNT))
    secondary = structs.replace(setup.instrument.scan_table(standards), columns={})
    tables = {directory / "primary.csv": setup.calibration, directory / "secondary.csv": secondary}
    for path in filter(Path.exists, tables):
        raise InputError(f"{path} exists already; name another directory")
    directory.mkdir(parents=True, exist_ok=True)
    for path, table in tables.items():
        with path.open("w", encoding="utf-8", newline="") as file:
            write_spectra_csv(file, table)
