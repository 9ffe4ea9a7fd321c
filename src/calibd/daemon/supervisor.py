"""Supervision of a daemon's instruments: each is restarted independently of the others."""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import Container

from calibd.config.models import load_configured_models
from calibd.config.settings import Config, InstrumentSettings
from calibd.connectors.registry import create_connectors, list_sink_names
from calibd.daemon.committer import GroupCommitter
from calibd.daemon.event_sourcing import LostStateError, build_state_reset
from calibd.daemon.instrument import STARTING_ADVICE, STOPPED_ADVICE, InstrumentService
from calibd.daemon.refits import RefitWorker
from calibd.errors import CalibdError, InputError
from calibd.messages.commands import ControlRequest, ControlResponse
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action
from calibd.messages.outbound import Reply, StatusMessage
from calibd.store.journal import Journal
from calibd.store.rows import WriteBatch
from calibd.store.schema import DamagedStoreError
from calibd.store.store import WritableStore

log = logging.getLogger(__name__)

# A failed instrument is restarted at this interval, so that repairing its file is sufficient.
_RETRY_INTERVAL_S = 10.0
_HEARTBEAT_TIMEOUT_S = 30.0
_COMMIT_POLL_S = 1.0


class _SupervisedInstrument:
    """A configured instrument, with its `service` if it is running and its `error` if not."""

    def __init__(self, config: Config, settings: InstrumentSettings) -> None:
        self.config, self.settings = config, settings
        self.task: asyncio.Task[None] | None = None
        self.service: InstrumentService | None = None
        self.error = STARTING_ADVICE
        self.is_state_lost = False
        self.start_lock = asyncio.Lock()
        self.start_attempted = asyncio.Event()
        self.retry_requested = asyncio.Event()
        self.stop_requested = asyncio.Event()

    def matches_config(self, other: _SupervisedInstrument) -> bool:
        """Return whether this one runs with the settings and model files of `other`."""
        shared_config = copy.replace(self.config, instruments=other.config.instruments)
        if not self.service or (self.settings, shared_config) != (other.settings, other.config):
            return False
        running_ids = self.service.configured_model_ids
        try:
            models = load_configured_models(other.settings)
        except InputError:
            return False
        return running_ids == {product: model.id for product, model in models.items()}


