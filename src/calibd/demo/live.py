"""Runs the real daemon and the embedded broker on loopback, with an MQTT client for the demos."""

import asyncio
import contextlib
import socket
import tempfile
import textwrap
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec

from calibd.config.file import load_config
from calibd.connectors.mqtt import client
from calibd.messages.kinds import EventType
from calibd.model.model import Model
from calibd.service import Daemon

INSTRUMENT = "line1"
Message = dict[str, Any]

_CONFIG_TEMPLATE = f"""\
[mqtt]
embedded = true
port = {{port}}

[http]
listen = {{listen}}

[[instrument]]
name = "{INSTRUMENT}"
model = "{INSTRUMENT}.calib"
"""
_RETRY_S = 0.05
# Intermediate life-cycle events, which would clutter the output.
_HIDDEN_EVENTS = (EventType.MODEL_LOADED, EventType.GATHERING_EVIDENCE, EventType.REFIT_VALIDATED)


class DemoClient:
    """Publishes scans at `rate` per second, and receives the daemon's messages.

    Attributes
    ----------
    events : list of str
        The types of the events received so far.
    status : dict
        The latest status message.
    """

    def __init__(self, broker: client.PublishingClient, rate: float) -> None:
        self.events: list[str] = []
        self.status: Message = {}
        self._broker = broker
        self._period_s = 1 / rate
        self._next_scan_time = time.monotonic()
        self._results: asyncio.Queue[Message] = asyncio.Queue()
        self._message_received = asyncio.Event()

    async def receive_messages(self, broker: client.PublishingClient) -> None:
        """Record results, statuses and events until cancelled, and print the events."""
        topics = map(_get_topic, ("result", "event", "status"))
        await broker.subscribe([(topic, 1) for topic in topics])
        async for message in broker.messages:
            fields = msgspec.json.decode(message.payload)
            if message.topic.matches(_get_topic("result")):
                self._results.put_nowait(fields)
            elif message.topic.matches(_get_topic("status")):
                self.status = fields
            else:
                self.events.append(fields["type"])
                if fields["type"] not in _HIDDEN_EVENTS:
                    print_paragraph(f"{fields['type']}: {fields['message']}", "  >> ")
            self._message_received.set()

    async def send_scan(self, message: Message) -> Message:
        """Publish a scan at the next scheduled time, and return its result."""
        self._next_scan_time = max(self._next_scan_time + self._period_s, time.monotonic())
        await asyncio.sleep(self._next_scan_time - time.monotonic())
        await self.publish_json("scan", message)
        return await self._results.get()

    async def publish_json(self, suffix: str, message: Message) -> None:
        """Publish `message` on the instrument's topic that ends in `suffix`."""
        await self._broker.publish(_get_topic(suffix), msgspec.json.encode(message), qos=1)

    async def wait_until_idle(self) -> None:
        """Wait until the daemon is online, and no refit is running."""
        while not self.status.get("online") or self.status["stage"] == "fitting":
            self._message_received.clear()
            await self._message_received.wait()


def print_paragraph(text: str, prefix: str = "") -> None:
    """Print `text`, wrapped and indented under `prefix`."""
    indent = " " * len(prefix)
    print(textwrap.fill(text, 96, initial_indent=prefix, subsequent_indent=indent), flush=True)


@contextlib.asynccontextmanager
async def serve_model(
    model: Model, *, listen: str | None, rate: float
) -> AsyncIterator[DemoClient]:
    """Serve `model` from a temporary directory, with HTTP on `listen`, inside the context."""
    listen = listen or f"127.0.0.1:{_find_free_port()}"
    with tempfile.TemporaryDirectory(prefix="calibd-demo-") as directory:
        path = Path(directory, "calibd.toml")
        quoted = msgspec.json.encode(listen).decode()
        path.write_text(_CONFIG_TEMPLATE.format(port=_find_free_port(), listen=quoted), "utf-8")
        model.save(path.with_name(f"{INSTRUMENT}.calib"))
        daemon = Daemon(path)
        daemon_task, demo_task = asyncio.create_task(daemon.run()), asyncio.current_task()
        assert demo_task
        # If the daemon fails, it cancels the demo, and `await daemon_task` raises its error.
        daemon_task.add_done_callback(interrupt := lambda _: demo_task.cancel())
        try:
            # On one connection, each result would wait 40 ms behind its scan's acknowledgement.
            async with _connect_client(path) as publisher, _connect_client(path) as subscriber:
                demo_client = DemoClient(publisher, rate)
                receive_task = asyncio.create_task(demo_client.receive_messages(subscriber))
                try:
                    await demo_client.wait_until_idle()
                    print_paragraph(f"Status page: http://{listen}/")
                    print_paragraph(f"Configuration: {path}")
                    yield demo_client
                finally:
                    receive_task.cancel()
        finally:
            daemon_task.remove_done_callback(interrupt)
            daemon.stop()
            await daemon_task


@contextlib.asynccontextmanager
async def _connect_client(path: Path) -> AsyncIterator[client.PublishingClient]:
    mqtt = load_config(path).mqtt
    async with contextlib.AsyncExitStack() as stack:
        while True:
            try:
                broker = await stack.enter_async_context(client.open_client(mqtt))
                break
            except client.BrokerError:
                await asyncio.sleep(_RETRY_S)
        yield broker


def _get_topic(suffix: str) -> str:
    return f"calibd/{INSTRUMENT}/{suffix}"


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
