"""Refits in a worker process, so that a crash or a hang in a fit never stops scoring."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from calibd.daemon.event_sourcing import EventSourcedMonitor, format_error
from calibd.drift.projection import get_drift_projection
from calibd.errors import CalibdError
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action
from calibd.messages.outbound import Reply
from calibd.model import file
from calibd.model.model import decode_model
from calibd.monitor.refits import RefitOutcome, RefitRequest
from calibd.store.store import ModelRepository

log = logging.getLogger(__name__)

# A refit takes seconds; this allows for a large calibration set on a slow, loaded PC.
_FIT_TIMEOUT_S = 300.0
# Gives the worker a quarter of a contended core. At 10 it would get a tenth, and results have no
# value until the fit ends.
_WORKER_NICENESS = 5

type ReplyHandler = Callable[[Reply], None]


class RefitWorker:
    """Runs the refits of all instruments one at a time.

    Each gets a new process, so that scikit-learn and the fit's memory do not stay resident.
    """

    def __init__(self, models: ModelRepository) -> None:
        self._models = models
        self._lock = asyncio.Lock()

    async def fit(self, request: RefitRequest) -> RefitOutcome:
        """Run a refit, and add its candidate to the repository. A failure is an outcome too."""
        try:
            async with self._lock:
                return await self._fit_in_process(request)
        except Exception as error:
            if not isinstance(error, CalibdError | OSError):
                log.exception("the fit failed")
            description = str(error) if isinstance(error, OSError) else format_error(error)
            return RefitOutcome(refit_id=request.refit_id, message=f"the fit failed: {description}")

    async def _fit_in_process(self, request: RefitRequest) -> RefitOutcome:
        context = multiprocessing.get_context("spawn")
        pipe, child_pipe = context.Pipe()
        process = context.Process(target=_run_worker, args=(child_pipe,), daemon=True)
        with pipe:
            with child_pipe:
                process.start()
            exchange = asyncio.create_task(asyncio.to_thread(self._call_worker, pipe, request))
            try:
                finished, _ = await asyncio.wait([exchange], timeout=_FIT_TIMEOUT_S)
            finally:
                process.kill()
                process_exit = asyncio.to_thread(process.join)
                await asyncio.gather(exchange, process_exit, return_exceptions=True)
        if not finished:
            raise CalibdError(f"it was stopped after {_FIT_TIMEOUT_S:g} s")
        return exchange.result()

    def _call_worker(self, pipe: Connection, request: RefitRequest) -> RefitOutcome:
        try:
            pipe.send(request)
            outcome, model_file = pipe.recv()
        except EOFError, OSError:
            raise CalibdError("its process crashed") from None
        if model_file:
            candidate = decode_model(model_file, "the candidate")
            self._models.add_model(candidate)
            # Fills the cache while scoring continues; at activation, scans would wait for it.
            if not candidate.correction:
                get_drift_projection(candidate)
        return outcome


def _run_worker(pipe: Connection) -> None:
    # These signals may reach the whole process group. The daemon kills this process itself, and
    # so can tell a shutdown from a failed fit.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(_WORKER_NICENESS)
    from calibd.refit import run_refit

    outcome, candidate = run_refit(pipe.recv())
    pipe.send((outcome, file.encode_model(candidate) if candidate else b""))


def _exit_with_parent() -> None:
    """Exit when the daemon does, so that a killed daemon leaves no hung fit."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class RefitCoordinator:
    """One instrument's refits, and the commands that wait for their outcomes.

    For each refit, call `prepare_request`, `fit`, `record_outcome` and, after the commit,
    `finish_refit`. Only `fit` may overlap scoring. Every failure becomes an outcome, so that the
    monitor stops waiting and no refit is retried for ever.

    Attributes
    ----------
    last_duration_s : float or None
        The duration of the last fit, including its wait for the worker.
    """

    def __init__(self, aggregate: EventSourcedMonitor, worker: RefitWorker) -> None:
        self.last_duration_s: float | None = None
        self._aggregate = aggregate
        self._worker = worker
        self._is_running = False
        self._started_id: int | None = None
        self._reply_handlers: dict[int, list[ReplyHandler]] = {}

    @property
    def _pending_id(self) -> int | None:
        return self._aggregate.monitor.pending_refit_id

    @property
    def is_due(self) -> bool:
        """Whether the monitor has a pending refit that can be started now."""
        return not self._is_running and self._pending_id not in (None, self._started_id)

    def prepare_request(self) -> RefitRequest | RefitOutcome:
        """Return the request for the refit that is due, or else a failed outcome. This blocks."""
        refit_id = self._started_id = self._pending_id
        assert refit_id is not None
        self._is_running = True
        try:
            return self._aggregate.monitor.build_refit_request()
        except Exception as error:
            log.exception("%s: the refit could not be prepared", self._aggregate.journal.instrument)
            message = f"it could not be prepared ({format_error(error)})"
            return RefitOutcome(refit_id=refit_id, message=message)

    async def fit(self, request: RefitRequest | RefitOutcome) -> RefitOutcome:
        """Fit the return value of `prepare_request`."""
        if isinstance(request, RefitOutcome):
            return request
        start_time = time.monotonic()
        outcome = await self._worker.fit(request)
        self.last_duration_s = time.monotonic() - start_time
        return outcome

    def record_outcome(self, outcome: RefitOutcome) -> Reply:
        """Pass `outcome` to the monitor, and return its reply. This blocks."""
        reply = self._aggregate.handle_input(outcome, time.time())
        if not reply.ok and self._pending_id == outcome.refit_id:
            failure = RefitOutcome(refit_id=outcome.refit_id, message=reply.message)
            self._aggregate.handle_input(failure, time.time())
        return reply

    def finish_refit(self, reply: Reply) -> None:
        """Answer the commands that waited for this refit, or for one that was superseded."""
        self._is_running = False
        superseded = Reply(False, "The refit was superseded.")
        for refit_id in self._reply_handlers.keys() - {self._pending_id if self.is_due else None}:
            self._send_replies(refit_id, reply if refit_id == self._started_id else superseded)

    def route_reply(self, command: Command | None, handler: ReplyHandler, reply: Reply) -> None:
        """Pass `reply` to `handler`, unless `command` requested a refit: then await its outcome."""
        refit_id = self._pending_id
        requests_refit = reply.ok and command and command.action in (Action.REFIT, Action.DEPLOY)
        if requests_refit and refit_id is not None and (self._is_running or self.is_due):
            self._reply_handlers.setdefault(refit_id, []).append(handler)
        else:
            handler(reply)

    def cancel_waits(self) -> None:
        """Tell the commands that still wait that the instrument is stopping."""
        reply = Reply(False, "The instrument has stopped; the refit will run at its next start.")
        for refit_id in list(self._reply_handlers):
            self._send_replies(refit_id, reply)

    def _send_replies(self, refit_id: int, reply: Reply) -> None:
        for handler in self._reply_handlers.pop(refit_id):
            handler(reply)
