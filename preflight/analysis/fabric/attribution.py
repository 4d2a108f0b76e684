"""From a run to its verdict. The command, the server and `stragglers` all call this."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, groupby
from statistics import median

from preflight.analysis.fabric.evidence import RailEvidence, evidence_of
from preflight.analysis.fabric.fabric_wide_faults import TOLERATED_LOSS, fabric_culprits
from preflight.analysis.fabric.fault_model import Cause
from preflight.analysis.fabric.suspects import (
    Charge,
    charge_against,
    island_culprit,
    node_culprits,
    switch_culprit,
    switches_to_name,
)
from preflight.analysis.floors import two_node_floor
from preflight.model import hostlist
from preflight.model.fabric import Culprit, FabricRun, Fallback, RailSummary, Verdict
from preflight.model.units import counted

USUAL_SHARE_OF_LINK = 0.6  # a rule of thumb, so it only earns a note


def attribute(run: FabricRun, min_loss_pct: float) -> Verdict:
    return verdict_of(run, evidence_of(run, min_loss_pct))


def verdict_of(run: FabricRun, rails: list[RailEvidence]) -> Verdict:
    named = sorted(_named_parts(rails), key=lambda each: (each[0].nodes, each[0].component))
    culprits = [culprit for culprit, is_proven in named if is_proven]
    culprits += fabric_culprits(run, rails)
    suspects = [culprit for culprit, is_proven in named if not is_proven]
    blamed = {culprit.node for culprit in culprits if culprit.node}
    doubted = {suspect.node for suspect in suspects if suspect.node}
    why_untested = _why_untested(run, rails, blamed)
    failing = blamed | why_untested.keys()
    devices = {rail.name: rail.device_of for rail in run.rails}
    return Verdict(
        rounds=run.rounds,
        culprits=culprits,
        inconclusive=suspects,
        untested=list(why_untested),
        why_untested=why_untested,
        fallbacks=[
            Fallback(node=each.node, component=devices[each.rail](each.node))
            for each in run.absences
            if each.is_fallback and each.rail in devices
        ],
        passing=hostlist.fold(set(run.nodes) - failing - doubted),
        failing=hostlist.fold(failing),
        rails=[_summary(each) for each in rails],
        baseline=run.baseline,
        floor_gbs=two_node_floor(run),
        notes=list(_notes(rails, has_fabric_culprit=any(c.kind == "fabric" for c in culprits))),
        simulated=run.simulated,
    )


def cleared_rails(rails: list[RailEvidence]) -> dict[tuple[str, str], float]:
    """Each node and rail that was shown to be fine, with its median speed in GB/s."""
    cleared = {}
    for evidence in rails:
        for node in evidence.run.present_on(evidence.rail):
            if evidence.of_node(node).is_cleared:
                places = evidence.tests_through(Cause("node", node))
                good = (float(evidence.gbs[each]) for each in places if not evidence.is_bad[each])
                cleared[node, evidence.rail.name] = median(good)
    return cleared


def _named_parts(rails: list[RailEvidence]) -> Iterator[tuple[Culprit, bool]]:
    """Every accused node and switch, and whether the case is proven."""
    nodes: dict[str, list[Charge]] = defaultdict(list)
    switches = defaultdict(list)
    islanders, islands, may_share = set[str](), [], set[str]()
    for evidence in rails:
        if island := _island(evidence):
            islanders |= island
            islands.append(_charge_against_all(island, evidence))
        may_share |= _may_share_a_fault(evidence)
        for cause in (*evidence.accused, *evidence.never_good()):
            charge, twins = charge_against(cause, evidence), evidence.twins_of(cause)
            if any(twin.kind != "node" for twin in twins):  # in doubt, block no node
                switches[switches_to_name(twins, evidence.layout)].append(charge)
            elif len(twins) == 1:  # else they met nobody else
                nodes[cause.name] += [] if cause.name in island else [charge]
    for node, charges in nodes.items():
        tested_on = sum(Cause("node", node) in evidence.standings for evidence in rails)
        for culprit, is_proven in node_culprits(node, charges, tested_on):
            yield culprit, is_proven and node not in may_share | islanders
    for alike, charges in switches.items():
        yield switch_culprit(alike, charges), any(charge.is_proven for charge in charges)
    if islands and (shared := island_culprit(islanders, islands)).loss_pct > 100 * TOLERATED_LOSS:
        yield shared, any(charge.is_proven for charge in islands)


def _may_share_a_fault(evidence: RailEvidence) -> set[str]:
    """Accused nodes that may only be behind a slow switch, so that none of them is blocked."""
    accused = evidence.accused_nodes
    doubted = evidence.strangers_among(accused) if evidence.is_crowd(accused) else set()
    if any(cause.kind != "node" for cause in evidence.accused):
        doubted |= {node for node in accused if not evidence.layout.path_of(node)}
    return doubted


def _island(evidence: RailEvidence) -> set[str]:
    """Accused nodes that are fast with each other: what is slow is their way out.

    Accused nodes next to them in the list are likely to share that way.
    """
    among = evidence.tests_among(evidence.accused_nodes)
    fast = (evidence.tests[place] for place in among if not evidence.is_bad[place])
    core = {node for test in fast for node in (test.first, test.second)}
    stretches = groupby(evidence.run.nodes if core else (), evidence.accused_nodes.__contains__)
    neighbours = (set(stretch) for _, stretch in stretches)
    return {node for stretch in neighbours if stretch & core for node in stretch}


def _charge_against_all(nodes: set[str], evidence: RailEvidence) -> Charge:
    charges = [charge_against(Cause("node", node), evidence) for node in nodes]
    places = sorted({place for charge in charges for place in charge.places})
    odds = max(charge.odds or 0 for charge in charges)
    return Charge(evidence, places, odds, any(charge.is_proven for charge in charges))


def _why_untested(run: FabricRun, rails: list[RailEvidence], blamed: set[str]) -> dict[str, str]:
    reasons: dict[str, list[str]] = defaultdict(list)
    for absence in run.absences:
        where = f"rail {absence.rail}: " if absence.rail else ""
        reasons[absence.node].append(where + absence.reason)
    explained = blamed | reasons.keys()
    for evidence in rails:
        where = f"rail {evidence.rail.name}: " * (len(rails) > 1)
        worked = {n for t in compress(evidence.tests, evidence.gbs) for n in (t.first, t.second)}
        for node in set(run.nodes) - worked - explained:
            reasons[node].append(where + _why_no_figure(node, evidence))
    for node in run.nodes if not rails else ():
        reasons.setdefault(node, ["no rail could be tested"])
    return {node: "; ".join(reasons[node]) for node in run.nodes if node in reasons}


def _why_no_figure(node: str, evidence: RailEvidence) -> str:
    if Cause("node", node) not in evidence.standings:
        return "had no partner"
    error = evidence.rail.errors.get(node)
    return "all its tests failed" + (f" ({error})" if error else "")


def _summary(evidence: RailEvidence) -> RailSummary:
    rail, reference = evidence.rail, evidence.reference
    return RailSummary(
        name=rail.name,
        tests=len(rail.tests),
        typical_gbs=reference.typical_gbs if reference else None,
        slow_below_gbs=reference.slow_below_gbs if reference else None,
        link_gbps=rail.link_gbps,
        transports=rail.transports,
        stray_tests=int(evidence.is_stray.sum()),
    )


def _notes(rails: list[RailEvidence], has_fabric_culprit: bool) -> Iterator[str]:
    if max((len(evidence.meetings) for evidence in rails), default=0) == 1:
        yield (
            "With only two nodes the ends cannot be told apart, and there is no other pair to "
            "compare with. Add a third node to have one named."
        )
    for evidence in rails:
        rail, reference = evidence.rail, evidence.reference
        share = 8 * reference.typical_gbs / rail.link_gbps if reference and rail.link_gbps else 1
        if share < USUAL_SHARE_OF_LINK:
            yield (
                f"Even the fast pairs on {rail.name} reach only {share:.0%} of its link's rate. "
                "Unless --size is small, all of them may be slow."
            )
    strays = sum(int(evidence.is_stray.sum()) for evidence in rails)
    if strays and not has_fabric_culprit:
        tests = counted(sum(len(evidence.tests) for evidence in rails), "test")
        yield f"Slow or failed, with no part in common: {strays} of {tests}."
