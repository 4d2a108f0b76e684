"""What `preflight burn-in` decides. tests/system runs it on real Slurm."""

import os
import time
from contextlib import closing
from uuid import UUID

import psutil
import pytest
from pydantic import SecretStr

from preflight.model.api import NodeDetail
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricVerdict, FaultyPart
from preflight.model.settings import Settings
from preflight.scheduler.factory import reservations_for
from preflight.scheduler.protocol import Reservation
from preflight.scheduler.slurm.node import SlurmNode
from preflight.scheduler.slurm.scheduler import to_scheduler_node
from preflight_agent.reporting.client import Client
from preflight_cli.burn_in.jobs import JobLauncher
from preflight_cli.burn_in.reservations import Owner, choose_partners, require_ready
from preflight_cli.burn_in.run import Outcome, evaluate_node, stored_fabric_runs
from tests.support.fabric_runs import run_json
from tests.support.processes import preflight, survivors, wait_for
from tests.support.reports import finding, report
from tests.support.site import write_script

DRAINED = frozenset({"IDLE", "DRAIN"})


def idle(name, **fields):
    node = SlurmNode(name, frozenset({"IDLE"}), partitions=frozenset({"gpu"}))
    return to_scheduler_node(node._replace(**fields))


def detail(name, state="healthy", **fields):
    usual = {"name": name, "state": state, "admit": state in ("healthy", "degraded")}
    usual |= {"hardware": "8 x MI300X", "retest": False, "retired": False}
    usual |= dict.fromkeys(["last_report", "inventory", "drain"])
    usual |= {key: [] for key in ("reasons", "results", "findings", "stragglers", "silences")}
    return NodeDetail.model_validate(usual | fields)


def partners(names, wanted=None, in_slurm=(), known=(), reserved=(), size=12):
    everyone = [f"n{number:02}" for number in range(1, size + 1)]
    in_slurm = {node.name: node for node in (*map(idle, everyone), *in_slurm)}
    known = {node.name: node for node in (*map(detail, everyone), *known)}
    chosen = choose_partners(names, wanted, in_slurm, frozenset(reserved), known, known.get)
    return sorted(chosen)


def test_partners_are_neighbours_and_make_an_even_number():
    assert partners(["n06"]) == ["n04", "n05", "n07"]
    assert partners(["n01", "n02"]) == ["n03", "n04", "n05", "n06"]


def test_a_busy_suspect_or_different_node_is_no_partner():
    in_slurm = [
        idle("n02", flags=frozenset({"MIXED"})),
        idle("n03", flags=DRAINED),
        idle("n04", partitions=frozenset({"other"})),
    ]
    known = [
        detail("n05", "unknown"),
        detail("n06", hardware="8 x H100"),
        detail("n07", "degraded", findings=[finding("warn", "rdma.errors")]),
        detail("n09", "degraded", findings=[finding("warn", "host.governor")]),
    ]
    assert partners(["n01"], 3, in_slurm, known, ["n08"]) == ["n10", "n11", "n12"]
    assert partners(["n01"], 4, in_slurm, known, ["n08"]) == ["n09", "n10", "n11", "n12"]


def test_a_single_partner_is_accepted_only_if_asked_for():
    assert partners(["n01"], size=3) == ["n02", "n03"]
    with pytest.raises(PreflightError, match=r"\b1\b.*\b2\b.*--partners 1"):
        partners(["n01"], size=2)
    assert partners(["n01"], 1, size=2) == ["n02"]


@pytest.mark.parametrize(
    ("node", "expected_text"),
    [
        (idle("n1"), "n01.*'n1'"),
        (idle("n01", flags=DRAINED, reason="Prolog error"), "Prolog error.*preflight block"),
        (idle("n01", flags=frozenset({"DOWN", "DRAIN"}), reason="pf:x"), "n01.*DOWN.DRAIN"),
        (idle("n01", flags=frozenset({"IDLE", "REBOOT_REQUESTED"})), "n01.*REBOOT_REQUESTED"),
        (idle("n01", flags=frozenset({"MIXED", "DRAIN"}), reason="pf:x"), "n01.* job"),
    ],
)
def test_a_node_that_is_not_ready_is_refused(node, expected_text):
    with pytest.raises(PreflightError, match=expected_text):
        require_ready(["n01"], {node.name: node})


def test_another_machines_burn_in_counts_as_alive_until_its_reservation_ends():
    theirs = Owner("login-2.example", os.getpid())
    assert (
        Owner.from_reservation(Reservation(theirs.guard_reservation, 0, 1, frozenset())) == theirs
    )
    assert not theirs.is_dead([theirs.timed_reservation, theirs.guard_reservation])
    assert theirs.is_dead([theirs.guard_reservation])


