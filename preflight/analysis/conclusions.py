"""What analysis concludes. Apart from the statistics, so that the agent never imports numpy."""

from typing import Literal

from preflight.model import WHOLE_NODE, Record


class Straggler(Record):
    node: str
    component: str
    metric: str
    loss_pct: float
    value: float
    expected: float
    unit: str
    reference: Literal["peers", "history", "floor", "partners"]
    peers: int
    confirmed: bool
    evidence: str | None = None  # against partners: with which of them, and how
    simulated: bool = False
    serial: str | None = None  # of the part that was measured; see `serial_of`
    sustained: bool = False  # only another sustained run can clear it

    @property
    def blocks(self) -> bool:
        return self.confirmed

    @property
    def reason(self) -> str:
        part = "" if self.component == WHOLE_NODE else f" {self.component}"
        against = {
            "peers": f"{self.peers} peers",
            "history": "its own first runs",
            "floor": "the published floor",
            "partners": "other pairs",
        }[self.reference]
        expected = f"{self.expected:.4g} {self.unit}".strip()
        return (
            f"{self.metric}{part}: {self.loss_pct:.0f}% slower than {against} "
            f"({self.value:.4g} against {expected}), {'twice' if self.confirmed else 'once'}"
        )


class Mismatch(Record):
    """A part whose result for the seeded computation differs from that of like nodes."""

    node: str
    component: str
    peers: int
    confirmed: bool
    serial: str | None = None

    @property
    def blocks(self) -> bool:
        return self.confirmed

    @property
    def reason(self) -> str:
        part = "" if self.component == WHOLE_NODE else f" {self.component}"
        return (
            f"checksum{part}: computes other bits than {self.peers} like parts from the same "
            f"input, {'twice' if self.confirmed else 'once'}"
        )


Suspect = Straggler | Mismatch


class Alert(Record):
    """A loss that many nodes share. It has one cause, and blocks none of them."""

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
