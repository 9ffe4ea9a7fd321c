"""The scan wire formats: parsing a payload to a `ScanRecord`, and building scan messages."""

import math
import struct
import sys
from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
from msgspec import Struct

from calibd.errors import InputError
from calibd.messages import codec
from calibd.messages.codec import MAX_PAYLOAD_BYTES, MAX_TEXT_LENGTH, parse_text
from calibd.messages.inbound import ScanRecord
from calibd.spectra.axis import MAX_CHANNELS
from calibd.spectra.pulse import Pulse
from calibd.spectra.table import Spectra

_TextFieldName = Literal["id", "sample", "product", "standard", "axis_unit", "unit"]
FieldName = Literal["values", "time", "counter", "axis", "kind", "thickness_mm", _TextFieldName]
_TEXT_FIELDS = get_args(_TextFieldName)
# Table columns that are copied to the scan field of the same name.
_METADATA_COLUMNS = ("time", "product", "sample", "standard")
# The stored prefix of an oversize payload: enough to identify its sender.
_OVERSIZE_BYTES = 4096
# Any integer of this many digits fits the stored int64.
_MAX_COUNTER_DIGITS = 18
# `struct` packs in native mode over twice as fast as with an explicit byte order.
_LITTLE_ENDIAN = "@" if sys.byteorder == "little" else "<"


