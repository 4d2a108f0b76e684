"""Temporary drains (`held`), which end by themselves: at a boot, after a job, and for a retest."""

import pytest

from preflight.model.operator_overrides import Block
from preflight_server.features.nodes import node_detail
from tests.support.draining import PORT, boot, with_straggler
from tests.support.reports import busbw


def test_booting_nodes_are_held_outside_the_budget_until_they_pass(start_cluster):
    site = start_cluster()
    for name in site.names:
        boot(site, name, "fail")
    assert site.wait(1) == dict.fromkeys(site.names, "pf:held booting: rdma.link ionic_3: fail")
    assert (site.page.budget.tripped_at, node_detail(site.fleet, "n001").state) == (None, "blocked")
    for name in site.names:
        boot(site, name, "pass")
    assert site.wait(1) == {}
    assert site.note("n001") is None


def test_a_node_that_still_fails_after_the_boot_grace_is_drained_as_faulty(start_cluster):
    site = start_cluster()
    for name in site.names:
        boot(site, name, "fail")
    site.wait(1)
    assert site.wait(600) == {"n001": PORT, "n002": PORT}
    assert site.page.budget.tripped_at


def test_a_boot_seen_by_slurm_holds_the_node_until_it_reports_or_the_grace_ends(start_cluster):
    site = start_cluster()
    site.wait()
    for name in ("n001", "n002"):
        site.slurm.change(name, boot_time=site.now)
    assert set(site.wait()) == {"n001", "n002"}
    boot(site, "n001", "pass")
    ((name, reason),) = site.wait(1).items()
    assert (name, reason.startswith("pf:held booting: ")) == ("n002", True)
    assert site.wait(600) == {}


def test_holds_use_half_of_the_budget_never_trip_it_and_are_refunded(start_cluster):
    site = start_cluster()
    granted = [
        site.ask_permission(name, "pass", agent={"hold": "VRAM"}).granted for name in site.names
    ]
    assert granted == [True, False, False, False]
    assert site.wait() == {"n001": "pf:held after a job: VRAM"}
    for name in site.names:
        site.post(name, "pass", agent={})
    assert site.wait() == {}
    assert (site.page.budget.tripped_at, site.page.budget.in_window) == (None, 0)


def test_a_hold_ends_when_its_agent_stops_reporting(start_cluster):
    site = start_cluster(silent_after=300)
    site.post("n001", "pass", agent={"hold": "VRAM"})
    assert site.wait()
    assert site.wait(300) == {}


@pytest.mark.parametrize(("gbs", "after"), [(318, ""), (280, "pf:allreduce.busbw: 12%")])
def test_a_busy_straggler_is_held_for_its_retest(start_cluster, gbs, after):
    site = with_straggler(start_cluster)
    assert site.wait() == {}  # it is idle, so its agent can retest it as it is
    site.slurm.occupy("n005")
    assert site.wait()["n005"].startswith("pf:held for a retest: allreduce.busbw")
    assert not site.ask_permission("n005", "pass").granted
    site.wait(10 * 3600)
    site.slurm.occupy("n005", False)
    assert site.wait()
    site.post("n005", measurements=[busbw(gbs)])
    assert site.wait().get("n005", "")[:23] == after
    assert site.page.budget.in_all == bool(after)


def test_a_retest_that_never_comes_does_not_keep_the_node_out(start_cluster):
    site = with_straggler(start_cluster)
    site.slurm.occupy("n005")
    site.wait()
    site.slurm.occupy("n005", False)
    assert site.wait()
    assert site.wait(3600) == {}
    site.slurm.occupy("n005")
    assert site.wait() == {}


def test_a_straggler_whose_agent_cannot_benchmark_is_not_held(start_cluster):
    site = with_straggler(start_cluster)
    site.post("n005", "pass", agent={"can_benchmark": False})
    site.slurm.occupy("n005")
    assert site.wait() == {}


def test_a_hold_does_not_reuse_the_reason_of_a_cleared_fault(start_cluster):
    site = start_cluster(slurm=False)
    site.ask_permission("n001")
    assert site.ask_permission("n001", "pass", agent={"hold": "VRAM"}).reason.startswith("pf:held ")


def test_a_server_whose_clock_is_behind_does_not_hold_every_node_as_booting(start_cluster):
    site = start_cluster()
    for name in site.names:
        site.slurm.change(name, boot_time=site.now + 86400)
    assert site.wait() == {}


def test_the_kill_switch_ends_a_hold_and_lets_a_release_work_but_lifts_no_block(start_cluster):
    site = start_cluster(auto_undrain=True, drain_at_least=4)
    site.post("n001", "pass", agent={"hold": "VRAM"})
    site.post("n002", "fail")
    site.operator("n003").block(Block(by="ada", reason=""))
    assert len(site.wait()) == 3
    site.operator("n002").release("")
    for name in site.names:
        site.post(name, "pass", agent={"hold": "VRAM", "is_switched_off": True})
    assert site.wait() == {"n003": "pf:blocked by ada"}


def test_a_hold_ends_when_only_hooks_keep_reporting(start_cluster):
    site = start_cluster(silent_after=300)
    site.post("n001", "pass", agent={"hold": "VRAM"})
    site.wait(200)
    site.post("n001", "pass")
    assert site.wait(200)
    site.post("n001", "pass")
    assert site.wait(1) == {}


def test_a_brief_failure_does_not_turn_a_hold_into_a_fault(start_cluster):
    site = start_cluster()
    site.post("n002", "pass", agent={"hold": "VRAM"})
    site.wait()
    site.post("n002", "fail")
    assert site.wait(4) == {"n002": "pf:held after a job: VRAM"}
    site.post("n002", "pass", agent={})
    assert site.wait() == {}