@pytest.mark.parametrize(("gpus", "asked"), [(8, ["--gres=gpu:8"]), (0, [])])
def test_the_tests_are_given_every_cpu_and_gpu(tmp_path, gpus, asked):
    """A step has no GPU that its job did not name, and only one CPU if it is `--exclusive`."""
    srun = write_script(tmp_path / "srun", "exit 1")
    write_script(tmp_path / "salloc", f'echo "$*" | sed "s|{srun}|srun|" >&2')
    reservations = reservations_for(Settings(scontrol=str(tmp_path / "scontrol")))
    nodes = {"n01": idle("n01", gpus=gpus)}
    jobs = JobLauncher(reservations, "ours", nodes, time.monotonic() + 60, Settings())
    ((_, said),) = jobs.run_benchmarks(["n01"])
    job, step = (part.split() for part in said.split(" srun "))
    assert [word for word in job if word.startswith("--gres")] == asked
    assert ("--exclusive" in job, "--exclusive" in step) == (True, False)


def test_an_salloc_that_outlives_the_time_limit_is_ended(tmp_path):
    write_script(tmp_path / "srun", "exit 1")
    signals = "env --ignore-signal=TERM --default-signal=HUP"  # as salloc's, even under nohup
    write_script(
        tmp_path / "salloc", f"""exec {signals} sh -c 'echo $$ >"$0.pid"; exec sleep 20' $0"""
    )
    reservations = reservations_for(Settings(scontrol=str(tmp_path / "scontrol")))
    jobs = JobLauncher(reservations, "ours", {"n01": idle("n01")}, time.monotonic(), Settings())
    pid_file = tmp_path / "salloc.pid"
    for _ in jobs.run_benchmarks(["n01"]):
        pid = wait_for(lambda: pid_file.exists() and pid_file.read_text(), "salloc to start")
        salloc = psutil.Process(int(pid))
    wait_for(lambda: not survivors([salloc]), "salloc to end", timeout=10)


def verdict(**fields):
    usual = {"rounds": 2, "passing": "", "failing": "", "simulated": False, "why_untested": {}}
    usual |= {
        k: [] for k in ("culprits", "inconclusive", "untested", "fallbacks", "rails", "notes")
    }
    return FabricVerdict(**usual | {"baseline": None, "floor_gbs": None} | fields)


def culprit(node, kind="rail"):
    figures = dict.fromkeys(["loss_pct", "gbs", "expected_gbs", "bad_tests", "tests"], 2)
    words = {"component": "rail0", "rails": [], "nodes": node, "message": "slow", "remedy": ""}
    return FaultyPart(kind=kind, node=node if kind == "rail" else None, **figures, **words)


@pytest.mark.parametrize(
    ("bench", "fabric", "result", "code", "step"),
    [
        ("pass", verdict(), "pass", 0, "preflight release"),
        ("pass", verdict(culprits=[culprit("n02")]), "pass", 1, "preflight release"),
        ("pass", verdict(culprits=[culprit("n01")]), "fail", 1, "Repair"),
        ("pass", verdict(culprits=[culprit("n02", "switch")]), "pass", 1, "preflight release"),
        ("pass", verdict(culprits=[culprit("n01", "switch")]), "unknown", 1, "again"),
        ("fail", verdict(), "fail", 1, "Repair"),
        ("unknown", verdict(), "unknown", 2, "again"),
        ("pass", verdict(inconclusive=[culprit("n01")]), "unknown", 2, "again"),
        ("pass", verdict(why_untested={"n01": "rail0 is down"}), "unknown", 2, "again"),
        ("pass", "the time was up", "unknown", 2, "again"),
    ],
)
def test_only_a_node_that_passed_every_test_is_to_be_released(bench, fabric, result, code, step):
    benched = report("n01", findings=[finding(bench, "bench.gemm")])
    in_slurm = idle("n01", flags=DRAINED, reason="pf:blocked")
    drain = {"node": "n01", "status": "drained", "reason": "pf:blocked", "note": "", "relapses": 0}
    node = evaluate_node(detail("n01", "blocked", drain=drain), in_slurm, benched, fabric)
    ran = fabric if isinstance(fabric, FabricVerdict) else None
    outcome = Outcome(nodes=[node], partners="n02", fabric=ran, troubles=[])
    assert (node.result, outcome.exit_code, step in node.next) == (result, code, True)


def test_the_server_says_which_fabric_runs_are_stored(server):
    ours, others = run_json("n[01-04]"), run_json("n[05-08]")
    for run in (ours, others):
        server.operator.post("/api/v1/fabric-runs", json=run)
    with closing(Client(server.url, SecretStr(server.token("operator")))) as client:
        assert stored_fabric_runs(client, ["n02"]) == {UUID(ours["id"])}


@pytest.mark.slow
def test_it_needs_an_operators_token_before_it_touches_slurm(server):
    settings = {"PREFLIGHT_TOKEN": server.token("tester"), "PREFLIGHT_SCONTROL": "/nowhere"}
    done = preflight("burn-in", "n001", "--server", server.url, env=settings)
    assert (done.returncode, "operator" in done.stderr) == (2, True)
