"""Constraints on a configuration beyond the types of its values."""

import ipaddress
import re
from collections import Counter

from calibd.config.settings import Config, InstrumentSettings, LoginSettings, MqttSettings
from calibd.errors import InputError
from calibd.spectra.axis import parse_axis_unit
from calibd.spectra.units import parse_signal_unit

# The topics under an instrument's prefix, except `scan`.
_LEAVES = ("scan/msgpack", "context", "lab", "result", "status", "event", "command", "reply")
_MAX_NAME_LENGTH = 64
# A DNS name or IPv4 address, or an IPv6 address with an optional zone.
_HOST_PATTERN = r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|(?=.*:.*:)[0-9a-fA-F:.]+(%\w+)?"


def validate_config(config: Config) -> None:
    """Raise InputError for the first constraint that `config` violates."""
    _check_broker(config.mqtt)
    if config.http.listen:
        _ = config.http.address  # Raises InputError if `listen` is malformed.
    commands = config.commands
    if commands.enabled and not (commands.key_file or commands.key_credential):
        raise InputError("commands.enabled needs key_file or key_credential: commands are signed")
    names = [instrument.name for instrument in config.instruments]
    for instrument in config.instruments:
        _check_instrument(instrument, config.mqtt)
    for name in _find_duplicates(names):
        raise InputError(f"two instruments are named {name!r}")
    topics = list(map(config.get_scan_topic, config.instruments))
    topics += [config.mqtt.get_topic(name, leaf) for name in names for leaf in _LEAVES]
    for topic in _find_duplicates(topics):
        raise InputError(f"the scan topic {topic!r} is already in use; each needs its own")


def check_instrument_name(name: str) -> None:
    """Raise InputError unless `name` is valid as one level of an MQTT topic."""
    if not name.isprintable() or not re.fullmatch(rf"[^/+#]{{1,{_MAX_NAME_LENGTH}}}", name):
        raise InputError(
            f"the instrument name {name!r} must be 1 to {_MAX_NAME_LENGTH} printable "
            "characters, without / + or #"
        )


def _check_broker(mqtt: MqttSettings) -> None:
    _check_topic(mqtt.prefix, "mqtt.prefix")
    if mqtt.prefix.endswith("/"):
        raise InputError("mqtt.prefix must not end with /")
    if not re.fullmatch(_HOST_PATTERN, mqtt.host):
        # The value is not shown: a URL may hold a password.
        raise InputError("mqtt.host must be a name or address alone; the port goes in `port`")
    if mqtt.protocol not in (None, 5, "5", "5.0", "3.1.1"):
        raise InputError(f'mqtt.protocol is {mqtt.protocol!r}; use "5" or "3.1.1"')
    _check_login(mqtt, "mqtt")
    if mqtt.embedded and (mqtt.uses_tls or mqtt.username or not _is_loopback(mqtt.host)):
        raise InputError(
            "the embedded broker has no TLS and no passwords, so it runs on 127.0.0.1 only; "
            "use Mosquitto for more"
        )


def _check_login(login: LoginSettings, label: str) -> None:
    if login.password_file and login.password_credential:
        raise InputError(f"{label} has both password_file and password_credential; keep one")
    if (login.password_file or login.password_credential) and not login.username:
        raise InputError(f"{label} has a password but no username")
    if login.key_file and not login.cert_file:
        raise InputError(f"{label} has key_file but no cert_file")


def _check_instrument(instrument: InstrumentSettings, mqtt: MqttSettings) -> None:
    check_instrument_name(instrument.name)
    label = f"instrument {instrument.name!r}"
    if (instrument.model is None) == (not instrument.products):
        raise InputError(f"{label} needs either `model` or [instrument.products]")
    if "" in instrument.products:
        raise InputError(f"{label} has a product with no name")
    if instrument.scan.topic:
        _check_topic(instrument.scan.topic, f"the scan topic of {label}")
    if instrument.scan.format == "float32" and instrument.scan.fields:
        raise InputError(f"{label}: a float32 payload has no fields; remove scan.fields")
    parse_axis_unit(instrument.scan.axis_unit)
    parse_signal_unit(instrument.scan.unit)
    if instrument.login:
        _check_login(instrument.login, f"the login of {label}")
        if instrument.login.cert_file and not mqtt.uses_tls:
            raise InputError(f"{label} has a certificate, so [mqtt] needs ca_file or tls = true")


def _check_topic(topic: str, label: str) -> None:
    if not topic.isprintable() or not re.fullmatch(r"[^+#$][^+#]{0,1023}", topic):
        raise InputError(f"{label} is {topic!r}; it must be a topic without + or #, or a leading $")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _find_duplicates(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
