"""The daemon is killed during a model activation, or the refit worker fails."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from benchmarks.faults import count_replay_differences, offset_model
from calibd.messages.commands import ControlRequest
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action, EventType
from calibd.model.file import encode_model
from calibd.web import control
from tests.support.fault_injection import enable_fault_injection
from tests.support.mqtt_recording import has_exited, query_store, wait_until_not_ready
from tests.support.processes import TIMEOUT_S, wait_until


def deploy_model(daemon, model, timeout_s=TIMEOUT_S):
    request = ControlRequest(
        "line1", Command(action=Action.DEPLOY, model=model.id), encode_model(model)
    )
    return asyncio.run(
        asyncio.wait_for(control.send_request(daemon.state_dir, request), timeout_s)
    ).reply


def start_hung_worker(daemon, line):
    with contextlib.suppress(TimeoutError):
        deploy_model(daemon, offset_model(line.model), timeout_s=0.5)
    pid_file = daemon.directory / "faults" / "hung"
    return psutil.Process(int(wait_until(lambda: pid_file.exists() and pid_file.read_text())))


@pytest.mark.parametrize("kill_point", ["before", "after"])
def test_activation_interrupted_by_a_kill_happens_once(daemon, recorder, line, kill_point):
    faults, new_model = enable_fault_injection(daemon), offset_model(line.model)
    faults.set_fault("kill", kill_point)
    daemon.start()
    recorder.send_scans(60).wait_for_results()
    with pytest.raises(control.NotRunningError):
        deploy_model(daemon, new_model)
    assert daemon.process.wait(TIMEOUT_S) == -signal.SIGKILL

    faults.set_fault("kill", "")
    recorder.send_scans(60)
    daemon.start()
    recorder.wait_for_status(online=True, model=new_model.id)
    recorder.send_scans(20).assert_delivery_guarantees(daemon)
    models = [result["model"] for result in recorder.get_ordered_results()]
    first = models.index(new_model.id)
    assert 60 <= first <= 120 and models == [line.model.id] * first + [new_model.id] * (140 - first)
    assert recorder.wait_for_event(EventType.MODEL_ACTIVATED)["model"] == new_model.id
    assert query_store(daemon, "SELECT model FROM audit WHERE action = 'model_activated'") == [
        (new_model.id,)
    ]
    assert count_replay_differences(daemon, "line1") == 0


def test_fit_that_fails_is_rejected_and_the_next_one_works(daemon, recorder, line):
    faults, new_model = enable_fault_injection(daemon), offset_model(line.model)
    daemon.start()
    recorder.send_scans(60).wait_for_results()
    for fault, expected_text in (("crash", "crashed"), ("unprepared", "could not be prepared")):
        faults.set_fault("refit", fault)
        reply = deploy_model(daemon, new_model)
        assert not reply.ok and expected_text in reply.message
        assert recorder.send_scans(5).get_ordered_results()[-1]["model"] == line.model.id
    faults.set_fault("refit", "")
    assert deploy_model(daemon, new_model).ok

    # The active model is now only in the repository, and no other may silently replace it.
    daemon.stop()
    stored_copy = daemon.state_dir / "models" / f"{new_model.id}.calib"
    stored_copy.write_bytes(b"damaged")
    recorder.send_scans(5)
    wait_until_not_ready(daemon.launch(), stored_copy.name)
    stored_copy.write_bytes(encode_model(new_model))
    daemon.process.send_signal(signal.SIGHUP)
    recorder.assert_delivery_guarantees(daemon)
    assert recorder.get_ordered_results()[-1]["model"] == new_model.id


def test_fit_that_hangs_times_out_while_scoring_continues(daemon, recorder, line):
    enable_fault_injection(daemon).set_fault("refit", "hang")
    daemon.start()
    worker = start_hung_worker(daemon, line)
    recorder.send_scans(20).assert_delivery_guarantees(daemon)
    assert "was stopped after" in recorder.wait_for_event(EventType.REFIT_REJECTED)["message"]
    assert has_exited(worker)


@pytest.mark.parametrize("shutdown", ["stop", "kill"])
def test_hung_fit_exits_with_the_daemon_and_is_retried(daemon, recorder, line, shutdown):
    faults = enable_fault_injection(daemon)
    faults.set_fault("refit", "hang")
    daemon.start()
    recorder.send_scans(60).wait_for_results()
    worker = start_hung_worker(daemon, line)
    getattr(daemon, shutdown)()
    wait_until(lambda: has_exited(worker), "the worker process to exit")
    faults.set_fault("refit", "")
    daemon.start()
    assert (
        recorder.wait_for_event(EventType.MODEL_ACTIVATED)["model"] == offset_model(line.model).id
    )
    assert "Traceback" not in daemon.log
