"""Periodic maintenance of the store: sink offsets, WAL checkpoints and retention."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from calibd.config.settings import RetentionSettings
from calibd.daemon.supervisor import Supervisor
from calibd.store.journal import Snapshot
from calibd.store.retention import DAY_S, Pruner
from calibd.store.rows import SinkOffset, WriteBatch
from calibd.store.schema import DamagedStoreError, StoreError

log = logging.getLogger(__name__)

_AGE_CHECK_INTERVAL_S = 600.0
# Pending scans are committed in this pause between two deletion steps.
_DELETE_PAUSE_S = 0.008
# Commits wait for the disk while a checkpoint is synced. So a busy store gets many small
# checkpoints, by scan count, and an idle one few, by time.
_CHECKPOINT_POLL_S = 0.1
_CHECKPOINT_INTERVAL_SCANS = 100
_CHECKPOINT_INTERVAL_S = 5.0


class Housekeeper:
    """Runs each job in its own task, so that a long deletion or a full disk delays no other.

    Parameters
    ----------
    get_retention : callable
        Returns the current retention settings, which a reload may replace.
    """

    def __init__(
        self, supervisor: Supervisor, get_retention: Callable[[], RetentionSettings]
    ) -> None:
        self._supervisor = supervisor
        self._store, self._committer = supervisor.store, supervisor.committer
        self._get_retention = get_retention
        self._stored_offsets: set[SinkOffset] = set()
        self._age_check_time = self._checkpoint_time = -math.inf
        self._checkpoint_scan_count = 0

    async def run(self) -> None:
        """Run the jobs until cancelled. Corruption of the store raises `DamagedStoreError`."""
        check_file = partial(asyncio.to_thread, self._store.check_file_identity)
        async with asyncio.TaskGroup() as tasks:
            for job in (self._store_offsets, check_file, self._apply_retention):
                tasks.create_task(_run_periodically(job, 1.0))
            tasks.create_task(_run_periodically(self._checkpoint_if_due, _CHECKPOINT_POLL_S))

    async def _store_offsets(self) -> None:
        """Commit the offsets that have moved. After a crash, a sink repeats what followed them."""
        services = self._supervisor.list_services()
        offsets = {sink.offset for service in services for sink in service.sinks}
        if moved := offsets - self._stored_offsets:
            await self._committer.commit_batch(WriteBatch(sink_offsets=list(moved)))
        self._stored_offsets = offsets

    async def _checkpoint_if_due(self) -> None:
        scan_count, now = self._committer.scan_count, time.monotonic()
        is_busy = scan_count - self._checkpoint_scan_count >= _CHECKPOINT_INTERVAL_SCANS
        if is_busy or now - self._checkpoint_time >= _CHECKPOINT_INTERVAL_S:
            self._checkpoint_scan_count, self._checkpoint_time = scan_count, now
            await asyncio.to_thread(self._store.checkpoint_wal)

    async def _apply_retention(self) -> None:
        retention, sinks = self._get_retention(), self._supervisor.sink_names
        max_age_s, max_bytes = retention.days * DAY_S, retention.size_mb * 1e6
        pruner = Pruner(self._store, sinks, max_age_s, max_bytes)
        if time.monotonic() - self._age_check_time > _AGE_CHECK_INTERVAL_S:
            self._age_check_time = time.monotonic()
            for expired in await asyncio.to_thread(pruner.find_expired, time.time()):
                await self._truncate_journal(pruner, *expired)
        while self._get_retention() is retention and (
            excess := await asyncio.to_thread(pruner.find_excess)
        ):
            await self._truncate_journal(pruner, *excess)

    async def _truncate_journal(self, pruner: Pruner, instrument: str, start: Snapshot) -> None:
        while await self._committer.run_write(partial(pruner.delete_step, instrument, start)):
            await asyncio.sleep(_DELETE_PAUSE_S)


async def _run_periodically(job: Callable[[], Awaitable[None]], period_s: float) -> None:
    is_failing = False
    while True:
        await asyncio.sleep(period_s)
        try:
            await job()
        except DamagedStoreError:
            raise
        except (StoreError, OSError) as error:
            if not is_failing:
                log.warning("store maintenance failed, and will be retried: %s", error)
            is_failing = True
        else:
            is_failing = False
