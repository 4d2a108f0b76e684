"""Turns a fabric run into its verdict, for `preflight fabric`, the server and imported logs."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, groupby
from statistics import median

from preflight.analysis.fabric.evidence import RailEvidence, evaluate_rails, nodes_in
from preflight.analysis.fabric.fault_model import Cause
from preflight.analysis.fabric.findings import (
    TOLERATED_LOSS,
    FaultTests,
    choose_switches,
    collect_tests,
    fabric_wide_findings,
    island_finding,
    node_findings,
    switch_finding,
)
from preflight.analysis.published_floors import two_node_floor
from preflight.model import hostlist
from preflight.model.fabric import FabricRun, FabricVerdict, Fallback, FaultyPart, RailSummary
from preflight.model.units import format_count

MIN_SHARE_OF_LINK_RATE = 0.6  # a rule of thumb, so missing it only adds a note


def attribute_faults(run: FabricRun, min_loss_pct: float) -> FabricVerdict:
    """Evaluate a run, and return which parts are at fault and which nodes pass."""
    return build_verdict(run, evaluate_rails(run, min_loss_pct))


def build_verdict(run: FabricRun, rails: list[RailEvidence]) -> FabricVerdict:
    """Return the verdict on a run whose rails have already been evaluated."""
    findings = sorted(_part_findings(rails), key=lambda pair: (pair[0].nodes, pair[0].component))
    culprits = [finding for finding, is_proven in findings if is_proven]
    culprits += fabric_wide_findings(run, rails)
    suspects = [finding for finding, is_proven in findings if not is_proven]
    faulty_nodes = {finding.node for finding in culprits if finding.node}
    why_untested = _why_untested(run, rails, faulty_nodes)
    failing = faulty_nodes | why_untested.keys()
    devices = {rail.name: rail.device_name for rail in run.rails}
    return FabricVerdict(
        rounds=run.rounds,
        culprits=culprits,
        inconclusive=suspects,
        untested=list(why_untested),
        why_untested=why_untested,
        fallbacks=[
            Fallback(node=absence.node, component=devices[absence.rail](absence.node))
            for absence in run.absences
            if absence.is_fallback and absence.rail in devices
        ],
        passing=hostlist.fold(set(run.nodes) - failing),  # less those that a finding affects
        failing=hostlist.fold(failing),
        rails=[_rail_summary(evidence) for evidence in rails],
        baseline=run.baseline,
        floor_gbs=two_node_floor(run),
        notes=list(
            _notes(run, rails, has_fabric_finding=any(c.kind == "fabric" for c in culprits))
        ),
        simulated=run.simulated,
    )


def cleared_rails(rails: list[RailEvidence]) -> dict[tuple[str, str], float]:
    """Return the median speed in GB/s of each node and rail that was shown to be healthy."""
    cleared = {}
    for evidence in rails:
        for node in evidence.run.participants(evidence.rail):
            if evidence.node_posterior(node).is_cleared:
                indices = evidence.tests_through(Cause("node", node))
                good = (float(evidence.gbs[i]) for i in indices if not evidence.is_bad[i])
                cleared[node, evidence.rail.name] = median(good)
    return cleared


def _part_findings(rails: list[RailEvidence]) -> Iterator[tuple[FaultyPart, bool]]:
    """Yield a finding for every suspected node and switch, with whether its fault is proven."""
    faults_by_node: dict[str, list[FaultTests]] = defaultdict(list)
    faults_by_switches: dict[tuple[Cause, ...], list[FaultTests]] = defaultdict(list)
    island_faults: list[FaultTests] = []
    island_nodes, maybe_behind_switch = set[str](), set[str]()
    for evidence in rails:
        if evidence.reference is None:  # no test succeeded, which sets no node apart
            continue
        if island := _find_island(evidence):
            island_nodes |= island
            island_faults.append(_collect_island_tests(island, evidence))
        maybe_behind_switch |= _nodes_maybe_behind_switch(evidence)
        for cause in (*evidence.suspects, *evidence.nodes_without_good_tests()):
            fault = collect_tests(cause, evidence)
            candidates = evidence.indistinguishable_from(cause)
            if any(candidate.kind != "node" for candidate in candidates):  # in doubt, block no node
                faults_by_switches[choose_switches(candidates, evidence.layout)].append(fault)
            # Two nodes that were only tested with each other cannot be told apart.
            elif len(candidates) == 1 and cause.name not in island:
                faults_by_node[cause.name].append(fault)

    for node, faults in faults_by_node.items():
        rail_count = sum(Cause("node", node) in evidence.posteriors for evidence in rails)
        may_be_healthy = node in maybe_behind_switch or node in island_nodes
        for finding, is_proven in node_findings(node, faults, rail_count):
            yield finding, is_proven and not may_be_healthy
    for switches, faults in faults_by_switches.items():
        yield switch_finding(switches, faults), any(fault.is_proven for fault in faults)
    if island_faults:
        finding = island_finding(island_nodes, island_faults)
        if finding.loss_pct > 100 * TOLERATED_LOSS:
            yield finding, any(fault.is_proven for fault in island_faults)


def _nodes_maybe_behind_switch(evidence: RailEvidence) -> set[str]:
    """Return the suspected nodes that may only be behind a slow switch, and must not be blocked."""
    suspects = evidence.suspect_nodes
    uncertain = evidence.unpaired_among(suspects) if evidence.is_large_group(suspects) else set()
    if any(cause.kind != "node" for cause in evidence.suspects):
        uncertain |= {node for node in suspects if not evidence.layout.switches_above(node)}
    return uncertain


def _find_island(evidence: RailEvidence) -> set[str]:
    """Return the suspected nodes that are fast with each other, so that their uplink must be slow.

    Suspects next to them in the node list are included, as they probably share that uplink.
    """
    suspects = evidence.suspect_nodes
    good_indices = (index for index in evidence.tests_among(suspects) if not evidence.is_bad[index])
    fast_together = nodes_in(evidence.tests[index] for index in good_indices)
    if not fast_together:
        return set()
    neighbours = (set(nodes) for _, nodes in groupby(evidence.run.nodes, suspects.__contains__))
    return {node for nodes in neighbours if nodes & fast_together for node in nodes}


def _collect_island_tests(nodes: set[str], evidence: RailEvidence) -> FaultTests:
    faults = [collect_tests(Cause("node", node), evidence) for node in nodes]
    indices = sorted({index for fault in faults for index in fault.indices})
    odds = max(fault.odds or 0 for fault in faults)
    return FaultTests(evidence, indices, odds, any(fault.is_proven for fault in faults))


def _why_untested(
    run: FabricRun, rails: list[RailEvidence], faulty_nodes: set[str]
) -> dict[str, str]:
    """Return, for each node that lacks a result on some rail, the reason."""
    reasons: dict[str, list[str]] = defaultdict(list)
    for absence in run.absences:
        prefix = f"rail {absence.rail}: " if absence.rail else ""
        reasons[absence.node].append(prefix + absence.reason)
    explained = faulty_nodes | reasons.keys()
    for evidence in rails if len(run.nodes) > 1 else ():  # a lone node has no link to test
        prefix = f"rail {evidence.rail.name}: " if len(rails) > 1 else ""
        for node in set(run.nodes) - nodes_in(compress(evidence.tests, evidence.gbs)) - explained:
            reasons[node].append(prefix + _why_no_result(node, evidence))
    if not rails:
        for node in run.nodes:
            reasons.setdefault(node, ["no rail could be tested"])
    return {node: "; ".join(reasons[node]) for node in run.nodes if node in reasons}


def _why_no_result(node: str, evidence: RailEvidence) -> str:
    if Cause("node", node) not in evidence.posteriors:
        return "no partner was available to test it with"
    error = evidence.rail.errors.get(node)
    return "all its tests failed" + (f" ({error})" if error else "")


def _rail_summary(evidence: RailEvidence) -> RailSummary:
    rail, reference = evidence.rail, evidence.reference
    return RailSummary(
        name=rail.name,
        tests=len(rail.tests),
        typical_gbs=reference.typical_gbs if reference else None,
        slow_below_gbs=reference.slow_below_gbs if reference else None,
        link_gbps=rail.link_gbps,
        transports=rail.transports,
        stray_tests=int(evidence.is_stray.sum()),
        devices=rail.devices,
    )


def _notes(run: FabricRun, rails: list[RailEvidence], has_fabric_finding: bool) -> Iterator[str]:
    if len(run.nodes) == 1:
        yield "NO LINK BETWEEN NODES WAS TESTED, since this is the only node in the run."
    all_to_all = run.baseline and run.baseline.all_to_all
    if all_to_all and all_to_all.gbs is None and not all_to_all.is_wrong:
        yield (
            "The all-to-all failed, as it does where one rail has no route to another. "
            "Expert-parallel jobs need those routes, or RCCL's PXN."
        )
    if max((len(evidence.tests_per_pair) for evidence in rails), default=0) == 1:
        yield (
            "With only two nodes there is no other pair to compare with, and a fault cannot be "
            "traced to either node. Add a third node."
        )
    for evidence in rails:
        rail, reference = evidence.rail, evidence.reference
        share = 8 * reference.typical_gbs / rail.link_gbps if reference and rail.link_gbps else 1
        if share < MIN_SHARE_OF_LINK_RATE:
            yield (
                f"Even the fast pairs on {rail.name} reach only {share:.0%} of its link's rate. "
                "Unless --size is small, all of them may be slow."
            )
    strays = sum(int(evidence.is_stray.sum()) for evidence in rails)
    if strays and not has_fabric_finding:
        tests = format_count(sum(len(evidence.tests) for evidence in rails), "test")
        yield f"{strays} of {tests} were slow or failed, but prove no node or switch faulty."
