"""Checks the server's address and TLS certificate at startup, and runs it on uvicorn.

uvicorn runs in a thread, so that the caller keeps its own signals.
"""

import asyncio
import errno
import logging
import resource
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.units import to_datetime

_ANY_DATE = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, for which Python has no name

START_SECONDS = 30
STOP_SECONDS = 5
BETWEEN_REQUESTS_SECONDS = 300  # so that an agent needs no new TLS handshake for each heartbeat
BACKLOG = 2048  # connections that wait to be accepted. As many descriptors are left for them

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tls:
    """The server's TLS context, and when its certificate expires."""

    context: ssl.SSLContext
    expires_at: float


class PortTakenError(PreflightError):
    """Another process is already listening on the port."""


class _KeepAliveProtocol(HttpToolsProtocol):
    """Keeps a connection open between requests, unless it is idle for long or descriptors are few.

    uvicorn would wait for ever for headers, for the rest of a body that it has rejected, and for a
    caller to read its response. Each node that lost power at such a moment would leak a descriptor.
    """

    _deadline: asyncio.Handle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._may_stay = len(self.connections) <= max(limit - BACKLOG, limit // 2)
        self._start_timer()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle and not self._may_stay:
            self.cycle.keep_alive = False

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(error)

    def _start_timer(self) -> None:
        self._deadline = self.loop.call_later(BETWEEN_REQUESTS_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


def load_tls(settings: Settings) -> Tls | None:
    """Load and check the configured certificate and key. Return None if neither is set."""
    certificate, key = settings.tls_cert, settings.tls_key
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        missing = "tls_key" if certificate else "tls_cert"
        raise PreflightError(f"{missing} is not set; TLS needs both tls_cert and tls_key")
    _require_pem("tls_cert", certificate, "CERTIFICATE")
    _require_pem("tls_key", key, "PRIVATE KEY")
    context = _create_context(certificate, key)
    starts_at, expires_at = _validity_period(context, certificate)
    start, end = (f"{to_datetime(at):%Y-%m-%d %H:%M} UTC" for at in (starts_at, expires_at))
    if time.time() > expires_at:
        raise PreflightError(f"tls_cert: {certificate} expired on {end}; renew it")
    if time.time() < starts_at:
        raise PreflightError(f"tls_cert: {certificate} is not valid until {start}; check the clock")
    return Tls(context, expires_at)


def require_loopback(host: str) -> None:
    """Refuse an address that other machines can reach, for a server that has no TLS."""
    try:
        found = socket.getaddrinfo(host, None, _family(host))
    except (OSError, UnicodeError) as error:
        raise PreflightError(
            f"cannot listen on {host}: it is not an address or a known host name; "
            "give --host one of this machine's addresses, without a port"
        ) from error
    if not all(ip_address(address[0]).is_loopback for *_, address in found):
        raise PreflightError(
            f"plain HTTP on {host} would send tokens in clear text; set tls_cert and tls_key, or "
            "use host 127.0.0.1, or set insecure_http = true if the network is protected otherwise"
        )


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise an error that says why that failed."""
    try:
        listener = socket.create_server((host, port), family=_family(host), backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError(
                f"port {port} is taken; choose another with --port or `port`"
            ) from error
        raise PreflightError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    # Connections inherit this. Without it, each keep-alive response is delayed 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: FastAPI, listener: socket.socket, tls: Tls | None = None) -> Iterator[str]:
    """Serve the application during the block, and yield its URL once it has started."""
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        app,
        http=_KeepAliveProtocol,
        timeout_keep_alive=BETWEEN_REQUESTS_SECONDS,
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
                raise PreflightError("the server did not start; see the errors above")
            time.sleep(0.01)
        yield f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join(2 * STOP_SECONDS)
        listener.close()


def warn_if_exposed(address: str) -> None:
    """Log a warning if the server uses plain HTTP on an address other than loopback."""
    parts = urlsplit(address)
    if parts.scheme == "http" and not ip_address(parts.hostname or "").is_loopback:
        log.warning(
            "NO TLS on %s: whoever can read this network can read tokens, and then block or "
            "release nodes; set tls_cert and tls_key, unless a proxy in front has TLS",
            address,
        )


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _require_pem(setting: str, path: Path, kind: str) -> None:
    """Check that a file holds this kind of PEM block. OpenSSL's errors do not name the file."""
    try:
        with path.open("rb") as file:
            text = file.read(1 << 20)
    except OSError as error:
        raise PreflightError(f"{setting}: cannot read {path}: {error.strerror}") from error
    if f"{kind}-----".encode() not in text:
        raise PreflightError(f"{setting}: {path} contains no {kind.lower()} in PEM format")


def _create_context(certificate: Path, key: Path) -> ssl.SSLContext:
    def no_passphrase() -> NoReturn:  # OpenSSL would wait for one at the terminal
        raise PreflightError(
            f"tls_key: {key} is encrypted; write it out with `openssl pkey -in {key} -out NEW`"
        )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # After a restart the whole fleet connects at once. All clients have P-256, which some builds of
    # OpenSSL compute ten times as fast as X25519, and none of ours resumes a session.
    context.set_ecdh_curve("prime256v1")
    context.num_tickets = 0
    try:
        context.load_cert_chain(certificate, key, no_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED", "KEY_TYPE_MISMATCH"):
            raise PreflightError(
                f"tls_key: {key} is not the key of {certificate}; give the one that it was made "
                "for, and in a chain put the server's certificate first"
            ) from error
        cause = (error.reason or "one of them is corrupt").lower().replace("_", " ")
        raise PreflightError(f"cannot use {certificate} with {key}: {cause}") from error
    return context


def _validity_period(server: ssl.SSLContext, certificate: Path) -> tuple[int, int]:
    """Return when the certificate starts and stops being valid.

    Python only reads a peer's certificate, so this does a handshake with ourselves, in memory.
    """
    client = ssl.create_default_context(cafile=certificate)
    client.check_hostname = False
    client.verify_flags = ssl.VerifyFlags(ssl.VERIFY_X509_PARTIAL_CHAIN | _ANY_DATE)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    connecting, accepting = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    try:
        for side in (connecting, accepting) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", error.reason)
        raise PreflightError(
            f"tls_cert: no client would accept {certificate} ({cause}); use a server certificate"
        ) from error
    fields = connecting.getpeercert() or {}
    start, end = (ssl.cert_time_to_seconds(str(fields[key])) for key in ("notBefore", "notAfter"))
    return start, end
