"""The results of comparing nodes: stragglers, checksum mismatches, alerts and drift.

They are kept apart from the statistics in `analysis`, so that the agent never imports numpy.
"""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from preflight.model import hostlist
from preflight.model.base_record import Record
from preflight.model.report import WHOLE_NODE
from preflight.model.units import direction_from_name, format_count, format_number, parse_unit

MAX_RATIO = 1e9  # beyond this, the expected value is as good as zero

# Why a stored run is not counted, and the words for it.
UncountedCause = Literal["imported", "backlog", "discarded"]
UNCOUNTED_CAUSES: dict[UncountedCause, str] = {
    "imported": "imported",
    "backlog": "sent late",
    "discarded": "discarded",
}


class Slowdown(NamedTuple):
    """How much worse a result is than another, in words that suit what was measured."""

    amount: str  # such as `11% slower` or `twice as long`
    conjunction: Literal["than", "as"] = "than"
    is_time: bool = False

    @classmethod
    def of(
        cls, metric: str, unit: str, value: float, expected: float, loss_pct: float
    ) -> "Slowdown":
        """Describe a result that is worse than expected. If it is higher, lower must be better."""
        if value <= expected:
            return cls(f"{loss_pct:.0f}% slower")
        is_time = measures_time(metric, unit)
        plain, comparative = ("long", "longer") if is_time else ("high", "higher")
        if value > MAX_RATIO * expected:
            return cls(comparative, "than", is_time)
        if (ratio := value / expected) < 1.95:
            return cls(f"{100 * (ratio - 1):.0f}% {comparative}", "than", is_time)
        times = "twice" if round(ratio, 1) == 2 else f"{format_number(ratio, 2)} times"
        return cls(f"{times} as {plain}", "as", is_time)

    def __str__(self) -> str:
        return f"takes {self.amount}" if self.is_time else self.amount

    def compared_with(self, reference: str) -> str:
        """Return a phrase such as `11% slower than 7 peers` or `takes twice as long as 7 peers`."""
        return f"{self} {self.conjunction} {reference}"

    def predicate(self, reference: str, is_plural: bool = False) -> str:
        """Return that phrase with a verb, to follow a subject."""
        verbs = ("takes", "take") if self.is_time else ("is", "are")
        return f"{verbs[is_plural]} {self.amount} {self.conjunction} {reference}"


def measures_time(metric: str, unit: str) -> bool:
    """Return whether a metric is a duration, by its unit or else by its name."""
    return parse_unit(unit).kind.startswith("time") or direction_from_name(metric) == "lower"


class Straggler(Record):
    """A part that is slower than it should be. It blocks its node, or leaves it degraded."""

    node: str
    component: str
    metric: str
    loss_pct: float = Field(description="The speed lost. Taking twice as long is a loss of 50.")
    value: float
    expected: float
    unit: str
    reference: Literal["peers", "history", "floor", "partners"]
    peers: int
    confirmed: bool = Field(
        description="Whether it was slow in two runs. Until then a retest is wanted."
    )
    blocks: bool = Field(default=False, description="Whether its node is blocked for it.")
    evidence: str | None = None  # if `reference` is partners: which ones, and what was seen
    simulated: bool = False
    serial: str | None = None  # of the part that was measured, or of several joined by +
    sustained: bool = False  # only another sustained run can clear it
    version: str | None = Field(
        default=None, description="The node's software version that explains the loss."
    )
    faster_version: str | None = Field(
        default=None, description="The version that its faster peers run."
    )

    @model_validator(mode="before")
    @classmethod
    def _block_if_confirmed(cls, fields: Any) -> Any:
        """Fill in `blocks` if it is absent. The first release blocked every confirmed straggler."""
        if isinstance(fields, dict) and "blocks" not in fields:
            return fields | {"blocks": fields.get("confirmed", False)}
        return fields

    @property
    def slowdown(self) -> Slowdown:
        """How much slower it is, in words."""
        return Slowdown.of(self.metric, self.unit, self.value, self.expected, self.loss_pct)

    @property
    def against(self) -> str:
        """What it is slower than, in words."""
        if self.version and self.reference == "peers":
            return f"peers with {self.faster_version}, as it has {self.version}"
        return {
            "peers": format_count(self.peers, "peer"),
            "history": f"before the change to {self.version}" if self.version else "its baseline",
            "floor": "the published floor",
            "partners": "other pairs",
        }[self.reference]

    @property
    def reason(self) -> str:
        """The metric, the part, the loss and the figures, in one line."""
        value, expected = format_number(self.value), format_number(self.expected)
        figures = f"{value}, expected {expected} {self.unit}".strip()
        return (
            f"{_subject(self.metric, self.component)}: {self.slowdown.compared_with(self.against)} "
            f"({figures}), {_in_runs(self.confirmed)}"
        )


