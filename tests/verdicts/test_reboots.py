"""When the server reboots a node, when it does not, and what follows."""

import pytest

from preflight.model.operator_overrides import Block, Silence
from preflight.model.units import to_datetime
from preflight.policy.repairs import TESTING_SECONDS
from preflight.scheduler.protocol import SchedulerError
from preflight_server.store import node_status
from tests.support.lifecycle import address
from tests.support.reports import finding

DAY = 86400


def rebooting(start_repairing, **settings):
    """Start a site in which n002 has lost a GPU, and is being rebooted."""
    site = start_repairing(**settings)
    site.lose_gpu("n002")
    site.settle()
    assert site.slurm.reboots == ["n002"]
    return site


def obstacle(site, name="n002"):
    with site.database.read() as connection:
        return node_status.load(connection, [name])[name].drain_state.repair_obstacle


@pytest.mark.usefixtures("db")
def test_a_lost_gpu_is_rebooted_tested_and_returned_with_no_operator(start_repairing):
    site = rebooting(start_repairing)
    assert (site.action("n002"), site.tried("n002")) == ("reboot", [("reboot", "started")])
    assert "out-of-service" not in site.codes("n002")

    site.boot("n002")
    site.wait()
    for _ in range(5):
        site.check("n002")
    assert list(site.wait()) == ["n002"]  # checks alone do not return it
    assert (site.tried("n002"), site.detail("n002").retest) == ([("reboot", "testing")], True)

    site.bench("n002")
    assert site.wait() == {}
    assert (site.state("n002"), site.tried("n002")) == ("healthy", [("reboot", "done")])
    assert site.slurm.reboots == ["n002"]
    (attempt,) = site.detail("n002").drain.repairs
    assert [attempt.id in message for _, message in site.audit("repair")] == [True] * 3


def test_repair_is_off_by_default(start_repairing):
    site = start_repairing(repair=[])
    site.lose_gpu("n002")
    assert list(site.settle()) == ["n002"]
    assert (site.action("n002"), site.slurm.reboots, site.audit("repair")) == ("reboot", [], [])


def test_an_attempt_is_finished_even_if_repair_is_turned_off_meanwhile(start_repairing):
    site = rebooting(start_repairing)
    site.restart(**site.settings | {"repair": []})
    site.wait()
    site.boot("n002")
    assert site.pass_tests("n002") == {}


@pytest.mark.parametrize("settings", [{"mode": "observe"}, {"observe": ["gpu.*"]}])
def test_observe_mode_records_once_what_it_would_have_done(start_repairing, settings):
    site = start_repairing(**settings)
    site.lose_gpu("n002")
    site.settle("n002")
    site.restart(**site.settings)
    assert (site.settle("n002"), site.slurm.reboots) == ({}, [])
    assert [name for name, _ in site.audit("would have repaired")] == ["n002"]


@pytest.mark.usefixtures("db")
def test_a_fault_that_survives_two_reboots_needs_an_inspection(start_repairing):
    site = rebooting(start_repairing)
    site.boot("n002", is_cured=False)
    site.settle("n002")
    assert (site.action("n002"), site.slurm.reboots) == ("reboot", ["n002"] * 2)

    site.restart(**site.settings)
    site.boot("n002", is_cured=False)
    reasons = site.settle("n002")
    assert reasons["n002"].startswith("pf:gpu.missing")
    assert (site.action("n002"), site.tried("n002")) == ("inspect", [("reboot", "failed")] * 2)
    assert [problem.action for problem in site.detail("n002").problems] == ["inspect"]

    site.operator("n002").release("part on order")
    site.wait(30 * DAY)
    site.settle("n002")
    assert (site.action("n002"), len(site.slurm.reboots)) == ("inspect", 2)


def test_a_part_that_is_slow_to_appear_after_the_boot_costs_no_second_reboot(start_repairing):
    site = rebooting(start_repairing, boot_grace=600)
    site["n002"].uptime = 60
    site.boot("n002", is_cured=False)
    site.settle("n002")
    assert site.tried("n002") == [("reboot", "testing")]
    site["n002"].gpus[address(1)] = site.lost.pop("n002")
    assert (site.pass_tests("n002"), site.slurm.reboots) == ({}, ["n002"])


def test_reboots_count_against_a_relapse_but_not_against_a_much_later_fault(start_repairing):
    site = start_repairing(max_relapses=10)
    for pause in (2 * DAY, 2 * DAY, 3600, 3600):
        site.lose_gpu("n002")
        site.settle()
        site.boot("n002")
        assert site.pass_tests("n002") == {}
        site.wait(pause)
        site.check("n002")
    site.lose_gpu("n002")
    site.settle()
    assert (site.action("n002"), len(site.slurm.reboots)) == ("inspect", 4)

    site.boot("n002")
    site.operator("n002").release("reseated")
    assert site.wait() == {}
    site.lose_gpu("n002")
    site.settle()
    assert len(site.slurm.reboots) == 5


