"""Finds faults that no one node or switch explains. They block no node, but would slow a job."""

import math
from collections.abc import Iterator
from typing import Any

from preflight.analysis.fabric.evidence import MAX_MARGIN, PROVEN_ODDS, RailEvidence
from preflight.analysis.fabric.suspects import (
    FaultTests,
    build_finding,
    format_rails,
    format_speeds,
    format_symptoms,
    format_test_count,
    speed_fields,
)
from preflight.analysis.floors import two_node_floor
from preflight.model import hostlist
from preflight.model.fabric import IMPORTED_BACKEND, FabricRun, FaultyPart


def fabric_wide_findings(run: FabricRun, rails: list[RailEvidence]) -> Iterator[FaultyPart]:
    """Yield findings for noisy rails, wrong sums, slow rails and a bad final all-reduce."""
    tested = [evidence for evidence in rails if evidence.tests]
    if noisy := [_unexplained_tests(evidence) for evidence in tested if _is_noisy(evidence)]:
        message = f"{format_symptoms(noisy)} in {format_test_count(noisy)}{_suffix(noisy)}"
        yield _fabric_finding(noisy, message, NOISE_REMEDY, _affected_nodes(noisy))
    if wrong := [fault for fault in map(_unexplained_wrong_sums, tested) if fault.indices]:
        nodes = _affected_nodes(wrong)
        message = f"an all-reduce gave a wrong sum among {nodes}{format_rails(wrong)}"
        remedy = "Run `preflight bench` on those nodes, then test them again."
        yield _fabric_finding(wrong, message, remedy, nodes)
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
    """Yield a finding for each rail that is far slower than the best one of the same link rate.

    Rails whose link rate the run does not give are compared with each other.
    """
    references = {evidence: evidence.reference for evidence in rails if evidence.reference}
    for evidence, reference in references.items():
        rail, gbs = evidence.rail, reference.typical_gbs
        best_gbs, slow_below = max(
            (theirs.typical_gbs, theirs.slow_below_gbs)
            for other, theirs in references.items()
            if other.rail.link_gbps == rail.link_gbps
        )
        if gbs >= min((1 - MAX_MARGIN) * best_gbs, slow_below):
            continue
        message = (
            f"rail {rail.name} is {100 * (1 - gbs / best_gbs):.0f}% slower than the best rail, for "
            f"every pair ({gbs:.3g} GB/s, expected {best_gbs:.3g} GB/s)"
        )
        remedy = "Check that rail's switches. If only two nodes were tested, check both NICs too."
        if not rail.link_gbps:
            remedy += " Its link rate is not known, and may be lower by design."
        yield _fabric_finding(
            [FaultTests(evidence, range(len(evidence.tests)))],
            message,
            remedy,
            hostlist.fold(evidence.run.participants(rail)),
            component=rail.name,
            bad_tests=len(evidence.tests),
            **speed_fields(gbs, best_gbs),
        )


def _final_allreduce_findings(run: FabricRun) -> Iterator[FaultyPart]:
    """Yield a finding if the all-reduce across all nodes was wrong, failed or missed its floor."""
    if (allreduce := run.baseline) is None:
        return
    floor, gbs = two_node_floor(run), allreduce.gbs or 0
    if allreduce.is_wrong:
        symptom = "gave a wrong sum"
    elif allreduce.gbs is None:
        symptom = f"failed: {allreduce.error}"
    elif floor and gbs < floor:
        symptom = f"reached {gbs:.3g} GB/s, below the published floor of {floor:g} GB/s"
    else:
        return
    yield _fabric_finding(
        [],
        f"the all-reduce across {allreduce.nodes} nodes {symptom}",
        "Run `preflight bench` on the nodes, and check the job's NCCL_* settings.",
        hostlist.fold(set(run.nodes) - {absence.node for absence in run.absences}),
        bad_tests=1,
        tests=1,
        **speed_fields(gbs, floor or 0),
    )


def _affected_nodes(faults: list[FaultTests]) -> str:
    return hostlist.fold(nodes_in(test for fault in faults for test in fault.bad_tests))


def _fabric_finding(
    faults: list[FaultTests], message: str, remedy: str, nodes: str, **overrides: Any
) -> FaultyPart:
    fields = {"kind": "fabric", "component": "fabric", "nodes": nodes} | overrides
    return build_finding(faults, message, remedy, **fields)
