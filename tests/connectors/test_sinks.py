"""An in-memory sink beside MQTT's, with real Mosquitto and the supervisor in this process."""

import asyncio
import contextlib
import threading

import pytest

from calibd.config.file import load_config
from calibd.connectors.base import Sink
from calibd.connectors.registry import SINK_FACTORIES, SinkFactory, list_sink_names
from calibd.daemon.supervisor import Supervisor
from calibd.messages.kinds import EventType
from calibd.store.journal import Journal
from calibd.store.rows import SinkOffset
from calibd.store.store import WritableStore, open_for_reading, open_for_writing


class MemorySink(Sink):
    """Records each delivery, and advances its offset only while `enabled` is set."""

    def __init__(self, config, settings, journal):
        self.enabled = asyncio.Event()
        self.scans, self.results, self.events, self.consumed_seqs = [], [], [], []
        self._journal = journal
        self._offset = journal.get_sink_offset("memory")
        self._has_output = asyncio.Event()

    @property
    def offset(self):
        return self._offset

    def deliver_output(self, output):
        self.scans += output.scans
        self.results += output.results
        self.events += output.events
        self._has_output.set()

    def set_status(self, status, *, is_stopping):
        self.status = status

    async def run(self):
        while True:
            await self._has_output.wait()
            await self.enabled.wait()
            self._has_output.clear()
            for seq, _ in self._journal.read_results(self._offset.result_seq):
                self.consumed_seqs.append(seq)
                self._offset = self._offset._replace(result_seq=seq)


@pytest.fixture
def config(daemon, monkeypatch):
    monkeypatch.setitem(SINK_FACTORIES, "memory", SinkFactory(lambda _: True, MemorySink))
    return load_config(daemon.config)


@contextlib.asynccontextmanager
async def run_service(config):
    """Yield line1's service once it is online, and stop it cleanly on exit."""
    with open_for_writing(config.state_dir) as store:
        async with asyncio.TaskGroup() as tasks:
            supervisor = Supervisor(config, store, tasks)
            committer_task = tasks.create_task(supervisor.committer.run())
            await supervisor.apply_config(config)
            service = supervisor.get_service("line1")
            await wait_until(lambda: service.status.online)
            yield service
            await supervisor.stop()
            committer_task.cancel()


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_scan_is_visible_nowhere_before_its_commit(config, mqtt_client, line, monkeypatch):
    commit = WritableStore.commit
    commit_started, commit_allowed = threading.Event(), threading.Event()

    def block_scan_commit(store, batches):
        if any(batch.scans for batch in batches):
            commit_started.set()
            assert commit_allowed.wait(60)
        commit(store, batches)

    monkeypatch.setattr(WritableStore, "commit", block_scan_commit)
    async with run_service(config) as service:
        _, sink = service.sinks

        def count_scans():
            return service.counters.registry.get_sample_value("scans_total", {"status": "normal"})

        await mqtt_client.publish_scan(line.scans[0], id="a")
        await wait_until(commit_started.is_set)
        before_commit = list(sink.results), service.latest_result, service.last_seq, count_scans()
        commit_allowed.set()
        (published,) = await mqtt_client.wait_for_results(1)

        assert before_commit == ([], None, 0, 0)
        assert (service.latest_result, service.last_seq, count_scans()) == (*sink.results, 1, 1)
        assert [(scan.seq, scan.id) for scan in sink.scans] == [(1, "a")]
        assert sink.results[0].fields["moisture"] == published["moisture"]
        assert EventType.MODEL_LOADED in [event.type for event in sink.events]
    assert not sink.status.online


async def test_stalled_sink_delays_no_scan_and_resumes_from_its_own_offset(
    config, mqtt_client, line
):
    async with run_service(config) as service:
        _, sink = service.sinks
        sink.enabled.set()
        for spectrum in line.scans[:2]:
            await mqtt_client.publish_scan(spectrum)
        await wait_until(lambda: sink.consumed_seqs == [1, 2])
        sink.enabled.clear()
        for spectrum in line.scans[2:5]:
            await mqtt_client.publish_scan(spectrum)
        await mqtt_client.wait_for_results(5)

    with open_for_reading(config.state_dir) as store:
        journal = Journal(store, "line1")
        assert journal.get_sink_offset("mqtt").result_seq == 5
        assert journal.get_sink_offset("memory") == SinkOffset("line1", "memory", 2, 0)

    async with run_service(config) as service:
        _, sink = service.sinks
        sink.enabled.set()
        await mqtt_client.publish_scan(line.scans[5])
        await wait_until(lambda: sink.consumed_seqs == [3, 4, 5, 6])
        results = await mqtt_client.wait_for_results(6)
    assert [result["seq"] for result in results] == [1, 2, 3, 4, 5, 6]


def test_disabled_sink_is_not_listed_for_retention(config, monkeypatch):
    monkeypatch.setitem(SINK_FACTORIES, "disabled", SinkFactory(lambda _: False, MemorySink))
    assert list_sink_names(config) == ["mqtt", "memory"]
