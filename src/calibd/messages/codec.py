"""Encoding and decoding shared by all topics: payload limits, text fields and timestamps."""

import json
from datetime import UTC, datetime
from typing import Any

import msgspec

from calibd.errors import InputError

# A JSON scan with MAX_CHANNELS values and an axis takes about 5 MB.
MAX_PAYLOAD_BYTES = 8 * 2**20
MAX_TEXT_LENGTH = 1024

# 2000-01-01: an earlier timestamp comes from a clock that was never set.
_MIN_TIMESTAMP = 946_684_800.0
# Upper bound on the skew between clocks on one network.
_MAX_CLOCK_SKEW_S = 300.0
# Epoch seconds stay below this until the year 5138; epoch milliseconds passed it in 1973.
_MAX_EPOCH_SECONDS = 1e11

encode_json = msgspec.json.Encoder().encode


def check_payload_size(payload: bytes) -> None:
    """Raise InputError if `payload` is empty or exceeds `MAX_PAYLOAD_BYTES`."""
    if not payload:
        raise InputError("the message is empty")
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InputError(
            f"the message has {len(payload):,} bytes, and the limit is {MAX_PAYLOAD_BYTES:,}"
        )


def decode_payload(payload: bytes, *, is_json: bool = True) -> Any:
    """Decode a JSON or MessagePack payload. Raise InputError if it is invalid."""
    check_payload_size(payload)
    try:
        return _decode_json(payload) if is_json else msgspec.msgpack.decode(payload)
    except RecursionError:
        raise InputError("the message is nested too deeply") from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        encoding = "JSON" if is_json else "MessagePack"
        raise InputError(f"the message is not {encoding}: {error}") from None


def _decode_json(payload: bytes) -> Any:
    try:
        return msgspec.json.decode(payload)
    except msgspec.DecodeError:
        # Python publishers write NaN for a dead channel, and the result still needs the id.
        return json.loads(payload)


def parse_text(value: object, field: str) -> str:
    """Convert the value of `field` to a string: a number to its digits, and None to "".

    Raises
    ------
    InputError
        If `value` has another type, or is longer than `MAX_TEXT_LENGTH`.
    """
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"`{field}` must be text or a number, not {type(value).__name__}")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"`{field}` is longer than {MAX_TEXT_LENGTH:,} characters")
    # JSON can hold an unpaired surrogate, which cannot be encoded as UTF-8 later.
    return text if text.isascii() else text.encode(errors="replace").decode()


def parse_time(value: object, now: float) -> float:
    """Convert a publisher's timestamp to epoch seconds.

    Parameters
    ----------
    value : str, int or float
        ISO 8601 (local time if it has no offset), or epoch seconds, milli-, micro- or nanoseconds.
    now : float
        The arrival time, in epoch seconds.

    Raises
    ------
    InputError
        If `value` cannot be parsed, precedes 2000, or is over 5 minutes after `now`.
    """
    try:
        seconds = _to_epoch_seconds(value)
    except ValueError, TypeError, OverflowError, OSError:
        raise InputError(f"the time {value!r:.40} is not ISO 8601 or epoch time") from None
    if not _MIN_TIMESTAMP <= seconds <= now + _MAX_CLOCK_SKEW_S:
        violation = "in the future" if seconds > now else "before 2000"
        raise InputError(f"the time {value!r:.40} is {violation}")
    return seconds


def _to_epoch_seconds(value: Any) -> float:
    if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
        return datetime.fromisoformat(value.strip()).timestamp()
    seconds = float(value)
    for _ in ("milli", "micro", "nano"):
        if seconds > _MAX_EPOCH_SECONDS:
            seconds /= 1000
    return seconds


def to_utc_datetime(seconds: float) -> datetime:
    """Convert epoch seconds to a UTC datetime, which msgspec encodes as RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC)


def format_time(seconds: float) -> str:
    """Format epoch seconds as RFC 3339 in UTC, truncated to the second."""
    return to_utc_datetime(seconds).strftime("%Y-%m-%dT%H:%M:%SZ")
