"""The tables of the configuration file. docs/reference.md describes each key."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from calibd.errors import InputError
from calibd.messages.scans import ScanFormat
from calibd.monitor.settings import MonitorSettings

PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]


class SettingsTable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of a TOML table, in which an unknown key is an error."""


class LoginSettings(SettingsTable, frozen=True, kw_only=True):
    """The credentials of a connection. `password_credential` names a systemd credential."""

    username: str = ""
    password_file: Path | None = None
    password_credential: str = ""
    cert_file: Path | None = None
    key_file: Path | None = None


class MqttSettings(LoginSettings, frozen=True, kw_only=True):
    """The `[mqtt]` table: the broker, the topic prefix and the shared login."""

    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    protocol: str | float | None = None
    embedded: bool = False
    prefix: str = "calibd"
    keepalive_s: Annotated[int, Meta(ge=2, le=65535)] = 15
    tls: bool = False
    ca_file: Path | None = None

    @property
    def version(self) -> Literal["5", "3.1.1"]:
        """The MQTT version.

        The embedded broker serves only one, so its default is 3.1.1, which every client supports.
        """
        if self.protocol is None:
            return "3.1.1" if self.embedded else "5"
        return "3.1.1" if self.protocol == "3.1.1" else "5"

    @property
    def uses_tls(self) -> bool:
        """Whether TLS is enabled, explicitly or by naming a certificate."""
        return self.tls or self.ca_file is not None or self.cert_file is not None

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port, which defaults to the one registered with IANA."""
        return self.host, self.port or (8883 if self.uses_tls else 1883)

    def get_topic(self, instrument: str, leaf: str) -> str:
        """Return the topic of `instrument` that ends in `leaf`, such as `result`."""
        return f"{self.prefix}/{instrument}/{leaf}"


class HttpSettings(SettingsTable, frozen=True, kw_only=True):
    """The `[http]` table: metrics, health checks and status page. Empty `listen` disables them."""

    listen: str = "127.0.0.1:9464"

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port; the host defaults to loopback."""
        host, _, port = self.listen.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise InputError(f'http.listen is {self.listen!r}; write it like "127.0.0.1:9464"')
        return host.strip("[]") or "127.0.0.1", int(port)


class RetentionSettings(SettingsTable, frozen=True, kw_only=True):
    """The `[retention]` table: the maximum age and size of the journal."""

    days: PositiveFloat = 90.0
    size_mb: PositiveFloat = 10_000.0


class CommandSettings(SettingsTable, frozen=True, kw_only=True):
    """The `[commands]` table. A key allows sending commands over MQTT; `enabled` accepts them."""

    enabled: bool = False
    key_file: Path | None = None
    key_credential: str = ""


class InstrumentSettings(SettingsTable, frozen=True, kw_only=True):
    """An `[[instrument]]` table: one spectrometer, with its models and scan format."""

    name: str
    model: Path | None = None
    products: dict[str, Path] = {}
    silence_s: Annotated[float, Meta(ge=0)] | None = None
    scan: ScanFormat = field(default_factory=ScanFormat)
    drift: MonitorSettings = field(default_factory=MonitorSettings)
    login: LoginSettings | None = None

    @property
    def model_files(self) -> dict[str, Path]:
        """The model paths by product. A single `model` belongs to the product ""."""
        return {"": self.model} if self.model else self.products


class Config(SettingsTable, frozen=True, kw_only=True):
    """The whole configuration file, with absolute paths."""

    state_dir: Path
    mqtt: MqttSettings = field(default_factory=MqttSettings)
    http: HttpSettings = field(default_factory=HttpSettings)
    retention: RetentionSettings = field(default_factory=RetentionSettings)
    commands: CommandSettings = field(default_factory=CommandSettings)
    instruments: tuple[InstrumentSettings, ...] = field(default=(), name="instrument")

    def get_scan_topic(self, instrument: InstrumentSettings) -> str:
        """Return the topic on which the scans of `instrument` arrive."""
        return instrument.scan.topic or self.mqtt.get_topic(instrument.name, "scan")

    def get_instrument(self, name: str | None) -> InstrumentSettings:
        """Return the instrument `name`, or for None the only one; InputError if there is none."""
        matches = [instrument for instrument in self.instruments if name in (None, instrument.name)]
        if len(matches) != 1:
            names = ", ".join(instrument.name for instrument in self.instruments) or "no instrument"
            reason = f"there is no instrument {name!r}" if name else "name one with --instrument"
            raise InputError(f"{reason}; the configuration has {names}")
        return matches[0]
