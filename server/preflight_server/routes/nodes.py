from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.responses import JSONResponse

from preflight import hostlist
from preflight.api import HistoryPage, MatchedNames, NodeDetail, NodePage
from preflight.errors import PreflightError
from preflight.model import Record
from preflight_server.draining.overview import is_tripped
from preflight_server.routes.parameters import AnyName, HostList, Limit, Name, Position, names_in
from preflight_server.store import history
from preflight_server.web.access import TheFleet, readers_only
from preflight_server.web.bodies import JsonRoute

router = APIRouter(route_class=JsonRoute, dependencies=[Depends(readers_only)])


class TypedNames(Record):
    nodes: HostList


@router.post("/hostlist")
def match_names(fleet: TheFleet, typed: TypedNames) -> MatchedNames:
    """The nodes that a host list means, as people type one: `n001-n003`, `N002`, `n002.example`."""
    try:
        matched = hostlist.match(names_in(typed.nodes), fleet.every_name())
    except PreflightError as error:
        raise HTTPException(422, f"nodes: {error}") from error
    return MatchedNames(nodes=matched.nodes, unknown=matched.unknown)


@router.get("/nodes")
def list_nodes(fleet: TheFleet, limit: Limit = 500, cursor: AnyName = None) -> NodePage:
    """Every node that has reported, is blocked or is in Slurm, by name. Not retired ones."""
    names = fleet.names(after=cursor or "", limit=limit + 1)
    following = names[limit - 1] if names[limit:] else None
    return NodePage(
        mode=fleet.settings.mode,
        budget_tripped=is_tripped(fleet),
        nodes=list(fleet.details(names[:limit])),
        next=following,
    )


@router.get("/nodes/{name}")
def get_node(fleet: TheFleet, name: Name) -> NodeDetail:
    """One node's state and the evidence for it. A node never seen is `unknown`."""
    return fleet.detail(name)


@router.get("/nodes/{name}/history", response_model=HistoryPage)
def get_history(
    fleet: TheFleet, name: Name, limit: Limit = 50, cursor: Position = None
) -> Response:
    """The node's reports, the last to arrive first."""
    with fleet.database.read() as connection:
        page = history.page(connection, name, limit, before=cursor)
    # Reports as `check --json` prints them, whichever defaults their senders left out.
    return JSONResponse(page.model_dump(mode="json", exclude_none=True) | {"next": page.next})
