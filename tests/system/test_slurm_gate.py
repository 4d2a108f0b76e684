"""The hooks on real Slurm: what they refuse, and that no failure of ours keeps a job waiting."""

import contextlib
import json
import re
import shutil
import signal
import site
import sqlite3
import sys
import time

import pytest

from preflight.model.units import GIB, MIB
from preflight.simulate.node import gpu_address, set_library_output
from tests.support.cluster import ALL
from tests.support.disks import small_disk
from tests.support.gating import PORT_DOWN
from tests.support.messages import in_order, mentions
from tests.support.network import must
from tests.support.processes import wait_for

# The server then leaves a condition to the hooks.
HOOKS_FIRST = {"debounce": 3600}


def assert_a_job_runs_everywhere(cluster):
    assert cluster.slurm.submit("--nodes=4").hosts_at_completion() == ALL
    cluster.slurm.wait_until_idle(4)  # so the epilogs have ended too, and drained nothing


@pytest.mark.slow
def test_a_node_whose_port_goes_down_is_drained_and_its_job_runs_on_the_others(cluster):
    cluster.reset(**HOOKS_FIRST)
    slurm, faulty = cluster.slurm, cluster.nodes["n002"]
    assert_a_job_runs_everywhere(cluster)
    assert [node.syslog.read_text() for node in cluster.nodes.values()] == [""] * 4

    faulty.set_port(up=False, check_now=False)
    job = slurm.submit("--nodes=3")  # Slurm takes the first three
    job.wait_until_requeued()

    assert slurm.drained() == {"n002": PORT_DOWN}
    assert mentions(faulty.syslog.read_text(), f"job {job.id}", "refused", "rdma.link ionic_3")
    assert cluster.get("admission", nodes="n[001-004]")["exclude"] == "n002"

    job.skip_requeue_delay()
    assert job.hosts_at_completion() == ["n001", "n003", "n004"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["srun", "salloc"])
def test_a_user_who_is_refused_is_told_why_and_what_to_exclude(cluster, command):
    cluster.reset(**HOOKS_FIRST)
    cluster.slurm.wait_until_idle(4)  # or Slurm could choose around n002
    cluster.nodes["n002"].set_port(up=False, check_now=False)
    refused = cluster.slurm.attempt(command, "--nodes=3", "hostname")
    assert (refused.returncode != 0, refused.stdout) == (True, "")
    assert in_order(refused.stderr, "n002", PORT_DOWN.removeprefix("pf:"))

    (flag,) = re.findall(r"--exclude=\S+", refused.stderr)
    hosts = cluster.slurm.must("srun", "--nodes=3", flag, "hostname").split()
    assert (flag, sorted(hosts)) == ("--exclude=n002", ["n001", "n003", "n004"])


@pytest.mark.slow
def test_the_batch_script_waits_for_the_prolog_of_every_node(cluster):
    cluster.reset(**HOOKS_FIRST)
    with cluster.nodes["n004"].prolog_paused() as wait_for_prolog:
        job = cluster.slurm.submit("--nodes=4", script="hostname")
        wait_for_prolog()
        time.sleep(2)  # without DeferBatch, the script runs on n001 well within this
        assert job.output == ""
    assert job.hosts_at_completion() == ["n001"]


@pytest.mark.slow
def test_a_prolog_does_not_replace_an_administrators_reason(cluster):
    cluster.reset(**HOOKS_FIRST)
    slurm, node = cluster.slurm, cluster.nodes["n002"]
    cluster.break_port("n002")
    with node.prolog_paused() as wait_for_prolog:  # a node drained earlier would get no job
        job = slurm.submit("--nodelist=n002")
        wait_for_prolog()
        slurm.update_node("n002", "State=DRAIN", "Reason=fan swap on Friday")
    job.wait_until_requeued()

    assert mentions(node.syslog.read_text(), "refused", "rdma.link")
    assert slurm.drained() == {"n002": "fan swap on Friday"}