def test_a_latched_fault_is_rebooted_once_and_then_waits_for_its_test(start_repairing):
    site = start_repairing()
    site["n002"].gpus[address(0)].error = "1"
    site.check("n002")
    site.settle()
    site.boot("n002")
    site.settle("n002")
    assert (site.action("n002"), site.tried("n002")) == ("none", [("reboot", "testing")])
    assert site.pass_tests("n002", benchmarks=3) == {}

    site["n002"].gpus[address(0)].error = "2"  # so the test cannot detect it
    site.check("n002")
    site.settle()
    assert (site.action("n002"), site.slurm.reboots) == ("inspect", ["n002"])


def test_a_fault_is_not_rebooted_for_if_a_person_has_rebooted_since(start_repairing):
    site = start_repairing()
    site.slurm.occupy("n002")
    site["n002"].gpus[address(0)].error = "1"
    site.check("n002")
    site.settle()
    site.boot("n002")
    site.settle("n002")
    assert (site.action("n002"), site.slurm.reboots) == ("none", [])


@pytest.mark.parametrize(
    ("other", "reboots"), [("inspect", ["n002"]), ("power-cycle", []), ("replace", [])]
)
def test_of_several_faults_the_first_action_decides(start_repairing, other, reboots):
    site = start_repairing()
    site.lose_gpu("n002")
    site.post("n002", **site["n002"].report(findings=[finding("fail", "gpu.other", action=other)]))
    site.settle()
    assert site.slurm.reboots == reboots


def test_a_finding_with_no_action_starts_no_reboot(start_repairing):
    site = start_repairing()
    site.post("n002", **site["n002"].report(findings=[finding("fail", "gpu.presence", "node")]))
    site.settle()
    assert (site.action("n002"), site.slurm.reboots) == ("inspect", [])


@pytest.mark.parametrize("benchmark", ["slow", "failed", "hung", "on the CPU"])
def test_a_benchmark_that_does_not_pass_does_not_return_the_node(start_repairing, benchmark):
    site = rebooting(start_repairing, size=8)
    site.boot("n002")
    site.pass_tests("n002", benchmarks=0)
    node = site["n002"]
    fields = node.benchmark(lambda: 0.5 if benchmark == "slow" else 1)
    if benchmark == "failed":
        fields["findings"].append(finding("fail", "bench.memtest", address(0)))
    elif benchmark == "hung":
        hang = finding("unknown", "bench.allreduce", "node", code="unfinished", action="reboot")
        fields["findings"].append(hang)
    elif benchmark == "on the CPU":
        fields["measurements"] = [m | {"backend": "cpu"} for m in fields["measurements"]]
    site.post("n002", **fields)
    assert list(site.settle("n002")) == ["n002"]


def test_a_node_whose_agent_runs_no_benchmarks_returns_on_its_failed_test(start_repairing):
    site = rebooting(start_repairing)
    site.boot("n002")
    for _ in range(3):
        site.post("n002", **site["n002"].checks(), agent={"can_benchmark": False})
    assert site.settle() == {}


@pytest.mark.parametrize("is_latched", [False, True])
def test_a_node_that_is_not_tested_in_time_needs_an_inspection(start_repairing, is_latched):
    site = start_repairing(auto_undrain=True)
    site["n002"].gpus[address(0)].error = "1" if is_latched else None
    site.lose_gpu("n002")
    site.settle()
    site.boot("n002")
    site.pass_tests("n002", benchmarks=0)
    site.wait(TESTING_SECONDS + 1)
    assert {site.action("n002"), site.detail("n002").problems[0].action} == {"inspect"}
    assert (list(site.pass_tests("n002")), site.tried("n002")) == (
        ["n002"],
        [("reboot", "timed-out")],
    )
    site.operator("n002").release("its PyTorch was missing")
    assert site.wait() == {}


def resume_late(site):
    site.slurm.time_out("n002")
    site.wait(1801)
    site.boot("n002")
    site.slurm.set("n002", "")
    site.operator("n002").release("")


def fail_briefly(site):
    site["n002"].ports["ionic_0"] = False
    site.boot("n002")
    site.settle("n002")
    site["n002"].ports["ionic_0"] = True


def release(site):
    site.operator("n002").release("")
    site.boot("n002")


def set_clock_back(site):
    site.now -= DAY
    site.boot("n002")


