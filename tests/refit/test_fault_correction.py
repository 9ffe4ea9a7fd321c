"""The refit from process scans alone: which changes it corrects, and which it preserves."""

import numpy as np
import pytest

from calibd.drift.fault_basis import build_correction_step
from calibd.messages.kinds import Action, EventType, RefitKind
from calibd.sim import faults
from calibd.spectra.axis import Axis
from tests.support.monitor_harness import (
    AXIS_SHIFT,
    LAMP_CHANGE,
    MOISTURE_SD,
    MonitorHarness,
    get_fault_free_rmsep,
    get_moisture,
)
from tests.support.transfer_fixture import get_transferred_model

AXIS_NM = np.linspace(1100, 2498, 120)
CORRECTABLE_FAULTS = {
    "shift up": [AXIS_SHIFT],
    "shift down": [faults.shift_axis(-0.9)],
    "stretch": [faults.shift_axis(0.2, 0.5)],
    "baseline": [faults.add_baseline(0.02, -0.01, 0.03)],
    "bandwidth": [faults.broaden_bands(0.5)],
    "shift and baseline": [AXIS_SHIFT, faults.add_baseline(curve=-0.02)],
}


@pytest.mark.parametrize("fault_name", CORRECTABLE_FAULTS)
@pytest.mark.parametrize("autocorrelation", [0.9, 1.0])
def test_physical_fault_is_corrected_without_standards(fault_name, autocorrelation):
    harness = MonitorHarness(autocorrelation=autocorrelation)
    harness.instrument.faults += CORRECTABLE_FAULTS[fault_name]
    assert harness.get_rmsep() > 1.5 * get_fault_free_rmsep()
    results = harness.run_process(300)
    assert harness.get_rmsep() < 1.2 * get_fault_free_rmsep()
    assert results[-1].provisional
    assert EventType.STANDARDS_NEEDED not in harness.event_types


def test_event_reports_the_shift_in_axis_units():
    harness = MonitorHarness()
    harness.inject_fault(AXIS_SHIFT)
    message = harness.get_events(EventType.MODEL_ACTIVATED)[0].message
    shift, unit, *_ = message.split("axis shift of ")[1].split()
    assert float(shift) == pytest.approx(0.5 * (AXIS_NM[1] - AXIS_NM[0]), rel=0.03)
    assert unit.startswith("nm")


@pytest.mark.parametrize("shift_sd", [1.0, -2.0])
@pytest.mark.parametrize("fault_name", ["shift up", "baseline"])
def test_simultaneous_process_shift_is_preserved(shift_sd, fault_name):
    harness = MonitorHarness()
    harness.process.shift_sd = shift_sd
    harness.inject_fault(*CORRECTABLE_FAULTS[fault_name])
    bias = np.mean(get_moisture(harness.run_process(100)) - harness.samples.values[:, 0])
    assert harness.get_events(EventType.MODEL_ACTIVATED)
    assert abs(bias) < 0.05 * abs(shift_sd) * MOISTURE_SD


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(LAMP_CHANGE, id="lamp"),
        pytest.param(faults.shift_band(AXIS_NM, 1935, 45, 3.0), id="warm water"),
        pytest.param(faults.shift_band(AXIS_NM, 1450, 60, -3.0), id="cold water"),
    ],
)
@pytest.mark.parametrize("autocorrelation", [0.9, 1.0])
def test_change_outside_the_fault_basis_requests_standards_by_id(change, autocorrelation):
    harness = MonitorHarness(autocorrelation=autocorrelation)
    harness.inject_fault(change)
    assert harness.get_active_model() is get_transferred_model()
    assert harness.get_events(EventType.REFIT_REJECTED)
    (event,) = harness.get_events(EventType.STANDARDS_NEEDED)
    assert all(name in event.message for name in get_transferred_model().standards.ids)
    assert harness.summary.advice == event.message


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(faults.scale_gain(1.0), id="none"),
        pytest.param(faults.scale_gain(1.05, 0.01), id="scatter"),
        pytest.param(faults.shift_band(AXIS_NM, 1935, 45, 0.3), id="water"),
    ],
)
@pytest.mark.parametrize("shift_sd", [0.0, 3.0])
def test_command_does_not_bypass_the_acceptance_tests(change, shift_sd):
    harness = MonitorHarness()
    harness.process.shift_sd = shift_sd
    harness.inject_fault(change, 150)
    harness.send_command(Action.REFIT, kind=RefitKind.FAULT_CORRECTION)
    assert harness.get_active_model() is get_transferred_model()
    assert harness.get_events(EventType.REFIT_REJECTED)


@pytest.mark.parametrize(("gain", "is_corrected"), [(1.0, True), (1.025, False)])
def test_offset_with_a_gain_change_is_treated_as_scatter(gain, is_corrected):
    harness = MonitorHarness()
    harness.instrument.faults.append(faults.scale_gain(gain))
    harness.inject_fault(faults.add_baseline(0.2))
    assert bool(harness.get_events(EventType.MODEL_ACTIVATED)) == is_corrected
    assert bool(harness.get_events(EventType.STANDARDS_NEEDED)) != is_corrected


def test_refit_from_too_few_scans_is_rejected():
    harness = MonitorHarness()
    harness.inject_fault(AXIS_SHIFT, 15)
    harness.send_command(Action.REFIT, kind=RefitKind.FAULT_CORRECTION)
    assert "too few" in harness.get_events(EventType.REFIT_REJECTED)[0].message


def test_outlier_scans_are_excluded_from_the_fit():
    harness = MonitorHarness()
    harness.instrument.faults.append(AXIS_SHIFT)
    for _ in range(40):
        harness.run_process(7)
        harness.feed_spectra(harness.scans[:1, ::-1])
    assert harness.get_rmsep() < 1.2 * get_fault_free_rmsep()


def test_correction_does_not_interpolate_across_a_detector_join():
    axis, channels = Axis(AXIS_NM, "nm", (60,)), np.arange(120)
    expected, shifted = (np.sin((channels - shift) / 9) + (channels >= 60) for shift in (0, 0.4))
    step = build_correction_step(np.array([0, 0, 0, 0.4, 0, 0]), expected, axis)
    np.testing.assert_allclose(step(shifted[None])[0], expected, atol=1e-4)
