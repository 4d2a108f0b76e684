"""Picks the pair tests of a run to show: the worst, and healthy ones to compare them with."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preflight.model import hostlist
from preflight.model.fabric import FaultyPart
from preflight_server.features.fabric import Grade, GradedRun, Tests

MAX_TESTS_SHOWN = 4


class Pair(NamedTuple):
    """One test between two nodes, with names in place of indexes."""

    first: str
    second: str
    rail: str
    round: int
    grade: str
    gbs: float
    share: float  # the speed divided by the expected speed


class SuspectEvidence(NamedTuple):
    """A suspect's worst tests, each with a good test that one of the same nodes had."""

    culprit: FaultyPart
    is_proven: bool
    tests: list[tuple[Pair, Pair | None]]


def tests_involving(tests: Tests, indexes: Collection[int]) -> Tests:
    """Return the tests in which at least one of these nodes took part."""
    return tests[_count_ends_in(tests, indexes) > 0]


def worst_first(tests: Tests) -> Tests:
    """Sort tests by grade and then by speed, worst first."""
    order: NDArray[np.intp] = np.lexsort((tests["share"], -tests["grade"].astype(int)))
    return tests[order]


def to_pairs(run: GradedRun, tests: Tests) -> list[Pair]:
    """Convert rows of the run's array of tests to `Pair`s."""
    nodes, rails = run.nodes, run.verdict.rails
    return [
        Pair(nodes[a], nodes[b], rails[rail].name, number, Grade(grade).name.lower(), gbs, share)
        for rail, number, a, b, grade, gbs, share in tests.tolist()
    ]


def gather_evidence(run: GradedRun, culprit: FaultyPart, is_proven: bool) -> SuspectEvidence:
    """Pick the tests to show for a suspect.

    There are none if no pair stood out, as when a whole rail is slow.
    """
    rails = zip(run.verdict.rails, run.tests, strict=True)
    rail_tests = [tests for rail, tests in rails if rail.name in culprit.rails]
    if not (rail_tests and culprit.nodes):
        return SuspectEvidence(culprit, is_proven, [])
    tests = np.concatenate(rail_tests)
    suspect_nodes = _node_indexes(run, hostlist.expand(culprit.nodes))
    bad = tests_involving(tests[tests["grade"] != Grade.GOOD], suspect_nodes)
    good = tests[tests["grade"] == Grade.GOOD]
    # A test that another faulty part explains is weak evidence against this one.
    others = {other.node for other in run.verdict.culprits if other.node} - {culprit.node}
    bad = _prefer(bad, _count_ends_in(bad, _node_indexes(run, others)) == 0)
    if culprit.node:
        good = good[_count_ends_in(good, suspect_nodes) == 0]
    elif culprit.kind == "switch":
        bad = _prefer(bad, _count_ends_in(bad, suspect_nodes) == 1)
    shown = worst_first(bad)[:MAX_TESTS_SHOWN]
    healthy = [_comparable_good_pair(run, good, shown[[index]]) for index in range(len(shown))]
    compared = list(zip(to_pairs(run, shown), healthy, strict=True))
    return SuspectEvidence(culprit, is_proven, compared)


def _comparable_good_pair(run: GradedRun, good: Tests, test: Tests) -> Pair | None:
    """Return a good test of one of this test's nodes: the median, so as not to exaggerate."""
    on_same_rail = good[good["rail"] == test["rail"]]
    candidates = tests_involving(on_same_rail, [*test["first"], *test["second"]])
    middle = len(candidates) // 2
    pairs = to_pairs(run, worst_first(candidates)[middle : middle + 1])
    return pairs[0] if pairs else None


def _prefer(tests: Tests, is_preferred: NDArray[np.bool_]) -> Tests:
    """Return the preferred tests, or all of them if none is preferred."""
    return tests[is_preferred] if is_preferred.any() else tests


def _count_ends_in(tests: Tests, indexes: Collection[int]) -> NDArray[np.int_]:
    """Return how many of each test's two nodes are among these."""
    wanted = np.fromiter(indexes, int)
    return np.isin(tests["first"], wanted).astype(np.int_) + np.isin(tests["second"], wanted)


def _node_indexes(run: GradedRun, nodes: Collection[str]) -> list[int]:
    return [run.indexes[node] for node in nodes if node in run.indexes]
