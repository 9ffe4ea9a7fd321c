"""The deployment of a model that was fitted outside the daemon."""

import numpy as np
import pytest
from msgspec import structs

import calibd
from calibd.messages.kinds import Action, EventType
from calibd.sim.instrument import SimulatedInstrument
from calibd.sim.process import SimulatedProcess
from tests.support.monitor_harness import LAMP_CHANGE, MonitorHarness, get_fault_free_rmsep
from tests.support.transfer_fixture import TARGETS, get_transfer_fixture, get_transferred_model


def deploy_model(harness, model):
    harness.archive.models[model.id] = model
    return harness.send_command(Action.DEPLOY, model=model.id)


@pytest.mark.parametrize("seed", [0, 9], ids=["more samples", "other samples with the same ids"])
def test_primary_model_is_transferred_with_the_stored_standards(seed):
    samples = SimulatedProcess(seed, channels=120).collect_samples(150)
    model = calibd.fit(SimulatedInstrument().scan_table(samples), TARGETS)
    harness = MonitorHarness()
    deploy_model(harness, model)
    assert harness.get_active_model().provenance.parent == model.id
    assert harness.get_rmsep() < 1.5 * get_fault_free_rmsep()


def test_primary_model_waits_for_standards_after_an_instrument_change():
    harness, model = MonitorHarness(), calibd.fit(get_transfer_fixture().calibration, TARGETS[:1])
    harness.inject_fault(LAMP_CHANGE, 200)
    deploy_model(harness, model)
    assert harness.get_active_model() is get_transferred_model()
    assert model.id in harness.get_events(EventType.STANDARDS_NEEDED)[-1].message
    harness.scan_standards()
    assert harness.get_active_model().targets == ("moisture",)
    assert harness.get_rmsep() < 1.5 * get_fault_free_rmsep()


def test_model_whose_domain_excludes_the_recent_scans_is_rejected():
    harness, fixture = MonitorHarness(), get_transfer_fixture()
    standards = SimulatedInstrument([LAMP_CHANGE]).scan_table(fixture.get_standards(10))
    deploy_model(harness, calibd.transfer_model(fixture.model, standards))
    assert "have a valid prediction" in harness.get_events(EventType.REFIT_REJECTED)[0].message
    assert harness.get_active_model() is get_transferred_model()


def test_model_with_biased_predictions_needs_approval_but_no_standards():
    harness, active = MonitorHarness(), get_transferred_model()
    biased = structs.replace(
        active.predictor, intercept=np.add(active.predictor.intercept, (0.5, 0))
    )
    deploy_model(harness, structs.replace(active, predictor=biased))
    (event,) = harness.get_events(EventType.APPROVAL_NEEDED)
    assert "moisture differs from the active model's by +0.5" in event.message
    assert not harness.get_events(EventType.STANDARDS_NEEDED)
    assert harness.get_active_model() is active


def test_model_bound_to_another_instrument_is_refused():
    fixture = get_transfer_fixture()
    model = calibd.transfer_model(fixture.model, fixture.get_standards(10), instrument="line2")
    assert "made for line2" in deploy_model(MonitorHarness(), model).message
