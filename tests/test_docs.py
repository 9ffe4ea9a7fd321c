"""The manual's commands run, and its links and keys are real."""

import contextlib
import re
import shlex
from pathlib import Path

import msgspec
import pytest

from calibd.config import settings
from calibd.messages.scans import ScanFormat
from calibd.monitor.settings import MonitorSettings
from tests.support.csv_output import parse_csv
from tests.support.processes import DaemonProcess, find_free_port, wait_until

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, flags=re.M | re.S)


def test_the_tutorial_reaches_a_live_result(tmp_path, monkeypatch, cli):
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    printed = {}
    with DaemonProcess(tmp_path, find_free_port()) as daemon:
        (toml,) = extract_code_blocks(text, "toml")
        toml = toml.replace("= 1883", f"= {daemon.port}").replace(":9464", f":{daemon.http_port}")
        daemon.config.write_text(toml)
        for line in "".join(extract_code_blocks(text, "sh")).splitlines():
            _, command, *arguments = shlex.split(line)
            if command == "run":
                daemon.start()
                continue
            completed = cli(command, *arguments)
            assert completed.status == 0, f"{line}: {completed.err}"
            printed[command] = completed.out
            if command == "send":
                wait_until(lambda: daemon.get_metric("calibd_scans_total") == 10)
                wait_until(lambda: cli("export", "calibd.toml").out.count("\n") == 11)

    live, offline = (
        [float(row["moisture"]) for row in parse_csv(printed[command])]
        for command in ("export", "predict")
    )
    assert len(live) == 10 and live == pytest.approx(offline)
    assert re.search(r"line1 +yes", printed["status"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        with contextlib.suppress(IsADirectoryError, UnicodeDecodeError):
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), flags=re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert not anchor or anchor in slugs, f"{target}#{anchor}"


def test_every_configuration_key_is_documented():
    manual = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("reference.md", "drift.md")
    )
    tables = (
        settings.MqttSettings,
        settings.HttpSettings,
        settings.RetentionSettings,
        settings.CommandSettings,
    )
    for table in (*tables, settings.InstrumentSettings, ScanFormat, MonitorSettings):
        for field in msgspec.structs.fields(table):
            assert re.search(rf"[`.]{field.encode_name}[`\]]", manual), field.encode_name
