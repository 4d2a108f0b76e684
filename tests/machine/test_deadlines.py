"""Tests that hung reads and commands time out without affecting anything else."""

import os
import signal
import threading
import time

import psutil
import pytest

from preflight.machine import open_machine
from preflight.machine.commands import CommandRunner
from preflight.machine.deadlines import Probe
from preflight.simulate.node import nic_address
from tests.support.checking import make_inspector, problems
from tests.support.processes import PREFLIGHT, survivors, wait_for


def test_a_hanging_file_affects_only_its_own_findings_and_leaks_one_thread(node, hang):
    hang("/proc/sys/kernel/numa_balancing")
    agent = make_inspector(node)
    before = threading.active_count()
    for _ in range(3):
        assert problems(agent.inspect()) == {("numa.balancing", "node"): "unknown"}
    assert threading.active_count() <= before + 1


def test_a_device_whose_every_file_hangs_affects_only_its_own_findings(node, hang):
    folder = f"/sys/bus/pci/devices/{nic_address(3)}"
    for name in ("aer_dev_fatal", "config", "current_link_speed", "current_link_width"):
        hang(f"{folder}/{name}")
    found = problems(make_inspector(node).inspect())
    assert found["pcie.width", nic_address(3)] == "unknown"
    assert set(found.values()) == {"unknown"}
    assert not any(nic_address(4) in key or "ionic_4" in key for key in found)


def test_a_live_kernel_log_that_is_slow_to_filter_is_not_taken_for_a_hang(tmp_path, monkeypatch):
    log = tmp_path / "kmsg"
    log.write_text("a record")
    monkeypatch.setattr("preflight.machine.live.KERNEL_LOG", str(log))
    monkeypatch.setattr("preflight.machine.deadlines.READ_SECONDS", 0.3)
    machine = open_machine(None)
    probe = Probe("the log", lambda: machine.excerpt(str(log), lambda text: time.sleep(1) or text))
    machine.probe_state.watchdog.run(probe)
    assert probe.result == "a record"


def test_a_crashing_probe_affects_only_its_own_findings(node, monkeypatch):
    monkeypatch.setattr("preflight.checks.facts.probe_numa", lambda _: 1 / 0)
    found = problems(make_inspector(node).inspect())
    assert set(found.values()) == {"unknown"}
    assert {check.partition(".")[0] for check, _ in found} == {"numa"}


def test_a_command_that_hangs_is_killed_with_its_children_and_keeps_its_output():
    output = CommandRunner().run("test", ["sh", "-c", "sleep 600 & echo $!; wait"], timeout=0.5)
    assert output.hung
    child = int(output.stdout)
    wait_for(lambda: not psutil.pid_exists(child) or not survivors([psutil.Process(child)]), "it")


def test_a_command_is_not_started_again_while_its_child_is_unkillable(monkeypatch, tmp_path):
    """As `stat` on a dead NFS mount, or an SMI tool on a wedged driver."""
    commands, starts = CommandRunner(), tmp_path / "starts"
    stuck = ["sh", "-c", f"echo $$ >> {starts}; exec sleep 600"]
    with monkeypatch.context() as unkillable:
        unkillable.setattr("os.killpg", lambda *_: None)
        assert all(commands.run("stat", stuck, timeout=0.3).hung for _ in range(5))
    (pid,) = map(int, starts.read_text().split())
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: commands.run("stat", ["true"], timeout=5).code == 0, "a fresh run")


@pytest.mark.slow
def test_time_spent_suspended_does_not_count_toward_a_timeout(tmp_path, processes):
    config, started, go = (tmp_path / name for name in ("preflight.toml", "started", "go"))
    script = f"sh -c 'touch {started}; until [ -e {go} ]; do sleep 0.05; done; sleep 0.3'"
    config.touch(0o600)
    config.write_text(f'scripts.patient = {{ command = "{script}", timeout = 2 }}')
    command = [PREFLIGHT, "check", "--only", "site", "--strict"]
    check = processes.start("check", *command, env={"PREFLIGHT_CONFIG": config}).process
    wait_for(started.exists, "the script to start")
    check.suspend()
    time.sleep(2.5)
    go.touch()
    check.resume()
    assert check.wait(30) == 0
