"""What agents and hooks call: reports, drain permission, benchmark slots and profiles."""

from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request, Response

from preflight.model.api import (
    MAX_SLOT_SECONDS,
    Leave,
    LeaveRequest,
    NodeProfile,
    NodeStanding,
    Receipt,
    Slot,
)
from preflight.model.report import Report
from preflight.model.units import moment
from preflight_server.draining.permission import decide_for_agent
from preflight_server.features.nodes import node_detail
from preflight_server.http.auth import (
    TheBearer,
    TheFleet,
    Unconfirmed,
    door_of,
    own_node_only,
    own_node_or_readers,
)
from preflight_server.http.examples import BLOCKED, ENFORCING, REPORT, REPORT_ID, TIME, WHY
from preflight_server.http.json_bodies import declared, read_body
from preflight_server.http.report_queue import Intake, RevokedError
from preflight_server.http.routing import FeatureRouter, Name, Tag
from preflight_server.store import benchmark_slots, uptime

router = FeatureRouter(Tag(30, "Agents", "What agents and hooks call."))


@router.post(
    "/reports",
    status_code=201,
    responses={200: {"description": "Already stored"}},
    openapi_extra=declared("Report-Input"),
)
async def post_report(bearer: Unconfirmed, request: Request, response: Response) -> Receipt:
    """Store a report, once per id. A 2xx answer means that it is on disk."""

    def vet(report: Report) -> None:
        if not bearer.may_report_for(report.node):
            cause = f"node: this {bearer.role} token may not report for {report.node}"
            raise HTTPException(403, cause)
        door_of(request).charge_to(report.node, request.state.visit)

    intake: Intake = request.app.state.intake
    try:
        receipt, is_new = await intake.submit(await read_body(request), bearer.digest, vet)
    except RevokedError:
        raise door_of(request).turn_away(bearer) from None
    response.status_code = 201 if is_new else 200
    return receipt


@router.post("/nodes/{name}/leave", dependencies=[Depends(own_node_only)])
def ask_leave(fleet: TheFleet, name: Name, request: LeaveRequest) -> Leave:
    """Store a hook's report, and say whether it may drain its node. Leave counts as a drain."""
    if request.report.node != name:
        raise HTTPException(422, f"report.node: expected {name}")
    return decide_for_agent(fleet, request)


@router.get("/nodes/{name}/standing", dependencies=[Depends(own_node_or_readers)])
def get_standing(fleet: TheFleet, name: Name, bearer: TheBearer) -> NodeStanding:
    """What an agent may know of its own node and of the server. It changes nothing."""
    return NodeStanding(
        **dict(node_detail(fleet, name)),
        time=moment(fleet.clock()),
        role=bearer.role,
        may_report=bearer.may_report_for(name),
        mode=fleet.settings.mode,
        reconciles=fleet.settings.slurm,
    )


@router.put("/nodes/{name}/bench-slot", dependencies=[Depends(own_node_only)])
def take_slot(
    fleet: TheFleet, name: Name, seconds: Annotated[float, Query(gt=0, le=MAX_SLOT_SECONDS)] = 600
) -> Slot:
    """Ask for leave to benchmark. Only `max_benchmarks` nodes have it at a time."""
    with fleet.database.write() as connection:
        now = uptime.seconds_up(connection, fleet.clock())
        granted = benchmark_slots.take(
            connection, name, now, seconds, fleet.settings.max_benchmarks
        )
    return Slot(granted=granted)


@router.delete("/nodes/{name}/bench-slot", dependencies=[Depends(own_node_only)])
def give_back_slot(fleet: TheFleet, name: Name) -> Slot:
    """Let another node benchmark."""
    with fleet.database.write() as connection:
        benchmark_slots.give_back(connection, name)
    return Slot(granted=False)


@router.get("/nodes/{name}/profile", dependencies=[Depends(own_node_or_readers)])
def get_profile(fleet: TheFleet, name: Name) -> NodeProfile:
    """The profile that the server has for a node, whether or not the node has ever reported."""
    with fleet.database.read() as connection:
        return fleet.profiles.profile_for(connection, name)


_RECEIPT = BLOCKED | {"id": REPORT_ID, "mode": "enforce", "retest": False}
router.examples = {
    Report: REPORT,
    Receipt: _RECEIPT,
    LeaveRequest: {"report": REPORT, "job": "4121"},
    Leave: _RECEIPT | {"granted": True, "reason": f"pf:{WHY}"},
    NodeStanding: {
        **BLOCKED,
        **ENFORCING,
        "last_report": TIME,
        "role": "agent",
        "may_report": True,
    },
    Slot: {"granted": True},
    NodeProfile: {"group": "mi300x", "digest": "9f2c41d7", "profile": {"gpu": {"count": 8}}},
}