@pytest.mark.slow
def test_a_fault_on_every_node_under_one_job_is_stopped_by_the_budget(cluster):
    cluster.reset(**HOOKS_FIRST)
    slurm = cluster.slurm
    cluster.break_port(*ALL)
    job = slurm.submit("--nodes=4")
    job.wait_until_requeued()

    drained = slurm.drained()
    spared = sorted(set(ALL) - drained.keys())
    assert list(drained.values()) == [PORT_DOWN] * 2
    actors = [each["actor"] for each in cluster.get("audit")["audit"] if each["kind"] == "drained"]
    assert [mentions(actor, f"job {job.id}") for actor in actors] == [True] * 2
    slurm.cancel_jobs()
    assert slurm.submit("--nodes=2").hosts_at_completion() == spared
    assert slurm.drained() == drained
    ((_, alert),) = cluster.audit("alert")
    assert "preflight drains --reset" in alert
    listing = cluster.head.preflight("drains", "--json")
    statuses = {each["node"]: each["status"] for each in json.loads(listing.stdout)["drains"]}
    assert listing.returncode == 1
    assert sorted(node for node in statuses if statuses[node] == "undrained") == spared

    cluster.preflight("drains", "--reset")
    slurm.submit(f"--nodelist={spared[0]}").wait_until_requeued()
    assert sorted(slurm.drained()) == sorted([*drained, spared[0]])


@pytest.mark.slow
def test_leaked_memory_holds_the_node_after_the_job_and_it_comes_back_by_itself(cluster):
    cluster.reset(**HOOKS_FIRST)
    slurm, hardware = cluster.slurm, cluster.nodes["n001"].hardware
    gpu = f"/sys/bus/pci/devices/{gpu_address(2)}"
    try:
        leak = f"echo {90 * GIB} >{hardware.path(gpu)}/mem_info_vram_used; hostname"
        assert slurm.submit("--nodelist=n001", script=leak).hosts_at_completion() == ["n001"]
        reason = slurm.wait_until_drained("n001")["n001"]
        assert in_order(reason, "pf:held after a job:", gpu_address(2), "90.0 GiB")
        waiting = slurm.submit("--nodelist=n001")
        cluster.wait_for_reports("n001", 2)
        assert waiting.fields["JobState"] == "PENDING"
    finally:
        hardware.write(gpu, {"mem_info_vram_used": 283 * MIB})
    cluster.wait_for_reports("n001", 1)

    assert waiting.hosts_at_completion() == ["n001"]
    assert waiting.fields["Restarts"] == "0"


@pytest.mark.slow
def test_both_hooks_record_the_job_and_its_comment_stays_text(cluster):
    cluster.reset(**HOOKS_FIRST)
    cluster.start_agents(cluster.nodes["n003"], cluster.nodes["n004"])  # with nothing left to tell
    mark = cluster.folder / "was-run"
    comment = f"$(touch {mark}); `touch {mark}` 'é\""
    job = cluster.slurm.submit("--nodelist=n[003-004]", f"--comment={comment}")

    def records():
        found = cluster.get("jobs", job=job.id)["jobs"]
        return found if len(found) >= 4 else None

    found = wait_for(records, "the job's records")
    assert sorted((each["node"], each["event"]) for each in found) == [
        (node, event) for node in ("n003", "n004") for event in ("end", "start")
    ]
    assert {(each["user"], each["comment"]) for each in found} == {("root", comment)}
    assert not mark.exists()


