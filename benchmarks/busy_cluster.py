"""Simulates a cluster whose queue is never empty, to see how often its nodes are benchmarked.

The drains come from the real `decide` and budget. The agents and the scheduler are models, with
the agent's real constants. Jobs are placed as if no node were ours, and then wait, with all their
nodes, until the last of them is free. Only elastic jobs, which stand for backfill, start at once on
the others. Seeded, so every run prints the same table.

    python benchmarks/busy_cluster.py [--seeds 3] [--days 60] [--max-benchmarks 16]
"""

import argparse
import heapq
import itertools
import math
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from preflight.model.settings import Settings
from preflight.policy.coverage import is_due
from preflight.policy.drain_budget import BudgetUsage, DrainBudget
from preflight.policy.drain_state import DrainState, SchedulerNode
from preflight.policy.drains import decide, end_drain
from preflight.policy.problems import Assessment
from preflight_agent.loop.benchmarking import SLOT_RETRY_SECONDS, SLOT_WAIT_SECONDS

NODES, DAY = 512, 86400
BENCHMARK_SECONDS = 65, 85  # a planned minute, and PyTorch's start
SWEEP_EVERY, SWEEP_JOBS = 6 * 3600, 400
SHORTEST, LONGEST = 600, 3 * DAY


def log_uniform(low: float, high: float, rng: random.Random) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class Workload(NamedTuple):
    """Jobs that follow each other on fixed blocks of nodes, or with none, a queue of any sizes."""

    blocks: tuple[int, ...]
    duration: Callable[[random.Random], float] = partial(log_uniform, SHORTEST, LONGEST)
    is_elastic: bool = False


MIXED = 256, 128, 64, 32, 16, 8, 4, 2, 1, 1
WORKLOADS = {
    "a queue of 1 to 256 nodes": Workload(()),
    "blocks of 1 to 256": Workload(MIXED),
    "the same, long jobs": Workload(MIXED, lambda rng: rng.uniform(SHORTEST, LONGEST)),
    "two blocks of 256": Workload((256, 256)),
    "blocks of 1 to 256, elastic": Workload(MIXED, is_elastic=True),
}
METHODS = "idle only", "enforce", "sweep"


@dataclass(eq=False)
class Node:
    name: str
    benchmarked_at: float | None = None
    epoch: int = 0  # counts its jobs and benchmarks; each cancels what was planned before it
    has_job: bool = False
    wants_drain: bool = False
    has_sweep_job: bool = False
    state: DrainState = field(default_factory=DrainState)
    taken_at: float = 0  # since when it has been drained, or in a sweep job


class Result(NamedTuple):
    longest_gap: float  # between two benchmarks of one node
    lost: float  # node-seconds in drains and sweep jobs, or waiting for a node that was in one
    longest_wait: float
    most_taken: int


