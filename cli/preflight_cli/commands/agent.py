"""`preflight agent`: runs the node's agent until it is stopped."""

import ctypes
import logging
import sys
import threading
from contextlib import suppress
from pathlib import Path

import click

from preflight_cli import options
from preflight_cli.settings import load_settings
from preflight_cli.systemd import ready_notifier

HELP_SECTION = "node", 10

M_ARENA_MAX = -8  # from glibc's malloc.h

log = logging.getLogger("preflight_agent")


@click.command()
@options.server
@options.node
@options.root
@options.profile
@click.option("--interval", type=float, metavar="S", help="Seconds between checks.  [default: 60]")
@options.no_bench
@click.option("--local", is_flag=True, help="Run with no server, and so with no drain budget.")
def agent(root: Path | None, no_bench: bool, local: bool, **flags: object) -> None:
    """Check this node regularly, and report to the server.

    It needs an agent token, unless --local is given. It benchmarks only while the node is idle.
    """
    _tune_memory()  # before httpx is imported
    from preflight_agent.hook_listener import serve_hooks
    from preflight_agent.loop.agent import open_agent
    from preflight_agent.reporting.local_backend import NO_BUDGET_WARNING

    settings = load_settings(**flags, bench=False if no_bench else None, local=local or None)
    log.setLevel(logging.INFO)
    with (
        suppress(KeyboardInterrupt),
        open_agent(settings, root) as daemon,
        serve_hooks(settings.state_dir, daemon),
    ):
        if settings.local:
            log.info(
                "checking every %g s with no server, %s",
                settings.interval,
                settings.describe_mode(),
            )
            log.warning(NO_BUDGET_WARNING)
            log.info("not benchmarking: only a server can limit how many nodes benchmark at once")
        else:
            log.info("reporting to %s every %g s", settings.server, settings.interval)
        if settings.bench and (reason := daemon.why_tests_disabled()):
            log.info("not benchmarking: %s", reason)
        daemon.run(threading.Event(), on_ready=ready_notifier())


def _tune_memory() -> None:
    """Reduce the agent's memory use, since it sits on every node for months.

    It works only before httpx is imported and before any thread starts. That is why it is here, and
    not in the agent's package, whose modules import httpx.
    """
    # httpx imports its own command line, with rich and pygments (4 MB), unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # glibc gives threads up to eight heaps per core, and a check run starts some fifty threads.
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
