"""One MQTT connection: paho encodes and decodes the packets, and asyncio transports the bytes.

On its own socket, paho makes four system calls to read a packet and one to write it, and blocks
while it connects. On an in-memory socket, a whole batch costs one read and one write.
"""

import asyncio
import contextlib
import io
import socket
import sys
import time
from collections import deque
from typing import Any, NamedTuple, cast

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from calibd.config.connection import ConnectionParameters
from calibd.connectors.base import SCAN_KINDS, MessageKind, RawMessage

# Unacknowledged messages in each direction. Above about 200, a backlog drains no faster.
_MAX_IN_FLIGHT = 200
# The Session Expiry Interval that MQTT 5 defines as "never".
_NO_SESSION_EXPIRY = 0xFFFFFFFF
_PINGREQ = b"\xc0\x00"
# Estimated memory of a queued message, in addition to its payload.
_MESSAGE_OVERHEAD_BYTES = 512


class ClientOptions(NamedTuple):
    """The settings that all of a client's connections share. `routes` is keyed by topic."""

    client_id: str
    routes: dict[str, MessageKind]
    will_topic: str
    will_payload: bytes


class MqttMessage(RawMessage, frozen=True):
    """An inbound message, with the packet identifier and QoS that its PUBACK needs."""

    packet_id: int
    qos: int


class Inbox:
    """The queue of received messages. It outlives a connection.

    Attributes
    ----------
    unacknowledged : list
        The messages that were taken and await their PUBACK, in order of arrival.
    free_bytes : int
        The remaining capacity. The connection stops reading while it is negative.
    ready : asyncio.Event
        Set when messages arrive.
    is_closed : bool
        Whether new messages are discarded, unacknowledged.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.messages: deque[MqttMessage] = deque()
        self.unacknowledged: list[MqttMessage] = []
        self.free_bytes = self._capacity_bytes = capacity_bytes
        self.ready = asyncio.Event()
        self.is_closed = False

    def add_message(self, message: MqttMessage) -> None:
        """Append `message`, unless the inbox is closed."""
        if not self.is_closed:
            self.messages.append(message)
            self.free_bytes -= _estimate_size(message)

    def take_messages(self, max_scans: int) -> list[MqttMessage]:
        """Remove and return up to `max_scans` consecutive scans, or one other message."""
        messages = self.messages
        batch = [messages.popleft()]
        if batch[0].kind in SCAN_KINDS:
            while messages and len(batch) < max_scans and messages[0].kind in SCAN_KINDS:
                batch.append(messages.popleft())
        self.free_bytes += sum(map(_estimate_size, batch))
        self.unacknowledged += batch
        return batch

    def discard_messages(self, *, keep_qos0: bool) -> None:
        """Empty the inbox, except for its QoS 0 messages if `keep_qos0`."""
        self.messages = deque(message for message in self.messages if keep_qos0 and not message.qos)
        self.free_bytes = self._capacity_bytes - sum(map(_estimate_size, self.messages))


def _estimate_size(message: MqttMessage) -> int:
    return len(message.payload) + _MESSAGE_OVERHEAD_BYTES


class PublishCursor:
    """The numbers of a stream's messages in flight, and of the last one that got its PUBACK."""

    def __init__(self, acknowledged: int) -> None:
        self.acknowledged = acknowledged
        self.in_flight: deque[int] = deque()


class _MemorySocket:
    """The subset of the socket interface that paho uses, backed by memory."""

    def __init__(self) -> None:
        self.incoming = io.BytesIO()
        self.outgoing: list[bytes] = []

    def recv(self, size: int) -> bytes:
        if data := self.incoming.read(size):
            return data
        raise BlockingIOError

    def send(self, data: bytes) -> int:
        self.outgoing.append(data)
        return len(data)

    def setblocking(self, flag: bool) -> None:
        pass

    def close(self) -> None:
        pass


class _MemoryClient(paho.Client):
    memory_socket: _MemorySocket

    # paho has no public way to supply a socket. pyproject.toml pins its minor version for this.
    def _create_socket(self) -> Any:
        return self.memory_socket


