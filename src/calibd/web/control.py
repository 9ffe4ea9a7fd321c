"""The client and the endpoint file of the local control channel.

Read access to `state_dir` authorises a local command. The daemon listens on a loopback TCP port,
which also works on Windows, and writes the port and a new token to a file that only its user can
read. This module does not import aiohttp, so that the command line starts quickly.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from calibd.errors import CalibdError
from calibd.messages.commands import ControlRequest, ControlResponse

CONTROL_HOST = "127.0.0.1"
CONTROL_PATH = "/control"
_ENDPOINT_FILE = "control.json"


class NotRunningError(CalibdError):
    """No daemon is using the state directory."""


class _Endpoint(msgspec.Struct, frozen=True):
    port: int
    token: str


@contextlib.contextmanager
def publish_endpoint(state_dir: Path, port: int, token: str) -> Iterator[None]:
    """Write the endpoint file with mode 0600, and delete it when the context exits."""
    path = state_dir / _ENDPOINT_FILE
    path.unlink(missing_ok=True)
    try:
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(msgspec.json.encode(_Endpoint(port, token)))
        except OSError as error:
            raise CalibdError(f"{path}: {error.strerror}; check the disk's space") from None
        yield
    finally:
        path.unlink(missing_ok=True)


async def send_request(state_dir: Path, request: ControlRequest) -> ControlResponse:
    """Send `request` to the daemon that uses `state_dir`, and wait for its response.

    Raises
    ------
    NotRunningError
        If no daemon accepts the request, or it stops before responding.
    PermissionError
        If this user may not read the endpoint file.
    """
    try:
        endpoint = msgspec.json.decode((state_dir / _ENDPOINT_FILE).read_bytes(), type=_Endpoint)
        reader, writer = await asyncio.open_connection(CONTROL_HOST, endpoint.port)
    except FileNotFoundError, ConnectionError, msgspec.DecodeError:
        raise NotRunningError(f"no daemon is running on {state_dir}; start `calibd run`") from None
    body = msgspec.msgpack.encode(request)
    # With HTTP/1.0 the response is not chunked and ends at EOF, so no HTTP client is needed.
    headers = (
        f"POST {CONTROL_PATH} HTTP/1.0\r\n"
        f"Authorization: Bearer {endpoint.token}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with contextlib.closing(writer):
        try:
            writer.write(headers.encode() + body)
            _, _, response = (await reader.read()).partition(b"\r\n\r\n")
            return msgspec.msgpack.decode(response, type=ControlResponse)
        except ConnectionError, msgspec.DecodeError:
            raise NotRunningError(f"the daemon on {state_dir} stopped before it answered") from None
