"""Ranks nodes by how likely they are to fail again, from when they have failed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.report import WHOLE_NODE
from preflight.model.units import counted, duration

# MERGED: Which node answers for a fault, once the part that had it has been moved or replaced.  A
# serial number is only a node's own word. So a fault arrives at a node only by that node's own
# report, and a number that two nodes have listed at once carries nothing between them.


class Stay(NamedTuple):
    """A stretch of time in which one node listed one serial number."""

    node: str
    began_at: float
    last_at: float
    is_replaced: bool = False  # by a part that was new to the node; one that is missing is not


class Whereabouts(NamedTuple):
    stays: Sequence[Stay]  # the latest last
    claimants: frozenset[str]  # the nodes that have listed it while another did


def whereabouts_of(stays: Sequence[Stay]) -> Whereabouts:
    in_order, claimants = sorted(stays, key=lambda stay: stay.began_at), set[str]()
    longest: Stay | None = None
    for stay in in_order:
        if longest and longest.node != stay.node and stay.began_at <= longest.last_at:
            claimants |= {longest.node, stay.node}
        if not longest or stay.last_at > longest.last_at:
            longest = stay
    return Whereabouts(sorted(in_order, key=lambda stay: stay.last_at), frozenset(claimants))


def holder_of(node: str, part: Whereabouts | None) -> str | None:
    """Of a fault that the part had on `node`. None if it is in no node now."""
    if part is None:
        return node
    for stay in reversed(part.stays):
        if stay.node == node or not part.claimants:
            return None if stay.is_replaced else stay.node
    return node


DAY = 86400
WINDOW = 90 * DAY
RELAPSE_SECONDS = DAY
SHOWN_CAUSES = 3


class Weights(NamedTuple):
    """Chosen on the first half of a real trace; see benchmarks/offenders.py."""

    half_life: float = 10 * DAY
    relapse: float = 1.5


WEIGHTS = Weights()


class Fault(NamedTuple):
    node: str  # where it happened
    check: str  # the first to see it
    component: str
    began_at: float
    ended_at: float | None
    why: str = ""
    serial: str | None = None  # of the part, if just one was at fault
    simulated: bool = False


@dataclass
class Charges:
    """What is held against one node. Faults are in order, the latest last."""

    node: str
    risk: float = 0
    faults: list[Fault] = field(default_factory=list)
    relapses: int = 0
    # Those that left with their part, and the node that has it now.
    shed: list[tuple[Fault, str | None]] = field(default_factory=list)


def rank(
    faults: Iterable[Fault],
    parts: Mapping[str, Whereabouts],
    now: float,
    weights: Weights = WEIGHTS,
) -> list[Charges]:
    """The likeliest to fail first. A node that has shed all its faults is still listed, last."""
    found: dict[str, Charges] = {}

    def charges_of(node: str) -> Charges:
        return found.get(node) or found.setdefault(node, Charges(node))

    recent = (fault for fault in faults if fault.ended_at is None or fault.ended_at >= now - WINDOW)
    for fault in sorted(recent, key=lambda fault: fault.began_at):
        holder = holder_of(fault.node, parts.get(fault.serial or ""))
        if holder != fault.node:
            charges_of(fault.node).shed.append((fault, holder))
        if holder:
            charges = charges_of(holder)
            is_relapse = bool(charges.faults) and _follows(fault, charges.faults[-1])
            weight = weights.relapse if is_relapse else 1
            charges.risk += weight * 0.5 ** (max(now - fault.began_at, 0) / weights.half_life)
            charges.relapses += is_relapse
            charges.faults.append(fault)
    return sorted(found.values(), key=lambda charges: (-charges.risk, charges.node))


def reasons_for(charges: Charges, parts: Mapping[str, Whereabouts]) -> list[str]:
    reasons = [*_causes(charges), *_travels(charges, parts)]
    if charges.relapses:
        reasons.append(f"failed again within a day of recovering, {_times(charges.relapses)}")
    return reasons


def _follows(fault: Fault, last: Fault) -> bool:
    return last.ended_at is not None and 0 <= fault.began_at - last.ended_at <= RELAPSE_SECONDS


def _causes(charges: Charges) -> Iterator[str]:
    by_cause = defaultdict(list)
    for fault in reversed(charges.faults):
        if fault.node == charges.node:
            part = "" if fault.component == WHOLE_NODE else f" {fault.component}"
            by_cause[fault.check + part].append(fault)
    causes = sorted(by_cause, key=lambda cause: -len(by_cause[cause]))
    for cause in causes[:SHOWN_CAUSES]:
        faults = by_cause[cause]
        lasted = sum(each.ended_at - each.began_at for each in faults if each.ended_at is not None)
        is_over = all(each.ended_at is not None for each in faults)
        length = f"for {duration(lasted)}{' in all' * (len(faults) > 1)}"
        ending = length if is_over else "and has not cleared"
        yield f"{cause} failed {_times(len(faults))}, {ending}"
    if rest := sum(len(by_cause[cause]) for cause in causes[SHOWN_CAUSES:]):
        yield counted(rest, "other fault")


def _travels(charges: Charges, parts: Mapping[str, Whereabouts]) -> Iterator[str]:
    arrived = Counter((f.serial, f.node) for f in charges.faults if f.node != charges.node)
    for (serial, node), count in arrived.items():
        yield f"{counted(count, 'fault')} came from {node} with the part {serial}"
    for (serial, holder), count in Counter((f.serial, to) for f, to in charges.shed).items():
        where = f"which {holder} now lists" if holder else "which was replaced"
        yield f"{counted(count, 'fault')} left with the part {serial}, {where}"
    for serial in sorted({fault.serial for fault in charges.faults if fault.serial}):
        if serial in parts and (claimants := parts[serial].claimants):
            yield f"{hostlist.fold(claimants)} listed {serial} at once, so no fault follows it"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
