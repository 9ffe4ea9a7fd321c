"""The embedded broker, for the demo or a single instrument. Its queues are in memory."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calibd.config.settings import MqttSettings
from calibd.errors import CalibdError
from calibd.messages.commands import MAX_COMMAND_BYTES

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5
# rumqttd keeps a topic's last segments whether or not they were read: here, 256 MiB of them.
_CONFIG_TEMPLATE = """\
id = 0
[router]
max_connections = 10000
max_outgoing_packet_count = 200
max_segment_size = 8388608
max_segment_count = 32
[{version}.1]
name = "calibd"
listen = "{listen}"
next_connection_delay_ms = 1
[{version}.1.connections]
connection_timeout_ms = 60000
max_payload_size = {size}
max_inflight_count = 200
dynamic_filters = true
"""


@contextlib.contextmanager
def run_embedded_broker(mqtt: MqttSettings, directory: Path) -> Iterator[None]:
    """Run the broker in a child process, and restart that process if it exits.

    Parameters
    ----------
    mqtt : MqttSettings
        Gives the loopback address and the protocol version.
    directory : Path
        Where the broker's configuration file is written.

    Raises
    ------
    CalibdError
        If the broker cannot start, as when its port is in use.
    """
    from iotcore import Broker

    host, port = mqtt.address
    path = directory / "broker.toml"
    version, listen = "v5" if mqtt.version == "5" else "v4", f"{socket.gethostbyname(host)}:{port}"
    path.write_text(_CONFIG_TEMPLATE.format(version=version, listen=listen, size=MAX_COMMAND_BYTES))
    try:
        broker = Broker(config_path=str(path)).start()
    except (OSError, RuntimeError) as error:
        raise CalibdError(
            f"the embedded broker cannot start on {host}:{port} ({error}); set another `port`, "
            "or remove `embedded` to use the broker that is there"
        ) from None
    stop_requested = threading.Event()
    watcher = threading.Thread(target=_restart_on_exit, args=(broker, stop_requested), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop_requested.set()
        watcher.join()
        broker.stop()


def _restart_on_exit(broker: Any, stop_requested: threading.Event) -> None:
    last_error = ""
    while not stop_requested.wait(_POLL_INTERVAL_S):
        if not broker.is_running:
            broker.stop()
            try:
                broker.start()
            except (OSError, RuntimeError) as error:
                if str(error) != last_error:
                    log.error("the embedded broker died, and cannot be restarted: %s", error)
                last_error = str(error)
            else:
                log.error("the embedded broker died and was restarted; its queues are lost")
                last_error = ""
