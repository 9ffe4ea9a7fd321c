"""The connection limit and the client timeout, on a minimal application."""

import asyncio
import contextlib
import logging

import pytest
from aiohttp import web

from calibd.web import listener
from tests.support.processes import TIMEOUT_S

# Far more than the socket buffers of both ends hold.
LARGE_RESPONSE_BYTES = 32 * 2**20


class LoopbackServer:
    """`/wait` responds once `release` is set, and `/large` returns a large body."""

    def __init__(self, port):
        self.port, self.writers, self.transports = port, [], asyncio.Queue()
        self.release = asyncio.Event()

    async def handle_request(self, request):
        self.transports.put_nowait(request.transport)
        if request.path == "/wait":
            await self.release.wait()
        return web.Response(body=bytes(LARGE_RESPONSE_BYTES) if request.path == "/large" else b"ok")

    async def open_connection(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(writer)
        writer.write(data)
        return reader


@pytest.fixture
async def server():
    with listener.bind_listener("127.0.0.1", 0) as listening_socket:
        server, app = LoopbackServer(listening_socket.getsockname()[1]), web.Application()
        app.router.add_get("/{path:.*}", server.handle_request)
        async with listener.serve_application(app, listening_socket):
            yield server
    for writer in server.writers:
        writer.close()


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(listener, "CLIENT_TIMEOUT_S", 0.5)


async def read_until_closed(reader):
    with contextlib.suppress(ConnectionError):
        return await asyncio.wait_for(reader.read(), TIMEOUT_S)
    return b""


@pytest.mark.parametrize("data", [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"])
async def test_idle_connection_is_closed(server, short_timeout, data):
    response = await read_until_closed(await server.open_connection(data))
    assert response.endswith(b"ok") == bool(data)


async def test_partial_headers_do_not_extend_the_timeout(server, short_timeout):
    closed = asyncio.create_task(
        read_until_closed(await server.open_connection(b"GET / HTTP/1.1\r\nX-Slow: "))
    )
    while not (await asyncio.wait([closed], timeout=0.1))[0]:
        server.writers[0].write(b"x")
    assert await closed == b""


async def test_client_that_does_not_read_is_disconnected(server, short_timeout):
    reader = await server.open_connection(b"GET /large HTTP/1.0\r\n\r\n")
    transport = await server.transports.get()
    async with asyncio.timeout(TIMEOUT_S):
        while transport.get_extra_info("socket").fileno() >= 0:
            await asyncio.sleep(0.05)
    assert len(await read_until_closed(reader)) < LARGE_RESPONSE_BYTES


async def test_running_handler_outlasts_the_timeout_and_idle_connections(server, short_timeout):
    busy = await server.open_connection(b"GET /wait HTTP/1.0\r\n\r\n")
    await server.transports.get()
    idle = [await server.open_connection() for _ in range(listener.MAX_CONNECTIONS + 1)]
    await read_until_closed(idle[-1])
    server.release.set()
    assert (await read_until_closed(busy)).endswith(b"ok")


async def test_new_request_is_served_when_every_connection_is_busy(server):
    for _ in range(listener.MAX_CONNECTIONS):
        await server.open_connection(b"GET /wait HTTP/1.0\r\n\r\n")
        await server.transports.get()
    reader = await server.open_connection(b"GET / HTTP/1.0\r\n\r\n")
    assert (await read_until_closed(reader)).endswith(b"ok")
    server.release.set()


async def test_malformed_request_is_rejected_without_a_log_entry(server, caplog):
    with caplog.at_level(logging.INFO):
        reader = await server.open_connection(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
        assert b" 400 " in await read_until_closed(reader)
    assert not caplog.records
