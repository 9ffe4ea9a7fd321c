"""calibd's real command line, with faults that cannot be caused from outside the process.

`enable_fault_injection(daemon)` makes a daemon run this module. Each fault is controlled by a file
beside the configuration, so that a test can change it while the daemon runs:

    clock    seconds that the process's wall clock is ahead
    disk     seconds that each commit takes
    refit    "crash" or "hang", for the worker process; "unprepared", for its request
    kill     "before" or "after" the commit that activates a model: SIGKILL

A scan whose id starts with "poison" makes the monitor raise, as does a lab sample of that name,
and one whose id starts with "slow" costs `SLOW_SCAN_CPU_S` of CPU time.
"""

import os
import signal
import sys
import time
import types
from pathlib import Path

SLOW_SCAN_CPU_S = 0.02
REFIT_TIMEOUT_S = 8.0
STALL_TIMEOUT_S = 1.0


class FaultInjector:
    """Sets the faults of a running daemon, by atomically replacing their files."""

    def __init__(self, directory):
        self._directory = directory

    def set_fault(self, name, value):
        (self._directory / "next").write_text(str(value))
        (self._directory / "next").replace(self._directory / name)


def enable_fault_injection(daemon):
    directory = daemon.directory / "faults"
    directory.mkdir(exist_ok=True)
    daemon.argv[daemon.argv.index("calibd")] = __name__
    path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    daemon.env |= {"CALIBD_FAULTS": str(directory), "PYTHONPATH": os.pathsep.join(path)}
    return FaultInjector(directory)


def _read_fault(name):
    path = Path(os.environ["CALIBD_FAULTS"], name)
    return path.read_text() if path.exists() else ""


def _patch_daemon():
    from calibd.daemon import committer, refits
    from calibd.monitor.monitor import Monitor
    from calibd.store.store import WritableStore

    real_time, commit = time.time, WritableStore.commit
    score_scans, handle_input = Monitor.score_scans, Monitor.handle_input
    build_refit_request = Monitor.build_refit_request

    def commit_with_faults(self, batches):
        time.sleep(float(_read_fault("disk") or 0))
        activates_model = any(
            row.action == "model_activated" for batch in batches for row in batch.audit
        )
        if activates_model and _read_fault("kill") == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        commit(self, batches)
        if activates_model and _read_fault("kill") == "after":
            os.kill(os.getpid(), signal.SIGKILL)

    def score_with_faults(self, scans):
        # After the real work, so that the monitor's state has changed by then.
        results = score_scans(self, scans)
        if any(scan.id.startswith("poison") and not scan.error for scan in scans):
            raise ZeroDivisionError("poisoned")
        deadline = time.thread_time() + SLOW_SCAN_CPU_S * sum(
            scan.id.startswith("slow") for scan in scans
        )
        while time.thread_time() < deadline:
            pass
        return results

    def handle_with_faults(self, entry, now):
        reply = handle_input(self, entry, now)
        if getattr(entry, "sample", "") == "poison":
            raise ZeroDivisionError("poisoned")
        return reply

    def build_request_with_faults(self):
        if _read_fault("refit") == "unprepared":
            raise ZeroDivisionError("poisoned")
        return build_refit_request(self)

    time.time = lambda: real_time() + float(_read_fault("clock") or 0)
    WritableStore.commit = commit_with_faults
    Monitor.score_scans, Monitor.handle_input = score_with_faults, handle_with_faults
    Monitor.build_refit_request = build_request_with_faults
    committer._STALL_TIMEOUT_S = STALL_TIMEOUT_S
    if _read_fault("refit") == "hang":
        refits._FIT_TIMEOUT_S = REFIT_TIMEOUT_S


def _patch_worker():
    def run_faulty_refit(request):
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        Path(os.environ["CALIBD_FAULTS"], "hung").write_text(str(os.getpid()))
        time.sleep(3600)

    if (fault := _read_fault("refit")) in ("crash", "hang"):
        sys.modules["calibd.refit"] = types.SimpleNamespace(run_refit=run_faulty_refit)


if __name__ == "__mp_main__":
    _patch_worker()
elif __name__ == "__main__":
    from calibd.cli.main import main

    _patch_daemon()
    sys.exit(main())
