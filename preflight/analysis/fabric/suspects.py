"""Puts the evidence against a node or a switch into words."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from preflight.analysis.fabric.evidence import BLAMED, RailEvidence
from preflight.analysis.fabric.fault_model import UNNAMED_TOP, Cause, Layout
from preflight.model import hostlist
from preflight.model.fabric import Culprit, PairTest
from preflight.model.report import MAX_TEXT, WHOLE_NODE, clip
from preflight.model.units import counted

RAIL_REMEDY = "Check that NIC's cable, optics, PCIe link and switch port, then test again."
NODE_REMEDY = "Run `preflight check` there, look at its cables and switch ports, then test again."


@dataclass(frozen=True)
class Charge:
    """Some tests on one rail, which speak against one part."""

    evidence: RailEvidence
    places: Sequence[int]
    odds: float | None = None
    is_proven: bool = True

    @property
    def bad_places(self) -> list[int]:
        return [place for place in self.places if self.evidence.is_bad[place]]

    @property
    def bad(self) -> list[PairTest]:
        return [self.evidence.tests[place] for place in self.bad_places]


def charge_against(cause: Cause, evidence: RailEvidence, boost: float = 1) -> Charge:
    odds, is_proven = evidence.standings[cause].odds * boost, evidence.holds(cause, BLAMED / boost)
    return Charge(evidence, evidence.tests_through(cause), odds, is_proven)


def node_culprits(node: str, charges: list[Charge], rails: int) -> list[tuple[Culprit, bool]]:
    """Each with whether it is proven. `rails` is how many the node was tested on."""
    if len(charges) > rails / 2:
        # A rail's odds allow for there being several to choose from, which no longer applies.
        charges = [charge_against(Cause("node", node), c.evidence, len(charges)) for c in charges]
        whole = _of_node(node, charges, rails, kind="node", component=WHOLE_NODE)
        return [(whole, any(charge.is_proven for charge in charges))]
    return [
        (_of_node(node, [c], 1, "rail", c.evidence.rail.device_of(node)), c.is_proven)
        for c in charges
    ]


def _of_node(node: str, charges: list[Charge], rails: int, kind: str, component: str) -> Culprit:
    met = {_other(c.evidence.tests[place], node) for c in charges for place in c.places}
    bad = {_other(test, node) for charge in charges for test in charge.bad}
    share = "each" if bad == met else str(len(bad))
    whom = f"{share} of {len(met)} partners" if len(met) > 1 else "its only partner"
    where = "every rail" if len(charges) == rails else f"{len(charges)} of {rails} rails"
    message = f"{how_bad(charges)} with {whom}{f', on {where}' * (rails > 1)}"
    errors = [error for c in charges if (error := c.evidence.rail.errors.get(node))]
    remedy, layout = NODE_REMEDY if kind == "node" else RAIL_REMEDY, charges[0].evidence.layout
    for leaf in layout.path_of(node)[:1]:
        if len(layout.below[leaf]) == 1:
            remedy += f" It was the only node on {leaf}, so check that switch's uplinks too."
    return culprit_of(
        charges,
        message + speeds_of(charges) + "".join(f"; last error: {error}" for error in errors[:1]),
        kind=kind,
        node=node,
        component=component,
        nodes=node,
        partners=hostlist.fold(bad),
        remedy=remedy,
    )


def switches_to_name(twins: Sequence[Cause], layout: Layout) -> tuple[Cause, ...]:
    """Of causes that no test tells apart: uplinks first, and the lowest above the same nodes."""
    uplinks = [cause for cause in twins if cause.kind == "uplink"]
    alike = defaultdict(list)
    for cause in uplinks or [cause for cause in twins if cause.kind == "switch"]:
        alike[tuple(layout.below[cause.name])].append(cause)
    lowest = (
        min(causes, key=lambda cause: layout.path_of(below[0]).index(cause.name))
        for below, causes in alike.items()
    )
    return tuple(sorted(lowest))


def switch_culprit(causes: Sequence[Cause], charges: list[Charge]) -> Culprit:
    names, uplinks = [cause.name for cause in causes], causes[0].kind == "uplink"
    below = charges[0].evidence.layout.below
    nodes = hostlist.fold(node for name in names for node in below[name])
    if len(names) > 1:
        path, remedy = "between them", "Check the links between them; either end may be at fault."
    elif uplinks:
        path, remedy = (
            "that leave it",
            f"Check its uplinks. Until then, keep jobs within {nodes} or off them.",
        )
    else:
        path, remedy = "that pass through it", "Check the switch."
    if len(names) > 1 or not uplinks:
        remedy += " If the fabric is built so, pass --oversubscription."
    if in_all := set.intersection(*({t.first, t.second} for c in charges for t in c.bad)):
        remedy += (
            f" Each of those tests had {min(in_all)} at one end, so it may be at fault itself."
        )
    if names == [UNNAMED_TOP]:
        path, remedy = "between blocks", remedy.replace("the switch", "the spine")
    return culprit_of(
        charges,
        f"{how_bad(charges)} in {share_of(charges)} {path}{rails_of(charges)}{speeds_of(charges)}",
        kind="switch",
        component=",".join(names) or "spine",
        nodes=nodes,
        remedy=remedy,
    )


def island_culprit(nodes: Iterable[str], charges: list[Charge]) -> Culprit:
    """Nodes that are slow with others, but not with each other."""
    folded = hostlist.fold(nodes)
    return culprit_of(
        charges,
        f"{folded} are {how_bad(charges)} with other nodes, but not among themselves"
        f"{rails_of(charges)}{speeds_of(charges)}",
        kind="switch",
        component="unknown",
        nodes=folded,
        remedy="Check the uplink or the setting that they share. --topology would name the switch.",
    )


def culprit_of(charges: list[Charge], message: str, remedy: str, **fields: Any) -> Culprit:
    gbs, expected = _speeds(charges)
    odds = max((charge.odds for charge in charges if charge.odds is not None), default=None)
    measured = {
        "rails": [charge.evidence.rail.name for charge in charges],
        "loss_pct": round(100 * (1 - gbs / expected), 1) if expected else 100,
        "gbs": gbs,
        "expected_gbs": expected,
        "bad_tests": sum(len(charge.bad) for charge in charges),
        "tests": sum(len(charge.places) for charge in charges),
        "odds": odds and float(f"{odds:.2g}"),
    }
    return Culprit(
        **measured | fields, message=clip(message, MAX_TEXT), remedy=clip(remedy, MAX_TEXT)
    )


def how_bad(charges: list[Charge]) -> str:
    outcomes = {test.outcome for charge in charges for test in charge.bad}
    gbs, expected = _speeds(charges)
    words = {
        "ok": f"{100 * (1 - gbs / (expected or 1)):.0f}% slow",
        "failed": "failing",
        "wrong": "giving wrong sums",
    }
    return " or ".join(word for outcome, word in words.items() if outcome in outcomes)


def share_of(charges: list[Charge]) -> str:
    bad, tests = sum(len(c.bad) for c in charges), sum(len(c.places) for c in charges)
    return f"{'each' if bad == tests > 1 else bad} of {counted(tests, 'test')}"


def speeds_of(charges: list[Charge]) -> str:
    gbs, expected = _speeds(charges)
    return f" ({gbs:.3g} against {expected:.3g} GB/s)" if gbs else ""


def rails_of(charges: list[Charge]) -> str:
    names = [charge.evidence.rail.name for charge in charges]
    if len(charges[0].evidence.run.rails) == 1:
        return ""
    return f", on rail{'s' * (len(names) > 1)} {', '.join(names)}"


def _speeds(charges: list[Charge]) -> tuple[float, float]:
    """The bad tests' median speed, and the speed expected of them. 0 if all of them failed."""
    found = defaultdict(list)
    for charge in charges:
        evidence = charge.evidence
        for place in charge.bad_places:
            gbs = float(evidence.gbs[place])
            found[gbs > 0].append((gbs, float(evidence.expected_gbs[place])))
    speeds, expected = zip(*(found[True] or found[False] or [(0, 0)]), strict=True)
    return median(speeds), median(expected)


def _other(test: PairTest, node: str) -> str:
    return test.second if test.first == node else test.first
