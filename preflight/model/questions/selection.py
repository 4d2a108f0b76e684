"""The request and the answer of `preflight pick`: which nodes should a job have?"""

from collections.abc import Collection, Mapping
from typing import Annotated

from pydantic import Field

from preflight.model.base_record import Label, Record
from preflight.model.hostlist import MAX_HOSTS, fold
from preflight.model.questions.common import Basis, HostList
from preflight.model.units import format_count

MAX_NAMED_SWITCHES = 4

Positive = Annotated[float, Field(gt=0, le=1e12, allow_inf_nan=False)]


class Requirements(Record):
    """What a job needs of each node, beyond admission. A node with no benchmark meets neither."""

    min_busbw: Positive | None = Field(
        None, description="The least bus bandwidth in its latest all-reduce, in GB/s."
    )
    max_age: Positive | None = Field(
        None,
        description="The greatest age of its latest benchmark, in seconds. With `min_busbw`, that "
        "of its latest all-reduce.",
    )

    @property
    def has_any(self) -> bool:
        """Whether any requirement is set."""
        return bool(self.min_busbw or self.max_age)


class SelectionQuestion(Requirements):
    """A request for the best nodes for a job."""

    count: int = Field(ge=1, le=MAX_HOSTS, examples=[16])
    nodes: HostList | None = Field(None, description="By default, the whole fleet.")
    gpu: Label | None = Field(None, description="The model that their GPUs must be, as in MI300X.")


class NodeGroup(Record):
    """Nodes that share one reason for being degraded, in doubt or left out."""

    reason: str
    count: int
    nodes: str = Field(description="A host list.")


def group_nodes(nodes_by_reason: Mapping[str, Collection[str]]) -> list[NodeGroup]:
    """Return a group for each reason, the largest first."""
    groups = (
        NodeGroup(reason=reason, count=len(names), nodes=fold(names))
        for reason, names in nodes_by_reason.items()
    )
    return sorted(groups, key=lambda group: (-group.count, group.reason))


class SlowestNode(Record):
    """The job's node that is furthest behind its peers."""

    node: str
    metric: str
    loss_pct: float = Field(
        description="Its loss against its typical peer. Negative if it is faster."
    )


class Selection(Record):
    """The nodes that were picked for a job, and those that were not."""

    nodes: list[str] = Field(description="As many as were asked for, or none.")
    hostlist: str
    job_hostlist: str = Field(
        "",
        description="The job's whole set: these nodes and, if they are replacements, the admitted "
        "ones. `slowest`, `switches`, `differ_in`, `doubts` and `basis` describe this set.",
    )
    refusal: str | None = Field(
        description="Why no nodes were picked. Null unless there are too few good ones."
    )
    available: int = Field(description="How many good nodes have this `hardware`.")
    hardware: str | None = Field(description="Null if there is no good node.")
    slowest: SlowestNode | None = Field(
        description="The slowest of those that could be compared with peers."
    )
    switches: list[str] = Field(description="The leaf switches of the set, where they are known.")
    differ_in: list[str] = Field(
        description="The versions and settings that differ within the set."
    )
    doubts: list[NodeGroup] = Field(
        description="Nodes of the set that are less than ideal. None is picked if a better is left."
    )
    left_out: list[NodeGroup] = Field(description="Nodes that could not be picked.")
    basis: Basis

    @property
    def heading(self) -> str:
        """What was picked in one line, for the command and the page."""
        if self.refusal:
            return f"Refused: {self.refusal}"
        fit = format_count(self.available, "fit node")
        return f"Picked {len(self.nodes):,} of {fit} ({self.hardware})"


def describe_selection(selection: Selection) -> list[str]:
    """Describe the job's whole set in sentences, for the command and the page."""
    sentences = []
    if slowest := selection.slowest:
        side = "behind" if slowest.loss_pct > 0 else "ahead of"
        gap = f"{abs(slowest.loss_pct):.1f}% {side}" if slowest.loss_pct else "level with"
        node, metric = slowest.node, slowest.metric
        sentences.append(f"The slowest is {node}, {gap} its typical peer in {metric}.")
    if switches := selection.switches:
        names = ", ".join(switches[:MAX_NAMED_SWITCHES])
        if len(switches) > MAX_NAMED_SWITCHES:
            names += f" and {len(switches) - MAX_NAMED_SWITCHES} more"
        noun = "leaf switch" if len(switches) == 1 else "leaf switches"
        sentences.append(f"They are under {len(switches)} {noun}: {names}.")
    if selection.differ_in:
        sentences.append(f"They differ in {', '.join(selection.differ_in)}; see `preflight drift`.")
    return sentences
