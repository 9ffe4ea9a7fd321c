"""The MQTT source: topic routing, and a persistent session that reconnects with backoff."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from functools import partial

from calibd.config.connection import load_connection_parameters
from calibd.config.settings import Config, InstrumentSettings
from calibd.connectors.base import MessageKind, RawMessage, Source
from calibd.connectors.mqtt.protocol import ClientOptions, Inbox, MqttProtocol
from calibd.connectors.mqtt.sink import MqttSink
from calibd.errors import InputError
from calibd.messages.codec import encode_json
from calibd.messages.kinds import EventType
from calibd.messages.outbound import Event, Reply, StatusMessage
from calibd.store.journal import Journal

log = logging.getLogger(__name__)

# Reading pauses above this size, since Mosquitto 2.0.11 sends a backlog past Receive Maximum.
_MAX_INBOX_BYTES = 2**20
# After a stall every instrument has a backlog, so the sum of all inboxes is limited too.
_MAX_TOTAL_INBOX_BYTES = 16 * 2**20
_MIN_RETRY_DELAY_S = 0.1
_MAX_RETRY_DELAY_S = 5.0
# Two clients with one id disconnect each other within a retry or two. So several consecutive
# connections that are shorter than this indicate a duplicate client id.
_MIN_STABLE_CONNECTION_S = 2 * _MAX_RETRY_DELAY_S
_CONTESTED_CONNECTION_COUNT = 3
# An external broker keeps the rest of a backlog. The embedded one stops too, and keeps nothing.
_DRAIN_TIMEOUT_S = 1.0
_EMBEDDED_DRAIN_TIMEOUT_S = 20.0
_SESSION_LOST_MESSAGE = (
    "The broker had not kept this instrument's session, so scans sent in the meantime may be "
    "missing."
)
_WILL_ADVICE = "calibd has lost its connection or has crashed; check its service."


class MqttSource(Source):
    """One instrument's MQTT client.

    Attributes
    ----------
    sink : MqttSink
        The sink that publishes on the same connection.
    """

    def __init__(self, config: Config, settings: InstrumentSettings, journal: Journal) -> None:
        mqtt, name = config.mqtt, settings.name
        self._load_parameters = partial(load_connection_parameters, mqtt, settings.login)
        # An unusable password or certificate fails the start, instead of being retried.
        self._load_parameters()
        self.sink = MqttSink(mqtt, journal)
        self.error = "connecting to the broker"
        self.connection_count = 0
        self.drain_timeout_s = _EMBEDDED_DRAIN_TIMEOUT_S if mqtt.embedded else _DRAIN_TIMEOUT_S

        get_topic = partial(mqtt.get_topic, name)
        routes = {
            # First, so that the retained context arrives before any scan.
            get_topic("context"): MessageKind.CONTEXT,
            get_topic("lab"): MessageKind.LAB,
            config.get_scan_topic(settings): MessageKind.SCAN,
            get_topic("scan/msgpack"): MessageKind.MSGPACK_SCAN,
            # Subscribed even if commands are disabled, so that their sender gets the refusal.
            get_topic("command"): MessageKind.COMMAND,
        }
        will = encode_json(StatusMessage(instrument=name, online=False, advice=_WILL_ADVICE))
        self._options = ClientOptions(f"{mqtt.prefix}-{name}", routes, get_topic("status"), will)
        self._is_embedded = mqtt.embedded
        self._expects_session = not mqtt.embedded and bool(journal.list_snapshots())
        inbox_bytes = min(_MAX_INBOX_BYTES, _MAX_TOTAL_INBOX_BYTES // len(config.instruments))
        self._inbox = Inbox(inbox_bytes)
        self._state_changes: asyncio.Queue[Event | None] = asyncio.Queue()
        self._protocol: MqttProtocol | None = None

    async def wait_for_messages(self) -> bool:
        if not self._inbox.messages:
            await self._inbox.ready.wait()
        self._inbox.ready.clear()
        return bool(self._inbox.messages)

    def interrupt_wait(self) -> None:
        self._inbox.ready.set()

    def take_messages(self, max_scans: int) -> Sequence[RawMessage]:
        messages = self._inbox.take_messages(max_scans)
        if self._protocol:
            self._protocol.apply_backpressure()
        return messages

    def acknowledge_messages(self) -> None:
        # Not flushed: the sink's next write carries these with the results.
        if self._protocol:
            self._protocol.queue_acknowledgements()
        self._inbox.unacknowledged.clear()

    def send_reply(self, command_id: str, reply: Reply) -> None:
        self.sink.publish_reply(command_id, reply)

    async def wait_for_state_change(self) -> Event | None:
        return await self._state_changes.get()

    async def run(self) -> None:
        delay_s, short_connection_count = _MIN_RETRY_DELAY_S, 0
        client_id = self._options.client_id
        while True:
            start_time, previous_count = time.monotonic(), self.connection_count
            error, was_refused = await self._run_connection()
            if self._inbox.is_closed:
                return
            was_accepted = self.connection_count > previous_count
            if was_accepted and time.monotonic() - start_time > _MIN_STABLE_CONNECTION_S:
                delay_s, short_connection_count = _MIN_RETRY_DELAY_S, 0
            was_dropped = was_accepted and not was_refused
            short_connection_count = short_connection_count + 1 if was_dropped else 0
            if short_connection_count >= _CONTESTED_CONNECTION_COUNT:
                error += f"; is another daemon using the client id {client_id!r}?"
            if short_connection_count == _CONTESTED_CONNECTION_COUNT:
                self._report_event(EventType.CONNECTION_CONTESTED, error)
            if error != self.error:
                log.warning("%s: %s", client_id, error)
                self._set_error(error)
            await asyncio.sleep(delay_s * random.uniform(0.5, 1.0))
            delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    async def close(self) -> None:
        self._inbox.is_closed = True
        self._inbox.discard_messages(keep_qos0=False)
        if protocol := self._protocol:
            # The broker's PUBACKs may be behind messages that will no longer be processed.
            protocol.apply_backpressure()
            protocol.state_changed.set()
            await asyncio.shield(protocol.closed)

    async def _run_connection(self) -> tuple[str, bool]:
        """Connect to the broker, and serve the connection until it ends.

        Returns
        -------
        error : str
            Why the connection failed or ended.
        was_refused : bool
            Whether the broker rejected a packet.
        """
        try:
            # Loaded for each attempt, so that a renewed certificate or password takes effect.
            parameters = await asyncio.to_thread(self._load_parameters)
        except InputError as error:
            return str(error), False
        try:
            async with asyncio.timeout(parameters.keepalive_s):
                _, protocol = await asyncio.get_running_loop().create_connection(
                    partial(MqttProtocol, parameters, self._options, self._inbox),
                    parameters.host,
                    parameters.port,
                    ssl=parameters.tls,
                )
        except OSError as error:
            return f"{parameters}: cannot connect ({str(error) or 'timed out'})", False
        # Messages that were taken on an earlier connection must not be acknowledged on this one.
        self._inbox.unacknowledged.clear()
        self._protocol = protocol
        self.sink.attach_protocol(protocol)
        try:
            await self._serve_connection(protocol)
        finally:
            protocol.abort_connection("the daemon stopped")
            self._protocol = None
            # The broker redelivers unacknowledged messages, but never those of QoS 0.
            self._inbox.discard_messages(keep_qos0=True)
        return f"{parameters}: {protocol.closed.result()}", protocol.was_refused

    async def _serve_connection(self, protocol: MqttProtocol) -> None:
        """React to each change of the connection's state until it is closed."""
        was_accepted = False
        while True:
            await protocol.state_changed.wait()
            protocol.state_changed.clear()
            if protocol.is_accepted and not was_accepted:
                was_accepted = True
                self._record_connection(protocol.session_present)
            if protocol.closed.done():
                return
            if self.error and protocol.is_receiving:
                log.info("%s: online", self._options.client_id)
                self._set_error("")
            self.sink.flush()
            # Not sooner: DISCONNECT cancels the will, so the last status must have been stored.
            if self._inbox.is_closed and was_accepted and not protocol.in_flight:
                protocol.close()

    def _record_connection(self, session_present: bool) -> None:
        self.connection_count += 1
        if self._expects_session and not session_present:
            remedy = "Mosquitto keeps them." if self._is_embedded else "Turn its persistence on."
            self._report_event(EventType.SESSION_LOST, f"{_SESSION_LOST_MESSAGE} {remedy}")
        self._expects_session = True

    def _set_error(self, error: str) -> None:
        self.error = error
        self._state_changes.put_nowait(None)

    def _report_event(self, event_type: EventType, message: str) -> None:
        self._state_changes.put_nowait(Event(type=event_type, time=time.time(), message=message))
