"""Builds the findings of a fabric run, with their messages and remedies.

A finding is about a node, a NIC or a switch, or else about the fabric as a whole. That last kind
blocks no node, but would slow a job.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple
from dataclasses import dataclass
from statistics import median
from typing import Any

from preflight.analysis.fabric.evidence import PROVEN_ODDS, RailEvidence, nodes_in
from preflight.analysis.fabric.fault_model import UNNAMED_TOP, Cause, SwitchLayout
from preflight.model import hostlist
from preflight.model.fabric import FaultyPart, PairTest
from preflight.model.record import MAX_TEXT, clip
from preflight.model.report import WHOLE_NODE
from preflight.model.units import format_count

RAIL_REMEDY = "Check that NIC's cable, optics, PCIe link and switch port, then test again."
NODE_REMEDY = (
    "Run `preflight check` on the node, check its cables and switch ports, then test again."
)
NOISE_REMEDY = (
    "Check routing, congestion control and the uplinks. Pass --topology to name a switch."
)

TOLERATED_STRAY_SHARE = 0.2  # of tests that are bad by chance
TOLERATED_LOSS = 0.15  # on healthy fabrics, a longer path costs a tenth
CONFIDENCE_Z_SCORE = 2.33  # 99%, one-sided
MIN_STRAYS = 4


class FaultTests(NamedTuple):
    """The tests on one rail, good and bad, that bear on one suspected fault."""

    evidence: RailEvidence
    indices: Sequence[int]
    odds: float | None = None
    is_proven: bool = True

    @property
    def bad_indices(self) -> list[int]:
        return [index for index in self.indices if self.evidence.is_bad[index]]

    @property
    def bad_tests(self) -> list[PairTest]:
        return [self.evidence.tests[index] for index in self.bad_indices]


def collect_tests(cause: Cause, evidence: RailEvidence, odds_factor: float = 1) -> FaultTests:
    """Collect the tests that passed through a part, with the odds that it is faulty."""
    odds = evidence.posteriors[cause].odds * odds_factor
    is_proven = evidence.is_proven(cause, PROVEN_ODDS / odds_factor)
    return FaultTests(evidence, evidence.tests_through(cause), odds, is_proven)


def node_findings(
    node: str, faults: list[FaultTests], rail_count: int
) -> list[tuple[FaultyPart, bool]]:
    """Return the findings about a node, each with whether it is proven.

    A node that is suspected on most of the `rail_count` rails that it was tested on gets one
    finding. Otherwise each suspected NIC gets its own.
    """
    if len(faults) > rail_count / 2:
        # A rail's prior allows for there being several to choose from, which no longer applies.
        faults = [collect_tests(Cause("node", node), f.evidence, len(faults)) for f in faults]
        finding = _node_finding(node, faults, rail_count, "node", WHOLE_NODE)
        return [(finding, any(fault.is_proven for fault in faults))]
    return [
        (_node_finding(node, [f], 1, "rail", f.evidence.rail.device_name(node)), f.is_proven)
        for f in faults
    ]


def choose_switches(causes: Sequence[Cause], layout: SwitchLayout) -> tuple[Cause, ...]:
    """Choose which to report of several causes that no test tells apart.

    Uplinks are preferred to switches. Of those above the same nodes, the lowest is chosen.
    """
    uplinks = [cause for cause in causes if cause.kind == "uplink"]
    causes_by_nodes = defaultdict(list)
    for cause in uplinks or [cause for cause in causes if cause.kind == "switch"]:
        causes_by_nodes[tuple(layout.nodes_below[cause.name])].append(cause)
    lowest = (
        min(stacked, key=lambda cause: layout.switches_above(nodes[0]).index(cause.name))
        for nodes, stacked in causes_by_nodes.items()
    )
    return tuple(sorted(lowest))


def switch_finding(causes: Sequence[Cause], faults: list[FaultTests]) -> FaultyPart:
    """Return the finding about a switch, its uplinks, or the links between several switches."""
    names, is_uplink = [cause.name for cause in causes], causes[0].kind == "uplink"
    nodes_below = faults[0].evidence.layout.nodes_below
    nodes = hostlist.fold(node for name in names for node in nodes_below[name])
    if len(names) > 1:
        route, remedy = "between them", "Check the links between them; either end may be at fault."
    elif names == [UNNAMED_TOP]:
        route, remedy = "between blocks", "Check the spine."
    elif is_uplink:
        route = "that cross its uplinks"
        remedy = f"Check its uplinks. Until then, keep each job within {nodes} or off those nodes."
    else:
        route, remedy = "that pass through it", "Check the switch."
    if len(names) > 1 or not is_uplink:
        remedy += " If the fabric is oversubscribed by design, pass --oversubscription."
    pairs = ({test.first, test.second} for fault in faults for test in fault.bad_tests)
    if in_every_test := set.intersection(*pairs):
        remedy += f" All those tests involved {min(in_every_test)}, which may itself be at fault."
    message = f"{format_symptoms(faults)} in {format_test_count(faults)} {route}{_suffix(faults)}"
    component = ",".join(names) or "spine"
    return build_finding(faults, message, remedy, kind="switch", component=component, nodes=nodes)


def island_finding(nodes: Iterable[str], faults: list[FaultTests]) -> FaultyPart:
    """Return the finding about nodes that are slow with others, but not with each other."""
    folded = hostlist.fold(nodes)
    message = f"{folded} are {format_symptoms(faults)} with other nodes, but not among themselves"
    remedy = "Check the uplink or the setting that they share. Pass --topology to name the switch."
    message += _suffix(faults)
    return build_finding(faults, message, remedy, kind="switch", component="unknown", nodes=folded)


def build_finding(faults: list[FaultTests], message: str, remedy: str, **fields: Any) -> FaultyPart:
    """Build a finding with the figures of these tests. `fields` add to them, or replace them."""
    odds = max((fault.odds for fault in faults if fault.odds is not None), default=None)
    figures = speed_fields(*_median_speeds(faults)) | {
        "rails": [fault.evidence.rail.name for fault in faults],
        "bad_tests": sum(len(fault.bad_indices) for fault in faults),
        "tests": sum(len(fault.indices) for fault in faults),
        "odds": odds and float(f"{odds:.2g}"),
    }
    return FaultyPart(
        **figures | fields, message=clip(message, MAX_TEXT), remedy=clip(remedy, MAX_TEXT)
    )


def speed_fields(gbs: float, expected_gbs: float) -> dict[str, Any]:
    """Return the fields of a finding that compare a speed with the expected one."""
    return {"gbs": gbs, "expected_gbs": expected_gbs, "loss_pct": percent_below(gbs, expected_gbs)}


def percent_below(speed: float, expected: float) -> float:
    """Return the loss in percent, to one decimal. It is total if no test set an expected speed."""
    return round(100 * (1 - speed / expected), 1) if expected else 100


def format_symptoms(faults: list[FaultTests]) -> str:
    """Format what was wrong with the bad tests, as in "48% slow or failing"."""
    outcomes = {test.outcome for fault in faults for test in fault.bad_tests}
    gbs, expected = _median_speeds(faults)
    symptoms = {
        "ok": f"{100 * (1 - gbs / (expected or 1)):.0f}% slow",
        "failed": "failing",
        "wrong": "giving wrong sums",
    }
    return " or ".join(symptom for outcome, symptom in symptoms.items() if outcome in outcomes)


def format_test_count(faults: list[FaultTests]) -> str:
    """Format how many tests were bad, as in "3 of 8 tests"."""
    bad = sum(len(fault.bad_indices) for fault in faults)
    total = sum(len(fault.indices) for fault in faults)
    return f"{'each' if bad == total > 1 else bad} of {format_count(total, 'test')}"


def format_partner_count(bad_partners: Collection[str], partners: Collection[str]) -> str:
    """Format how many of a node's partners had a bad test with it, as in "3 of 8 partners"."""
    if len(partners) <= 1:
        return "its only partner"
    count = "each" if len(bad_partners) == len(partners) else len(bad_partners)
    return f"{count} of {len(partners)} partners"


