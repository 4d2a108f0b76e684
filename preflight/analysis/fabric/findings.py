"""Builds the findings of a fabric run, with their messages and remedies.

A finding is about a node, a NIC or a switch, or else about the fabric as a whole. That last kind
blocks no node, but would slow a job.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from preflight.analysis.fabric.evidence import MAX_MARGIN, PROVEN_ODDS, RailEvidence, nodes_in
from preflight.analysis.fabric.fault_model import UNNAMED_TOP, Cause, SwitchLayout
from preflight.analysis.published_floors import two_node_floor
from preflight.model import hostlist
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.fabric import IMPORTED_BACKEND, FabricRun, FaultyPart, PairTest
from preflight.model.report import WHOLE_NODE
from preflight.model.units import format_count, format_number

RAIL_REMEDY = "Check that NIC's cable, optics, PCIe link and switch port, then test again."
NODE_REMEDY = (
    "Run `preflight check` on the node, check its cables and switch ports, then test again."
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
    """Choose among causes that no test tells apart: uplinks first, then the lowest switch."""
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
    message, component = _format_tests(faults, f" {route}"), ",".join(names) or "spine"
    part = {"kind": "switch", "component": component, "nodes": nodes}
    return _build_finding(faults, message, remedy, **part, partners=hostlist.fold(in_every_test))


def island_finding(nodes: Iterable[str], faults: list[FaultTests]) -> FaultyPart:
    """Return the finding about nodes that are slow with others, but not with each other."""
    folded = hostlist.fold(nodes)
    message = f"{folded} are {_format_symptoms(faults)} with other nodes, but not among themselves"
    message += _format_rails(faults) + _format_speeds(faults)
    remedy = "Check the uplink or the setting that they share. Pass --topology to name the switch."
    return _build_finding(faults, message, remedy, kind="switch", component="unknown", nodes=folded)


def _build_finding(faults: list[FaultTests], message: str, remedy: str, **known: Any) -> FaultyPart:
    """Build a finding about the fabric from these tests. `known` fields replace its defaults."""
    odds = max((fault.odds for fault in faults if fault.odds is not None), default=None)
    fields = _speed_fields(*_median_speeds(faults)) | {
        "kind": "fabric",
        "component": "fabric",
        "rails": [fault.evidence.rail.name for fault in faults],
        "bad_tests": sum(len(fault.bad_indices) for fault in faults),
        "tests": sum(len(fault.indices) for fault in faults),
        "odds": odds and float(f"{odds:.2g}"),
    }
    return FaultyPart(
        **fields | known, message=clip(message, MAX_TEXT), remedy=clip(remedy, MAX_TEXT)
    )


def _speed_fields(gbs: float, expected_gbs: float) -> dict[str, Any]:
    return {"gbs": gbs, "expected_gbs": expected_gbs, "loss_pct": percent_below(gbs, expected_gbs)}


def percent_below(speed: float, expected: float) -> float:
    """Return the loss in percent, to one decimal. It is total if no test set an expected speed."""
    return round(100 * (1 - speed / expected), 1) if expected else 100


def _format_symptoms(faults: list[FaultTests]) -> str:
    """Format what was wrong with the bad tests, as in "48% slow or failing"."""
    outcomes = {test.outcome for fault in faults for test in fault.bad_tests}
    gbs, expected = _median_speeds(faults)
    symptoms = {
        "ok": f"{100 * (1 - gbs / (expected or 1)):.0f}% slow",
        "failed": "failing",
        "wrong": "giving wrong sums",
    }
    return " or ".join(symptom for outcome, symptom in symptoms.items() if outcome in outcomes)


def _format_tests(faults: list[FaultTests], route: str = "") -> str:
    """Format the bad tests, as in "48% slow in 3 of 8 tests", with their rails and speeds."""
    bad = sum(len(fault.bad_indices) for fault in faults)
    total = sum(len(fault.indices) for fault in faults)
    count = f"{'each' if bad == total > 1 else bad} of {format_count(total, 'test')}{route}"
    return f"{_format_symptoms(faults)} in {count}{_format_rails(faults)}{_format_speeds(faults)}"


def format_partner_count(bad_partners: Collection[str], partners: Collection[str]) -> str:
    """Format how many of a node's partners had a bad test with it, as in "3 of 8 partners"."""
    if len(partners) <= 1:
        return "its only partner"
    count = "each" if len(bad_partners) == len(partners) else len(bad_partners)
    return f"{count} of {len(partners)} partners"


def _format_speeds(faults: list[FaultTests]) -> str:
    """Format the measured and the expected speed as a suffix; empty if all tests failed."""
    gbs, expected = _median_speeds(faults)
    return _format_comparison(gbs, expected) if gbs else ""


def _format_comparison(gbs: float, expected_gbs: float) -> str:
    return f" ({format_number(gbs, 3)} GB/s, expected {format_number(expected_gbs, 3)} GB/s)"


def _format_rails(faults: list[FaultTests]) -> str:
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
    message = f"{_format_symptoms(faults)} with {format_partner_count(bad_partners, partners)}"
    if rail_count > 1:
        some = f"{len(faults)} of {rail_count} rails"
        message += f", on {'every rail' if len(faults) == rail_count else some}"
    message += _format_speeds(faults)
    if errors := [error for fault in faults if (error := fault.evidence.rail.errors.get(node))]:
        message += f"; last error: {errors[0]}"

    remedy = NODE_REMEDY if kind == "node" else RAIL_REMEDY
    layout = faults[0].evidence.layout
    switches = layout.switches_above(node)
    if switches and len(layout.nodes_below[switches[0]]) == 1:
        remedy += f" It was the only node on {switches[0]}, so check that switch's uplinks too."
    part = {"kind": kind, "node": node, "component": component, "nodes": node}
    return _build_finding(faults, message, remedy, **part, partners=hostlist.fold(bad_partners))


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


