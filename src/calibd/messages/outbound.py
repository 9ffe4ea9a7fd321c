"""The daemon's outputs: results, events, replies and status.

Published JSON is flat, and each field is always present with one type. Times are epoch seconds
until they are encoded.
"""

from datetime import datetime

from msgspec import Struct, field, to_builtins

from calibd.messages.codec import encode_json, to_utc_datetime
from calibd.messages.inbound import Scan
from calibd.messages.kinds import DriftCause, EventType
from calibd.status import LABELS, Status

SCHEMA = 1

# The fields of every `result` message. A target's fields may not use these names.
RESULT_FIELDS = (
    "schema",
    "instrument",
    "seq",
    "id",
    "sample",
    "product",
    "time",
    "received",
    "model",
    "status",
    "status_code",
    "reason",
    "provisional",
    "t2",
    "q",
)


class Result(Struct, gc=False):
    """The prediction and status of one scan.

    Attributes
    ----------
    model : str
        The id of the model that scored the scan; "" if none applies, as for an unknown product.
    fields : dict
        A row of `Prediction.rows`: the targets with their intervals, then `t2` and `q`.
    """

    product: str
    model: str
    status: Status
    reason: str
    provisional: bool
    fields: dict[str, float | str | None]


class Event(Struct, frozen=True, kw_only=True):
    """A state change of an instrument, such as `drift_detected`.

    Attributes
    ----------
    model : str
        The id of the model concerned: for `model_activated`, the new one.
    cause : DriftCause
        Set for `drift_detected`.
    actor : str
        The person who caused the event; "" for the daemon itself.
    """

    type: EventType
    time: float
    message: str
    product: str = ""
    model: str = ""
    cause: DriftCause = DriftCause.NONE
    actor: str = field(default="", name="who")


class Reply(Struct, frozen=True):
    """The outcome of a command."""

    ok: bool
    message: str


class StatusMessage(Struct, frozen=True, kw_only=True):
    """The retained `status` message of an instrument, also used as its MQTT last will.

    Attributes
    ----------
    online : bool
        Whether the daemon is receiving the instrument's scans.
    candidate : str
        The id of a model that awaits approval.
    """

    schema: int = SCHEMA
    instrument: str
    online: bool
    status: str = Status.FAILURE.label
    status_code: int = Status.FAILURE.value
    advice: str
    model: str = ""
    product: str = ""
    provisional: bool = False
    stage: str = ""
    candidate: str = ""
    last_scan: datetime | None = None


def encode_result(instrument: str, scan: Scan, result: Result) -> bytes:
    """Encode the JSON payload of a `result` message."""
    return encode_json(
        {
            "schema": SCHEMA,
            "instrument": instrument,
            "seq": scan.seq,
            "id": scan.id,
            "sample": scan.sample,
            "product": result.product,
            "time": to_utc_datetime(scan.time),
            "received": to_utc_datetime(scan.received),
            "model": result.model,
            "status": LABELS[result.status],
            "status_code": int(result.status),
            "reason": result.reason,
            "provisional": result.provisional,
            **result.fields,
        }
    )


def encode_event(instrument: str, number: int, event: Event) -> bytes:
    """Encode the JSON payload of an `event` message. Subscribers deduplicate by `number`."""
    header = {"schema": SCHEMA, "instrument": instrument, "number": number}
    return encode_json(header | to_builtins(event) | {"time": to_utc_datetime(event.time)})
