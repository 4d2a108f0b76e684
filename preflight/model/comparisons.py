"""The results of comparing nodes: stragglers, checksum mismatches, alerts and drift.

They are kept apart from the statistics in `analysis`, so that the agent never imports numpy.
"""

from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from preflight.model.base_record import Record
from preflight.model.report import WHOLE_NODE
from preflight.model.units import format_count, format_number


class Straggler(Record):
    """A part that is slower than it should be. It blocks its node, or leaves it degraded."""

    node: str
    component: str
    metric: str
    loss_pct: float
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
            f"{_subject(self.metric, self.component)}: {self.loss_pct:.0f}% slower than "
            f"{self.against} ({figures}), {_in_runs(self.confirmed)}"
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


class UnexplainedPair(Record):
    """A test between two nodes that was slow or failed, though neither is shown to be at fault."""

    nodes: tuple[str, str]
    test: str
    outcome: Literal["slow", "failed", "wrong"]
    loss_pct: float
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


class Drift(Record):
    """Nodes that differ from most of their group in one version or setting."""

    group: str
    subject: str
    expected: str
    found: str
    nodes: str


def _subject(metric: str, component: str) -> str:
    return metric if component == WHOLE_NODE else f"{metric} {component}"


def _in_runs(is_confirmed: bool) -> str:
    return "in two runs" if is_confirmed else "in one run"
