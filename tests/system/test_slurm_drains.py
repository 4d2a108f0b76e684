"""`preflight server --slurm` on real Slurm, and the optional hooks."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import ALL
from tests.support.gating import PORT_DOWN
from tests.support.messages import mentions
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

WAITS_FOR_TEST = "waits for rdma.link"


def test_a_blocked_node_is_drained_ahead_of_any_job_and_slurm_is_told_once(cluster):
    cluster.reset()
    cluster.nodes["n002"].set_port(up=False)
    assert cluster.slurm.wait_until_drained("n002") == {"n002": PORT_DOWN}

    job = cluster.slurm.submit("--nodes=3")
    assert job.hosts_at_completion() == ["n001", "n003", "n004"]
    assert job.fields["Restarts"] == "0"
    cluster.wait_for_reports("n002", 3)
    assert cluster.updates() == [f"update NodeName=n002 State=DRAIN Reason={PORT_DOWN}"]


def assert_status_agrees_with_sinfo(cluster, drained):
    """`drained` is what both must say can take no job."""

    def refused():
        nodes = json.loads(cluster.preflight("status", "--json"))["nodes"]
        return [node["name"] for node in nodes if not node["admit"]]

    shown = cluster.slurm.must("sinfo", "--noheader", "--Node", "--states=drain", "--format=%N")
    assert shown.split() == drained
    wait_for(lambda: refused() == drained, "the server to have read Slurm")


def test_a_repaired_node_waits_for_a_release(cluster):
    cluster.reset()
    slurm, node = cluster.slurm, cluster.nodes["n001"]
    node.set_port(up=False)
    slurm.wait_until_drained("n001")
    node.set_port(up=True)
    cluster.wait_for_note("n001", "repaired", "`preflight release`")
    assert_status_agrees_with_sinfo(cluster, ["n001"])

    assert WAITS_FOR_TEST not in cluster.preflight("release", "n001")
    slurm.wait_until_idle(4)
    assert cluster.updates()[1:] == ["update NodeName=n001 State=UNDRAIN"]


def test_a_node_that_is_released_before_its_repair_returns_only_after_it(cluster):
    cluster.reset()
    slurm, node = cluster.slurm, cluster.nodes["n001"]
    assert_status_agrees_with_sinfo(cluster, [])
    node.set_port(up=False)
    slurm.wait_until_drained("n001")
    job = slurm.submit("--nodelist=n001")
    assert_status_agrees_with_sinfo(cluster, ["n001"])

    reply = cluster.preflight("release", "n001")
    assert "rdma.link" in reply
    assert WAITS_FOR_TEST in reply
    cluster.wait_for_reports("n001", 2)
    cluster.wait_for_note("n001", "released", "rdma.link")
    assert_status_agrees_with_sinfo(cluster, ["n001"])

    node.set_port(up=True)
    assert job.hosts_at_completion() == ["n001"]
    assert_status_agrees_with_sinfo(cluster, [])


def test_booting_nodes_are_held_outside_the_budget_until_they_pass(cluster):
    cluster.reset()
    slurm, booting = cluster.slurm, [cluster.nodes[name] for name in ALL[:3]]
    try:
        for node in booting:
            node.agent.stop()
            boot = {"uptime": "40.00 200.00", "sys/kernel/random/boot_id": uuid.uuid4()}
            node.hardware.write("/proc", boot)
            node.set_port(up=False)  # its link is still training
        cluster.start_agents(*booting)
        reasons = slurm.wait_until_drained(*ALL[:3])  # one more than the budget has
        assert set(reasons.values()) == {PORT_DOWN.replace("pf:", "pf:held booting: ")}
        budget = cluster.get("drains")["budget"]
        assert (budget["tripped_at"], budget["in_all"], budget["total_limit"]) == (None, 0, 2)

        for node in booting:
            node.set_port(up=True)
        slurm.wait_until_idle(4)
    finally:
        for node in booting:
            node.hardware.write("/proc", {"uptime": "864000.00 6000000.00"})


def test_the_controllers_prolog_requeues_a_job_only_for_a_node_that_is_being_drained(cluster):
    cluster.reset()
    slurm, head = cluster.slurm, cluster.head
    with cluster.slurm_with("PrologSlurmctld"):
        with head.prolog_paused() as wait_for_prolog:
            job = slurm.submit("--nodes=3")
            wait_for_prolog()
            cluster.call("POST", "nodes/n002/block")
            slurm.wait_until_drained("n002")
        wait_for(lambda: "refused" in head.syslog.read_text(), "the refusal")
        assert mentions(head.syslog.read_text(), f"job {job.id}", "refused", "n002")
        job.wait_for(JobState="PENDING")

        job.skip_requeue_delay()
        assert job.hosts_at_completion() == ["n001", "n003", "n004"]
        assert list(slurm.drained()) == ["n002"]


def test_the_controllers_prolog_tells_the_user_of_srun_why(cluster):
    cluster.reset()
    slurm = cluster.slurm
    with cluster.slurm_with("PrologSlurmctld"), ThreadPoolExecutor(1) as user:
        slurm.wait_until_idle(4)
        with cluster.head.prolog_paused() as wait_for_prolog:
            srun = user.submit(slurm.attempt, "srun", "--nodes=3", "hostname")
            wait_for_prolog()
            cluster.call("POST", "nodes/n002/block", json={"reason": "new fans"})
            slurm.wait_until_drained("n002")
        assert mentions(srun.result(60).stderr, "new fans", "--exclude=n002")


def test_the_health_check_drains_and_returns_a_node_with_no_agent_and_no_server(cluster):
    cluster.reset(mode="observe")
    slurm, node = cluster.slurm, cluster.nodes["n002"]
    node.agent.stop()
    alone = {"local": True, "mode": "enforce", "auto_undrain": True}
    cluster.configure(node, **alone, debounce=0, return_passes=1)
    node.set_port(up=False)
    with cluster.slurm_with("HealthCheckProgram", "HealthCheckInterval=3\n"):
        assert slurm.wait_until_drained("n002") == {"n002": PORT_DOWN}
        node.set_port(up=True)
        slurm.wait_until_idle(4)
    assert cluster.updates() == []


def test_observe_mode_says_what_it_would_drain_and_lets_the_job_run(cluster):
    cluster.reset(mode="observe")
    node = cluster.nodes["n002"]
    node.set_port(up=False)
    cluster.wait_for_note("n002", "observe")

    assert cluster.slurm.submit("--nodes=4").hosts_at_completion() == ALL
    assert mentions(node.syslog.read_text(), "observe", "rdma.link")
    assert cluster.audit("would have drained") == [("n002", PORT_DOWN)]
    assert (cluster.slurm.drained(), cluster.updates()) == ({}, [])


def test_one_check_can_be_observed_while_the_others_are_enforced(cluster):
    cluster.reset(observe=["rdma.*"])
    cluster.nodes["n002"].set_port(up=False)
    cluster.call("POST", "nodes/n004/block")
    cluster.wait_for_note("n002", "observe")
    cluster.slurm.wait_until_drained("n004")

    assert cluster.slurm.submit("--nodes=3").hosts_at_completion() == ALL[:3]
    assert list(cluster.slurm.drained()) == ["n004"]


def test_only_a_listed_node_is_drained_while_the_rest_are_observed(cluster):
    cluster.reset(mode="observe", enforce_nodes="n[001-002]")
    cluster.break_port("n002", "n003")
    assert cluster.slurm.wait_until_drained("n002") == {"n002": PORT_DOWN}
    cluster.wait_for_note("n003", "observe")

    assert cluster.slurm.submit("--nodes=3").hosts_at_completion() == ["n001", "n003", "n004"]
    assert cluster.audit("would have drained") == [("n003", PORT_DOWN)]
    assert cluster.updates() == [f"update NodeName=n002 State=DRAIN Reason={PORT_DOWN}"]
    for command in ("status", "drains"):
        assert "n[001-002]" in cluster.preflight(command)


def test_an_administrators_drain_is_untouched_through_a_fault_and_its_repair(cluster):
    cluster.reset(auto_undrain=True)
    slurm, theirs, ours = cluster.slurm, cluster.nodes["n002"], cluster.nodes["n003"]
    slurm.update_node("n002", "State=DRAIN", "Reason=fan swap on Friday")
    for node in (theirs, ours):
        node.set_port(up=False)
    cluster.wait_for_note("n002", "fan swap on Friday")
    assert slurm.wait_until_drained("n002", "n003")["n002"] == "fan swap on Friday"

    for node in (theirs, ours):
        node.set_port(up=True)
    cluster.call("POST", "nodes/n002/release")
    for name in ("n002", "n003"):
        cluster.wait_for_reports(name, 3)
    # The other's return shows that the server has had time to act.
    assert slurm.wait_until_drained("n002") == {"n002": "fan swap on Friday"}
    assert [update for update in cluster.updates() if "n002" in update] == []


def test_a_repaired_node_returns_by_itself_after_its_passes_and_is_on_probation(cluster):
    cluster.reset(auto_undrain=True)
    slurm, node = cluster.slurm, cluster.nodes["n001"]
    node.set_port(up=False)
    slurm.wait_until_drained("n001")
    job = slurm.submit("--nodelist=n001")
    node.set_port(up=True)
    cluster.wait_for_note("n001", "recovering")
    cluster.wait_for_reports("n001", 2)
    assert job.hosts_at_completion() == ["n001"]

    (returned,) = (e for e in cluster.get("audit")["audit"] if e["kind"] == "returned")
    history = cluster.get("nodes/n001/history")["history"]
    before = [each["report"]["verdict"] for each in history if each["received"] < returned["time"]]
    assert before.index("fail") >= 3
    assert cluster.get("nodes/n001")["drain"]["status"] == "probation"


def test_the_doctor_passes_a_good_node_and_the_head(cluster):
    cluster.reset(auto_undrain=True)
    passed = {}
    for machine in (cluster.nodes["n001"], cluster.head):
        done = machine.preflight("doctor", "--json", "--strict")
        assert done.returncode == 0, done.stdout + done.stderr
        findings = json.loads(done.stdout)["findings"]
        passed[machine.name] = {each["part"] for each in findings if each["status"] == "pass"}

    assert passed["n001"] >= {"agent", "name", "token", "clock", "Prolog", "Epilog", "PrologFlags"}
    assert passed["head"] >= {"server", "budget", "reconciler", "mode", "Prolog"}
    assert not passed["head"] & {"agent", "name"}


def test_the_doctor_names_each_thing_that_is_wrong_with_a_node(cluster):
    cluster.reset(auto_undrain=True)
    node, helper = cluster.nodes["n003"], cluster.folder / "libexec/preflight-hook-drain"
    cluster.configure(node, node="n003.cluster.example")
    cluster.start_agents(node)
    cluster.configure(node, node="n003.cluster.example", intervall=5)
    usual, epilog = helper.read_bytes(), cluster.folder / "Epilog"
    try:
        helper.write_bytes(usual + b"# of another release\n")
        epilog.chmod(0o644)
        (node.state / "off").touch()
        done = node.preflight("doctor")
    finally:
        helper.write_bytes(usual)
        epilog.chmod(0o755)
        (node.state / "off").unlink()
        node.agent.stop()

    print(done.stdout)
    assert done.returncode == 1
    for fix in (
        "'interval'",
        'node = "n003"',
        "--nodes n003.cluster.example",
        "`preflight on`",
        f"chmod 755 {epilog}",
        f"install -D -m 755 -t {helper.parent}",
    ):
        assert fix in done.stdout
