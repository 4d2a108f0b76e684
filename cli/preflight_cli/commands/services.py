"""Commands that run until they are stopped."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import get_args

import click

from preflight.settings import Mode, load_settings
from preflight_cli.commands import options


@click.command()
@options.port
@options.no_bench
def up(port: int | None, no_bench: bool) -> None:
    """Run a server, an agent and the dashboard on this machine.

    It checks this machine and measures one all-reduce. It listens on 127.0.0.1, keeps a database
    of its own in the state folder, and drains nothing.
    """
    from preflight_cli.up import run_everything

    with suppress(KeyboardInterrupt):
        settings = load_settings(port=port, bench=False if no_bench else None)
        run_everything(settings, may_move=port is None)


@click.command()
@options.port
def demo(port: int | None) -> None:
    """Serve a simulated fleet with planted faults.

    It needs no GPU, listens on 127.0.0.1, prints commands to try, and keeps nothing.
    """
    if port is not None and not 0 <= port <= 65535:
        raise click.BadParameter("it must be from 0 to 65535", param_hint="--port")
    from preflight_cli.demo.running import run_demo

    with suppress(KeyboardInterrupt):
        run_demo(port)


@click.command()
@options.server
@options.node
@options.root
@options.profile
@click.option("--interval", type=float, metavar="S", help="Seconds between checks.  [default: 60]")
@options.no_bench
@click.option("--local", is_flag=True, help="Decide here, with no server and no drain budget.")
def agent(root: Path | None, no_bench: bool, local: bool, **flags: object) -> None:
    """Keep checking this node, report, and answer Slurm's hooks.

    It needs an agent's token, unless --local is given. It benchmarks only while the node is idle.
    """
    from preflight_agent.thrift import stay_small

    stay_small()
    from preflight_agent.assembly import assembled
    from preflight_agent.hook_socket import answering_hooks
    from preflight_agent.local import NO_BUDGET
    from preflight_agent.notify import readiness_signal

    settings = load_settings(**flags, bench=False if no_bench else None, local=local or None)
    log = logging.getLogger("preflight_agent")
    log.setLevel(logging.INFO)
    with (
        suppress(KeyboardInterrupt),
        assembled(settings, root) as resident,
        answering_hooks(settings.state_dir, resident),
    ):
        if settings.local:
            log.info("deciding alone every %g s, in %s mode", settings.interval, settings.mode)
            log.warning(NO_BUDGET)
            log.info("not benchmarking: with no server, nothing caps how many nodes do at once")
        else:
            log.info("reporting to %s every %g s", settings.server, settings.interval)
        if settings.bench and (excuse := resident.why_no_test()):
            log.info("not benchmarking: %s", excuse)
        resident.run(threading.Event(), on_ready=readiness_signal())


@click.command()
@click.option(
    "--host",
    metavar="ADDRESS",
    help="0.0.0.0 lets other machines in, and needs TLS.  [default: 127.0.0.1]",
)
@options.port
@options.db
@click.option(
    "--mode",
    type=click.Choice(get_args(Mode)),
    help="Whether nodes are drained, or that is only recorded.  [default: observe]",
)
@click.option("--slurm", is_flag=True, default=None, help="Drain and return nodes with scontrol.")
def server(**flags: object) -> None:
    """Run the central server and its dashboard.

    Every caller needs a token from `preflight token create`.
    """
    from preflight_dashboard.app import add_dashboard
    from preflight_server.app import create_app
    from preflight_server.fleet import Fleet
    from preflight_server.store.database import open_database
    from preflight_server.web.serving import (
        listen,
        require_loopback,
        serving,
        tune_interpreter,
        warn_if_exposed,
    )
    from preflight_server.web.tls import load_tls

    settings = load_settings(**flags)
    tls = load_tls(settings)
    if not (tls or settings.insecure_http):
        require_loopback(settings.host)
    with suppress(KeyboardInterrupt), open_database(settings.database_url) as database:
        app = add_dashboard(create_app(Fleet(database, settings)))
        tune_interpreter()
        with serving(app, listen(settings.host, settings.port), tls) as address:
            warn_if_exposed(address)
            click.echo(f"Listening on {address}, in {settings.mode} mode", err=True)
            threading.Event().wait()
