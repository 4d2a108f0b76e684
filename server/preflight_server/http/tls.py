"""Loads the server's TLS certificate, and reports any problem with it at startup."""

import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.units import to_datetime

_ANY_DATE = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, for which Python has no name


@dataclass(frozen=True)
class Tls:
    """The server's TLS context, and when its certificate expires."""

    context: ssl.SSLContext
    expires_at: float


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
    if time.time() > expires_at:
        raise PreflightError(
            f"tls_cert: {certificate} expired on {_format_time(expires_at)}; renew it"
        )
    if time.time() < starts_at:
        raise PreflightError(
            f"tls_cert: {certificate} is not valid until {_format_time(starts_at)}; check the clock"
        )
    return Tls(context, expires_at)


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


def _format_time(timestamp: float) -> str:
    return f"{to_datetime(timestamp):%Y-%m-%d %H:%M} UTC"
