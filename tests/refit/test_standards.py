"""The refit from transfer standards and from check standards, valid and invalid."""

import numpy as np
import pytest

import calibd
from calibd.messages.kinds import Action, EventType
from calibd.sim import faults
from calibd.sim.process import SimulatedProcess
from tests.support.monitor_harness import (
    AXIS_SHIFT,
    LAMP_CHANGE,
    MonitorHarness,
    get_fault_free_rmsep,
    get_statuses,
    is_mostly_normal,
)
from tests.support.transfer_fixture import (
    get_transfer_fixture,
    get_transferred_model,
    replace_values,
)


@pytest.fixture
def drifted():
    """A harness 200 scans after a lamp change, which only standards can correct."""
    harness = MonitorHarness()
    harness.inject_fault(LAMP_CHANGE, 200)
    return harness


def scan_check_standards(harness, spectra):
    results = [
        harness.feed_spectra(scan[None], standard=f"check{row}")[0]
        for row, scan in enumerate(harness.instrument.scan(spectra))
    ]
    harness.run_process(1)
    return results


def test_ten_standards_match_the_accuracy_of_an_offline_transfer(drifted):
    results = drifted.scan_standards()
    assert get_statuses(results) == {"check"}
    assert "is off by" in results[0].reason

    standards = get_transfer_fixture().get_standards(10)
    standards = replace_values(standards, LAMP_CHANGE(standards.values))
    offline = MonitorHarness(calibd.transfer_model(get_transfer_fixture().model, standards))
    offline.instrument.faults.append(LAMP_CHANGE)
    assert drifted.get_rmsep() < 1.2 * offline.get_rmsep()

    results = drifted.run_process(200)
    assert is_mostly_normal(results)
    assert not results[0].provisional
    assert drifted.summary.advice == ""


def test_standards_between_process_scans_accumulate_and_roll_back_together(drifted):
    for row in range(10):
        drifted.scan_standard(row)
        drifted.run_process(15)
    assert len(drifted.get_active_model().standards.ids) == 10
    assert drifted.get_rmsep() < 1.5 * get_fault_free_rmsep()
    drifted.send_command(Action.ROLLBACK)
    assert drifted.get_active_model() is get_transferred_model()


@pytest.mark.parametrize("count", [3, 10])
def test_standards_scanned_before_a_fault_are_not_used_to_correct_it(count):
    axis_shifted, lamp_changed = MonitorHarness(), MonitorHarness()
    for harness, fault in ((axis_shifted, AXIS_SHIFT), (lamp_changed, LAMP_CHANGE)):
        for row in range(count):
            harness.scan_standard(row)
        harness.inject_fault(fault)
    assert len(axis_shifted.get_events(EventType.MODEL_ACTIVATED)) == 1
    assert axis_shifted.get_rmsep() < 1.2 * get_fault_free_rmsep()
    assert is_mostly_normal(axis_shifted.run_process(100))
    assert lamp_changed.get_active_model() is get_transferred_model()
    assert lamp_changed.get_events(EventType.STANDARDS_NEEDED)
    assert "normal" not in get_statuses(lamp_changed.run_process(100))


def test_standards_that_show_a_small_change_remain_valid_after_its_delayed_alarm():
    harness = MonitorHarness(seed=6)
    harness.instrument.faults.append(faults.change_lamp(0.00012))
    harness.auto_refit = False
    for row in range(10):
        harness.scan_standard(row)
    harness.run_process(200)
    assert harness.get_events(EventType.DRIFT_DETECTED)
    harness.auto_refit = True
    harness.run_process(1)
    assert harness.get_events(EventType.MODEL_ACTIVATED)
    assert not harness.get_events(EventType.STANDARDS_NEEDED)
    assert not any("drift" in result.reason for result in harness.run_process(200))
    assert harness.summary.stage == "watching"


@pytest.mark.parametrize("count", [1, 2])
def test_fewer_than_three_standards_need_approval(drifted, count):
    faulty_rmsep = drifted.get_rmsep()
    drifted.scan_standards(count)
    assert "fewer than 3" in drifted.get_events(EventType.APPROVAL_NEEDED)[0].message
    assert drifted.get_active_model() is get_transferred_model()
    assert "or approve" in drifted.summary.advice
    assert drifted.send_command(Action.APPROVE).ok
    assert drifted.get_rmsep() < faulty_rmsep


