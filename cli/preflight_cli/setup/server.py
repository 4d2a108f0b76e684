"""Sets up the server: its settings, certificates, service and tokens, and the nodes' bundle."""

import os
import socket
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_cli.server_database import issue_tokens, open_server_database, sqlite_file
from preflight_cli.settings import load_settings
from preflight_cli.setup import services
from preflight_cli.setup.bundle import Bundle, read_bundle
from preflight_cli.setup.certificates import PEM, issue_certificates, read_certificates
from preflight_cli.setup.files import Installation, make_folder, overwrite
from preflight_cli.setup.node import NODE_TOKEN, client_settings, unusual_scontrol
from preflight_server.http.serving import load_tls
from preflight_server.store.tokens import filter_valid, find_bearer, token_digest

SERVICE, USER = "preflight-server", "preflight"
STATE_DIR = "/var/lib/preflight-server"  # the unit's StateDirectory
BUNDLE, OPERATOR_TOKEN = "bundle.json", "operator.token"
TOKEN_NAME = "setup"


class ServerSetup(NamedTuple):
    """What setting up the server has led to."""

    is_started: bool
    nodes: Collection[str]  # all that the bundle has
    waiting: Collection[str]  # those for which it has changed


def set_up_server(
    installation: Installation, names: Sequence[str], nodes: Sequence[str]
) -> ServerSetup:
    """Install the server under these host names, and add these nodes to the bundle."""
    etc, is_live = installation.etc, not installation.prefix
    if is_live:
        _require_known_host(names[0])
    group = _prepare_user() if is_live else -1
    settings = _write_settings(installation, names[0], group)
    if settings.tls_cert == etc / "server.pem":
        issue_certificates(etc, names)
    load_tls(settings)  # a running server is not restarted with a certificate that it would refuse
    services.install_unit(installation, SERVICE)
    if is_live:
        _share_with_server(etc / "server.key", group)
        services.link_command()
    # The server comes first, or the tokens would upgrade the database under an older release.
    is_started = is_live and services.restart(SERVICE)

    bundle = _describe_server(names[0], settings.port, etc / "ca.pem")
    waiting = _write_tokens(etc, settings, bundle, nodes)
    if not (etc / NODE_TOKEN).exists():  # where an agent runs too, the file is the agent's
        values = client_settings(bundle, etc / OPERATOR_TOKEN)
        installation.write_settings("preflight.toml", values, 0o600)
    return ServerSetup(is_started, bundle.tokens, waiting)


def _require_known_host(name: str) -> None:
    """Refuse a misspelt name before it takes the place of the one that the nodes use."""
    try:
        socket.getaddrinfo(name, None)
    except OSError as error:
        fix = "give the name or the address by which the nodes reach this machine"
        raise PreflightError(f"--name: no host is called {name}; {fix}") from error


def _prepare_user() -> int:
    """Create the server's user and state folder, and return the group that the server runs in."""
    user, state_dir = services.create_user(USER), Path(STATE_DIR)
    if not state_dir.exists():
        make_folder(state_dir, 0o700)
        os.chown(state_dir, user.pw_uid, user.pw_gid)
    return state_dir.stat().st_gid  # systemd gives it to whichever user the site has chosen


def _write_settings(installation: Installation, name: str, group: int) -> Settings:
    """Write the server's settings, or keep the site's, and return them as the server reads them."""
    tls = {"tls_cert": installation.etc / "server.pem", "tls_key": installation.etc / "server.key"}
    every_address = "::" if ":" in name else "0.0.0.0"
    values = {"state_dir": installation.path(STATE_DIR), "host": every_address} | unusual_scontrol()
    path = installation.write_settings("server.toml", values | tls, 0o640, group)
    settings = load_settings(path)
    if not settings.tls_cert:
        lines = " and ".join(f'{key} = "{file}"' for key, file in tls.items())
        raise PreflightError(f"{path} has no TLS; put {lines} at its top, and run this again")
    file, prefix = sqlite_file(settings), installation.prefix
    if prefix and file and not file.resolve().is_relative_to(prefix.resolve()):
        raise PreflightError(f"{path} names {file}, outside the prefix; change `state_dir` or `db`")
    return settings


def _share_with_server(key: Path, group: int) -> None:
    """Let the server, and nobody else, read a key that the site may have copied here."""
    if key.is_file() and not key.is_symlink():
        os.chown(key, 0, group)
        key.chmod(0o640)


def _describe_server(name: str, port: int, ca: Path) -> Bundle:
    """Return a bundle with no tokens yet. A key that the site has left in `ca` stays out of it."""
    authorities = read_certificates(ca) if ca.exists() else []
    pem = b"".join(authority.public_bytes(PEM) for authority in authorities).decode()
    host = f"[{name}]" if ":" in name else name
    return Bundle(server=f"https://{host}:{port}", ca=pem or None, tokens={})


def _write_tokens(
    etc: Path, settings: Settings, bundle: Bundle, nodes: Sequence[str]
) -> Collection[str]:
    """Write the operator's token and the bundle, and return the nodes for which that has changed.

    Tokens that are still valid stay as they are.
    """
    old = read_bundle(etc / BUNDLE) if (etc / BUNDLE).exists() else None
    operator_file = etc / OPERATOR_TOKEN
    operator = operator_file.read_text().strip() if operator_file.exists() else ""
    with open_server_database(settings) as database, database.write() as connection:
        bundle.tokens = _still_valid(connection, old.tokens if old else {})
        if added := [node for node in nodes if node not in bundle.tokens]:
            created = issue_tokens(connection, "agent", added, TOKEN_NAME)
            bundle.tokens |= zip(added, created, strict=True)
        if is_new := not find_bearer(connection, operator):
            (operator,) = issue_tokens(connection, "operator", [None], TOKEN_NAME)
    if is_new:
        overwrite(operator_file, f"{operator}\n".encode(), 0o600)
    if bundle != old:
        overwrite(etc / BUNDLE, f"{bundle.model_dump_json(indent=1)}\n".encode(), 0o600)
    is_same_server = old and (old.server, old.ca) == (bundle.server, bundle.ca)
    return added if is_same_server else bundle.tokens


def _still_valid(connection: Connection, tokens: dict[str, str]) -> dict[str, str]:
    valid = filter_valid(connection, map(token_digest, tokens.values()))
    return {node: token for node, token in tokens.items() if token_digest(token) in valid}
