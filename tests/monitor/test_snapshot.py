"""Snapshots, and the independence of the output from restarts and batching."""

from collections import Counter
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest

import calibd
from calibd.errors import InputError
from calibd.messages.inbound import Context, Lab, Scan
from calibd.messages.kinds import Action, EventType
from calibd.monitor.archive import MemoryArchive
from calibd.monitor.monitor import Monitor
from calibd.monitor.settings import Policy
from calibd.monitor.snapshot import SNAPSHOT_VERSION, decode_snapshot, encode_snapshot
from calibd.sim import faults
from tests.support.monitor_harness import AXIS_SHIFT, LAMP_CHANGE, MonitorHarness

DIRECTORY = Path(__file__).parent


class RecordingHarness(MonitorHarness):
    """Records results, and defers refits to the end of a feed so that batching cannot move them."""

    def __init__(self, policy, batch, restart_every):
        self.results, self.batch, self.restart_every, self.inputs = [], batch, restart_every, 0
        super().__init__(initial_scans=0, warm_up_s=5, policy=policy)

    def feed_spectra(self, spectra, **fields):
        auto_refit, self.auto_refit = self.auto_refit, False
        results = super().feed_spectra(spectra, batch=self.batch, **fields)
        self.auto_refit = auto_refit
        self._finish_input()
        self.results += results
        return results

    def _finish_input(self):
        self.events += self.monitor.take_events()
        self.inputs += 1
        if self.restart_every and self.inputs % self.restart_every == 0:
            self.monitor = Monitor(self.name, self.archive, self.monitor.create_snapshot())
        super()._finish_input()


@cache
def run_scenario(policy, batch, restart_every=0):
    harness = RecordingHarness(policy, batch, restart_every)
    harness.run_process(100)
    harness.send_lab_value("lab1", 10.0)
    harness.handle_input(Lab(time=harness.now + 7, values={"moisture": 10.0}))
    lab_samples = harness.send_lab_values(7, 0.15)
    harness.inject_fault(AXIS_SHIFT, 200)
    harness.run_process(20)
    harness.send_command(Action.APPROVE)
    harness.send_lab_value(*lab_samples[2])
    harness.inject_fault(faults.add_baseline(curve=0.01), 15)
    harness.instrument.faults.pop()
    harness.process.shift_sd = 3.0
    harness.run_process(250)
    harness.process.shift_sd = 0.0
    harness.handle_input(Context(running=False))
    harness.run_process(3, counter=5)
    harness.handle_input(Context(running=True))
    harness.send_command(Action.SERVICE_ON)
    harness.send_command(Action.SERVICE_OFF)
    harness.inject_fault(LAMP_CHANGE, 170)
    harness.scan_standards()
    harness.send_command(Action.APPROVE)
    harness.run_process(40, counter=9)
    harness.send_command(Action.ROLLBACK)
    harness.run_process(30)
    return harness


def assert_same_output(harness, other):
    for name in ("status", "reason", "provisional"):
        assert [getattr(r, name) for r in harness.results] == [
            getattr(r, name) for r in other.results
        ]
    values = (
        np.array([list(result.fields.values()) for result in run.results], dtype=float)
        for run in (harness, other)
    )
    np.testing.assert_allclose(*values, rtol=1e-6)
    assert [(e.type, e.time, e.cause) for e in harness.events] == [
        (e.type, e.time, e.cause) for e in other.events
    ]


@pytest.mark.parametrize("policy", Policy)
def test_output_is_independent_of_restarts(policy):
    restarted = run_scenario(policy, 5, restart_every=1)
    assert_same_output(restarted, run_scenario(policy, 5))
    # A different batch size changes rounding and hence model ids; a restart must not.
    assert restarted.events == run_scenario(policy, 5).events
    assert len(restarted.get_events(EventType.DRIFT_DETECTED)) >= 3
    assert policy is Policy.LOCKED or len(restarted.get_events(EventType.MODEL_ACTIVATED)) >= 3


