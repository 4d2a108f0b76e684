"""The cache and the queues of token reviews, with a stand-in for the API server."""

import asyncio
import threading

import pytest
from fastapi import HTTPException

from preflight.scheduler.protocol import TokenRefusedError
from preflight_server.http import pod_tokens


class Reviewer:
    """Takes a token for its node's name. It hangs on some, until `answers` is set."""

    def __init__(self):
        self.reviewed, self.hangs_on, self.answers = [], set(), threading.Event()

    def read_expiry(self, token):
        return 3600

    def review(self, token):
        self.reviewed.append(token)
        if token in self.hangs_on:
            self.answers.wait(60)
        if token.startswith("forged"):
            raise TokenRefusedError("no")
        return token


class Rig:
    def __init__(self):
        self.reviewer, self.now = Reviewer(), 0
        self.tokens = pod_tokens.PodTokens(self.reviewer, lambda: self.now)

    async def status(self, token, address="proxy"):
        try:
            assert (await self.tokens.identify(token, address)).nodes == {token}
        except HTTPException as error:
            return error.status_code
        return 200

    def statuses(self, *tokens):
        async def together():
            return await asyncio.gather(*map(self.status, tokens))

        return asyncio.run(together())


@pytest.fixture
def rig():
    yield (rig := Rig())
    rig.reviewer.answers.set()


def test_a_token_is_reviewed_about_every_ten_minutes(rig):
    for rig.now, reviews in (0, 1), (470, 1), (730, 2), (1200, 2):
        assert (rig.statuses("n001"), len(rig.reviewer.reviewed)) == ([200], reviews)


def test_a_full_cache_drops_the_oldest_token(rig, monkeypatch):
    monkeypatch.setattr(pod_tokens, "MAX_CACHED", 2)
    for token in "a", "b", "c", "b", "a":
        rig.statuses(token)
    assert rig.reviewer.reviewed == ["a", "b", "c", "a"]


def test_a_fleet_gets_in_from_an_address_that_has_sent_a_forged_token(rig):
    assert rig.statuses("forged") == [401]
    assert set(rig.statuses(*(f"n{number}" for number in range(200)))) == {200}


def test_forged_tokens_hold_up_neither_other_addresses_nor_known_tokens(rig):
    assert rig.statuses("n001", "forged") == [200, 401]
    rig.now, rig.reviewer.hangs_on = 730, {"forged again"}
    assert rig.statuses("forged") == [401]

    async def during_flood():
        flood = [asyncio.create_task(rig.status("forged again")) for _ in range(100)]
        await asyncio.sleep(0)
        statuses = await rig.status("n001"), await rig.status("n002", "its own")
        return statuses, any(task.done() for task in flood)

    assert asyncio.run(during_flood()) == ((200, 200), False)
    assert rig.reviewer.reviewed.count("n001") == 2
    assert rig.reviewer.reviewed.count("forged again") <= 1


def test_a_hung_api_server_stops_only_new_tokens(rig, monkeypatch):
    rig.statuses("known")
    monkeypatch.setattr(pod_tokens, "REVIEW_SECONDS", 0.05)
    rig.now, rig.reviewer.hangs_on = 730, {"known", "new"}
    assert rig.statuses("known", *["new"] * 20) == [200] + [503] * 20
    assert len(rig.reviewer.reviewed) <= 1 + pod_tokens.REVIEW_THREADS
