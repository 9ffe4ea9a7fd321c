"""The model life cycle under each policy, and the commands that control it."""

import pytest

from calibd.messages.kinds import Action, EventType, RefitKind
from calibd.monitor.lifecycle import LifecycleStage
from calibd.monitor.monitor import Configured
from calibd.monitor.refits import RefitOutcome
from calibd.monitor.settings import MonitorSettings, Policy
from calibd.refit import run_refit
from calibd.sim import faults
from tests.support.monitor_harness import (
    AXIS_SHIFT,
    LAMP_CHANGE,
    MonitorHarness,
    get_fault_free_rmsep,
    get_statuses,
    is_mostly_normal,
)
from tests.support.transfer_fixture import get_transferred_model

REFIT_EVENTS = [
    EventType.DRIFT_DETECTED,
    EventType.GATHERING_EVIDENCE,
    EventType.REFIT_STARTED,
    EventType.REFIT_VALIDATED,
]


def test_each_stage_emits_an_event_and_activation_is_atomic():
    harness = MonitorHarness()
    results = harness.inject_fault(AXIS_SHIFT)
    assert harness.event_types == [*REFIT_EVENTS, EventType.MODEL_ACTIVATED]
    models = [result.model for result in results]
    change = models.index(harness.get_active_model().id)
    assert set(models[:change]) == {get_transferred_model().id} and len(set(models[change:])) == 1
    assert harness.get_active_model().provenance.parent == get_transferred_model().id
    assert is_mostly_normal(results[change:]) and harness.summary.stage is LifecycleStage.WATCHING


def test_approve_policy_runs_the_candidate_in_shadow_until_approval():
    harness = MonitorHarness(policy=Policy.APPROVE)
    results = harness.inject_fault(AXIS_SHIFT)
    assert harness.event_types == [*REFIT_EVENTS, EventType.APPROVAL_NEEDED]
    assert {result.model for result in results} == {get_transferred_model().id}
    waiting = harness.summary.products[""]
    assert (
        harness.summary.stage is LifecycleStage.AWAITING_APPROVAL
        and waiting.candidate in harness.summary.advice
    )
    assert waiting.shadow["scans"] > 50 and waiting.shadow["share_with_number"] == 1

    assert not harness.send_command(Action.APPROVE, model="0123456789ab").ok
    assert harness.send_command(Action.APPROVE, actor="shift B").ok
    assert harness.get_events(EventType.MODEL_ACTIVATED)[0].actor == "shift B"
    assert (
        harness.run_process(1)[0].model == waiting.candidate
        and harness.get_rmsep() < 1.2 * get_fault_free_rmsep()
    )
    assert not harness.send_command(Action.APPROVE).ok


def test_candidate_is_dropped_when_the_alarm_clears():
    harness = MonitorHarness(policy=Policy.APPROVE)
    harness.inject_fault(AXIS_SHIFT)
    harness.instrument.faults.clear()
    harness.run_process(60)
    assert (
        not harness.send_command(Action.APPROVE).ok
        and harness.summary.stage is LifecycleStage.WATCHING
    )


def test_locked_policy_raises_alarms_without_refits():
    harness = MonitorHarness(policy=Policy.LOCKED)
    harness.inject_fault(AXIS_SHIFT)
    harness.scan_standards()
    harness.send_lab_values(10)
    assert "locked" in harness.send_command(Action.REFIT).message
    assert (
        "locked"
        in harness.send_command(Action.DEPLOY, model=get_transferred_model("pds").id).message
    )
    assert (
        set(harness.event_types) == {EventType.DRIFT_DETECTED}
        and harness.get_active_model() is get_transferred_model()
    )
    assert "policy allows no refit" in harness.summary.advice


def test_unlocking_the_policy_refits_for_the_current_alarm():
    harness = MonitorHarness(policy=Policy.LOCKED)
    harness.inject_fault(AXIS_SHIFT, 600)
    harness.handle_input(Configured({"": get_transferred_model().id}, MonitorSettings()))
    harness.run_process(10)
    assert harness.get_rmsep() < 1.2 * get_fault_free_rmsep()


