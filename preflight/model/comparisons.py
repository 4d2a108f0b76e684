"""What analysis concludes. Apart from the statistics, so that the agent never imports numpy."""

from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from preflight.model.report import WHOLE_NODE, Record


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
    confirmed: bool = Field(description="Seen in two runs. Until then a retest is wanted.")
    blocks: bool = Field(default=False, description="Its node is blocked for it.")
    evidence: str | None = None  # against partners: with which of them, and how
    simulated: bool = False
    serial: str | None = None  # of the part that was measured; see `serial_of`
    sustained: bool = False  # only another sustained run can clear it
    version: str | None = Field(default=None, description="The node's version that explains it.")
    faster_version: str | None = Field(default=None, description="What its peers run instead.")

    @model_validator(mode="before")
    @classmethod
    def _block_if_confirmed(cls, fields: Any) -> Any:
        """Fill in `blocks` where it is not given: the first release blocked all it confirmed."""
        if isinstance(fields, dict) and "blocks" not in fields:
            return fields | {"blocks": fields.get("confirmed", False)}
        return fields

    @property
    def against(self) -> str:
        """Say what it is slower than."""
        if self.version and self.reference == "peers":
            return f"peers with {self.faster_version}, as it has {self.version}"
        return {
            "peers": f"{self.peers} peer{'s' * (self.peers != 1)}",
            "history": f"before {self.version}" if self.version else "its baseline",
            "floor": "the published floor",
            "partners": "other pairs",
        }[self.reference]

    @property
    def reason(self) -> str:
        part = "" if self.component == WHOLE_NODE else f" {self.component}"
        expected = f"{self.expected:.4g} {self.unit}".strip()
        return (
            f"{self.metric}{part}: {self.loss_pct:.0f}% slower than {self.against} "
            f"({self.value:.4g} against {expected}), {'twice' if self.confirmed else 'once'}"
        )


class Mismatch(Record):
    """A part whose result for the seeded computation differs from that of its peers."""

    node: str
    component: str
    peers: int
    confirmed: bool
    serial: str | None = None
    peers_result: float | None = None  # as `checksum_row` has it

    @property
    def blocks(self) -> bool:
        return self.confirmed

    @property
    def reason(self) -> str:
        part = "" if self.component == WHOLE_NODE else f" {self.component}"
        seen = "twice" if self.confirmed else "once"
        return f"checksum{part}: differs from {self.peers} peers on the same input, {seen}"


Suspect = Straggler | Mismatch


class Judged(NamedTuple):
    """A suspect, and the time of the last run that it rests on. Only a later run ends a block."""

    suspect: Suspect
    run_at: float


class Alert(Record):
    """A loss that many nodes share. It probably has one cause."""

    metric: str
    nodes: str
    loss_pct: float
    message: str


class StrayPair(Record):
    """A test between two nodes that went badly, though neither is shown to be at fault."""

    nodes: tuple[str, str]
    test: str
    outcome: Literal["slow", "failed", "wrong"]
    loss_pct: float
    file: str
    cause: str | None


class Comparison(Record):
    """How one cohort was judged."""

    metric: str
    workload: str
    unit: str
    nodes: int
    parts: int
    typical: float
    spread_pct: float | None  # None, like the margin, where there are too few peers to tell
    margin_pct: float | None


class Judgement(Record):
    stragglers: list[Straggler]
    alerts: list[Alert]
    comparisons: list[Comparison]
    simulated: bool = False  # if any of it rests on made-up figures


class Drift(Record):
    """Nodes that differ in one respect from most of their group."""

    group: str
    subject: str
    expected: str
    found: str
    nodes: str
