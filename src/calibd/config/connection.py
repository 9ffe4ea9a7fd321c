"""Loading of the secrets and certificates that the settings name, for the daemon and the CLI."""

import os
import ssl
from pathlib import Path
from typing import Literal

from msgspec import Struct

from calibd.config.settings import CommandSettings, LoginSettings, MqttSettings
from calibd.errors import InputError

# 128 bits as hexadecimal text.
_MIN_KEY_LENGTH = 32


class ConnectionParameters(Struct, frozen=True, kw_only=True):
    """The address, protocol version and credentials of a connection to the MQTT broker."""

    host: str
    port: int
    version: Literal["5", "3.1.1"]
    keepalive_s: int
    username: str | None
    password: str | None
    tls: ssl.SSLContext | None

    def __repr__(self) -> str:
        # The default repr would leak the password into logs and tracebacks.
        return f"{self.host}:{self.port}"


def load_connection_parameters(
    mqtt: MqttSettings, login: LoginSettings | None = None
) -> ConnectionParameters:
    """Read the password and certificates for a broker connection.

    Parameters
    ----------
    login : LoginSettings, optional
        An instrument's own login, which replaces the shared one in `mqtt`.

    Raises
    ------
    InputError
        If a password or certificate file cannot be read.
    """
    login = login or mqtt
    host, port = mqtt.address
    return ConnectionParameters(
        host=host,
        port=port,
        version=mqtt.version,
        keepalive_s=mqtt.keepalive_s,
        username=login.username or None,
        password=_read_secret(login.password_file, login.password_credential),
        tls=_create_tls_context(mqtt.ca_file, login) if mqtt.uses_tls else None,
    )


def load_command_key(commands: CommandSettings) -> bytes | None:
    """Read the HMAC key that signs remote commands; None if none is configured."""
    key = _read_secret(commands.key_file, commands.key_credential)
    if key is not None and len(key) < _MIN_KEY_LENGTH:
        raise InputError(
            f"the command key has {len(key)} characters, and needs {_MIN_KEY_LENGTH}; "
            "make one with `openssl rand -hex 32`"
        )
    return None if key is None else key.encode()


def _read_secret(path: Path | None, credential: str) -> str | None:
    """Read the systemd `credential` if one is named, or else the file at `path`."""
    if credential:
        if "CREDENTIALS_DIRECTORY" not in os.environ:
            raise InputError(
                f"the credential {credential!r} needs LoadCredential= in the systemd unit; "
                "elsewhere, set CREDENTIALS_DIRECTORY to its directory, such as /etc/credstore"
            )
        path = Path(os.environ["CREDENTIALS_DIRECTORY"], credential)
    if path is None:
        return None
    try:
        return path.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None


def _create_tls_context(ca_file: Path | None, login: LoginSettings) -> ssl.SSLContext:
    current_file = ca_file
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if login.cert_file:
            current_file = login.cert_file
            # Without a password, OpenSSL would prompt for one, and a service would hang.
            context.load_cert_chain(login.cert_file, login.key_file, password="")
    except OSError as error:
        raise InputError(
            f"{current_file}: cannot use it as a PEM certificate (with its unencrypted key, "
            f"if it is the client's): {error.strerror}"
        ) from None
    return context
