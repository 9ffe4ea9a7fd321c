"""Lab values: matching by id or time, duplicates, corrections, outliers and ambiguity."""

import numpy as np
import pytest

from calibd.messages.inbound import Lab
from calibd.messages.kinds import Action, DriftCause, EventType
from calibd.monitor.lab_validation import check_bias_slope_sep
from calibd.monitor.settings import Policy
from tests.support.monitor_harness import AXIS_SHIFT, MonitorHarness, get_statuses
from tests.support.transfer_fixture import get_transferred_model

BIAS = 0.3


@pytest.fixture
def harness():
    return MonitorHarness()


def send_timed_value(harness, time, value=10.0):
    return harness.handle_input(Lab(time=time, values={"moisture": value}))


def test_late_lab_value_is_matched_by_sample_id(harness):
    name, truth = harness.draw_lab_sample()
    seq, predicted = harness.seq, get_transferred_model().predict(harness.scans)["moisture"][0]
    harness.run_process(100, period_s=3600)
    assert f"matched to scan {seq}" in harness.send_lab_value(name, truth).message
    assert harness.summary.products[""].lab_residual["moisture"] == pytest.approx(predicted - truth)


@pytest.mark.parametrize("delay_s", [0, 1800])
def test_lab_value_is_matched_by_time(delay_s):
    harness = MonitorHarness(lab_delay_s=delay_s)
    harness.run_process(5, period_s=600)
    seq, time = harness.seq, harness.now
    harness.run_process(20, period_s=600)
    assert f"matched to scan {seq}" in send_timed_value(harness, time + delay_s + 20).message
    assert not send_timed_value(harness, time + delay_s + 300).ok
    assert "no scan" in harness.get_events(EventType.LAB_UNUSED)[0].message


def test_early_lab_value_is_pending_until_its_scan_arrives(harness):
    assert "waits" in harness.send_lab_value("lab1", 10.0).message
    harness.draw_lab_sample()
    predicted = get_transferred_model().predict(harness.scans)["moisture"][0]
    assert harness.summary.products[""].lab_residual["moisture"] == pytest.approx(predicted - 10)


def test_duplicate_lab_value_counts_once(harness):
    name, truth = harness.draw_lab_sample()
    replies = [harness.send_lab_value(name, truth + BIAS) for _ in range(10)]
    assert all("nothing new" in reply.message for reply in replies[1:]) and harness.events == []


def test_missing_lab_value_is_not_treated_as_zero(harness):
    for _ in range(8):
        harness.send_lab_value(harness.draw_lab_sample()[0], None)
    assert harness.summary.products[""].lab_bias == {} and harness.events == []


def test_lab_value_without_a_target_or_a_sample_is_refused(harness):
    name, _ = harness.draw_lab_sample()
    assert (
        "moisture, protein" in harness.handle_input(Lab(sample=name, values={"fat": 1.0})).message
    )
    assert not harness.handle_input(Lab(values={"moisture": 1.0})).ok
    assert "matched" in harness.handle_input(Lab(sample=name, values={"Moisture": 10.0})).message


def test_sample_id_reused_on_another_day_is_ambiguous(harness):
    harness.run_process(1, sample="7")
    harness.run_process(1, sample="7", period_s=86_400)
    assert not harness.send_lab_value("7", 10.0).ok
    assert (
        harness.event_types == [EventType.LAB_AMBIGUOUS]
        and harness.summary.products[""].lab_bias == {}
    )


def test_time_between_two_samples_is_ambiguous(harness):
    harness.run_process(1, sample="a")
    harness.run_process(1, sample="b")
    assert not send_timed_value(harness, harness.now - 0.5).ok and harness.event_types == [
        EventType.LAB_AMBIGUOUS
    ]


def test_time_among_inhomogeneous_scans_is_ambiguous(harness):
    assert not send_timed_value(harness, harness.now - 70.5).ok and harness.event_types == [
        EventType.LAB_AMBIGUOUS
    ]


def test_agreeing_lab_values_raise_no_event(harness):
    harness.send_lab_values(30)
    assert harness.events == []


@pytest.mark.parametrize("index", [0, 3, 9])
@pytest.mark.parametrize("factor", [10, 0.1, 1.1])
def test_single_lab_outlier_causes_no_refit(harness, index, factor):
    harness.send_lab_values(index)
    name, truth = harness.draw_lab_sample()
    harness.send_lab_value(name, truth * factor)
    harness.send_lab_values(10 - index)
    assert (
        set(harness.event_types) <= {EventType.LAB_OUTLIER}
        and harness.get_active_model() is get_transferred_model()
    )
    assert harness.event_types or (factor == 1.1 and index < 4)
    assert abs(harness.summary.products[""].lab_bias["moisture"]) < 0.05


