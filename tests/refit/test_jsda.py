"""The JSDA refit, which runs only on command."""

from calibd.messages.kinds import Action, EventType, RefitKind
from tests.support.monitor_harness import LAMP_CHANGE, MonitorHarness, get_fault_free_rmsep
from tests.support.transfer_fixture import get_transferred_model


def test_jsda_is_never_selected_automatically_and_is_provisional_until_standards():
    harness = MonitorHarness(autocorrelation=0.0)
    harness.inject_fault(LAMP_CHANGE, 200)
    faulty_rmsep = harness.get_rmsep()
    harness.send_command(Action.REFIT)
    assert harness.get_active_model() is get_transferred_model()

    harness.send_command(Action.REFIT, kind=RefitKind.JSDA, actor="shift B", reason="same silo")
    assert "same silo" in harness.get_events(EventType.MODEL_ACTIVATED)[0].message
    assert harness.get_rmsep() < faulty_rmsep / 2
    assert harness.run_process(1)[0].provisional

    harness.scan_standards()
    assert harness.get_rmsep() < 1.5 * get_fault_free_rmsep()
    assert not harness.run_process(1)[0].provisional


def test_jsda_is_rejected_for_scans_of_a_single_sample():
    harness = MonitorHarness(autocorrelation=1.0)
    harness.send_command(Action.REFIT, kind=RefitKind.JSDA)
    assert "vary only" in harness.get_events(EventType.REFIT_REJECTED)[0].message
