"""Can I sign for this delivery?"""

import re
from collections import defaultdict
from datetime import datetime
from typing import Literal

from pydantic import Field

from preflight.model import hostlist
from preflight.model.comparisons import Drift
from preflight.model.questions.basis import Basis
from preflight.model.questions.question import HostList, QuestionError, names_in
from preflight.model.report import WHOLE_NODE, Better, Inventory, Record
from preflight.model.units import counted

MAX_NODES = 2048

Outcome = Literal["failed", "incomplete", "passed"]  # worst first
RemarkKind = Literal["failed", "untested", "operator", "warning"]


class AcceptanceQuestion(Record):
    nodes: HostList
    max_age: float = Field(
        30 * 86400,
        strict=True,
        gt=0,
        le=10**11,
        description="Seconds. Older evidence passes nothing.",
    )

    def names(self) -> list[str]:
        names = names_in(self.nodes)
        if len(names) > MAX_NODES:
            raise QuestionError(
                f"nodes: a report takes at most {MAX_NODES:,} nodes, not {len(names):,}; "
                "split the list"
            )
        return names


class AcceptanceRemark(Record):
    """`failed` fails a node and `untested` leaves it incomplete. The others decide nothing."""

    kind: RemarkKind
    check: str = Field(description="A check's id, a metric, or another topic.")
    component: str = WHOLE_NODE
    message: str
    remedy: str = Field("", description="Commands stand between backticks. LIST is the nodes.")


class AcceptanceBenchmark(Record):
    """One workload on one kind of hardware, and what the delivery's parts were held to."""

    metric: str
    workload: str
    unit: str
    better: Better
    node_count: int
    median: float = Field(description="Of the delivery's nodes, each by its median part.")
    slowest: float
    floor: float | None = Field(description="Null if none is published.")
    typical: float | None = Field(description="Of all like parts. Null if they are too few.")
    margin_pct: float | None
    rest_node_count: int = Field(description="Those outside the delivery that it is compared with.")
    rest_median: float | None
    simulated: bool = Field(
        description="Whether any node that ran it, delivered or not, is made up."
    )

    def gain_pct(self, value: float, reference: float) -> float:
        """Negative if slower, whichever way is better."""
        ahead, behind = (value, reference) if self.better == "higher" else (reference, value)
        return 100 * (ahead / behind - 1)


class AcceptanceRun(Record):
    """A node's latest run of one benchmark."""

    benchmark: int = Field(description="Its place in `benchmarks`.")
    time: datetime
    values: dict[str, float] = Field(description="By part.")
    unpassed: dict[str, Outcome] = Field(description="The parts that did not pass.")


class AcceptanceFault(Record):
    check: str
    component: str
    began: datetime
    ended: datetime | None


class AcceptanceNode(Record):
    name: str
    verdict: Outcome
    simulated: bool
    last_report: datetime | None
    inventory: Inventory | None
    checks_passed: int
    rails_passed: list[str] = Field(description="In fabric runs that count.")
    runs: list[AcceptanceRun]
    remarks: list[AcceptanceRemark]
    faults: list[AcceptanceFault] = Field(description="On record, the latest first.")


class Acceptance(Record):
    verdict: Outcome
    time: datetime
    version: str = Field(description="Of the server that judged.")
    hostlist: str
    max_age: float = Field(description="Seconds. Older evidence passes nothing.")
    benchmarks: list[AcceptanceBenchmark]
    nodes: list[AcceptanceNode]
    drift: list[Drift] = Field(description="Within the delivery.")
    basis: Basis

    def named(self, verdict: Outcome) -> list[str]:
        return [node.name for node in self.nodes if node.verdict == verdict]

    def tally(self) -> str:
        outcomes: tuple[Outcome, ...] = ("failed", "incomplete", "passed")
        counts = ", ".join(f"{len(self.named(each)):,} {each}" for each in outcomes)
        return f"{counted(len(self.nodes), 'node')}: {counts}"

    def folded(self, kind: RemarkKind) -> list[tuple[str, AcceptanceRemark]]:
        """Each remark once, with the host list that it is about, which its commands name too."""
        about = defaultdict(list)
        for node in self.nodes:
            for remark in node.remarks:
                if remark.kind == kind:
                    about[remark].append(node.name)
        widest_first = sorted(about.items(), key=lambda each: -len(each[1]))
        return [(names := hostlist.fold(some), aimed(it, names)) for it, some in widest_first]


def aimed(remark: AcceptanceRemark, names: str) -> AcceptanceRemark:
    return remark.model_copy(update={"remedy": re.sub(r"\bLIST\b", f"'{names}'", remark.remedy)})