def test_refit_after_a_rollback_needs_approval():
    harness = MonitorHarness()
    assert "is the first" in harness.send_command(Action.ROLLBACK).message
    harness.inject_fault(AXIS_SHIFT)
    assert harness.send_command(Action.ROLLBACK).ok
    assert {result.model for result in harness.run_process(300)} == {get_transferred_model().id}
    assert "rolled back" in harness.get_events(EventType.APPROVAL_NEEDED)[0].message


def test_rollback_restores_any_earlier_model():
    harness = MonitorHarness()
    harness.inject_fault(AXIS_SHIFT)
    first = harness.get_active_model().id
    harness.inject_fault(AXIS_SHIFT)
    harness.inject_fault(AXIS_SHIFT)
    assert first in harness.send_command(Action.ROLLBACK, model="0123456789ab").message
    assert (
        harness.send_command(Action.ROLLBACK, model=first).ok
        and harness.run_process(1)[0].model == first
    )
    assert (
        harness.send_command(Action.ROLLBACK).ok
        and harness.get_active_model() is get_transferred_model()
    )


def test_corrections_are_measured_from_the_commissioned_model():
    harness = MonitorHarness()
    for total in (0.4, 0.8, 0.3):
        harness.instrument.faults[:] = [faults.shift_axis(total)]
        harness.run_process(300)
        assert (
            len(harness.get_active_model().correction) == 1
            and harness.get_rmsep() < 1.2 * get_fault_free_rmsep()
        )
    harness.instrument.faults.clear()
    harness.run_process(300)
    assert harness.get_active_model().correction == () and not harness.run_process(1)[0].provisional


@pytest.mark.parametrize(
    ("cap", "reason"),
    [
        ({"max_shift": 0.002}, "max_shift"),
        ({"max_correction_sd": 0.01}, "max_correction_sd"),
        ({"max_refits_per_day": 0}, "within a day"),
    ],
)
def test_refit_beyond_a_cap_needs_approval(cap, reason):
    harness = MonitorHarness(**cap)
    harness.inject_fault(AXIS_SHIFT)
    assert (
        reason in harness.get_events(EventType.APPROVAL_NEEDED)[0].message
        and harness.get_active_model() is get_transferred_model()
    )


def test_daily_cap_expires_after_a_day():
    harness = MonitorHarness(max_refits_per_day=1)
    harness.inject_fault(AXIS_SHIFT)
    harness.now += 86_400
    harness.inject_fault(faults.shift_axis(0.3))
    assert len(harness.get_events(EventType.MODEL_ACTIVATED)) == 2
    harness.inject_fault(faults.shift_axis(-0.4))
    assert len(harness.get_events(EventType.MODEL_ACTIVATED)) == 2 and harness.get_events(
        EventType.APPROVAL_NEEDED
    )


def test_capped_correction_is_refitted_and_activated_the_next_day():
    harness = MonitorHarness(max_refits_per_day=1)
    harness.inject_fault(AXIS_SHIFT)
    harness.inject_fault(faults.shift_axis(0.3))
    assert harness.summary.stage is LifecycleStage.AWAITING_APPROVAL
    harness.now += 86_400
    harness.inject_fault(faults.shift_axis(0.3), 2000, batch=100)
    assert (
        harness.summary.stage is LifecycleStage.WATCHING
        and harness.get_rmsep() < 1.2 * get_fault_free_rmsep()
    )


def test_crashed_refit_is_retried_a_limited_number_of_times():
    harness = MonitorHarness()
    harness.auto_refit = False
    harness.inject_fault(AXIS_SHIFT)
    crashes = 0
    while (refit_id := harness.monitor.pending_refit_id) and crashes < 10:
        harness.handle_input(RefitOutcome(refit_id=refit_id, message="the worker died"))
        crashes += 1
    assert crashes == 3 and harness.run_process(1)[0].model == get_transferred_model().id
    harness.auto_refit = True
    harness.run_process(1000, batch=100)
    assert harness.get_rmsep() < 1.2 * get_fault_free_rmsep()


