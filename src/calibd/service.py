"""The composition root: starts the daemon's components, and handles reload and shutdown."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
import time
from pathlib import Path

import msgspec

from calibd.config.file import load_config
from calibd.connectors.mqtt.broker import run_embedded_broker
from calibd.daemon.housekeeping import Housekeeper
from calibd.daemon.supervisor import Supervisor
from calibd.daemon.systemd import send_notification
from calibd.errors import CalibdError, InputError
from calibd.store.store import open_for_writing
from calibd.web.server import serve_control, serve_http

log = logging.getLogger(__name__)

# The default of 5 ms would be added to a scan's latency whenever another thread held the GIL.
_SWITCH_INTERVAL_S = 0.0005
_HEARTBEAT_PERIOD_S = 1.0


class Daemon:
    """The daemon for the configuration file at `path`.

    Attributes
    ----------
    reload_requested : asyncio.Event
        Set it to make `run` reload the configuration and the model files.

    Raises
    ------
    InputError
        If the configuration is invalid or has no instrument.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._config = load_config(path)
        if not self._config.instruments:
            raise InputError(f"{path}: there is no [[instrument]] to run")
        self._stop_requested = asyncio.Event()
        self.reload_requested = asyncio.Event()

    def stop(self) -> None:
        """Make `run` finish the messages that it has received, and return."""
        self._stop_requested.set()

    async def run(self) -> None:
        """Serve until `stop` is called.

        Raises
        ------
        CalibdError, OSError
            If the daemon cannot start or its store is damaged; never as an exception group.
        """
        config = self._config
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(open_for_writing(config.state_dir))
            if config.mqtt.embedded:
                stack.enter_context(run_embedded_broker(config.mqtt, config.state_dir))
            try:
                async with asyncio.TaskGroup() as tasks:
                    supervisor = Supervisor(config, store, tasks)
                    if config.http.listen:
                        stack.enter_context(serve_http(config.http, supervisor))
                    await self._serve_until_stopped(supervisor, tasks)
                return
            except* (CalibdError, OSError) as errors:
                error: BaseException = errors
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
        raise error

    async def _serve_until_stopped(self, supervisor: Supervisor, tasks: asyncio.TaskGroup) -> None:
        housekeeper = Housekeeper(supervisor, lambda: self._config.retention)
        coroutines = supervisor.committer.run(), housekeeper.run(), _send_heartbeats(supervisor)
        background_tasks = list(map(tasks.create_task, coroutines))
        async with serve_control(self._config.state_dir, supervisor.handle_request):
            # In a task, so that a stop does not wait for a slow start or reload.
            config_task = tasks.create_task(self._apply_configs(supervisor))
            await self._stop_requested.wait()
            send_notification("STOPPING=1")
            config_task.cancel()
            await supervisor.stop()
        for task in background_tasks:
            task.cancel()

    async def _apply_configs(self, supervisor: Supervisor) -> None:
        """Apply the initial configuration, and then each reloaded one."""
        await supervisor.apply_config(self._config)
        if supervisor.all_failed:
            raise CalibdError(supervisor.list_statuses()[0].advice)
        # Objects allocated so far are long-lived, so exclude them from full collections.
        gc.freeze()
        while True:
            send_notification("READY=1")
            await self.reload_requested.wait()
            self.reload_requested.clear()
            send_notification("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            await self._reload_config(supervisor)

    async def _reload_config(self, supervisor: Supervisor) -> None:
        old = self._config
        try:
            new = load_config(self._path)
        except (InputError, OSError) as error:
            log.error("the configuration was not reloaded: %s", error)
            return
        restart_only = {"state_dir": old.state_dir, "http": old.http}
        if old.mqtt.embedded or new.mqtt.embedded:
            restart_only["mqtt"] = old.mqtt
        for key, value in restart_only.items():
            if getattr(new, key) != value:
                log.warning("the change to `%s` takes effect at the next start", key)
        self._config = msgspec.structs.replace(new, **restart_only)
        await supervisor.apply_config(self._config)
        log.info("the configuration was reloaded")


async def _send_heartbeats(supervisor: Supervisor) -> None:
    while True:
        send_notification("WATCHDOG=1")
        supervisor.record_heartbeat()
        await asyncio.sleep(_HEARTBEAT_PERIOD_S)


async def run_daemon(path: Path) -> None:
    """Run a daemon as the whole process: SIGHUP reloads it, and SIGTERM or SIGINT stops it."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    daemon, loop = Daemon(path), asyncio.get_running_loop()

    def handle_signal(number: int, _frame: object) -> None:
        is_reload = signal.Signals(number).name == "SIGHUP"
        loop.call_soon_threadsafe(daemon.reload_requested.set if is_reload else daemon.stop)

    # Windows has no `add_signal_handler` and no SIGHUP, and stops a service with SIGBREAK.
    with contextlib.ExitStack() as stack:
        for name in ("SIGHUP", "SIGTERM", "SIGINT", "SIGBREAK"):
            if number := getattr(signal, name, None):
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        await daemon.run()