@pytest.mark.parametrize("event", [resume_late, fail_briefly, release, set_clock_back])
def test_a_rebooted_node_never_returns_without_a_benchmark(start_repairing, event):
    site = rebooting(start_repairing, auto_undrain=True)
    event(site)
    assert list(site.pass_tests("n002", benchmarks=0)) == ["n002"]
    assert site.detail("n002").retest
    assert site.pass_tests("n002") == {}


@pytest.mark.parametrize("hold", ["block", "observe"])
def test_a_node_that_passes_but_needs_an_operator_gives_up_its_place(start_repairing, hold):
    site = rebooting(start_repairing)
    if hold == "block":
        block(site)
    else:
        site.restart(**site.settings, mode="observe")
    site.boot("n002")
    assert (list(site.pass_tests("n002")), site.tried("n002")) == (["n002"], [("reboot", "done")])


def test_a_takeover_of_any_length_keeps_the_count_of_a_fault_that_lasts(start_repairing):
    site = rebooting(start_repairing)
    for _ in range(2):
        site.boot("n002", is_cured=False)
        site.settle("n002")
    site.slurm.set("n002", "RMA 1234")
    for _ in range(2):
        site.wait(3 * DAY)
        site.boot("n002", is_cured=False)
    site.slurm.set("n002", "")
    site.settle("n002")
    assert (site.action("n002"), len(site.slurm.reboots)) == ("inspect", 2)


def test_a_node_that_never_comes_back_is_drained_again_and_needs_an_inspection(start_repairing):
    site = rebooting(start_repairing)
    site.slurm.time_out("n002")
    site.wait(1801)
    assert site.slurm.state["n002"].flags == {"DOWN", "DRAIN"}
    assert (site.action("n002"), site.tried("n002")) == ("inspect", [("reboot", "timed-out")])

    site.boot("n002", is_cured=False)
    assert (list(site.settle("n002")), site.slurm.reboots) == (["n002"], ["n002"])


def test_a_late_node_that_slurm_has_returned_is_drained_again_for_its_tests(start_repairing):
    site = rebooting(start_repairing)
    site.slurm.time_out("n002")
    site.boot("n002")
    assert site.slurm.reasons == {}
    assert list(site.pass_tests("n002", benchmarks=0)) == ["n002"]
    assert site.pass_tests("n002") == {}


def test_the_servers_own_outage_does_not_count_against_a_reboot(start_repairing):
    site = rebooting(start_repairing)
    site.now += DAY
    site.restart(**site.settings)
    site.repairer.repair()
    assert site.tried("n002") == [("reboot", "started")]


def test_not_even_a_forced_release_returns_a_node_that_is_about_to_restart(start_repairing):
    site = start_repairing()
    site.slurm.reboot = lambda name, reason: None  # accepted, but not shown yet
    site.lose_gpu("n002")
    site.settle()
    site.operator("n002").rebaseline("", force=True)
    site.operator("n002").release("", force=True)
    assert (list(site.wait()), site.tried("n002")) == (["n002"], [("reboot", "started")])


@pytest.mark.usefixtures("db")
def test_the_reboot_waits_for_a_snapshot_of_this_fault_in_this_boot(start_repairing):
    site = start_repairing()
    site.lose_gpu("n002")
    site.upload_snapshot("n002", "gpu.missing", boot_id="an earlier one")
    site.upload_snapshot("n002", "rdma.link")
    site.wait()
    assert (obstacle(site), site.slurm.reboots) == ("evidence", [])
    site.upload_snapshot("n002", "gpu.missing")
    site.wait(1)
    assert site.slurm.reboots == ["n002"]


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_busy_node_is_rebooted_when_its_job_has_ended(start_repairing, is_suspended):
    site = start_repairing()
    if is_suspended:
        site.slurm.suspended.add("n002")
    else:
        site.slurm.occupy("n002")
    site.lose_gpu("n002")
    site.settle()
    assert (obstacle(site), site.slurm.reboots) == ("busy", [])
    site.slurm.occupy("n002", is_busy=False)
    site.slurm.suspended.clear()
    site.wait()
    assert site.slurm.reboots == ["n002"]


def block(site):
    site.operator("n002").block(Block(by="ada", reason="mine"))


def silence(site):
    until = to_datetime(site.now + DAY)
    site.operator("n002").silence(Silence(check="gpu.*", owner="ada", until=until))


def switch_off(site):
    site.post("n002", **site["n002"].checks(), agent={"is_switched_off": True})


def clone(site):
    for machine in ("a", "b", "a"):
        site["n002"].reboot()
        site.post("n002", **site["n002"].checks(), machine_id=machine)