@pytest.mark.slow
def test_a_fault_during_a_job_puts_its_node_first_above_one_already_degraded(cluster):
    cluster.reset(**HOOKS_FIRST)
    old, new = cluster.nodes["n001"], cluster.nodes["n003"]
    gpu = f"/sys/bus/pci/devices/{gpu_address(2)}"
    try:
        old.hardware.write(gpu, {"hwmon/hwmon0/power1_cap": 600_000_000})
        old.check_now()
        wait_for(lambda: cluster.states()["n001"] == "degraded", "the lowered cap to be known")
        job = cluster.slurm.submit("--nodes=4", "--array=3", script="sleep 120")

        def have_all_told():
            for node in cluster.nodes.values():
                node.check_now()
            return len(cluster.get("jobs", job=job.id)["jobs"]) == 4

        wait_for(lambda: job.fields["JobState"] == "RUNNING" and have_all_told(), "its starts")
        set_library_output(new.hardware, "amdsmi", {gpu_address(2): {"slowdowns": {"PROCHOT": 30}}})
        new.check_now()
        wait_for(lambda: cluster.states()["n003"] == "degraded", "the throttling to be known")

        for name in (job.id, f"{job.id}_3"):  # as the hooks know it, and as only Slurm does
            found = json.loads(cluster.preflight("job", name, "--json"))
            ranking = [(each["node"], each["signs"][0]["check"]) for each in found["suspects"]]
            assert ranking == [("n003", "gpu.throttling"), ("n001", "gpu.power_cap")]
            assert (found["job"]["nodes"], found["exclude"]) == ("n[001-004]", "n[001,003]")
        assert job.fields["JobState"] == "RUNNING"
    finally:
        old.hardware.write(gpu, {"hwmon/hwmon0/power1_cap": 750_000_000})
        set_library_output(new.hardware, "amdsmi")


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stopped"])
def test_a_job_starts_on_a_faulty_node_whose_agent_is(fate, cluster):
    cluster.reset(**HOOKS_FIRST)
    node = cluster.nodes["n002"]
    node.agent.process.send_signal(fate)
    node.set_port(up=False, check_now=False)

    assert_a_job_runs_everywhere(cluster)
    assert mentions(node.syslog.read_text(), "unchecked", "agent")


@pytest.mark.slow
def test_a_job_starts_on_a_faulty_node_whose_settings_are_broken(cluster):
    cluster.reset(**HOOKS_FIRST)
    node = cluster.nodes["n002"]
    node.config.write_bytes(b'server = "\xff\n[[[\0')
    node.agent.stop()
    assert node.preflight("agent").returncode == 2
    node.set_port(up=False)

    assert_a_job_runs_everywhere(cluster)
    assert "unchecked" in node.syslog.read_text()


@pytest.mark.slow
def test_a_job_starts_once_the_python_environment_is_deleted(cluster, tmp_path):
    cluster.reset(**HOOKS_FIRST)
    node, venv, link = cluster.nodes["n002"], tmp_path / "venv", cluster.folder / "libexec/python3"
    must(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    cluster.start_agents(node, command=(venv / "bin/python", "-m", "preflight_cli"))
    link.symlink_to(venv / "bin/python")
    try:
        shutil.rmtree(venv)
        assert_a_job_runs_everywhere(cluster)
        node.agent.stop()  # and now nothing could start it again
        node.set_port(up=False)
        assert_a_job_runs_everywhere(cluster)
    finally:
        link.unlink()
    assert "unchecked" in node.syslog.read_text()


@pytest.mark.slow
def test_on_a_node_with_a_full_disk_jobs_start_and_a_fault_is_still_caught(cluster):
    cluster.reset(**HOOKS_FIRST)
    node = cluster.nodes["n002"]
    node.agent.stop()
    with small_disk(node.state) as fill, contextlib.ExitStack() as stack:
        fill()
        cluster.start_agents(node)
        stack.callback(node.agent.stop)
        assert_a_job_runs_everywhere(cluster)
        assert node.syslog.read_text() == ""

        cluster.break_port("n002")
        cluster.slurm.submit("--nodelist=n002").wait_until_requeued()
        assert cluster.slurm.drained() == {"n002": PORT_DOWN}


@pytest.mark.slow
def test_a_job_starts_on_a_faulty_node_if_the_server_has_a_full_disk_or_is_dead(cluster, tmp_path):
    cluster.reset(**HOOKS_FIRST)
    node, copy = cluster.nodes["n002"], tmp_path / "server.db"
    with small_disk(tmp_path) as fill:
        with contextlib.closing(sqlite3.connect(cluster.database)) as database:
            database.execute("VACUUM INTO ?", [str(copy)])
        cluster.serve(**HOOKS_FIRST, db=f"sqlite:///{copy}")
        fill()
        node.set_port(up=False)
        wait_for(lambda: node.check_now() or "disk is full" in node.agent.output, "a failed report")
        assert_a_job_runs_everywhere(cluster)
        assert mentions(node.syslog.read_text(), "admitted", "rdma.link ionic_3")

        cluster.server.process.kill()
        cluster.server.process.wait(10)
    node.syslog.write_text("")
    assert_a_job_runs_everywhere(cluster)
    assert mentions(node.syslog.read_text(), "admitted", "rdma.link ionic_3")
