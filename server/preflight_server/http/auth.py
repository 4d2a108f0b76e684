"""Checks each request's token, rate and size before its body is read, and then the caller's role.

The middleware does the first, and route dependencies the second. Those that never block are async,
so that FastAPI does not use a thread for them.
"""

import asyncio
import math
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preflight.scheduler.factory import token_reviewer_for
from preflight_server.http.errors import EXPECTED_ERRORS, error_response, unknown_token_error
from preflight_server.http.pod_tokens import JWT, REVIEW_SECONDS, PodTokens
from preflight_server.http.routing import NodeNameParam
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import UnavailableError
from preflight_server.store.tokens import (
    Bearer,
    filter_valid,
    find_bearer,
    load_bearers,
    token_digest,
)
from preflight_server.tasks.leadership import Leadership, WriteMonitor

BURST_SECONDS = 10
BYTES_PER_REQUEST = 64 << 10  # a large body counts as several
SWEEP_SECONDS = 30

MAX_BODY_MIB = 4
BODY_SECONDS = 60
MAX_TOKEN_LOOKUPS = 8  # so that a flood of wrong tokens leaves threads for the right ones
TOKEN_PATHS = ("/api/", "/metrics")
SERVED_WHILE_UNWRITABLE = ("/metrics", "/api/v1/reports", "/api/v1/heartbeats")  # no stale state
ANYONE = Bearer("reader", is_stored=False)


