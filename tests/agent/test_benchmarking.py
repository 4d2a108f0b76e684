import pytest

from preflight.checks.facts import gather_facts
from preflight.machine import open_machine
from preflight.model.api import BenchmarkSlot
from preflight_agent.loop.benchmarking import Benchmarker, why_busy
from preflight_cli.settings import load_settings
from tests.support.messages import mentions
from tests.support.processes import preflight, wait_for
from tests.support.reports import busbw, finding, report
from tests.support.server import Server

KFD_PROCESSES = "/sys/class/kfd/kfd/proc"
HOUR = 3600


@pytest.fixture
def busy_reason(node, monkeypatch):
    monkeypatch.setattr("psutil.process_iter", lambda _: [])  # this machine may run a slurmd

    def ask():
        machine = open_machine(node.root)
        return why_busy(machine, gather_facts(machine), "n001", load_settings())

    return ask


def test_a_process_with_vram_makes_a_node_busy_but_a_monitor_does_not(node, busy_reason):
    node.write(KFD_PROCESSES, {"71/vram_1": 0})
    assert busy_reason() is None
    node.write(KFD_PROCESSES, {"72/vram_1": 2**30})
    assert mentions(busy_reason(), 72)


def test_a_node_counts_as_busy_if_its_gpu_use_is_unreadable(node, busy_reason):
    node.path(KFD_PROCESSES).rmdir()
    assert KFD_PROCESSES in busy_reason()


@pytest.mark.slow
def test_a_pause_lasts_until_resume_or_its_end_time(busy_reason):
    assert preflight("pause").returncode == 0
    assert mentions(busy_reason(), "paused", "`preflight resume`")
    preflight("resume")
    assert busy_reason() is None
    preflight("pause", "--for", "4h")
    assert mentions(busy_reason(), "paused", "4 h")
    (load_settings().state_dir / "pause").write_text("1000")
    assert busy_reason() is None


class FakeAgent:
    """A fake agent for the benchmarker, with a clock that the test moves."""

    def __init__(self, busy=None, has_slot=True, seconds=0, findings=()):
        self.busy, self.has_slot, self.seconds, self.findings = busy, has_slot, seconds, findings
        self.now, self.slots, self.delivered, self.runs = 0, 0, [], []
        self.benchmarker = Benchmarker(load_settings(), self, clock=lambda: self.now)

    def why_busy(self):
        return self.busy

    def why_unavailable(self):
        return self.busy

    def acquire_slot(self):
        self.slots += self.has_slot
        return BenchmarkSlot(granted=self.has_slot)

    def request_slot_after_job(self):
        pass

    def release_slot(self):
        self.slots -= 1

    def run_benchmarks(self, cancel):
        self.runs.append(self.now)
        cancel.wait(self.seconds)
        return report(measurements=[busbw(300)], findings=self.findings)

    def send_test_report(self, result):
        self.delivered.append(result)

    def run_for(self, seconds, retest=False, step=60, passes_count=False):
        """Advance the clock, and return the times at which benchmarks started."""
        for self.now in range(self.now + step, self.now + seconds + 1, step):  # noqa: B020
            self.benchmarker.start_if_due(retest, len(self.runs) * passes_count)
            wait_for(lambda: not self.benchmarker.is_running, "the benchmark to end")
        return self.runs


def test_benchmarks_recur_with_jitter_and_give_their_slots_back():
    agents = [FakeAgent() for _ in range(20)]
    assert len({tuple(agent.run_for(60, step=1)) for agent in agents}) > 5
    gaps = {second - first for first, second in (agent.run_for(7 * HOUR) for agent in agents)}
    assert len(gaps) > 5
    assert 5.3 * HOUR < min(gaps) <= max(gaps) < 6.7 * HOUR
    assert {agent.slots for agent in agents} == {0}


def test_retests_are_spaced_and_back_off_without_progress():
    agent = FakeAgent()
    agent.run_for(60)
    assert agent.run_for(2 * HOUR, retest=True) == [60, 360, 1560, 6360]


def test_retests_that_count_toward_undraining_do_not_back_off():
    agent = FakeAgent()
    agent.run_for(60)
    assert agent.run_for(1000, retest=True, passes_count=True) == [60, 360, 660, 960]


def test_an_invalid_run_is_tried_again_soon():
    agent = FakeAgent(findings=[finding("unknown", "bench.allreduce")])
    assert agent.run_for(600) == [60, 360]


@pytest.mark.parametrize("obstacle", [{"busy": "a job"}, {"has_slot": False}])
def test_nothing_runs_on_a_busy_node_or_without_a_benchmark_slot(obstacle):
    assert FakeAgent(**obstacle).run_for(HOUR) == []


def test_a_job_stops_the_benchmark_whose_result_is_then_dropped():
    agent = FakeAgent(seconds=60)
    agent.now = 60
    agent.benchmarker.start_if_due(retest=False)
    wait_for(lambda: agent.runs, "the benchmark to start")
    agent.benchmarker.stop(timeout=10)
    assert (agent.slots, agent.delivered, agent.run_for(30, step=1)) == (0, [], [60])


