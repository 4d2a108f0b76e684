"""Route dependencies that identify the caller and check its role.

Those that never block are async, so that FastAPI does not use a thread for them.
"""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from preflight_server.http.errors import unknown_token_error
from preflight_server.http.middleware import AuthMiddleware
from preflight_server.http.routing import NodeNameParam
from preflight_server.ingest.fleet import Fleet
from preflight_server.store.tokens import Bearer


def get_auth(request: Request) -> AuthMiddleware:
    """Return the application's auth middleware."""
    middleware: AuthMiddleware = request.app.state.auth
    return middleware


def identify(request: Request, token: str | None) -> Bearer | None:
    """Return the role and nodes of a token, or None if the token is unknown."""
    return get_auth(request).identify(token)


async def _get_fleet(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


async def _cached_bearer(
    request: Request, _for_openapi: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Bearer:
    bearer: Bearer | None = request.state.caller.bearer
    if bearer is None:
        raise unknown_token_error("authorization" in request.headers)
    return bearer


# A caller whose token may have been revoked since it was cached. The route must check that.
CachedBearer = Annotated[Bearer, Depends(_cached_bearer)]


def _confirmed_bearer(request: Request, bearer: CachedBearer) -> Bearer:
    get_auth(request).confirm(bearer)
    return bearer


FleetDep = Annotated[Fleet, Depends(_get_fleet)]
BearerDep = Annotated[Bearer, Depends(_confirmed_bearer)]


async def readers_only(bearer: BearerDep) -> None:
    """Reject an agent's token."""
    if not bearer.may_read:
        raise HTTPException(403, "an agent's token may only report; use a reader's token")


async def testers_only(bearer: BearerDep) -> None:
    """Require a tester's or an operator's token."""
    if bearer.role not in ("tester", "operator"):
        raise HTTPException(403, "this request needs a tester's or an operator's token")


async def operators_only(bearer: BearerDep) -> None:
    """Require an operator's token."""
    if bearer.role != "operator":
        raise HTTPException(403, "this request needs an operator's token")


async def own_node_or_readers(name: NodeNameParam, bearer: BearerDep) -> None:
    """Require a token that may read, or the token of this node's agent."""
    if not bearer.may_read:
        await own_node_only(name, bearer)


async def own_node_only(name: NodeNameParam, bearer: BearerDep) -> None:
    """Require a token that may report for this node."""
    if not bearer.may_report_for(name):
        raise HTTPException(403, f"name: this {bearer.role} token may not act for {name}")
