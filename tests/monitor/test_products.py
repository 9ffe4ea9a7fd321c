"""Several products on one instrument, and the line's context."""

import pytest

from calibd.messages.inbound import Context
from calibd.messages.kinds import Action, EventType
from tests.support.monitor_harness import (
    AXIS_SHIFT,
    LAMP_CHANGE,
    MonitorHarness,
    get_fault_free_rmsep,
    get_statuses,
)
from tests.support.transfer_fixture import get_transferred_model


@pytest.fixture
def harness():
    harness = MonitorHarness(
        {"a": get_transferred_model(), "b": get_transferred_model("auto", 15)}, initial_scans=0
    )
    for product in "ba":
        harness.run_process(150, product=product)
    harness.events.clear()
    return harness


def test_product_of_the_scan_overrides_that_of_the_context(harness):
    a, b = harness.get_active_model("a").id, harness.get_active_model("b").id
    harness.handle_input(Context(product="b"))
    results = harness.run_process(1) + harness.run_process(1, product="a")
    assert [(result.product, result.model) for result in results] == [("b", b), ("a", a)]


@pytest.mark.parametrize("product", ["c", ""])
def test_unknown_product_fails_without_a_fallback(harness, product):
    (result,) = harness.run_process(1, product=product)
    assert get_statuses([result]) == {"failure"} and "a, b" in result.reason
    assert (result.model, result.fields["moisture"]) == ("", None)


def test_command_must_name_its_product(harness):
    assert "name a product" in harness.send_command(Action.REFIT).message
    assert "no product 'c'" in harness.send_command(Action.ROLLBACK, product="c").message


def test_scans_of_a_stopped_line_are_not_evidence():
    harness = MonitorHarness()
    harness.handle_input(Context(running=False))
    assert get_statuses(harness.inject_fault(LAMP_CHANGE)) == {"check"}
    harness.handle_input(Context(running=True))
    harness.run_process(10)
    harness.instrument.faults.clear()
    assert get_statuses(harness.run_process(20)) == {"normal"} and harness.events == []


def test_scans_after_a_changeover_are_not_evidence():
    harness = MonitorHarness(
        {"a": get_transferred_model(), "b": get_transferred_model()},
        initial_scans=0,
        changeover_scans=40,
    )
    harness.run_process(150, product="a")
    harness.inject_fault(AXIS_SHIFT, 40, product="b")
    assert EventType.DRIFT_DETECTED not in harness.event_types
    harness.run_process(20, product="b")
    assert EventType.DRIFT_DETECTED in harness.event_types


def test_alternating_products_are_monitored(harness):
    harness.instrument.faults.append(AXIS_SHIFT)
    for product in "ab" * 40:
        harness.run_process(1, product=product)
    assert {event.product for event in harness.get_events(EventType.DRIFT_DETECTED)} == {"a", "b"}


def test_lab_bias_is_corrected_for_its_own_product_only(harness):
    untouched = harness.get_active_model("b")
    harness.send_lab_values(8, 0.3, product="a")
    assert harness.get_residuals("a").mean() > 0.25 and harness.get_active_model("b") is untouched


def test_fault_correction_is_shared_with_other_products(harness):
    harness.inject_fault(AXIS_SHIFT, product="a")
    assert harness.get_rmsep("b") < 1.2 * get_fault_free_rmsep()
    assert get_statuses(harness.run_process(50, product="b")) == {"normal"}


def test_alarm_of_one_product_sets_a_warning_on_the_others(harness):
    harness.inject_fault(AXIS_SHIFT, 20, product="a")
    harness.instrument.faults.clear()
    results = harness.run_process(60, product="b")
    assert get_statuses(results[:20]) == {"maintenance"} and get_statuses(results[-10:]) == {
        "normal"
    }


def test_one_set_of_standards_refits_every_product(harness):
    harness.inject_fault(LAMP_CHANGE, 200, product="a")
    harness.handle_input(Context(product="a"))
    harness.scan_standards()
    assert max(harness.get_rmsep("a"), harness.get_rmsep("b")) < 1.5 * get_fault_free_rmsep()
