"""Group commit: one transaction for the pending rows of all instruments, off the event loop."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import Histogram

from calibd.daemon.counters import BUCKETS_S
from calibd.store.rows import WriteBatch
from calibd.store.schema import DamagedStoreError, StoreError, is_corruption, to_store_error
from calibd.store.store import WritableStore

log = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 0.5
# A commit is reported as stalled after this time: 100 times what a busy hard disk takes.
_STALL_TIMEOUT_S = 10.0

type _PendingCommit = tuple[WriteBatch, asyncio.Future[None]]


class GroupCommitter:
    """Commits write batches in the order of their submission.

    Attributes
    ----------
    durations : prometheus_client.Histogram
        The duration of each successful transaction.
    scan_count : int
        The number of scans committed so far.
    """

    def __init__(self, store: WritableStore) -> None:
        self.durations = Histogram("commit_seconds", "", buckets=BUCKETS_S, registry=None)
        self.scan_count = 0
        self._store = store
        self._executor = ThreadPoolExecutor(1, "store")
        self._pending = asyncio.Queue[_PendingCommit]()
        self._write_error = ""
        self._start_time: float | None = None

    @property
    def error(self) -> str:
        """Why the store cannot be written; "" while it can. Safe to read from any thread."""
        start_time = self._start_time
        if start_time is not None and time.perf_counter() - start_time > _STALL_TIMEOUT_S:
            stalled = f"the disk has not finished a write in {_STALL_TIMEOUT_S:g} s"
            return self._write_error or stalled
        return self._write_error

    def commit_batch(self, batch: WriteBatch) -> asyncio.Future[None]:
        """Submit `batch`. The future is done once it is durable; disk errors are retried."""
        committed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pending.put_nowait((batch, committed))
        return committed

    async def run_write[T](self, write: Callable[[], T]) -> T:
        """Call `write` on the writer thread, between commits. Disk errors raise `StoreError`."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, write)
        except sqlite3.Error as error:
            if is_corruption(error) or isinstance(error, sqlite3.OperationalError):
                raise to_store_error(self._store.path, error) from error
            raise

    async def run(self) -> None:
        """Commit until cancelled. Corruption of the store raises `DamagedStoreError`."""
        try:
            while True:
                group = [await self._pending.get()]
                group += [self._pending.get_nowait() for _ in range(self._pending.qsize())]
                await self._commit_group(group)
        finally:
            self._executor.shutdown()

    async def _commit_group(self, group: list[_PendingCommit]) -> None:
        try:
            await self._commit_with_retry([batch for batch, _ in group])
        except DamagedStoreError:
            raise
        except Exception as error:
            # A row that the store rejects must fail only the instrument that submitted it.
            if len(group) > 1:
                for pending in group:
                    await self._commit_group([pending])
            elif not (committed := group[0][1]).cancelled():
                committed.set_exception(error)
        else:
            for _, committed in group:
                if not committed.cancelled():
                    committed.set_result(None)

    async def _commit_with_retry(self, batches: list[WriteBatch]) -> None:
        while True:
            start_time = self._start_time = time.perf_counter()
            try:
                await self.run_write(lambda: self._store.commit(batches))
                break
            except DamagedStoreError:
                raise
            except StoreError as error:
                if not self._write_error:
                    log.error("scans wait in the broker: %s", error)
                self._write_error = f"the store cannot be written ({error.__cause__})"
            finally:
                self._start_time = None
            await asyncio.sleep(_RETRY_INTERVAL_S)
        self.durations.observe(time.perf_counter() - start_time)
        self.scan_count += sum(len(batch.scans) for batch in batches)
        if self._write_error:
            log.info("%s can be written again", self._store.path)
            self._write_error = ""
