"""The epilog, and how a pending GPU test drains a node and ends."""

import threading
from unittest.mock import MagicMock

import pytest

from preflight.bench.gpu_liveness import check_gpu_liveness
from preflight.checks.facts import gather_facts
from preflight.machine import open_machine
from preflight.model.report import Finding
from preflight.model.units import GIB
from preflight.simulate.node import add_gpu_process, gpu_address
from preflight_agent.hook_handler import HookReply
from preflight_agent.loop.jobs import Job
from tests.support.benchmarks import after_each_call, fake_gpus, python_with
from tests.support.gating import (
    ALL_GPUS,
    PORT_DOWN,
    add_stray,
    end_process,
    leak,
    log_of_gpu,
    reset_gpu,
)
from tests.support.messages import mentions, numbers
from tests.support.processes import wait_for

ADMIT = HookReply("admit")
HELD = f"pf:held after a job: GPU {gpu_address(3)} "
NO_TORCH = "sys.modules['torch'] = None"


def drained_for_a_leak(rig):
    rig.prolog(ALL_GPUS)
    leak(rig.node, 3)
    reason = rig.epilog(ALL_GPUS).reason
    assert (reason.startswith(HELD), mentions(reason, "100.3 GiB", "VRAM")) == (True, True)
    return rig


@pytest.mark.slow
def test_the_epilog_waits_for_memory_only_as_long_as_it_must(rig, node):
    rig.with_server(node_settings={"settle": 15})
    leak(node, 3)
    keepalives = []

    def keepalive():
        keepalives.append(1)
        leak(node, 3, 100 * (len(keepalives) < 2))

    assert rig.epilog(ALL_GPUS, keepalive=keepalive) == ADMIT
    assert 2 <= len(keepalives) < 10


@pytest.mark.parametrize(
    ("gres", "gpus", "action"),
    [
        ("gpu:8", "0,1", "admit"),
        ("gpu:8", "", "admit"),
        ("gpu:8", "3", "refuse"),
        ("(null)", "", "refuse"),
    ],
)
@pytest.mark.slow
def test_the_epilog_checks_the_gpus_that_the_job_may_have_used(rig, node, gres, gpus, action):
    rig.slurm.set(gres=gres)
    rig.with_server().prolog(gpus)
    leak(node, 3)
    assert rig.epilog(gpus).action == action


@pytest.mark.slow
def test_the_epilog_asks_about_a_new_fault_but_not_one_that_the_job_began_with(rig, node):
    rig.with_server(observe=["rdma.*"])
    node.set_port("ionic_3", up=False)
    reply = rig.prolog()
    assert (reply.action, mentions(reply.reason, "observe", "rdma.link")) == ("admit", True)
    assert rig.epilog() == ADMIT
    rig.prolog()
    log_of_gpu(node, 3, "GPU reset(2) failed")
    assert rig.epilog().reason.startswith("pf:kernel.gpu")


@pytest.mark.slow
def test_a_pending_test_outlasts_a_restart_and_ends_when_vram_is_freed(rig, node, caplog):
    drained_for_a_leak(rig.with_server()).check(3)
    assert rig.start().slurm.reason.startswith(HELD)
    leak(node, 3, 0)
    assert (rig.check().slurm.reason, rig.server.state()) == ("", "healthy")
    assert any(mentions(each, gpu_address(3), "liveness", "--root") for each in caplog.messages)
    assert rig.slurm.updates == ["update NodeName=n001 State=UNDRAIN"]


def next_steps(rig):
    """Return the action in the node's drain and in its first problem, and that problem's remedy."""
    (drain,), (node,) = rig.server.get("drains")["drains"], rig.server.get("nodes")["nodes"]
    assert drain["status"] == "held"
    return drain["action"], node["problems"][0]["action"], numbers(node["problems"][0]["remedy"])


@pytest.mark.parametrize("cgroup", ["/user.slice/session-4.scope", "/system.slice/docker-4f.scope"])
@pytest.mark.slow
def test_a_hold_for_a_live_process_asks_someone_to_end_it(rig, node, cgroup):
    rig.with_server().prolog(ALL_GPUS)
    add_gpu_process(node, 903, 3, 100 * GIB, cgroup=cgroup)
    assert rig.epilog(ALL_GPUS).reason.startswith(HELD)
    assert next_steps(rig.check(2)) == next_steps(rig.start()) == ("inspect", "inspect", [903, 903])

    end_process(node, 903, 3)
    leak(node, 3)  # the driver has yet to free its memory
    assert next_steps(rig.check()) == ("none", "none", [])
    leak(node, 3, 0)
    assert (rig.check().slurm.reason, rig.server.state()) == ("", "healthy")


@pytest.mark.slow
def test_a_process_that_keeps_a_reset_gpu_from_its_test_is_named(rig, node):
    rig.with_server().prolog(ALL_GPUS)
    reset_gpu(node, 3)
    assert rig.epilog(ALL_GPUS).reason.startswith(HELD)
    add_stray(node, 3)
    assert next_steps(rig.check()) == ("inspect", "inspect", [903, 903])


