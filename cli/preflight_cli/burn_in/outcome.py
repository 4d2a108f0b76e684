"""What a burn-in found, and what to do next."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from preflight.model.api import DrainStatus, NodeDetail
from preflight.model.fabric import Verdict
from preflight.model.problems import State, describe
from preflight.model.report import Record, Report, Status
from preflight.policy.scheduler_node import SchedulerNode

Result = Literal["pass", "fail", "unknown"]


class NodeOutcome(Record):
    name: str
    result: Result
    problems: list[str] = Field(description="What these tests found, or could not test.")
    state: State = Field(description="On the server, afterwards.")
    reasons: list[str]
    drain: DrainStatus | None
    drained: bool = Field(description="In Slurm, afterwards.")
    next: str


class Outcome(Record):
    nodes: list[NodeOutcome]
    partners: str = Field(description="A host list.")
    fabric: Verdict | None
    troubles: list[str] = Field(description="What Preflight itself failed to do.")

    @property
    def exit_code(self) -> int:
        results = {node.result for node in self.nodes}
        if "fail" in results or (self.fabric and self.fabric.culprits):
            return 1
        return 2 if self.troubles or "unknown" in results else 0


def judge_node(
    node: NodeDetail, in_slurm: SchedulerNode, bench: Report | str, fabric: Verdict | str | None
) -> NodeOutcome:
    """A string says why a test gave no result. With None, the fabric test was not asked for."""
    # Only the server can compare a node with its peers.
    faults = [each.reason for each in node.stragglers]
    doubts = [f"the benchmarks gave no result: {bench}"] if isinstance(bench, str) else []
    if isinstance(bench, Report):
        faults += _described(bench, Status.FAIL)
        doubts += _described(bench, Status.UNKNOWN)
    if isinstance(fabric, str):
        doubts.append(f"the fabric test gave no result: {fabric}")
    elif fabric:
        faults += [f"fabric: {each}" for each in fabric.culprits if each.node == node.name]
        shared = [each for each in fabric.culprits if each.node is None]
        suspects = [each for each in fabric.inconclusive if each.node in (node.name, None)]
        doubts += [f"fabric, undecided: {each}" for each in (*shared, *suspects)]
        if why := fabric.why_untested.get(node.name):
            doubts.append(f"fabric, untested: {why}")
    result: Result = "fail" if faults else "unknown" if doubts else "pass"
    return NodeOutcome(
        name=node.name,
        result=result,
        problems=faults + doubts,
        state=node.state,
        reasons=node.reasons,
        drain=node.drain,
        drained=in_slurm.is_drained,
        next=_next_step(result, node, in_slurm),
    )


def _described(report: Report, status: Status) -> Sequence[str]:
    return [describe(finding) for finding in report.findings if finding.status is status]


def _next_step(result: Result, node: NodeDetail, in_slurm: SchedulerNode) -> str:
    if result == "unknown":
        return "Remove the cause, and burn it in again."
    if result == "fail" or any(finding.status is Status.FAIL for finding in node.findings):
        return "`preflight node NAME` gives the remedy. Repair it, and burn it in again."
    if in_slurm.is_someone_elses:
        return f"Slurm has it out for '{in_slurm.reason}', and only you can lift that."
    if in_slurm.is_drained and not node.drain:
        return "`scontrol update nodename=NAME state=undrain` returns it."
    if in_slurm.is_drained or node.state == "blocked":
        return "`preflight release NAME` returns it."
    return "Nothing: it is in service."
