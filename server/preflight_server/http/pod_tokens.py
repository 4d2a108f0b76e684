"""Identifies agents by the tokens that Kubernetes gives to their pods, and caches the reviews.

Only a refusal ends a token early, so an outage of the API server stops no agent that is known.

Anyone can send a forged token, and only a review tells it from a real one. So an address that has
lately had one refused must use a slow queue, which spares both the API server and other addresses.
It is not shut out, since a whole fleet may be behind one proxy.
"""

import asyncio
import logging
import random
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from fastapi import HTTPException

from preflight.scheduler.protocol import SchedulerError, TokenRefusedError, TokenReviewer
from preflight_server.store.tokens import Bearer, token_digest

JWT = re.compile(r"eyJ[\w-]{1,1024}\.[\w-]{1,8192}\.[\w-]{1,2048}", re.ASCII)

REVIEW_SECONDS = 5  # with the wait in the queue. Well within an agent's own timeout
REVIEW_AFTER_SECONDS = 480, 720  # a range, so that a fleet's reviews spread out
RETRY_AFTER_SECONDS = 120  # for a known token, so that few requests wait for a hung API server
REVIEW_THREADS = 4
SLOW_QUEUE_SECONDS = 60  # how long an address must use it after a refusal
SLOW_QUEUE_PAUSE_SECONDS = 0.1  # after each refusal
MAX_CACHED = 30_000  # a node has two valid tokens after each rotation
LOG_SECONDS = 60

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class _Accepted:
    """A token that has passed review."""

    bearer: Bearer
    review_at: float


class PodTokens:
    """The tokens that have passed review, by their digests. Use it only from the event loop."""

    def __init__(self, reviewer: TokenReviewer, clock: Callable[[], float]) -> None:
        self._reviewer, self._clock = reviewer, clock
        self._accepted, self._slow_addresses = _Cache[_Accepted](clock), _Cache[bool](clock)
        self._queue = ThreadPoolExecutor(REVIEW_THREADS, "review")
        self._slow_queue = ThreadPoolExecutor(1, "slow-review")
        self._log_at = 0.0

    async def identify(self, token: str, address: str) -> Bearer:
        """Return a token's agent. Raise a 401 error if it is refused, or 503 if we cannot tell."""
        known = self._accepted.get(digest := token_digest(token))
        if known and self._clock() < known.review_at:
            return known.bearer
        try:
            expires_at = self._reviewer.read_expiry(token)
            node = await self._review(token, address, is_known=bool(known))
        except TokenRefusedError as error:
            self._accepted.remove(digest)
            raise HTTPException(401, str(error), {"WWW-Authenticate": "Bearer"}) from None
        except (SchedulerError, asyncio.TimeoutError) as error:
            self._log_failure(str(error) or f"no review within {REVIEW_SECONDS} s, for {address}")
            if known := self._accepted.get(digest):
                known.review_at = self._clock() + RETRY_AFTER_SECONDS
                return known.bearer
            detail = "the server cannot have this token reviewed by Kubernetes now; see its log"
            raise HTTPException(503, detail, {"Retry-After": "5"}) from None
        bearer = Bearer("agent", frozenset({node}), digest, is_stored=False)
        review_at = self._clock() + random.uniform(*REVIEW_AFTER_SECONDS)
        self._accepted.put(digest, _Accepted(bearer, review_at), expires_at)
        return bearer

    async def _review(self, token: str, address: str, is_known: bool) -> str:
        """Return a token's node. A review that is still queued at the deadline never starts."""
        if self._slow_addresses.get(address) and not is_known:
            review = self._slow_queue.submit(self._review_slowly, token)
        else:
            review = self._queue.submit(self._reviewer.review, token)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(review), REVIEW_SECONDS)
        except TokenRefusedError:
            self._slow_addresses.put(address, True, self._clock() + SLOW_QUEUE_SECONDS)
            raise

    def _review_slowly(self, token: str) -> str:
        try:
            return self._reviewer.review(token)
        except TokenRefusedError:
            time.sleep(SLOW_QUEUE_PAUSE_SECONDS)
            raise

    def _log_failure(self, cause: str) -> None:
        if time.monotonic() >= self._log_at:
            log.error("cannot review agents' tokens, so new ones must wait: %s", cause)
            self._log_at = time.monotonic() + LOG_SECONDS


class _Cache(Generic[T]):
    """Values that expire. Beyond `MAX_CACHED`, the one that was put longest ago is dropped."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._entries = clock, OrderedDict[str, tuple[T, float]]()

    def get(self, key: str) -> T | None:
        value, expires_at = self._entries.get(key, (None, 0))
        return value if self._clock() < expires_at else None

    def put(self, key: str, value: T, expires_at: float) -> None:
        self.remove(key)
        self._entries[key] = value, expires_at
        if len(self._entries) > MAX_CACHED:
            self._entries.popitem(last=False)

    def remove(self, key: str) -> None:
        self._entries.pop(key, None)
