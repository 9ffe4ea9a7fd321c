import json

from calibd.messages.kinds import DriftCause, EventType
from calibd.messages.outbound import Event, encode_event


def test_event_is_published_with_the_documented_fields():
    event = Event(
        type=EventType.DRIFT_DETECTED,
        time=1.8e9,
        message="m",
        cause=DriftCause.PROCESS,
        actor="ana",
    )
    assert json.loads(encode_event("line1", 7, event)) == {
        "schema": 1,
        "instrument": "line1",
        "number": 7,
        "type": "drift_detected",
        "time": "2027-01-15T08:00:00Z",
        "message": "m",
        "product": "",
        "model": "",
        "cause": "process",
        "who": "ana",
    }
