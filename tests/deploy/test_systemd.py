"""The unit, by systemd's own tools, and the real daemon against a fake sd_notify receiver."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import calibd
from tests.support.deployment import ROOT
from tests.support.mqtt_async import open_test_client
from tests.support.processes import TIMEOUT_S, DaemonProcess, find_free_port, wait_until
from tests.support.requirements import find_program, skip_missing

UNIT = ROOT / "systemd/calibd@.service"


def run_systemd_analyze(*arguments):
    command = [find_program("systemd-analyze"), "--no-pager", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def get_unit_setting(name):
    return re.findall(f"(?m)^{name}=(.*)", UNIT.read_text())


def test_systemd_verifies_the_unit(tmp_path):
    # It checks that the program exists, and here that is not under /opt.
    installed = tmp_path / UNIT.name
    installed.write_text(
        UNIT.read_text().replace("/opt/calibd/bin", str(Path(sys.executable).parent))
    )
    verified = run_systemd_analyze("verify", tmp_path / "calibd@nir.service")
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")


def test_the_exposure_score_is_at_most_two():
    report = run_systemd_analyze("security", "--offline=true", UNIT).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


class NotifyReceiver:
    """The receiving end of sd_notify."""

    def __init__(self, receiver):
        self._receiver = receiver

    def receive_notification(self, *, pings=False):
        while True:
            fields = dict(
                line.split("=", 1) for line in self._receiver.recv(4096).decode().split("\n")
            )
            if pings or "WATCHDOG" not in fields:
                return fields

    def reload(self, daemon):
        request_time_us = time.monotonic_ns() // 1000
        daemon.process.send_signal(signal.SIGHUP)
        reloading = self.receive_notification()
        assert reloading["RELOADING"] == "1" and int(reloading["MONOTONIC_USEC"]) >= request_time_us
        assert self.receive_notification()["READY"] == "1"


@pytest.fixture
def manager(daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        daemon.env["NOTIFY_SOCKET"] = str(tmp_path / "notify")
        receiver.bind(daemon.env["NOTIFY_SOCKET"])
        receiver.settimeout(TIMEOUT_S)
        yield NotifyReceiver(receiver)


def test_daemon_notifies_ready_watchdog_and_stopping_without_a_broker(
    daemon, manager, mosquitto, cli
):
    mosquitto.stop()
    daemon.launch()
    assert manager.receive_notification()["READY"] == "1"
    assert cli("service", daemon.config, "on").status == 0
    assert daemon.get("/readyz")[0] == 503
    assert [manager.receive_notification(pings=True) for _ in range(2)] == [{"WATCHDOG": "1"}] * 2
    daemon.process.terminate()
    assert manager.receive_notification()["STOPPING"] == "1"
    assert daemon.process.wait(TIMEOUT_S) == 0


def test_a_daemon_that_cannot_start_never_reports_ready(daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        daemon.env["NOTIFY_SOCKET"] = f"@{tmp_path}"
        receiver.bind(f"\0{tmp_path}")
        daemon.configure({"line1": tmp_path / "missing.calib"}).launch()
        assert daemon.process.wait(TIMEOUT_S) == 2
        receiver.sendto(b"end", f"\0{tmp_path}")
        assert b"READY" not in b"".join(iter(lambda: receiver.recv(4096), b"end"))


async def test_reload_restarts_only_changed_instruments(
    daemon, manager, mqtt_client, line, tmp_path
):
    changing = Path(shutil.copy(line.path, tmp_path / "changing.calib"))
    daemon.configure({"line1": line.path, "changed": changing, "removed": line.path}).start()
    manager.receive_notification()
    await mqtt_client.publish_scan(line.scans[0])
    await mqtt_client.wait_for_results(1)

    calibd.save(line.primary, changing)
    daemon.configure({"line1": line.path, "changed": changing, "added": line.path})
    manager.reload(daemon)
    await mqtt_client.wait_for_status("removed", online=False)
    await mqtt_client.wait_for_status("added", online=True)
    await mqtt_client.wait_for_status("changed", online=True, model=line.primary.id)
    assert daemon.get_metric("calibd_online", instrument="removed") is None

    # Neither a broken configuration nor a broken model file stops what was running.
    good = daemon.config.read_text()
    daemon.config.write_text(good + "modle = 1")
    manager.reload(daemon)
    assert "not reloaded" in daemon.log and "did you mean `model`" in daemon.log
    daemon.config.write_text(good)
    changing.write_bytes(b"half a file")
    manager.reload(daemon)
    await mqtt_client.wait_for_event("model_file_unusable", "changed")

    for name, model in (("added", line.model), ("changed", line.primary)):
        await mqtt_client.publish_scan(line.scans[0], name)
        assert (await mqtt_client.wait_for_results(1, name))[0]["model"] == model.id
    assert daemon.get_metric("calibd_scans_total", instrument="line1") == 1
    assert daemon.get_metric("calibd_connections_total", instrument="line1") == 1


def list_allowed_syscalls():
    """The unit's SystemCallFilter, expanded by systemd."""
    groups = {}
    for block in run_systemd_analyze("syscall-filter").stdout.split("\n\n"):
        name, *members = re.findall(r"(?m)^\s*([@\w-]+)$", block) or [""]
        groups[name] = members

    def expand_groups(names):
        return {
            call
            for name in names
            for call in (expand_groups(groups[name]) if "@" in name else [name])
        }

    allowed = set()
    for value in get_unit_setting("SystemCallFilter"):
        named = expand_groups(value.lstrip("~").split())
        allowed = allowed - named if value.startswith("~") else allowed | named
    return allowed


