"""Up to eight nodes in namespaces, two rate-limited rails each, and real gloo all-reduces."""

import json
import re
import signal

import pytest

from tests.support.fabric import (
    AS_NOBODY,
    MEGABITS,
    ON_RAILS,
    RAILS,
    FabricJob,
    culprits,
    rail_network,
)
from tests.support.messages import in_order, mentions
from tests.support.processes import BIN, PREFLIGHT, REPO, Processes, preflight, require, run
from tests.support.slurm import Job as SlurmJob
from tests.support.slurm import Slurm, require_slurm

pytestmark = [pytest.mark.slow, pytest.mark.alone]

RAIL_GBS = MEGABITS / 8000


def test_a_clean_fabric_takes_two_rounds_and_needs_no_root_or_disk(processes):
    require("setpriv")
    nowhere = dict.fromkeys(["HOME", "TMPDIR", "PREFLIGHT_STATE_DIR"], "/proc/nowhere")
    with rail_network(8) as (_, hosts):
        command = (*AS_NOBODY, PREFLIGHT)
        job = FabricJob.on_hosts(
            processes, hosts, *ON_RAILS, "--json", command=command, env=nowhere
        )
        assert job.wait() == 0
    verdict = job.verdict()
    assert (verdict["culprits"], verdict["inconclusive"]) == ([], [])
    assert (verdict["passing"], verdict["untested"]) == ("n[001-008]", [])
    # A machine that stalls makes a test truly slow, and then more rounds are right.
    first, second, *later = map(float, re.findall(r"slowest (\S+) \(", job.ranks[0].output))
    assert not later or min(first, second) < 0.93 * RAIL_GBS
    assert verdict["rounds"] == 2 + len(later)
    tests = 4 * verdict["rounds"]
    for rail in verdict["rails"]:
        assert (rail["tests"], rail["transports"]) == (tests, {"TCP": tests})
        assert rail["typical_gbs"] == pytest.approx(RAIL_GBS, rel=0.2)
    assert verdict["baseline"]["nodes"] == 8
    assert verdict["baseline"]["gbs"] > 0
    assert verdict["baseline"]["smaller"][0][0] == 2048  # which gives the forecast its latency
    all_to_all = verdict["baseline"]["all_to_all"]
    assert (all_to_all["ranks"], all_to_all["bytes"], all_to_all["gbs"] > 0) == (8, 2**18, True)
    assert [rank for rank, started in job.ranks.items() if started.output] == [0]


