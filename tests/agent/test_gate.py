"""The agent's replies to the prolog."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.checks.runner import Inspector
from preflight.model.profile import Profile
from preflight.model.settings import Script
from preflight.model.units import GIB, MIB
from preflight.simulate.node import add_gpu_process, gpu_address, set_library_output, swap_in_h100s
from preflight_agent.hook_handler import Gate, HookReply
from preflight_agent.loop.agent import Agent
from preflight_agent.loop.jobs import Job
from tests.support.checking import advance_time, only_finding
from tests.support.gating import ALL_GPUS, PORT_DOWN, add_stray, leak
from tests.support.messages import in_order, mentions
from tests.support.processes import preflight

ADMIT = HookReply("admit")


def count_calls(monkeypatch, owner, name, before=lambda count: None):
    calls, real = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        before(len(calls))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_healthy_node_admits_after_one_recheck_and_calls_nothing(rig, node, monkeypatch):
    add_gpu_process(node, 71, 0, 150 * GIB)
    rig.with_server()
    folder, slurm_calls = rig.agent.settings.state_dir, rig.slurm.calls
    rechecks = count_calls(monkeypatch, rig.agent.checks, "recheck")
    requests = count_calls(monkeypatch, rig.agent._backend._client, "ask")
    assert rig.prolog("0,1") == rig.epilog("0,1") == ADMIT
    assert (len(rechecks), requests, rig.slurm.calls) == (2, [], slurm_calls)
    assert [path.name for path in folder.iterdir()] == ["profile.json"]


@pytest.mark.parametrize(
    ("job", "seconds", "rechecks"), [("41", 60, 1), ("40", 60, 2), ("41", 0, 2)]
)
def test_an_announced_recheck_serves_only_that_prolog(
    rig, node, monkeypatch, job, seconds, rechecks
):
    monkeypatch.setattr("preflight_agent.hook_handler.ANNOUNCEMENT_SECONDS", seconds)
    calls = count_calls(monkeypatch, rig.in_local_mode().agent.checks, "recheck")
    rig.gate.announce(job)
    rig.gate._announced[-1].result(30)
    assert (rig.prolog(job="41"), len(calls)) == (ADMIT, rechecks)
    node.set_port("ionic_3", up=False)
    assert rig.prolog(job="41") == HookReply("refuse", PORT_DOWN)


@pytest.mark.slow
def test_a_burst_of_prologs_shares_its_work_and_all_are_refused(rig, node, monkeypatch):
    node.set_port("ionic_3", up=False)
    rig.with_server()
    together, pause = threading.Barrier(64), lambda _: threading.Event().wait(0.2)
    rechecks = count_calls(monkeypatch, rig.agent.checks, "recheck", pause)
    drain_requests = count_calls(monkeypatch, rig.agent, "request_drain", pause)

    def prolog(number):
        together.wait(30)
        return rig.gate.before_job(Job(str(number)))

    with ThreadPoolExecutor(64) as pool:
        assert set(pool.map(prolog, range(64))) == {HookReply("refuse", PORT_DOWN)}
    assert max(len(rechecks), len(drain_requests)) < 8
    assert len({job["job"] for job in rig.check().server.get("jobs", limit=100)["jobs"]}) == 64


@pytest.mark.slow
def test_a_port_that_is_back_a_moment_later_costs_nothing(rig, node, monkeypatch):
    rig.with_server()
    count_calls(
        monkeypatch, rig.agent.checks, "recheck", lambda n: node.set_port("ionic_3", up=n == 2)
    )
    assert (rig.prolog(), rig.server.state()) == (ADMIT, "healthy")
    assert rig.prolog() == HookReply("refuse", PORT_DOWN)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "observe"}, "observe"),
        ({"drain_at_least": 0, "drain_window_pct": 0}, "budget"),
    ],
)
@pytest.mark.slow
def test_without_drain_permission_a_faulty_node_admits_and_says_why(rig, node, settings, words):
    rig.with_server(**settings)
    node.set_port("ionic_3", up=False)
    reply = rig.prolog()
    assert (reply.action, mentions(reply.reason, words, "rdma.link")) == ("admit", True), reply


@pytest.mark.parametrize(("is_latched", "action"), [(False, "admit"), (True, "refuse")])
def test_a_fault_that_is_gone_admits_at_once_unless_it_latched(
    rig, node, monkeypatch, is_latched, action
):
    ras = f"/sys/bus/pci/devices/{gpu_address(3)}/ras"
    node.write(ras, {"umc_err_count": f"ue: {is_latched:d}\nce: 0"})
    node.set_port("ionic_3", up=False)
    requests = count_calls(monkeypatch, rig.with_server().agent, "request_drain")
    node.write(ras, {"umc_err_count": "ue: 0\nce: 0"})
    node.set_port("ionic_3", up=True)
    assert (rig.prolog().action, len(requests)) == (action, is_latched)


@pytest.mark.slow
def test_the_last_receipt_counts_until_it_expires(rig):
    rig.with_server()
    rig.server.operator.post("/api/v1/nodes/n001/block", json={"reason": "smoke"})
    assert rig.check().prolog().reason.endswith("smoke")
    rig.server.close()
    reply = rig.prolog()
    assert (reply.action, mentions(reply.reason, "smoke")) == ("admit", True)
    rig.agent.settings = rig.agent.settings.model_copy(update={"silent_after": 1e-6})
    assert rig.prolog() == ADMIT


@pytest.mark.parametrize(("up", "action"), [(True, "admit"), (False, "refuse")])
def test_when_the_recheck_hangs_the_last_full_run_decides(rig, node, monkeypatch, up, action):
    node.set_port("ionic_3", up=up)
    rig.with_server()
    never = threading.Event()
    monkeypatch.setattr(rig.agent.checks, "recheck", lambda *_: never.wait(60))
    monkeypatch.setattr("preflight_agent.hook_handler.RECHECK_SECONDS", 0.1)
    assert rig.prolog().action == action
    never.set()


@pytest.mark.slow
def test_a_failure_that_rechecks_skip_blocks_until_a_full_run_passes(rig, tmp_path):
    fixed = tmp_path / "fixed"
    script = Script(command=["test", "-e", str(fixed)], severity="fail")
    rig.with_server()
    live = Inspector(None, Profile(), "n001", {"fans": script})
    agent = Agent(rig.agent.settings, live, rig.agent._backend)
    agent.check_and_report()
    assert Gate(agent).before_job(Job()).reason.startswith("pf:site.fans")
    fixed.touch()
    rig.server.operator.post("/api/v1/nodes/n001/release")
    agent.check_and_report()
    assert Gate(agent).before_job(Job()) == ADMIT


@pytest.mark.parametrize("occupy", [leak, add_stray])
@pytest.mark.slow
def test_only_the_jobs_own_gpus_must_be_free(rig, node, occupy):
    rig.with_server()
    occupy(node, 3)
    assert rig.prolog("0,1") == rig.prolog("") == ADMIT
    assert in_order(rig.prolog("2,3").reason, "pf:held after a job:", gpu_address(3), "100.3 GiB")
    assert rig.prolog("0,1", job="42") == ADMIT


@pytest.mark.slow
def test_a_leak_that_has_become_a_fault_refuses_only_jobs_on_that_gpu(rig, node):
    leak(node, 3)
    rig.with_server()
    advance_time(rig.agent.checks.inspector, 400)
    assert rig.check().server.state() == "blocked"
    assert rig.prolog("0") == ADMIT
    assert rig.prolog("3").reason.startswith("pf:gpu.vram_leak")


def test_other_jobs_and_small_strays_are_in_nobodys_way(rig, node):
    rig.with_server()
    add_gpu_process(node, 71, 0, 150 * GIB)
    add_stray(node, 1, 600 * MIB)
    assert rig.prolog("1,2,3") == ADMIT


@pytest.mark.slow
def test_memory_that_is_still_being_given_back_refuses_no_job(rig, node, monkeypatch):
    rig.with_server()
    count_calls(monkeypatch, rig.agent.checks, "recheck", lambda n: leak(node, 3, 4 + 180 // n))
    assert (rig.prolog("3"), rig.agent.pending_tests.reason) == (ADMIT, None)


def test_leaks_refuse_no_job_if_the_profile_turns_their_checks_down(rig, node, tmp_path):
    profile = tmp_path / "profile.toml"
    profile.write_text(
        '[checks."gpu.processes"]\nseverity = "off"\n[checks."gpu.vram_leak"]\nseverity = "warn"\n'
    )
    rig.with_server(node_settings={"profile": profile})
    leak(node, 2)
    add_stray(node, 3)
    assert rig.prolog(ALL_GPUS) == ADMIT


def found_in_another_order(rig):
    first, second = (rig.node.path(f"{KFD_NODES}/{number}") for number in (2, 3))
    first.rename(spare := first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


def partitioned(rig):
    shutil.copytree(rig.node.path(f"{KFD_NODES}/9"), rig.node.path(f"{KFD_NODES}/10"))


@pytest.mark.parametrize(
    ("change", "gpus", "is_sure"),
    [
        (found_in_another_order, "0", False),
        (found_in_another_order, "0,1", True),
        (lambda rig: rig.slurm.set(gres="gpu:7"), "0", False),
        (lambda rig: rig.slurm.set(down=""), "0", False),
        (lambda rig: rig.slurm.set(down=""), "0,7", True),
        (lambda rig: rig.slurm.set(down=""), "128,129,130,131,132,133,134,135", True),
        (partitioned, ALL_GPUS, False),
        (partitioned, f"{ALL_GPUS},8", True),
        (lambda rig: None, f"{ALL_GPUS},8", False),
    ],
)
def test_gpu_indexes_identify_a_gpu_only_where_that_is_certain(rig, change, gpus, is_sure):
    change(rig)
    agent = rig.in_local_mode().agent
    found = agent.job_gpus.certain_overlap(
        Job("1", gpus), {gpu_address(0)}, agent.checks.last_full_run
    )
    assert found == ({gpu_address(0)} if is_sure else set())


@pytest.mark.parametrize("text", ["", "NoDevFiles", "0,,1", "0-7", "٣", "1" * 5000])
def test_malformed_gpu_indexes_are_ignored(text):
    assert Job("1", text).gpu_indexes == set()


def test_what_nvml_said_of_a_job_that_has_since_ended_is_no_leak(rig, node):
    swap_in_h100s(node)
    set_library_output(node, "nvml", {gpu_address(3): {"memory": [70 * GIB, 80 * GIB]}})
    assert rig.with_server().agent.checks.last_full_run.leaks
    set_library_output(node, "nvml")
    assert rig.prolog(ALL_GPUS) == ADMIT


@pytest.mark.slow
def test_our_workers_vram_is_never_a_fault_but_a_later_leak_is(rig, node, monkeypatch):
    monkeypatch.setattr("preflight_agent.loop.leaked_vram.RECENT_SECONDS", 0)
    checks = rig.with_server().agent.checks
    with checks.worker_vram.using([gpu_address(3)]):
        leak(node, 3, 16)
    checks.inspector.earlier.clear()
    rig.check()
    advance_time(checks.inspector, 400)
    finding = only_finding(rig.agent.check_and_report(), "gpu.vram_leak", gpu_address(3))
    assert (finding.status, "benchmark" in finding.message) == ("warn", True)
    assert rig.prolog(ALL_GPUS) == rig.epilog(ALL_GPUS) == ADMIT
    leak(node, 3, 120)
    assert rig.epilog(ALL_GPUS).action == "refuse"


@pytest.mark.slow
def test_the_prolog_waits_for_our_benchmarks_memory(rig, node, monkeypatch):
    checks = rig.with_server().agent.checks
    with checks.worker_vram.using([gpu_address(3)]):
        pass
    rechecks = count_calls(monkeypatch, checks, "recheck", lambda n: leak(node, 3, 16 * (n < 3)))
    assert (rig.prolog(ALL_GPUS), len(rechecks)) == (ADMIT, 3)


@pytest.mark.slow
def test_the_kill_switch_is_reported_and_nothing_is_refused_until_it_is_undone(rig, node):
    node.set_port("ionic_3", up=False)
    rig.with_server()
    assert preflight("off", "--reason", "ticket 12").returncode == 0
    assert rig.agent.why_unavailable().endswith("ticket 12")
    assert (rig.prolog().action, rig.server.get("drains")["budget"]["in_all"]) == ("admit", 0)
    assert preflight("on").returncode == 0
    assert rig.prolog().action == "refuse"


@pytest.mark.parametrize("settings", ["mode = ", 'state_dir = "/dev/null/state"'])
@pytest.mark.slow
def test_the_kill_switch_needs_no_valid_settings_and_no_state_folder(tmp_path, settings):
    config = tmp_path / "preflight.toml"
    config.write_text(settings)
    env = {"PREFLIGHT_CONFIG": config, "PREFLIGHT_STATE_DIR": ""}
    assert preflight("off", env=env).returncode == 0
    assert (tmp_path / "off").exists()
    assert preflight("on", env={"PREFLIGHT_CONFIG": config}).returncode == 2 * ("mode" in settings)
    assert (tmp_path / "off").exists() == ("mode" in settings)


def test_a_fault_that_cannot_be_confirmed_in_time_is_let_through_but_logged(
    rig, node, monkeypatch, caplog
):
    rig.in_local_mode()
    node.set_port("ionic_3", up=False)
    rechecks = [rig.agent.checks.recheck(), None]  # the second is late
    monkeypatch.setattr(rig.gate, "_recheck", lambda *_, **__: rechecks.pop(0))

    assert rig.prolog().action == "admit"
    assert any(mentions(message, "rdma.link ionic_3", "confirm") for message in caplog.messages)
