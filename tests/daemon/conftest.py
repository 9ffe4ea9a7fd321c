import pytest

from tests.support.mqtt_recording import RecordingMqttClient


@pytest.fixture
def recorder(mosquitto, line):
    with RecordingMqttClient(mosquitto.port, line.scans) as client:
        yield client
