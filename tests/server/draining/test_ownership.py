"""Drains that belong to someone else, and our own that are not on record."""

import random

import pytest

from preflight.model.operator_overrides import Block
from tests.support.draining import PORT, boot, drained, why_not
from tests.support.messages import mentions


@pytest.mark.parametrize(
    "theirs",
    [
        {"flags": frozenset({"IDLE", "DRAIN"}), "reason": "fan swap"},
        {"flags": frozenset({"IDLE", "DRAIN"}), "reason": ""},
        {"flags": frozenset({"DOWN"}), "reason": "Not responding"},
        {"flags": frozenset({"DOWN", "DRAIN", "REBOOT_ISSUED"}), "reason": "pf:x : reboot issued"},
    ],
)
def test_a_node_that_someone_else_drained_is_untouched_through_fault_and_recovery(
    start_cluster, theirs
):
    site = start_cluster(auto_undrain=True)
    site.slurm.change("n002", **theirs)
    site.post("n002", "fail")
    site.wait()
    site.post("n002", *["pass"] * 5)
    site.operator("n002").release("")
    site.post("n002", "pass")
    site.wait()
    assert (site.slurm.updates, site.page.budget.in_all) == ([], 0)


@pytest.mark.parametrize(
    ("state", "added", "note"),
    [
        ("DOWN+DRAIN+NOT_RESPONDING", "", "DOWN"),  # Slurm 22.05
        ("DOWN+DRAIN", " : Not responding", "DOWN"),  # 23.02 on
        ("DOWN", " : reboot issued : reboot complete", "DOWN"),  # nextstate=down
        ("IDLE+DRAIN+INVALID_REG", "", "DRAIN+IDLE+INVALID_REG"),
        ("IDLE+DRAIN+POWER_DOWN", "", "DRAIN+IDLE+POWER_DOWN"),
    ],
)
def test_a_release_waits_and_says_why_if_slurm_has_also_taken_the_node_out(
    start_cluster, state, added, note
):
    site = drained(start_cluster)
    site.slurm.change("n002", flags=frozenset(state.split("+")), reason=PORT + added)
    site.wait()
    site.operator("n002").release("")
    site.post("n002", "pass")
    assert (site.wait(), len(site.slurm.updates)) == ({"n002": PORT + added}, 1)
    assert mentions(site.note("n002"), "drained:", note)
    assert ("scontrol" in site.note("n002")) == (note == "DOWN")

    site.slurm.change("n002", flags=frozenset({"IDLE", "DRAIN"}))
    assert site.wait() == {}


def test_a_node_is_not_drained_while_it_powers_up_for_a_job(start_cluster):
    """Slurm would end the job. The prolog still guards it."""
    site = start_cluster()
    site.slurm.change("n002", flags=frozenset({"ALLOCATED", "CLOUD", "POWERING_UP"}))
    boot(site, "n002", "fail")
    assert site.wait() == {}
    site.slurm.occupy("n002")
    assert list(site.wait()) == ["n002"]


def test_a_drain_that_an_administrator_takes_over_is_no_longer_ours(start_cluster):
    site = drained(start_cluster, auto_undrain=True)
    site.slurm.set("n002", "RMA 4411")
    site.post("n002", *["pass"] * 5)
    assert site.wait(1) == {"n002": "RMA 4411"}  # Slurm is read again before anything is sent
    assert site.page.budget.in_all == 0


def test_a_faulty_node_undrained_by_hand_is_drained_again_without_using_the_budget(start_cluster):
    site = drained(start_cluster)
    site.slurm.set("n002", "")
    assert site.wait() == {"n002": PORT}
    assert (site.page.budget.in_window, site.page.budget.in_all) == (1, 1)


def test_a_node_that_is_not_in_slurm_uses_no_budget(start_cluster):
    site = start_cluster()
    site.post("ALL", "fail")
    assert (site.wait(), site.note("ALL")) == ({}, f"undrained: {why_not('not-in-slurm')}")


def test_our_drains_that_the_server_has_no_record_of_are_adopted(start_cluster):
    site = start_cluster(auto_undrain=True)
    site.slurm.set("n001", "pf:held booting: x")
    site.slurm.set("n002", PORT)
    assert site.wait() == {"n002": PORT}
    site.operator("n002").release("")
    site.post("n002", "pass")
    assert site.wait() == {}


def test_no_drain_permission_for_a_node_that_is_not_in_slurm(start_cluster):
    """Its hook would drain it under Slurm's name, where we could neither count nor end it."""
    site = start_cluster()
    site.wait()
    reply = site.ask_permission("host-of-n001")
    assert (reply.granted, reply.why_not) == (False, why_not("not-in-slurm"))


def test_after_losing_the_database_no_node_returns_and_the_budget_is_not_renewed(start_cluster):
    site = start_cluster(auto_undrain=True)
    existing = {
        "n001": "pf:blocked by ada: RMA",
        "n002": "pf:gpu.ecc 0000:05:00.0: fail",
        "n004": PORT,
    }
    for name, reason in existing.items():
        site.slurm.set(name, reason)
    site.wait()
    site.post("n003", "fail")
    for name in existing:
        site.post(name, *["pass"] * 5)
    assert (site.wait(), site.page.budget.in_all) == (existing, 2)
    entries = site.audit("drained")
    assert [name for name, _ in entries] == list(existing)
    assert all(mentions(message, "adopted", existing[name]) for name, message in entries)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_events_never_change_others_drains_or_strand_a_healthy_node(start_cluster, seed):
    site, rng, theirs = start_cluster(auto_undrain=True), random.Random(seed), set()

    def take_out(name):
        theirs.add(name)
        site.slurm.set(name, "mine")

    def put_back(name):
        theirs.discard(name)
        site.slurm.set(name, "")

    def prolog(name):
        reply = site.ask_permission(name)
        if reply.granted and name not in theirs:
            site.slurm.set(name, reply.reason)

    events = [
        *(take_out, put_back, prolog),
        lambda name: site.post(name, *rng.choices(["pass", "fail", "pass"], k=3), agent={}),
        lambda name: site.post(name, "pass", agent={"hold": "VRAM"}),
        lambda name: boot(site, name, "fail", boot_id=str(site.now)),
        lambda name: site.operator(name).block(Block(by="ada", reason="")),
        lambda name: site.operator(name).release(""),
    ]
    for _ in range(60):
        rng.choice(events)(rng.choice(site.names))
        reasons = site.wait(rng.choice([1, 20, 700]))
        assert {name for name in reasons if reasons[name] == "mine"} == theirs
        assert site.page.budget.in_all <= 2

    for name in site.names:
        site.post(name, "pass", agent={})
        site.operator(name).release("")
        site.post(name, "pass")
    assert set(site.wait()) == theirs
    assert {each.status for each in site.page.drains} <= {"probation"}
    assert site.page.budget.in_all == 0
