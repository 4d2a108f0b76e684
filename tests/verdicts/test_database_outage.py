"""A server that cannot write to its database gives no verdicts until it can."""

import os
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import event

from preflight_server.store import uptime_clock
from tests.support.disks import database_on_small_disk
from tests.support.processes import wait_for
from tests.support.reports import finding, report_json
from tests.support.server import Server

STATE_PATHS = (
    "/healthz",
    "/api/v1/admission?nodes=n001",
    "/api/v1/nodes",
    "/api/v1/selection?count=1",
    "/",
)
SILENT_AFTER = 60
SETTINGS = {"silent_after": SILENT_AFTER, "rate_limit": 0, "anyone_may_read": True}


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr("preflight_server.app.TASK_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("preflight_server.tasks.leadership.LONGEST_GRACE_SECONDS", 0.2)


def post_large_report(server):
    noise = [finding("pass", component=str(n), message=os.urandom(900).hex()) for n in range(200)]
    return server.operator.post("/api/v1/reports", json=report_json(findings=noise)).status_code


def status_codes(*servers):
    return {server.operator.get(path).status_code for server in servers for path in STATE_PATHS}


def assert_outage_and_recovery(servers, repair):
    wait_for(lambda: status_codes(*servers) == {503}, "every answer to be refused")
    for server in servers:
        assert "preflight_database_writable 0" in server.operator.get("/metrics").text
        for _ in range(SILENT_AFTER // 5 + 1):  # in steps that a running clock would count
            server.set_date_ahead(5)
            time.sleep(0.05)
    assert status_codes(*servers) == {503}
    repair()
    wait_for(lambda: status_codes(*servers) == {200}, "recovery, with no report to prompt it")
    assert {server.state() for server in servers} == {"healthy"}


@pytest.mark.parametrize("pragma", ["query_only = 1", "max_page_count = 1"])
@pytest.mark.slow
def test_a_server_that_cannot_store_reports_answers_503_until_it_can(
    tmp_path, short_intervals, pragma
):
    """`max_page_count` lets small writes through. Only the follower is sent reports."""
    setting = "query_only = 0"
    with (
        Server(tmp_path, **SETTINGS) as leader,
        Server(tmp_path, **SETTINGS) as follower,
    ):
        follower.post(findings=[finding("pass")])

        def configure(connection, *_):
            connection.executescript(f"PRAGMA {setting}")

        def repair():
            nonlocal setting
            setting = "query_only = 0; PRAGMA max_page_count = 1000000"

        setting = pragma
        for server in (leader, follower):
            event.listen(server.database.engine, "checkout", configure)
        assert post_large_report(follower) == 503
        assert_outage_and_recovery([leader, follower], repair)


@pytest.mark.slow
def test_a_write_lock_that_is_never_free_is_an_outage(tmp_path, short_intervals, monkeypatch):
    monkeypatch.setattr(uptime_clock, "LONGEST_COUNTED_GAP", 0.5)
    with (
        Server(tmp_path, **SETTINGS) as server,
        closing(sqlite3.connect(tmp_path / "server.db", timeout=10)) as other,
    ):
        server.post(findings=[finding("pass")])
        other.execute("BEGIN IMMEDIATE")
        assert_outage_and_recovery([server], other.rollback)


@pytest.mark.slow
def test_a_full_disk_is_an_outage(tmp_path, db, short_intervals, request):
    with ExitStack() as stack:
        _, fill = stack.enter_context(database_on_small_disk(tmp_path, db, request))
        leader, follower = (stack.enter_context(Server(tmp_path, **SETTINGS)) for _ in range(2))
        follower.post(findings=[finding("pass")])
        filler = fill()
        wait_for(lambda: post_large_report(follower) == 503, "the disk to take no more")
        assert_outage_and_recovery([leader, follower], filler.unlink)