class Simulation:
    """One run. Every event is a call at a time, and the reconciler is one each second."""

    def __init__(self, workload: Workload, method: str, seed: int, settings: Settings) -> None:
        self.workload, self.method, self.settings = workload, method, settings
        self.rng, self.now, self.order = random.Random(seed), 0.0, itertools.count()
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self.nodes = [Node(f"n{number}") for number in range(NODES)]
        self.budget = DrainBudget(BudgetUsage(), {}, NODES, settings, 0)
        self.slots, self.open, self.taken = set[Node](), dict[Node, None](), set[Node]()
        self.free, self.next_size = list(self.nodes), 1
        self.placed: list[tuple[list[Node], float]] = []  # jobs that wait for us, and since when
        self.lost = self.longest_gap = self.longest_wait = 0.0
        self.most_taken = 0

    def run(self, days: int) -> Result:
        for size in self.workload.blocks:
            self.placed.append((self.free[:size], 0))
            del self.free[:size]
        self.schedule()
        if self.method == "sweep":
            self.sweep()
        while self.now < days * DAY:
            self.now, _, event = heapq.heappop(self.events)
            event()
        ages = (self.now - (node.benchmarked_at or 0) for node in self.nodes)
        return Result(max(self.longest_gap, *ages), self.lost, self.longest_wait, self.most_taken)

    def later(self, seconds: float, event: Callable[[], None], node: Node | None = None) -> None:
        epoch = node and node.epoch
        call = event if node is None else lambda: event() if node.epoch == epoch else None
        heapq.heappush(self.events, (self.now + seconds, next(self.order), call))

    # The scheduler

    def schedule(self) -> None:
        while self.next_size <= len(self.free):
            self.placed.append((self.free[: self.next_size], self.now))
            del self.free[: self.next_size]
            self.next_size = round(log_uniform(1, 256, self.rng))
        is_elastic = self.workload.is_elastic
        for job in [job for job in self.placed if is_elastic or self.taken.isdisjoint(job[0])]:
            self.placed.remove(job)
            nodes, since = job
            self.lost += (self.now - since) * len(nodes)
            self.longest_wait = max(self.longest_wait, self.now - since)
            for node in nodes:
                if node not in self.taken:
                    self.start_job(node)
            self.later(self.workload.duration(self.rng), partial(self.end_job, nodes))

    def start_job(self, node: Node) -> None:
        node.has_job = True
        self.stop_benchmark(node)

    def end_job(self, nodes: list[Node]) -> None:
        for node in self.rng.sample(nodes, len(nodes)):
            node.has_job = False
            if node.has_sweep_job:
                self.take(node)
                self.later(self.rng.uniform(*BENCHMARK_SECONDS), partial(self.end_sweep_job, node))
            elif self.method == "enforce" and is_due(node.benchmarked_at, self.now, self.settings):
                self.ask_between_jobs(node, self.now + SLOT_WAIT_SECONDS, is_in_epilog=True)
            else:
                self.later(2, partial(self.ask_when_idle, node), node)
        if self.workload.blocks:
            self.placed.append((nodes, self.now))
        else:
            self.free += nodes
        self.schedule()

    def take(self, node: Node) -> None:
        node.taken_at = self.now
        self.taken.add(node)
        self.most_taken = max(self.most_taken, len(self.taken))

    def give_back(self, node: Node) -> None:
        if self.workload.is_elastic:
            self.start_job(node)
        if node.has_job or node in self.free:  # or else it counts with the job that waits for it
            self.lost += self.now - node.taken_at
        self.taken.remove(node)
        self.schedule()

    def sweep(self) -> None:
        room = SWEEP_JOBS - sum(node.has_sweep_job for node in self.nodes)
        due = (node for node in self.nodes if is_due(node.benchmarked_at, self.now, self.settings))
        wanted = [node for node in due if not node.has_sweep_job]
        for node in sorted(wanted, key=lambda node: node.benchmarked_at or 0)[:room]:
            node.has_sweep_job = True
        self.later(SWEEP_EVERY, self.sweep)

    def end_sweep_job(self, node: Node) -> None:
        node.has_sweep_job = False
        self.record_benchmark(node)
        self.give_back(node)

    # The agents

    def ask_when_idle(self, node: Node) -> None:
        is_wanted = self.now - (node.benchmarked_at or -math.inf) > self.settings.bench_interval
        if is_wanted and not self.start_benchmark(node):
            self.later(self.settings.interval, partial(self.ask_when_idle, node), node)

    def ask_between_jobs(self, node: Node, deadline: float, is_in_epilog: bool = False) -> None:
        if self.start_benchmark(node):
            node.wants_drain = True
            if not self.open:
                self.later(1, self.reconcile)
            self.open[node] = None
            if is_in_epilog:
                self.decide(node)
        elif self.now < deadline:
            retry = partial(self.ask_between_jobs, node, deadline)
            self.later(self.rng.uniform(*SLOT_RETRY_SECONDS), retry, node)
        else:
            self.ask_when_idle(node)

    def start_benchmark(self, node: Node) -> bool:
        if has_slot := len(self.slots) < self.settings.max_benchmarks:
            self.slots.add(node)
            self.later(self.rng.uniform(*BENCHMARK_SECONDS), partial(self.finish, node), node)
        return has_slot

    def finish(self, node: Node) -> None:
        self.record_benchmark(node)
        self.stop_benchmark(node)

    def stop_benchmark(self, node: Node) -> None:
        node.epoch, node.wants_drain = node.epoch + 1, False
        self.slots.discard(node)

    def record_benchmark(self, node: Node) -> None:
        self.longest_gap = max(self.longest_gap, self.now - (node.benchmarked_at or 0))
        node.benchmarked_at = self.now

    # The server

    def reconcile(self) -> None:
        for node in list(self.open):
            self.decide(node)
            if not (node.wants_drain or node.state.drain):
                del self.open[node]
        if self.open:
            self.later(1, self.reconcile)

    def decide(self, node: Node) -> None:
        assessment = Assessment(
            wants_benchmark_drain=node.wants_drain, benchmarked_at=node.benchmarked_at
        )
        seen = SchedulerNode(node.name, "", is_drained=node in self.taken, is_busy=node.has_job)
        made = decide(node.name, assessment, node.state, seen, self.budget, self.settings, self.now)
        node.state, self.budget = made.state, made.budget or self.budget
        if made.order == "drain":
            node.state = node.state.with_drain(is_in_slurm=True)
            self.take(node)
        elif made.order == "undrain":
            node.state = end_drain(node.state, self.settings, self.now)
            self.budget = self.budget.with_drain(node.name, None)
            self.give_back(node)


def simulate(days: int, max_benchmarks: int, case: tuple[str, str, int]) -> Result:
    """Run one workload with one method and seed."""
    workload, method, seed = case
    settings = Settings(mode="enforce", slurm=True, max_benchmarks=max_benchmarks)
    return Simulation(WORKLOADS[workload], method, seed, settings).run(days)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--days", type=int, default=60)
    parser.add_argument("--max-benchmarks", type=int, default=Settings().max_benchmarks)
    flags = parser.parse_args()
    print(f"{'':30}{'':10}longest gap  time lost  longest wait  most taken")
    with ProcessPoolExecutor() as pool:
        for workload, method in itertools.product(WORKLOADS, METHODS):
            cases = [(workload, method, seed) for seed in range(flags.seeds)]
            runs = list(pool.map(partial(simulate, flags.days, flags.max_benchmarks), cases))
            gap, _, wait, taken = map(max, zip(*runs, strict=True))
            lost = sum(run.lost for run in runs) / (len(runs) * NODES * flags.days * DAY)
            figures = f"{gap / DAY:9.1f} d{lost:11.2%}{wait / 60:10.1f} min{taken:12}"
            print(f"{workload:30}{method:10}{figures}")


if __name__ == "__main__":
    main()
