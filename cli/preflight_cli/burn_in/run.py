"""A burn-in from start to end."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from preflight.model import hostlist
from preflight.model.api import NodeDetail, NodePage, NodeStanding
from preflight.model.errors import PreflightError
from preflight.model.fabric import Verdict
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.factory import reservations_for, scheduler_for
from preflight.scheduler.protocol import Reservations, Scheduler
from preflight_agent.server_client import Client
from preflight_cli.burn_in import choice
from preflight_cli.burn_in.custody import Custody
from preflight_cli.burn_in.jobs import Jobs
from preflight_cli.burn_in.outcome import Outcome, judge_node
from preflight_cli.burn_in.reservations import Owner, abandoned

MAX_NODES = 256  # each has an salloc, an srun and two open files
CLEANING_MINUTES = 5
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Say = Callable[[str], None]


def burn_in(
    names: Sequence[str],
    partner_count: int | None,
    minutes: int,
    settings: Settings,
    client: Client,
    say: Say,
) -> Outcome:
    if len(names) > MAX_NODES:
        raise PreflightError(f"{len(names)} nodes are too many; burn in {MAX_NODES} at a time")
    standing = client.ask(NodeStanding, "GET", f"nodes/{names[0]}/standing")
    if standing.role != "operator":
        raise PreflightError("this needs an operator's token; set PREFLIGHT_TOKEN to one")
    scheduler, reservations = scheduler_for(settings), reservations_for(settings)
    reservations.check_can_launch()
    for dead in abandoned(reservations.by_name()):
        say(f"cleaning up after {dead.reservation}, which did not finish")
        Custody(scheduler, reservations, client, dead, say).give_back()
    reserved_minutes = minutes + CLEANING_MINUTES
    partners, nodes = _plan(names, partner_count, reserved_minutes, scheduler, reservations, client)

    owner = Owner.this_process()
    custody, troubles = Custody(scheduler, reservations, client, owner, say), []
    benched: dict[str, Report | str] = {}
    fabric: Verdict | str | None = None
    with _giving_back(custody, names):
        custody.take(names, partners, reserved_minutes)
        beside = f" and the partners {hostlist.fold(partners)}" if partners else ""
        say(f"reserved {hostlist.fold(names)}{beside} as {owner.reservation}")
        deadline = time.monotonic() + 60 * minutes
        jobs = Jobs(reservations, owner.reservation, nodes, deadline, settings)
        say("running the sustained benchmarks: about ten minutes on eight GPUs")
        for name, report in jobs.bench(names):
            benched[name] = report
            troubles += _store(name, report, client)
        if len(everyone := [*names, *partners]) > 1:
            say("running the fabric test")
            fabric, trouble = jobs.fabric(everyone)
            troubles += [f"fabric: {trouble}"] if trouble else []
        else:
            say("no fabric test, since there is only one node")

    in_slurm = scheduler.nodes(names)
    return Outcome(
        nodes=[judge_node(_detail(n, client), in_slurm[n], benched[n], fabric) for n in names],
        partners=hostlist.fold(partners),
        fabric=fabric if isinstance(fabric, Verdict) else None,
        troubles=troubles,
    )


def _plan(
    names: Sequence[str],
    partner_count: int | None,
    minutes: int,
    scheduler: Scheduler,
    reservations: Reservations,
    client: Client,
) -> tuple[list[str], dict[str, SchedulerNode]]:
    """The partners, and what Slurm says of every node."""
    known = {node.name: node for node in client.ask_all(NodePage, "nodes", "nodes").nodes}
    in_slurm, end = scheduler.nodes(), time.time() + 60 * minutes
    in_the_way = [each for each in reservations.by_name().values() if each.start < end]
    choice.refuse_if_reserved(names, in_the_way)
    choice.refuse_unless_ready(names, in_slurm)
    reserved = frozenset[str]().union(*(each.nodes for each in in_the_way))
    partners = choice.choose_partners(
        names, partner_count, in_slurm, reserved, known, lambda name: _detail(name, client)
    )
    return partners, in_slurm


@contextmanager
def _giving_back(custody: Custody, names: Sequence[str]) -> Iterator[None]:
    """The first signal ends the tests. No later one can interrupt the cleaning up."""

    def deafen() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def stop(*_: object) -> None:
        deafen()
        custody.say("stopping, and draining the nodes again")
        raise KeyboardInterrupt

    usual = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, handler in usual.items():
        if handler is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    finally:
        deafen()
        try:
            custody.give_back(names)
        except PreflightError as error:
            raise PreflightError(
                f"could not clean up: {error}. Undrained nodes stay reserved; run this again"
            ) from error
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)


def _store(name: str, report: Report | str, client: Client) -> list[str]:
    try:
        if isinstance(report, Report):
            client.send(report)
    except PreflightError as error:
        return [f"{name}: the benchmarks were not stored: {error}"]
    return []


def _detail(name: str, client: Client) -> NodeDetail:
    return client.ask(NodeDetail, "GET", f"nodes/{name}")
