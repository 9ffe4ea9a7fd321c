"""The rows of the store's tables, and the encoding of their binary columns."""

import hashlib
import zlib
from typing import NamedTuple

import msgspec

from calibd.messages.inbound import ScanRecord

# The `kind` of an entry is the tag of a monitor input, or one of these two.
SNAPSHOT = "snapshot"
# A message that could not be parsed or handled. It is stored, but skipped in a replay.
UNUSABLE = "unusable"

# The columns of `AuditRow`, in the table and in the CSV of `calibd audit`.
AUDIT_COLUMNS = "time, instrument, action, who, why, product, model, message, order_id"

encode_record = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(ScanRecord).decode


def compute_digest(record: bytes) -> int:
    """Hash an encoded `ScanRecord` to the int64 key by which duplicates are looked up."""
    return int.from_bytes(hashlib.sha256(record).digest()[:8], signed=True)


def compute_checksum(state: bytes) -> bytes:
    """Return the 4-byte CRC that ends a snapshot. SQLite does not detect a corrupted blob."""
    return zlib.crc32(state).to_bytes(4)


class ScanRow(NamedTuple):
    """A scan's encoded `ScanRecord` with its published result.

    `digest` is None if the record has no idempotency key.
    """

    instrument: str
    seq: int
    received: float
    time: float
    sample: str | None
    product: str
    digest: int | None
    result: bytes
    record: bytes


class EntryRow(NamedTuple):
    """A snapshot, or an input other than a scan, that follows the scan `after_seq`."""

    instrument: str
    after_seq: int
    time: float
    kind: str
    body: bytes


class EventRow(NamedTuple):
    """An event's published payload."""

    instrument: str
    number: int
    after_seq: int
    message: bytes


class AuditRow(NamedTuple):
    """A model change, a command or a lab correction. Only a remote command has a `command_id`."""

    time: float
    instrument: str
    action: str
    actor: str
    reason: str
    product: str
    model: str
    message: str
    command_id: str


class SinkOffset(NamedTuple):
    """The last result and the last event of an instrument that a sink has acknowledged."""

    instrument: str
    sink: str
    result_seq: int
    event_number: int


class WriteBatch(msgspec.Struct, kw_only=True):
    """Rows that are committed atomically, by table. It is falsy when empty."""

    scans: list[ScanRow] = []
    entries: list[EntryRow] = []
    events: list[EventRow] = []
    audit: list[AuditRow] = []
    sink_offsets: list[SinkOffset] = []

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))