class MqttProtocol(asyncio.Protocol):
    """One connection to the broker, which puts the messages that it receives in `inbox`.

    An instance is never reused, so no acknowledgement can reach a later connection.

    Attributes
    ----------
    is_accepted : bool
        Whether a successful CONNACK has arrived.
    is_receiving : bool
        Whether SUBACK or a message has arrived. In a resumed session the backlog precedes SUBACK.
    session_present : bool
        Whether the broker had kept the session.
    in_flight : dict
        By packet identifier, the cursor of each published message that awaits its PUBACK.
    was_refused : bool
        Whether the connection ended because the broker rejected a CONNECT, SUBSCRIBE or PUBLISH.
    closed : Future of str
        Done once the connection has ended, with a description for the log and the status.
    state_changed : asyncio.Event
        Set when the attributes above may have changed or an exhausted `send_quota` may have been
        replenished. In the steady state, a message or a PUBACK does not set it.
    """

    _transport: asyncio.Transport

    def __init__(
        self, parameters: ConnectionParameters, options: ClientOptions, inbox: Inbox
    ) -> None:
        self.is_accepted = self.is_receiving = self.session_present = self.was_refused = False
        self.in_flight: dict[int, PublishCursor | None] = {}
        self.closed = asyncio.Future[str]()
        self.state_changed = asyncio.Event()
        self._parameters = parameters
        self._routes = options.routes
        self._inbox = inbox
        self._is_mqtt5 = parameters.version == "5"
        self._max_in_flight = 0
        self._keepalive_s = parameters.keepalive_s
        self._received = 0.0
        self._last_read = self._last_write = self._last_ping = time.perf_counter()

        client = self._client = _MemoryClient(
            CallbackAPIVersion.VERSION2,
            options.client_id,
            clean_session=None if self._is_mqtt5 else False,
            protocol=paho.MQTTv5 if self._is_mqtt5 else paho.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self._buffers = client.memory_socket = _MemorySocket()
        client.max_inflight_messages = 0
        client.username_pw_set(parameters.username, parameters.password)
        client.will_set(options.will_topic, options.will_payload, qos=1, retain=True)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        client.on_publish = self._on_publish
        client.on_disconnect = self._on_disconnect
        # With this callback set, paho queues packets until `flush` calls `loop_write`.
        client.on_socket_register_write = lambda *_: None

    @property
    def send_quota(self) -> int:
        """The number of messages that may be published now; 0 before CONNACK and once closed."""
        return 0 if self.closed.done() else self._max_in_flight - len(self.in_flight)

    def queue_message(
        self, topic: str, payload: bytes, cursor: PublishCursor | None = None, retain: bool = False
    ) -> None:
        """Queue a PUBLISH at QoS 1. Its PUBACK advances `cursor`."""
        self.in_flight[self._client.publish(topic, payload, 1, retain).mid] = cursor

    def queue_acknowledgements(self) -> None:
        """Queue a PUBACK for each of the inbox's unacknowledged messages."""
        if not self.closed.done():
            for message in self._inbox.unacknowledged:
                self._client.ack(message.packet_id, message.qos)

    def flush(self) -> None:
        """Send all queued packets in one write."""
        self._client.loop_write()
        if self._buffers.outgoing and not self._transport.is_closing():
            self._transport.write(b"".join(self._buffers.outgoing))
            self._last_write = time.perf_counter()
        self._buffers.outgoing.clear()

    def apply_backpressure(self) -> None:
        """Pause reading if the inbox is over its capacity, and otherwise resume it."""
        if not self._transport.is_closing():
            if self._inbox.free_bytes < 0:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def close(self) -> None:
        """Send DISCONNECT, so that the broker discards the last will, and close the transport."""
        self._client.disconnect()
        self.flush()
        self._transport.close()

    def abort_connection(self, message: str, *, was_refused: bool = False) -> None:
        """Drop the connection without DISCONNECT. Only the first call has an effect."""
        if not self.closed.done():
            self.was_refused = was_refused
            self.closed.set_result(message)
            self.state_changed.set()
            self._transport.abort()

    def _check_keepalive(self) -> None:
        """Once a second, send PINGREQ if it is due, or abort if the broker is unresponsive.

        paho would disconnect whenever PINGRESP is late, as it is behind a backlog or while reading
        is paused. Here any received byte counts as a response.
        """
        if self.closed.done():
            return
        asyncio.get_running_loop().call_later(1, self._check_keepalive)
        now = time.perf_counter()
        if not self._transport.is_reading():
            self._last_read = now
        idle_s = now - max(self._last_ping, min(self._last_read, self._last_write))
        if now - self._last_read > 1.5 * self._keepalive_s:
            self.abort_connection("the broker was silent for longer than the keep-alive timeout")
        elif self.is_accepted and idle_s >= self._keepalive_s / 2:
            self._buffers.outgoing.append(_PINGREQ)
            self._last_ping = now
        self.flush()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # asyncio has set TCP_NODELAY, without which a result would wait 40 ms behind its PUBACK.
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")
        options: dict[str, Any] = {}
        if self._is_mqtt5:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = _NO_SESSION_EXPIRY
            properties.ReceiveMaximum = _MAX_IN_FLIGHT
            options = {"clean_start": False, "properties": properties}
        parameters = self._parameters
        self._client.connect(parameters.host, parameters.port, parameters.keepalive_s, **options)
        # Its first call sends the queued CONNECT.
        self._check_keepalive()

    def data_received(self, data: bytes) -> None:
        self._received, self._last_read = time.time(), time.perf_counter()
        if self._inbox.is_closed or not (self.is_receiving and self.send_quota):
            self.state_changed.set()
        incoming = self._buffers.incoming = io.BytesIO(data)
        while incoming.tell() < len(data) and not self.closed.done():
            self._client.loop_read()
        if self._inbox.messages:
            self._inbox.ready.set()
            self.apply_backpressure()
        # Mosquitto by default, and the embedded broker always, delay a message until their
        # previous TCP segment is acknowledged (Nagle), and Linux delays that ACK by 40 ms.
        if sys.platform == "linux" and not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        message = f"the connection broke ({exc})" if exc else "the broker closed the connection"
        self.abort_connection(message)

    def _abort_refused(self, description: str) -> None:
        self.abort_connection(f"the broker refused {description}", was_refused=True)

    def _on_connect(
        self, _: Any, __: Any, flags: paho.ConnectFlags, code: ReasonCode, properties: Any
    ) -> None:
        if code.is_failure:
            self._abort_refused(f"the connection ({code})")
            return
        self.is_accepted, self.session_present = True, flags.session_present
        receive_maximum = getattr(properties, "ReceiveMaximum", _MAX_IN_FLIGHT)
        self._max_in_flight = min(_MAX_IN_FLIGHT, receive_maximum)
        self._keepalive_s = getattr(properties, "ServerKeepAlive", 0) or self._keepalive_s
        subscriptions: list[Any] = []
        for topic, kind in self._routes.items():
            # A retained command is refused even if it is forwarded live; only MQTT 5 flags that.
            options = SubscribeOptions(1, retainAsPublished=kind is MessageKind.COMMAND)
            subscriptions.append((topic, options if self._is_mqtt5 else options.QoS))
        self._client.subscribe(subscriptions)

    def _on_subscribe(self, _: Any, __: Any, mid: int, codes: list[ReasonCode], ___: Any) -> None:
        for topic, code in zip(self._routes, codes, strict=True):
            if code.is_failure:
                self._abort_refused(f"the subscription to {topic} ({code})")
        self.is_receiving = True

    def _on_message(self, _: Any, __: Any, message: paho.MQTTMessage) -> None:
        topic = message.topic
        kind = self._routes.get(topic, MessageKind.UNROUTED)
        if kind is MessageKind.UNROUTED:
            # The session still has a subscription from an earlier configuration.
            self._client.unsubscribe(topic)
        self.is_receiving = True
        content = topic, bytes(message.payload), bool(message.retain)
        arrival = self._received, self._last_read
        self._inbox.add_message(MqttMessage(kind, *content, *arrival, message.mid, message.qos))

    def _on_publish(self, _: Any, __: Any, mid: int, code: ReasonCode, ___: Any) -> None:
        if code.is_failure:
            self._abort_refused(f"a message ({code}); check its ACL")
        elif not self.closed.done() and (cursor := self.in_flight.pop(mid)):
            cursor.acknowledged = cursor.in_flight.popleft()

    def _on_disconnect(
        self, _: Any, __: Any, flags: paho.DisconnectFlags, code: ReasonCode, ___: Any
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self.abort_connection(f"the broker closed the connection ({code})")
        elif code.is_failure:
            self.abort_connection(f"the server does not support MQTT {self._parameters.version}")
