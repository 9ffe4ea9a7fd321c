"""Fixtures for the commands that read an instrument's history."""

import contextlib

import numpy as np
import pytest

import calibd
from calibd.messages.scans import get_pulse_fields
from calibd.sim import thz
from tests.support.csv_output import parse_csv
from tests.support.history import open_history


@pytest.fixture
def create_history(tmp_path):
    """A factory of `HistoryBuilder`, which takes a model or a dict of models by product."""

    def save_model(model):
        calibd.save(model, path := tmp_path / f"{model.id}.calib")
        return f"'{path.name}'"

    def create(model, settings=""):
        if isinstance(model, dict):
            models = "\n".join(
                f"products.{name} = {save_model(product_model)}"
                for name, product_model in model.items()
            )
        else:
            models = f"model = {save_model(model)}"
        return stack.enter_context(open_history(tmp_path, f"{models}\n{settings}"))

    with contextlib.ExitStack() as stack:
        yield create


@pytest.fixture
def run_csv_command(cli):
    """Run a command that must succeed, and return its CSV rows. `.err` then has its stderr."""

    def run(*argv):
        outcome = cli(*argv)
        assert outcome.status == 0, outcome.err
        run.err = outcome.err
        return parse_csv(outcome.out)

    return run


class ThzSimulation:
    """A simulated instrument with a classifier, which makes scan messages."""

    def __init__(self):
        self.rng, self.instrument = np.random.default_rng(0), thz.ThzInstrument()
        materials = {name: thz.MATERIALS[name] for name in ("HDPE", "PET")}
        self.slabs = thz.draw_slabs(self.rng, 24, materials)
        self.model = calibd.fit(
            thz.measure_slabs(self.instrument, self.slabs, self.rng), "material"
        )

    def make_reference(self, gain=1.0):
        fields = get_pulse_fields(self.instrument.measure_pulse(self.rng)) | {"kind": "reference"}
        return fields | {"values": [gain * value for value in fields["values"]]}

    def make_sample(self, slab, gain=1.0):
        pulse = self.instrument.measure_pulse(self.rng, slab.material, slab.true_thickness_mm)
        values = (gain * pulse.signal).tolist()
        return {"values": values, "thickness_mm": slab.thickness_mm, "sample": slab.id}


@pytest.fixture(scope="session")
def terahertz():
    return ThzSimulation()
