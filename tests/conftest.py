"""Fixtures for every test: the public data, the command line and external programs."""

import os

# Before NumPy loads: tests run in parallel, and BLAS threads would oversubscribe the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import asyncio
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from calibd.cli.main import main
from tests.support.requirements import skip_missing

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The directory of public spectra that docs/data.md describes."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("CALIBD_DATA", default))
    if not directory.is_dir():
        skip_missing("the public spectra: set CALIBD_DATA to their directory (docs/data.md)")
    return directory


def pytest_collection_modifyitems(items):
    # scikit-learn's checks include one for array libraries other than NumPy, which only skips.
    items[:] = [item for item in items if "check_array_api_input" not in item.name]


class CompletedCommand(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Run a command in this process: `cli("inspect", path).out`."""

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
        return CompletedCommand(status, *capfd.readouterr())

    # For async tests, since a command starts its own event loop.
    run.in_thread = lambda *arguments: asyncio.to_thread(run, *arguments)
    return run
