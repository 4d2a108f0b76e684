"""`preflight agent`: runs the node's agent until it is stopped."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import click

from preflight_cli import options
from preflight_cli.settings import load_settings

HELP_SECTION = "node", 10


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
    from preflight_agent.service import stay_small

    stay_small()  # before the rest is imported
    from preflight_agent.hook_socket import answering_hooks
    from preflight_agent.local_decider import NO_BUDGET
    from preflight_agent.service import assembled, readiness_signal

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