def test_a_slot_is_renewed_until_the_server_refuses_which_stops_the_benchmark():
    answers = iter([BenchmarkSlot(granted=True, renew_after=0.001)] * 3)
    agent = FakeAgent(seconds=60)
    agent.acquire_slot = lambda: next(answers, BenchmarkSlot(granted=False))
    assert agent.run_for(60) == [60]
    assert (agent.benchmarker.is_running, agent.delivered, list(answers)) == (False, [], [])


def test_a_job_without_a_prolog_stops_the_benchmark_at_the_next_check_run():
    agent = FakeAgent(seconds=60, findings=[finding("fail", "bench.allreduce", event="wrong")])
    agent.now = 60
    agent.benchmarker.start_if_due(retest=False)
    wait_for(lambda: agent.runs, "the benchmark to start")
    agent.busy = "the node is ALLOCATED in Slurm"
    agent.benchmarker.start_if_due(retest=False)
    (delivered,) = wait_for(lambda: agent.delivered, "its wrong result", timeout=10)
    assert (delivered.verdict, delivered.measurements) == ("fail", [])


def test_figures_are_dropped_if_somebody_is_on_the_gpus_afterwards(monkeypatch):
    monkeypatch.setattr("preflight_agent.loop.benchmarking.IDLE_CHECK_SECONDS", 0)
    agent = FakeAgent(busy="process 72 is using a GPU")
    agent.benchmarker.run_now()
    assert (len(agent.runs), agent.delivered) == (1, [])


def end_a_job(agent):
    """Run the epilog of a job that began a moment ago, on a node that is still completing."""
    agent.now += 60
    agent.benchmarker.stop(timeout=10)
    agent.why_busy = lambda: "the node is COMPLETING in Slurm"
    agent.benchmarker.start_after_job()


@pytest.fixture
def quick_waits(monkeypatch):
    monkeypatch.setattr("preflight_agent.loop.benchmarking.IDLE_CHECK_SECONDS", 0.01)
    monkeypatch.setattr("preflight_agent.loop.benchmarking.EPILOG_TRIES", 1000)
    monkeypatch.setattr("preflight_agent.loop.benchmarking.SLOT_RETRY_SECONDS", (0.01, 0.01))


def wait_until_done(agent):
    wait_for(lambda: not agent.benchmarker.is_running, "the benchmarker's thread to end")
    assert (agent.benchmarker.wants_drain, agent.slots) == (False, 0)


def test_after_a_job_a_drain_is_wanted_only_with_a_slot_and_until_the_result_is_sent(quick_waits):
    agent = FakeAgent(has_slot=False)
    end_a_job(agent)
    assert not agent.benchmarker.wants_drain
    agent.has_slot = True
    wait_for(lambda: agent.benchmarker.wants_drain, "a slot")
    assert agent.runs == []
    del agent.why_busy
    wait_until_done(agent)
    assert len(agent.delivered) == 1


def test_a_benchmark_that_gives_no_figure_does_not_cost_every_job_a_wait(quick_waits):
    agent = FakeAgent(findings=[finding("unknown", "bench.allreduce")])
    end_a_job(agent)
    assert agent.benchmarker.wants_drain
    del agent.why_busy
    wait_until_done(agent)
    agent.now += 20 * HOUR
    end_a_job(agent)
    assert not agent.benchmarker.is_running


def test_nor_does_one_whose_figures_are_discarded(quick_waits):
    agent = FakeAgent()
    end_a_job(agent)
    agent.why_busy = lambda: "a process is still on the GPUs" if agent.runs else None
    wait_until_done(agent)
    end_a_job(agent)
    assert (agent.benchmarker.is_running, len(agent.runs), agent.delivered) == (False, 1, [])


def test_nor_does_a_node_that_never_becomes_idle(quick_waits, monkeypatch):
    monkeypatch.setattr("preflight_agent.loop.benchmarking.EPILOG_TRIES", 2)
    agent = FakeAgent()
    end_a_job(agent)
    wait_until_done(agent)
    end_a_job(agent)
    assert (agent.benchmarker.is_running, agent.runs) == (False, [])


@pytest.mark.parametrize("has_slot", [True, False])
def test_the_next_job_ends_the_wait_between_two_jobs(quick_waits, has_slot):
    agent = FakeAgent(has_slot=has_slot)
    end_a_job(agent)
    agent.benchmarker.stop(timeout=0)
    assert not agent.benchmarker.wants_drain  # or the prolog might be granted that drain
    wait_until_done(agent)
    assert agent.runs == []


def test_no_benchmark_follows_a_job_that_shared_the_node_with_another():
    agent = FakeAgent(busy="the node is COMPLETING+MIXED in Slurm")
    end_a_job(agent)
    assert (agent.benchmarker.is_running, agent.slots) == (False, 0)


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
