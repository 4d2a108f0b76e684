"""Runs an application on uvicorn, in a thread, so that the caller keeps its own signals."""

import asyncio
import errno
import gc
import logging
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from preflight.model.errors import PreflightError
from preflight_server.http.tls import Tls

START_SECONDS = 30
STOP_SECONDS = 5
BETWEEN_REQUESTS_SECONDS = 60

log = logging.getLogger(__name__)


class PortTakenError(PreflightError):
    pass


class _Impatient(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Hangs up on a connection that has long had no request in hand.

    uvicorn would wait for ever for headers, for the rest of a body that it has refused, and for a
    caller to read its answer. Each node that loses power at such a moment would cost a descriptor.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._start_waiting()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._start_waiting()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(error)

    def _start_waiting(self) -> None:
        self._deadline: asyncio.Handle = self.loop.call_later(BETWEEN_REQUESTS_SECONDS, self._end)

    def _end(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


def require_loopback(host: str) -> None:
    """Refuse an address that other machines can reach, for a server that has no TLS."""
    try:
        found = socket.getaddrinfo(host, None, _family(host))
    except (OSError, UnicodeError) as error:
        raise PreflightError(
            f"cannot listen on {host}: it is no address or known name; "
            "give --host one of this machine's addresses, without a port"
        ) from error
    if not all(ip_address(address[0]).is_loopback for *_, address in found):
        raise PreflightError(
            f"plain HTTP on {host} would send tokens in clear text; set tls_cert and tls_key, or "
            "use host 127.0.0.1, or set insecure_http = true if the network is protected otherwise"
        )


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=_family(host), backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError(f"port {port} is taken; choose another with --port") from error
        raise PreflightError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    # Connections inherit this. Without it, each answer on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: FastAPI, listener: socket.socket, tls: Tls | None = None) -> Iterator[str]:
    """Gives the server's address once it answers."""
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        app,
        http=_Impatient,
        log_config=None,
        log_level="warning",
        access_log=False,  # a sign-in link holds a token
        timeout_graceful_shutdown=STOP_SECONDS,
    )
    scheme = "https" if tls else "http"
    if tls:
        config.load()  # which would otherwise come later, and replace the context
        config.ssl, app.state.tls_expires_at = tls.context, tls.expires_at
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        deadline = time.monotonic() + START_SECONDS
        while not server.started:
            if not thread.is_alive() or time.monotonic() > deadline:
                raise PreflightError("the server did not start; the lines above say why")
            time.sleep(0.01)
        yield f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join(2 * STOP_SECONDS)
        listener.close()


def tune_interpreter() -> None:
    """For a process that only serves, once it has imported all that it needs."""
    # A full collection stops every thread. It need not walk the modules, and the hundreds of
    # objects in each report are no reason for one.
    gc.freeze()
    gc.set_threshold(50_000)
    # A request changes threads several times, and each time may wait this long for a busy one.
    sys.setswitchinterval(0.0002)


def warn_if_exposed(address: str) -> None:
    parts = urlsplit(address)
    if parts.scheme == "http" and not ip_address(parts.hostname or "").is_loopback:
        log.warning(
            "NO TLS on %s: whoever can read this network can read tokens, and then block or "
            "release nodes; set tls_cert and tls_key, unless a proxy in front has TLS",
            address,
        )
