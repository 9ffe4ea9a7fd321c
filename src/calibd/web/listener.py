"""Running an aiohttp application with a connection limit and an inactivity timeout.

aiohttp has no limit on connections, and no timeout for a client that does not read its response.
Without both, idle or slow clients could use up the daemon's file descriptors.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

# Per listener. A browser opens up to six, and the usual descriptor limit is 1,024 (256 on macOS).
MAX_CONNECTIONS = 64
# Total time for a client to read the previous response and to send the next request's headers.
CLIENT_TIMEOUT_S = 5.0
# Pause after a failed accept, so that EMFILE does not cause a busy loop.
_ACCEPT_RETRY_S = 0.1
# At shutdown, time for responses in progress to be sent.
_SHUTDOWN_TIMEOUT_S = 0.5


def _is_server_error(record: logging.LogRecord) -> bool:
    """Filter out the traceback that aiohttp logs for each malformed request."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


log.addFilter(_is_server_error)


class _ConnectionLimiter:
    """Aborts a connection at its timeout, or evicts it to admit a new one."""

    def __init__(self) -> None:
        # Least recently used first. A connection's timer is cancelled while its handler runs.
        self._timers: dict[asyncio.Transport, asyncio.TimerHandle] = {}

    async def accept_connections(self, listener: socket.socket, server: web.Server) -> None:
        # `loop.create_server` accepts a whole backlog at once, which would exceed the limit.
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                transport, _ = await loop.connect_accepted_socket(server, client)
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            for closed in list(filter(_is_closed, self._timers)):
                self._abort_connection(closed)
            if len(self._timers) >= MAX_CONNECTIONS:
                # Evicting, not refusing, keeps /healthz reachable. Idle connections go first.
                self._abort_connection(min(self._timers, key=lambda t: self._timers[t].cancelled()))
            self._start_timer(transport)

    @web.middleware
    async def suspend_timer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (transport := request.transport) in self._timers:
            self._timers[transport].cancel()
        try:
            return await handler(request)
        finally:
            if transport and self._timers.pop(transport, None):
                self._start_timer(transport)

    def _start_timer(self, transport: asyncio.Transport) -> None:
        call_later = asyncio.get_running_loop().call_later
        self._timers[transport] = call_later(CLIENT_TIMEOUT_S, self._abort_connection, transport)

    def _abort_connection(self, transport: asyncio.Transport) -> None:
        self._timers.pop(transport).cancel()
        # `close` would wait for the client to read the write buffer.
        if not _is_closed(transport):
            transport.abort()


def _is_closed(transport: asyncio.Transport) -> bool:
    return transport.get_extra_info("socket").fileno() < 0


def bind_listener(host: str, port: int) -> socket.socket:
    """Return a non-blocking listening socket. An IPv6 wildcard address accepts IPv4 too."""
    is_ipv6 = ":" in host
    listener = socket.create_server(
        (host, port),
        family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
    )
    listener.setblocking(False)
    return listener


@contextlib.asynccontextmanager
async def serve_application(
    app: web.Application, listener: socket.socket, **options: Any
) -> AsyncIterator[None]:
    """Serve `app` on the running event loop while the context lasts.

    Parameters
    ----------
    app : aiohttp.web.Application
        Its handlers have no timeout: one that reads a request body must authenticate it first.
    listener : socket.socket
        From `bind_listener`. The caller closes it.
    **options
        Passed to `aiohttp.web.AppRunner`.
    """
    limiter = _ConnectionLimiter()
    app.middlewares.insert(0, limiter.suspend_timer)
    options |= {"auto_decompress": False, "shutdown_timeout": _SHUTDOWN_TIMEOUT_S}
    runner = web.AppRunner(app, logger=log, access_log=None, **options)
    await runner.setup()
    assert runner.server
    accepting = asyncio.create_task(limiter.accept_connections(listener, runner.server))
    try:
        yield
    finally:
        accepting.cancel()
        await runner.cleanup()
