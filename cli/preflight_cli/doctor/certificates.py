"""Checks how long the server's certificate, and the authority that we trust, remain valid."""

import ssl
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

from cryptography import x509

from preflight_cli.doctor.context import Context
from preflight_cli.doctor.findings import DoctorFinding, fail, ok, unknown, warn
from preflight_cli.doctor.server import REQUEST_SECONDS

NOTICE = timedelta(days=30)


def check_certificates(context: Context) -> Iterator[DoctorFinding]:
    """Warn before a certificate expires, as every node would then stop reporting at once."""
    settings, address = context.settings, urlsplit(context.settings.server)
    if address.scheme != "https" or settings.local:
        return
    try:
        endpoint = (address.hostname or "", address.port or 443)
        served = ssl.get_server_certificate(endpoint, timeout=REQUEST_SECONDS).encode()
        trusted = x509.load_pem_x509_certificates(settings.ca.read_bytes()) if settings.ca else []
    except (OSError, ValueError) as error:
        remedy = "Fix any problem with `server`, and run this again."
        yield unknown("certificate", f"its expiry was not checked: {error}", remedy)
        return
    certificate = x509.load_pem_x509_certificate(served)
    yield _check_expiry("the server's", certificate, context.advice.renew_certificate)
    # The file may hold other authorities, or an old and a new copy of the one that matters.
    issuers = [authority for authority in trusted if authority.subject == certificate.issuer]
    if authority := max(issuers or trusted, key=lambda c: c.not_valid_after_utc, default=None):
        yield _check_expiry(str(settings.ca), authority, context.advice.renew_authority)


def _check_expiry(name: str, certificate: x509.Certificate, remedy: str) -> DoctorFinding:
    expiry = certificate.not_valid_after_utc
    left = expiry - datetime.now(timezone.utc)
    if left > NOTICE:
        return ok("certificate", f"{name} is valid until {expiry:%Y-%m-%d}")
    if left > timedelta():
        return warn("certificate", f"{name} expires on {expiry:%Y-%m-%d}", remedy)
    return fail("certificate", f"{name} expired on {expiry:%Y-%m-%d}", remedy)
