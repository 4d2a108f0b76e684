import threading

import pytest

from preflight.checks.facts import gather_facts
from preflight.machine import open_machine
from preflight_agent.benchmarking import Benchmarker
from preflight_agent.idle import why_busy
from preflight_cli.settings import load_settings
from tests.support.messages import mentions
from tests.support.processes import preflight, wait_for
from tests.support.reports import busbw, finding, report
from tests.support.server import Server

KFD_PROCESSES = "/sys/class/kfd/kfd/proc"
HOUR = 3600


@pytest.fixture
def excuse(node, monkeypatch):
    monkeypatch.setattr("psutil.process_iter", lambda _: [])  # this machine may run a slurmd

    def ask():
        machine = open_machine(node.root)
        return why_busy(machine, gather_facts(machine), "n001", load_settings())

    return ask


def test_a_process_with_vram_makes_a_node_busy_but_a_monitor_does_not(node, excuse):
    node.write(KFD_PROCESSES, {"71/vram_1": 0})
    assert excuse() is None
    node.write(KFD_PROCESSES, {"72/vram_1": 2**30})
    assert mentions(excuse(), 72)


def test_a_node_that_cannot_be_seen_to_be_idle_is_not(node, excuse):
    node.path(KFD_PROCESSES).rmdir()
    assert KFD_PROCESSES in excuse()


@pytest.mark.slow
def test_pause_holds_until_resume_or_its_end(excuse):
    assert preflight("pause").returncode == 0
    assert mentions(excuse(), "paused", "`preflight resume`")
    preflight("resume")
    assert excuse() is None
    preflight("pause", "--for", "4h")
    assert mentions(excuse(), "paused", "4 h")
    (load_settings().state_dir / "pause").write_text("1000")
    assert excuse() is None


class Rig:
    """Stands in for the agent, with a clock that the test moves."""

    def __init__(self, busy=None, leave=True, seconds=0, findings=()):
        self.busy, self.leave, self.seconds, self.findings = busy, leave, seconds, findings
        self.now, self.slots, self.delivered, self.runs = 0, 0, [], []
        self.benchmarker = Benchmarker(load_settings(), self, clock=lambda: self.now)

    def why_busy(self):
        return self.busy

    def why_claimed(self):
        return self.busy

    def take_slot(self):
        self.slots += self.leave
        return self.leave

    def give_back_slot(self):
        self.slots -= 1

    def bench(self, cancel):
        self.runs.append(self.now)
        cancel.wait(self.seconds)
        return report(measurements=[busbw(300)], findings=self.findings)

    def deliver(self, result):
        self.delivered.append(result)

    def live(self, seconds, retest=False, step=60, passes_count=False):
        """The times at which benchmarks began."""
        for self.now in range(self.now + step, self.now + seconds + 1, step):  # noqa: B020
            before = set(threading.enumerate())
            self.benchmarker.start_if_due(retest, len(self.runs) * passes_count)
            for thread in set(threading.enumerate()) - before:
                thread.join(10)
        return self.runs


def test_benchmarks_recur_with_jitter_and_give_their_slots_back():
    rigs = [Rig() for _ in range(20)]
    assert len({tuple(rig.live(60, step=1)) for rig in rigs}) > 5
    gaps = {second - first for first, second in (rig.live(7 * HOUR) for rig in rigs)}
    assert len(gaps) > 5
    assert 5.3 * HOUR < min(gaps) <= max(gaps) < 6.7 * HOUR
    assert {rig.slots for rig in rigs} == {0}


def test_a_retest_is_spaced_apart_and_ones_that_settle_nothing_grow_rarer():
    rig = Rig()
    rig.live(60)
    assert rig.live(2 * HOUR, retest=True) == [60, 360, 1560, 6360]


def test_retests_that_count_toward_a_return_do_not_grow_rarer():
    rig = Rig()
    rig.live(60)
    assert rig.live(1000, retest=True, passes_count=True) == [60, 360, 660, 960]


def test_an_invalid_run_is_tried_again_soon():
    rig = Rig(findings=[finding("unknown", "bench.allreduce")])
    assert rig.live(600) == [60, 360]


@pytest.mark.parametrize("obstacle", [{"busy": "a job"}, {"leave": False}])
def test_nothing_runs_on_a_busy_node_or_without_the_servers_leave(obstacle):
    assert Rig(**obstacle).live(HOUR) == []


def test_a_job_stops_the_benchmark_whose_result_is_then_dropped():
    rig = Rig(seconds=60)
    rig.now = 60
    rig.benchmarker.start_if_due(retest=False)
    wait_for(lambda: rig.runs, "the benchmark to start")
    rig.benchmarker.make_way(timeout=10)
    assert (rig.slots, rig.delivered, rig.live(30, step=1)) == (0, [], [60])


def test_a_job_that_came_without_a_prolog_stops_the_benchmark_at_the_next_pass():
    rig = Rig(seconds=60, findings=[finding("fail", "bench.allreduce", event="wrong")])
    rig.now = 60
    rig.benchmarker.start_if_due(retest=False)
    wait_for(lambda: rig.runs, "the benchmark to start")
    rig.busy = "Slurm has it as ALLOCATED"
    rig.benchmarker.start_if_due(retest=False)
    (delivered,) = wait_for(lambda: rig.delivered, "its wrong result", timeout=10)
    assert (delivered.verdict, delivered.measurements) == ("fail", [])


def test_figures_are_dropped_if_somebody_is_on_the_gpus_afterwards(monkeypatch):
    monkeypatch.setattr("preflight_agent.benchmarking.SETTLING_SECONDS", 0)
    rig = Rig(busy="process 72 is using a GPU")
    rig.benchmarker.run_now()
    assert (len(rig.runs), rig.delivered) == (1, [])


def test_the_server_caps_benchmarks_and_a_dead_nodes_slot_expires(tmp_path):
    with Server(tmp_path, max_benchmarks=2) as server:
        agent = server.client(server.token("agent", "n[1-4]"))

        def take(name, seconds=600):
            return agent.put(f"/api/v1/nodes/{name}/bench-slot?seconds={seconds}").json()["granted"]

        assert [take("n1"), take("n2", seconds=10), take("n3")] == [True, True, False]
        agent.delete("/api/v1/nodes/n1/bench-slot")
        assert [take("n3"), take("n4")] == [True, False]
        server.run_for(12)
        assert take("n4")
        assert agent.delete("/api/v1/nodes/n5/bench-slot").status_code == 403
