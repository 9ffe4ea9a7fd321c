"""Serialisation of records that hold arrays, as JSON plus raw array bytes. It never runs code."""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
import numpy as np

_RECORD_MEMBER = "record.json"
_ID_LENGTH = 12
_DTYPES = {"f": "<f8", "i": "<i8", "u": "<i8", "b": "|b1"}


class _ArrayReference(msgspec.Struct, frozen=True):
    member: str
    dtype: str
    shape: tuple[int, ...]


def pack_record(record: object, name: str = _RECORD_MEMBER) -> dict[str, bytes]:
    """Serialise `record` to archive members: the JSON as `name`, and each distinct array once.

    The JSON is canonical: it uses the fields' encoded names in sorted order, and omits a field at
    its default. So neither a new field nor a renamed Python attribute changes a record's hash.
    """
    members: dict[str, bytes] = {}
    references: dict[int, dict[str, Any]] = {}

    def to_builtins(value: Any) -> Any:
        match value:
            case np.ndarray():
                if id(value) not in references:
                    dtype = _DTYPES[value.dtype.kind]
                    data = value.astype(dtype, copy=False).tobytes()
                    reference = _ArrayReference(get_member_name(data), dtype, value.shape)
                    references[id(value)] = msgspec.to_builtins(reference)
                    members[reference.member] = data
                return references[id(value)]
            case np.generic():
                return to_builtins(value.item())
            case float() if not math.isfinite(value):
                return str(value)
            case float() if value.is_integer() and abs(value) < 2**53:
                return int(value)
            case msgspec.Struct():
                config, defaults = value.__struct_config__, _get_defaults(type(value))
                fields = {config.tag_field: config.tag} if config.tag else {}
                items = map(to_builtins, msgspec.structs.astuple(value))
                for key, item in zip(value.__struct_encode_fields__, items, strict=True):
                    if key not in defaults or item != to_builtins(defaults[key]):
                        fields[key] = item
                return fields
            case Mapping():
                return {key: to_builtins(item) for key, item in value.items()}
            case tuple() | list():
                return [to_builtins(item) for item in value]
        return value

    # The hash depends on how floats are formatted, which the standard library keeps stable.
    members[name] = json.dumps(to_builtins(record), sort_keys=True, separators=(",", ":")).encode()
    return members


def unpack_record[T](
    members: Mapping[str, bytes], record_type: type[T], name: str = _RECORD_MEMBER
) -> T:
    """Invert `pack_record`. The arrays are read-only views of `members`."""

    @cache
    def load_array(reference: _ArrayReference) -> Any:
        if reference.dtype not in _DTYPES.values():
            raise ValueError(f"arrays of type {reference.dtype!r} are not allowed")
        return np.frombuffer(members[reference.member], reference.dtype).reshape(reference.shape)

    def decode_array(_: type, value: object) -> Any:
        return load_array(msgspec.convert(value, _ArrayReference))

    # Not strict, so that the strings "nan" and "inf", which JSON lacks, are read as floats.
    return msgspec.json.decode(members[name], type=record_type, dec_hook=decode_array, strict=False)


def get_member_name(data: bytes) -> str:
    """Return the content-addressed member name of an array with the bytes `data`."""
    return f"arrays/{hashlib.sha256(data).hexdigest()[:32]}"


def compute_digest(members: Mapping[str, bytes]) -> str:
    """Return the content hash. It covers the arrays too, as the JSON names each by its hash."""
    return hashlib.sha256(members[_RECORD_MEMBER]).hexdigest()[:_ID_LENGTH]


@cache
def _get_defaults(record_type: type[msgspec.Struct]) -> dict[str, Any]:
    return {
        f.encode_name: f.default_factory() if callable(f.default_factory) else f.default
        for f in msgspec.structs.fields(record_type)
        if not f.required
    }
