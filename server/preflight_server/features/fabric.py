"""Stores and returns fabric runs, grades their tests, and gives their nodes' switches."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum
from functools import lru_cache
from itertools import groupby
from typing import Annotated, NamedTuple
from uuid import UUID

import numpy as np
from fastapi import Depends, HTTPException, Request, Response

from preflight.analysis.fabric.evidence import RailEvidence
from preflight.analysis.fabric.fault_model import SwitchLayout
from preflight.model.api import FabricReceipt, FabricRunDetail, FabricRunPage, FabricRunSummary
from preflight.model.comparisons import Alert
from preflight.model.fabric import FabricRun, FabricVerdict
from preflight.model.hostlist import natural_sort_key
from preflight.model.questions.common import expand_host_list
from preflight.model.questions.topology import Topology, TopologyQuestion
from preflight.model.units import to_datetime
from preflight_server.http.auth import FleetDep, readers_only, testers_only
from preflight_server.http.openapi import RUN_ID, TIME
from preflight_server.http.routing import (
    FeatureRouter,
    PageCursor,
    PageLimit,
    Tag,
    openapi_body,
    parse_body,
    read_body,
)
from preflight_server.ingest.fabric_runs import ingest_run
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import fabric, topology
from preflight_server.store.database import lock_with_timeout
from preflight_server.store.nodes import list_blamed_by_fabric

MAX_RUN_MIB = 32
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

router = FeatureRouter(Tag(80, "Fabric", "Tests of the network between nodes."))


async def _read_tester_body(request: Request, _: Annotated[None, Depends(testers_only)]) -> bytes:
    """Read the body, once the token is known to be a tester's.

    FastAPI would read a declared body before checking the token, and parse it on the event loop.
    """
    return await read_body(request, MAX_RUN_MIB)


@router.post(
    "/fabric-runs",
    status_code=201,
    responses={200: {"description": "Already stored"}},
    openapi_extra=openapi_body("FabricRun"),
)
def post_fabric_run(
    body: Annotated[bytes, Depends(_read_tester_body)], fleet: FleetDep, response: Response
) -> FabricReceipt:
    """Store a fabric run, and block the nodes that it shows to be faulty.

    A repeated id is stored only once, and a 2xx answer means that the run is on disk.
    """
    receipt, is_new = ingest_run(fleet, parse_body(FabricRun, body))
    response.status_code = 201 if is_new else 200
    return receipt


@router.get("/fabric-runs", dependencies=[Depends(readers_only)])
def list_fabric_runs(
    fleet: FleetDep, limit: PageLimit = 50, cursor: PageCursor = None
) -> FabricRunPage:
    """List a summary of each fabric run, the latest measured first."""
    with fleet.database.read() as connection:
        return fabric.load_page(connection, limit, before=cursor)


@router.get(
    "/fabric-runs/{id}", dependencies=[Depends(readers_only)], response_model=FabricRunDetail
)
def get_fabric_run(fleet: FleetDep, id: UUID) -> Response:
    """Return every pair test of one run, and the verdict that was reached when it arrived."""
    with fleet.database.read() as connection:
        detail = fabric.load_detail_json(connection, id)
    if detail is None:
        raise HTTPException(404, "id: no such fabric run; GET /api/v1/fabric-runs lists them")
    return Response(detail, media_type="application/json")


@router.question("/topology")
def find_switches(
    fleet: FleetDep, question: TopologyQuestion, _: Annotated[None, Depends(readers_only)]
) -> Topology:
    """Return the switches above these nodes. A job outside Slurm has no other way to know them."""
    names = expand_host_list(question.nodes)
    with fleet.database.read() as connection:
        known = topology.load(connection)
    return Topology(switches={name: known[name] for name in names if name in known})


def load_outcomes(fleet: Fleet, runs: Iterable[FabricRunSummary]) -> list[fabric.RunWithVerdict]:
    """Return each of these runs that is still stored, with its verdict."""
    with fleet.database.read() as connection:
        return [outcome for run in runs if (outcome := fabric.load_outcome(connection, run.id))]


def load_faulty_nodes(fleet: Fleet) -> set[str]:
    """Return the nodes with a fabric fault that no run has cleared, apart from retired ones."""
    with fleet.database.read() as connection:
        return set(list_blamed_by_fabric(connection))


def load_open_alerts(fleet: Fleet) -> list[tuple[Alert, datetime]]:
    """Return the open alerts from fabric runs, each with the time at which it was raised."""
    with fleet.database.read() as connection:
        records = fabric.load_alert_records(connection, fleet.clock())
    return [(record.alert, to_datetime(record.raised_at)) for record in records]


class Grade(IntEnum):
    """The outcome of one pair test, from best to worst."""

    GOOD, SLOW, FAILED, WRONG = range(4)


class Leaf(NamedTuple):
    """A leaf switch, and the indexes of the nodes under it."""

    name: str  # empty for the nodes that the run's topology lacks
    indexes: range


@dataclass(frozen=True)
class GradedRun:
    """A fabric run with a grade for each of its tests, in a form compact enough to cache."""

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
    busy = "the server is busy reading another fabric run"
    with lock_with_timeout(_lock, busy, LOCK_TIMEOUT_SECONDS):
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
    indexes = {node: i for i, node in enumerate(nodes)}
    layout = SwitchLayout(run.nodes, run.switches)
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


_RUN = {"id": RUN_ID, "time": TIME, "backend": "rccl", "bytes": 268435456}
_TESTS = [[1, "n1", "n2", "ok", 48.1], [1, "n3", "n4", "ok", 47.9]]
_FABRIC_RUN = _RUN | {
    "schema": 1,
    "nodes": ["n1", "n2", "n3", "n4"],
    "rails": [{"name": "ionic_0", "tests": _TESTS}],
}
_RUN_SUMMARY = _RUN | {
    "received": TIME,
    "job": "4121",
    "simulated": False,
    "nodes": "n[1-4]",
    "rounds": 1,
    "culprit_count": 0,
    "suspect_count": 0,
    "untested_count": 0,
    "blocked": "",
    "baseline": None,
}
_VERDICT = {
    "rounds": 1,
    "culprits": [],
    "inconclusive": [],
    "untested": [],
    "why_untested": {},
    "fallbacks": [],
    "passing": "n[1-4]",
    "failing": "",
    "exclude": "",
    "rails": [],
    "baseline": None,
    "floor_gbs": None,
    "notes": [],
    "simulated": False,
}
router.examples = {
    TopologyQuestion: {"nodes": "n[1-2]"},
    Topology: {"switches": {"n1": ["block1/rack1", "block1"], "n2": ["block1/rack2", "block1"]}},
    FabricRun: _FABRIC_RUN,
    FabricReceipt: {"id": RUN_ID, "blocked": "", "verdict": _VERDICT},
    FabricRunPage: {"runs": [_RUN_SUMMARY], "next": None},
    FabricRunDetail: {"summary": _RUN_SUMMARY, "verdict": _VERDICT, "run": _FABRIC_RUN},
}
