"""Readiness and watchdog notification, as sd_notify(3) describes it."""

import contextlib
import os
import socket
import sys


def send_notification(*assignments: str) -> None:
    """Send assignments such as "READY=1" to the service manager, if there is one."""
    address = os.environ.get("NOTIFY_SOCKET")
    if sys.platform == "win32" or not address:
        return
    # A leading @ denotes the abstract socket namespace.
    address = "\0" + address[1:] if address.startswith("@") else address
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.setblocking(False)
        sender.sendto("\n".join(assignments).encode(), address)
