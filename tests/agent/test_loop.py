"""What the agent's loop reports, and when."""

import random
import socket
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from preflight.model.errors import PreflightError
from preflight_agent.hook_listener import _parse_job
from preflight_agent.hooks.client import ask_agent
from preflight_agent.loop import check_runs, jobs
from preflight_agent.loop.check_runs import FIRST_JITTER, LATER_JITTER
from preflight_agent.loop.jobs import Job
from tests.support.gating import ALL_GPUS, leak
from tests.support.processes import PREFLIGHT, run, wait_for


class SkippingCondition(threading.Condition):
    now = 0.0

    def wait(self, timeout):
        self.now += timeout


@pytest.fixture
def clock(monkeypatch):
    condition = SkippingCondition()
    monkeypatch.setattr(check_runs, "time", SimpleNamespace(monotonic=lambda: condition.now))
    monkeypatch.setattr(check_runs, "threading", SimpleNamespace(Condition=lambda: condition))
    monkeypatch.setattr(check_runs, "FIRST_JITTER", (1, 1))
    monkeypatch.setattr(check_runs, "LATER_JITTER", (1, 1))
    return condition


def delays(rig, clock, count, meanwhile=lambda: None):
    found = []
    for _ in range(count):
        meanwhile()
        before = clock.now
        rig.agent.schedule.wait()
        found.append(clock.now - before)
        rig.check()
    return found


@pytest.mark.slow
def test_a_new_failure_is_checked_often_until_the_debounce_is_over(clock, rig, node):
    assert delays(rig.with_server(), clock, 1) == [60]
    node.set_port("ionic_3", up=False)
    assert delays(rig.check(), clock, 6) == [4, 4, 4, 4, 60, 60]


@pytest.mark.slow
def test_a_booting_node_is_checked_often_until_it_passes(clock, rig, node):
    node.write("/proc", {"uptime": "30 30"})
    node.set_port("ionic_3", up=False)
    assert delays(rig.with_server(), clock, 6) == [4] * 6
    node.set_port("ionic_3", up=True)
    assert delays(rig, clock, 5)[-1] == 60


@pytest.mark.slow
def test_a_node_is_checked_often_while_a_gpu_test_is_pending(clock, rig, node):
    leak(rig.with_server("observe").node, 3)
    rig.epilog(ALL_GPUS)
    assert delays(rig, clock, 4) == [2, 4, 4, 4]
    leak(node, 3, 0)
    assert delays(rig, clock, 2) == [4, 60]


def test_agents_that_start_together_drift_apart_but_keep_their_interval(clock, monkeypatch):
    monkeypatch.setattr(check_runs, "FIRST_JITTER", FIRST_JITTER)
    monkeypatch.setattr(check_runs, "LATER_JITTER", LATER_JITTER)
    monkeypatch.setattr(check_runs, "random", random.Random(1))
    ends = []
    for _ in range(1000):
        clock.now, schedule = 0, check_runs.CheckSchedule(60)
        for _ in range(30):
            schedule.wait()
        ends.append(clock.now)
    assert max(Counter(int(end % 60) for end in ends).values()) < 35  # 17 if quite even
    assert sum(ends) / len(ends) == pytest.approx(30 * 60, rel=0.02)


def test_a_part_that_flaps_cannot_shorten_the_interval_for_ever(clock):
    schedule, passes = check_runs.CheckSchedule(60), 0
    while clock.now < 3600:
        schedule.check_often(13)
        schedule.wait()
        passes += 1
    assert check_runs.MAX_EXTRA_RUNS_PER_HOUR < passes < check_runs.MAX_EXTRA_RUNS_PER_HOUR + 60


@pytest.mark.slow
def test_job_events_are_reported_soon_but_at_a_limited_rate(clock, rig):
    assert delays(rig.with_server(), clock, 3, meanwhile=rig.prolog) == [2, 20, 20]
    assert delays(rig, clock, 1) == [60]


@pytest.mark.slow
def test_job_events_are_kept_until_they_are_acknowledged(rig, node, monkeypatch):
    def unreachable(*_):
        raise PreflightError("no answer")

    fields = b"41", b"0,1", b"ana", b"$(reboot)\n\0\xff", b"x" * 5000
    rig.with_server().gate.before_job(_parse_job("".join(f" {field.hex()}" for field in fields)))
    rig.epilog("0,1")
    rig.prolog(job="")
    with monkeypatch.context() as patch:
        patch.setattr(rig.agent._backend, "send", unreachable)
        rig.check()
    rig.check().agent.backlog.send(lambda: True)
    node.set_port("ionic_3", up=False)
    rig.prolog(job="42")
    refused, end, start = rig.check().server.get("jobs")["jobs"]
    assert [each["event"] for each in (start, end, refused)] == ["start", "end", "refused"]
    assert (start["user"], start["name"], start["gpus"]) == ("ana", "$(reboot) \ufffd", "0,1")
    assert rig.agent.jobs.unreported_events() == []


def test_without_a_server_or_an_epilog_the_records_stay_bounded():
    tracker = jobs.JobTracker()
    for number in range(3 * jobs.MAX_EVENTS):
        tracker.start(Job(str(number)))
        tracker.record_event(Job(str(number)), "start")
    assert len(tracker.running()) == jobs.MAX_RUNNING
    assert (len(tracker.unreported_events()), tracker.unreported_events()[0].job) == (
        500,
        str(2 * jobs.MAX_EVENTS),
    )


@pytest.mark.slow
def test_the_loop_reports_a_job_without_waiting_for_its_interval(rig, monkeypatch):
    monkeypatch.setattr(check_runs, "JOB_REPORT_DELAY_SECONDS", 0)
    rig.with_server(node_settings={"interval": 3600})
    stop, ready = threading.Event(), threading.Event()
    loop = threading.Thread(target=rig.agent.run, args=(stop, ready.set), daemon=True)
    loop.start()
    assert ready.wait(30)
    rig.prolog()
    wait_for(lambda: rig.server.get("jobs")["jobs"], "the job's start")
    stop.set()
    loop.join(30)
    assert not loop.is_alive()


@pytest.mark.slow
def test_systemd_is_notified_although_the_server_does_not_answer(rig, processes, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, socket.socket() as server:
        systemd.bind("")
        systemd.settimeout(60)
        server.bind(("127.0.0.1", 0))
        server.listen()
        env = {
            "NOTIFY_SOCKET": f"@{systemd.getsockname()[1:].decode()}",
            "PREFLIGHT_SERVER": f"http://127.0.0.1:{server.getsockname()[1]}",
            "PREFLIGHT_TOKEN": "pf_unused",
            "PREFLIGHT_STATE_DIR": tmp_path / "state",
            "PREFLIGHT_SCONTROL": rig.slurm.scontrol,
        }
        agent = processes.start("agent", PREFLIGHT, "agent", "--root", rig.node.root, env=env)
        assert systemd.recv(100) == b"READY=1"
        assert "ERROR" not in agent.output  # so no call to the server has timed out yet
        assert ask_agent(str(tmp_path / "state"), "prolog\n", 20) == "admit"


@pytest.mark.slow
def test_the_agent_does_not_load_the_command_line_of_httpx():
    source = (
        "import sys; from preflight_cli.main import main; sys.argv[1:] = ['agent']\n"
        "try: main()\n"  # with no token, it stops after its imports
        "finally: print('httpx' in sys.modules, sys.modules.get('httpx._main'))"
    )
    done = run(sys.executable, "-c", source)
    assert (done.returncode, done.stdout) == (2, "True None\n")
