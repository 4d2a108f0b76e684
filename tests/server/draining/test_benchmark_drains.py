"""The drain that makes time for a benchmark between two jobs."""

import pytest

from preflight.model.api import DrainPermissionRequest, SlurmNodeState
from preflight_server.draining.decisions import decide_drain_request
from preflight_server.features.nodes import node_detail
from preflight_server.store import audit, singletons
from tests.support.reports import busbw, report

ASKING = {"wants_benchmark_drain": True}
DAY = 86400


def ask(site, *names):
    for name in names:
        site.post(name, "pass", agent=ASKING)


def finish(site, name, gbs=318):
    site.post(name, measurements=[busbw(gbs)], agent={})


def test_the_node_stays_healthy_and_returns_once_its_result_has_been_compared(start_cluster):
    site = start_cluster()
    assert site.ask_permission("n001", "pass", agent=ASKING).reason.startswith(
        "pf:held for a bench"
    )
    assert list(site.wait(1)) == ["n001"]
    node = node_detail(site.fleet, "n001")
    assert (node.state, node.admit, node.problems, node.drain.status) == (
        "healthy",
        True,
        [],
        "held",
    )
    finish(site, "n001")
    assert list(site.wait(5)) == ["n001"]
    assert site.wait(15) == {}
    assert (len(site.audit("benchmark")), site.audit("drained"), site.audit("returned")) == (
        2,
        [],
        [],
    )


def test_the_webhook_is_not_told(start_cluster):
    site = start_cluster()
    with site.database.write() as connection:
        cursor = audit.WebhookCursor(position=audit.last_position(connection))
        singletons.save(connection, audit.WEBHOOK_CURSOR_KEY, cursor)
    ask(site, "n001")
    site.post("n002", "fail")
    assert len(site.wait()) == 2
    with site.database.read() as connection:
        assert {entry.node for entry in audit.load_unsent(connection, 100)} == {"n002"}


@pytest.mark.parametrize(
    ("settings", "is_permitted"),
    [({}, True), ({"mode": "observe"}, False), ({"observe": ["gate.benchmark"]}, False)],
)
def test_only_a_node_that_is_due_may_ask_and_only_in_enforce_mode(
    start_cluster, settings, is_permitted
):
    site = start_cluster(**settings)
    assert site.post("n001", "pass").may_drain_for_benchmark == is_permitted
    finish(site, "n001")
    site.wait(3 * DAY)
    assert not site.post("n001", "pass").may_drain_for_benchmark
    assert not site.ask_permission("n001", "pass", agent=ASKING).granted
    site.wait(DAY)
    assert site.post("n001", "pass").may_drain_for_benchmark == is_permitted
    assert site.ask_permission("n001", "pass", agent=ASKING).granted == is_permitted


def test_nodes_take_turns_within_the_budget_and_leave_its_room_to_a_leak(start_cluster):
    site = start_cluster(size=40)
    ask(site, *site.names[:5])
    assert list(site.wait()) == ["n001", "n002"]
    assert [drain.node for drain in site.page.drains] == ["n001", "n002"]
    finish(site, "n001")
    assert list(site.wait()) == ["n002", "n003"]
    site.post("n040", "pass", agent={"hold": "VRAM"})
    assert list(site.wait()) == ["n002", "n003", "n040"]
    finish(site, "n002")
    assert list(site.wait()) == ["n003", "n040"]
    assert site.page.budget.tripped_at is None


def test_a_node_that_a_job_has_reached_first_is_not_drained(start_cluster):
    site = start_cluster()
    ask(site, "n001")
    site.slurm.occupy("n001")
    assert site.wait() == {}


def test_a_result_that_never_comes_keeps_jobs_away_for_ten_minutes_a_day(start_cluster):
    site = start_cluster()
    ask(site, "n001")
    assert site.wait()
    assert site.wait(590)
    assert site.wait(20) == {}
    assert [name for name, _ in site.audit("alert")] == ["n001"]
    assert not site.ask_permission("n001", "pass", agent=ASKING).granted
    site.wait(DAY)
    assert site.ask_permission("n001", "pass", agent=ASKING).granted


def test_a_dead_agent_ends_the_drain(start_cluster):
    site = start_cluster(silent_after=100)
    ask(site, "n001")
    assert site.wait()
    assert site.wait(100) == {}


@pytest.mark.parametrize(("gbs", "may_undrain"), [(318, True), (200, False)])
def test_without_the_reconciler_the_agent_undrains_unless_it_was_slow(
    start_cluster, gbs, may_undrain
):
    site = start_cluster(size=8, slurm=False)
    for name in site.names[1:]:
        finish(site, name)
    reason = site.ask_permission("n001", "pass", agent=ASKING).reason

    def ask_as_the_agent(**fields):
        drained = SlurmNodeState(state="IDLE+DRAIN", reason=reason)
        request = DrainPermissionRequest(report=report(**fields), slurm=drained)
        return decide_drain_request(site.fleet, request)

    assert not ask_as_the_agent(agent=ASKING).may_undrain
    finish(site, "n001", gbs)
    site.now += 20
    assert ask_as_the_agent(agent={}).may_undrain == may_undrain


def test_a_slow_result_keeps_the_next_job_off_until_the_retest(start_cluster):
    site = start_cluster(size=8)
    for name in site.names[1:]:
        finish(site, name)
    ask(site, "n001")
    site.wait()
    finish(site, "n001", gbs=280)
    assert site.wait()["n001"].startswith("pf:held for a retest")
    assert [reason for _, reason in site.slurm.updates if reason is None] == []
