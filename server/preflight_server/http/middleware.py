"""What every request passes before its body is read: a token, a rate and a size."""

import asyncio
import math
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security.utils import get_authorization_scheme_param
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preflight_server.http.errors import REFUSED, refusal_for, unknown_token
from preflight_server.ingest.fleet import Fleet
from preflight_server.store.database import UnavailableError
from preflight_server.store.tokens import Bearer, digest_of, find_bearer, still_valid
from preflight_server.tasks.heartbeat import Heartbeat
from preflight_server.tasks.leadership import Leadership

# MERGED: Limits how often each caller may ask. A token bucket, kept as the time when it is full
# again.


BURST_SECONDS = 10
BYTES_PER_REQUEST = 64 << 10  # a large body counts as several
SWEEP_SECONDS = 30


class RateLimit:
    """A rate of 0 is no limit."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._full_at: dict[Hashable, float] = {}
        self._sweep_at, self._lock = 0.0, threading.Lock()

    def spend(self, caller: Hashable, body_bytes: int = 0) -> None:
        with self._lock:
            now = time.monotonic()
            if now > self._sweep_at:
                self._full_at = {key: at for key, at in self._full_at.items() if at > now}
                self._sweep_at = now + SWEEP_SECONDS
            full_at = max(self._full_at.get(caller, now), now)
            if (wait := full_at - now - BURST_SECONDS) > 0:
                raise HTTPException(
                    429,
                    f"rate: more than {self._per_second:g} requests a second (see rate_limit)",
                    {"Retry-After": str(math.ceil(wait))},
                )
            self._full_at[caller] = full_at + self._cost(body_bytes)

    def refund(self, caller: Hashable, body_bytes: int = 0) -> None:
        with self._lock:
            if caller in self._full_at:
                self._full_at[caller] -= self._cost(body_bytes)

    def _cost(self, body_bytes: int) -> float:
        return (1 + body_bytes // BYTES_PER_REQUEST) / self._per_second if self._per_second else 0


MAX_BODY_MIB = 4
BODY_SECONDS = 60
LOOKUPS_AT_ONCE = 8  # so that a flood of wrong tokens leaves threads for the right ones
GUARDED = ("/api/", "/metrics")
SERVED_WHILE_UNWRITABLE = ("/metrics", "/api/v1/reports")  # neither gives a stale state
ANYONE = Bearer("reader")


@dataclass
class Visit:
    bearer: Bearer | None
    address: str
    body_bytes: int  # as declared
    body_limit_mib: int = MAX_BODY_MIB

    @property
    def caller(self) -> tuple[str | None, str]:
        return self.bearer.digest if self.bearer else None, self.address


class Door:
    def __init__(
        self, fleet: Fleet, leadership: Leadership, heartbeat: Heartbeat, anyone_may_read: bool
    ) -> None:
        self._database, self._leadership, self._heartbeat = fleet.database, leadership, heartbeat
        self._stranger = ANYONE if anyone_may_read else None
        self._rate_limit = RateLimit(fleet.settings.rate_limit)
        # What a token is for never changes. Whether it still holds is asked at each use.
        self._known: dict[str, Bearer] = {}
        self._lookups = asyncio.Semaphore(LOOKUPS_AT_ONCE)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            request = Request(scope)
            try:
                visit = request.state.visit = await self._admit(request)
            except REFUSED as error:
                return await refusal_for(request, error)(scope, receive, send)
            return await app(scope, _bounded(receive, visit), send)

        return guarded

    def identify(self, token: str | None) -> Bearer | None:
        if token is None:
            return self._stranger
        with self._database.read() as connection:
            return find_bearer(connection, token)

    def confirm(self, bearer: Bearer) -> None:
        if bearer is not ANYONE:
            with self._database.read() as connection:
                if not still_valid(connection, [bearer.digest]):
                    raise self.turn_away(bearer)

    def turn_away(self, revoked: Bearer) -> HTTPException:
        self._known.pop(revoked.digest, None)
        return unknown_token()

    def charge_to(self, node: str, visit: Visit) -> None:
        """A report counts against its node, so that one token and one proxy can serve a fleet."""
        self._rate_limit.spend(node, visit.body_bytes)
        self._rate_limit.refund(visit.caller, visit.body_bytes)

    async def _admit(self, request: Request) -> Visit:
        if self._leadership.discord:
            raise UnavailableError("this server is out of step with the others; see its log")
        scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
        has_token, path = scheme.lower() == "bearer" and bool(token), request.scope["path"]
        visit = Visit(
            bearer=await self._recognise(token) if has_token else self._stranger,
            address=request.client.host if request.client else "",
            body_bytes=int(request.headers.get("content-length", 0)),
        )
        if path != "/healthz":  # or a flood could have a load balancer drop a healthy server
            self._rate_limit.spend(visit.caller, min(visit.body_bytes, MAX_BODY_MIB << 20))
        if visit.bearer is None and path.startswith(GUARDED):
            raise unknown_token(has_token)
        if not self._heartbeat.is_writable and path not in SERVED_WHILE_UNWRITABLE:
            raise UnavailableError(
                "the server cannot write to its database, so node states are out of date; "
                "see its log, and check the database's disk"
            )
        return visit

    async def _recognise(self, token: str) -> Bearer | None:
        digest = digest_of(token)
        bearer = self._known.get(digest)
        if bearer is None:
            async with self._lookups:
                bearer = await run_in_threadpool(self.identify, token)
        if bearer:
            self._known[digest] = bearer
        return bearer


def _bounded(receive: Receive, visit: Visit) -> Receive:
    received, is_whole, deadline = 0, False, time.monotonic() + BODY_SECONDS

    def check(size: int) -> None:
        if size > visit.body_limit_mib << 20:
            raise HTTPException(413, f"body: larger than the limit of {visit.body_limit_mib} MiB")

    async def bounded() -> Message:
        nonlocal received, is_whole
        if is_whole:
            return await receive()  # a response is listening for the caller to hang up
        check(visit.body_bytes)
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise HTTPException(408, f"body: not all here after {BODY_SECONDS} s") from None
        received += len(message.get("body", b""))
        is_whole = not message.get("more_body")
        check(received)
        return message

    return bounded
