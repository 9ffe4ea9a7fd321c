"""The MQTT source against a mock broker on loopback, which controls each packet."""

import asyncio
import contextlib
import copy
import struct

import pytest

from calibd.config.file import load_config
from calibd.connectors.mqtt.source import MqttSource
from calibd.store.journal import Journal
from calibd.store.store import open_for_writing
from tests.support.processes import TIMEOUT_S

# MQTT 3.1.1 packets. This CONNACK accepts the connection, with Session Present set.
CONNACK = b"\x20\x02\x01\x00"
PUBACK_TYPE = 0x40


def encode_scan(packet_id, qos=1):
    """Return a PUBLISH on line1's scan topic, whose payload is `packet_id` in digits."""
    topic = b"calibd/line1/scan"
    body = struct.pack("!H", len(topic)) + topic + (struct.pack("!H", packet_id) if qos else b"")
    body += str(packet_id).encode()
    return bytes([0x30 | qos << 1, len(body)]) + body


async def read_puback_id(reader):
    """Skip other packets, and return the packet identifier of the next PUBACK."""
    while True:
        packet_type, length, shift = (await reader.readexactly(1))[0], 0, 0
        while True:
            (digit,) = await reader.readexactly(1)
            length, shift = length | (digit & 0x7F) << shift, shift + 7
            if digit < 0x80:
                break
        body = await reader.readexactly(length)
        if packet_type == PUBACK_TYPE:
            return int.from_bytes(body)


async def take_payloads(source, max_scans):
    while not await source.wait_for_messages():
        pass
    return [message.payload for message in source.take_messages(max_scans)]


@contextlib.asynccontextmanager
async def run_source(config):
    """Yield a running source, and the queue of (reader, writer) of its connections."""
    connections = asyncio.Queue()
    server = await asyncio.start_server(
        lambda *streams: connections.put_nowait(streams), "127.0.0.1", 0
    )
    port = server.sockets[0].getsockname()[1]
    config = copy.replace(config, mqtt=copy.replace(config.mqtt, port=port, protocol="3.1.1"))
    with contextlib.closing(server), open_for_writing(config.state_dir) as store:
        source = MqttSource(config, config.get_instrument("line1"), Journal(store, "line1"))
        async with asyncio.timeout(TIMEOUT_S), asyncio.TaskGroup() as tasks:
            task = tasks.create_task(source.run())
            yield source, connections
            task.cancel()


@pytest.mark.parametrize("qos", [0, 1])
async def test_acknowledgements_are_ordered_and_never_reach_a_later_connection(daemon, qos):
    async with run_source(load_config(daemon.config)) as (source, connections):
        _, writer = await connections.get()
        with contextlib.closing(writer):
            writer.write(CONNACK + encode_scan(1) + encode_scan(2, qos))
            assert await take_payloads(source, 1) == [b"1"]

        reader, writer = await connections.get()
        with contextlib.closing(writer):
            writer.write(CONNACK + encode_scan(4) + encode_scan(3))
            payloads = []
            while b"3" not in payloads:
                payloads += await take_payloads(source, 10)
            # An untaken scan is kept only at QoS 0, since the broker redelivers the others.
            assert payloads == ([b"4", b"3"] if qos else [b"2", b"4", b"3"])
            source.acknowledge_messages()
            source.sink.flush()
            assert [await read_puback_id(reader) for _ in range(2)] == [4, 3]