def test_three_standards_need_no_approval(drifted):
    faulty_rmsep = drifted.get_rmsep()
    drifted.scan_standards(3)
    assert drifted.get_rmsep() < faulty_rmsep / 2


def test_swapped_standards_are_reported_and_excluded(drifted):
    ids = get_transfer_fixture().get_standards(10).ids
    drifted.auto_refit = False
    for row, standard_id in enumerate([ids[1], ids[0], *ids[2:]]):
        drifted.scan_standard(row, standard_id)
    drifted.run_pending_refits()
    message = drifted.get_events(EventType.MODEL_ACTIVATED)[-1].message
    assert ids[0] in message
    assert ids[1] in message
    assert drifted.get_rmsep() < 2 * get_fault_free_rmsep()


@pytest.mark.parametrize("count", [1, 3, 10])
def test_mislabelled_standard_does_not_refit_an_in_control_instrument(count):
    harness = MonitorHarness()
    harness.scan_standard(1, get_transfer_fixture().get_standards(10).ids[0])
    for row in range(1, count):
        harness.scan_standard(row)
    harness.run_process(50)
    assert harness.get_active_model() is get_transferred_model()


def test_agreeing_standard_confirms_a_provisional_correction():
    harness = MonitorHarness()
    harness.inject_fault(AXIS_SHIFT)
    assert "agrees" in harness.scan_standard(0).reason
    assert not harness.run_process(1)[0].provisional


def test_standards_correct_a_gain_fault_that_process_scans_cannot_identify():
    harness = MonitorHarness()
    harness.inject_fault(faults.scale_gain(1.04), 20)
    faulty_rmsep = harness.get_rmsep()
    harness.scan_standards()
    assert harness.get_rmsep() < 1.5 * get_fault_free_rmsep() < faulty_rmsep


def test_standards_with_a_changed_composition_need_approval():
    process = SimulatedProcess(channels=120, autocorrelation=1.0)
    wet_spectrum = process.draw_samples(1).spectra
    process.shift_sd = -1.0
    moisture_loss = process.draw_samples(1).spectra - wet_spectrum

    harness, calibration = MonitorHarness(), get_transfer_fixture().calibration
    harness.auto_refit = False
    for standard_id in get_transfer_fixture().get_standards(10).ids:
        spectrum = calibration.values[calibration.ids.index(standard_id)] + moisture_loss
        harness.feed_spectra(harness.instrument.scan(spectrum), standard=standard_id)
    harness.run_pending_refits()
    assert harness.get_active_model() is get_transferred_model()
    assert "composition" in harness.get_events(EventType.APPROVAL_NEEDED)[-1].message


def test_check_standards_are_compared_with_their_first_scans():
    harness = MonitorHarness()
    spectra = SimulatedProcess(8, channels=120, autocorrelation=0).draw_samples(4).spectra
    assert "new to the model" in scan_check_standards(harness, spectra)[0].reason
    assert "agrees" in scan_check_standards(harness, spectra)[0].reason
    harness.inject_fault(LAMP_CHANGE, 200)
    faulty_rmsep = harness.get_rmsep()
    scan_check_standards(harness, spectra)
    assert harness.get_rmsep() < faulty_rmsep / 3


def test_glass_check_standards_need_approval():
    harness = MonitorHarness()
    glass = 0.3 + 0.1 * np.sin(np.arange(120) / np.array([[5], [7], [11]]))
    scan_check_standards(harness, glass)
    harness.inject_fault(LAMP_CHANGE, 200)
    scan_check_standards(harness, glass)
    assert "glass" in harness.get_events(EventType.APPROVAL_NEEDED)[-1].message
    assert harness.get_active_model() is get_transferred_model()


def test_check_standard_first_scanned_during_drift_is_not_a_reference(drifted):
    (result,) = scan_check_standards(drifted, drifted.samples.spectra[:1])
    assert "cannot be used" in result.reason
