"""Runs a burn-in, and gives each node's result and next step."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal
from uuid import UUID

from pydantic import Field

from preflight.analysis.stragglers.thresholds import MIN_NODES
from preflight.model import hostlist
from preflight.model.api import DrainStatus, FabricRunPage, NodeCheckup, NodeDetail, NodePage
from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricVerdict
from preflight.model.problems import State, describe_finding
from preflight.model.questions.acceptance import Acceptance, AcceptanceQuestion
from preflight.model.report import Report, Status
from preflight.model.settings import Settings
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.factory import batch_scheduler_for, reservations_for
from preflight_agent.reporting.client import Client
from preflight_cli.burn_in.jobs import JobLauncher
from preflight_cli.burn_in.reservations import (
    Owner,
    ReservedNodes,
    choose_partners,
    find_dead_owners,
    require_ready,
    require_unreserved,
)
from preflight_cli.client import ask

MAX_NODES = 256  # each has an salloc, an srun and two open files
CLEANUP_MINUTES = 5
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Result = Literal["pass", "fail", "unknown"]


class NodeOutcome(Record):
    """The result of a burn-in for one node."""

    name: str
    result: Result
    problems: list[str] = Field(description="What these tests found, or could not test.")
    state: State = Field(description="The node's state on the server after the burn-in.")
    reasons: list[str]
    drain: DrainStatus | None
    drained: bool = Field(description="Whether it is drained in Slurm after the burn-in.")
    next: str = Field(description="What the operator should do next.")


class Outcome(Record):
    """The result of a whole burn-in."""

    nodes: list[NodeOutcome]
    partners: str = Field(description="The nodes borrowed for the tests, as a host list.")
    fabric: FabricVerdict | None
    troubles: list[str] = Field(description="What Preflight itself failed to do.")
    acceptance: Acceptance | None = Field(None, description="The acceptance report afterwards.")

    @property
    def exit_code(self) -> int:
        """1 if anything failed, 2 if any result is missing, and otherwise 0."""
        results = {node.result for node in self.nodes}
        if "fail" in results or (self.fabric and self.fabric.culprits):
            return 1
        return 2 if self.troubles or "unknown" in results else 0


def evaluate_node(
    node: NodeDetail,
    slurm_node: SchedulerNode,
    bench: Report | str,
    fabric: FabricVerdict | str | None,
) -> NodeOutcome:
    """Combine a node's test results. A string in place of a result says why there is none."""
    # Only the server can compare a node with its peers.
    faults = [straggler.reason for straggler in node.stragglers]
    unknowns = [f"the benchmarks gave no result: {bench}"] if isinstance(bench, str) else []
    if isinstance(bench, Report):
        faults += [describe_finding(f) for f in bench.findings if f.status is Status.FAIL]
        unknowns += [describe_finding(f) for f in bench.findings if f.status is Status.UNKNOWN]
    if isinstance(fabric, str):
        unknowns.append(f"the fabric test gave no result: {fabric}")
    elif fabric:
        faults += [f"fabric: {part}" for part in fabric.culprits if part.node == node.name]
        doubts = *(part for part in fabric.culprits if part.node is None), *fabric.inconclusive
        unknowns += [f"fabric, inconclusive: {p}" for p in doubts if node.name in p.affected_nodes]
        if why := fabric.why_untested.get(node.name):
            unknowns.append(f"fabric, untested: {why}")
    result: Result = "fail" if faults else "unknown" if unknowns else "pass"
    return NodeOutcome(
        name=node.name,
        result=result,
        problems=faults + unknowns,
        state=node.state,
        reasons=node.reasons,
        drain=node.drain,
        drained=slurm_node.is_drained,
        next=_next_step(result, node, slurm_node),
    )


def _next_step(result: Result, node: NodeDetail, slurm_node: SchedulerNode) -> str:
    if result == "unknown":
        return "Fix what kept the tests from giving a result, and run the burn-in again."
    if result == "fail" or any(finding.status is Status.FAIL for finding in node.findings):
        return "`preflight node NAME` gives the remedy. Repair it, and run the burn-in again."
    if slurm_node.is_someone_elses:
        return f"It is out of service in Slurm for '{slurm_node.reason}'; resume it yourself."
    if slurm_node.is_drained and not node.drain:
        return "`scontrol update nodename=NAME state=undrain` returns it to service."
    if slurm_node.is_drained or node.state == "blocked":
        return "`preflight release NAME` returns it to service."
    return "Nothing to do: it is in service."


def run_burn_in(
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
    scheduler, reservations = batch_scheduler_for(settings), reservations_for(settings)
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
    errors, earlier_runs = [], stored_fabric_runs(client, names)
    reports: dict[str, Report | str] = {}
    fabric: FabricVerdict | str | None = None
    with _release_on_exit(reserved_nodes, names):
        reserved_nodes.acquire(names, partners, reserved_minutes)
        with_partners = f" and the partners {hostlist.fold(partners)}" if partners else ""
        log(f"reserved {hostlist.fold(names)}{with_partners} as {owner.timed_reservation}")
        deadline = time.monotonic() + 60 * minutes
        launcher = JobLauncher(reservations, owner.timed_reservation, nodes, deadline, settings)
        log("running the sustained benchmarks: about ten minutes on eight GPUs")
        # Too few nodes could not be compared with each other, so partners make up the number.
        peers = partners[: max(MIN_NODES - len(names), 0)]
        for name, report in launcher.run_benchmarks([*names, *peers]):
            reports[name] = report
            try:
                if isinstance(report, Report):
                    client.send(report)
                elif name in peers:
                    errors.append(f"the partner {name} gave no benchmark result: {report}")
            except PreflightError as error:
                errors.append(f"{name}: the benchmark results were not stored: {error}")
        if len(all_nodes := [*names, *partners]) > 1:
            log("running the fabric test")
            fabric, last_message = launcher.run_fabric_test(all_nodes)
        else:
            log("no fabric test, since there is only one node")

    if isinstance(fabric, FabricVerdict) and stored_fabric_runs(client, names) <= earlier_runs:
        errors.append(f"the server lacks the fabric run, whose job last said: {last_message}")
    nodes = scheduler.nodes(names)
    return Outcome(
        nodes=[evaluate_node(fetch_detail(n), nodes[n], reports[n], fabric) for n in names],
        partners=hostlist.fold(partners),
        fabric=fabric if isinstance(fabric, FabricVerdict) else None,
        troubles=errors,
        acceptance=ask(client, Acceptance, "acceptance", AcceptanceQuestion(nodes=list(names))),
    )


def stored_fabric_runs(client: Client, names: Sequence[str]) -> set[UUID]:
    """Return the ids of the server's fabric runs that include any of these nodes."""
    runs = client.get_all_pages(FabricRunPage, "fabric-runs", "runs", limit=1000).runs
    return {run.id for run in runs if not set(names).isdisjoint(hostlist.expand(run.nodes))}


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
