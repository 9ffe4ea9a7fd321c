"""The MQTT client of the command line: it sends scans and commands, and reads statuses.

It uses aiomqtt, which acknowledges a message before the program has seen it. That is harmless
here, but rules aiomqtt out for the daemon.
"""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from itertools import batched
from typing import Any

import aiomqtt
import msgspec

from calibd.config.connection import load_connection_parameters
from calibd.config.settings import Config, InstrumentSettings, MqttSettings
from calibd.errors import CalibdError
from calibd.messages.commands import CommandReply, SignedCommand, sign_command
from calibd.messages.inbound import Command
from calibd.messages.outbound import Reply, StatusMessage

type ScanSender = Callable[[Iterable[dict[str, object]]], Awaitable[None]]

# Mosquitto's default Receive Maximum.
_MAX_IN_FLIGHT = 20
# MQTT does not mark the end of the retained messages, so a pause this long is taken as it.
_RETAINED_TIMEOUT_S = 0.4


class BrokerError(CalibdError):
    """The broker cannot be reached, or has refused a request."""


class PublishingClient(aiomqtt.Client):
    """A client that checks PUBACK reason codes, all of which aiomqtt treats as success.

    Attributes
    ----------
    publish_error : str
        The description of the last PUBACK that reported a dropped message; "" if none has.
    """

    publish_error = ""

    def _on_publish(
        self, client: Any, userdata: Any, mid: int, reason_code: Any, properties: Any
    ) -> None:
        if reason_code.is_failure:
            self.publish_error = f"it was refused ({reason_code})"
        elif reason_code == "No matching subscribers":
            self.publish_error = "no daemon has subscribed to it yet; start `calibd run`"
        super()._on_publish(client, userdata, mid, reason_code, properties)

    async def publish_all(self, topic: str, payloads: Iterable[bytes]) -> None:
        """Publish in order at QoS 1 and await every PUBACK; raise `BrokerError` on a drop."""
        for window in batched(payloads, _MAX_IN_FLIGHT, strict=False):
            await asyncio.gather(*(self.publish(topic, payload, qos=1) for payload in window))
            if self.publish_error:
                raise BrokerError(f"the broker dropped a message on {topic}: {self.publish_error}")


def run[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a selector event loop, which aiomqtt needs on Windows."""
    return asyncio.run(coroutine, loop_factory=asyncio.SelectorEventLoop)


@contextlib.asynccontextmanager
async def open_client(mqtt: MqttSettings) -> AsyncIterator[PublishingClient]:
    """Connect without a persistent session or a will. MQTT errors become `BrokerError`."""
    parameters = load_connection_parameters(mqtt)
    is_mqtt5 = parameters.version == "5"
    client = PublishingClient(
        parameters.host,
        parameters.port,
        identifier=f"calibd-client-{secrets.token_hex(4)}",
        username=parameters.username,
        password=parameters.password,
        protocol=aiomqtt.ProtocolVersion.V5 if is_mqtt5 else aiomqtt.ProtocolVersion.V311,
        tls_context=parameters.tls,
        keepalive=parameters.keepalive_s,
        socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
    )
    client.pending_calls_threshold = _MAX_IN_FLIGHT
    try:
        async with client:
            yield client
    except aiomqtt.MqttError as error:
        message = f"the broker at {parameters}: {error}; check [mqtt] and the broker"
        raise BrokerError(message) from None


@contextlib.asynccontextmanager
async def open_scan_sender(
    config: Config, instrument: InstrumentSettings
) -> AsyncIterator[ScanSender]:
    """Connect, and yield a function that publishes scan messages to the instrument.

    They go to its scan topic as JSON or, if that topic has a custom format, to its msgpack topic.
    """
    mqtt, name = config.mqtt, instrument.name
    is_json = instrument.scan.is_default_json
    topic = config.get_scan_topic(instrument) if is_json else mqtt.get_topic(name, "scan/msgpack")
    encode = msgspec.json.encode if is_json else msgspec.msgpack.encode
    async with open_client(mqtt) as client:
        # The embedded broker starts without sessions, and would silently drop the scans.
        if mqtt.embedded and not await fetch_statuses(client, mqtt, name):
            raise BrokerError(f"{name} is not online yet; wait for the daemon")
        yield lambda messages: client.publish_all(topic, map(encode, messages))


async def fetch_statuses(
    client: PublishingClient, mqtt: MqttSettings, instrument: str = "+"
) -> dict[str, StatusMessage]:
    """Return the retained status of `instrument`, or of every instrument, by name."""
    statuses: dict[str, StatusMessage] = {}
    await client.subscribe(mqtt.get_topic(instrument, "status"), qos=1)
    loop = asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_RETAINED_TIMEOUT_S) as timeout:
            async for message in client.messages:
                with contextlib.suppress(msgspec.DecodeError):
                    status = msgspec.json.decode(message.payload, type=StatusMessage)
                    if status.instrument not in statuses:
                        timeout.reschedule(loop.time() + _RETAINED_TIMEOUT_S)
                    statuses[status.instrument] = status
                    if status.instrument == instrument:
                        break
    await client.unsubscribe(mqtt.get_topic(instrument, "status"))
    return statuses


async def send_command(
    client: PublishingClient,
    mqtt: MqttSettings,
    instruments: Sequence[str],
    command: Command,
    *,
    key: bytes,
    model_file: bytes,
    timeout_s: float,
) -> dict[str, Reply]:
    """Sign `command` with `key`, send it to each instrument, and return the replies by name.

    An instrument that has not replied within `timeout_s` gets a failed reply.
    """
    command_id = secrets.token_hex(16)
    await client.subscribe([(mqtt.get_topic(name, "reply"), 1) for name in instruments])
    for name in instruments:
        signed = SignedCommand(id=command_id, instrument=name, issued=time.time(), command=command)
        payload = sign_command(signed, key, model_file)
        await client.publish_all(mqtt.get_topic(name, "command"), [payload])
    replies: dict[str, Reply] = {}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            async for message in client.messages:
                with contextlib.suppress(msgspec.DecodeError):
                    reply = msgspec.json.decode(message.payload, type=CommandReply)
                    if reply.id == command_id:
                        replies.setdefault(reply.instrument, Reply(reply.ok, reply.message))
                if replies.keys() >= set(instruments):
                    break
    no_reply = Reply(False, f"no reply in {timeout_s:g} s; `calibd status` shows whether it ran")
    return {name: replies.get(name, no_reply) for name in instruments}
