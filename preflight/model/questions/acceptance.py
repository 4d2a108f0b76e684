"""The request and the answer of `preflight report`: can this delivery of nodes be accepted?"""

import re
from collections import defaultdict
from datetime import datetime
from typing import Literal, get_args

from pydantic import Field, computed_field

from preflight.model import hostlist
from preflight.model.base_record import Record
from preflight.model.comparisons import Drift
from preflight.model.questions.common import Basis, HostList, QuestionError, expand_host_list
from preflight.model.report import WHOLE_NODE, Better, Inventory
from preflight.model.units import format_count

MAX_NODES = 2048

AcceptanceOutcome = Literal["failed", "incomplete", "passed"]  # worst first
RemarkKind = Literal["failed", "untested", "operator", "warning"]
REMARK_HEADINGS: dict[RemarkKind, str] = {
    "failed": "Failed",
    "operator": "Blocks and silences",
    "untested": "Not tested",
    "warning": "Warnings",
}


class AcceptanceQuestion(Record):
    """A request for the acceptance report on a delivery of nodes."""

    nodes: HostList
    max_age: float = Field(
        30 * 86400,
        strict=True,
        gt=0,
        le=10**11,
        description="In seconds. Older results do not count as passes.",
    )

    def names(self) -> list[str]:
        """Return the nodes' names, or raise an error if there are too many."""
        names = expand_host_list(self.nodes)
        if len(names) > MAX_NODES:
            raise QuestionError(
                f"nodes: a report takes at most {MAX_NODES:,} nodes, not {len(names):,}; "
                "split the list"
            )
        return names


class AcceptanceRemark(Record):
    """One observation about a node.

    `failed` fails the node, and `untested` leaves it incomplete. The other kinds decide nothing.
    """

    kind: RemarkKind
    check: str = Field(description="A check's id, a metric, or another topic.")
    component: str = WHOLE_NODE
    message: str
    remedy: str = Field(
        "", description="What to do. Commands are between backticks, and LIST stands for the nodes."
    )


class AcceptanceBenchmark(Record):
    """One workload on one kind of hardware, and what the delivered parts were compared with."""

    metric: str
    workload: str
    unit: str
    better: Better
    node_count: int
    median: float = Field(
        description="The median of the delivered nodes, each taken by its median part."
    )
    slowest: float
    floor: float | None = Field(description="Null if none is published.")
    typical: float | None = Field(
        description="The typical value of all peers. Null if there are too few."
    )
    margin_pct: float | None
    rest_node_count: int = Field(
        description="How many nodes outside the delivery it is compared with."
    )
    rest_median: float | None
    simulated: bool = Field(
        description="Whether any node that ran it, delivered or not, is simulated."
    )

    def gain_pct(self, value: float, reference: float) -> float:
        """Return how much faster a value is than a reference, in percent. Negative is slower."""
        ahead, behind = (value, reference) if self.better == "higher" else (reference, value)
        return 100 * (ahead / behind - 1)


class AcceptanceRun(Record):
    """A node's latest run of one benchmark."""

    benchmark: int = Field(description="An index into `benchmarks`.")
    time: datetime
    values: dict[str, float] = Field(description="Each part's result.")
    unpassed: dict[str, AcceptanceOutcome] = Field(description="The parts that did not pass.")


class AcceptanceFault(Record):
    """A fault in a node's history."""

    check: str
    component: str
    began: datetime
    ended: datetime | None


class AcceptanceNode(Record):
    """One node's verdict, and the evidence for it."""

    name: str
    verdict: AcceptanceOutcome
    simulated: bool
    last_report: datetime | None
    inventory: Inventory | None
    checks_passed: int
    rails_passed: list[str] = Field(
        description="The node's rails that passed a fabric run that counts, and have no fault now."
    )
    runs: list[AcceptanceRun]
    remarks: list[AcceptanceRemark]
    faults: list[AcceptanceFault] = Field(description="Its faults on record, the latest first.")

    @property
    def warning_count(self) -> int:
        """How many of its remarks are warnings."""
        return sum(remark.kind == "warning" for remark in self.remarks)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def result(self) -> str:
        """The verdict in words: `passed with warnings` if it passed and has any."""
        return _describe(self.verdict, self.warning_count > 0)


class Acceptance(Record):
    """The acceptance report on a delivery of nodes."""

    verdict: AcceptanceOutcome
    time: datetime
    version: str = Field(description="The version of the server that made the report.")
    hostlist: str
    max_age: float = Field(description="In seconds. Older results do not count as passes.")
    benchmarks: list[AcceptanceBenchmark]
    nodes: list[AcceptanceNode]
    drift: list[Drift] = Field(description="Differences between the delivered nodes.")
    basis: Basis

    @computed_field  # type: ignore[prop-decorator]
    @property
    def result(self) -> str:
        """The verdict in words: `passed with warnings` if it passed and any node has one."""
        return _describe(self.verdict, bool(self.warned()))

    def warned(self) -> list[str]:
        """Return the names of the nodes that passed with warnings."""
        return [node.name for node in self.nodes if node.verdict == "passed" and node.warning_count]

    def headline(self) -> str:
        """Say what the verdict is, and how many nodes have each."""
        evidence = ", on SIMULATED evidence" if self.basis.simulated else ""
        return f"{self.result.capitalize()}{evidence}. {self.tally()}"

    def named(self, verdict: AcceptanceOutcome) -> list[str]:
        """Return the names of the nodes that have this verdict."""
        return [node.name for node in self.nodes if node.verdict == verdict]

    def nodes_by_result(self) -> dict[str, str]:
        """Return the host list for each result other than a plain pass, worst first."""
        named = {"failed": self.named("failed"), "incomplete": self.named("incomplete")}
        named[_describe("passed", has_warnings=True)] = self.warned()
        return {result: hostlist.fold(names) for result, names in named.items() if names}

    def tally(self) -> str:
        """Say how many nodes failed, are incomplete and passed."""
        counts = (f"{len(self.named(name)):,} {name}" for name in get_args(AcceptanceOutcome))
        warned = f" ({len(self.warned()):,} with warnings)" if self.warned() else ""
        return f"{format_count(len(self.nodes), 'node')}: {', '.join(counts)}{warned}"

    def folded(self, kind: RemarkKind) -> list[tuple[str, AcceptanceRemark]]:
        """Return each remark of a kind, with the host list of its nodes, commonest first."""
        nodes_by_remark = defaultdict(list)
        for node in self.nodes:
            for remark in node.remarks:
                if remark.kind == kind:
                    nodes_by_remark[remark].append(node.name)
        commonest = sorted(nodes_by_remark.items(), key=lambda item: -len(item[1]))
        folded = ((hostlist.fold(names), remark) for remark, names in commonest)
        return [(nodes, fill_in_nodes(remark, nodes)) for nodes, remark in folded]


def _describe(verdict: AcceptanceOutcome, has_warnings: bool) -> str:
    return "passed with warnings" if verdict == "passed" and has_warnings else verdict


def fill_in_nodes(remark: AcceptanceRemark, names: str) -> AcceptanceRemark:
    """Return the remark with `LIST` in its remedy replaced by a host list."""
    return remark.with_changes(remedy=re.sub(r"\bLIST\b", f"'{names}'", remark.remedy))