# Runs its arguments under prctl(PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN), which is how systemd
# applies MemoryDenyWriteExecute=yes on Linux 6.3 and later.
DENY_WRITE_EXECUTE = [
    sys.executable,
    "-c",
    "import ctypes, os, sys\n"
    "if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0): sys.exit('PR_SET_MDWE is unavailable')\n"
    "os.execv(sys.argv[1], sys.argv[1:])",
]


async def test_the_unit_allows_all_that_the_daemon_does(tmp_path, line, cli):
    """No service manager runs in a test, so compare the traced system calls with the unit."""
    if subprocess.call([*DENY_WRITE_EXECUTE, sys.executable, "-c", ""]):
        skip_missing("Linux 6.3 or later, for PR_SET_MDWE")
    trace, private_tmp = tmp_path / "trace", tmp_path / "private-tmp"
    private_tmp.mkdir()
    # Stopping at every call would be slow, so allowed ones pass unless their arguments matter.
    watched = {"setpriority", "socket", "socketpair", "open", "openat", "mkdir", "mkdirat"}
    untraced = ",".join(f"?{call}" for call in list_allowed_syscalls() - watched)
    strace = [find_program("strace"), "--follow-forks", "--seccomp-bpf", f"--trace=!{untraced}"]
    with DaemonProcess(tmp_path, find_free_port()) as daemon:
        # Importing ctypes on Python 3.14 makes libffi request a writable, executable page. When
        # the kernel refuses, libffi maps a temporary file twice instead, which PrivateTmp allows.
        daemon.argv[:0] = [*DENY_WRITE_EXECUTE, *strace, "--output", trace]
        daemon.env["TMPDIR"] = str(private_tmp)
        # Installed code is read-only, and Python does without its cache.
        daemon.env["PYTHONDONTWRITEBYTECODE"] = "1"
        daemon.configure({"line1": line.path}, mqtt="embedded = true").launch()
        tracer = psutil.Process(daemon.process.pid)
        try:
            wait_until(
                lambda: daemon.assert_running() and daemon.get("/readyz")[0] == 200, "the daemon"
            )
            async with open_test_client(daemon.port) as mqtt_client:
                standards = line.model.standards
                for id, spectrum in zip(standards.ids, standards.secondary, strict=True):
                    await mqtt_client.publish_scan(spectrum, standard=id)
                await mqtt_client.wait_for_results(len(standards.ids))
            await cli.in_thread("refit", daemon.config)
            assert daemon.get_metric("process_resident_memory_bytes")
            assert daemon.get("/state.json?instrument=line1")[0] == 200
        finally:
            for child in tracer.children():
                child.terminate()
        assert daemon.process.wait(TIMEOUT_S) == 0
    calls = trace.read_text(errors="replace")

    syscalls = set(re.findall(r"(?m)^\d+ +(\w+)\(", calls))
    assert "setpriority" in syscalls
    # SQLite changes a file's owner only when it runs as root.
    assert syscalls - list_allowed_syscalls() <= {"fchown"}
    families = set(re.findall(r"socket(?:pair)?\((AF_\w+)", calls))
    assert families <= set(get_unit_setting("RestrictAddressFamilies")[0].split())
    assert get_unit_setting("MemoryDenyWriteExecute") == get_unit_setting("PrivateTmp") == ["yes"]
    written = re.findall(r'open(?:at)?\(.*?"(.*?)", O_(?:WRONLY|RDWR)', calls)
    written += re.findall(r'mkdir(?:at)?\(.*?"(.*?)"', calls)
    writable = (str(daemon.state_dir), str(private_tmp), "/dev/null", "/dev/shm/", "/proc/self/")
    assert written and not [path for path in written if not path.startswith(writable)]
