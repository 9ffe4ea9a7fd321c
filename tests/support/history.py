"""A store filled by the daemon's event-sourced monitor, with no broker and a simulated clock."""

import contextlib
import time
from itertools import batched

import msgspec

from calibd.config.file import load_config
from calibd.daemon.event_sourcing import ReceivedScan, restore_monitor
from calibd.messages.inbound import Lab
from calibd.messages.scans import ScanParser
from calibd.refit import run_refit
from calibd.store.journal import Journal
from calibd.store.retention import Pruner
from calibd.store.rows import SinkOffset, WriteBatch
from calibd.store.store import open_for_writing


class HistoryBuilder:
    """Records one instrument's inputs. Scans arrive a second apart; refits run between batches.

    `published` collects the decoded result messages.
    """

    def __init__(self, config, store):
        self.config, self.store = config, store
        self.now = float(int(time.time()))
        self.published = []
        (self._settings,) = load_config(config).instruments
        self._parse_scan = ScanParser(self._settings.scan)
        self.restart_monitor()

    def restart_monitor(self):
        journal = Journal(self.store, self._settings.name)
        self.recorder, _ = restore_monitor(self._settings, journal)
        self._run_pending_work()

    def send_messages(self, messages, batch_size=20):
        """Send scan messages, each a payload or a dict of fields."""
        for batch in batched(messages, batch_size, strict=False):
            scans = []
            for message in batch:
                payload = message if isinstance(message, bytes) else msgspec.json.encode(message)
                self.now += 1
                scans.append(ReceivedScan(self._parse_scan(payload), self.now, payload))
            self.recorder.score_scans(scans)
            self._run_pending_work()

    def send_spectra(self, spectra, **fields):
        """Send each row as a scan whose `sample` is `s<seq>`."""
        rows = enumerate(spectra, self.recorder.seq + 1)
        self.send_messages(
            [{"sample": f"s{seq}", "values": row.tolist()} | fields for seq, row in rows]
        )

    def send_lab(self, sample, **values):
        self.send_input(Lab(sample=sample, values=values))

    def send_input(self, entry):
        reply = self.recorder.handle_input(entry, self.now)
        self._run_pending_work()
        return reply

    def truncate_journal(self, after_seq=None):
        """Apply retention up to the snapshot after the scan `after_seq`, by default the last."""
        self.recorder.record_snapshot(self.now)
        self._commit_output()
        offset = SinkOffset(self._settings.name, "mqtt", after_seq or self.recorder.seq, 0)
        self.store.commit([WriteBatch(sink_offsets=[offset])])
        pruner = Pruner(self.store, sinks=["mqtt"], max_age_s=0, max_bytes=0)
        while truncation := pruner.find_excess():
            pruner.delete_step(*truncation)

    def _run_pending_work(self):
        self._commit_output()
        while self.recorder.monitor.pending_refit_id is not None:
            outcome, candidate = run_refit(self.recorder.monitor.build_refit_request())
            if candidate:
                self.store.models.add_model(candidate)
            self.recorder.handle_input(outcome, self.now)
        if self.recorder.is_snapshot_due(self.now):
            self.recorder.record_snapshot(self.now)
        self._commit_output()

    def _commit_output(self):
        if batch := self.recorder.take_output().rows:
            self.store.commit([batch])
        self.published += [msgspec.json.decode(row.result) for row in batch.scans]


@contextlib.contextmanager
def open_history(directory, instrument_toml):
    """Yield a `HistoryBuilder` for line1, whose other settings are `instrument_toml`."""
    config = directory / "calibd.toml"
    config.write_text(
        f"state_dir = 'state'\n[[instrument]]\nname = 'line1'\n{instrument_toml}\n",
        encoding="utf-8",
    )
    with open_for_writing(directory / "state") as store:
        yield HistoryBuilder(config, store)
