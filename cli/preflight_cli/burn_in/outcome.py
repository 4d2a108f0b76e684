"""A burn-in's result for each node, and what to do next."""

from typing import Literal

from pydantic import Field

from preflight.model.api import DrainStatus, NodeDetail
from preflight.model.fabric import FabricVerdict
from preflight.model.problems import State, describe_finding
from preflight.model.record import Record
from preflight.model.report import Report, Status
from preflight.policy.scheduler_node import SchedulerNode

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
    partners: str = Field(description="The nodes borrowed for the fabric test, as a host list.")
    fabric: FabricVerdict | None
    troubles: list[str] = Field(description="What Preflight itself failed to do.")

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
        shared_parts = [part for part in fabric.culprits if part.node is None]
        suspects = [part for part in fabric.inconclusive if part.node in (node.name, None)]
        unknowns += [f"fabric, inconclusive: {part}" for part in (*shared_parts, *suspects)]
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
