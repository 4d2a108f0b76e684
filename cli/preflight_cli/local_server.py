"""Serves the API and the dashboard on loopback, for `preflight up` and `preflight demo`."""

import shlex
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from preflight.scheduler.protocol import Scheduler
from preflight_cli.views.console import say
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.http.serving import PortTakenError, listen, serving
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.tokens import create_token, revoke_token

LOOPBACK = "127.0.0.1"


def listen_locally(port: int, may_move: bool = False) -> socket.socket:
    """Listen on that port of loopback. With `may_move`, use a free one if it is taken."""
    try:
        return listen(LOOPBACK, port)
    except PortTakenError:
        if not may_move:
            raise
        say(f"Port {port} is in use, so a free port is used instead.\n")
        return listen(LOOPBACK, 0)


@contextmanager
def serving_locally(
    fleet: Fleet, listener: socket.socket, scheduler: Scheduler | None = None
) -> Iterator[tuple[str, str]]:
    """Serve the fleet, and yield its address and a temporary operator's token.

    Reading needs no token.
    """
    app = add_dashboard(create_app(fleet, anyone_may_read=True, scheduler=scheduler))
    with serving(app, listener) as address:
        with fleet.database.write() as connection:
            token = create_token(connection, "operator")
        try:
            yield address, token
        finally:
            with fleet.database.write() as connection:
                revoke_token(connection, token)


def show_links(address: str, token: str) -> None:
    """Print the dashboard's address, and a link that signs in as an operator."""
    say(f"\nDashboard:            {address}/")
    say(f"Sign in as operator:  {address}/signin?token={token}")


def program() -> str:
    """Return what to type to run this command again.

    `scripts/run` starts one that is not on the PATH.
    """
    ours, found = Path(sys.argv[0]).absolute(), shutil.which("preflight")
    if ours.name != "preflight":
        return f"{shlex.quote(sys.executable)} -m preflight_cli"
    return "preflight" if found and ours.samefile(found) else shlex.quote(str(ours))
