"""Fixtures for tests of the running daemon."""

from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.mqtt_async import open_test_client
from tests.support.processes import DaemonProcess, Mosquitto
from tests.support.requirements import find_mosquitto


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(find_mosquitto(), tmp_path / "broker") as broker:
        yield broker.start()


@pytest.fixture
async def mqtt_client(mosquitto):
    async with open_test_client(mosquitto.port) as client:
        yield client


@pytest.fixture
def daemon(tmp_path, mosquitto, line):
    """Configured with `line` as line1, and not started."""
    with DaemonProcess(tmp_path / "daemon", mosquitto.port) as process:
        yield process.configure({"line1": line.path})
    if process.process:
        print(process.log)


class SimulatedLine(NamedTuple):
    """A simulated secondary: its model, and scans of a process in control."""

    primary: object
    model: object
    path: Path
    scans: object
    standards: object


@pytest.fixture(scope="session")
def line(tmp_path_factory):
    import calibd
    from calibd.sim.instrument import SimulatedInstrument, make_secondary
    from calibd.sim.process import SimulatedProcess

    process = SimulatedProcess(seed=0, channels=120)
    samples = process.collect_samples(80)
    primary = calibd.fit(SimulatedInstrument().scan_table(samples), ["moisture", "protein"])
    standards = samples.take([samples.ids.index(id) for id in calibd.select_standards(primary, 10)])
    instrument = make_secondary()
    model = calibd.transfer_model(primary, instrument.scan_table(standards))
    path = tmp_path_factory.mktemp("line") / "line1.calib"
    calibd.save(model, path)
    return SimulatedLine(
        primary, model, path, instrument.scan(process.draw_samples(500).spectra), standards
    )
