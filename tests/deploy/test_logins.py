"""TLS, certificates and passwords: the real daemon on the shipped Mosquitto configuration."""

import shutil
import subprocess
import sys

import pytest

from tests.support.deployment import create_certificate, get_password
from tests.support.mqtt_recording import wait_until_not_ready
from tests.support.processes import wait_until


def run_check(daemon):
    """Run `calibd check` in a subprocess, since paho leaks the socket of a failed login."""
    command = [sys.executable, "-m", "calibd", "check", daemon.config, "--connect"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("misconfiguration", ["authority", "host name", "system authorities"])
def test_no_login_is_sent_to_an_unverified_broker(
    secure_daemon, broker, line, tmp_path, misconfiguration
):
    other = create_certificate(tmp_path / "other", "broker", "IP:127.0.0.1") / "ca.crt"
    tls, reason = {
        "authority": (f"ca_file = '{other}'", "certificate verify failed"),
        "host name": (f"ca_file = '{broker.ca_file}'\nhost = 'localhost'", "Hostname mismatch"),
        "system authorities": ("tls = true", "certificate verify failed"),
    }[misconfiguration]
    login = broker.write_login("calibd-line1", secure_daemon.directory)
    secure_daemon.configure({"line1": line.path}, mqtt=f"{tls}\n{login}").launch()

    wait_until_not_ready(secure_daemon, reason)
    checked = run_check(secure_daemon)
    assert checked.returncode == 2 and reason in checked.stderr
    assert "calibd-line1" not in broker.log


def test_broker_requires_tls_and_a_login(secure_daemon, broker, line, cli):
    assert cli("check", secure_daemon.config, "--connect").status == 0
    secure_daemon.configure({"line1": line.path}, mqtt=f"ca_file = '{broker.ca_file}'")
    assert "Not authorized" in run_check(secure_daemon).stderr

    login = broker.write_login("calibd-line1", secure_daemon.directory)
    secure_daemon.configure({"line1": line.path}, mqtt=login).launch()
    wait_until_not_ready(secure_daemon, "the connection")
    assert secure_daemon.get_metric("calibd_connections_total") == 0


async def test_client_certificate_must_be_signed_by_the_authority(
    secure_daemon, broker, historian, certificates, line, tmp_path
):
    def install_certificate(authority):
        for kind in ("crt", "key"):
            shutil.copy(
                authority / f"calibd-thz1.{kind}", secure_daemon.directory / f"client.{kind}"
            )

    install_certificate(create_certificate(tmp_path / "other", "calibd-thz1"))
    secure_daemon.port = broker.certificate_port
    mqtt = f"ca_file = '{broker.ca_file}'\ncert_file = 'client.crt'\nkey_file = 'client.key'"
    secure_daemon.configure({"thz1": line.path}, mqtt=mqtt).launch()
    wait_until(lambda: "certificate verify failed" in broker.log, "the broker's refusal")
    assert secure_daemon.get_metric("calibd_connections_total") == 0

    # A renewed certificate needs no restart.
    install_certificate(certificates)
    await historian.wait_for_status("thz1", online=True)
    async with broker.connect_as("thz1") as instrument:
        await instrument.publish_scan(line.scans[0], "thz1")
        assert (await historian.wait_for_results(1, "thz1"))[0]["status"] == "normal"


def test_certificate_listener_rejects_a_password(secure_daemon, broker, line):
    secure_daemon.port = broker.certificate_port
    secure_daemon.configure({"line1": line.path}, mqtt=secure_daemon.mqtt).launch()
    wait_until(lambda: "peer did not return a certificate" in broker.log, "the broker's refusal")
    assert secure_daemon.get_metric("calibd_connections_total") == 0


@pytest.mark.parametrize(
    "source", ["password_file = 'secrets/mqtt'", "password_credential = 'mqtt'"]
)
async def test_password_is_read_from_its_file_and_never_disclosed(
    secure_daemon, broker, historian, line, cli, monkeypatch, source
):
    wrong, right, key = "a mistyped secret", get_password("calibd-line1"), "c0ffee" * 8
    secrets = secure_daemon.directory / "secrets"
    secrets.mkdir()
    (secrets / "mqtt").write_text(wrong)
    (secrets / "key").write_text(key)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(secrets))
    secure_daemon.configure(
        {"line1": line.path},
        mqtt=f"ca_file = '{broker.ca_file}'\nusername = 'calibd-line1'\n{source}",
        tables="[commands]\nenabled = true\nkey_credential = 'key'",
    ).launch()
    outputs = [wait_until_not_ready(secure_daemon, "Not authorized")]
    checked = run_check(secure_daemon)
    outputs += [checked.stdout, checked.stderr]

    (secrets / "mqtt").write_bytes(right.encode() + b"\r\n")
    await historian.wait_for_status(online=True)
    for command in ("check", "status", "audit"):
        outputs += (await cli.in_thread(command, secure_daemon.config))[1:]
    for path in ("/metrics", "/state.json?instrument=line1"):
        status, body = secure_daemon.get(path)
        assert status == 200
        outputs.append(body)
    assert secure_daemon.stop() == 0

    stored = [path.read_bytes() for path in secure_daemon.state_dir.rglob("*") if path.is_file()]
    everything = (
        b"".join(stored) + "".join([*outputs, secure_daemon.log, str(historian.received)]).encode()
    )
    assert not [secret for secret in (wrong, right, key) if secret.encode() in everything]
