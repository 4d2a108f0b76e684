"""Real benchmarks on real Slurm: giving way to a job, a retest, `burn-in` and `verify`."""

import json
import shlex
import signal
import sys

import pytest

from preflight.model.units import MIB
from tests.support.fabric import AS_NOBODY
from tests.support.messages import in_order, mentions
from tests.support.processes import PREFLIGHT, require, run, survivors, wait_for
from tests.support.reports import busbw, report_json
from tests.support.site import quoted, write_script
from tests.support.slurm import RELEASES

pytestmark = pytest.mark.slow

HOST_MEMORY = "hostmem.copy"

# The real command, with tests that take seconds.
FAST_CLI = """
import sys
from dataclasses import replace
from preflight.model.benchmarks import LEVELS
from preflight_cli.main import main
if sys.argv[1] == "bench":
    short = dict.fromkeys(LEVELS["quick"].sample_seconds, 0.005)
    LEVELS["sustained"] = replace(LEVELS["sustained"], samples=3, warm_ups=1, sample_seconds=short)
    sys.argv += ["--only", "hostmem"]
else:
    sys.argv += ["--size", "256KiB", "--rounds", "2"]
main()
"""


@pytest.fixture
def cluster(live_cluster):
    live_cluster.reset()
    return live_cluster


def start_benchmarking_agent(cluster, node):
    cluster.configure(node, bench=True, bench_only=["allreduce"])
    cluster.start_agents(node)


def test_a_benchmark_is_gone_before_the_job_starts_and_is_not_held_against_the_node(cluster):
    cluster.reset(observe=["gate.benchmark"])  # or the next one would follow the job at once
    node = cluster.nodes["n001"]
    start_benchmarking_agent(cluster, node)

    def ranks():
        family = survivors(node.agent.process.children(recursive=True))
        return family if len(family) >= 3 else None

    workers = wait_for(ranks, "the benchmark's ranks", timeout=90)
    files = " ".join(f"/proc/{worker.pid}/status" for worker in workers)
    job = cluster.slurm.submit("--nodelist=n001", script=f"grep -sl VmRSS {files}; hostname")

    assert job.hosts_at_completion() == ["n001"]
    assert job.fields["Restarts"] == "0"
    detail = cluster.get("nodes/n001")
    assert (detail["results"], detail["admit"], cluster.slurm.drained()) == ([], True, {})
    assert [each for each in detail["findings"] if each["check"].startswith("bench.")] == []
    node.agent.stop()


def test_a_busy_straggler_is_drained_for_its_retest_and_returned_when_it_passes(cluster):
    slurm, node, done = cluster.slurm, cluster.nodes["n001"], cluster.folder / "done"
    job = slurm.submit(
        "--nodelist=n001", script=f"hostname; until [ -e {done} ]; do sleep 0.1; done"
    )
    wait_for(lambda: job.output, "the job to start")
    start_benchmarking_agent(cluster, node)  # after the prolog, or it would keep still for a minute
    cluster.wait_for_reports("n001", 1)
    # So slow that the real retest passes, however busy this machine is.
    work = {"backend": "gloo", "engine": "torch"}
    work["params"] = {"bytes": 16 * MIB, "ranks": 2, "level": "quick"}
    for name, speed in (("n002", 0.001), ("n003", 0.001), ("n004", 0.001), ("n001", 0.0005)):
        report = report_json(name, measurements=[busbw(speed, **work)])
        cluster.call("POST", "reports", json=report | {"agent": {"can_benchmark": name == "n001"}})

    reason = slurm.wait_until_drained("n001")["n001"]
    assert reason.startswith("pf:held for a retest: allreduce.busbw")
    following = slurm.submit("--nodelist=n001")
    assert job.fields["JobState"] == "RUNNING"
    done.touch()

    assert following.hosts_at_completion() == ["n001"]
    detail = cluster.get("nodes/n001")
    assert (detail["stragglers"], detail["drain"]) == ([], None)
    assert detail["results"][0]["value"] > 0.001
    node.agent.stop()


@pytest.fixture
def waiting(cluster):
    """A job that wants n001, which an operator has blocked."""
    cluster.call("POST", "nodes/n001/block", json={"reason": "new NIC"})
    cluster.slurm.wait_until_drained("n001")
    return cluster.slurm.submit("--nodelist=n001")


