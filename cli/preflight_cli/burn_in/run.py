"""Runs a burn-in: selects and reserves the nodes, tests them, and drains them again."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from preflight.model import hostlist
from preflight.model.api import NodeCheckup, NodeDetail, NodePage
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricVerdict
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.scheduler.factory import reservations_for, scheduler_for
from preflight_agent.reporting.client import Client
from preflight_cli.burn_in.jobs import JobLauncher
from preflight_cli.burn_in.node_selection import choose_partners, require_ready, require_unreserved
from preflight_cli.burn_in.outcome import Outcome, evaluate_node
from preflight_cli.burn_in.reservations import Owner, ReservedNodes, find_dead_owners

MAX_NODES = 256  # each has an salloc, an srun and two open files
CLEANUP_MINUTES = 5
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def burn_in(
    names: Sequence[str],
    partner_count: int | None,
    minutes: int,
    settings: Settings,
    client: Client,
    log: Callable[[str], None],
) -> Outcome:
    """Run the sustained benchmarks and a fabric test on the nodes. `log` shows progress."""
    if len(names) > MAX_NODES:
        raise PreflightError(f"{len(names)} nodes are too many; the limit is {MAX_NODES} at a time")
    status = client.ask(NodeCheckup, "GET", f"nodes/{names[0]}/standing")
    if status.role != "operator":
        raise PreflightError("a burn-in needs an operator token; set PREFLIGHT_TOKEN to one")
    scheduler, reservations = scheduler_for(settings), reservations_for(settings)
    reservations.check_can_launch()
    for dead_owner in find_dead_owners(reservations.by_name()):
        log(f"cleaning up after {dead_owner.timed_reservation}, which did not finish")
        ReservedNodes(scheduler, reservations, client, dead_owner, log).release()
    reserved_minutes = minutes + CLEANUP_MINUTES

    def fetch_detail(name: str) -> NodeDetail:
        return client.ask(NodeDetail, "GET", f"nodes/{name}")

    known = {node.name: node for node in client.get_all_pages(NodePage, "nodes", "nodes").nodes}
    nodes, end = scheduler.nodes(), time.time() + 60 * reserved_minutes
    overlapping = [other for other in reservations.by_name().values() if other.start < end]
    require_unreserved(names, overlapping)
    require_ready(names, nodes)
    reserved = frozenset[str]().union(*(other.nodes for other in overlapping))
    partners = choose_partners(names, partner_count, nodes, reserved, known, fetch_detail)

    owner = Owner.this_process()
    reserved_nodes = ReservedNodes(scheduler, reservations, client, owner, log)
    errors = []
    reports: dict[str, Report | str] = {}
    fabric: FabricVerdict | str | None = None
    with _release_on_exit(reserved_nodes, names):
        reserved_nodes.acquire(names, partners, reserved_minutes)
        with_partners = f" and the partners {hostlist.fold(partners)}" if partners else ""
        log(f"reserved {hostlist.fold(names)}{with_partners} as {owner.timed_reservation}")
        deadline = time.monotonic() + 60 * minutes
        launcher = JobLauncher(reservations, owner.timed_reservation, nodes, deadline, settings)
        log("running the sustained benchmarks: about ten minutes on eight GPUs")
        for name, report in launcher.run_benchmarks(names):
            reports[name] = report
            try:
                if isinstance(report, Report):
                    client.send(report)
            except PreflightError as error:
                errors.append(f"{name}: the benchmark results were not stored: {error}")
        if len(all_nodes := [*names, *partners]) > 1:
            log("running the fabric test")
            fabric, not_stored = launcher.run_fabric_test(all_nodes)
            if not_stored:
                errors.append(f"fabric: {not_stored}")
        else:
            log("no fabric test, since there is only one node")

    nodes = scheduler.nodes(names)
    return Outcome(
        nodes=[evaluate_node(fetch_detail(n), nodes[n], reports[n], fabric) for n in names],
        partners=hostlist.fold(partners),
        fabric=fabric if isinstance(fabric, FabricVerdict) else None,
        troubles=errors,
    )


@contextmanager
def _release_on_exit(reserved_nodes: ReservedNodes, names: Sequence[str]) -> Iterator[None]:
    """Release the nodes after the block. A signal ends the block, but cannot stop the cleanup."""

    def ignore_signals() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def stop(*_: object) -> None:
        ignore_signals()
        reserved_nodes.log("stopping, and draining the nodes again")
        raise KeyboardInterrupt

    old_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, handler in old_handlers.items():
        if handler is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    finally:
        ignore_signals()
        try:
            reserved_nodes.release(names)
        except PreflightError as error:
            raise PreflightError(
                f"could not clean up: {error}. The nodes stay reserved; run this again"
            ) from error
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)