class Mismatch(Record):
    """A part whose result for the seeded computation differs from that of its peers."""

    node: str
    component: str
    peers: int
    confirmed: bool  # seen in two runs
    serial: str | None = None
    peers_result: float | None = None  # the checksum that its peers agree on, as a number
    computation: str = ""  # the work and its seed, such as `fp64 product 3`

    @property
    def blocks(self) -> bool:
        """Whether its node is blocked for it."""
        return self.confirmed

    @property
    def reason(self) -> str:
        """The part and what was seen, in one line."""
        return (
            f"{_subject('checksum', self.component)}: differs from {self.peers} peers on "
            f"{self.computation or 'the same input'}, {_in_runs(self.confirmed)}"
        )


Suspect = Straggler | Mismatch


class DatedSuspect(NamedTuple):
    """A suspect, and the time of its latest run. Only a later run can end its block."""

    suspect: Suspect
    run_at: float


class Alert(Record):
    """A loss of speed that many nodes share, and that probably has one cause."""

    metric: str
    nodes: str
    loss_pct: float
    message: str

    @property
    def names(self) -> list[str]:
        """The nodes, one by one."""
        return hostlist.expand(self.nodes) if self.nodes else []


class UnexplainedPair(Record):
    """A test between two nodes that was slow or failed, though neither is shown to be at fault."""

    nodes: tuple[str, str]
    test: str
    outcome: Literal["slow", "failed", "wrong"]
    loss_pct: float
    message: str = Field("", description="The outcome in words, such as `takes twice as long`.")
    file: str
    cause: str | None


class Comparison(Record):
    """The typical value and the spread of one metric in one peer group."""

    metric: str
    workload: str
    unit: str
    nodes: int
    parts: int
    typical: float
    spread_pct: float | None  # None, like the margin, if there are too few peers
    margin_pct: float | None


class StragglerAnalysis(Record):
    """The stragglers and alerts that comparing the nodes has found."""

    stragglers: list[Straggler]
    alerts: list[Alert]
    comparisons: list[Comparison]
    simulated: bool = False  # whether any of it rests on simulated results
    uncounted_nodes: str = Field(
        "", description="The nodes whose last received run is not counted, as a host list."
    )
    fabric_nodes: str = Field("", description="The nodes that fabric runs blame, as a host list.")


class UncountedResult(Record):
    """One benchmark of a stored run that is compared with nothing, and changes no state."""

    node: str
    time: datetime = Field(description="When it was measured.")
    cause: UncountedCause
    metric: str
    workload: str
    unit: str
    parts: int
    lowest: float
    highest: float

    @property
    def when(self) -> str:
        """The time, as a date that can be matched with the file or the job that it came from."""
        return f"{self.time:%Y-%m-%d %H:%M} UTC"

    @property
    def why(self) -> str:
        """The cause, in words."""
        return UNCOUNTED_CAUSES[self.cause]

    @property
    def figures(self) -> str:
        """The result, or the range of its parts' results."""
        ends = " to ".join(dict.fromkeys(map(format_number, (self.lowest, self.highest))))
        parts = f" ({self.parts:,} parts)" if self.parts > 1 else ""
        return f"{ends} {self.unit}".strip() + parts


class Drift(Record):
    """Nodes that differ from their group in one version or setting."""

    group: str
    subject: str
    expected: str = Field(description="The commonest value. In a tie, the others that are so.")
    found: str
    nodes: str
    parts: list[str] = Field([], description="The GPUs or NICs that differ, unless all do.")
    expected_on: int = Field(0, description="How many nodes have `expected`.")
    compared: int = Field(0, description="How many nodes of the group were compared.")
    is_tie: bool = Field(False, description="Whether no one value is the commonest.")

    @property
    def these_have(self) -> str:
        """What these nodes have, and on which parts, such as `1.2 on ionic_3`."""
        return f"{self.found} on {', '.join(self.parts)}" if self.parts else self.found

    @property
    def others_have(self) -> str:
        """What they are compared with, such as `62 of 64 have 1.3`."""
        verb = "has" if self.expected_on == 1 else "have"
        tie = "a tie: " if self.is_tie else ""
        return f"{tie}{self.expected_on:,} of {self.compared:,} {verb} {self.expected}"


def _subject(metric: str, component: str) -> str:
    return metric if component == WHOLE_NODE else f"{metric} {component}"


def _in_runs(is_confirmed: bool) -> str:
    return "in two runs" if is_confirmed else "in one run"
