"""The example configurations, and their consistency with the other deployment files."""

import re
import shutil
import tomllib

import pytest

from calibd.config.file import load_config
from tests.support.deployment import DEPLOY, ROOT, get_password

EXAMPLES = ROOT / "config"


def uncomment_options(text):
    return re.sub(r"(?m)^#(?=\S)", "", text)


@pytest.mark.parametrize("options", [str, uncomment_options])
@pytest.mark.parametrize("name", [path.stem for path in EXAMPLES.glob("*.toml")])
def test_an_example_logs_in_to_the_shipped_broker(
    name, options, broker, certificates, line, tmp_path, cli, monkeypatch
):
    text = options((EXAMPLES / f"{name}.toml").read_text(encoding="utf-8"))
    text = text.replace("broker.example", "127.0.0.1").replace("8883", str(broker.port))
    path = shutil.copytree(certificates, tmp_path / "etc") / "example.toml"
    path.write_text(text.replace("8884", str(broker.certificate_port)), encoding="utf-8")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(path.parent))
    config = load_config(path)
    for model in re.findall(r'"([\w-]+\.calib)"', text):
        shutil.copy(line.path, path.parent / model)
    for secret in re.findall(r'"([\w-]+-(?:password|key))"', text):
        content = "7" * 64 if secret.endswith("key") else get_password(config.mqtt.username)
        (path.parent / secret).write_text(content, encoding="utf-8")

    checked = cli("check", path, "--connect")
    assert checked.status == 0, checked.err
    assert "TLS" in checked.out


@pytest.mark.parametrize("name", ["nir", "thz"])
def test_example_matches_the_systemd_unit(name):
    unit = (ROOT / "systemd/calibd@.service").read_text().replace("%i", name)
    text = uncomment_options((EXAMPLES / f"{name}.toml").read_text(encoding="utf-8"))
    assert (
        f"\nStateDirectory={tomllib.loads(text)['state_dir'].removeprefix('/var/lib/')}\n" in unit
    )
    for credential in re.findall('_credential = "(.*)"', text):
        assert f"\nLoadCredential={credential}\n" in unit


async def test_telegraf_keys_exist_in_a_result(secure_daemon, broker, publisher, line):
    text = (DEPLOY / "telegraf/telegraf.conf").read_text()
    (consumer,) = tomllib.loads(text)["inputs"]["mqtt_consumer"]
    assert consumer["topics"] == [load_config(secure_daemon.config).mqtt.get_topic("+", "result")]
    async with broker.connect_as(consumer["username"]) as telegraf:
        secure_daemon.start()
        await publisher.publish_scan(line.scans[0])
        (result,) = await telegraf.wait_for_results(1)
    assert all(isinstance(result[key], str) for key in consumer["tag_keys"])
    # RFC 3339, which is what the layout in `json_time_format` spells.
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}(\.\d+)?Z", result[consumer["json_time_key"]])
