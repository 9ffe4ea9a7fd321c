"""Which commands from the broker the real daemon runs, and which it refuses."""

import json
import time

import pytest

from calibd.messages.commands import COMMAND_LIFETIME_S, SignedCommand, sign_command
from calibd.messages.inbound import Command
from tests.support.csv_output import parse_csv

KEY = b"5" * 64
ENABLED = "[commands]\nenabled = true\nkey_file = 'key'"


def create_signed_command(id, *, key=KEY, instrument="line1", age_s=0):
    command = Command(action="service_on", actor="operator", reason=id)
    return sign_command(
        SignedCommand(id=id, instrument=instrument, issued=time.time() - age_s, command=command),
        key,
    )


@pytest.fixture
async def operator(broker, secure_daemon):
    (secure_daemon.directory / "key").write_bytes(KEY)
    async with broker.connect_as("operator") as mqtt_client:
        yield mqtt_client


async def send_and_get_reply(operator, payload, **options):
    replies = operator.received["line1", "reply"]
    before = len(replies)
    await operator.publish("command", payload, **options)
    await operator.wait_until(lambda: len(replies) > before)
    return replies[-1]


async def get_executed_reasons(cli, daemon):
    """Return the reason of each executed command in the audit log."""
    rows = parse_csv((await cli.in_thread("audit", daemon.config)).out)
    return [row["why"] for row in rows if row["action"] == "service_on"]


async def test_key_alone_does_not_enable_remote_commands(secure_daemon, operator, line, cli):
    tables = "[commands]\nkey_file = 'key'"
    secure_daemon.configure({"line1": line.path}, mqtt=secure_daemon.mqtt, tables=tables).start()
    reply = await send_and_get_reply(operator, create_signed_command("remote"))
    assert not reply["ok"] and "remote commands are off" in reply["message"]

    assert (
        await cli.in_thread("service", secure_daemon.config, "on", "--why", "local")
    ).status == 0
    assert await get_executed_reasons(cli, secure_daemon) == ["local"]


async def test_only_a_fresh_command_signed_for_this_instrument_runs(
    secure_daemon, operator, line, cli
):
    secure_daemon.configure({"line1": line.path}, mqtt=secure_daemon.mqtt, tables=ENABLED).start()
    rejected = {
        b'{"action": "service_on"}': "not a signed command",
        json.dumps(
            json.loads(create_signed_command("unsigned")) | {"signature": ""}
        ).encode(): "signature",
        create_signed_command("other key", key=b"6" * 64): "signature",
        create_signed_command("edited").replace(b"operator", b"director"): "signature",
        create_signed_command("misdirected", instrument="thz1"): "signed for the instrument 'thz1'",
        create_signed_command("stale", age_s=COMMAND_LIFETIME_S + 60): "a command lasts",
        create_signed_command("postdated", age_s=-COMMAND_LIFETIME_S - 100): "a command lasts",
    }
    for payload, reason in rejected.items():
        reply = await send_and_get_reply(operator, payload)
        assert not reply["ok"] and reason in reply["message"]

    assert (await send_and_get_reply(operator, create_signed_command("good")))["ok"]
    assert await get_executed_reasons(cli, secure_daemon) == ["good"]
    assert secure_daemon.get_metric("calibd_events_total", type="command_refused") == len(rejected)


async def test_a_command_runs_once_even_across_a_crash(secure_daemon, operator, line, cli):
    secure_daemon.configure({"line1": line.path}, mqtt=secure_daemon.mqtt, tables=ENABLED).start()
    once = create_signed_command("once")
    assert (await send_and_get_reply(operator, once))["ok"]
    assert "run before" in (await send_and_get_reply(operator, once))["message"]
    secure_daemon.kill()
    secure_daemon.start()
    assert "run before" in (await send_and_get_reply(operator, once))["message"]
    assert await get_executed_reasons(cli, secure_daemon) == ["once"]


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
async def test_a_retained_command_is_refused(secure_daemon, operator, line, cli, protocol):
    await operator.publish("command", create_signed_command("left behind"), retain=True)
    mqtt = f"{secure_daemon.mqtt}protocol = '{protocol}'"
    secure_daemon.configure({"line1": line.path}, mqtt=mqtt, tables=ENABLED).start()
    assert "retained" in (await operator.wait_for_event("command_refused"))["message"]
    await operator.wait_until(lambda: operator.received["line1", "reply"])
    # MQTT 3.1.1 hides the flag from a client that is already subscribed.
    if protocol == "5":
        assert (
            "retained"
            in (await send_and_get_reply(operator, create_signed_command("live"), retain=True))[
                "message"
            ]
        )
    assert await get_executed_reasons(cli, secure_daemon) == []
