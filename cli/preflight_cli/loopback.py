"""A server and dashboard for this machine alone, as `up` and `demo` run them."""

import shlex
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from preflight_cli.views.console import say
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.http.serving import PortTakenError, listen, serving
from preflight_server.ingest.fleet import Fleet
from preflight_server.store.tokens import create_token, revoke_token

LOOPBACK = "127.0.0.1"


def listen_near(port: int) -> socket.socket:
    try:
        return listen(LOOPBACK, port)
    except PortTakenError:
        say(f"Port {port} is taken, so another is used.\n")
        return listen(LOOPBACK, 0)


@contextmanager
def serving_locally(fleet: Fleet, listener: socket.socket) -> Iterator[tuple[str, str]]:
    """Anyone may read. Gives the address, and an operator's token that ends with the server."""
    with serving(add_dashboard(create_app(fleet, anyone_may_read=True)), listener) as address:
        with fleet.database.write() as connection:
            token = create_token(connection, "operator")
        try:
            yield address, token
        finally:
            with fleet.database.write() as connection:
                revoke_token(connection, token)


def show_links(address: str, token: str) -> None:
    say(f"\nDashboard:            {address}/")
    say(f"Sign in as operator:  {address}/signin?token={token}")


def program() -> str:
    """What to type to run this command again. `scripts/run` starts one that is not on the PATH."""
    ours, found = Path(sys.argv[0]).absolute(), shutil.which("preflight")
    if ours.name != "preflight":
        return f"{shlex.quote(sys.executable)} -m preflight_cli"
    return "preflight" if found and ours.samefile(found) else shlex.quote(str(ours))
