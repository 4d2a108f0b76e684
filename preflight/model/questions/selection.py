"""Which nodes should a job have?"""

from typing import Annotated

from pydantic import Field

from preflight.model.hostlist import MAX_HOSTS
from preflight.model.questions.basis import Basis
from preflight.model.questions.question import HostList, names_in
from preflight.model.report import Record

Positive = Annotated[float, Field(gt=0, le=1e12, allow_inf_nan=False)]


class Requirements(Record):
    """What a job asks of each node, beyond being fit. A node with no benchmark meets neither."""

    min_busbw: Positive | None = Field(None, description="GB/s, in its latest all-reduce.")
    max_age: Positive | None = Field(
        None, description="Seconds since its latest benchmark; with `min_busbw`, its all-reduce."
    )

    @property
    def are_any(self) -> bool:
        return bool(self.min_busbw or self.max_age)


class SelectionQuestion(Requirements):
    count: int = Field(ge=1, le=MAX_HOSTS, examples=[16])
    nodes: HostList | None = Field(None, description="By default, the whole fleet.")

    def names(self) -> list[str] | None:
        """Returns the nodes' names, or None for the whole fleet."""
        return None if self.nodes is None else names_in(self.nodes)


class NodeGroup(Record):
    reason: str
    count: int
    nodes: str = Field(description="A host list.")


class SlowestNode(Record):
    node: str
    metric: str
    loss_pct: float = Field(description="Against its typical peer. Negative if it is faster.")


class Selection(Record):
    nodes: list[str] = Field(description="As many as were asked for, or none.")
    hostlist: str
    refusal: str | None = Field(description="Null unless there are too few good nodes.")
    available: int = Field(description="The good nodes that have this `hardware`.")
    hardware: str | None = Field(description="Null if there is no good node.")
    slowest: SlowestNode | None = Field(description="Of those that could be compared with peers.")
    switches: list[str] = Field(description="The leaf switches of the set, where they are known.")
    differ_in: list[str] = Field(description="Versions and settings that are not alike in the set.")
    doubts: list[NodeGroup] = Field(description="Nodes that were picked for want of better ones.")
    left_out: list[NodeGroup] = Field(description="Nodes that could not be picked.")
    basis: Basis


def merits_of(selection: Selection) -> list[str]:
    """In sentences, for the command and the page."""
    said = []
    if slowest := selection.slowest:
        side = "behind" if slowest.loss_pct > 0 else "ahead of"
        gap = f"{abs(slowest.loss_pct):.1f}% {side}" if slowest.loss_pct else "level with"
        said.append(f"The slowest is {slowest.node}, {gap} its typical peer in {slowest.metric}.")
    if switches := selection.switches:
        some = ", ".join(switches[:4]) + (f" and {len(switches) - 4} more" if switches[4:] else "")
        said.append(f"Under {len(switches)} leaf switch{'es' * (len(switches) > 1)}: {some}.")
    if selection.differ_in:
        said.append(f"They differ in {', '.join(selection.differ_in)}; see `preflight drift`.")
    return said
