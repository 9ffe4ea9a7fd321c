"""The refit from lab values: a bias first, and more parameters only if the values support them."""

import numpy as np
import pytest

from calibd.messages.inbound import Lab
from calibd.messages.kinds import Action, DriftCause, EventType, RefitKind
from calibd.sim import faults
from tests.support.monitor_harness import (
    LAMP_CHANGE,
    MonitorHarness,
    get_fault_free_rmsep,
    get_moisture,
    get_statuses,
)
from tests.support.transfer_fixture import TARGETS, get_transferred_model


def test_bias_correction_of_one_target_does_not_change_the_other():
    harness = MonitorHarness()
    harness.send_lab_values(6, 0.3)
    assert "a bias for moisture" in harness.get_events(EventType.MODEL_ACTIVATED)[0].message
    before = get_transferred_model().predict(harness.scans)
    after = harness.get_active_model().predict(harness.scans)
    np.testing.assert_allclose(after["protein"], before["protein"])


def test_slope_is_corrected_from_enough_values():
    harness = MonitorHarness(autocorrelation=0.5)
    for _ in range(40):
        sample_id, moisture = harness.draw_lab_sample(5)
        harness.send_lab_value(sample_id, 10 + 1.3 * (moisture - 10))
    adjusted = get_moisture(harness.run_process(100))
    original = get_transferred_model().predict(harness.scans)["moisture"]
    assert abs(np.polyfit(original, adjusted, 1)[0] - 1.3) < 0.05


def test_constant_lab_values_do_not_flatten_the_predictions():
    harness = MonitorHarness(autocorrelation=0.5)
    for _ in range(40):
        harness.send_lab_value(harness.draw_lab_sample(5)[0], 10.0)
    assert harness.get_residuals().std() < 1.2 * get_fault_free_rmsep()
    assert harness.get_rmsep() < 1.5 * get_fault_free_rmsep()


def test_gain_fault_is_corrected_by_lab_values():
    harness = MonitorHarness()
    harness.inject_fault(faults.scale_gain(1.04), 20)
    faulty_rmsep = harness.get_rmsep()
    harness.send_lab_values(25)
    assert harness.get_rmsep() < get_transferred_model().interval.error[0] < faulty_rmsep / 5


def test_lab_values_of_every_target_extend_the_domain():
    harness = MonitorHarness()
    harness.inject_fault(faults.change_lamp(0.01), 200)
    for count in range(24):
        assert count > 6 or harness.get_active_model() is get_transferred_model()
        sample_id, _ = harness.draw_lab_sample()
        values = dict(zip(TARGETS, harness.samples.values[0], strict=False))
        harness.handle_input(Lab(sample=sample_id, values=values))
    results = harness.run_process(100)
    assert get_statuses(results) <= {"normal", "maintenance"}
    is_covered = [
        result.fields["moisture_low"] < moisture < result.fields["moisture_high"]
        for result, moisture in zip(results, harness.samples.values[:, 0], strict=True)
    ]
    assert np.mean(is_covered) > 0.85


def test_lab_values_of_one_target_do_not_extend_the_domain():
    harness = MonitorHarness()
    harness.inject_fault(LAMP_CHANGE, 200)
    harness.send_lab_values(15)
    assert get_statuses(harness.run_process(5)) == {"out_of_spec"}
    assert "Scan standards" in harness.summary.advice
    started = harness.get_events(EventType.REFIT_STARTED)
    assert not any("lab values" in event.message for event in started)


def test_large_bias_without_spectral_drift_needs_approval():
    harness = MonitorHarness()
    harness.send_lab_values(6, 3.0)
    assert "max_lab_bias_sd" in harness.get_events(EventType.APPROVAL_NEEDED)[0].message
    assert harness.get_active_model() is get_transferred_model()


def test_commanded_refit_from_too_few_values_is_rejected():
    harness = MonitorHarness()
    harness.send_lab_values(3, 0.3)
    harness.send_command(Action.REFIT, kind=RefitKind.LAB)
    assert "too few" in harness.get_events(EventType.REFIT_REJECTED)[0].message


@pytest.mark.parametrize("bias", [1.2, -1.2])
def test_bias_correction_is_not_detected_as_a_process_shift(bias):
    harness = MonitorHarness()
    harness.send_lab_values(8, bias)
    assert harness.get_events(EventType.MODEL_ACTIVATED)
    harness.run_process(1500, batch=100)
    assert DriftCause.PROCESS not in [event.cause for event in harness.events]
    harness.process.shift_sd = 3.0
    harness.run_process(1000, batch=100)
    assert DriftCause.PROCESS in [event.cause for event in harness.events]
