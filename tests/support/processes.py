"""Real programs on loopback, for tests and benchmarks: Mosquitto and the daemon."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

# Generous, since tests share the machine; a passing test never waits this long.
TIMEOUT_S = 60


def find_free_port():
    """Return a free port below the ephemeral range, so that no client socket takes it."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 20_000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_until(condition, description="the condition", timeout_s=TIMEOUT_S):
    """Poll `condition` and return its first true value, or raise TimeoutError."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {description}")
        time.sleep(0.01)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ChildProcess:
    """A child process whose output goes to `log_path`. Leaving the context kills it."""

    def __init__(self, argv, log_path):
        self.argv = [str(argument) for argument in argv]
        self.log_path = log_path
        self.env = {}
        self.process = None

    def launch(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.argv, stdout=log, stderr=log, env=os.environ | self.env
            )
        return self

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(TIMEOUT_S)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def assert_running(self):
        assert self.process.poll() is None, f"{self.argv[0]} ended:\n{self.log}"
        return True

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Mosquitto(ChildProcess):
    """A persistent broker with no limit on its queues; `settings` are added to its file."""

    def __init__(self, executable, directory, settings=""):
        self.port = find_free_port()
        directory.mkdir(parents=True, exist_ok=True)
        # Started by root, Mosquitto would change to a user who cannot read the directory.
        user = "user root" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
        path = directory / "mosquitto.conf"
        path.write_text(
            f"{user}\nlistener {self.port} 127.0.0.1\nallow_anonymous true\n"
            f"persistence true\npersistence_location {directory}/\nmax_queued_messages 0\n"
            f"set_tcp_nodelay true\n{settings}\n"
        )
        super().__init__([executable, "-c", path], directory / "mosquitto.log")

    def start(self):
        self.launch()
        wait_until(lambda: self.assert_running() and is_listening(self.port), "Mosquitto")
        return self


class DaemonProcess(ChildProcess):
    """`calibd run` on `directory/calibd.toml`, which `configure` writes."""

    def __init__(self, directory, port):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = Path(directory)
        self.port = port
        self.http_port = find_free_port()
        self.config = self.directory / "calibd.toml"
        self.state_dir = self.directory / "state"
        super().__init__(
            [sys.executable, "-m", "calibd", "run", self.config], directory / "calibd.log"
        )

    def configure(self, models, *, mqtt="", instrument="", tables=""):
        """`models` has a model file for each name; the rest is TOML for those tables."""
        instruments = "".join(
            f"[[instrument]]\nname = {json.dumps(name)}\n"
            + (f"model = {json.dumps(str(path))}\n" if path else "")
            + f"{instrument}\n"
            for name, path in models.items()
        )
        self.config.write_text(
            f'state_dir = "state"\n[mqtt]\nport = {self.port}\n{mqtt}\n'
            f'[http]\nlisten = "127.0.0.1:{self.http_port}"\n{tables}\n{instruments}',
            encoding="utf-8",
        )
        return self

    def start(self):
        """Launch it, and wait until every instrument is online."""
        self.launch()
        wait_until(lambda: self.assert_running() and self.get("/readyz")[0] == 200, "the daemon")
        return self

    def get(self, path):
        """Return the HTTP status and body; the status is None if the connection fails."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(
                f"http://127.0.0.1:{self.http_port}{path}", timeout=TIMEOUT_S
            ) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as reply:
            with reply:
                return reply.code, reply.read().decode()
        except OSError:
            return None, ""

    def get_metric(self, name, **labels):
        """Return the sum of the samples that have `labels`, or None if there are none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None
