"""Local mode, and the health check that runs without an agent."""

import json
import os
import shutil
import threading

import pytest

from preflight.model.errors import PreflightError
from preflight_agent import kill_switch
from preflight_agent.loop.agent import open_agent
from preflight_agent.reporting.local_backend import NO_BUDGET_WARNING
from preflight_cli.commands import healthcheck
from preflight_cli.settings import load_settings
from tests.support.gating import ALL_GPUS, PORT_DOWN, leak, log_of_gpu, reset_gpu
from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, REPO, preflight, run
from tests.support.reports import finding, report
from tests.support.site import divert_syslog


def later(rig, seconds):
    backend = rig.agent._backend
    clock = backend._clock
    backend._clock = lambda: clock() + seconds
    return rig.check()


def with_port(rig, up):
    rig.node.set_port("ionic_3", up=up)
    return rig


@pytest.mark.slow
def test_a_healthy_node_leaves_slurm_and_the_disk_alone(rig):
    state = rig.in_local_mode().agent.settings.state_dir / "local.json"
    written = state.stat().st_mtime_ns
    assert (rig.check(3).prolog().action, len(rig.slurm.calls)) == ("admit", 1)
    assert state.stat().st_mtime_ns == written


@pytest.mark.slow
def test_it_refuses_at_once_but_drains_ahead_only_what_lasts(rig):
    with_port(rig.in_local_mode(debounce=600), up=False).check(2)
    later(with_port(rig, up=True), 700)
    assert with_port(rig, up=False).check(2).slurm.updates == []
    assert later(rig, 700).check(2).slurm.reason == PORT_DOWN
    assert len(rig.slurm.updates) == 1
    assert rig.prolog().reason == PORT_DOWN


@pytest.mark.parametrize("settings", [{"mode": "observe"}, {"observe": ["rdma.*"]}])
def test_what_is_only_observed_is_only_logged(rig, caplog, settings):
    with_port(rig, up=False).in_local_mode(debounce=0, **settings).check()
    assert (rig.prolog().action, rig.slurm.updates) == ("admit", [])
    assert sum(mentions(each, "would have drained", PORT_DOWN) for each in caplog.messages) == 1


def test_the_kill_switch_drains_nothing(rig):
    kill_switch.switch_off(load_settings().state_dir, "")
    with_port(rig, up=False).in_local_mode(debounce=0)
    assert (rig.prolog().action, rig.slurm.updates) == ("admit", [])


def test_under_root_slurm_is_left_alone_unless_the_settings_name_it(rig, monkeypatch, caplog):
    monkeypatch.setenv("PATH", f"{rig.slurm.folder}:{os.environ['PATH']}")
    leak(with_port(rig, up=False).node, 3)
    rig.in_local_mode(debounce=0, scontrol=None).prolog("3")
    assert rig.slurm.calls == []
    assert "`scontrol`" in caplog.text


@pytest.mark.slow
def test_a_repaired_node_returns_after_its_passes_until_it_has_relapsed_too_often(rig):
    rig.in_local_mode(debounce=0, auto_undrain=True, max_relapses=1)
    with_port(rig, up=False).check()
    assert with_port(rig, up=True).check(2).slurm.reason == PORT_DOWN
    assert rig.start().slurm.reason == ""
    with_port(rig, up=False).check()
    assert with_port(rig, up=True).check(5).slurm.reason == PORT_DOWN


@pytest.mark.slow
def test_an_unknown_result_does_not_count_as_a_pass(rig, node):
    with_port(rig, up=False).in_local_mode(debounce=0, auto_undrain=True)
    with_port(rig, up=True).check()
    node.write("/sys/class/infiniband/ionic_3/ports/1", {"state": b"\xff", "phys_state": b"\xff"})
    assert rig.check(4).slurm.reason == PORT_DOWN


def test_a_check_that_now_only_warns_has_passed_as_it_would_on_the_server(rig):
    backend = rig.in_local_mode(debounce=0, auto_undrain=True, return_passes=1).agent._backend
    for status, reason in (("fail", "pf:rdma.link ionic_3: fail"), ("warn", "")):
        seen = report("n001", findings=[finding(status)])
        backend.sync_drain(seen, backend.send(seen))
        assert rig.slurm.reason == reason


@pytest.mark.slow
def test_without_auto_undrain_only_an_operator_returns_it(rig):
    with_port(rig, up=False).in_local_mode(debounce=0)
    assert with_port(rig, up=True).check(4).slurm.reason == PORT_DOWN


@pytest.mark.slow
def test_an_event_outlasts_a_reboot_until_an_operator_resumes_the_node(rig, node):
    log_of_gpu(node, 3, "GPU reset(2) failed")
    rig.in_local_mode(auto_undrain=True, return_passes=1)
    node.write("", {"/dev/kmsg": "5,0,0,-;Linux", "/proc/sys/kernel/random/boot_id": "second"})
    assert rig.start().check(2).slurm.reason.startswith("pf:kernel.gpu")
    rig.slurm.set(reason="")
    assert (rig.prolog().action, rig.check().slurm.reason) == ("admit", "")


def test_a_booting_node_is_held_and_released_without_auto_undrain(rig, node):
    node.write("/proc", {"uptime": "30 30"})
    assert (
        with_port(rig, up=False)
        .in_local_mode()
        .slurm.reason.startswith("pf:held booting: rdma.link")
    )
    assert with_port(rig, up=True).check().slurm.reason == ""


def test_a_node_that_never_comes_up_is_then_drained_for_its_fault(rig, node):
    node.write("/proc", {"uptime": "30 30"})
    assert later(with_port(rig, up=False).in_local_mode(), 600).slurm.reason == PORT_DOWN


