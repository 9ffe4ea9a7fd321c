"""The daemon's two aiohttp applications, each on its own listener.

The public one is read-only. It has its own thread and event loop, so that /healthz can report that
the daemon's loop is stuck. The control one is on loopback, and requires the endpoint file's token.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import mimetypes
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client.exposition import choose_encoder

from calibd.config.settings import HttpSettings
from calibd.daemon.supervisor import Supervisor
from calibd.errors import CalibdError
from calibd.messages.commands import ControlRequest, ControlResponse
from calibd.web.control import CONTROL_HOST, CONTROL_PATH, publish_endpoint
from calibd.web.listener import bind_listener, serve_application
from calibd.web.metrics import DaemonCollector
from calibd.web.page import SPAN_HOURS, encode_page_state

log = logging.getLogger(__name__)

_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'self'",
}
# Requests for the same instrument and span share one response for this long.
_PAGE_CACHE_S = 0.5
_UNKNOWN_HOST = "unknown host name; use localhost, or have the proxy send `Host: localhost`\n"
_NOT_FOUND = "not found\n"


@contextlib.contextmanager
def _create_public_app(supervisor: Supervisor) -> Iterator[web.Application]:
    """Yield the public application, whose handlers never block its event loop."""
    collector, routes = DaemonCollector(supervisor), web.RouteTableDef()
    assets = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}
    # An instance has only the built-in types; the module's functions use the Windows registry too.
    mime_types = mimetypes.MimeTypes()

    @routes.get("/metrics")
    async def get_metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = await asyncio.wrap_future(scrapes.submit(encode, collector))
        return web.Response(body=body, headers={"Content-Type": content_type})

    @routes.get("/healthz")
    async def get_liveness(_: web.Request) -> web.Response:
        return _report_health("" if supervisor.is_responsive else "the event loop is stuck")

    @routes.get("/readyz")
    async def get_readiness(_: web.Request) -> web.Response:
        offline = (status for status in supervisor.list_statuses() if not status.online)
        errors = (f"{status.instrument}: {status.advice}" for status in offline)
        return _report_health(*errors, supervisor.committer.error)

    @routes.get("/state.json")
    async def get_page_state(request: web.Request) -> web.Response:
        if (hours := SPAN_HOURS.get(request.query.get("span") or "latest")) is None:
            raise web.HTTPNotFound(text=_NOT_FOUND)
        name, period = request.query.get("instrument", ""), time.monotonic() // _PAGE_CACHE_S
        query = queries.submit(encode_page_state, supervisor, name, hours, period)
        return web.Response(body=await asyncio.wrap_future(query), content_type="application/json")

    @routes.get("/{name:.*}")
    async def get_asset(request: web.Request) -> web.Response:
        if (name := request.match_info["name"] or "index.html") not in assets:
            raise web.HTTPNotFound(text=_NOT_FOUND)
        content_type, _ = mime_types.guess_file_type(name)
        return web.Response(body=assets[name], content_type=content_type, charset="utf-8")

    app = web.Application()
    app.add_routes(routes)
    app.on_response_prepare.append(_add_response_headers)
    # One thread each: more clients cannot take more of the GIL from the scans, and a slow page
    # query does not delay a scrape.
    with ThreadPoolExecutor(1, "metrics") as scrapes, ThreadPoolExecutor(1, "page") as queries:
        yield app


def _create_host_check(listen_host: str) -> Middleware:
    """Prevent DNS rebinding, by which a web site could read from loopback through a browser."""
    local_names = {"", "localhost", listen_host.lower(), socket.gethostname().lower()}

    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            url = urlsplit(f"//{request.headers.get('Host', '')}")
            name = (url.hostname or "").removesuffix(".")
            if name not in local_names and not name.endswith(".localhost"):
                ipaddress.ip_address(name)
        except ValueError:
            raise web.HTTPMisdirectedRequest(text=_UNKNOWN_HOST) from None
        return await handler(request)

    return check_host


async def _add_response_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_RESPONSE_HEADERS)


def _report_health(*errors: str) -> web.Response:
    text = "".join(f"{error}\n" for error in errors if error)
    return web.Response(status=503 if text else 200, text=text or "ok\n")


@contextlib.contextmanager
def serve_http(settings: HttpSettings, supervisor: Supervisor) -> Iterator[None]:
    """Serve the metrics, the health checks and the status page in a thread while the context lasts.

    Raises
    ------
    CalibdError
        If the address in `settings` cannot be bound.
    """
    try:
        listener = bind_listener(*settings.address)
    except OSError as error:
        raise CalibdError(
            f"cannot listen on {settings.listen}: {error.strerror}; set another under [http]"
        ) from None
    host, port = listener.getsockname()[:2]
    stop: Future[None] = Future()

    async def serve_until_stopped() -> None:
        # Cancellation removes the queued query of a client that has disconnected.
        async with serve_application(app, listener, handler_cancellation=True):
            await asyncio.wrap_future(stop)

    with listener, _create_public_app(supervisor) as app:
        if ipaddress.ip_address(host).is_loopback:
            app.middlewares.append(_create_host_check(settings.address[0]))
        thread = Thread(target=asyncio.run, args=[serve_until_stopped()], name="http")
        thread.start()
        try:
            log.info("status page and metrics: http://%s:%d/", host, port)
            yield
        finally:
            stop.set_result(None)
            thread.join()


@contextlib.asynccontextmanager
async def serve_control(
    state_dir: Path, handle_request: Callable[[ControlRequest], Awaitable[ControlResponse]]
) -> AsyncIterator[None]:
    """Serve the local control channel on the running event loop while the context lasts.

    A command runs to completion even if its client disconnects.
    """
    token = secrets.token_hex(32)

    async def handle_post(request: web.Request) -> web.Response:
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(authorization, f"Bearer {token}".encode()):
            raise web.HTTPForbidden
        try:
            control_request = msgspec.msgpack.decode(await request.read(), type=ControlRequest)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.Response(body=msgspec.msgpack.encode(await handle_request(control_request)))

    # No limit on the body: a model that is too large for MQTT is deployed through this channel.
    app = web.Application(client_max_size=0)
    app.router.add_post(CONTROL_PATH, handle_post)
    listener = bind_listener(CONTROL_HOST, 0)
    with listener, publish_endpoint(state_dir, listener.getsockname()[1], token):
        async with serve_application(app, listener):
            yield
