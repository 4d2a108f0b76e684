"""A stored fabric run, made small enough to keep: each test graded, and the nodes by switch."""

import threading
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from preflight.analysis.fabric.evidence import RailEvidence
from preflight.analysis.fabric.fault_model import Layout
from preflight.model.api import FabricRunSummary
from preflight.model.fabric import FabricRun, Verdict
from preflight.model.hostlist import natural
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import fabric
from preflight_server.store.database import holding

KEPT_RUNS = 4
WAIT_SECONDS = 30

# `first` and `second` are places in `GradedRun.nodes`; `share` is of the speed that was expected.
TEST = np.dtype(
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

_grading = threading.Lock()


class Grade(IntEnum):
    GOOD, SLOW, FAILED, WRONG = range(4)


class Leaf(NamedTuple):
    name: str  # empty for the nodes that the run's topology lacks
    places: range


@dataclass(frozen=True)
class GradedRun:
    verdict: Verdict
    nodes: list[str]  # those under one switch are together
    places: dict[str, int]
    leaves: list[Leaf]
    tests: list[Tests]  # for each of the verdict's rails
    is_regraded: bool  # by another `min_loss_pct` than the verdict was drawn with, and it shows


def graded(fleet: Fleet, summary: FabricRunSummary) -> GradedRun | None:
    """None if it has been pruned. A large run takes seconds, so all who ask share one reading."""
    with holding(_grading, "the server is busy reading another fabric run", WAIT_SECONDS):
        return _graded(fleet, summary)


@lru_cache(KEPT_RUNS)
def _graded(fleet: Fleet, summary: FabricRunSummary) -> GradedRun | None:
    with fleet.database.read() as connection:
        outcome = fabric.outcome_of(connection, summary.id)
        body = fabric.body_of(connection, summary.id)
    if outcome is None or body is None:
        return None
    return _grade(FabricRun.model_validate_json(body), outcome[1], fleet.settings.min_loss_pct)


def _grade(run: FabricRun, verdict: Verdict, min_loss_pct: float) -> GradedRun:
    nodes, leaves = _by_switch(run)
    places, layout = {node: i for i, node in enumerate(nodes)}, Layout(run.nodes, run.switches)
    tests, is_regraded = [], False
    for number, (rail, then) in enumerate(zip(run.rails, verdict.rails, strict=True)):
        # The verdict's own reasoning, so that what is shown as slow is what it counted.
        evidence = RailEvidence(run, rail, layout, min_loss_pct)
        tests.append(_tests_of(evidence, number, places))
        slow_below = evidence.reference and evidence.reference.slow_below_gbs
        is_regraded |= not np.isclose(slow_below or 0, then.slow_below_gbs or 0)
    return GradedRun(verdict, nodes, places, leaves, tests, is_regraded)


def _tests_of(evidence: RailEvidence, rail: int, places: dict[str, int]) -> Tests:
    grades = {"ok": Grade.GOOD, "failed": Grade.FAILED, "wrong": Grade.WRONG}
    rows = [
        (rail, test.round, places[test.first], places[test.second], grades[test.outcome], 0, 0)
        for test in evidence.tests
    ]
    tests = np.array(rows, TEST)
    tests["grade"][evidence.is_bad & (tests["grade"] == Grade.GOOD)] = Grade.SLOW
    tests["gbs"] = evidence.gbs
    np.divide(evidence.gbs, evidence.expected_gbs, tests["share"], where=evidence.expected_gbs > 0)
    return tests


def _by_switch(run: FabricRun) -> tuple[list[str], list[Leaf]]:
    below: dict[tuple[str, ...], list[str]] = {}
    for node in sorted(run.nodes, key=natural):
        below.setdefault(tuple(run.switches.get(node, ())), []).append(node)
    paths = sorted(below, key=lambda path: (not path, [natural(name) for name in path[::-1]]))
    nodes, leaves = list[str](), []
    for name, alike in groupby(paths, lambda path: path[0] if path else ""):
        start = len(nodes)
        nodes += (node for path in alike for node in below[path])
        leaves.append(Leaf(name, range(start, len(nodes))))
    return nodes, leaves
