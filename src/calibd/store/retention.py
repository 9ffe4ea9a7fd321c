"""Deleting the oldest part of each journal, by age and by the size of the store.

A journal is truncated only at a snapshot, so that the remainder can be replayed, and only up to the
offsets of the configured sinks, so that no undelivered result or event is lost. The audit log and
the models are never deleted.
"""

import time
from collections.abc import Collection, Iterator

from msgspec import Struct

from calibd.store.journal import Journal, Snapshot
from calibd.store.rows import SNAPSHOT
from calibd.store.store import WritableStore

DAY_S = 86_400.0
# Rows deleted per transaction: few enough that a commit waits only milliseconds.
_ROWS_PER_STEP = 20
# Above this multiple of the size limit, reclaiming space takes priority over scan latency.
_URGENT_SIZE_RATIO = 1.02
_URGENT_ROWS_PER_STEP = 300
# Sleep after each journal, so that inspecting a hundred does not starve the scans of the GIL.
_YIELD_S = 0.003
# Events with the same `after_seq` as a snapshot cannot be ordered against it; this many are kept.
_IDLE_EVENT_COUNT = 1000
# Scans sampled to estimate the mean row size.
_SIZE_SAMPLE_COUNT = 16

# It is kept for a start at which a configured model file is unusable.
_LAST_CONFIG = "SELECT max(id) FROM entries WHERE instrument = :name AND kind = 'configured'"
_OLD_IDLE_EVENT = f"after_seq = :seq AND number <= :events - {_IDLE_EVENT_COUNT}"
# (table, condition), ordered so that a crash midway leaves no snapshot without its inputs.
_OBSOLETE_ROWS = (
    ("entries", f"kind = '{SNAPSHOT}' AND id < :id"),
    ("scans", "seq <= :seq"),
    ("entries", f"id < :id AND id IS NOT ({_LAST_CONFIG})"),
    ("events", f"number <= :events AND (after_seq < :seq OR {_OLD_IDLE_EVENT})"),
)


class Pruner(Struct, frozen=True):
    """Finds truncation points, and deletes in short transactions that interleave with commits.

    Parameters
    ----------
    store : WritableStore
    sinks : collection of str
        The names of the configured sinks. Each holds back the journals for which it has committed
        an offset; the offsets of other sinks are ignored. A journal with no such offset is kept.
    max_age_s, max_bytes : float
        The limits on the age of a journal and on the size of the store.
    """

    store: WritableStore
    sinks: Collection[str]
    max_age_s: float
    max_bytes: float

    def find_expired(self, now: float) -> list[tuple[str, Snapshot]]:
        """Return (instrument, new first snapshot) for each journal that exceeds the age limit."""
        truncations = []
        for journal in self._iter_journals():
            points = self._list_truncation_points(journal)
            ages = _compute_ages(journal.list_snapshots(), now)
            if expired := [point for point in points if ages.get(point, 0.0) > self.max_age_s]:
                truncations.append((journal.instrument, expired[-1]))
        return truncations

    def find_excess(self) -> tuple[str, Snapshot] | None:
        """Return the next (instrument, new first snapshot) if the store exceeds the size limit.

        The largest journal is truncated first, so that one instrument's flood of scans does not
        evict the history of the others.
        """
        if self.store.get_used_bytes() > self.max_bytes:
            sizes = {journal: _estimate_bytes(journal) for journal in self._iter_journals()}
            for journal in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if points := self._list_truncation_points(journal):
                    return journal.instrument, points[0]
        return None

    def delete_step(self, instrument: str, start: Snapshot) -> bool:
        """Delete a bounded number of rows before `start`, and return whether more may remain."""
        _, events = self._get_min_offsets(instrument)
        bounds = {"name": instrument, "id": start.id, "seq": start.after_seq, "events": events}
        is_urgent = self.store.get_used_bytes() > _URGENT_SIZE_RATIO * self.max_bytes
        quota = _URGENT_ROWS_PER_STEP if is_urgent else _ROWS_PER_STEP
        with self.store.begin_transaction() as connection:
            for table, condition in _OBSOLETE_ROWS:
                rows = f"SELECT rowid FROM {table} WHERE instrument = :name AND {condition}"
                sql = f"DELETE FROM {table} WHERE rowid IN ({rows} LIMIT {quota})"
                quota -= connection.execute(sql, bounds).rowcount
        return not quota

    def _iter_journals(self) -> Iterator[Journal]:
        for (name,) in self.store.fetch_rows("SELECT DISTINCT instrument FROM sink_offsets"):
            yield Journal(self.store, name)
            time.sleep(_YIELD_S)

    def _get_min_offsets(self, instrument: str) -> tuple[int, int]:
        """Return the result seq and the event number that every configured sink has reached."""
        sql = f"""SELECT min(result_seq), min(event_number) FROM sink_offsets
                  WHERE instrument = ? AND sink IN ({",".join("?" * len(self.sinks))})"""
        ((result_seq, event_number),) = self.store.fetch_rows(sql, instrument, *self.sinks)
        return result_seq or 0, event_number or 0

    def _list_truncation_points(self, journal: Journal) -> list[Snapshot]:
        """Return the snapshots that are preceded by rows, with all those results delivered."""
        snapshots = journal.list_snapshots()
        delivered_seq, _ = self._get_min_offsets(journal.instrument)
        # Scans precede the first snapshot only after an interrupted truncation.
        if snapshots and journal.get_first_seq() > snapshots[0].after_seq:
            del snapshots[0]
        return [snapshot for snapshot in snapshots if snapshot.after_seq <= delivered_seq]


def _estimate_bytes(journal: Journal) -> float:
    """Estimate the size of a journal's scans, from a sample, plus that of its entries."""
    first_seq = journal.get_first_seq()
    count = journal.get_last_seq() - first_seq + 1
    seqs = (first_seq + count * index // _SIZE_SAMPLE_COUNT for index in range(_SIZE_SAMPLE_COUNT))
    sql = f"""SELECT (SELECT ?2 * ifnull(avg(length(record) + length(result)), 0) FROM scans
                      WHERE instrument = ?1 AND seq IN ({",".join(map(str, seqs))}))
                   + (SELECT total(length(body)) FROM entries WHERE instrument = ?1)"""
    return journal.fetch_rows(sql, count)[0][0]


def _compute_ages(snapshots: list[Snapshot], now: float) -> dict[Snapshot, float]:
    """Return the age of each snapshot in seconds, with each gap between two capped at a day.

    A running daemon takes at least two snapshots a day, so a longer gap is downtime or a clock
    step. With the cap, a wrong clock cannot empty the store.
    """
    ages, age, next_time = {}, 0.0, now
    for snapshot in reversed(snapshots):
        age += min(max(next_time - snapshot.time, 0.0), DAY_S)
        ages[snapshot], next_time = age, snapshot.time
    return ages