def _suffix(faults: list[FaultTests]) -> str:
    return format_rails(faults) + format_speeds(faults)


def format_speeds(faults: list[FaultTests]) -> str:
    """Format the measured and the expected speed as a suffix; empty if all tests failed."""
    gbs, expected = _median_speeds(faults)
    return f" ({gbs:.3g} GB/s, expected {expected:.3g} GB/s)" if gbs else ""


def format_rails(faults: list[FaultTests]) -> str:
    """Format the affected rails as a suffix, which is empty if the run has only one rail."""
    if len(faults[0].evidence.run.rails) == 1:
        return ""
    names = [fault.evidence.rail.name for fault in faults]
    return f", on {'rails' if len(names) > 1 else 'rail'} {', '.join(names)}"


def _node_finding(
    node: str, faults: list[FaultTests], rail_count: int, kind: str, component: str
) -> FaultyPart:
    partners = nodes_in(f.evidence.tests[index] for f in faults for index in f.indices) - {node}
    bad_partners = nodes_in(test for fault in faults for test in fault.bad_tests) - {node}
    message = f"{format_symptoms(faults)} with {format_partner_count(bad_partners, partners)}"
    if rail_count > 1:
        some = f"{len(faults)} of {rail_count} rails"
        message += f", on {'every rail' if len(faults) == rail_count else some}"
    message += format_speeds(faults)
    if errors := [error for fault in faults if (error := fault.evidence.rail.errors.get(node))]:
        message += f"; last error: {errors[0]}"

    remedy = NODE_REMEDY if kind == "node" else RAIL_REMEDY
    layout = faults[0].evidence.layout
    switches = layout.switches_above(node)
    if switches and len(layout.nodes_below[switches[0]]) == 1:
        remedy += f" It was the only node on {switches[0]}, so check that switch's uplinks too."
    part = {"kind": kind, "node": node, "component": component, "nodes": node}
    return build_finding(faults, message, remedy, **part, partners=hostlist.fold(bad_partners))


def _median_speeds(faults: list[FaultTests]) -> tuple[float, float]:
    """Return the slow tests' median speed and the speed expected. The first is 0 if all failed."""
    bad = [
        (float(fault.evidence.gbs[index]), float(fault.evidence.expected_gbs[index]))
        for fault in faults
        for index in fault.bad_indices
    ]
    slow = [(gbs, expected) for gbs, expected in bad if gbs > 0]
    speeds, expected_speeds = zip(*(slow or bad or [(0, 0)]), strict=True)
    return median(speeds), median(expected_speeds)
