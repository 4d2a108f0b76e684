"""The drain budget, the list of drained nodes, and the audit log."""

from typing import Annotated, NamedTuple

from fastapi import Depends, Query
from pydantic import AwareDatetime

from preflight.model.api import AuditKind, AuditPage, DrainPage, Enforcement
from preflight_server.draining.decisions import is_budget_tripped
from preflight_server.draining.overview import load_drain_page, load_enforcement, reset_budget
from preflight_server.draining.reconciler import load_scheduler_error
from preflight_server.features.nodes import PART, resolve_names
from preflight_server.features.operator_actions import NO_REMARK, Remark
from preflight_server.http.auth import BearerDep, FleetDep, operators_only, readers_only
from preflight_server.http.openapi import DRAIN, ENFORCING, REASON, TIME
from preflight_server.http.routing import (
    FeatureRouter,
    OptionalNodeName,
    PageCursor,
    PageLimit,
    Tag,
)
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import audit, node_status

NO_LIMIT = 2**30

DRAINS = Tag(90, "Drains", "The drain budget, drained nodes and the audit log.")
router = FeatureRouter(DRAINS)


class Notices(NamedTuple):
    """The notices at the top of every page: the mode, what stops drains, and simulated nodes."""

    enforcement: Enforcement
    is_budget_tripped: bool
    scheduler_error: str | None
    nodes: int
    simulated_nodes: int


@router.get("/drains", dependencies=[Depends(readers_only)])
def list_drains(
    fleet: FleetDep, limit: PageLimit = 500, cursor: OptionalNodeName = None
) -> DrainPage:
    """Return the drain budget, and the drained and faulty nodes with what each one needs."""
    return load_drain_page(fleet, cursor or "", limit)


@router.post("/drains/reset", dependencies=[Depends(operators_only)])
def reset_drains(fleet: FleetDep, bearer: BearerDep, remark: Remark = NO_REMARK) -> DrainPage:
    """Reset the drain budget, so that draining resumes. Nodes already drained no longer count."""
    reset_budget(fleet, audit.format_actor(remark.by, bearer.label))
    return list_drains(fleet)


@router.get("/audit", dependencies=[Depends(readers_only)])
def list_audit(
    fleet: FleetDep,
    node: Annotated[str | None, Query(description="A node's name, or a host list.")] = None,
    limit: PageLimit = 100,
    cursor: PageCursor = None,
    kind: AuditKind | None = None,
    since: AwareDatetime | None = None,
) -> AuditPage:
    """List changes of state, drains, alerts and operators' actions, newest first."""
    names = None if node is None else resolve_names(fleet, node, "node")
    start = since.timestamp() if since else None
    with fleet.database.read() as connection:
        return audit.load_page(connection, names, limit, cursor, kind, start)


def load_work_list(fleet: Fleet) -> DrainPage:
    """Return the drain budget and all of the listed nodes, by action and then oldest first."""
    return load_drain_page(fleet, "", NO_LIMIT).as_work_list()


def load_notices(fleet: Fleet) -> Notices:
    """Return the notices for the top of a page."""
    with fleet.database.read() as connection:
        return Notices(
            load_enforcement(connection, fleet.settings),
            is_budget_tripped(connection),
            load_scheduler_error(fleet, connection),
            *node_status.count_simulated(connection),
        )


_BUDGET = {
    "tripped_at": None,
    "cause": None,
    "window_seconds": 600,
    "in_window": 1,
    "window_limit": 2,
    "in_all": 1,
    "total_limit": 6,
}
_TO_DO = {"action": "inspect", "parts": [PART]}
_DRAINED = {"id": 41, "time": TIME, "kind": "drained", "node": "n007", "actor": "server"}
router.examples = {
    DrainPage: ENFORCING
    | {"slurm_trouble": None, "budget": _BUDGET, "drains": [DRAIN | _TO_DO], "next": None},
    AuditPage: {"audit": [_DRAINED | {"message": f"pf:{REASON}", "action": "inspect"}], "next": 41},
}
