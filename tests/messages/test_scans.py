import json
from datetime import datetime

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibd.messages.codec import MAX_PAYLOAD_BYTES, encode_json
from calibd.messages.scans import ScanFormat, ScanParser, mark_invalid
from calibd.spectra.axis import MAX_CHANNELS
from calibd.store.rows import compute_digest, decode_record, encode_record
from tests.support.strategies import JSON_VALUES

NOW = 1_800_000_000.0  # 2027-01-15T08:00:00Z


def parse_scan(message, **options):
    payload = message if isinstance(message, bytes) else json.dumps(message).encode()
    return ScanParser(ScanFormat(**options))(payload).to_scan(1, NOW)


def test_every_field_is_parsed():
    scan = parse_scan(
        {
            "id": 17,
            "counter": "5",
            "values": [1, 2.5, None],
            "axis": [3, 2, 1],
            "axis_unit": "cm-1",
            "unit": "reflectance",
            "product": 4.0,
            "sample": "007",
            "standard": "s1",
            "kind": "reference",
            "thickness_mm": 0.5,
            "unknown": {"is": "ignored"},
        }
    )
    np.testing.assert_array_equal(scan.values, [1, 2.5, np.nan])
    np.testing.assert_array_equal(scan.axis, [3, 2, 1])
    assert (scan.id, scan.counter, scan.product, scan.sample) == ("17", 5, "4", "007")
    assert (scan.axis_unit, scan.unit, scan.standard) == ("cm-1", "reflectance", "s1")
    assert (scan.reference, scan.thickness_mm, scan.error) == (True, 0.5, "")


@pytest.mark.parametrize(
    "sent",
    [
        "2027-01-15T07:59:00Z",
        "2027-01-15T08:59:00+01:00",
        "2027-01-15 07:59:00.0000000+00:00",
        datetime.fromtimestamp(NOW - 60).isoformat(),
        1_799_999_940,
        "1799999940",
        1_799_999_940.0,
        1_799_999_940_000,
        1_799_999_940_000_000_000,
    ],
)
def test_time_is_parsed_from_iso_and_epoch_formats(sent):
    scan = parse_scan({"values": [1], "time": sent})
    assert (scan.time, scan.warning) == (pytest.approx(NOW - 60, abs=1e-3), "")


@pytest.mark.parametrize(
    "sent",
    [0, "1970-01-01T00:00:05Z", NOW + 86_400, "15/01/27", -1, True, [1], float("nan"), 1e300],
)
def test_invalid_time_falls_back_to_the_arrival_time(sent):
    scan = parse_scan({"values": [1], "time": sent})
    assert (scan.time, scan.error) == (NOW, "")
    assert "arrival time" in scan.warning


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"values": []}, "array of numbers"),
        ({"values": "1,2"}, "array of numbers"),
        ({"values": [1, "2"]}, "not a number"),
        ({"values": [None, [1, 2]]}, "not a number"),
        ({"values": [10**400]}, "not a number"),
        ({"values": [0] * (MAX_CHANNELS + 1)}, "limit"),
        ({"values": [1], "counter": 1.5}, "whole number"),
        ({"values": [1], "sample": "x" * 2000}, "longer"),
        ({"values": [1], "thickness_mm": "thin"}, "thickness_mm"),
    ],
)
def test_invalid_scan_keeps_its_id(message, reason):
    scan = parse_scan({"id": "a"} | message)
    assert scan.id == "a" and reason in scan.error


def test_python_nan_and_byte_order_mark_are_accepted():
    scan = parse_scan(b'\xef\xbb\xbf{"id": "a", "values": [1, NaN]}')
    assert scan.id == "a"
    np.testing.assert_array_equal(scan.values, [1, np.nan])


def test_invalid_payload_is_kept_and_truncated_if_oversize():
    parse = ScanParser(ScanFormat())
    assert parse(b"{oops").payload == b"{oops"
    assert len(parse(b"[" + b"1," * MAX_PAYLOAD_BYTES).payload) < 10_000


def test_binary_payloads_are_little_endian_float32():
    values = np.array([0.5, -2.0], "<f4").tobytes()
    packed = msgspec.msgpack.encode({"values": values, "axis": values})
    for scan in (
        parse_scan(values),
        parse_scan(values, format="float32"),
        parse_scan(packed, format="msgpack"),
    ):
        assert scan.values.tolist() == [0.5, -2.0]
    assert parse_scan(packed, format="msgpack").axis.tolist() == [0.5, -2.0]
    assert "takes 4" in parse_scan(values[:-1], format="float32").error


def test_fields_are_resolved_by_their_paths():
    fields = {"values": "d.1.y", "id": ["a.b", "c"], "sample": "missing.key"}
    message = {"d": [0, {"y": [1, 2]}], "a.b": {"c": "x"}, "sample": "theirs", "unit": "%T"}
    scan = parse_scan(message, fields=fields, axis_unit="nm", unit="absorbance")
    assert (scan.values.tolist(), scan.id, scan.sample) == ([1, 2], "x", "")
    assert (scan.axis_unit, scan.unit) == ("nm", "%T")
    assert "d.1.y" in parse_scan({"values": [1]}, fields=fields).error


def test_record_is_independent_of_whitespace_and_key_order():
    parse = ScanParser(ScanFormat())
    first, second = (
        parse(b'{"id":"a","values":[1,2]}'),
        parse(b'{ "values": [1.0, 2e0], "id": "a" }'),
    )
    assert encode_record(first) == encode_record(second) and first.has_idempotency_key
    assert not parse(b"[1, 2]").has_idempotency_key


FIELDS = st.sampled_from(
    ["values", "id", "time", "counter", "axis", "kind", "thickness_mm", "unit"]
)


@given(
    st.binary(max_size=64) | st.dictionaries(FIELDS, JSON_VALUES).map(json.dumps).map(str.encode),
    st.sampled_from(["json", "msgpack", "float32"]),
)
def test_any_payload_gives_a_scan_that_can_be_stored_and_published(payload, encoding):
    record = ScanParser(ScanFormat(format=encoding))(payload)
    scan = decode_record(encode_record(record)).to_scan(1, NOW)
    assert bool(scan.error) != bool(scan.values.size)
    assert json.loads(encode_json([scan.id, scan.error, scan.warning]))[0] == record.id


def test_raw_float32_is_distinguished_from_json_for_any_first_byte():
    rest = np.linspace(0.1, 2, 50, dtype="<f4").tobytes()[1:]
    for first in range(256):
        assert parse_scan(bytes([first]) + rest).values.size == 50
    for text in ('{"id": "é", "values": [1, 2]}', '{"values": [1, 2]}\n', '{"values": [1, 2'):
        for padding in range(4):
            scan = parse_scan((" " * padding + text).encode())
            assert scan.values.tolist() == [1, 2] or "not JSON" in scan.error


def test_record_digests_match_those_of_store_schema_1():
    """Duplicates are detected across an upgrade only if the encoding of a record never changes."""
    text_fields = {"axis_unit": "nm", "unit": "u", "product": "p", "sample": "s", "standard": "d"}
    message = text_fields | {"id": "a", "time": "t", "counter": 1, "kind": "reference"}
    message |= {"values": np.array([0.5], "<f4").tobytes(), "axis": [1], "thickness_mm": 0.5}
    record = ScanParser(ScanFormat(format="msgpack"))(msgspec.msgpack.encode(message))
    assert compute_digest(encode_record(record)) == -421949940780705454
    assert compute_digest(encode_record(mark_invalid(record, "e", b"x"))) == 3623823784084343170