@pytest.mark.parametrize("damage", [b"", b"{", b'{"causes": 3}'])
@pytest.mark.slow
def test_an_agent_that_has_lost_its_state_file_undrains_the_node(rig, damage):
    drained_for_a_leak(rig.with_server()).check()
    (rig.agent.settings.state_dir / "hold.json").write_bytes(damage)
    assert rig.start().slurm.reason == ""


@pytest.mark.slow
def test_an_undrain_does_not_overtake_the_hook_that_drains(rig, node, monkeypatch):
    rig.with_server()
    monkeypatch.setattr("preflight_agent.reporting.backend.HOOK_SECONDS", 600)
    drained_for_a_leak(rig)
    leak(node, 3, 0)
    assert (rig.check().slurm.updates, bool(rig.agent.pending_tests.reason)) == ([], True)


@pytest.mark.parametrize(("observe", "reason"), [([], PORT_DOWN), (["rdma.*"], "")])
@pytest.mark.slow
def test_a_leaks_drain_becomes_a_faults_only_with_permission(rig, observe, reason):
    drained_for_a_leak(rig.with_server(observe=observe, debounce=0))
    rig.node.set_port("ionic_3", up=False)
    leak(rig.node, 3, 0)
    assert rig.check().slurm.reason == reason
    rig.node.set_port("ionic_3", up=True)
    assert rig.check(2).slurm.reason == reason


@pytest.mark.slow
def test_an_administrators_reason_is_never_touched(rig, node):
    drained_for_a_leak(rig.with_server())
    rig.slurm.set(reason="new fans")
    leak(node, 3, 0)
    assert (rig.check(2).slurm.updates, rig.slurm.reason) == ([], "new fans")


@pytest.mark.slow
def test_the_node_is_undrained_once_slurm_can_be_read_again(rig, node):
    drained_for_a_leak(rig.with_server())
    rig.slurm.set(down="")
    leak(node, 3, 0)
    assert rig.check(2).slurm.updates == []
    (rig.slurm.folder / "down").unlink()
    assert rig.check().slurm.reason == ""


@pytest.mark.slow
def test_a_dead_server_strands_no_node(rig, node):
    drained_for_a_leak(rig.with_server()).server.close()
    assert rig.check().slurm.reason.startswith(HELD)
    leak(node, 3, 0)
    assert rig.check().slurm.reason == ""


@pytest.mark.slow
def test_undraining_is_left_to_a_server_that_reconciles(rig, node):
    drained_for_a_leak(rig.with_server(slurm=True, scontrol="/bin/false"))
    leak(node, 3, 0)
    assert (rig.check().agent.pending_tests.reason, rig.slurm.updates) == (None, [])


@pytest.mark.slow
def test_each_reset_requires_one_test_even_across_a_restart(rig, node):
    rig.with_server().prolog("0")
    reset_gpu(node, 3)
    reason = rig.epilog("0").reason
    assert (reason.startswith(HELD), mentions(reason, "reset", "liveness")) == (True, True)
    assert rig.prolog("0").action == "refuse"
    assert rig.check().slurm.reason == ""
    assert rig.start().prolog("0") == ADMIT
    reset_gpu(node, 3, at=200)
    assert rig.prolog("0").action == "refuse"


@pytest.mark.parametrize(("hours", "is_held"), [(1, True), (3, False)])
def test_a_reset_requires_a_test_while_the_check_warns(rig, monkeypatch, hours, is_held):
    monkeypatch.setattr("preflight_agent.reporting.backend.HOOK_SECONDS", 600)
    reset_gpu(rig.node, 3, at=0)
    log_of_gpu(rig.node, 0, "all is well", at=hours * 3600)
    reasons = rig.with_server().server.get("nodes/n001")["reasons"]
    assert any(reason.startswith("held: ") for reason in reasons) == is_held
    assert any(reason.startswith("kernel.gpu") for reason in reasons) == is_held


def with_worker(rig, monkeypatch, *tampering):
    rig.with_server(node_settings={"bench_python": python_with(*tampering), "return_passes": 2})
    monkeypatch.setattr(rig.agent, "why_tests_disabled", lambda: None)
    monkeypatch.setattr("preflight_agent.loop.liveness.MAX_RETRY_SECONDS", 0)
    rig.agent.liveness._retry_seconds = 0
    return rig


def after_a_test(rig):
    rig.check()
    wait_for(lambda: not rig.agent.liveness.is_running, "the test to end", timeout=120)
    with pytest.MonkeyPatch.context() as patch:  # a check run that starts no further test
        patch.setattr(rig.agent.liveness, "start_if_due", lambda run: None)
        return rig.check()


@pytest.mark.slow
def test_without_torch_the_pending_test_is_skipped_and_logged(rig, node, monkeypatch, caplog):
    reset_gpu(with_worker(rig, monkeypatch, NO_TORCH).node, 3)
    assert rig.epilog().action == "refuse"
    assert after_a_test(rig).slurm.reason == ""
    assert any(mentions(each, "import", "torch") for each in caplog.messages)


