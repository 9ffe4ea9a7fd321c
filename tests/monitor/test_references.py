"""THz reference pulses: acceptance, drift between them, and staleness."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import calibd
from calibd.errors import InputError
from calibd.messages.inbound import Scan
from calibd.messages.kinds import EventType
from calibd.monitor.references import ReferenceTracker
from calibd.sim.thz import MATERIALS, ThzInstrument, draw_slabs, measure_slabs
from calibd.status import Status
from tests.support.monitor_harness import MonitorHarness

INSTRUMENT = ThzInstrument(noise=1e-5)
HOUR = 3600


class ReferenceFixture:
    """A reference tracker, with an archive of the scans that it has received."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.recipe = measure_slabs(ThzInstrument(), draw_slabs(self.rng, 4), self.rng).recipe
        self.references, self.stored = ReferenceTracker(), []
        self.archive = SimpleNamespace(
            get_scans=lambda seqs: [self.stored[seq - 1] for seq in seqs]
        )

    def add_scan(self, values, time=0.0, **fields):
        seq = len(self.stored) + 1
        self.stored.append(Scan(seq=seq, received=time, time=time, values=values, **fields))
        return self.stored[-1]

    def add_reference(self, instrument=INSTRUMENT, corrupt=lambda signal: signal, time=0.0):
        scan = self.add_scan(
            corrupt(instrument.measure_pulse(self.rng).signal), time, reference=True
        )
        return self.references.add_reference(scan, self.recipe)

    def add_sample(self, instrument=INSTRUMENT, **fields):
        pulse = instrument.measure_pulse(self.rng, MATERIALS["PET"], 0.5)
        return self.add_scan(pulse.signal, thickness_mm=0.5, **fields)

    def convert_pulses(self, *scans):
        return self.references.convert_pulses(scans, self.recipe, self.archive)

    def restore_snapshot(self):
        snapshot = msgspec.json.encode(self.references)
        self.references = msgspec.json.decode(snapshot, type=ReferenceTracker)


@pytest.fixture
def fixture():
    return ReferenceFixture()


def assert_same_spectra(*scans):
    assert [scan.error for scan in scans] == [""] * len(scans)
    for scan in scans[1:]:
        np.testing.assert_allclose(scan.values, scans[0].values, rtol=0.01, atol=0.1)


def test_pulse_before_the_first_reference_stays_unusable(fixture):
    early = fixture.add_sample()
    assert "no reference" in fixture.convert_pulses(early)[0].error
    assert fixture.add_reference() == []
    assert "no reference" in fixture.convert_pulses(early)[0].error


def test_new_reference_reports_and_corrects_drift_across_a_restart(fixture):
    drifted = INSTRUMENT.with_drift(gain=0.8, delay_ps=0.1)
    fixture.add_reference()
    before, stale = fixture.add_sample(), fixture.add_sample(drifted)
    assert len(fixture.add_reference(drifted)) == 1
    assert fixture.references.drift == pytest.approx(
        {"reference_amplitude": -np.log(0.8) / 0.05, "reference_delay": 2, "reference_loss": 0.4},
        rel=0.01,
    )
    fixture.restore_snapshot()
    before, stale, after = fixture.convert_pulses(before, stale, fixture.add_sample(drifted))
    assert_same_spectra(before, after)
    assert np.abs(stale.values - before.values).max() > 5


def test_slow_amplitude_loss_is_reported_once(fixture):
    messages = [fixture.add_reference(INSTRUMENT.with_drift(0.97**step)) for step in range(30)]
    assert [step for step in range(30) if messages[step]] == [23]


