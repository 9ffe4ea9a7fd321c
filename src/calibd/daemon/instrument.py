"""One instrument's pipeline: source, decode, monitor, commit, acknowledge, sinks."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from calibd.config.settings import Config, InstrumentSettings
from calibd.connectors.base import SCAN_KINDS, MessageKind, OutputBatch, RawMessage, Sink, Source
from calibd.daemon.batching import AdaptiveBatcher
from calibd.daemon.committer import GroupCommitter
from calibd.daemon.counters import InstrumentCounters
from calibd.daemon.dispatcher import MessageDispatcher
from calibd.daemon.event_sourcing import restore_monitor
from calibd.daemon.refits import RefitCoordinator, RefitWorker
from calibd.daemon.watchdog import InactivityWatchdog
from calibd.messages.codec import to_utc_datetime
from calibd.messages.inbound import Command
from calibd.messages.kinds import EventType
from calibd.messages.outbound import Event, Reply, Result, StatusMessage
from calibd.monitor.refits import RefitOutcome, RefitRequest
from calibd.status import Status
from calibd.store.journal import Journal
from calibd.store.rows import WriteBatch

STARTING_ADVICE = "calibd is starting."
STOPPED_ADVICE = "calibd was stopped."
_SILENT_ADVICE = "Scans have stopped coming; check the instrument and its publisher."

# During a backlog, more messages follow the acknowledgements within this time.
_BACKLOG_GAP_S = 0.25
# The limit on each step of a shutdown: the last batch, closing the connectors, the last commit.
_SHUTDOWN_TIMEOUT_S = 3.0
# Retention truncates only at a snapshot, so large messages force one before their count would.
_SNAPSHOT_INTERVAL_BYTES = 32 * 2**20


class InstrumentService:
    """Runs one instrument. Construction restores its state, blocks, and may raise `CalibdError`.

    Only the pipeline task touches the monitor; other work reaches it through a task queue. Any
    thread may read the attributes.

    Attributes
    ----------
    configured_model_ids : dict
        The id of each product's configured model.
    last_seq : int
        The number of the last committed scan.
    latest_result : Result or None
        The last result committed since the start.
    summary : Summary
        The monitor's state, refreshed after a commit and at least once a second.
    status : StatusMessage
        The status last given to the sinks.
    """

    _tasks: asyncio.TaskGroup

    def __init__(
        self,
        config: Config,
        settings: InstrumentSettings,
        journal: Journal,
        source: Source,
        sinks: Sequence[Sink],
        committer: GroupCommitter,
        worker: RefitWorker,
    ) -> None:
        self.settings, self.journal = settings, journal
        self.source, self.sinks = source, sinks
        self._committer = committer
        self._aggregate, self.configured_model_ids = restore_monitor(settings, journal)
        self._dispatcher = MessageDispatcher(self._aggregate, settings.scan, config.commands)
        self._batcher = AdaptiveBatcher(len(config.instruments))
        self._watchdog = InactivityWatchdog(settings.silence_s)
        self.refits = RefitCoordinator(self._aggregate, worker)
        self.counters = InstrumentCounters()

        self.last_seq = self._aggregate.seq
        last_scans = journal.get_scans([self.last_seq])
        self._last_scan_time = last_scans[0].received if last_scans else None
        self.latest_result: Result | None = None
        self.summary = self._aggregate.monitor.get_summary()
        self.status = StatusMessage(instrument=settings.name, online=False, advice=STARTING_ADVICE)

        self._task_queue: deque[Callable[[], Awaitable[None]]] = deque()
        self._pending_replies: set[asyncio.Future[Reply]] = set()
        self._refit_task: asyncio.Task[None] | None = None
        self._is_stopping = self._is_refresh_due = False
        self._drain_deadline = self._backlog_deadline = 0.0
        self._bytes_since_snapshot = 0
        self._result_state: tuple[Status, str, bool] | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Process messages until `stop` is set; then drain the backlog and close the connectors."""
        connectors = [*self.sinks, self.source]
        try:
            async with asyncio.TaskGroup() as self._tasks:
                start_task = self._tasks.create_task
                pipeline = start_task(self._run_pipeline())
                io_tasks = [start_task(connector.run()) for connector in connectors]
                status_tasks = start_task(self._watch_source()), start_task(self._run_timer())
                await stop.wait()

                drain_timeout_s = self.source.drain_timeout_s
                self._is_stopping, self._drain_deadline = True, time.monotonic() + drain_timeout_s
                self.source.interrupt_wait()
                await asyncio.wait([pipeline], timeout=drain_timeout_s + _SHUTDOWN_TIMEOUT_S)
                for task in filter(None, (pipeline, self._refit_task, *status_tasks)):
                    task.cancel()
                self.refits.cancel_waits()
                self._publish_status()
                closing = [start_task(connector.close()) for connector in connectors]
                await asyncio.wait(closing, timeout=_SHUTDOWN_TIMEOUT_S)
                for task in closing + io_tasks:
                    task.cancel()
        finally:
            reply = Reply(False, "The instrument stopped before it replied; see `calibd audit`.")
            for future in self._pending_replies:
                _resolve_reply(future, reply)
        offsets = WriteBatch(sink_offsets=[sink.offset for sink in self.sinks])
        await asyncio.wait([self._committer.commit_batch(offsets)], timeout=_SHUTDOWN_TIMEOUT_S)

    async def _run_pipeline(self) -> None:
        await self._commit_and_refresh()
        while not self._is_stopping or await self._wait_for_backlog():
            if self.refits.is_due and not self._is_stopping:
                request = await asyncio.to_thread(self.refits.prepare_request)
                self._refit_task = self._tasks.create_task(self._run_refit(request))
            if self._task_queue:
                await self._task_queue.popleft()()
            elif await self.source.wait_for_messages():
                await self._process_messages(self.source.take_messages(self._batcher.batch_size))
            if self._is_refresh_due:
                self._refresh_status()
            is_large = self._bytes_since_snapshot > _SNAPSHOT_INTERVAL_BYTES
            if is_large or self._aggregate.is_snapshot_due(time.time()):
                await self._commit_snapshot()
        await self._commit_snapshot()

    async def _wait_for_backlog(self) -> bool:
        """While stopping, return whether another message arrives in time to be processed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._backlog_deadline - time.monotonic()):
                while not await self.source.wait_for_messages():
                    pass
                return time.monotonic() < self._drain_deadline
        return False

    async def _process_messages(self, messages: Sequence[RawMessage]) -> None:
        self._bytes_since_snapshot += sum(len(message.payload) for message in messages)
        first = messages[0]
        if first.kind in SCAN_KINDS:
            await self._process_scans(messages)
        elif first.kind is MessageKind.COMMAND:
            dispatch = partial(self._dispatcher.dispatch_command, first)
            command_id, command, reply = await asyncio.to_thread(dispatch)
            await self._commit_and_refresh()
            self.refits.route_reply(command, partial(self.source.send_reply, command_id), reply)
        else:
            await self._batcher.run(partial(self._dispatcher.dispatch_message, first))
            await self._commit_and_refresh()

    async def _process_scans(self, messages: Sequence[RawMessage]) -> None:
        was_silent = self._watchdog.is_silent
        self._watchdog.record_scan()
        await self._batcher.run(partial(self._dispatcher.dispatch_scans, messages), len(messages))
        output = await self._commit_output()
        self.counters.observe_latency(messages)
        if len(messages) > 1:
            self._backlog_deadline = time.monotonic() + _BACKLOG_GAP_S
        # Any other change that a scan makes to the summary can wait for the timer.
        result = self.latest_result
        state = (result.status, result.product, result.provisional) if result else None
        if output.events or was_silent or state != self._result_state:
            self._result_state, self._is_refresh_due = state, True

    async def _commit_output(self) -> OutputBatch:
        """Commit the monitor's output, then acknowledge its input, then deliver it to the sinks."""
        output = self._aggregate.take_output()
        # With nothing to commit, still yield to the other instruments.
        await (self._committer.commit_batch(output.rows) if output.rows else asyncio.sleep(0))
        self.source.acknowledge_messages()
        if output.scans:
            self.last_seq, self._last_scan_time = output.scans[-1].seq, output.scans[-1].received
            self.latest_result = output.results[-1]
        self.counters.count_output(output)
        for sink in self.sinks:
            sink.deliver_output(output)
        return output

    async def _commit_and_refresh(self) -> None:
        await self._commit_output()
        self._refresh_status()

    async def _commit_snapshot(self) -> None:
        self._bytes_since_snapshot = 0
        await self._batcher.run(partial(self._aggregate.record_snapshot, time.time()))
        await self._commit_and_refresh()

    def _queue_task[T](
        self, task: Callable[[], T], on_commit: Callable[[T], None] = lambda _: None
    ) -> None:
        """Run `task` in a thread between batches, commit, and pass its result to `on_commit`."""

        async def run() -> None:
            result = await asyncio.to_thread(task)
            await self._commit_and_refresh()
            on_commit(result)

        self._task_queue.append(run)
        self.source.interrupt_wait()

    async def execute_command(self, command: Command, model_file: bytes) -> Reply:
        """Execute a local command between batches. A refit or deploy returns after its fit."""
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._pending_replies.add(future)
        future.add_done_callback(self._pending_replies.discard)
        self._queue_task(
            lambda: self._dispatcher.execute_command(command, model_file, time.time()),
            partial(self.refits.route_reply, command, partial(_resolve_reply, future)),
        )
        return await future

    async def _run_refit(self, request: RefitRequest | RefitOutcome) -> None:
        outcome = await self.refits.fit(request)
        self._queue_task(partial(self.refits.record_outcome, outcome), self.refits.finish_refit)

    async def _watch_source(self) -> None:
        while True:
            if event := await self.source.wait_for_state_change():
                self._queue_task(partial(self._aggregate.record_event, event))
            self._publish_status()

    async def _run_timer(self) -> None:
        """Once a second, check for silence, and request a refresh of the summary and status."""
        # A random phase, since 100 instruments refreshing at once would delay scans.
        await asyncio.sleep(random.random())
        while True:
            context = self._dispatcher.context
            is_idle = self.summary.status is Status.CHECK or (context and not context.running)
            if is_idle or self.source.error or self._committer.error:
                self._watchdog.restart_timer()
            if self._watchdog.check_timeout():
                now = time.time()
                event = Event(type=EventType.INSTRUMENT_SILENT, time=now, message=_SILENT_ADVICE)
                self._queue_task(partial(self._aggregate.record_event, event))
            self._is_refresh_due = True
            self.source.interrupt_wait()
            # The pipeline cannot report this, as it is waiting for the commit.
            if self._committer.error:
                self._publish_status()
            await asyncio.sleep(1)

    def _refresh_status(self) -> None:
        self._is_refresh_due = False
        self.summary = self._aggregate.monitor.get_summary()
        self._publish_status()

    def _publish_status(self) -> None:
        """Give the sinks the monitor's status, unless a failure outside it takes precedence."""
        if self._is_stopping:
            failure = STOPPED_ADVICE
        elif self.source.error:
            failure = f"No scans can be received: {self.source.error}."
        elif error := self._committer.error:
            failure = f"Scans wait in the broker, as {error}; free disk space or check the disk."
        else:
            failure = _SILENT_ADVICE if self._watchdog.is_silent else ""
        summary, last_scan = self.summary, self._last_scan_time
        status = Status.FAILURE if failure else summary.status
        current_product = summary.products.get(summary.product)
        candidates = (product.candidate for product in summary.products.values())
        self.status = StatusMessage(
            instrument=self.settings.name,
            online=not (self._is_stopping or self.source.error),
            status=status.label,
            status_code=status.value,
            advice=failure or summary.advice,
            model=current_product.model if current_product else "",
            product=summary.product,
            provisional=current_product.provisional if current_product else False,
            stage=summary.stage,
            candidate=next(filter(None, candidates), ""),
            last_scan=None if last_scan is None else to_utc_datetime(last_scan),
        )
        for sink in self.sinks:
            sink.set_status(self.status, is_stopping=self._is_stopping)


def _resolve_reply(future: asyncio.Future[Reply], reply: Reply) -> None:
    if not future.done():
        future.set_result(reply)