def assert_as_before(cluster, waiting):
    slurm = cluster.slurm
    assert (list(slurm.drained()), slurm.reservations()) == (["n001"], [])
    assert "new NIC" in slurm.drained()["n001"]
    assert (waiting.fields["JobState"], waiting.fields["Restarts"]) == ("PENDING", "0")
    assert slurm.must("squeue", "--noheader", "--format=%A") == waiting.id
    name, message = cluster.audit("operator")[-1]
    assert (name, mentions(message, "maintenance", "ended")) == ("n001", True)


def burn_in(cluster, tmp_path, *arguments):
    """Run a burn-in with the real tests, and return its JSON."""
    for node in cluster.nodes.values():
        node.host.limit("eth0", 30)  # so that the link sets the speed, and not the CPUs
    command = (
        f'export PREFLIGHT_CONFIG=/dev/null\nexec {quoted(sys.executable, "-c", FAST_CLI)} "$@"'
    )
    settings = {"PREFLIGHT_COMMAND": write_script(tmp_path / "preflight", command)}
    done = cluster.head.preflight("burn-in", *arguments, "--json", env=settings)
    print(done.stderr, done.stdout)
    return json.loads(done.stdout)


def untested(outcome):
    """Return the remedy for each gap in the acceptance report that follows a burn-in."""
    remarks = (each for node in outcome["acceptance"]["nodes"] for each in node["remarks"])
    return {each["check"]: each["remedy"] for each in remarks if each["kind"] == "untested"}


# Two burn-ins take long, and the next test covers Slurm's part in them on each release.
@pytest.mark.parametrize("slurm_release", RELEASES[:1], scope="module")
def test_two_nodes_alone_are_not_accepted_until_the_remedy_is_run(cluster, tmp_path):
    remedy = untested(burn_in(cluster, tmp_path, "n[001-002]", "--partners", 0))[HOST_MEMORY]
    _, _, _, *flags = shlex.split(remedy.split("`")[1])
    outcome = burn_in(cluster, tmp_path, "n[001-002]", *flags)
    assert (outcome["partners"], outcome["troubles"]) == ("n003", [])
    (benchmark,) = outcome["acceptance"]["benchmarks"]
    assert benchmark["typical"] is not None
    assert "--partners" not in untested(outcome).get(HOST_MEMORY, "")


def test_a_burn_in_tests_a_drained_node_with_partners_while_a_job_waits(cluster, waiting, tmp_path):
    before = cluster.slurm.drained()
    outcome = burn_in(cluster, tmp_path, "n001")
    assert (outcome["partners"], outcome["troubles"]) == ("n[002-004]", [])
    assert outcome["fabric"]["untested"] == []
    (node,) = outcome["nodes"]
    assert (node["state"], node["drained"]) == ("blocked", True)
    assert [each for each in node["problems"] if not each.startswith("fabric")] == []
    assert [each["typical"] is None for each in outcome["acceptance"]["benchmarks"]] == [False]
    (run,) = cluster.get("fabric-runs")["runs"]
    assert run["nodes"] == "n[001-004]"
    reports = (each["report"] for each in cluster.get("nodes/n001/history", limit=500)["history"])
    levels = {m["params"]["level"] for report in reports for m in report.get("measurements", ())}
    assert levels == {"sustained"}
    assert cluster.slurm.drained()["n001"] == before["n001"]
    assert (waiting.fields["JobState"], cluster.slurm.reservations()) == ("PENDING", [])

    cluster.call("POST", "nodes/n001/release")
    assert waiting.hosts_at_completion() == ["n001"]


def test_a_burn_in_that_is_killed_at_any_step_lets_no_job_in_and_the_next_recovers(
    cluster, waiting, tmp_path
):
    slurm, step = cluster.slurm, tmp_path / "step"
    killer = (
        f'{slurm.scontrol} "$@" || exit\n'
        f'case "$*" in $(cat {quoted(step)})) kill -KILL $PPID ;; esac'
    )
    settings = {
        "PREFLIGHT_SCONTROL": write_script(tmp_path / "scontrol", killer),
        "PREFLIGHT_COMMAND": "/bin/false",
    }
    # Each run first cleans up after the last, so some are killed while they do that.
    for last in ("create*", "create*-guard*", "delete*", "*UNDRAIN", "*=DRAIN*", "*UNDRAIN"):
        step.write_text(last)
        done = cluster.head.preflight("burn-in", "n001", env=settings)
        assert done.returncode == -signal.SIGKILL, (last, done.stderr)
        for_good = [r["Nodes"] for r in slurm.reservations() if r["Duration"].startswith("365-")]
        assert "n001" in slurm.drained() or for_good == ["n001"], last
        if last == "*UNDRAIN":
            assert slurm.drained() == {}
            (timed,) = (r for r in slurm.reservations() if r["Nodes"] == "n[001-004]")
            slurm.must("scontrol", "delete", f"reservation={timed['ReservationName']}")  # its end
            cluster.wait_for_reports("n001", 2)  # time for the scheduler, and for the reconciler
            assert slurm.drained() == {}
        assert (waiting.fields["JobState"], waiting.fields["Restarts"]) == ("PENDING", "0"), last

    step.write_text("never")
    done = cluster.head.preflight("burn-in", "n001", env=settings)
    print(done.stdout)
    assert done.returncode == 2
    assert in_order(done.stdout, "benchmarks", "no result")
    assert_as_before(cluster, waiting)


