"""A simulated primary and secondary instrument with fitted models, and helpers for `Spectra`."""

from copy import replace
from functools import cache
from typing import NamedTuple

import numpy as np

import calibd
from calibd.io.csv_writer import write_spectra_csv
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import SimulatedProcess

TARGETS = ["moisture", "protein"]


class TransferFixture(NamedTuple):
    """80 calibration and 400 test samples, scanned on both instruments, and the primary's model."""

    calibration: calibd.Spectra
    test: calibd.Spectra
    secondary_calibration: calibd.Spectra
    secondary_test: calibd.Spectra
    model: calibd.Model

    def get_standards(self, count):
        """Return the secondary's scans of the first `count` Kennard–Stone standards."""
        ids = calibd.select_standards(self.model, count)
        return self.secondary_calibration.take([self.calibration.ids.index(name) for name in ids])


@cache
def get_transfer_fixture(seed=0):
    """Return the cached fixture of `seed`, with 120 channels."""
    samples = SimulatedProcess(seed, channels=120).collect_samples(480)
    tables = (
        SimulatedInstrument(seed=seed).scan_table(samples),
        make_secondary(seed + 1).scan_table(samples),
    )
    splits = [table.take(rows) for table in tables for rows in (range(80), range(80, 480))]
    return TransferFixture(*splits, calibd.fit(splits[0], TARGETS))


@cache
def get_transferred_model(method="auto", count=10):
    """Return the default fixture's model, transferred by `method` with `count` standards."""
    fixture = get_transfer_fixture()
    return calibd.transfer_model(fixture.model, fixture.get_standards(count), method=method)


def replace_values(spectra, values):
    """Return `spectra` with other (scans, channels) `values`."""
    return replace(spectra, values=values)


def replace_column(spectra, name, cells):
    """Return `spectra` with the column `name` set to `cells`, as text."""
    return replace(spectra, columns={**spectra.columns, name: tuple(map(str, cells))})


def compute_rmsep(model, spectra, target="moisture"):
    """Return the RMSEP over every scan, whatever its status."""
    predicted = model.predictor(model.conform(spectra.values, spectra.axis, spectra.unit))
    residuals = predicted[:, model.targets.index(target)] - spectra.get_numbers(target)
    return np.sqrt(np.mean(residuals**2))


def join_notes(model):
    """Return the model's provenance notes, one per line."""
    return "\n".join(model.provenance.notes)


def write_spectra(spectra, path):
    """Write `spectra` as CSV, and return `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        write_spectra_csv(file, spectra)
    return path
