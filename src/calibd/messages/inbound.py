"""The daemon's inputs: scans, lab values, line context and commands. Times are epoch seconds."""

import math
from typing import Any

import numpy as np
from msgspec import Struct, field, structs

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.messages.codec import decode_payload, parse_text, parse_time
from calibd.messages.kinds import Action, RefitKind

MAX_LAB_VALUES = 256
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _ScanFields[Array](Struct, gc=False):
    """The content of a scan message, documented in `Scan`.

    The order and the encoded names are the stored format of `ScanRecord`, whose bytes are hashed
    to detect duplicates. Append new fields, with a default.
    """

    values: Array
    is_float32: bool = field(default=False, name="single")
    id: str = ""
    sent_time: str = ""
    counter: int | None = None
    axis: Array | None = None
    axis_unit: str = ""
    unit: str = ""
    product: str = ""
    sample: str = ""
    standard: str = ""
    reference: bool = False
    thickness_mm: float | None = None
    error: str = field(default="", name="problem")
    payload: bytes = b""


class Scan(_ScanFields[Floats], frozen=True, eq=False, kw_only=True):  # type: ignore[misc]
    """One scan message with its arrival data. A text field that was not sent is "".

    Attributes
    ----------
    seq : int
        Sequence number among the instrument's stored scans, from 1. It alone orders scans.
    received, time : float
        Arrival time and measurement time.
    sent_time : str
        The message's `time` field as sent, valid or not.
    values : ndarray of shape (n_channels,)
        float64, with NaN for `null`; empty if `error` is set.
    is_float32 : bool
        Whether `values` was sent as raw float32.
    standard : str
        The id of the standard in the beam.
    reference : bool
        Whether this is a THz reference pulse.
    error : str
        Why the message is invalid; it becomes the reason of a `failure` result.
    payload : bytes
        The raw message, kept only if it is invalid.
    warning : str
        Appended to the result's reason, for example that `sent_time` was invalid.
    """

    seq: int
    received: float
    time: float
    warning: str = field(default="", name="remark")


class ScanRecord(_ScanFields[bytes], omit_defaults=True):
    """A scan as it is stored. It has no arrival data, so a redelivery gives an equal record.

    `values` and `axis` are little-endian float64 buffers; `values` is float32 if `is_float32`.
    """

    values: bytes = b""

    @property
    def has_idempotency_key(self) -> bool:
        """Whether an equal record is a duplicate, and not a new scan with the same spectrum."""
        return bool(self.id or self.sent_time) or self.counter is not None

    def to_scan(self, seq: int, received: float) -> Scan:
        """Decode the arrays and the measurement time, and add the arrival data."""
        time, warning = received, ""
        if self.sent_time:
            try:
                time = parse_time(self.sent_time, received)
            except InputError as error:
                warning = f"{error}, so the arrival time is used"
        values = np.frombuffer(self.values, "<f4" if self.is_float32 else "<f8")
        if self.is_float32:
            # Widening a signalling NaN raises the floating-point invalid flag.
            with np.errstate(invalid="ignore"):
                values = values.astype(np.float64)
        scan = Scan(*structs.astuple(self), seq=seq, received=received, time=time, warning=warning)
        axis = np.frombuffer(self.axis, "<f8") if self.axis else None
        return structs.replace(scan, values=values, axis=axis)


class Lab(Struct, frozen=True, kw_only=True, tag="lab"):
    """Lab values of one sample, identified by `sample` or else by its sampling `time`.

    Attributes
    ----------
    values : dict
        By property name. None was sent as a non-number (`null`, `NA`, `<0.1`), and withdraws an
        earlier value.
    actor, reason : str
        For the audit log.
    """

    values: dict[str, float | None]
    sample: str = ""
    time: float | None = None
    actor: str = field(default="", name="who")
    reason: str = field(default="", name="why")


class Context(Struct, frozen=True, tag="context"):
    """The state of the production line, for scans that do not carry it."""

    product: str = ""
    running: bool = True


class Command(Struct, frozen=True, kw_only=True, tag="command"):
    """An operator's command to one instrument.

    Attributes
    ----------
    actor, reason : str
        For the audit log.
    product : str
        Selects the model, if the instrument has several.
    kind : RefitKind
        For `refit`: the evidence to use. SHARED_CORRECTION and DEPLOY cannot be requested.
    model : str
        For `deploy`, the model's id; for `rollback`, the id to return to, or "" for one step.
    standard : str
        For `measure`: the id of the standard in the next scan.
    """

    action: Action
    actor: str = field(default="", name="who")
    reason: str = field(default="", name="why")
    product: str = ""
    kind: RefitKind = RefitKind.AUTO
    model: str = ""
    standard: str = ""

    def __post_init__(self) -> None:
        # During decoding, msgspec converts this to a ValidationError.
        if self.kind in (RefitKind.SHARED_CORRECTION, RefitKind.DEPLOY):
            raise ValueError(f"a command cannot request the refit kind '{self.kind}'")


def parse_lab(payload: bytes, now: float) -> Lab:
    """Parse a `lab` message that arrived at `now`. Raise InputError if it is invalid."""
    fields = _decode_object(payload)
    values = fields.get("values")
    if not isinstance(values, dict) or not 0 < len(values) <= MAX_LAB_VALUES:
        raise InputError('`values` must name the lab values, as in {"moisture": 10.2}')
    sample, sent_time = parse_text(fields.get("sample"), "sample"), fields.get("time")
    if not sample and sent_time is None:
        raise InputError("it needs `sample`, or the sampling `time`")
    try:
        time = None if sent_time is None else parse_time(sent_time, now)
    except InputError:
        if not sample:
            raise
        time = None
    return Lab(
        values={parse_text(name, "values"): _parse_finite(value) for name, value in values.items()},
        sample=sample,
        time=time,
        actor=parse_text(fields.get("who"), "who"),
        reason=parse_text(fields.get("why"), "why"),
    )


def parse_context(payload: bytes) -> Context:
    """Parse a `context` message. Raise InputError if it is invalid.

    An empty payload resets the context, as it clears the retained message on the broker.
    """
    fields = _decode_object(payload or b"{}")
    running = fields.get("running", True)
    text = str(running) if isinstance(running, bool) else parse_text(running, "running")
    if text.lower() not in _BOOLEANS:
        raise InputError(f"`running` must be true or false, not {text!r:.40}")
    return Context(parse_text(fields.get("product"), "product"), _BOOLEANS[text.lower()])


def _decode_object(payload: bytes) -> dict[str, Any]:
    document = decode_payload(payload)
    if not isinstance(document, dict):
        raise InputError("the message must be a JSON object")
    return document


def _parse_finite(value: Any) -> float | None:
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None
