"""A daemon on the shipped Mosquitto configuration."""

import tempfile
from pathlib import Path

import pytest

from tests.support.deployment import ShippedMosquitto, create_certificate
from tests.support.processes import DaemonProcess
from tests.support.requirements import find_mosquitto


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    directory = create_certificate(tmp_path_factory.mktemp("authority"), "broker", "IP:127.0.0.1")
    return create_certificate(directory, "calibd-thz1")


@pytest.fixture
def broker(certificates):
    # Not `tmp_path`, which only its owner may enter.
    with (
        tempfile.TemporaryDirectory() as directory,
        ShippedMosquitto(find_mosquitto(), Path(directory), certificates) as mosquitto,
    ):
        yield mosquitto.start()


@pytest.fixture
def secure_daemon(tmp_path, broker, line):
    """Configured as the daemon of line1, and not started."""
    with DaemonProcess(tmp_path / "daemon", broker.port) as daemon:
        daemon.mqtt = broker.write_mqtt_settings("calibd-line1", daemon.directory)
        yield daemon.configure({"line1": line.path}, mqtt=daemon.mqtt)
    if daemon.process:
        print(daemon.log)


@pytest.fixture
async def historian(broker):
    async with broker.connect_as("historian") as mqtt_client:
        yield mqtt_client


@pytest.fixture
async def publisher(broker):
    async with broker.connect_as("line1") as mqtt_client:
        yield mqtt_client
