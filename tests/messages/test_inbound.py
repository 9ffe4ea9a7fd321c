import contextlib
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibd.errors import InputError
from calibd.messages.codec import encode_json
from calibd.messages.inbound import Context, parse_context, parse_lab
from calibd.messages.kinds import RefitKind
from calibd.store.journal import decode_input
from tests.support.strategies import JSON_VALUES

NOW = 1_800_000_000.0


def parse_lab_fields(**fields):
    return parse_lab(json.dumps(fields).encode(), NOW)


def test_non_numeric_lab_value_becomes_none():
    sent = {"a": 10.2, "b": "10.2", "c": None, "d": "NA", "e": "<0.1", "f": "", "g": False}
    lab = parse_lab_fields(sample=9, values=sent | {"h": float("nan")})
    assert lab.sample == "9"
    assert lab.values == {"a": 10.2, "b": 10.2} | dict.fromkeys("cdefgh")


def test_lab_message_requires_a_sample_or_a_valid_time():
    assert parse_lab_fields(time="2027-01-15T07:00:00Z", values={"a": 1}).time == NOW - 3600
    assert parse_lab_fields(sample="s", time="noon", values={"a": 1}).time is None
    for fields, reason in [({}, "needs `sample`"), ({"time": "noon"}, "ISO 8601")]:
        with pytest.raises(InputError, match=reason):
            parse_lab_fields(values={"a": 1}, **fields)


@pytest.mark.parametrize(
    ("payload", "context"),
    [
        (b'{"product": 12, "running": 0}', Context("12", False)),
        (b'{"product": "A", "running": "TRUE"}', Context("A", True)),
        (b'{"running": false}', Context("", False)),
        (b"", Context()),
    ],
)
def test_context_accepts_plc_encodings(payload, context):
    assert parse_context(payload) == context


@given(
    st.dictionaries(
        st.sampled_from(["values", "sample", "time", "product", "running"]), JSON_VALUES
    )
)
def test_any_message_is_rejected_or_round_trips_through_the_journal(fields):
    for parse in (parse_context, lambda payload: parse_lab(payload, NOW)):
        with contextlib.suppress(InputError):
            entry = parse(json.dumps(fields).encode())
            assert decode_input(encode_json(entry)) == entry


def test_actor_and_reason_keep_the_keys_who_and_why():
    attribution = {"who": "ana", "why": "new lamp"}
    lab = parse_lab_fields(sample="s", values={"a": 1}, **attribution)
    command = decode_input(encode_json({"type": "command", "action": "refit"} | attribution))
    for entry in (lab, command):
        assert (entry.actor, entry.reason) == ("ana", "new lamp")
        assert attribution.items() <= json.loads(encode_json(entry)).items()


@pytest.mark.parametrize("kind", RefitKind)
def test_command_cannot_request_an_internal_refit_kind(kind):
    payload = encode_json({"type": "command", "action": "refit", "kind": kind})
    if kind in ("", "standards", "lab", "explained", "jsda"):
        assert decode_input(payload).kind is kind
    else:
        with pytest.raises(msgspec.ValidationError, match=kind):
            decode_input(payload)
