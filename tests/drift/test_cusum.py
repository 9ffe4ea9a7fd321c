"""Drift detection on process scans: detection delay, reported cause, and false alarms."""

import numpy as np
import pytest

import calibd
from calibd.messages.kinds import DriftCause, EventType
from calibd.monitor.lifecycle import LifecycleStage
from calibd.monitor.settings import Policy
from calibd.sim import faults
from calibd.sim.instrument import SimulatedInstrument
from tests.support.monitor_harness import (
    AXIS_SHIFT,
    LAMP_CHANGE,
    MOISTURE_SD,
    MonitorHarness,
    get_moisture,
    get_statuses,
)
from tests.support.transfer_fixture import (
    get_transfer_fixture,
    get_transferred_model,
    replace_column,
    replace_values,
)


@pytest.mark.parametrize("autocorrelation", [0.0, 0.9, 0.999, 1.0])
def test_in_control_process_raises_no_alarm(autocorrelation):
    harness = MonitorHarness(initial_scans=0, autocorrelation=autocorrelation)
    results = harness.run_process(5000, batch=500)
    assert harness.events[1:] == [] and harness.summary.stage is LifecycleStage.WATCHING
    assert np.isfinite(get_moisture(results)).mean() > 0.999


@pytest.mark.parametrize(
    ("method", "count"),
    [("auto", 3), ("auto", 5), ("auto", 30), ("offset", 1), ("pds", 10), ("ds", 15), ("jsda", 30)],
)
def test_transfer_error_is_not_reported_as_drift(method, count):
    harness = MonitorHarness(get_transferred_model(method, count), initial_scans=0)
    harness.run_process(1500, batch=100)
    assert harness.event_types == [EventType.MODEL_LOADED]


def test_primary_model_is_reported_as_untransferred():
    assert (
        EventType.UNTRANSFERRED_MODEL
        in MonitorHarness(get_transfer_fixture().model, initial_scans=0).event_types
    )


FAULTS = {
    "shift": lambda sign: faults.shift_axis(0.3 * sign),
    "stretch": lambda sign: faults.shift_axis(0, 0.5 * sign),
    "baseline": lambda sign: faults.add_baseline(curve=0.01 * sign),
    "lamp": lambda sign: faults.change_lamp(0.01 * sign),
}


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("autocorrelation", [0.0, 0.9, 1.0])
def test_fault_is_detected_within_twenty_scans_in_either_direction(kind, autocorrelation):
    delays = []
    for sign in (1, -1):
        harness = MonitorHarness(autocorrelation=autocorrelation)
        start = harness.now
        results = harness.inject_fault(FAULTS[kind](sign), 20)
        (alarm,) = harness.get_events(EventType.DRIFT_DETECTED)
        delays.append(alarm.time - start)
        assert "normal" not in get_statuses(results[-5:])
        # Only a change of sample rules out the material as the cause.
        assert alarm.cause is DriftCause.INSTRUMENT or (kind, autocorrelation) == ("lamp", 1.0)
        assert (
            harness.summary.stage is LifecycleStage.GATHERING_EVIDENCE
            and harness.summary.epoch == 1
        )
    assert abs(delays[0] - delays[1]) <= 2


def test_values_are_withheld_while_drift_exceeds_the_interval():
    harness = MonitorHarness(policy=Policy.LOCKED)
    results = harness.inject_fault(AXIS_SHIFT, 100)
    assert harness.get_rmsep() > 2 * get_transferred_model().interval.error[0]
    assert get_statuses(results) == {"out_of_spec"}


def test_transient_fault_clears_without_a_refit():
    harness = MonitorHarness()
    harness.inject_fault(AXIS_SHIFT, 20)
    harness.instrument.faults.clear()
    results = harness.run_process(60)
    assert harness.event_types == [
        EventType.DRIFT_DETECTED,
        EventType.GATHERING_EVIDENCE,
        EventType.DRIFT_CLEARED,
    ]
    assert get_statuses(results[-20:]) == {"normal"} and harness.summary.advice == ""


def test_single_atypical_sample_raises_no_alarm():
    harness = MonitorHarness()
    harness.feed_spectra(
        harness.instrument.scan(
            LAMP_CHANGE(harness.process.draw_samples(1).spectra).repeat(30, axis=0)
        )
    )
    harness.run_process(60)
    assert harness.events == []


def test_slow_drift_is_not_absorbed_by_phase_one():
    harness = MonitorHarness(initial_scans=0, policy=Policy.LOCKED)
    for step in range(100):
        harness.instrument.faults[:] = [faults.shift_axis(0.002 * step)]
        harness.run_process(40, batch=40)
    assert (
        harness.get_events(EventType.DRIFT_DETECTED)
        and harness.summary.stage is LifecycleStage.DRIFT_DETECTED
    )


@pytest.mark.parametrize("shift_sd", [2.5, -2.5])
def test_process_shift_is_reported_and_not_corrected(shift_sd):
    harness = MonitorHarness()
    harness.process.shift_sd = shift_sd
    published = get_moisture(harness.run_process(600))
    assert np.mean(published - harness.samples.values[:, 0]) == pytest.approx(
        0, abs=0.05 * MOISTURE_SD
    )
    assert [(event.type, event.cause) for event in harness.events] == [
        (EventType.DRIFT_DETECTED, DriftCause.PROCESS)
    ]
    assert "moisture has moved" in harness.summary.advice
    harness.process.shift_sd = 0.0
    harness.run_process(1500)
    assert harness.event_types[1:] == [EventType.DRIFT_CLEARED]


@pytest.mark.parametrize(("spectrum_scale", "target_scale"), [(1000, 1e-6), (1, 1e6)])
def test_detection_is_invariant_to_the_scale_of_spectra_and_targets(spectrum_scale, target_scale):
    def run_scenario(spectrum_scale, target_scale):
        table = get_transfer_fixture().calibration
        table = replace_column(table, "moisture", table.get_numbers("moisture") * target_scale)
        harness = MonitorHarness(
            calibd.fit(replace_values(table, table.values * spectrum_scale), "moisture"),
            initial_scans=0,
        )
        primary, results = SimulatedInstrument(), []
        for fault in (faults.scale_gain(1.0), AXIS_SHIFT):
            results += harness.feed_spectra(
                fault(primary.scan(harness.process.draw_samples(200).spectra)) * spectrum_scale
            )
        return [(event.type, event.time) for event in harness.events], get_moisture(
            results
        ) / target_scale

    (events, values), (scaled_events, scaled) = (
        run_scenario(1, 1),
        run_scenario(spectrum_scale, target_scale),
    )
    assert events == scaled_events and events[-1][0] == EventType.MODEL_ACTIVATED
    np.testing.assert_allclose(scaled, values, rtol=1e-6)


def test_phase_one_on_an_atypical_lot_raises_no_alarm_on_typical_samples(data):
    tablets = calibd.read_spectra(data / "tablet" / "instrument1.csv")
    calibration = [row for row, name in enumerate(tablets.ids) if name.startswith("cal")]
    harness = MonitorHarness(calibd.fit(tablets.take(calibration), "assay"), initial_scans=0)
    harness.feed_spectra(np.delete(tablets.values, calibration, axis=0))
    assert EventType.DRIFT_DETECTED not in harness.event_types
