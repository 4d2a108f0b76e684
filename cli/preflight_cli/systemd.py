"""Tells systemd when a service is ready, so that whatever is ordered after it can start."""

import logging
import os
import socket
from collections.abc import Callable
from functools import partial

log = logging.getLogger(__name__)


def ready_notifier() -> Callable[[], None]:
    """Return the function to call once ready. No child that starts after this sees the socket."""
    return partial(_notify, os.environ.pop("NOTIFY_SOCKET", ""))


def _notify(address: str) -> None:
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.settimeout(1)
            systemd.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.error("cannot tell systemd that this service is ready: %s", error)