def test_a_link_at_half_speed_is_named_with_the_lists_to_paste(processes):
    with rail_network(8) as (_, hosts):
        hosts[2].limit("rail1", MEGABITS // 2)
        job = FabricJob.on_hosts(processes, hosts, *ON_RAILS)
        assert job.wait() == 1
    printed = job.printed()
    named = re.findall(r"^(Faulty|Suspect|Untested) (\w+)\b.*?\b(rail\d):", printed, re.M)
    assert named == [("Faulty", "n003", "rail1")]
    assert len(re.findall("^(Faulty|Suspect|Untested) ", printed, re.M)) == 1
    assert in_order(printed, "7 ranks", "7 nodes")
    assert printed.endswith("\n--nodelist=n[001-002,004-008]\n--exclude=n003\n")


def test_a_throttled_uplink_is_blamed_on_the_switch_and_on_no_node(processes, tmp_path):
    topology = tmp_path / "topology.conf"
    topology.write_text(
        "SwitchName=left Nodes=n[001-004]\nSwitchName=right Nodes=n[005-008]\n"
        "SwitchName=spine Switches=left,right\n"
    )
    with rail_network(8, leaves=2) as (head, hosts):
        for end in ("up0-0", "up0-1"):
            head.limit(end, MEGABITS // 2)
        job = FabricJob.on_hosts(processes, hosts, *ON_RAILS, "--topology", topology, "--json")
        assert job.wait() == 1
    verdict = job.verdict()
    (culprit,) = verdict["culprits"]
    assert (culprit["kind"], culprit["rails"], verdict["failing"]) == ("switch", ["rail0"], "")
    assert "left" in culprit["component"]


def test_nodes_that_never_come_die_or_stop_are_named_and_the_odd_rest_are_tested(processes):
    with rail_network(6) as (_, hosts):
        hosts[1].ip("link set rail0 down")
        job = FabricJob.on_hosts(
            processes, hosts, *ON_RAILS, "--timeout", 4, "--json", absent=["n005"]
        )
        job.ranks[0].wait_for_output("round 1")
        job.ranks[3].process.kill()
        job.ranks[5].process.send_signal(signal.SIGSTOP)
        job.ranks[0].process.wait(150)
        job.ranks[5].process.send_signal(signal.SIGCONT)
        assert job.wait(except_ranks=[3]) == 1  # even from the one that wakes when all is over
    verdict = job.verdict()
    assert (verdict["culprits"], verdict["inconclusive"]) == ([], [])
    why = verdict["why_untested"]
    assert list(why) == verdict["untested"] == ["n002", "n004", "rank4", "n006"]
    assert mentions(why["n002"], "rail0", "down")
    assert mentions(why["n004"], "round 2")
    assert mentions(why["n006"], "round 2")
    assert mentions(why["rank4"], "4 s")
    assert (verdict["passing"], verdict["baseline"]["nodes"]) == ("n[001,003]", 2)


def test_a_link_that_is_up_but_carries_nothing_is_blamed(processes):
    with rail_network(4) as (head, hosts):
        head.ip("link set rail0-n002 nomaster")
        job = FabricJob.on_hosts(
            processes, hosts, *ON_RAILS, "--timeout", 3, "--rounds", 4, "--json"
        )
        assert job.wait() == 1
    verdict = job.verdict()
    assert (culprits(verdict), verdict["untested"]) == ([("rail", "n002", "rail0")], [])
    assert verdict["culprits"][0]["loss_pct"] == 100


def test_a_sweep_under_slurm_names_the_slow_link_and_blocks_its_node(tmp_path):
    require_slurm()
    with rail_network(8) as (head, hosts), Processes(tmp_path / "logs") as processes:
        hosts[4].limit(RAILS[0], MEGABITS // 2)
        slurm, database = Slurm(tmp_path, head), {"PREFLIGHT_DB": f"sqlite:///{tmp_path}/db"}
        slurm.start(processes, hosts)
        _, server = processes.start_server(
            "--host", head.address, launcher=head.launcher, env=database
        )
        token = preflight("token", "create", "--role", "tester", env=database).stdout
        (tmp_path / "token").write_text(token)
        settings = f"PREFLIGHT_TOKEN_FILE={tmp_path / 'token'}", f"PATH={BIN}:/usr/bin:/bin"
        script = REPO / "deploy/slurm/preflight-fabric.sbatch"
        submit = "sbatch", "--parsable", "--nodes=8", "--output=slurm-%j.out", "--error=progress"
        flags = *ON_RAILS, "--server", server, "--json"
        job = SlurmJob(slurm, slurm.must("env", *settings, *submit, script, *flags))
        job.wait_for(JobState="FAILED", ExitCode="1:0", timeout=150)
        progress = (tmp_path / "progress").read_text()
        print(progress)
        verdict = json.loads(job.output)
        assert (culprits(verdict), verdict["untested"]) == ([("rail", "n005", "rail0")], [])
        assert re.search("block.* n005", progress)

        ask = "admit", "n[001-008]", "--unknown", "admit", "--server", server, "--json"
        answer = run(*head.launcher, PREFLIGHT, *ask, env={"PREFLIGHT_TOKEN": token.strip()})
        assert (answer.returncode, json.loads(answer.stdout)["exclude"]) == (1, "n005")


def test_under_srun_extra_tasks_exit_and_the_next_node_leads_if_the_first_never_comes(tmp_path):
    require_slurm()
    with rail_network(3) as (head, hosts), Processes(tmp_path / "logs") as processes:
        slurm = Slurm(tmp_path, head)
        slurm.start(processes, hosts)
        srun = "srun", "--nodes=3", "--ntasks=6", "--overcommit", "--kill-on-bad-exit=1"
        task = "sh", "-c", '[ "$SLURMD_NODENAME" = n001 ] || exec "$@"', "-", PREFLIGHT, "fabric"
        done = run(*head.launcher, *srun, *task, "--timeout", 4, "--json", env=slurm.environment)
    print(done.stderr)
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["untested"]) == (1, ["n001"])
    assert (verdict["passing"], [r["name"] for r in verdict["rails"]]) == ("n[002-003]", ["eth0"])
    assert re.search(r"n002 lead|lead\w* .*n002", done.stderr)