def fabric_wide_findings(run: FabricRun, rails: list[RailEvidence]) -> Iterator[FaultyPart]:
    """Yield findings for noisy rails, wrong sums, slow rails and a bad final all-reduce."""
    tested = [evidence for evidence in rails if evidence.tests]
    if noisy := [_unexplained_tests(evidence) for evidence in tested if _is_noisy(evidence)]:
        remedy = "Check routing, congestion control and the uplinks. "
        remedy += "Pass --topology to name a switch."
        yield _build_finding(noisy, _format_tests(noisy), remedy, nodes=_affected_nodes(noisy))
    if wrong := [fault for fault in map(_unexplained_wrong_sums, tested) if fault.indices]:
        nodes = _affected_nodes(wrong)
        message = f"an all-reduce gave a wrong sum among {nodes}{_format_rails(wrong)}"
        remedy = "Run `preflight bench` on those nodes, then test them again."
        yield _build_finding(wrong, message, remedy, nodes=nodes)
    if run.backend != IMPORTED_BACKEND:  # there, each "rail" is a different workload
        yield from _slow_rail_findings(tested)
    yield from _final_allreduce_findings(run)


def _unexplained_tests(evidence: RailEvidence) -> FaultTests:
    """Collect the good tests and the strays, or all tests if none succeeded."""
    is_included = evidence.is_stray | ~evidence.is_bad | (evidence.reference is None)
    return FaultTests(evidence, is_included.nonzero()[0].tolist())


def _is_noisy(evidence: RailEvidence) -> bool:
    """Return whether no test succeeded, or a binomial test finds more strays than are tolerated."""
    is_large_loss = evidence.gbs <= (1 - TOLERATED_LOSS) * evidence.expected_gbs
    strays = float(evidence.weight[evidence.is_stray & is_large_loss].sum())
    sample_size = float(evidence.weight[evidence.is_stray | ~evidence.is_bad].sum())
    sigma = math.sqrt(sample_size * TOLERATED_STRAY_SHARE * (1 - TOLERATED_STRAY_SHARE))
    is_beyond_chance = strays > sample_size * TOLERATED_STRAY_SHARE + CONFIDENCE_Z_SCORE * sigma
    return (strays >= MIN_STRAYS and is_beyond_chance) or evidence.reference is None


def _unexplained_wrong_sums(evidence: RailEvidence) -> FaultTests:
    """Collect the wrong sums that no proven fault explains. None is put down to chance."""
    indices = {index for index, test in enumerate(evidence.tests) if test.outcome == "wrong"}
    for cause in evidence.suspects:
        if indices and evidence.is_proven(cause, PROVEN_ODDS):
            indices -= set(evidence.tests_through(cause))
    return FaultTests(evidence, sorted(indices))


def _slow_rail_findings(rails: list[RailEvidence]) -> Iterator[FaultyPart]:
    """Yield a finding for each rail far slower than the best of its link rate, known or not."""
    references = {evidence: evidence.reference for evidence in rails if evidence.reference}
    for evidence, reference in references.items():
        rail, gbs = evidence.rail, reference.typical_gbs
        best_gbs, slow_below = max(
            theirs for other, theirs in references.items() if other.rail.link_gbps == rail.link_gbps
        )
        if gbs >= min((1 - MAX_MARGIN) * best_gbs, slow_below):
            continue
        message = (
            f"rail {rail.name} is {100 * (1 - gbs / best_gbs):.0f}% slower than the best rail, for "
            f"every pair{_format_comparison(gbs, best_gbs)}"
        )
        remedy = "Check that rail's switches. If only two nodes were tested, check both NICs too."
        if not rail.link_gbps:
            remedy += " Its link rate is not known, and may be lower by design."
        yield _build_finding(
            [FaultTests(evidence, range(len(evidence.tests)))],
            message,
            remedy,
            nodes=hostlist.fold(evidence.run.participants(rail)),
            component=rail.name,
            bad_tests=len(evidence.tests),
            **_speed_fields(gbs, best_gbs),
        )


def _final_allreduce_findings(run: FabricRun) -> Iterator[FaultyPart]:
    """Yield a finding if the all-reduce across all nodes was wrong, failed or missed its floor.

    The all-to-all counts only if it was wrong, since some fabrics cannot carry one by design.
    """
    if (allreduce := run.baseline) is None:
        return
    floor, gbs = two_node_floor(run), allreduce.gbs or 0
    if allreduce.is_wrong:
        symptom = "gave a wrong sum"
    elif allreduce.gbs is None:
        symptom = f"failed: {allreduce.error}"
    elif floor and gbs < floor:
        symptom = (
            f"reached {format_number(gbs, 3)} GB/s, below the published floor of {floor:g} GB/s"
        )
    elif allreduce.all_to_all and allreduce.all_to_all.is_wrong:
        symptom, gbs = "passed, but the all-to-all after it delivered wrong values", 0
    else:
        return
    yield _build_finding(
        [],
        f"the all-reduce across {format_count(allreduce.nodes, 'node')} {symptom}",
        "Run `preflight bench` on the nodes, and check the job's NCCL_* settings.",
        nodes=hostlist.fold(set(run.nodes) - {absence.node for absence in run.absences}),
        bad_tests=1,
        tests=1,
        **_speed_fields(gbs, floor or 0),
    )


def _affected_nodes(faults: list[FaultTests]) -> str:
    return hostlist.fold(nodes_in(test for fault in faults for test in fault.bad_tests))