class RateLimit:
    """A token bucket for each caller, stored as the time at which it is full again."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second  # 0 means no limit
        self._full_at: dict[Hashable, float] = {}
        self._sweep_at, self._lock = 0.0, threading.Lock()

    def spend(self, rate_key: Hashable, body_bytes: int = 0) -> None:
        """Charge a caller for one request, or raise a 429 error if its bucket is empty."""
        with self._lock:
            now = time.monotonic()
            if now > self._sweep_at:
                self._full_at = {key: at for key, at in self._full_at.items() if at > now}
                self._sweep_at = now + SWEEP_SECONDS
            full_at = max(self._full_at.get(rate_key, now), now)
            if (wait := full_at - now - BURST_SECONDS) > 0:
                detail = f"rate: more than {self._per_second:g} requests a second (see rate_limit)"
                raise HTTPException(429, detail, {"Retry-After": str(math.ceil(wait))})
            self._full_at[rate_key] = full_at + self._cost(body_bytes)

    def refund(self, rate_key: Hashable, body_bytes: int = 0) -> None:
        """Undo the charge for one request."""
        with self._lock:
            if rate_key in self._full_at:
                self._full_at[rate_key] -= self._cost(body_bytes)

    def _cost(self, body_bytes: int) -> float:
        return (1 + body_bytes // BYTES_PER_REQUEST) / self._per_second if self._per_second else 0


@dataclass
class Caller:
    """Who sent a request, and how large its body is and may be."""

    bearer: Bearer | None
    address: str
    body_bytes: int  # according to Content-Length
    body_limit_mib: int = MAX_BODY_MIB

    @property
    def rate_key(self) -> tuple[str | None, str]:
        return self.bearer.digest if self.bearer else None, self.address


class AuthMiddleware:
    """Identifies each request's caller, and rejects the requests that must not be served."""

    def __init__(
        self,
        fleet: Fleet,
        leadership: Leadership,
        write_monitor: WriteMonitor,
        anyone_may_read: bool,
    ) -> None:
        self._database = fleet.database
        self._leadership, self._write_monitor = leadership, write_monitor
        self._anonymous = ANYONE if anyone_may_read else None
        self._rate_limit = RateLimit(fleet.settings.rate_limit)
        # A token's role and nodes never change. Whether it is revoked is checked at each use.
        with fleet.database.read() as connection:  # after a restart, every agent calls at once
            self._bearers = load_bearers(connection)
        self._lookups = asyncio.Semaphore(MAX_TOKEN_LOOKUPS)
        reviewer = token_reviewer_for(fleet.settings, REVIEW_SECONDS)
        self._pod_tokens = PodTokens(reviewer, fleet.clock) if reviewer else None

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Wrap an application so that every request is checked first."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            request = Request(scope)
            try:
                caller = request.state.caller = await self._check(request)
            except EXPECTED_ERRORS as error:
                return await error_response(request, error)(scope, receive, send)
            return await app(scope, _limit_body(receive, caller), send)

        return guarded

    def identify(self, token: str | None) -> Bearer | None:
        """Look up a stored token. With no token, return the anonymous reader if there is one."""
        if token is None:
            return self._anonymous
        with self._database.read() as connection:
            return find_bearer(connection, token)

    def confirm(self, bearer: Bearer) -> None:
        """Raise a 401 error if the caller's token has been revoked."""
        if bearer.is_stored:
            with self._database.read() as connection:
                if not filter_valid(connection, [bearer.digest]):
                    raise self.reject_revoked(bearer)

    def reject_revoked(self, revoked: Bearer) -> HTTPException:
        """Drop a revoked token from the cache, and return the 401 error to raise."""
        self._bearers.pop(revoked.digest, None)
        return unknown_token_error()

    def charge_node(self, node: str, caller: Caller) -> None:
        """Move a request's rate charge from its caller to a node.

        One token and one proxy can then send the reports of a whole fleet.
        """
        self._rate_limit.spend(node, caller.body_bytes)
        self._rate_limit.refund(caller.rate_key, caller.body_bytes)

    async def _check(self, request: Request) -> Caller:
        if self._leadership.conflict:
            raise UnavailableError(
                "this server's settings or version differ from the other servers'; see its log"
            )
        scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
        has_token, path = scheme.lower() == "bearer" and bool(token), request.scope["path"]
        address = request.client.host if request.client else ""
        caller = Caller(
            bearer=await self._look_up(token, path, address) if has_token else self._anonymous,
            address=address,
            body_bytes=int(request.headers.get("content-length", 0)),
        )
        if path != "/healthz":  # or a flood could have a load balancer drop a healthy server
            self._rate_limit.spend(caller.rate_key, min(caller.body_bytes, MAX_BODY_MIB << 20))
        if caller.bearer is None and path.startswith(TOKEN_PATHS):
            raise unknown_token_error(has_token)
        if not self._write_monitor.is_writable and path not in SERVED_WHILE_UNWRITABLE:
            raise UnavailableError(
                "the server cannot write to its database, so node states are out of date; "
                "see its log, and check the database's disk"
            )
        return caller

    async def _look_up(self, token: str, path: str, address: str) -> Bearer | None:
        # Not for pages: a single sign-on proxy may add a JWT of its own to their requests.
        if self._pod_tokens and path.startswith(TOKEN_PATHS) and JWT.fullmatch(token):
            return await self._pod_tokens.identify(token, address)
        if (bearer := self._bearers.get(token_digest(token))) is None:
            async with self._lookups:
                if bearer := await run_in_threadpool(self.identify, token):
                    self._bearers[bearer.digest] = bearer
        return bearer


def _limit_body(receive: Receive, caller: Caller) -> Receive:
    """Wrap `receive` so that it rejects a body that is too large or too slow."""
    received, is_complete, deadline = 0, False, time.monotonic() + BODY_SECONDS

    def check(size: int) -> None:
        if size > caller.body_limit_mib << 20:
            raise HTTPException(413, f"body: larger than the limit of {caller.body_limit_mib} MiB")

    async def receive_limited() -> Message:
        nonlocal received, is_complete
        if is_complete:
            return await receive()  # a response is listening for the caller to hang up
        check(caller.body_bytes)
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise HTTPException(408, f"body: still incomplete after {BODY_SECONDS} s") from None
        received += len(message.get("body", b""))
        is_complete = not message.get("more_body")
        check(received)
        return message

    return receive_limited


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


def _confirmed_bearer(
    request: Request, _for_openapi: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Bearer:
    bearer: Bearer | None = request.state.caller.bearer
    if bearer is None:
        raise unknown_token_error("authorization" in request.headers)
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
