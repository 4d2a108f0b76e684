"""Who is asking, and whether they may. What never waits is async, to spare it a thread."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from preflight_server.http.errors import unknown_token
from preflight_server.http.middleware import Door
from preflight_server.http.routing import Name
from preflight_server.ingest.fleet import Fleet
from preflight_server.store.tokens import Bearer


def door_of(request: Request) -> Door:
    door: Door = request.app.state.door
    return door


def identify(request: Request, token: str | None) -> Bearer | None:
    return door_of(request).identify(token)


async def _fleet(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


async def _recognised(
    request: Request, _for_openapi: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Bearer:
    bearer: Bearer | None = request.state.visit.bearer
    if bearer is None:
        raise unknown_token("authorization" in request.headers)
    return bearer


# Its token may have been revoked, which the route must find out for itself.
Unconfirmed = Annotated[Bearer, Depends(_recognised)]


def _confirmed(request: Request, bearer: Unconfirmed) -> Bearer:
    door_of(request).confirm(bearer)
    return bearer


TheFleet = Annotated[Fleet, Depends(_fleet)]
TheBearer = Annotated[Bearer, Depends(_confirmed)]


async def readers_only(bearer: TheBearer) -> None:
    if not bearer.may_read:
        raise HTTPException(403, "an agent's token may only report; use a reader's token")


async def testers_only(bearer: TheBearer) -> None:
    if bearer.role not in ("tester", "operator"):
        raise HTTPException(403, "this needs a tester's or an operator's token")


async def operators_only(bearer: TheBearer) -> None:
    if bearer.role != "operator":
        raise HTTPException(403, "this needs an operator's token")


async def own_node_or_readers(name: Name, bearer: TheBearer) -> None:
    if not bearer.may_read:
        await own_node_only(name, bearer)


async def own_node_only(name: Name, bearer: TheBearer) -> None:
    if not bearer.may_report_for(name):
        raise HTTPException(403, f"name: this {bearer.role} token may not act for {name}")
