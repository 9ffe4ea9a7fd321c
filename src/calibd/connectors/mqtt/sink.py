"""The MQTT sink: an outbox that publishes stored messages in order until each is acknowledged."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import structs

from calibd.config.settings import MqttSettings
from calibd.connectors.base import OutputBatch, Sink
from calibd.connectors.mqtt.protocol import MqttProtocol, PublishCursor
from calibd.messages.codec import encode_json
from calibd.messages.commands import CommandReply
from calibd.messages.outbound import Reply, StatusMessage
from calibd.store.journal import Journal
from calibd.store.rows import SinkOffset

MQTT_SINK = "mqtt"
# Beyond this many, unsent messages are read back from the journal instead of kept in memory.
_MAX_BUFFERED_MESSAGES = 512
# Replies and duplicate results are not stored; beyond this many, the oldest are dropped.
_MAX_TRANSIENT_MESSAGES = 4096

type _NumberedMessage = tuple[int, bytes]


class _Outbox:
    """One topic's messages: numbered and stored ones first, then transient ones.

    The numbers have gaps only in a store that was salvaged.

    Parameters
    ----------
    read_page : callable
        Returns a page of the stored messages that follow a number.
    acknowledged, last_number : int
        The numbers of the last message that the broker acknowledged, and of the last stored.
    """

    def __init__(
        self,
        topic: str,
        read_page: Callable[[int], list[_NumberedMessage]] = lambda _: [],
        acknowledged: int = 0,
        last_number: int = 0,
    ) -> None:
        self.cursor = PublishCursor(acknowledged)
        self.transient: deque[bytes] = deque(maxlen=_MAX_TRANSIENT_MESSAGES)
        self._topic = topic
        self._read_page = read_page
        self._last_sent, self._last_number = acknowledged, last_number
        self._buffer: deque[_NumberedMessage] = deque()

    def add_messages(self, messages: Iterable[_NumberedMessage]) -> None:
        for message in messages:
            self._last_number, count = message[0], len(self._buffer)
            if self._last_number == self._last_sent + count + 1 and count < _MAX_BUFFERED_MESSAGES:
                self._buffer.append(message)

    def rewind_to_acknowledged(self) -> None:
        self._last_sent = self.cursor.acknowledged
        self._buffer.clear()
        self.cursor.in_flight.clear()

    def queue_messages(self, protocol: MqttProtocol) -> None:
        while self._last_sent < self._last_number and protocol.send_quota:
            if not self._buffer:
                # The journal may already hold rows whose commit has not been reported.
                page = self._read_page(self._last_sent)
                self._buffer.extend(row for row in page if row[0] <= self._last_number)
            if not self._buffer:
                break
            self._last_sent, payload = self._buffer.popleft()
            self.cursor.in_flight.append(self._last_sent)
            protocol.queue_message(self._topic, payload, self.cursor)
        while self.transient and protocol.send_quota:
            protocol.queue_message(self._topic, self.transient.popleft())


class MqttSink(Sink):
    """Publishes one instrument's status, events, replies and results, in that order of priority.

    It uses the connection of `MqttSource`, so that a scan's PUBACK and its result share a write.
    """

    def __init__(self, mqtt: MqttSettings, journal: Journal) -> None:
        self._instrument = journal.instrument
        get_topic = partial(mqtt.get_topic, journal.instrument)
        _, _, result_seq, event_number = journal.get_sink_offset(MQTT_SINK)
        last_seq, last_event = journal.get_last_seq(), journal.get_last_event_number()
        self._results = _Outbox(get_topic("result"), journal.read_results, result_seq, last_seq)
        self._events = _Outbox(get_topic("event"), journal.read_events, event_number, last_event)
        self._replies = _Outbox(get_topic("reply"))
        self._status_topic = get_topic("status")
        self._status = self._sent_status = b""
        self._protocol: MqttProtocol | None = None

    @property
    def offset(self) -> SinkOffset:
        """The last result and event that the broker has acknowledged."""
        results, events = self._results.cursor, self._events.cursor
        return SinkOffset(self._instrument, MQTT_SINK, results.acknowledged, events.acknowledged)

    def deliver_output(self, output: OutputBatch) -> None:
        self._results.add_messages((row.seq, row.result) for row in output.rows.scans)
        self._results.transient += output.duplicate_results
        self._events.add_messages((row.number, row.message) for row in output.rows.events)
        self.flush()

    def set_status(self, status: StatusMessage, *, is_stopping: bool) -> None:
        # The last will reports a lost connection; that status would be stale once it could be sent.
        if status.online or is_stopping:
            self._status = encode_json(status)
        self.flush()

    def publish_reply(self, command_id: str, reply: Reply) -> None:
        """Publish on the `reply` topic. A reply is not stored, and so is not retried."""
        message = CommandReply(id=command_id, instrument=self._instrument, **structs.asdict(reply))
        self._replies.transient.append(encode_json(message))
        self.flush()

    def attach_protocol(self, protocol: MqttProtocol) -> None:
        """Switch to a new connection, and resume after the last acknowledged messages."""
        self._protocol, self._sent_status = protocol, b""
        self._results.rewind_to_acknowledged()
        self._events.rewind_to_acknowledged()

    def flush(self) -> None:
        """Publish as many pending messages as the send quota allows."""
        if not (protocol := self._protocol):
            return
        if self._status != self._sent_status and protocol.send_quota:
            protocol.queue_message(self._status_topic, self._status, retain=True)
            self._sent_status = self._status
        for outbox in (self._events, self._replies, self._results):
            outbox.queue_messages(protocol)
        protocol.flush()
