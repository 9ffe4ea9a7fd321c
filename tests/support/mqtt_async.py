"""An asyncio MQTT test client that publishes inputs and collects the daemon's messages."""

import asyncio
import contextlib
import json
from collections import defaultdict

import aiomqtt

from tests.support.processes import TIMEOUT_S


def _reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


class AsyncTestClient:
    """`received[instrument, leaf]` lists the decoded messages of that topic."""

    def __init__(self, client):
        self.client = client
        self.received = defaultdict(list)
        self._message_arrived = asyncio.Event()

    async def collect_messages(self):
        async for message in self.client.messages:
            _, name, leaf = message.topic.value.split("/")
            self.received[name, leaf].append(
                json.loads(message.payload, parse_constant=_reject_constant)
            )
            self._message_arrived.set()

    async def publish(self, leaf, payload, instrument="line1", **options):
        if not isinstance(payload, bytes):
            payload = json.dumps(payload)
        await self.client.publish(f"calibd/{instrument}/{leaf}", payload, **{"qos": 1} | options)

    async def publish_scan(self, values, instrument="line1", **fields):
        await self.publish("scan", {"values": values.tolist(), **fields}, instrument)

    async def wait_until(self, condition):
        """Return the first true value of `condition()`, evaluated after each message."""
        async with asyncio.timeout(TIMEOUT_S):
            while not (value := condition()):
                self._message_arrived.clear()
                await self._message_arrived.wait()
        return value

    async def wait_for_results(self, count, instrument="line1"):
        """Return the results so far, once there are at least `count` of them."""
        await self.wait_until(lambda: len(self.received[instrument, "result"]) >= count)
        return self.received[instrument, "result"]

    async def wait_for_event(self, event_type, instrument="line1"):
        """Return the latest event of this type, once there is one."""
        events = self.received[instrument, "event"]
        return (await self.wait_until(lambda: [e for e in events if e["type"] == event_type]))[-1]

    async def wait_for_status(self, instrument="line1", **expected):
        """Return the latest status, once it has the `expected` fields."""
        statuses = self.received[instrument, "status"]
        await self.wait_until(lambda: statuses and expected.items() <= statuses[-1].items())
        return statuses[-1]


@contextlib.asynccontextmanager
async def open_test_client(port, **options):
    async with aiomqtt.Client("127.0.0.1", port, **options) as client:
        leaves = ("result", "event", "status", "reply")
        await client.subscribe([(f"calibd/+/{leaf}", 1) for leaf in leaves])
        test_client = AsyncTestClient(client)
        collector = asyncio.create_task(test_client.collect_messages())
        try:
            yield test_client
        finally:
            collector.cancel()
            with contextlib.suppress(asyncio.CancelledError, aiomqtt.MqttError):
                await collector
