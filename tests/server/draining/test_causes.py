"""What is drained, when, and in which mode."""

import re

import pytest

from preflight.model.operator_overrides import Block, Silence
from preflight.model.settings import Settings
from preflight.model.units import to_datetime
from preflight.scheduler.factory import batch_scheduler_for
from preflight_server.features.admission import decide_admission
from preflight_server.features.nodes import node_detail
from tests.support.draining import FAULT, PORT, drained, why_not
from tests.support.messages import mentions
from tests.support.reports import finding
from tests.support.site import write_script


def test_a_condition_is_drained_after_the_debounce_and_slurm_is_not_called_again(start_cluster):
    site = start_cluster()
    site.post("n002", "fail")
    assert site.wait(9) == {}
    assert re.match("undrained: .*failure lasts", site.note("n002"))
    assert site.wait(2) == {"n002": PORT}

    site.wait(1)
    reads = site.slurm.reads
    for second in range(20):
        site.post("n002", findings=[finding("fail", message=f"down for {second} s")])
        site.wait(1)
    assert (site.slurm.reads, len(site.slurm.updates)) == (reads, 1)
    assert site.audit("drained") == [("n002", PORT)]


@pytest.mark.usefixtures("db")
def test_an_event_is_drained_at_once(start_cluster):
    site = start_cluster()
    site.post("n002", **FAULT)
    assert site.wait(0.1) == {"n002": "pf:gpu.ecc 0000:05:00.0: fail"}


def test_one_brief_failure_drains_nothing_but_a_flapping_port_does(start_cluster):
    site = start_cluster()
    for _ in range(2):
        site.post("n002", "fail")
        assert site.wait(4) == {}
        site.post("n002", "pass")
        assert site.wait(60) == {}
    site.post("n002", "fail")
    assert site.wait(1) == {"n002": PORT}


def test_nodes_with_one_reason_are_drained_in_one_call(start_cluster):
    site = start_cluster()
    site.post("n001", "fail")
    site.post("n003", "fail")
    site.wait()
    assert site.slurm.updates == [(["n001", "n003"], PORT)]


def test_nothing_is_done_while_slurm_cannot_be_read(start_cluster):
    site = start_cluster()
    site.slurm.trouble = "scontrol failed"
    site.post("n002", "fail")
    assert site.wait() == site.wait() == {}
    assert (site.page.slurm_trouble, len(site.audit("alert"))) == ("scontrol failed", 1)
    site.slurm.trouble = None
    assert site.wait(6) == {"n002": PORT}


def test_no_drain_permission_for_a_warning_or_a_node_that_is_switched_off(start_cluster):
    site = start_cluster()
    assert not site.ask_permission("n001", "warn").granted
    reply = site.ask_permission("n002", agent={"is_switched_off": True})
    assert reply.why_not == why_not("switched-off")
    assert site.wait() == {}


def test_observe_mode_records_once_and_acts_on_nothing(start_cluster):
    site = start_cluster(mode="observe", auto_undrain=True)
    site.slurm.set("n004", "pf:from before")
    site.post("n002", "fail")
    site.operator("n003").block(Block(by="ada", reason="fans"))
    site.wait()
    assert site.ask_permission("n002").why_not == why_not("observing")
    site.post("n004", *["pass"] * 5)
    site.wait()
    assert site.audit("would have drained") == [("n002", PORT), ("n003", "pf:blocked by ada: fans")]
    assert (site.slurm.updates, site.page.budget.in_window) == ([], 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"observe": ["gpu.*"]},
        {"mode": "observe", "enforce": ["rdma.link"]},
        {"observe": ["*"], "enforce": ["rdma.*"]},
    ],
)
def test_each_check_can_have_its_own_mode(start_cluster, settings):
    site = start_cluster(**settings)
    for name in ("n001", "n002"):
        site.post(name, **FAULT)
    site.post("n002", "fail")
    assert site.wait() == {"n002": PORT}
    assert mentions(site.note("n001"), "undrained:", "observe")


def test_a_silenced_fault_is_drained_when_the_silence_ends(start_cluster):
    site = start_cluster()
    site.operator("n002").silence(
        Silence(check="rdma.*", owner="ada", until=to_datetime(site.now + 99))
    )
    assert site.post("n002", "fail").state == "degraded"
    assert site.wait() == {}
    assert not site.ask_permission("n002").granted
    site.wait(99)
    assert site.wait() == {"n002": PORT}
    assert site.audit("state")[-1] == ("n002", "degraded -> blocked: rdma.link ionic_3: fail")


def test_a_node_in_a_maintenance_window_is_drained_only_after_it_ends(start_cluster):
    site = drained(start_cluster)
    site.operator("n002").set_maintenance(100)
    site.slurm.set("n002", "")
    assert (site.wait(), site.ask_permission("n002").granted) == ({}, False)
    assert decide_admission(site.fleet, site.names, True).draining == ""
    assert site.wait(100) == {"n002": PORT}


@pytest.mark.usefixtures("db")
def test_being_drained_lists_only_the_nodes_that_will_really_be_drained(start_cluster):
    site = start_cluster()
    for name in site.names[:3]:
        site.post(name, "fail")
    site.wait()
    assert decide_admission(site.fleet, site.names, True).draining == "n[001-002]"
    site.slurm.trouble = "down"
    site.wait()
    assert decide_admission(site.fleet, site.names, True).draining == ""


def test_an_observed_fault_does_not_shorten_the_debounce_of_an_enforced_one(start_cluster):
    site = start_cluster(observe=["gpu.*"])
    site.post("n002", **FAULT)
    site.wait()
    site.post("n002", "fail")
    assert site.wait(4) == {}
    assert site.wait(7) == {"n002": PORT}


def test_what_a_prolog_would_have_drained_is_not_recorded_again_after_the_debounce(start_cluster):
    site = start_cluster(mode="observe")
    site.ask_permission("n002")
    assert site.wait(1) == site.wait() == {}
    assert site.audit("would have drained") == [("n002", PORT)]


def test_a_drain_that_slurm_rejects_is_reported_as_an_error(start_cluster, tmp_path):
    site = start_cluster()
    denies = "echo slurm_update error: Invalid user id >&2; exit 1"
    scontrol = write_script(tmp_path / "scontrol", denies)
    site.slurm.drain = batch_scheduler_for(Settings(scontrol=str(scontrol))).drain
    site.post("n002", "fail")
    assert site.wait() == {}
    assert re.match("undrained: .*Invalid user id", site.note("n002"))
    assert mentions(site.page.slurm_trouble, "Invalid user id", "SlurmUser")


def test_a_retired_node_is_not_listed_once_it_is_removed_from_slurm(start_cluster):
    site = start_cluster()
    for name, is_retirement in (("n001", True), ("n002", False)):
        site.operator(name).block(Block(by="ada", reason="", is_retirement=is_retirement))
        assert node_detail(site.fleet, name).drain.status == "undrained"
        del site.slurm.state[name]
    site.wait()
    assert [each.node for each in site.page.drains] == ["n002"]
