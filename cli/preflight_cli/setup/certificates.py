"""Makes and renews a site's certificate authority, and the server's certificate."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from ipaddress import ip_address
from pathlib import Path

import click
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from preflight.model.errors import PreflightError
from preflight_cli.setup.files import overwrite

AUTHORITY_LIFETIME = timedelta(days=3650)
SERVER_LIFETIME = timedelta(days=730)  # Apple's systems refuse more than 825 days
RENEWAL_PERIOD = timedelta(days=90)
CLOCK_SKEW = timedelta(days=1)
LOOPBACK_NAMES = ("localhost", "127.0.0.1")  # for an SSH tunnel to the dashboard

PEM = serialization.Encoding.PEM
AUTHORITY = x509.Name.from_rfc4514_string("CN=Preflight CA")
SERVER = x509.Name.from_rfc4514_string("CN=Preflight server")


def issue_certificates(folder: Path, names: Sequence[str]) -> None:
    """Write `server.pem` for these names, unless it is the site's own or is still good.

    A renewal keeps both keys, so the nodes go on trusting the server with the `ca.pem` they have.
    """
    ca_file, server_file = folder / "ca.pem", folder / "server.pem"
    current, authority = (
        read_certificates(f)[0] if f.exists() else None for f in (server_file, ca_file)
    )
    if current and current.subject != SERVER:
        click.echo(f"Kept  {server_file}, which is your own")
        return
    if authority and authority.subject != AUTHORITY:
        fix = f"put the certificate that it signed in {server_file}, and its key in server.key"
        raise PreflightError(f"{ca_file} is your own authority; {fix}")
    key = _load_or_create_key(folder / "server.key")
    wanted = {_general_name(name) for name in (*names, *LOOPBACK_NAMES)}
    if current:
        named = set(current.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
        is_usable = current.public_key() == key.public_key() and wanted <= named
        if is_usable and authority and not (_is_due(current) or _is_due(authority)):
            return
        wanted |= named  # nodes may still use an earlier name

    ca_key = _load_authority_key(folder / "ca.key", authority)
    if authority is None or _is_due(authority):
        overwrite(ca_file, _authority_certificate(ca_key), 0o644)
    overwrite(server_file, _server_certificate(key, wanted, ca_key), 0o644)


def read_certificates(path: Path) -> list[x509.Certificate]:
    """Return the certificates in a PEM file, and nothing else that it holds."""
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError as error:
        raise PreflightError(f"{path} holds no certificate; give one in PEM format") from error


def _is_due(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_after_utc < _now() + RENEWAL_PERIOD


def _load_authority_key(
    path: Path, authority: x509.Certificate | None
) -> ec.EllipticCurvePrivateKey:
    """Return the authority's key. Any other is an error, as no node would trust what it signs."""
    if authority is None:
        return _load_or_create_key(path)
    if path.exists() and (key := _load_or_create_key(path)).public_key() == authority.public_key():
        return key
    raise PreflightError(
        f"the server needs a new certificate, but {path} is missing or is not the key of ca.pem; "
        "put that key back, or delete ca.pem and server.pem, and set up every node again"
    )


def _load_or_create_key(path: Path) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(PEM, *plain)
        overwrite(path, pem, 0o600)
    with suppress(ValueError, TypeError):
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise PreflightError(f"{path} is not a key that setup made; move it away, to get a new one")


def _authority_certificate(key: ec.EllipticCurvePrivateKey) -> bytes:
    signs_only = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        _builder(AUTHORITY, key, key, AUTHORITY_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_only, critical=True)
    )
    return builder.sign(key, hashes.SHA256()).public_bytes(PEM)


def _server_certificate(
    key: ec.EllipticCurvePrivateKey,
    names: set[x509.GeneralName],
    ca_key: ec.EllipticCurvePrivateKey,
) -> bytes:
    builder = (
        _builder(SERVER, key, ca_key, SERVER_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(sorted(names, key=str)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(PEM)


def _builder(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    ca_key: ec.EllipticCurvePrivateKey,
    lifetime: timedelta,
) -> x509.CertificateBuilder:
    """Start a certificate, with the key identifiers that Python requires from 3.13."""
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(AUTHORITY)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_now() - CLOCK_SKEW)
        .not_valid_after(_now() + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer, critical=False)
    )


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name.lower())


def _now() -> datetime:
    return datetime.now(timezone.utc)
