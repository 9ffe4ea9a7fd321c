"""The shipped ACL and limits, under the real daemon."""

import re

import aiomqtt
import msgspec

from calibd.connectors.mqtt.client import PublishingClient
from calibd.messages.codec import MAX_PAYLOAD_BYTES
from calibd.messages.commands import MAX_COMMAND_BYTES
from tests.support.deployment import DEPLOY
from tests.support.processes import wait_until

TOPIC_SUFFIXES = (
    "scan",
    "scan/msgpack",
    "context",
    "lab",
    "command",
    "result",
    "event",
    "status",
    "reply",
)
DAEMON_SUFFIXES = ("scan", "scan/msgpack", "result", "event", "status", "reply")
WRITABLE = {
    "calibd-line1": {("line1", suffix) for suffix in DAEMON_SUFFIXES},
    "calibd-thz1": {("thz1", suffix) for suffix in DAEMON_SUFFIXES},
    "line1": {("line1", suffix) for suffix in TOPIC_SUFFIXES[:3]},
    "thz1": {("thz1", suffix) for suffix in TOPIC_SUFFIXES[:3]},
    "lab": {("line1", "lab"), ("thz1", "lab")},
    "operator": {("line1", "command"), ("thz1", "command")},
    "historian": set(),
}


def create_client(broker, user):
    protocol = aiomqtt.ProtocolVersion.V5
    return PublishingClient(
        "127.0.0.1", broker.port, protocol=protocol, **broker.get_client_options(user)
    )


async def test_each_user_may_write_its_own_topics_and_no_others(broker):
    writable = {user: set() for user in re.findall("(?m)^user (.*)", broker.acl.read_text())}
    for user, topics in writable.items():
        async with create_client(broker, user) as client:
            for name, suffix in [
                (name, suffix) for name in ("line1", "thz1") for suffix in TOPIC_SUFFIXES
            ]:
                client.publish_error = ""
                await client.publish(f"calibd/{name}/{suffix}", b"{}", qos=1)
                if "Not authorized" not in client.publish_error:
                    topics.add((name, suffix))
    assert writable == WRITABLE


async def test_instruments_have_separate_logins_and_receive_only_their_results(
    secure_daemon, broker, historian, publisher, line
):
    login = broker.write_login("calibd-thz1", secure_daemon.directory)
    with secure_daemon.config.open("a") as file:
        file.write(
            f"[[instrument]]\nname = 'thz1'\nmodel = '{line.path}'\n[instrument.login]\n{login}"
        )
    secure_daemon.start()
    async with broker.connect_as("thz1") as other:
        await other.publish_scan(line.scans[0], "thz1")
        await historian.wait_for_results(1, "thz1")
    await publisher.publish_scan(line.scans[1])
    await publisher.wait_for_results(1)

    assert {name for (name, _), messages in publisher.received.items() if messages} == {"line1"}
    assert re.search("as calibd-thz1 .*u'calibd-thz1'", broker.log)


async def test_result_denied_by_the_acl_is_published_once_allowed(
    secure_daemon, broker, historian, publisher, line
):
    shipped = broker.acl.read_text()
    broker.acl.write_text(shipped.replace("topic write calibd/line1/result\n", ""))
    broker.reload()
    secure_daemon.start()
    await publisher.publish_scan(line.scans[0], id="kept")
    wait_until(lambda: "check its ACL" in secure_daemon.log, "the refusal")
    assert secure_daemon.stop() == 0
    secure_daemon.launch()
    assert wait_until(lambda: secure_daemon.get_metric("calibd_unpublished_results")) == 1

    broker.acl.write_text(shipped)
    broker.reload()
    assert [(result["seq"], result["id"]) for result in await historian.wait_for_results(1)] == [
        (1, "kept")
    ]
    wait_until(
        lambda: secure_daemon.get_metric("calibd_unpublished_results") == 0, "an empty outbox"
    )


def test_send_reports_scans_denied_by_the_acl(secure_daemon, broker, line, cli, tmp_path):
    secure_daemon.start()
    table = tmp_path / "scan.csv"
    rows = (["id", *line.model.axis.values], ["a", *line.scans[0]])
    table.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    sent = {}
    for user in ("calibd-line1", "line1", "thz1"):
        secure_daemon.configure(
            {"line1": line.path}, mqtt=broker.write_mqtt_settings(user, secure_daemon.directory)
        )
        sent[user] = cli("send", secure_daemon.config, table)
    assert [item.status for item in sent.values()] == [0, 0, 2]
    assert re.search("calibd/line1/scan: .*Not authorized", sent["thz1"].err)


async def test_backlog_above_the_mosquitto_default_survives_a_broker_restart(
    secure_daemon, broker, line
):
    count = 1500
    assert secure_daemon.start().stop() == 0
    values = line.scans[0].astype("<f4").tobytes()
    scans = (msgspec.msgpack.encode({"counter": n, "values": values}) for n in range(count))
    async with create_client(broker, "line1") as instrument:
        await instrument.publish_all("calibd/line1/scan/msgpack", scans)
    assert broker.stop() == 0
    broker.start()

    async with broker.connect_as("historian") as historian:
        secure_daemon.launch()
        results = await historian.wait_for_results(count)
    assert [result["seq"] for result in results] == list(range(1, count + 1))


def test_broker_packet_limit_allows_the_largest_message():
    text = (DEPLOY / "mosquitto/mosquitto.conf").read_text()
    limit = int(re.search(r"(?m)^max_packet_size (\d+)", text)[1])
    longest_topic = 2**16
    assert limit >= max(MAX_COMMAND_BYTES, MAX_PAYLOAD_BYTES) + longest_topic
