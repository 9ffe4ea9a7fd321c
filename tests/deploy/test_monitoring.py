"""The alert rules and the dashboards, against a real Prometheus that scrapes the demo."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from urllib.parse import urlencode

import pytest

from tests.support.deployment import DEPLOY
from tests.support.processes import TIMEOUT_S, ChildProcess, find_free_port, wait_until
from tests.support.requirements import find_program

RULES = DEPLOY / "prometheus/alerts.yml"
DASHBOARDS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in (DEPLOY / "grafana/dashboards").glob("*.json")
}
DEMO_S = 20
SCRAPE_S = 0.5


class Prometheus(ChildProcess):
    """On the shipped files, but scraping one port, and often enough to follow the demo."""

    def __init__(self, directory):
        self.port, self.target_port = find_free_port(), find_free_port()
        shutil.copytree(DEPLOY / "prometheus", directory)
        for name, shipped, replacement in (
            ("prometheus.yml", "15s", f"{SCRAPE_S * 1000:.0f}ms"),
            ("daemons.yml", "9464", str(self.target_port)),
        ):
            (directory / name).write_text(
                (directory / name).read_text().replace(shipped, replacement)
            )
        arguments = [
            find_program("prometheus"),
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]
        super().__init__(arguments, directory / "prometheus.log")
        self.start_time = time.time()

    def request_api(self, path, **query):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{self.port}/api/v1/{path}?{urlencode(query)}"
        with opener.open(url, timeout=TIMEOUT_S) as reply:
            return json.load(reply)["data"]

    def query_series(self, query):
        """The labels of each series that has had a number since the start."""
        response = self.request_api(
            "query_range", query=query, start=self.start_time, end=time.time(), step=SCRAPE_S
        )
        return [
            series["metric"]
            for series in response["result"]
            if any(value != "NaN" for _, value in series["values"])
        ]

    def wait_for_series(self, query, source):
        # The test's own time limit ends this. A refit has a low priority, and may take long.
        while not self.query_series(query):
            source.assert_running()
            time.sleep(SCRAPE_S)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """A Prometheus that has scraped the demo up to its first refit."""
    directory = tmp_path_factory.mktemp("monitoring")
    with Prometheus(directory / "prometheus") as server:
        server.launch()
        wait_until(
            lambda: server.assert_running() and "ready to receive" in server.log, "Prometheus"
        )
        server.wait_for_series("up", server)
        listen = f"127.0.0.1:{server.target_port}"
        arguments = [sys.executable, "-m", "calibd", "demo", "--http", listen, "--seconds", DEMO_S]
        with ChildProcess(arguments, directory / "demo.log") as demo:
            demo.env["TMPDIR"] = str(directory)
            server.wait_for_series('calibd_events_total{type="model_activated"} > 0', demo.launch())
        yield server


def interpolate_variables(text, values):
    return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], text)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_of_a_dashboard_returns_data(prometheus, name):
    dashboard = DASHBOARDS[name]
    values = {"__rate_interval": "4s"}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            values[variable["name"]] = min(
                labels[label]
                for labels in prometheus.query_series(interpolate_variables(selector, values))
            )
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [item["expr"] for item in targets + dashboard["annotations"]["list"]]
    assert len(queries) > 10
    assert [
        query
        for query in queries
        if not prometheus.query_series(interpolate_variables(query, values))
    ] == []


def test_the_rules_read_metrics_and_labels_that_the_daemon_has(prometheus):
    rules = [rule for group in prometheus.request_api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    # The demo never waits for approval, so a stage is looked up by the metric's name alone.
    queries = re.sub(r"\{stage=.*?\}", "", " ".join(rule["query"] for rule in rules))
    selectors = set(re.findall(r"\b(?:calibd_\w+|up)(?:\{.*?\})?", queries))
    assert len(selectors) > 10
    assert [selector for selector in selectors if not prometheus.query_series(selector)] == []


def test_every_alert_is_tested_by_promtool_and_documented():
    cases = RULES.with_suffix(".test.yml")
    command = [find_program("promtool"), "test", "rules", cases]
    tested = subprocess.run(command, capture_output=True, text=True, check=False)
    assert tested.returncode == 0, tested.stdout + tested.stderr

    alerts = re.findall(r"(?s)alert: (\w+).*?severity: (\w+)", RULES.read_text())
    firing = re.findall(r"alertname: (\w+)\n +exp_alerts:\n", cases.read_text())
    assert set(firing) == {name for name, _ in alerts}
    docs = (DEPLOY.parent / "docs/metrics.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\| `(Calibd\w+)` \| (\w+) \|", docs)) == set(alerts)
