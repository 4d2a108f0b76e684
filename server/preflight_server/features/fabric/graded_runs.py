"""Grades each test of a stored fabric run, in a form that is compact enough to cache."""

import threading
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from preflight.analysis.fabric.evidence import RailEvidence
from preflight.analysis.fabric.fault_model import SwitchLayout
from preflight.model.api import FabricRunSummary
from preflight.model.fabric import FabricRun, FabricVerdict
from preflight.model.hostlist import natural_sort_key
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import fabric
from preflight_server.store.database import lock_with_timeout

CACHED_RUNS = 4
LOCK_TIMEOUT_SECONDS = 30

# `first` and `second` index `GradedRun.nodes`. `share` is the speed divided by the expected speed.
TEST_DTYPE = np.dtype(
    [
        ("rail", "u1"),
        ("round", "u1"),
        ("first", "i4"),
        ("second", "i4"),
        ("grade", "u1"),
        ("gbs", "f8"),
        ("share", "f8"),
    ]
)
Tests = np.ndarray[tuple[int, ...], np.dtype[np.void]]

_lock = threading.Lock()


class Grade(IntEnum):
    """The outcome of one pair test, from best to worst."""

    GOOD, SLOW, FAILED, WRONG = range(4)


class Leaf(NamedTuple):
    """A leaf switch, and the indexes of the nodes under it."""

    name: str  # empty for the nodes that the run's topology lacks
    indexes: range


@dataclass(frozen=True)
class GradedRun:
    """A fabric run with a grade for each of its tests."""

    verdict: FabricVerdict
    nodes: list[str]  # ordered by switch
    indexes: dict[str, int]  # each node's index in `nodes`
    leaves: list[Leaf]
    tests: list[Tests]  # for each of the verdict's rails
    is_regraded: bool  # the threshold for slow has changed since the verdict was reached


def load_graded_run(fleet: Fleet, summary: FabricRunSummary) -> GradedRun | None:
    """Return a stored run with its tests graded, or None if it has been deleted.

    Grading a large run takes seconds, so concurrent callers wait for one result and share it.
    """
    with lock_with_timeout(
        _lock, "the server is busy reading another fabric run", LOCK_TIMEOUT_SECONDS
    ):
        return _load_cached(fleet, summary)


@lru_cache(CACHED_RUNS)
def _load_cached(fleet: Fleet, summary: FabricRunSummary) -> GradedRun | None:
    with fleet.database.read() as connection:
        outcome = fabric.load_outcome(connection, summary.id)
        body = fabric.load_run_json(connection, summary.id)
    if outcome is None or body is None:
        return None
    return _grade(FabricRun.model_validate_json(body), outcome[1], fleet.settings.min_loss_pct)


def _grade(run: FabricRun, verdict: FabricVerdict, min_loss_pct: float) -> GradedRun:
    nodes, leaves = _order_by_switch(run)
    indexes, layout = (
        {node: i for i, node in enumerate(nodes)},
        SwitchLayout(run.nodes, run.switches),
    )
    tests, is_regraded = [], False
    for number, (rail, rail_summary) in enumerate(zip(run.rails, verdict.rails, strict=True)):
        # Use the verdict's own analysis, so that the pairs shown as slow are those it counted.
        evidence = RailEvidence(run, rail, layout, min_loss_pct)
        tests.append(_grade_tests(evidence, number, indexes))
        slow_below = evidence.reference and evidence.reference.slow_below_gbs
        is_regraded |= not np.isclose(slow_below or 0, rail_summary.slow_below_gbs or 0)
    return GradedRun(verdict, nodes, indexes, leaves, tests, is_regraded)


def _grade_tests(evidence: RailEvidence, rail: int, indexes: dict[str, int]) -> Tests:
    grades = {"ok": Grade.GOOD, "failed": Grade.FAILED, "wrong": Grade.WRONG}
    rows = [
        (rail, test.round, indexes[test.first], indexes[test.second], grades[test.outcome], 0, 0)
        for test in evidence.tests
    ]
    tests = np.array(rows, TEST_DTYPE)
    tests["grade"][evidence.is_bad & (tests["grade"] == Grade.GOOD)] = Grade.SLOW
    tests["gbs"] = evidence.gbs
    np.divide(evidence.gbs, evidence.expected_gbs, tests["share"], where=evidence.expected_gbs > 0)
    return tests


def _order_by_switch(run: FabricRun) -> tuple[list[str], list[Leaf]]:
    """Return the run's nodes ordered by switch, and each leaf's range in that order."""
    nodes_by_path: dict[tuple[str, ...], list[str]] = {}
    for node in sorted(run.nodes, key=natural_sort_key):
        nodes_by_path.setdefault(tuple(run.switches.get(node, ())), []).append(node)
    paths = sorted(
        nodes_by_path, key=lambda path: (not path, [natural_sort_key(name) for name in path[::-1]])
    )
    nodes, leaves = list[str](), []
    for name, leaf_paths in groupby(paths, lambda path: path[0] if path else ""):
        start = len(nodes)
        nodes += (node for path in leaf_paths for node in nodes_by_path[path])
        leaves.append(Leaf(name, range(start, len(nodes))))
    return nodes, leaves
