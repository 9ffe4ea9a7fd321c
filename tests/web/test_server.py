"""The public and the control listener of the real daemon."""

import contextlib
import http.client
import json
import re
import resource
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import msgspec
import psutil
import pytest

from calibd.config.file import load_config
from calibd.config.settings import HttpSettings
from calibd.errors import CalibdError
from calibd.messages.commands import ControlRequest
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action
from calibd.web.control import CONTROL_PATH, send_request
from calibd.web.listener import CLIENT_TIMEOUT_S, MAX_CONNECTIONS
from calibd.web.metrics import FAMILIES
from calibd.web.server import serve_http
from tests.support.deployment import ROOT
from tests.support.processes import TIMEOUT_S, find_free_port, wait_until


def send_http(port, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers=headers)
        reply = connection.getresponse()
        return reply.status, dict(reply.headers), reply.read()


def test_public_listener_is_read_only_and_serves_only_known_paths(daemon):
    daemon.start()
    for path in ("/", "/metrics", "/healthz", "/readyz", "/state.json"):
        status, headers, body = send_http(daemon.http_port, "GET", path)
        assert (status, headers["Content-Security-Policy"]) == (200, "default-src 'self'")
        assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == (
            "no-store",
            "nosniff",
        )
        assert body and send_http(daemon.http_port, "HEAD", path)[::2] == (200, b"")
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert send_http(daemon.http_port, method, path)[0] == 405
    for path in ("/../__init__.py", "/static/page.js", "/control.json", "/state.json?span=all"):
        assert send_http(daemon.http_port, "GET", path)[0] == 404


def test_loopback_listener_rejects_foreign_host_names(daemon):
    daemon.start()
    local_hosts = ("localhost", "LOCALHOST.:80", "nir.localhost", "127.0.0.1:1", "[::1]:9464", "")
    foreign_hosts = ("site.example", "localhost.example:9464", "127.0.0.1.example", "[::1")
    for path in ("/", "/state.json", "/metrics", "/readyz"):
        for host in (*local_hosts, socket.gethostname()):
            assert send_http(daemon.http_port, "GET", path, Host=host)[0] == 200
        for host in foreign_hosts:
            status, _, body = send_http(daemon.http_port, "GET", path, Host=host)
            assert status == 421 and b"Host: localhost" in body


def test_defaults_expose_nothing_to_the_network_or_other_users(daemon, tmp_path):
    (tmp_path / "empty.toml").touch()
    assert load_config(tmp_path / "empty.toml").http.address == ("127.0.0.1", 9464)

    daemon.config.write_text(daemon.config.read_text().replace('"127.0.0.1:', '"'))
    sockets = psutil.Process(daemon.start().process.pid).net_connections()
    listening = [
        connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] * 2
    for path in (daemon.state_dir, daemon.state_dir / "control.json"):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def read_endpoint(daemon):
    endpoint = json.loads((daemon.state_dir / "control.json").read_bytes())
    return endpoint["port"], endpoint["token"]


def test_command_requires_the_token_and_the_control_listener(daemon, cli):
    port, token = read_endpoint(daemon.start())
    body = msgspec.msgpack.encode(ControlRequest("line1", Command(action=Action.SERVICE_ON)))
    authorized = {"Authorization": f"Bearer {token}"}
    assert send_http(port, "POST", CONTROL_PATH, body)[0] == 403
    for value in ("Bearer", f"Bearer {token[:-1]}", "Bearer \xff"):
        assert send_http(port, "POST", CONTROL_PATH, body, Authorization=value)[0] == 403
    assert send_http(daemon.http_port, "POST", CONTROL_PATH, body, **authorized)[0] == 405
    assert send_http(port, "POST", CONTROL_PATH, b"\xc1", **authorized)[0] == 400
    assert "service_on" not in cli("audit", daemon.config).out
    assert send_http(port, "POST", CONTROL_PATH, body, **authorized)[0] == 200
    assert "service_on" in cli("audit", daemon.config).out


async def test_control_channel_accepts_a_large_request(daemon):
    command = Command(action=Action.DEPLOY, model="abc")
    request = ControlRequest("line1", command, bytes(70 * 2**20))
    reply = (await send_request(daemon.start().state_dir, request)).reply
    assert not reply.ok and "the deployed model" in reply.message


def test_local_commands_work_with_http_disabled(daemon, cli):
    daemon.config.write_text(daemon.config.read_text().replace(f"127.0.0.1:{daemon.http_port}", ""))
    daemon.launch()
    wait_until(lambda: daemon.assert_running() and cli("service", daemon.config, "on").status == 0)
    assert daemon.get("/healthz")[0] is None
    assert daemon.stop() == 0 and not (daemon.state_dir / "control.json").exists()


def test_control_client_does_not_import_aiohttp():
    script = "import sys, calibd.cli.control; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def raised_descriptor_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.usefixtures("raised_descriptor_limit")
@pytest.mark.parametrize("listener", ["public", "control"])
def test_idle_and_slow_clients_do_not_block_requests_or_exhaust_descriptors(daemon, cli, listener):
    process = psutil.Process(daemon.start().process.pid)
    port = daemon.http_port if listener == "public" else read_endpoint(daemon)[0]
    descriptor_limit = process.num_fds() + MAX_CONNECTIONS + 16
    with contextlib.ExitStack() as clients:
        for index in range(1050 + 16):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            if index >= 1050:
                client.sendall(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
        start = time.monotonic()
        assert daemon.get("/healthz") == (200, "ok\n")
        assert cli("service", daemon.config, "on").status == 0
        assert time.monotonic() - start < CLIENT_TIMEOUT_S
        assert process.num_fds() <= descriptor_limit
        assert daemon.stop() == 0
    assert "Traceback" not in daemon.log


def test_healthz_reports_a_stuck_event_loop_while_a_page_query_blocks():
    entered, release, port = threading.Event(), threading.Event(), find_free_port()

    def block_query():
        entered.set()
        release.wait(TIMEOUT_S)
        return []

    supervisor = Mock(is_responsive=False, list_statuses=block_query, get_service=lambda _: None)
    with serve_http(HttpSettings(listen=str(port)), supervisor), ThreadPoolExecutor() as executor:
        query = executor.submit(send_http, port, "GET", "/state.json")
        assert entered.wait(TIMEOUT_S)
        assert send_http(port, "GET", "/healthz")[::2] == (503, b"the event loop is stuck\n")
        assert not query.done()
        release.set()
        assert json.loads(query.result()[2])["responsive"] is False


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as other:
        settings = HttpSettings(listen=str(other.getsockname()[1]))
        with (
            pytest.raises(CalibdError, match=r"set another under \[http\]"),
            serve_http(settings, Mock()),
        ):
            pass


def test_docs_list_every_metric_with_its_type():
    text = (ROOT / "docs/metrics.md").read_text(encoding="utf-8")
    assert dict(re.findall(r"(?m)^\| `(calibd_\w+)` \| (\w+) \|", text)) == {
        f"calibd_{name}{'_total' if kind == 'counter' else ''}": kind
        for name, (kind, _) in FAMILIES.items()
    }
