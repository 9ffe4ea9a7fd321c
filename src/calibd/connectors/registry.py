"""Construction of an instrument's source and sinks from the configuration."""

from collections.abc import Callable
from typing import NamedTuple

from calibd.config.settings import Config, InstrumentSettings
from calibd.connectors.base import Sink, Source
from calibd.connectors.mqtt.sink import MQTT_SINK
from calibd.connectors.mqtt.source import MqttSource
from calibd.store.journal import Journal


class SinkFactory(NamedTuple):
    """Whether a configuration enables a sink, and how to create it for one instrument."""

    is_enabled: Callable[[Config], bool]
    create_sink: Callable[[Config, InstrumentSettings, Journal], Sink]


# The optional sinks, by the name under which each stores its offsets. MQTT's is always enabled.
SINK_FACTORIES: dict[str, SinkFactory] = {}


def list_sink_names(config: Config) -> list[str]:
    """Return the names of the enabled sinks, MQTT's first."""
    return [MQTT_SINK, *(name for name, sink in SINK_FACTORIES.items() if sink.is_enabled(config))]


def create_connectors(
    config: Config, settings: InstrumentSettings, journal: Journal
) -> tuple[Source, list[Sink]]:
    """Create an instrument's source and its enabled sinks. This blocks on file I/O.

    Raises
    ------
    InputError
        If a password or certificate cannot be loaded.
    """
    source = MqttSource(config, settings, journal)
    factories = [factory for factory in SINK_FACTORIES.values() if factory.is_enabled(config)]
    return source, [source.sink, *(create(config, settings, journal) for _, create in factories)]
