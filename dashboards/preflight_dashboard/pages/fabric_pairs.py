"""Picks the tests of a run that are worth reading: the worst, and healthy ones to compare with."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preflight.model import hostlist
from preflight.model.fabric import Culprit
from preflight_server.features.fabric.graded_runs import Grade, GradedRun, Tests

SHOWN_TESTS = 4


class Pair(NamedTuple):
    first: str
    second: str
    rail: str
    round: int
    grade: str
    gbs: float
    share: float  # of the speed that was expected


class Case(NamedTuple):
    """Each of a culprit's worst tests, and a good one that an end of it had with another node."""

    culprit: Culprit
    is_proven: bool
    tests: list[tuple[Pair, Pair | None]]


def touching(tests: Tests, places: Collection[int]) -> Tests:
    return tests[_ends_among(tests, places) > 0]


def worst_first(tests: Tests) -> Tests:
    order: NDArray[np.intp] = np.lexsort((tests["share"], -tests["grade"].astype(int)))
    return tests[order]


def pairs_of(run: GradedRun, tests: Tests) -> list[Pair]:
    nodes, rails = run.nodes, run.verdict.rails
    return [
        Pair(nodes[one], nodes[other], rails[rail].name, number, Grade(grade).name.lower(), *speed)
        for rail, number, one, other, grade, *speed in tests.tolist()
    ]


def case_against(run: GradedRun, culprit: Culprit, is_proven: bool) -> Case:
    """It has no tests if no pair stood out, as with a whole rail that is slow."""
    rails = zip(run.verdict.rails, run.tests, strict=True)
    on_its_rails = [tests for rail, tests in rails if rail.name in culprit.rails]
    if not (on_its_rails and culprit.nodes):
        return Case(culprit, is_proven, [])
    tests = np.concatenate(on_its_rails)
    its_nodes = _places(run, hostlist.expand(culprit.nodes))
    bad = touching(tests[tests["grade"] != Grade.GOOD], its_nodes)
    good = tests[tests["grade"] == Grade.GOOD]
    # What another culprit explains says little against this one.
    others = {each.node for each in run.verdict.culprits if each.node} - {culprit.node}
    bad = _preferring(bad, _ends_among(bad, _places(run, others)) == 0)
    if culprit.node:
        good = good[_ends_among(good, its_nodes) == 0]
    elif culprit.kind == "switch":
        bad = _preferring(bad, _ends_among(bad, its_nodes) == 1)
    shown = worst_first(bad)[:SHOWN_TESTS]
    healthy = (_like(run, good, shown[place : place + 1]) for place in range(len(shown)))
    return Case(culprit, is_proven, list(zip(pairs_of(run, shown), healthy, strict=True)))


def _like(run: GradedRun, good: Tests, test: Tests) -> Pair | None:
    """The middle one by speed, so that the contrast is not flattered."""
    alike = touching(good[good["rail"] == test["rail"]], [*test["first"], *test["second"]])
    return next(iter(pairs_of(run, worst_first(alike)[len(alike) // 2 :][:1])), None)


def _preferring(tests: Tests, is_telling: NDArray[np.bool_]) -> Tests:
    return tests[is_telling] if is_telling.any() else tests


def _ends_among(tests: Tests, places: Collection[int]) -> NDArray[np.int_]:
    among = np.fromiter(places, int)
    return np.isin(tests["first"], among).astype(np.int_) + np.isin(tests["second"], among)


def _places(run: GradedRun, nodes: Collection[str]) -> list[int]:
    return [run.places[node] for node in nodes if node in run.places]
