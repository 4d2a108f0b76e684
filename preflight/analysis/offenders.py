"""Ranks nodes by how likely they are to fail again, from their past faults.

A fault follows its part to another node. Serial numbers are only what the nodes report, so a fault
moves to a node only when that node itself reports the part. A serial number that two nodes have
reported at the same time moves no fault.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.report import WHOLE_NODE
from preflight.model.units import format_count, format_duration

DAY = 86400
WINDOW_SECONDS = 90 * DAY
RELAPSE_SECONDS = DAY
SHOWN_CAUSES = 3


class PartPeriod(NamedTuple):
    """A period in which one node reported one serial number."""

    node: str
    began_at: float
    last_at: float
    is_replaced: bool = False  # by a part that was new to the node, not merely missing


class PartHistory(NamedTuple):
    """The nodes that one part has been in."""

    periods: Sequence[PartPeriod]  # the latest last
    conflicts: frozenset[str]  # the nodes that have reported it while another node did


def build_part_history(periods: Sequence[PartPeriod]) -> PartHistory:
    """Put a part's periods in order, and find the nodes whose periods overlap."""
    by_start, conflicts = sorted(periods, key=lambda period: period.began_at), set[str]()
    latest: PartPeriod | None = None
    for period in by_start:
        if latest and latest.node != period.node and period.began_at <= latest.last_at:
            conflicts |= {latest.node, period.node}
        if not latest or period.last_at > latest.last_at:
            latest = period
    return PartHistory(sorted(by_start, key=lambda period: period.last_at), frozenset(conflicts))


def responsible_node(node: str, part: PartHistory | None) -> str | None:
    """Return the node that a part's fault on `node` counts against; None if it was replaced."""
    if part is None:
        return node
    for period in reversed(part.periods):
        if period.node == node or not part.conflicts:
            return None if period.is_replaced else period.node
    return node


class Weights(NamedTuple):
    """How faults are weighted. benchmarks/offenders.py chose them on half of a real trace."""

    half_life: float = 10 * DAY
    relapse: float = 1.5  # the weight of a fault that follows soon after another ended


WEIGHTS = Weights()


class Fault(NamedTuple):
    """One period in which a node was failing."""

    node: str  # where it happened
    check: str  # the first check that saw it
    component: str
    began_at: float
    ended_at: float | None
    why: str = ""
    serial: str | None = None  # of the part, if just one was at fault
    simulated: bool = False


@dataclass
class NodeRisk:
    """One node's risk, and the faults that count against it, the latest last."""

    node: str
    risk: float = 0
    faults: list[Fault] = field(default_factory=list)
    relapses: int = 0
    # The faults that left with their part, each with the node that has the part now.
    departed_faults: list[tuple[Fault, str | None]] = field(default_factory=list)


def rank_by_risk(
    faults: Iterable[Fault],
    parts: Mapping[str, PartHistory],
    now: float,
    weights: Weights = WEIGHTS,
) -> list[NodeRisk]:
    """Rank the nodes that had faults, the likeliest to fail first.

    Risk is the sum of a node's faults, each decaying with its age. A node whose faults have all
    left with their parts is still listed, last.
    """
    by_node: dict[str, NodeRisk] = {}

    def risk_for(node: str) -> NodeRisk:
        return by_node.get(node) or by_node.setdefault(node, NodeRisk(node))

    recent = (f for f in faults if f.ended_at is None or f.ended_at >= now - WINDOW_SECONDS)
    for fault in sorted(recent, key=lambda fault: fault.began_at):
        responsible = responsible_node(fault.node, parts.get(fault.serial or ""))
        if responsible != fault.node:
            risk_for(fault.node).departed_faults.append((fault, responsible))
        if responsible:
            node_risk = risk_for(responsible)
            is_relapse = bool(node_risk.faults) and _is_relapse(fault, node_risk.faults[-1])
            weight = weights.relapse if is_relapse else 1
            node_risk.risk += weight * 0.5 ** (max(now - fault.began_at, 0) / weights.half_life)
            node_risk.relapses += is_relapse
            node_risk.faults.append(fault)
    return sorted(by_node.values(), key=lambda node_risk: (-node_risk.risk, node_risk.node))


def explain_risk(node_risk: NodeRisk, parts: Mapping[str, PartHistory]) -> list[str]:
    """Explain a node's risk: its commonest faults, parts that moved, and relapses."""
    reasons = [*_cause_reasons(node_risk), *_moved_part_reasons(node_risk, parts)]
    if node_risk.relapses:
        times = _format_times(node_risk.relapses)
        reasons.append(f"failed again within a day of recovering, {times}")
    return reasons


def _is_relapse(fault: Fault, last: Fault) -> bool:
    return last.ended_at is not None and 0 <= fault.began_at - last.ended_at <= RELAPSE_SECONDS


def _cause_reasons(node_risk: NodeRisk) -> Iterator[str]:
    by_cause = defaultdict(list)
    for fault in reversed(node_risk.faults):
        if fault.node == node_risk.node:
            part = "" if fault.component == WHOLE_NODE else f" {fault.component}"
            by_cause[fault.check + part].append(fault)
    causes = sorted(by_cause, key=lambda cause: -len(by_cause[cause]))
    for cause in causes[:SHOWN_CAUSES]:
        faults = by_cause[cause]
        total_seconds = sum(f.ended_at - f.began_at for f in faults if f.ended_at is not None)
        ending = f"for {format_duration(total_seconds)}{' in total' if len(faults) > 1 else ''}"
        if any(f.ended_at is None for f in faults):
            ending = "and has not cleared"
        yield f"{cause} failed {_format_times(len(faults))}, {ending}"
    if others := sum(len(by_cause[cause]) for cause in causes[SHOWN_CAUSES:]):
        yield format_count(others, "other fault")


def _moved_part_reasons(node_risk: NodeRisk, parts: Mapping[str, PartHistory]) -> Iterator[str]:
    arrived = Counter((f.serial, f.node) for f in node_risk.faults if f.node != node_risk.node)
    for (serial, node), count in arrived.items():
        yield f"{format_count(count, 'fault')} moved here from {node} with part {serial}"
    departed = Counter((fault.serial, node) for fault, node in node_risk.departed_faults)
    for (serial, responsible), count in departed.items():
        if responsible:
            yield f"{format_count(count, 'fault')} moved to {responsible} with part {serial}"
        else:
            yield f"{format_count(count, 'fault')} left with part {serial}, which was replaced"
    for serial in sorted({fault.serial for fault in node_risk.faults if fault.serial}):
        if serial in parts and (conflicts := parts[serial].conflicts):
            nodes = hostlist.fold(conflicts)
            yield f"{nodes} reported part {serial} at the same time, so no fault moves with it"


def _format_times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
