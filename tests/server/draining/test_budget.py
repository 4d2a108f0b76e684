"""The drain budget, which limits how many nodes may be drained."""

import pytest

from preflight.model.operator_overrides import Block
from preflight.model.units import to_datetime
from preflight_server.draining.overview import reset_budget
from tests.support.draining import PORT, drained, why_not
from tests.support.messages import mentions, numbers


@pytest.mark.usefixtures("db")
def test_a_fleet_wide_fault_trips_the_budget_once_and_it_stays_tripped_until_reset(start_cluster):
    site = start_cluster(size=8)
    for name in site.names:
        site.post(name, "fail")
    assert len(site.wait()) == len(site.wait(7200)) == 2
    assert len(site.audit("alert")) == 1
    assert mentions(site.page.budget.cause, "2 nodes", "10 min")
    assert [each.status for each in site.page.drains] == ["drained"] * 2 + ["undrained"] * 6

    site.restart()
    assert len(site.wait()) == 2
    reset_budget(site.fleet, "ada")
    assert len(site.wait()) == 4


def test_the_budget_has_a_window_limit_and_a_total_limit(start_cluster):
    site = start_cluster(size=20, drain_window_pct=15, drain_total_pct=25)
    for names, total in ((site.names[:3], 3), (site.names[3:6], 5)):
        for name in names:
            site.post(name, "fail")
        assert len(site.wait(601)) == total
    assert numbers(site.page.budget.cause) == [5]


@pytest.mark.parametrize("slurm", [True, False])
def test_prologs_share_the_budget_with_the_reconciler(start_cluster, slurm):
    site = start_cluster(slurm=slurm)
    answers = [site.ask_permission(name) for name in [*site.names, "n001"]]
    assert [answer.granted for answer in answers] == [True, True, False, False, True]
    assert (answers[0].reason, answers[2].why_not) == (PORT, why_not("tripped"))
    assert site.page.budget.in_all == 2


def test_without_a_reconciler_a_prolog_drain_counts_until_a_job_starts_or_a_release(start_cluster):
    site = start_cluster(slurm=False)
    for name in ("n001", "n002"):
        site.ask_permission(name)
        site.post(name, "pass")
    assert site.page.budget.in_all == 2
    site.post("n001", "pass", jobs=[{"job": "8", "event": "start", "time": to_datetime(site.now)}])
    site.operator("n002").release("")
    assert site.page.budget.in_all == 0


def test_an_operators_block_is_outside_the_budget_and_ends_with_a_release(start_cluster):
    site = start_cluster()
    for name in site.names:
        site.operator(name).block(Block(by="ada", reason='the "blue"\nrack'))
    assert site.wait(1) == dict.fromkeys(site.names, "pf:blocked by ada: the 'blue' rack")
    site.post("n001", *["pass"] * 5)
    site.operator("n002").release("")
    assert set(site.wait(1)) == {"n001", "n003", "n004"}


def test_without_a_reconciler_transient_faults_cannot_drain_the_whole_cluster(start_cluster):
    site, granted = start_cluster(slurm=False), []
    for name in site.names:
        granted.append(site.ask_permission(name).granted)
        site.post(name, *["pass"] * 3)  # but nobody has undrained it
        site.now += 601
    assert granted == [True, True, False, False]
    assert "`scontrol`" in site.note("n001")


def test_names_that_never_reported_do_not_enlarge_the_budget(start_cluster):
    site = start_cluster(drain_total_pct=50)
    for name in ("typo1", "typo2"):
        site.operator(name).block(Block(by="ada", reason=""))
    assert site.page.budget.total_limit == 2


def test_a_retired_node_stops_counting_against_the_budget(start_cluster):
    site = drained(start_cluster)
    site.operator("n002").block(Block(by="ada", reason="", is_retirement=True))
    assert (site.wait(), site.page.budget.in_all) == ({"n002": "pf:retired by ada"}, 0)
