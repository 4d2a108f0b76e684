"""`preflight server`: runs the server and its dashboard until it is stopped."""

import gc
import threading
from contextlib import suppress
from typing import get_args

import click

from preflight.model.settings import Mode
from preflight_cli import options
from preflight_cli.settings import load_server_settings
from preflight_cli.systemd import ready_notifier
from preflight_dashboard.app import add_dashboard
from preflight_server.app import create_app
from preflight_server.http.serving import (
    listen,
    load_tls,
    require_loopback,
    serving,
    warn_if_exposed,
)
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import open_database
from preflight_server.tasks.worker import fork_workers

HELP_SECTION = "server", 10


@click.command()
@click.option(
    "--host",
    metavar="ADDRESS",
    help="The address to listen on. Beyond loopback, it needs TLS.  [default: 127.0.0.1]",
)
@options.port
@options.db
@click.option(
    "--mode",
    type=click.Choice(get_args(Mode)),
    help="Drain faulty nodes, or only record what would be drained.  [default: observe]",
)
@click.option("--slurm", is_flag=True, default=None, help="Drain and undrain nodes with scontrol.")
@click.option(
    "--kubernetes",
    is_flag=True,
    default=None,
    help="Drain and undrain nodes with a taint, in this pod's cluster or that of KUBECONFIG.",
)
def server(**flags: object) -> None:
    """Run the central server and its dashboard.

    Every caller needs a token from `preflight token create`.
    """
    settings, notify_ready = load_server_settings(**flags), ready_notifier()
    tls = load_tls(settings)
    if not (tls or settings.insecure_http):
        require_loopback(settings.host)
    with (
        suppress(KeyboardInterrupt),
        fork_workers(settings) as runners,
        open_database(settings.database_url) as database,
    ):
        app = add_dashboard(create_app(Fleet(database, settings, runners=runners)))
        # A full collection walks every open connection, which can take a second and frees nothing.
        gc.set_threshold(700, 2, 50_000)
        with serving(app, listen(settings.host, settings.port), tls) as address:
            warn_if_exposed(address)
            click.echo(f"Listening on {address}, {settings.describe_mode()}", err=True)
            notify_ready()
            threading.Event().wait()