def test_service_cancels_a_running_refit():
    harness = MonitorHarness()
    harness.auto_refit = False
    harness.inject_fault(AXIS_SHIFT)
    outcome, candidate = run_refit(harness.monitor.build_refit_request())
    harness.archive.models[candidate.id] = candidate
    harness.send_command(Action.SERVICE_ON)
    assert (
        not harness.handle_input(outcome).ok
        and harness.get_active_model() is get_transferred_model()
    )


def test_service_and_warm_up_scans_are_check_and_not_evidence():
    harness = MonitorHarness(warm_up_s=100)
    harness.send_command(Action.SERVICE_ON)
    during = harness.inject_fault(AXIS_SHIFT, 200)
    assert not harness.send_command(Action.REFIT).ok
    harness.send_command(Action.SERVICE_OFF)
    warming = harness.run_process(99)
    assert get_statuses(during + warming) == {"check"} and "warm-up" in harness.summary.advice
    assert {result.fields["moisture"] for result in during + warming} == {None}
    harness.instrument.faults.clear()
    assert get_statuses(harness.run_process(50)) == {"normal"}
    assert (
        harness.event_types == [EventType.SERVICE_STARTED, EventType.SERVICE_ENDED]
        and harness.summary.epoch == 1
    )


def test_standards_from_before_a_service_are_discarded():
    harness = MonitorHarness(warm_up_s=0)
    harness.scan_standards(4)
    harness.send_command(Action.SERVICE_ON)
    harness.send_command(Action.SERVICE_OFF)
    harness.inject_fault(LAMP_CHANGE, 200)
    assert (
        harness.get_events(EventType.STANDARDS_NEEDED)
        and harness.get_active_model() is get_transferred_model()
    )
    harness.send_command(Action.REFIT, kind=RefitKind.STANDARDS)
    assert "no known standard" in harness.get_events(EventType.REFIT_REJECTED)[-1].message


def test_standards_scanned_during_the_warm_up_are_not_used():
    harness = MonitorHarness()
    harness.send_command(Action.SERVICE_ON)
    harness.send_command(Action.SERVICE_OFF)
    harness.instrument.faults.append(LAMP_CHANGE)
    assert all("warming up" in result.reason for result in harness.scan_standards())
    assert EventType.REFIT_STARTED not in harness.event_types


def test_measure_marks_the_next_readable_scan_only():
    harness = MonitorHarness()
    assert not harness.send_command(Action.MEASURE).ok
    harness.send_command(Action.MEASURE, standard="glass")
    assert "glass" in harness.summary.advice
    harness.feed_spectra(harness.scans[:1, :0], error="not JSON")
    marked, after = harness.run_process(2)
    assert get_statuses([marked]) == {"check"} and "glass" in marked.reason
    assert get_statuses([after]) == {"normal"}


def test_only_a_changed_configured_model_replaces_the_active_one():
    harness = MonitorHarness()
    harness.inject_fault(AXIS_SHIFT)
    refitted, other = harness.get_active_model(), get_transferred_model("pds")
    harness.handle_input(Configured({"": get_transferred_model().id}, MonitorSettings()))
    assert harness.get_active_model() is refitted
    harness.archive.models[other.id] = other
    harness.handle_input(Configured({"": other.id}, MonitorSettings()))
    assert harness.run_process(1)[0].model == other.id
    assert "new in the configuration" in harness.get_events(EventType.MODEL_ACTIVATED)[-1].message


def test_standard_that_begins_an_epoch_still_counts_towards_a_refit():
    harness = MonitorHarness()
    harness.scan_standards(2)
    harness.instrument.faults.append(LAMP_CHANGE)
    harness.scan_standard(2)
    assert harness.summary.epoch == 1 and EventType.REFIT_STARTED in harness.event_types
