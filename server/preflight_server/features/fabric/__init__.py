"""The routes that store fabric runs and read them back."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from fastapi import Depends, HTTPException, Request, Response

from preflight.model.api import FabricReceipt, FabricRunDetail, FabricRunPage, FabricRunSummary
from preflight.model.comparisons import Alert
from preflight.model.fabric import FabricRun
from preflight.model.units import to_datetime
from preflight_server.http.auth import FleetDep, readers_only, testers_only
from preflight_server.http.examples import RUN_ID, TIME
from preflight_server.http.json_bodies import openapi_body, parse_body, read_body
from preflight_server.http.routing import FeatureRouter, PageCursor, PageLimit, Tag
from preflight_server.ingest.fabric_runs import ingest_run
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import fabric

MAX_RUN_MIB = 32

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
    """List a summary of each fabric run, most recently received first."""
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


def load_run_summary(fleet: Fleet, id: UUID) -> FabricRunSummary | None:
    """Return a run's summary, or None if no run has that id."""
    with fleet.database.read() as connection:
        return fabric.load_summary(connection, id)


def load_open_alerts(fleet: Fleet) -> list[tuple[Alert, datetime]]:
    """Return the open alerts from fabric runs, each with the time at which it was raised."""
    with fleet.database.read() as connection:
        records = fabric.load_alerts(connection, fleet.clock())
    return [(record.alert, to_datetime(record.raised_at)) for record in records]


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
    "rails": [],
    "baseline": None,
    "floor_gbs": None,
    "notes": [],
    "simulated": False,
}
router.examples = {
    FabricRun: _FABRIC_RUN,
    FabricReceipt: {"id": RUN_ID, "blocked": "", "verdict": _VERDICT},
    FabricRunPage: {"runs": [_RUN_SUMMARY], "next": None},
    FabricRunDetail: {"summary": _RUN_SUMMARY, "verdict": _VERDICT, "run": _FABRIC_RUN},
}