class Supervisor:
    """Starts, restarts and stops the instruments. Any thread may read its state.

    Parameters
    ----------
    tasks : asyncio.TaskGroup
        Owns the instruments' tasks. Corruption of the store fails it with `DamagedStoreError`.

    Attributes
    ----------
    committer : GroupCommitter
        Shared by all instruments. The caller runs it.
    sink_names : list of str
        The sinks that the current configuration enables.
    """

    def __init__(self, config: Config, store: WritableStore, tasks: asyncio.TaskGroup) -> None:
        self.store = store
        self.committer = GroupCommitter(store)
        self.sink_names = list_sink_names(config)
        self._worker = RefitWorker(store.models)
        self._tasks = tasks
        # Listed now, so that the daemon is reported as not ready before `apply_config`.
        self._instruments = _create_instruments(config)
        self._started_names: set[str] = set()
        self.record_heartbeat()

    @property
    def is_responsive(self) -> bool:
        """Whether the event loop has recorded a heartbeat recently."""
        return time.monotonic() - self._heartbeat_time < _HEARTBEAT_TIMEOUT_S

    @property
    def all_failed(self) -> bool:
        """Whether no instrument is running, and no command could start one."""
        return not any(item.service or item.is_state_lost for item in self._instruments.values())

    def get_service(self, name: str) -> InstrumentService | None:
        """Return the instrument's service, or None if it is unknown or not running."""
        instrument = self._instruments.get(name)
        return instrument.service if instrument else None

    def list_services(self) -> list[InstrumentService]:
        """Return the services that are running."""
        return [service for item in self._instruments.values() if (service := item.service)]

    def list_statuses(self) -> list[StatusMessage]:
        """Return the status of every configured instrument."""
        return [
            service.status
            if (service := instrument.service)
            else StatusMessage(instrument=name, online=False, advice=instrument.error)
            for name, instrument in self._instruments.items()
        ]

    def record_heartbeat(self) -> None:
        """Record that the event loop is running. Call it once a second."""
        self._heartbeat_time = time.monotonic()

    async def apply_config(self, config: Config) -> None:
        """Start and stop instruments to match `config`; unchanged ones keep running.

        The call may be cancelled, provided that `stop` follows.
        """
        requested = _create_instruments(config)
        unchanged = {
            name: instrument
            for name, instrument in self._instruments.items()
            if name in requested
            and await asyncio.to_thread(instrument.matches_config, requested[name])
        }
        await self.stop(exclude=unchanged)
        # Replaced and never mutated, since other threads iterate over it.
        self._instruments = requested | unchanged
        self.sink_names = list_sink_names(config)
        for name, instrument in requested.items():
            if name not in unchanged:
                instrument.task = self._tasks.create_task(self._supervise_instrument(instrument))
                await instrument.start_attempted.wait()

    async def stop(self, exclude: Container[str] = ()) -> None:
        """Stop every instrument cleanly, except those named in `exclude`."""
        instruments = [item for name, item in self._instruments.items() if name not in exclude]
        for instrument in instruments:
            instrument.stop_requested.set()
            instrument.retry_requested.set()
        if tasks := [instrument.task for instrument in instruments if instrument.task]:
            await asyncio.wait(tasks)

    async def _supervise_instrument(self, instrument: _SupervisedInstrument) -> None:
        while not instrument.stop_requested.is_set():
            try:
                async with instrument.start_lock:
                    await self._start_service(instrument)
                if instrument.service:
                    await instrument.service.run(instrument.stop_requested)
                instrument.error = STOPPED_ADVICE
            except* DamagedStoreError:
                raise
            except* Exception as errors:
                self._record_failure(instrument, errors.exceptions[0])
            instrument.service = None
            instrument.start_attempted.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(instrument.retry_requested.wait(), _RETRY_INTERVAL_S)
            instrument.retry_requested.clear()

    def _record_failure(self, instrument: _SupervisedInstrument, error: Exception) -> None:
        is_expected = isinstance(error, CalibdError | OSError)
        message = str(error) if is_expected else f"internal error: {error!r}"
        instrument.is_state_lost = isinstance(error, LostStateError)
        # If the only instrument fails its first start, the daemon exits and prints the message.
        is_only_start = len(self._instruments) == 1 and not instrument.start_attempted.is_set()
        if message != instrument.error and (instrument.is_state_lost or not is_only_start):
            name = instrument.settings.name
            log.error("%s: %s", name, message, exc_info=None if is_expected else error)
        instrument.error = message

    async def _start_service(self, instrument: _SupervisedInstrument) -> None:
        config, settings = instrument.config, instrument.settings
        if settings.name in self._started_names:
            # The previous service's last commit may be in progress, and its `seq` would be reused.
            barrier = self.committer.commit_batch(WriteBatch())
            while not (await asyncio.wait([barrier], timeout=_COMMIT_POLL_S))[0]:
                instrument.error = self.committer.error or instrument.error
                instrument.start_attempted.set()
                if instrument.stop_requested.is_set():
                    return
        self._started_names.add(settings.name)

        def create_service() -> InstrumentService:
            journal = Journal(self.store, settings.name)
            source, sinks = create_connectors(config, settings, journal)
            return InstrumentService(
                config, settings, journal, source, sinks, self.committer, self._worker
            )

        instrument.service = await asyncio.to_thread(create_service)
        instrument.is_state_lost = False
        instrument.start_attempted.set()

    async def handle_request(self, request: ControlRequest) -> ControlResponse:
        """Execute a request from the local control channel."""
        command, instrument = request.command, self._instruments.get(request.instrument)
        if not command:
            reply = Reply(True, "")
        elif not instrument:
            reply = Reply(False, "the daemon has no such instrument")
        elif instrument.service:
            reply = await instrument.service.execute_command(command, request.model_file)
        elif instrument.is_state_lost and command.action == Action.ROLLBACK and not command.model:
            reply = await self._reset_state(instrument, command)
        else:
            reply = Reply(False, instrument.error)
        return ControlResponse(reply, self.list_statuses())

    async def _reset_state(self, instrument: _SupervisedInstrument, command: Command) -> Reply:
        async with instrument.start_lock:
            if not instrument.is_state_lost:
                return Reply(False, "its state has just been restored, and so was not reset")
            batch = build_state_reset(Journal(self.store, instrument.settings.name), command)
            await self.committer.commit_batch(batch)
        instrument.retry_requested.set()
        return Reply(True, batch.audit[0].message)


def _create_instruments(config: Config) -> dict[str, _SupervisedInstrument]:
    return {item.name: _SupervisedInstrument(config, item) for item in config.instruments}
