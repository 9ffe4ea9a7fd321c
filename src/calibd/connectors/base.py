"""The protocols between an instrument's service and the outside: `Source` and `Sink`.

A scan's path is: source, decode, monitor, commit, acknowledge, sinks. The service makes every
call, from the event loop; no connector calls back into it.
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Protocol

from msgspec import Struct, field

from calibd.messages.inbound import Scan
from calibd.messages.outbound import Event, Reply, Result, StatusMessage
from calibd.store.rows import SinkOffset, WriteBatch


class MessageKind(StrEnum):
    """The content of an inbound message, which selects its decoder."""

    # A scan in the format that `[instrument.scan]` configures.
    SCAN = auto()
    MSGPACK_SCAN = auto()
    LAB = auto()
    CONTEXT = auto()
    COMMAND = auto()
    # Received on an address that only an earlier configuration routed to this instrument.
    UNROUTED = auto()


SCAN_KINDS = frozenset({MessageKind.SCAN, MessageKind.MSGPACK_SCAN})


class RawMessage(Struct, frozen=True):
    """An undecoded, unacknowledged message.

    Attributes
    ----------
    address : str
        Where it was received, such as an MQTT topic.
    retained : bool
        Whether it is the transport's stored copy of an earlier message.
    received : float
        The arrival time in seconds since the Unix epoch.
    received_counter : float
        The arrival time by `time.perf_counter`, for the latency metric.
    """

    kind: MessageKind
    address: str
    payload: bytes
    retained: bool
    received: float
    received_counter: float


class OutputBatch(Struct):
    """The monitor's output for one batch of scans or one other input.

    Attributes
    ----------
    rows : WriteBatch
        The rows to commit, which hold the results and events as numbered JSON messages.
    scans, results : list
        The new scans in order of `seq`, and the result of each.
    duplicate_results : list of bytes
        The stored JSON result of each scan that was a redelivery.
    """

    rows: WriteBatch = field(default_factory=WriteBatch)
    scans: list[Scan] = []
    results: list[Result] = []
    events: list[Event] = []
    duplicate_results: list[bytes] = []


class Connector(Protocol):
    """The life cycle that sources and sinks share. Both methods default to doing nothing."""

    async def run(self) -> None:
        """Do the connector's I/O until cancelled. An exception restarts the instrument."""
        return

    async def close(self) -> None:
        """Send pending output and disconnect. The caller applies a timeout, then cancels `run`."""
        return


class Source(Connector, Protocol):
    """An ordered stream of messages that are redelivered until they are acknowledged.

    Attributes
    ----------
    error : str
        Why no messages can be received; "" while they can.
    connection_count : int
        The number of connections established.
    drain_timeout_s : float
        How long to keep processing a backlog after a stop request.
    """

    error: str
    connection_count: int
    drain_timeout_s: float

    async def wait_for_messages(self) -> bool:
        """Wait until a message is pending or `interrupt_wait` is called; return whether one is."""

    def interrupt_wait(self) -> None:
        """Make the current or next call of `wait_for_messages` return."""

    def take_messages(self, max_scans: int) -> Sequence[RawMessage]:
        """Remove and return up to `max_scans` consecutive scans, or one other message."""

    def acknowledge_messages(self) -> None:
        """Acknowledge every message taken so far. Call it only after their commit."""

    def send_reply(self, command_id: str, reply: Reply) -> None:
        """Answer the remote command with this id."""

    async def wait_for_state_change(self) -> Event | None:
        """Wait until `error` may have changed; return the event to record for it, if any."""


class Sink(Connector, Protocol):
    """A consumer of committed results and events.

    `deliver_output` and `set_status` must not block. They update a bounded buffer, and `run` does
    any slow I/O. A sink that is behind, as after a restart, reads what follows its `offset` from
    the journal.
    """

    @property
    def offset(self) -> SinkOffset:
        """The last result and event that the sink has finished with; stored once a second."""

    def deliver_output(self, output: OutputBatch) -> None:
        """Accept a batch that has been committed. It may be empty."""

    def set_status(self, status: StatusMessage, *, is_stopping: bool) -> None:
        """Accept the instrument's current status, which may be unchanged.

        An offline status means that the source is down or, if `is_stopping`, a clean shutdown.
        """
