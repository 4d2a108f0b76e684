from fastapi import APIRouter, Depends, HTTPException

from preflight.api import DrainPage, Leave, LeaveRequest, NodeStanding
from preflight.units import moment
from preflight_server.draining.overview import drain_page, reset_budget
from preflight_server.draining.permission import decide_for_agent
from preflight_server.routes.operations import NO_REMARK, Remark
from preflight_server.routes.parameters import AnyName, Limit, Name
from preflight_server.store import audit
from preflight_server.web.access import (
    TheBearer,
    TheFleet,
    operators_only,
    own_node_only,
    own_node_or_readers,
    readers_only,
)
from preflight_server.web.bodies import JsonRoute

router = APIRouter(route_class=JsonRoute)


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
        **dict(fleet.detail(name)),
        time=moment(fleet.clock()),
        role=bearer.role,
        may_report=bearer.may_report_for(name),
        mode=fleet.settings.mode,
        reconciles=fleet.settings.slurm,
    )


@router.get("/drains", dependencies=[Depends(readers_only)])
def list_drains(fleet: TheFleet, limit: Limit = 500, cursor: AnyName = None) -> DrainPage:
    """The budget, the nodes that we have drained, and the faults that we have not."""
    return drain_page(fleet, cursor or "", limit)


@router.post("/drains/reset", dependencies=[Depends(operators_only)])
def reset_drains(fleet: TheFleet, bearer: TheBearer, remark: Remark = NO_REMARK) -> DrainPage:
    """Let draining go on with a whole budget. Nodes that are drained already no longer count."""
    reset_budget(fleet, audit.actor_of(remark.by, bearer.label))
    return list_drains(fleet)