def test_a_second_burn_in_is_refused_and_ctrl_c_cleans_up(cluster, waiting, tmp_path):
    head, begun = cluster.head, tmp_path / "begun"
    endless = write_script(tmp_path / "preflight", f"touch {quoted(begun)}; exec sleep 120")
    command = (*head.host.launcher, PREFLIGHT, "burn-in", "n001")
    first = cluster.processes.start(
        "burn-in", *command, env=head.environment | {"PREFLIGHT_COMMAND": endless}
    )
    wait_for(begun.exists, "the benchmark to begin")
    second = head.preflight("burn-in", "n001")
    assert second.returncode == 2
    assert mentions(second.stderr, first.process.pid, "head")

    first.process.send_signal(signal.SIGINT)
    first.wait_for_output("stopping")
    first.process.send_signal(signal.SIGINT)
    assert first.process.wait(60) == 128 + signal.SIGINT
    assert_as_before(cluster, waiting)


def test_a_node_that_goes_down_in_a_burn_in_stays_reserved(cluster, waiting, tmp_path):
    crash = "scontrol update NodeName=n001 State=DOWN Reason=crashed; exec sleep 60"
    settings = {"PREFLIGHT_COMMAND": write_script(tmp_path / "preflight", crash)}
    done = cluster.head.preflight("burn-in", "n001", "--partners", 0, env=settings)

    assert done.returncode == 2
    assert "scontrol delete reservation=" in done.stderr
    assert cluster.slurm.drained() == {"n001": "crashed"}
    assert [each["Nodes"] for each in cluster.slurm.reservations()] == ["n001"]
    assert in_order(cluster.preflight("doctor"), "n001", "reserved")


def test_a_burn_in_takes_an_administrators_node_only_once_it_is_handed_over(cluster):
    slurm, settings = cluster.slurm, {"PREFLIGHT_COMMAND": "/bin/false"}
    slurm.update_node("n001", "State=DRAIN", "Reason=new rack")
    done = cluster.head.preflight("burn-in", "n001", env=settings)
    assert (done.returncode, slurm.drained(), slurm.reservations()) == (2, {"n001": "new rack"}, [])

    _, block, _, hand_over, _ = done.stderr.split("`")
    cluster.preflight(*shlex.split(block)[1:])
    slurm.must(*shlex.split(hand_over))
    done = cluster.head.preflight("burn-in", "n001", "--partners", 0, env=settings)
    assert "reserved n001" in done.stderr
    assert slurm.drained()["n001"].startswith("pf:")


def verify(cluster, srun_flags, *flags):
    """Run `preflight verify` under srun, as a user who can write nothing."""
    require("setpriv")
    task = *AS_NOBODY, PREFLIGHT, "verify", "--size", "512KiB", "--rounds", 4, *flags
    nowhere = dict.fromkeys(["HOME", "PREFLIGHT_STATE_DIR"], "/proc/nowhere")
    launcher, env = cluster.head.host.launcher, cluster.slurm.environment | nowhere
    done = run(*launcher, "srun", *srun_flags.split(), *task, env=env, timeout=240)
    print(done.stderr, done.stdout)
    return done


def test_verify_passes_a_job_of_one_node_with_several_tasks(cluster):
    done = verify(cluster, "--nodelist=n002 --nodes=1 --ntasks=2 --overcommit", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["fit"], verdict["exclude"]) == (0, True, "")
    assert ([node["name"] for node in verdict["nodes"]], verdict["unknown"]) == (["n002"], "")


def test_verify_on_four_nodes_excludes_only_the_one_behind_a_slow_link(cluster):
    for node in cluster.nodes.values():
        node.host.limit("eth0", 40)  # so that the link sets the speed, and not the CPUs
    cluster.nodes["n003"].host.limit("eth0", 10)
    done = verify(cluster, "--nodes=4")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "--exclude=n003")
