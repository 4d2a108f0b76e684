"""Repair on each release of real Slurm. The nodes' hardware, boots and benchmarks are simulated."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.support.cluster import ALL
from tests.support.processes import wait_for
from tests.support.site import quoted, write_script

pytestmark = pytest.mark.slow

REPAIRING = {"repair": ["reboot"], "boot_grace": 0, "drain_at_least": 4, "max_repairs": 4}
THEIRS = "ada is reseating it"


def tried(cluster, name):
    """Return the status of each attempt on a node."""
    return [attempt["status"] for attempt in cluster.drains().get(name, {}).get("repairs", [])]


def wait_until_tried(cluster, name, *statuses):
    wait_for(lambda: tried(cluster, name) == list(statuses), f"{statuses} on {name}", timeout=90)


def failures(report):
    findings = json.loads(report)["findings"]
    return [finding for finding in findings if finding["status"] == "fail"]


def test_a_lost_gpu_leads_to_evidence_a_reboot_a_retest_and_a_job(cluster, tmp_path):
    cluster.reset(**REPAIRING)
    slurm, node, done = cluster.slurm, cluster.nodes["n002"], tmp_path / "done"
    running = slurm.submit(
        "--nodelist=n002", script=f"hostname; until [ -e {done} ]; do sleep 0.1; done"
    )
    wait_for(lambda: running.output, "the job to start")
    slurm.must("scontrol", "suspend", running.id)  # Slurm 22.05 then shows the node IDLE
    cluster.start_simulated_benchmarks(node)
    node.power.on_boot = node.restore_gpu
    node.lose_gpu()
    at_fault = failures(node.preflight("check", "--json", "--root", node.hardware.root).stdout)
    slurm.wait_until_drained("n002")
    waiting = slurm.submit("--nodelist=n002")
    cluster.wait_for_note("n002", "idle")
    assert cluster.updates("reboot") == []
    assert len(cluster.get("nodes/n002/snapshots")["snapshots"]) == 1

    slurm.must("scontrol", "resume", running.id)
    done.touch()
    wait_for(lambda: node.power.boots, "the reboot", timeout=60)
    assert waiting.hosts_at_completion() == ["n002"]
    assert (running.fields["JobState"], waiting.fields["Restarts"]) == ("COMPLETED", "0")
    assert (node.power.reboots, tried(cluster, "n002")) == (1, ["done"])

    entries = cluster.get("audit", node="n002")["audit"][::-1]
    steps = [entry for entry in entries if entry["kind"] != "state"]
    assert [step["kind"] for step in steps] == ["drained", "repair", "repair", "repair", "returned"]
    assert steps[0]["action"] == "reboot"
    history = cluster.get("nodes/n002/history", limit=500)["history"]
    benchmarks = [each["received"] for each in history if each["report"].get("measurements")]
    assert any(steps[-2]["time"] < received < steps[-1]["time"] for received in benchmarks)

    cluster.preflight("evidence", "n002", file := tmp_path / "n002.tar.gz")
    assert failures(cluster.preflight("check", "--json", "--root", file)) == at_fault
    assert ("gpu.presence", "reboot") in {(each["check"], each["action"]) for each in at_fault}
    with tarfile.open(file) as archive:
        assert {"summary.txt", "history.txt"} <= set(archive.getnames())


def test_nodes_that_reboots_do_not_cure_stay_out_and_other_peoples_are_left_alone(cluster):
    cluster.reset(**REPAIRING, reboot_timeout=20)
    slurm = cluster.slurm
    slurm.configure(ResumeTimeout=10, ReturnToService=2)
    incurable, dead, theirs, taken_over = cluster.nodes.values()
    cluster.start_simulated_benchmarks(incurable)
    dead.power.hold()
    slurm.update_node(theirs.name, "State=DRAIN", f"Reason={THEIRS}")
    job = slurm.submit(f"--nodelist={taken_over.name}", script="hostname; sleep 600")
    wait_for(lambda: job.output, "the job to start")
    for node in cluster.nodes.values():
        node.lose_gpu()
    cluster.wait_for_note(taken_over.name, "idle")
    slurm.update_node(taken_over.name, "State=DRAIN", f"Reason={THEIRS}")
    slurm.cancel_jobs()

    wait_until_tried(cluster, incurable.name, "failed", "failed")
    wait_until_tried(cluster, dead.name, "timed-out")
    wait_for(lambda: slurm.node(dead.name)[0] == "DOWN+DRAIN", "Slurm to give up", timeout=120)
    assert [cluster.drains()[node.name]["action"] for node in (incurable, dead)] == ["inspect"] * 2

    dead.power.on_boot = dead.restore_gpu
    dead.power.release()  # ReturnToService=2 would now return it, had it lost its drain
    wait_for(lambda: {slurm.node(name)[0] for name in ALL} == {"IDLE+DRAIN"}, "four idle nodes")
    cluster.wait_for_reports(dead.name, 4)
    reasons = slurm.drained()
    assert (reasons[theirs.name], reasons[taken_over.name]) == (THEIRS, THEIRS)
    assert reasons[incurable.name].startswith("pf:gpu.")
    assert [node.power.reboots for node in cluster.nodes.values()] == [2, 1, 0, 0]
    assert len(cluster.updates("reboot")) == 3


def test_a_server_that_is_killed_at_each_step_reboots_once_and_finishes(cluster, tmp_path):
    # It dies once just before its order, and once just after.
    before, after = quoted(tmp_path / "before"), quoted(tmp_path / "after")
    script = f"""
        if [ "$1" = reboot ] && mkdir {before} 2>/dev/null; then kill -9 $PPID; exit 1; fi
        {quoted(cluster.slurm.scontrol)} "$@" || exit
        if [ "$1" = reboot ]; then echo >>{after}; kill -9 $PPID; fi"""
    (tmp_path / "squeue").symlink_to(Path(cluster.slurm.scontrol).with_name("squeue"))
    cluster.reset(**REPAIRING, scontrol=write_script(tmp_path / "scontrol", script))
    node = cluster.nodes["n003"]
    cluster.start_simulated_benchmarks(node)
    node.power.on_boot = node.restore_gpu
    node.power.hold()
    node.lose_gpu()
    for _ in range(2):
        cluster.server.process.wait(60)
        cluster.restart_server()
    job = cluster.slurm.submit("--nodelist=n003")
    wait_until_tried(cluster, "n003", "started")
    wait_for(lambda: node.power.is_down, "the reboot")

    cluster.kill_server()
    node.power.release()
    cluster.restart_server()
    wait_until_tried(cluster, "n003", "testing")
    cluster.kill_server()
    cluster.restart_server()

    assert job.hosts_at_completion() == ["n003"]
    assert (node.power.reboots, (tmp_path / "after").read_text()) == (1, "\n")
    assert tried(cluster, "n003") == ["done"]


def test_a_shared_token_starts_no_reboot_and_slurms_refusal_is_shown(cluster):
    cluster.reset(**REPAIRING)
    cluster.slurm.configure(RebootProgram=None)
    sharing, refused = cluster.nodes["n001"], cluster.nodes["n004"]
    cluster.configure(sharing, token=cluster.shared_token)
    cluster.start_agents(sharing)
    sharing.lose_gpu()
    refused.lose_gpu()

    cluster.wait_for_note("n001", "token")
    wait_until_tried(cluster, "n004", "aborted")
    assert "RebootProgram" in cluster.drains()["n004"]["repairs"][0]["message"]
    assert [call.split()[-1] for call in cluster.updates("reboot")] == ["n004"]
    assert list(cluster.slurm.drained()) == ["n001", "n004"]