@pytest.mark.parametrize(
    "intervene",
    [
        block,
        silence,
        switch_off,
        clone,
        lambda site: site.slurm.set("n002", "ada is looking at it"),
        lambda site: site.slurm.change("n002", flags=frozenset({"IDLE", "DRAIN", "MAINTENANCE"})),
        lambda site: site.slurm.change("n002", flags=frozenset({"DOWN", "DRAIN"})),
        lambda site: site.operator("n002").set_maintenance(3600),
        lambda site: site.restart(**site.settings, mode="observe"),
        lambda site: site.restart(**site.settings, silent_after=1),
    ],
)
def test_a_drained_node_is_not_rebooted_after(start_repairing, intervene):
    site = start_repairing()
    site.lose_gpu("n002")
    assert (list(site.wait()), obstacle(site)) == (["n002"], "evidence")
    intervene(site)
    site.settle()
    assert site.slurm.reboots == []


def test_a_takeover_is_seen_even_before_the_reconciler_has_read_it(start_repairing):
    site = start_repairing()
    site.lose_gpu("n002")
    site.wait()
    site.slurm.set("n002", "ada is looking at it")
    site.now += 600
    site.repairer.repair()
    assert (obstacle(site), site.slurm.reboots) == ("not-ours", [])


def test_a_drain_that_was_not_on_record_starts_no_reboot(start_repairing):
    site = start_repairing()
    site.slurm.set("n002", "pf:gpu.missing: from a lost database")
    site.wait()
    site.lose_gpu("n002")
    site.settle()
    assert site.slurm.reboots == []


def test_a_takeover_during_the_reboot_ends_the_repair(start_repairing):
    site = rebooting(start_repairing, max_repairs=1)
    site.slurm.set("n002", "ada is looking at it")
    site.boot("n002", is_cured=False)
    site.lose_gpu("n003")
    assert site.settle("n002")["n002"] == "ada is looking at it"
    assert (site.tried("n002"), site.slurm.reboots) == ([("reboot", "aborted")], ["n002", "n003"])


def test_few_nodes_are_in_repair_at_once_and_the_oldest_goes_first(start_repairing):
    site = start_repairing()
    for name in ("n004", "n003", "n002", "n001"):
        site.lose_gpu(name)
        site.wait(11)
    site.settle()
    assert (site.slurm.reboots, obstacle(site)) == (["n004", "n003"], "no-room")
    site.boot("n004")
    site.pass_tests("n004", benchmarks=0)
    assert len(site.slurm.reboots) == 2
    site.pass_tests("n004")
    assert site.slurm.reboots[2:] == ["n002"]


def test_no_repair_starts_while_the_budget_is_tripped(start_repairing):
    site = start_repairing(drain_at_least=2)
    site.lose_gpu("n001", "n002", "n003")
    assert list(site.settle()) == ["n001", "n002"]
    assert (obstacle(site), site.slurm.reboots) == ("tripped", [])


@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_crash_during_the_order_leads_to_exactly_one_reboot(start_repairing, is_delivered):
    site = start_repairing()
    site.lose_gpu("n002")
    site.crash_at_reboot(is_delivered)
    assert site.tried("n002") == [("reboot", "requested")]
    site.settle()
    assert (site.tried("n002"), site.slurm.reboots) == ([("reboot", "started")], ["n002"])
    site.boot("n002")
    assert site.pass_tests("n002") == {}


def test_a_reboot_is_not_forgotten_if_slurm_gives_up_while_the_server_is_dead(start_repairing):
    site = start_repairing()
    site.lose_gpu("n002")
    site.crash_at_reboot(is_delivered=True)
    site.slurm.time_out("n002")
    site.settle()
    assert (site.tried("n002"), site.slurm.reboots) == ([("reboot", "started")], ["n002"])


@pytest.mark.parametrize(("is_unavailable", "status"), [(False, "aborted"), (True, "started")])
def test_a_refused_reboot_is_shown_and_one_that_timed_out_is_looked_up(
    start_repairing, is_unavailable, status
):
    site, calls = start_repairing(), []
    reboot = site.slurm.reboot

    def fail(name, reason):
        calls.append(name)
        if is_unavailable:
            reboot(name, reason)
        raise SchedulerError("RebootProgram isn't defined", is_unavailable=is_unavailable)

    site.slurm.reboot = fail
    site.lose_gpu("n002")
    site.settle()
    site.settle("n002")
    (attempt,) = site.detail("n002").drain.repairs
    assert (calls, attempt.status, site.action("n002")) == (["n002"], status, "reboot")
    assert is_unavailable or "RebootProgram" in attempt.message
    assert site.page.slurm_trouble is None

    site.slurm.reboot = reboot
    site.operator("n002").release("RebootProgram is set now")
    site.settle()
    assert (site.tried("n002"), site.slurm.reboots) == ([("reboot", "started")], ["n002"])