@pytest.mark.slow
def test_no_test_runs_on_a_gpu_that_a_job_has_or_is_using(rig, node, monkeypatch):
    with_worker(rig, monkeypatch, NO_TORCH).prolog("3")
    reset_gpu(node, 3)
    assert after_a_test(rig).agent.pending_tests.reason
    rig.epilog("3")
    add_gpu_process(node, 71, 3, GIB)
    assert after_a_test(rig).agent.pending_tests.reason
    end_process(node, 71, 3)
    rig.agent.jobs.start(Job("42", "4"))
    assert after_a_test(rig).agent.pending_tests.reason is None


@pytest.mark.parametrize("status", ["pass", "fail"])
@pytest.mark.slow
def test_a_suspicious_line_gets_one_test_and_only_a_failed_one_keeps_jobs_away(
    rig, node, monkeypatch, status
):
    tested = []

    def check_gpu_liveness(facts, gpus, python, cancel):
        tested.append(gpus)
        found = {"check": "bench.liveness", "status": status, "message": "as the test says"}
        return [Finding(component=gpu, **found) for gpu in gpus]

    monkeypatch.setattr("preflight_agent.loop.liveness.check_gpu_liveness", check_gpu_liveness)
    monkeypatch.setattr("preflight_agent.loop.liveness.SUSPECT_INTERVAL_SECONDS", 0)
    log_of_gpu(with_worker(rig, monkeypatch).node, 2, "no-retry page fault (src_id:0)")
    log_of_gpu(node, 3, "SMU: No response msg_reg: 21 resp_reg: 0")
    rig.agent.jobs.start(Job("42", "3"))
    assert (after_a_test(rig).agent.pending_tests.reason, tested) == (None, [])
    rig.agent.jobs.end(Job("42", "3"))
    assert bool(after_a_test(rig).agent.pending_tests.reason) == (status == "fail")
    assert tested == [[gpu_address(3)]]
    if status == "pass":
        assert (after_a_test(rig).slurm.updates, len(tested)) == ([], 1)


@pytest.mark.slow
def test_a_job_stops_the_test_which_stays_pending(rig, node, monkeypatch):
    reset_gpu(with_worker(rig, monkeypatch, "import time; time.sleep(60)").node, 3)
    assert rig.check().agent.liveness.is_running
    rig.prolog()
    wait_for(lambda: not rig.agent.liveness.is_running, "the worker to stop")
    assert rig.agent.pending_tests.reason


@pytest.mark.slow
def test_a_failed_test_is_a_fault_and_must_then_pass_several_times(
    rig, node, monkeypatch, tmp_path
):
    repaired = tmp_path / "mended"
    fault = after_each_call(
        "torch.mm", f"os.path.exists({str(repaired)!r}) or result.fill_(float('nan'))"
    )
    reset_gpu(with_worker(rig, monkeypatch, fake_gpus(3), fault).node, 3)
    assert rig.epilog().action == "refuse"
    assert after_a_test(rig).slurm.reason.startswith(f"pf:bench.liveness {gpu_address(3)}: ")
    repaired.touch()
    assert after_a_test(rig).agent.pending_tests.reason
    assert after_a_test(rig).agent.pending_tests.reason is None
    problems = rig.server.get("nodes/n001")["problems"]
    assert [each["code"] for each in problems] == ["drained", "warning"]  # the reset in its log


@pytest.mark.slow
def test_each_gpu_gets_its_own_finding_and_fails_only_for_its_own_error(node, monkeypatch):
    monkeypatch.setattr("preflight.bench.gpu_liveness.TIMEOUT_SECONDS", 8)
    trouble = """
def fail(words):
    raise RuntimeError(words)
trouble = [
    lambda: None,
    lambda: fail("HIP error: unspecified launch failure"),
    lambda: fail("HIP error: invalid device function"),
    lambda: os._exit(3),
    lambda: time.sleep(60),
]"""
    python = python_with(
        fake_gpus(0, 1, 2, 3, 4), trouble, after_each_call("torch.mm", "trouble[current[0]]()")
    )
    facts, gpus = gather_facts(open_machine(node.root)), [gpu_address(slot) for slot in range(6)]
    found = check_gpu_liveness(facts, gpus, python, threading.Event())
    assert [f.status.value for f in found] == ["pass", "fail", "skip", "fail", "fail", "skip"]
    assert [f.action for f in found] == [None, "reboot", None, "reboot", "reboot", None]
    assert mentions(found[3].message, "code 3")
    assert mentions(found[4].message, "8 s")


def test_a_wrong_result_in_the_liveness_test_asks_for_no_reboot(monkeypatch):
    gpu = gpu_address(0)
    monkeypatch.setattr("preflight.bench.gpu_liveness.ForkServer", MagicMock())
    monkeypatch.setattr(
        "preflight.bench.gpu_liveness._test_gpus", lambda *_: [(gpu, {"kind": "wrong"})]
    )
    (found,) = check_gpu_liveness(None, [gpu], [], threading.Event())
    assert (found.status, found.action) == ("fail", "inspect")