@pytest.mark.parametrize("bias", [BIAS, -BIAS])
def test_bias_is_detected_and_corrected_once(harness, bias):
    before = harness.get_residuals().mean()
    harness.send_lab_values(20, bias)
    assert harness.event_types == [
        EventType.DRIFT_DETECTED,
        EventType.REFIT_STARTED,
        EventType.REFIT_VALIDATED,
        EventType.MODEL_ACTIVATED,
    ]
    assert harness.get_events(EventType.DRIFT_DETECTED)[0].cause is DriftCause.UNDETERMINED
    assert harness.get_residuals().mean() - before == pytest.approx(bias, abs=0.03)
    assert get_statuses(harness.run_process(10)) == {"normal"}


def test_late_lab_values_do_not_repeat_a_correction(harness):
    late = [harness.draw_lab_sample() for _ in range(8)]
    harness.send_lab_values(6, BIAS)
    corrected = harness.get_active_model()
    for name, truth in late:
        harness.send_lab_value(name, truth + BIAS)
    assert corrected is not get_transferred_model() and harness.get_active_model() is corrected


def test_corrected_lab_values_reopen_the_refit_that_used_them(harness):
    lab_samples = harness.send_lab_values(6, BIAS)
    assert harness.get_residuals().mean() > BIAS / 2
    for name, truth in lab_samples:
        harness.send_lab_value(name, truth)
    assert len(harness.get_events(EventType.LAB_CORRECTED)) == 6
    assert abs(harness.get_residuals().mean()) < 0.03


def test_bias_escalates_results_under_the_locked_policy():
    harness = MonitorHarness(policy=Policy.LOCKED)
    harness.send_lab_values(6, BIAS)
    (result,) = harness.run_process(1)
    assert get_statuses([result]) == {"out_of_spec"} and "against the lab" in result.reason


def test_agreeing_lab_value_confirms_a_provisional_correction(harness):
    assert harness.inject_fault(AXIS_SHIFT)[-1].provisional and "confirm" in harness.summary.advice
    harness.send_lab_values(1)
    assert (
        EventType.CORRECTION_CONFIRMED in harness.event_types
        and not harness.run_process(1)[0].provisional
    )


def test_disagreeing_lab_value_leaves_a_correction_provisional(harness):
    harness.inject_fault(AXIS_SHIFT)
    harness.send_lab_values(1, 1.0)
    assert harness.run_process(1)[0].provisional


def test_lab_values_from_before_a_service_are_unused():
    harness = MonitorHarness(warm_up_s=0)
    earlier = [harness.draw_lab_sample() for _ in range(8)]
    harness.send_command(Action.SERVICE_ON)
    harness.send_command(Action.SERVICE_OFF)
    assert not any(harness.send_lab_value(name, truth + BIAS).ok for name, truth in earlier)
    assert EventType.REFIT_STARTED not in harness.event_types


def test_bias_slope_and_sep_are_distinguished():
    rng = np.random.default_rng(0)
    truth, ones = np.tile([-1.0, 1.0], 20) * rng.uniform(0.5, 1.5, 40), np.ones(40)
    noise = rng.normal(0, 0.1, 40)

    def get_finding(predicted):
        finding = check_bias_slope_sep(predicted, truth, ones, 0.1)
        return finding and (finding.test, finding.size)

    assert get_finding(truth + noise) is None
    assert get_finding(truth + noise + 0.3) == ("bias", pytest.approx(0.3, abs=0.05))
    assert get_finding(1.25 * truth + noise) == ("slope", pytest.approx(0.8, abs=0.03))
    assert get_finding(truth + 2.5 * noise / noise.std() * 0.1)[0] == "SEP"


def test_false_positive_rate_of_the_lab_tests_is_low():
    rng = np.random.default_rng(1)
    truths, errors = rng.normal(0, 1, (1500, 30)), rng.normal(0, 0.1, (1500, 30))
    findings = [
        check_bias_slope_sep(t + e, t, np.ones(30), 0.1)
        for t, e in zip(truths, errors, strict=True)
    ]
    assert sum(finding is not None for finding in findings) <= 1