class ScanFormat(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[instrument.scan]` table: the message format of an existing publisher.

    Attributes
    ----------
    topic : str
        Replaces `<prefix>/<instrument>/scan`.
    fields : dict
        The path of each field: object keys and array indices, dot-separated or as a list.
    axis_unit, unit : str
        Defaults for scans without these fields.
    """

    topic: str = ""
    format: Literal["json", "msgpack", "float32"] = "json"
    fields: dict[FieldName, str | list[str]] = {}
    axis_unit: str = ""
    unit: str = ""

    @property
    def is_default_json(self) -> bool:
        """Whether scans are JSON with no remapped fields."""
        return self.format == "json" and not self.fields


class ScanParser:
    """Parses the payloads of one scan topic."""

    def __init__(self, scan_format: ScanFormat) -> None:
        self._format = scan_format
        self._paths = {
            field: path.split(".") if isinstance(path, str) else path
            for field, path in scan_format.fields.items()
        }

    def __call__(self, payload: bytes) -> ScanRecord:
        """Return a record for any payload; `error` is set if the payload is invalid."""
        record = ScanRecord(axis_unit=self._format.axis_unit, unit=self._format.unit)
        try:
            self._fill_record(record, self._decode_fields(payload))
        except InputError as error:
            mark_invalid(record, str(error), payload)
        return record

    def _decode_fields(self, payload: bytes) -> dict[str, Any]:
        encoding = self._format.format
        if encoding == "float32" or (self._format.is_default_json and _is_raw_float32(payload)):
            codec.check_payload_size(payload)
            return {"values": payload}
        document = codec.decode_payload(payload, is_json=encoding == "json")
        remapped = {field: _resolve_path(document, path) for field, path in self._paths.items()}
        if isinstance(document, dict):
            return document | remapped
        if isinstance(document, list | bytes):
            return {"values": document} | remapped
        raise InputError("the message must be an object with `values`, or an array of numbers")

    def _fill_record(self, record: ScanRecord, fields: dict[str, Any]) -> None:
        for name in _TEXT_FIELDS:
            if name in fields and (text := parse_text(fields[name], name)):
                setattr(record, name, text)
        if (time := fields.get("time")) is not None:
            # An invalid time must not fail the scan, whatever its type or length.
            text = type(time).__name__ if isinstance(time, list | dict) else str(time)
            record.sent_time = parse_text(text[:MAX_TEXT_LENGTH], "time")
        if (counter := fields.get("counter")) is not None:
            record.counter = _parse_counter(counter)
        if (kind := fields.get("kind")) is not None:
            record.reference = parse_text(kind, "kind").strip().lower() == "reference"
        if (thickness := fields.get("thickness_mm")) is not None:
            record.thickness_mm = _parse_thickness(thickness)
        if (axis := fields.get("axis")) is not None:
            record.axis = _pack_floats(axis, "axis")
            if isinstance(axis, bytes):
                record.axis = _pack_floats(np.frombuffer(axis, "<f4").tolist(), "axis")
        if (values := fields.get("values")) is None:
            path = ".".join(self._paths.get("values", ["values"]))
            raise InputError(f"the message has no `{path}`")
        record.values, record.is_float32 = _pack_floats(values, "values"), isinstance(values, bytes)


def mark_invalid(record: ScanRecord, error: str, payload: bytes) -> ScanRecord:
    """Set `error` on `record` in place, and keep the raw payload instead of the values."""
    record.error, record.values = error, b""
    record.payload = payload if len(payload) <= MAX_PAYLOAD_BYTES else payload[:_OVERSIZE_BYTES]
    return record


def _is_raw_float32(payload: bytes) -> bool:
    """Distinguish raw float32 values from JSON.

    A little-endian float32 whose last byte could end a JSON document has a magnitude above 1e17 or
    below 1e-18, which no measurement has.
    """
    return len(payload) % 4 == 0 and payload[-1:] not in b"}] \r\n" and not payload.isascii()


def _resolve_path(document: Any, path: list[str]) -> Any:
    try:
        for key in path:
            document = document[int(key)] if isinstance(document, list) else document[key]
    except LookupError, TypeError, ValueError:
        return None
    return document


def _pack_floats(array: object, field: str) -> bytes:
    """Validate a float32 buffer, or pack a list as little-endian float64 with NaN for None."""
    if not isinstance(array, list | bytes) or not array:
        raise InputError(f"`{field}` must be an array of numbers")
    count = len(array) // 4 if isinstance(array, bytes) else len(array)
    if count > MAX_CHANNELS:
        raise InputError(f"`{field}` has {count:,} numbers, and the limit is {MAX_CHANNELS:,}")
    if isinstance(array, bytes):
        if len(array) % 4:
            raise InputError(f"`{field}` has {len(array)} bytes, but a float32 takes 4")
        return array
    try:
        return struct.Struct(f"{_LITTLE_ENDIAN}{count}d").pack(*array)
    except struct.error, OverflowError:
        if None in array:
            return _pack_floats([math.nan if value is None else value for value in array], field)
        raise InputError(f"`{field}` holds something that is not a number") from None


def _parse_counter(value: object) -> int:
    text = parse_text(value, "counter")
    if not text.removeprefix("-").isdecimal() or len(text) > _MAX_COUNTER_DIGITS:
        raise InputError(f"`counter` must be a whole number, not {text!r:.40}")
    return int(text)


def _parse_thickness(value: object) -> float:
    text = parse_text(value, "thickness_mm")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"`thickness_mm` must be a number, not {text!r:.40}") from None


def build_scan_messages(
    spectra: Spectra, *, as_standards: bool = False
) -> Iterator[dict[str, object]]:
    """Yield the scan message that an instrument would send for each row of `spectra`.

    A THz reference pulse is yielded before the first sample pulse that uses it. Each row's id is
    also its `sample`, or its `standard` if `as_standards`.
    """
    columns = {name: spectra.columns[name] for name in _METADATA_COLUMNS if name in spectra.columns}
    axis_fields = {
        "axis": spectra.axis.values.tolist(),
        "axis_unit": spectra.axis.unit,
        "unit": spectra.unit,
    }
    reference = None
    for row, name in enumerate(spectra.ids):
        message: dict[str, object] = {"id": name, "standard" if as_standards else "sample": name}
        message |= {field: cells[row] for field, cells in columns.items() if cells[row]}
        if not spectra.pulses:
            yield message | {"values": spectra.values[row].tolist()} | axis_fields
            continue
        measurement = spectra.pulses[row]
        if measurement.reference is not reference:
            reference = measurement.reference
            yield {"id": f"reference for {name}", "kind": "reference"} | get_pulse_fields(reference)
        message |= get_pulse_fields(measurement.sample)
        yield message | {"thickness_mm": measurement.thickness_mm}


def get_pulse_fields(pulse: Pulse) -> dict[str, object]:
    """Return the scan message fields of a raw THz pulse."""
    return {"values": pulse.signal.tolist(), "axis": pulse.time_ps.tolist(), "axis_unit": "ps"}