@pytest.mark.slow
def test_a_drain_for_leaked_vram_ends_by_itself(rig, node):
    leak(rig.in_local_mode().node, 3)
    assert rig.epilog(ALL_GPUS).action == "refuse"
    assert rig.check().slurm.reason.startswith("pf:held after a job")
    leak(node, 3, 0)
    assert rig.check().slurm.reason == ""


@pytest.mark.parametrize("reason", ["new fans", "pf:kernel.gpu: of which nothing is on record"])
def test_a_drain_that_it_did_not_make_is_not_ended(rig, reason):
    rig.slurm.set(reason=reason)
    assert rig.in_local_mode(auto_undrain=True, return_passes=1).check(2).slurm.updates == []


@pytest.mark.slow
def test_an_administrators_reason_lasts_through_fault_and_repair(rig):
    rig.slurm.set(reason="new fans")
    with_port(rig, up=False).in_local_mode(debounce=0, auto_undrain=True, return_passes=1).prolog()
    assert with_port(rig.check(), up=True).check(2).slurm.updates == []


def health_check(rig, **settings):
    settings = {"local": True, "mode": "enforce", "debounce": 0.01} | rig._settings | settings
    with open_agent(load_settings(**settings), rig.node.root, is_daemon=False) as agent:
        healthcheck.check_once(agent)
    return rig.slurm


@pytest.mark.slow
def test_health_checks_drain_and_return_a_node_and_otherwise_spare_slurm(rig):
    assert len(health_check(rig).calls) == len(health_check(rig).calls) == 1
    assert health_check(with_port(rig, up=False)).reason == PORT_DOWN
    with_port(rig, up=True)
    assert [health_check(rig, auto_undrain=True).reason for _ in range(3)] == [
        PORT_DOWN,
        PORT_DOWN,
        "",
    ]


@pytest.mark.slow
def test_a_health_check_with_no_state_folder_still_debounces_drains_and_releases(rig, monkeypatch):
    lost = {"state_dir": "/dev/null/state"}
    rig.slurm.set(reason="pf:held booting: rdma.link")
    reset_gpu(rig.node, 3)
    with monkeypatch.context() as patch:
        patch.setattr(healthcheck, "time", FakeTime(lambda: with_port(rig, up=True)))
        assert health_check(with_port(rig, up=False), **lost).updates[-1].endswith("UNDRAIN")
    assert len(rig.slurm.updates) == 1
    assert health_check(with_port(rig, up=False), **lost).reason == PORT_DOWN


class FakeTime:
    monotonic = staticmethod(healthcheck.time.monotonic)

    def __init__(self, meanwhile):
        self.sleep = lambda seconds: meanwhile()


@pytest.mark.parametrize(("mode", "reason"), [("enforce", PORT_DOWN), ("observe", "")])
@pytest.mark.slow
def test_with_a_token_a_health_check_drains_only_with_permission(rig, mode, reason):
    rig.with_server(mode)
    assert health_check(with_port(rig, up=False), local=False).reason == reason
    assert rig.server.state() == "blocked"


@pytest.mark.slow
def test_with_a_token_a_health_check_ends_its_own_boot_drain(rig, node):
    rig.with_server()
    node.write("/proc", {"uptime": "30 30", "sys/kernel/random/boot_id": "second"})
    assert health_check(with_port(rig, up=False), local=False).reason.startswith("pf:held booting")
    assert health_check(with_port(rig, up=True), local=False).reason == ""


def test_a_health_check_that_hangs_gives_up_and_drains_nothing(rig, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(healthcheck, "DEADLINE_SECONDS", 0.1)
    monkeypatch.setattr(healthcheck, "_run_cycle", lambda *_: never.wait(60))
    with pytest.raises(PreflightError, match=r"\b0\.1 s"):
        health_check(rig)
    never.set()


@pytest.mark.slow
def test_a_health_check_is_skipped_while_another_or_the_agent_runs(rig, processes):
    env, root = {"PREFLIGHT_SCONTROL": rig.slurm.scontrol}, ("--root", rig.node.root)
    with healthcheck.exclusive_run(load_settings().state_dir):
        assert mentions(preflight("healthcheck", *root, env=env).stdout, "another", "health check")
    agent = processes.start("agent", PREFLIGHT, "agent", "--local", *root, env=env)
    agent.wait_for_output("INFO .*healthy")
    assert NO_BUDGET_WARNING in agent.output
    assert "agent" in preflight("healthcheck", *root, env=env).stdout
    agent.process.kill()
    agent.process.wait()
    assert json.loads(preflight("healthcheck", "--json", *root, env=env).stdout)["admit"]


@pytest.mark.slow
def test_the_wrapper_needs_no_path_and_takes_slurms_name_for_the_node(rig, tmp_path):
    syslog = divert_syslog(tmp_path / "bin")
    wrapper = shutil.copy(REPO / "deploy/bin/preflight-healthcheck", tmp_path)
    (tmp_path / "preflight").symlink_to(PREFLIGHT)
    config = tmp_path / "preflight.toml"
    config.write_text('mode = "enforce"\ndebounce = 0\n')
    env = [
        f"PATH={tmp_path / 'bin'}",  # only so that the machine's own syslog is spared
        "SLURMD_NODENAME=gpu07",
        f"PREFLIGHT_CONFIG={config}",
        f"PREFLIGHT_SCONTROL={rig.slurm.scontrol}",
        f"PREFLIGHT_STATE_DIR={os.environ['PREFLIGHT_STATE_DIR']}",
    ]
    done = run("env", "-i", *env, wrapper, "--root", with_port(rig, up=False).node.root)
    assert done.returncode == 1, done.stderr
    assert rig.slurm.updates == [f"update NodeName=gpu07 State=DRAIN Reason={PORT_DOWN}"]
    assert PORT_DOWN in syslog.read_text()
