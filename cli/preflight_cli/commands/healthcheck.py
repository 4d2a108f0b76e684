"""`preflight healthcheck`: checks and drains a node on which no agent runs."""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from preflight.model.api import Receipt
from preflight.model.errors import PreflightError
from preflight.policy.latched_faults import FindingKey
from preflight_agent.hook_handler import SingleFlight
from preflight_agent.hook_listener import is_agent_listening, lock_private_file
from preflight_agent.loop.agent import Agent, open_agent
from preflight_agent.reporting import backend
from preflight_agent.reporting.local_backend import NO_BUDGET_WARNING
from preflight_cli import options
from preflight_cli.settings import load_settings

HELP_SECTION = "node", 20
DEADLINE_SECONDS = 45.0  # Slurm kills the program at 60
MAX_DEBOUNCE_SECONDS = 15.0
SYNC_DRAIN_SECONDS = 10.0
# Only a little of the backlog is sent each time, since Slurm may start this on every node at once.
BACKLOG_SECONDS = 5.0
BACKLOG_REPORTS = 10


@click.command()
@options.server
@options.node
@options.root
@options.profile
@options.as_json
def healthcheck(root: Path | None, as_json: bool, **flags: object) -> int:
    """Check once, and drain or undrain this node (Slurm's HealthCheckProgram).

    With a token, it asks the server before it drains. With none, there is no drain budget.
    """
    settings = load_settings(**flags, bench=False)  # a test may exceed Slurm's time limit
    is_local = settings.local or settings.token_source is None
    settings = settings.model_copy(update={"local": is_local})
    with exclusive_run(settings.state_dir) as skip_reason:
        if skip_reason:
            text = f"Nothing to do: {skip_reason}."
            click.echo(json.dumps({"skipped": skip_reason}) if as_json else text)
            return 0
        with open_agent(settings, root, is_daemon=False) as agent:
            receipt = check_once(agent)
    if receipt is None:
        raise PreflightError(
            "the node was checked, but cannot be drained with no answer from the server"
        )
    is_blocked = receipt.state == "blocked"
    if as_json:
        fields = {"state", "admit", "reasons", "simulated", "mode"}
        click.echo(receipt.model_dump_json(include=fields))
    else:  # the wrapper passes only standard error on to syslog
        click.echo("; ".join([receipt.state, *receipt.reasons[:3]]), err=is_blocked)
    if is_blocked and settings.local:
        click.echo(NO_BUDGET_WARNING, err=True)
    return int(is_blocked)


def check_once(agent: Agent) -> Receipt | None:
    """Check, report, and update the node's drain. Return the receipt, if one came."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    cycle = SingleFlight[list[Receipt | None]]()  # the list tells a missing receipt from a timeout
    result = cycle.call(lambda: [_run_cycle(agent, deadline)], deadline)
    if result is None:
        raise PreflightError(
            f"the health check did not end within {DEADLINE_SECONDS:g} s; "
            "run `preflight check` to see what is slow"
        )
    if agent.snapshots:
        SingleFlight[None]().call(agent.snapshots.catch_up, deadline)
    send_until, attempts = min(deadline, time.monotonic() + BACKLOG_SECONDS), itertools.count()

    def should_continue() -> bool:
        return next(attempts) < BACKLOG_REPORTS and time.monotonic() < send_until

    SingleFlight[None]().call(lambda: agent.backlog.send(should_continue), send_until)
    return result[0]


@contextmanager
def exclusive_run(state_dir: Path) -> Iterator[str | None]:
    """Take the health check's lock. Yield None, or else the reason to skip this run."""
    with ExitStack() as stack:
        reason = None
        try:
            # Not the agent's lock, which an agent that is starting must be able to take.
            lock_private_file(state_dir / "healthcheck.lock", stack, os.O_RDONLY)
        except BlockingIOError:
            reason = "another health check is running"
        except OSError:
            pass  # no fallback: a file that others can open would let them stop every run
        yield "the agent is running on this node" if is_agent_listening(state_dir) else reason


def _run_cycle(agent: Agent, deadline: float) -> Receipt | None:
    """Check and report, twice if a failure needs confirming, and then update the drain.

    The next health check is minutes away and may have no state, so it cannot do the confirming.
    """
    start = time.monotonic()
    report, receipt = agent.report(agent.checks.run_all())
    first_conditions, elapsed = _failed_conditions(receipt), time.monotonic() - start
    pause = min(agent.settings.debounce, MAX_DEBOUNCE_SECONDS) if first_conditions else 0
    if not agent.pending_tests.may_clear:
        pause = max(pause, backend.HOOK_SECONDS)
    if pause and time.monotonic() + pause + elapsed + SYNC_DRAIN_SECONDS < deadline:
        time.sleep(pause)
        report, receipt = agent.report(agent.checks.run_all())
    seen_once = _failed_conditions(receipt) - first_conditions
    is_unconfirmed = receipt and seen_once and len(seen_once) == len(receipt.concerns)
    agent.sync_drain(report, None if is_unconfirmed else receipt)
    return receipt


def _failed_conditions(receipt: Receipt | None) -> set[FindingKey]:
    """Return the drain causes that could be gone at the next check run."""
    causes = receipt.concerns if receipt else []
    return {(cause.check, cause.component) for cause in causes if not cause.is_lasting}
