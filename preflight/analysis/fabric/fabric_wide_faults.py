"""Faults that no one node or switch explains. They block nothing, but a job would feel them."""

import math
from collections.abc import Iterator
from typing import Any

from preflight.analysis.fabric.evidence import BLAMED, MAX_MARGIN, RailEvidence
from preflight.analysis.fabric.suspects import (
    Charge,
    culprit_of,
    how_bad,
    rails_of,
    share_of,
    speeds_of,
)
from preflight.analysis.floors import two_node_floor
from preflight.model import hostlist
from preflight.model.fabric import IMPORTED, Culprit, FabricRun

FABRIC = "fabric"
TOLERATED_SHARE = 0.2  # of tests that are bad by chance
TOLERATED_LOSS = 0.15  # on healthy fabrics, a longer path costs a tenth
CONFIDENCE_SIGMAS = 2.33  # 99%
LEAST_STRAYS = 4
NOISE_REMEDY = (
    "Look at routing, congestion control and the uplinks. --topology lets a switch be named."
)


def fabric_culprits(run: FabricRun, rails: list[RailEvidence]) -> Iterator[Culprit]:
    tested = [each for each in rails if each.tests]
    if noisy := [_unexplained(each) for each in tested if _is_noisy(each)]:
        message = f"{how_bad(noisy)} in {share_of(noisy)}{rails_of(noisy)}{speeds_of(noisy)}"
        yield _fabric(noisy, message, NOISE_REMEDY, _nodes_in(noisy))
    if wrong := [charge for each in tested if (charge := _wrong_sums(each)).places]:
        nodes = _nodes_in(wrong)
        remedy = "Run `preflight bench` on those nodes, then test them again."
        yield _fabric(wrong, f"a wrong sum among {nodes}{rails_of(wrong)}", remedy, nodes)
    if run.backend != IMPORTED:
        yield from _slow_rails(tested)
    yield from _bad_baseline(run)


def _unexplained(evidence: RailEvidence) -> Charge:
    places = (evidence.is_stray | ~evidence.is_bad | (evidence.reference is None)).nonzero()[0]
    return Charge(evidence, places.tolist())


def _is_noisy(evidence: RailEvidence) -> bool:
    is_felt = evidence.gbs <= (1 - TOLERATED_LOSS) * evidence.expected_gbs
    bad = float(evidence.weight[evidence.is_stray & is_felt].sum())
    count = float(evidence.weight[evidence.is_stray | ~evidence.is_bad].sum())
    error = math.sqrt(count * TOLERATED_SHARE * (1 - TOLERATED_SHARE))
    is_beyond_chance = bad > count * TOLERATED_SHARE + CONFIDENCE_SIGMAS * error
    return (bad >= LEAST_STRAYS and is_beyond_chance) or evidence.reference is None


def _wrong_sums(evidence: RailEvidence) -> Charge:
    """Unlike a slow test, one is too many. Only a proven culprit accounts for it."""
    places = {place for place, test in enumerate(evidence.tests) if test.outcome == "wrong"}
    for cause in evidence.accused if places else ():
        if evidence.holds(cause, BLAMED):
            places -= set(evidence.tests_through(cause))
    return Charge(evidence, sorted(places))


def _slow_rails(rails: list[RailEvidence]) -> Iterator[Culprit]:
    """A rail that is slow for every pair shows only beside rails of the same link rate.

    Rails whose rate the run does not give are taken to be alike.
    """
    references = {each: each.reference for each in rails if each.reference}
    for evidence, reference in references.items():
        rail, gbs = evidence.rail, reference.typical_gbs
        alike = (references[each] for each in references if each.rail.link_gbps == rail.link_gbps)
        best, slow_below = max((each.typical_gbs, each.slow_below_gbs) for each in alike)
        if gbs < min((1 - MAX_MARGIN) * best, slow_below):
            nodes, loss_pct = evidence.run.present_on(rail), 100 * (1 - gbs / best)
            remedy = "Check that rail's switches, or with only two nodes its NIC at either end."
            if not rail.link_gbps:
                remedy += " Its link rate is not known, and may be lower by design."
            yield _fabric(
                [Charge(evidence, range(len(evidence.tests)))],
                f"rail {rail.name} is {loss_pct:.0f}% slower than the best rail, for every pair "
                f"({gbs:.3g} against {best:.3g} GB/s)",
                remedy,
                hostlist.fold(nodes),
                component=rail.name,
                **_against(gbs, best) | {"bad_tests": len(evidence.tests)},
            )


def _bad_baseline(run: FabricRun) -> Iterator[Culprit]:
    if (baseline := run.baseline) is None:
        return
    floor, gbs = two_node_floor(run), baseline.gbs or 0
    if baseline.is_wrong:
        seen = "gave a wrong sum"
    elif baseline.gbs is None:
        seen = f"failed: {baseline.error}"
    elif floor and gbs < floor:
        seen = f"reached {gbs:.3g} GB/s, expected the published floor of {floor:g}"
    else:
        return
    yield _fabric(
        [],
        f"the all-reduce across {baseline.nodes} nodes {seen}",
        "Run `preflight bench` on the nodes, and check the job's NCCL_* settings.",
        hostlist.fold(set(run.nodes) - {absence.node for absence in run.absences}),
        **_against(gbs, floor or 0) | {"bad_tests": 1, "tests": 1},
    )


def _against(gbs: float, expected: float) -> dict[str, Any]:
    loss_pct = round(100 * (1 - gbs / expected), 1) if expected else 100
    return {"gbs": gbs, "expected_gbs": expected, "loss_pct": loss_pct}


def _nodes_in(charges: list[Charge]) -> str:
    return hostlist.fold(n for c in charges for test in c.bad for n in (test.first, test.second))


def _fabric(charges: list[Charge], message: str, remedy: str, nodes: str, **more: Any) -> Culprit:
    fields = {"kind": FABRIC, "component": FABRIC, "nodes": nodes} | more
    return culprit_of(charges, message, remedy, **fields)