@pytest.mark.parametrize(
    "corrupt",
    [
        np.zeros_like,
        lambda signal: signal * np.nan,
        lambda signal: signal[:-1],
        lambda signal: signal.clip(max=0.4),
        lambda signal: signal / 20,
        lambda signal: np.roll(signal, -195),
        lambda signal: np.random.default_rng(0).normal(size=signal.size),
        lambda signal: signal + np.random.default_rng(0).normal(0, 0.07, signal.size),
    ],
)
def test_invalid_reference_does_not_replace_the_current_one(fixture, corrupt):
    fixture.add_reference()
    before = fixture.add_sample()
    with pytest.raises(InputError):
        fixture.add_reference(corrupt=corrupt)
    assert_same_spectra(*fixture.convert_pulses(before, fixture.add_sample()))


def test_large_change_is_accepted_once_it_is_confirmed(fixture):
    amplified = INSTRUMENT.with_drift(gain=10)
    fixture.add_reference()
    before = fixture.add_sample()
    with pytest.raises(InputError, match="measure it again"):
        fixture.add_reference(amplified)
    assert "refused" in fixture.references.check_staleness(
        fixture.add_sample(amplified), fixture.recipe, 12
    )
    fixture.add_reference(amplified)
    assert_same_spectra(*fixture.convert_pulses(before, fixture.add_sample(amplified)))


def test_old_reference_is_stale_for_pulses_but_not_for_spectra(fixture):
    fixture.add_reference()
    fresh, late = fixture.add_sample(time=11 * HOUR), fixture.add_sample(time=13 * HOUR)
    spectrum = fixture.add_scan(fixture.convert_pulses(late)[0].values, time=13 * HOUR)
    reasons = [
        fixture.references.check_staleness(s, fixture.recipe, 12) for s in (fresh, late, spectrum)
    ]
    assert [bool(reason) for reason in reasons] == [False, True, False]
    assert fixture.convert_pulses(spectrum)[0] is spectrum


@pytest.mark.parametrize(
    ("drift", "after_h", "validity_h"),
    [
        ({"delay_ps": 0.2}, 4, 1),
        ({"delay_ps": -0.2}, 4, 1),
        ({"gain": np.exp(-0.1)}, 4, 2),
        ({"delay_ps": 0.2}, 0, 1 / 6),
        ({"delay_ps": 0.04}, 4, 12),
    ],
)
def test_reference_validity_follows_the_last_drift_rate(fixture, drift, after_h, validity_h):
    def is_stale(hours):
        return bool(
            fixture.references.check_staleness(
                fixture.add_sample(time=hours * HOUR), fixture.recipe, 12
            )
        )

    drifted = INSTRUMENT.with_drift(**drift)
    fixture.add_reference()
    fixture.add_reference(drifted, time=after_h * HOUR)
    fixture.restore_snapshot()
    assert not is_stale(after_h + 0.95 * validity_h) and is_stale(after_h + 1.05 * validity_h)
    fixture.add_reference(drifted, time=20 * HOUR)
    assert not is_stale(31)


def test_pulse_time_axis_is_accepted_in_any_unit(fixture):
    fixture.add_reference()
    times = fixture.recipe.time_ps
    axes = [{}, {"axis": times}, {"axis": times * 1e-12}, {"axis": times * 1e3, "axis_unit": "fs"}]
    assert_same_spectra(*fixture.convert_pulses(*(fixture.add_sample(**axis) for axis in axes)))


def test_monitor_reports_accepted_refused_and_drifted_references(fixture):
    table = measure_slabs(ThzInstrument(), draw_slabs(fixture.rng, 20), fixture.rng)
    harness = MonitorHarness(calibd.fit(table, "material"), initial_scans=0)

    def send_reference(signal):
        harness.events.clear()
        (result,) = harness.feed_spectra(signal[None], reference=True)
        return result.status, harness.event_types

    signal = INSTRUMENT.measure_pulse(fixture.rng).signal
    accepted = EventType.REFERENCE_ACCEPTED
    assert send_reference(signal) == (Status.CHECK, [accepted])
    assert send_reference(0 * signal) == (Status.FAILURE, [EventType.REFERENCE_REFUSED])
    assert "the previous reference stays" in harness.events[0].message
    assert send_reference(0.8 * signal) == (Status.CHECK, [accepted, EventType.DRIFT_DETECTED])