@pytest.mark.parametrize("policy", [Policy.AUTO, Policy.LOCKED])
@pytest.mark.parametrize("batch", [1, 500])
def test_output_is_independent_of_the_batch_size(policy, batch):
    assert_same_output(run_scenario(policy, batch), run_scenario(policy, 5))


def test_snapshot_size_is_bounded():
    harness, sizes = MonitorHarness(), []
    for _ in range(3):
        harness.run_process(2000, batch=500)
        for number in range(320):
            harness.send_lab_value(f"never scanned {harness.seq} {number}", 10.0)
        sizes.append(len(harness.monitor.create_snapshot()))
    assert sizes[-1] < 1.05 * sizes[0] < 100_000


def test_corrupt_or_later_snapshot_raises_input_error():
    harness = MonitorHarness()
    snapshot = harness.monitor.create_snapshot()
    with pytest.raises(InputError, match="damaged"):
        Monitor("line1", harness.archive, snapshot[:-50])
    later = msgspec.msgpack.encode((3, msgspec.msgpack.decode(snapshot)[1]))
    with pytest.raises(InputError, match="version 3"):
        Monitor("line1", harness.archive, later)


def test_monitor_resumes_from_a_version_1_snapshot():
    """The snapshot was taken during an alarm, with a standard, lab values and a refit pending."""
    model, archive = calibd.load(DIRECTORY / "format-1.calib"), MemoryArchive()
    archive.models[model.id] = model
    monitor = Monitor("line1", archive, (DIRECTORY / "format-1.snapshot").read_bytes())
    summary = monitor.get_summary()
    assert (summary.stage, summary.epoch, monitor.pending_refit_id) == ("fitting", 1, 1)
    assert summary.products[""].model == model.id and summary.products[""].drift["fault"] >= 1
    assert (
        "nothing new"
        in monitor.handle_input(Lab(sample="s-9", values={"moisture": 10.2}), 0).message
    )
    scans = [
        Scan(seq=1000 + row, received=1000, time=1000, values=values)
        for row, values in enumerate(model.expected_spectra)
    ]
    assert monitor.score_scans(scans * 2)[-1].status.has_number
    assert EventType.DRIFT_CLEARED in [event.type for event in monitor.take_events()]


def iter_leaves(value):
    """Yield every scalar in decoded MessagePack."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(item)
    else:
        yield value


def migrate_state(state):
    """Open a version-1 state, and return the state that the monitor then stores."""
    snapshot = encode_snapshot(decode_snapshot(msgspec.msgpack.encode((1, state))))
    version, migrated = msgspec.msgpack.decode(snapshot)
    assert version == SNAPSHOT_VERSION
    return migrated


@pytest.fixture
def v1_state():
    """A state that calibd 0.1.0 encoded with a non-default value in every field.

    Its numbers, arrays and free text are all distinct.
    """
    return msgspec.msgpack.decode((DIRECTORY / "format-1-all-fields.snapshot").read_bytes())[1]


def test_every_value_of_a_version_1_snapshot_survives_migration(v1_state):
    before, after = (
        Counter(map(repr, iter_leaves(state))) for state in (v1_state, migrate_state(v1_state))
    )
    assert before - after == Counter() and before.total() > 150


def test_unknown_field_in_any_version_1_record_is_refused(v1_state):
    track = v1_state["tracks"]["a"]
    detector, references = track["detector"], v1_state["references"]
    for record in (
        *(v1_state, v1_state["counter"], v1_state["jobs"][0], v1_state["standards"]["a"]),
        *(references, references["current"], track, track["active"], track["candidate"]),
        *(track["matches"][0], track["upsets"], detector, detector["runs"][0], detector["lesson"]),
    ):
        record["misspelled"] = 1
        with pytest.raises(InputError, match="unknown field `misspelled`"):
            migrate_state(v1_state)
        del record["misspelled"]
