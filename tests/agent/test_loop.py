"""What the agent's loop tells the server, and when."""

import random
import socket
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from preflight.model.errors import PreflightError
from preflight_agent import check_runs, jobs
from preflight_agent.check_runs import FIRST_PAUSE, LATER_PAUSES
from preflight_agent.hooks.client import ask_agent
from preflight_agent.jobs import Job
from tests.support.gating import ALL_GPUS, leak
from tests.support.processes import PREFLIGHT, wait_for


class SkippingCondition(threading.Condition):
    now = 0.0

    def wait(self, timeout):
        self.now += timeout


@pytest.fixture
def clock(monkeypatch):
    made = SkippingCondition()
    monkeypatch.setattr(check_runs, "time", SimpleNamespace(monotonic=lambda: made.now))
    monkeypatch.setattr(check_runs, "threading", SimpleNamespace(Condition=lambda: made))
    monkeypatch.setattr(check_runs, "FIRST_PAUSE", (1, 1))
    monkeypatch.setattr(check_runs, "LATER_PAUSES", (1, 1))
    return made


def pauses(rig, clock, count, meanwhile=lambda: None):
    found = []
    for _ in range(count):
        meanwhile()
        before = clock.now
        rig.agent.pace.wait()
        found.append(clock.now - before)
        rig.look()
    return found


@pytest.mark.slow
def test_a_new_failure_is_looked_at_again_until_the_debounce_is_over(clock, rig, node):
    assert pauses(rig.with_server(), clock, 1) == [60]
    node.set_port("ionic_3", up=False)
    assert pauses(rig.look(), clock, 6) == [4, 4, 4, 4, 60, 60]


@pytest.mark.slow
def test_a_booting_node_is_looked_at_often_until_it_passes(clock, rig, node):
    node.write("/proc", {"uptime": "30 30"})
    node.set_port("ionic_3", up=False)
    assert pauses(rig.with_server(), clock, 6) == [4] * 6
    node.set_port("ionic_3", up=True)
    assert pauses(rig, clock, 5)[-1] == 60


@pytest.mark.slow
def test_a_held_node_is_looked_at_often_until_its_hold_is_over(clock, rig, node):
    leak(rig.with_server("observe").node, 3)
    rig.epilog(ALL_GPUS)
    assert pauses(rig, clock, 4) == [2, 4, 4, 4]
    leak(node, 3, 0)
    assert pauses(rig, clock, 2) == [4, 60]


def test_agents_that_start_together_drift_apart_but_keep_their_interval(clock, monkeypatch):
    monkeypatch.setattr(check_runs, "FIRST_PAUSE", FIRST_PAUSE)
    monkeypatch.setattr(check_runs, "LATER_PAUSES", LATER_PAUSES)
    monkeypatch.setattr(check_runs, "random", random.Random(1))
    ends = []
    for _ in range(1000):
        clock.now, paced = 0, check_runs.Pace(60)
        for _ in range(30):
            paced.wait()
        ends.append(clock.now)
    assert max(Counter(int(end % 60) for end in ends).values()) < 35  # 17 if quite even
    assert sum(ends) / len(ends) == pytest.approx(30 * 60, rel=0.02)


def test_a_part_that_flaps_cannot_hurry_the_agent_for_ever(clock):
    paced, passes = check_runs.Pace(60), 0
    while clock.now < 3600:
        paced.hurry(13)
        paced.wait()
        passes += 1
    assert check_runs.HURRIED_PER_HOUR < passes < check_runs.HURRIED_PER_HOUR + 60


@pytest.mark.slow
def test_jobs_are_told_soon_but_a_stream_of_them_is_no_storm(clock, rig):
    assert pauses(rig.with_server(), clock, 3, meanwhile=rig.prolog) == [2, 20, 20]
    assert pauses(rig, clock, 1) == [60]


@pytest.mark.slow
def test_job_events_are_kept_until_they_are_acknowledged(rig, node, monkeypatch):
    def unreachable(*_):
        raise PreflightError("no answer")

    rig.with_server().prolog("0,1", user="ana", name="$(reboot)\n\udcff", comment="x" * 5000)
    rig.epilog("0,1")
    rig.prolog(job="")
    with monkeypatch.context() as patch:
        patch.setattr(rig.agent._decider, "send", unreachable)
        rig.look()
    rig.look().agent.backlog.send(lambda: True)
    node.set_port("ionic_3", up=False)
    rig.prolog(job="42")
    refused, end, start = rig.look().server.get("jobs")["jobs"]
    assert [each["event"] for each in (start, end, refused)] == ["start", "end", "refused"]
    assert (start["user"], start["name"], start["gpus"]) == ("ana", "$(reboot) ?", "0,1")
    assert rig.agent.jobs.untold() == []


def test_without_a_server_or_an_epilog_the_records_stay_bounded():
    book = jobs.Jobs()
    for number in range(3 * jobs.KEPT_EVENTS):
        book.arrive(Job(str(number)))
        book.record(Job(str(number)), "start")
    assert len(book.running()) == jobs.KEPT_RUNNING
    assert (len(book.untold()), book.untold()[0].job) == (500, str(2 * jobs.KEPT_EVENTS))


@pytest.mark.slow
def test_the_loop_reports_a_job_without_waiting_for_its_interval(rig, monkeypatch):
    monkeypatch.setattr(check_runs, "JOBS_DELAY_SECONDS", 0)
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
def test_systemd_hears_that_it_is_ready_although_the_server_is_silent(rig, processes, tmp_path):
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
