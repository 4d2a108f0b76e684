"""Lives through half a year of a simulated cluster, on the server's own analysis.

Nodes are upgraded, swap parts, get warm, are too busy to be measured, break and are repaired.
SuperBench's rule evaluates the same runs. Seeded, so every run prints the same table.

    python benchmarks/lifecycle.py [--seeds 10] [--nodes 512] [--days 180]
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
from peer_rules import Flags, superbench

from preflight.analysis.stragglers.cohorts import build_cohort, summarise_samples
from preflight.analysis.stragglers.offline import InMemoryCohort
from preflight.model.report import Measurement
from preflight.simulate.benchmarks import GPUS_PER_NODE, Values, draw_samples, draw_true_speeds

TFLOPS = 680
GEMM = build_cohort(Measurement(metric="gemm.bf16", unit="TFLOP/s", samples=[TFLOPS]), None)
RULES = "Preflight", "SuperBench"
SPREADS = 0.003, 0.023  # of healthy GPUs, in the first cluster and the last

UPGRADE_EVERY = 30  # days
UPGRADE_EFFECTS = -0.08, -0.04, 0, 0.04, 0.08, 0.12  # each happens once, in any order
UPGRADED_BY_DAY = 0.002, 0.004, 0.06, 0.25, 0.5, 0.75, 0.94, 0.996, 0.996, 1  # share of the nodes
WARM_EVERY, WARM_DAYS, WARM_LOSS, RACKS = 45, 12, 0.045, 8
BUSY_EVERY, BUSY_DAYS, BUSY_SHARE, USUALLY_BUSY = 40, 7, 0.95, 0.3
LOSS, REPAIR_DAYS = 0.15, 3
FAULTS, SWAPS = 0.006, 0.002  # per node-day


@dataclass
class Fault:
    gpus: list[int]
    runs: int = 0
    came_with_upgrade: bool = False
    repair_day: int | None = None  # set at its second run


class Cluster:
    """The true state of the simulated nodes."""

    def __init__(self, seed: int, nodes: int, spread: float) -> None:
        self.random, self.nodes, self._spread = np.random.default_rng(seed), nodes, spread
        self._shared = (0, 0.5)[seed % 2]  # of the variance, that a node's GPUs have in common
        self._healthy = draw_true_speeds(self.random, nodes, TFLOPS, spread, self._shared)
        self._healthy = self._healthy.reshape(nodes, GPUS_PER_NODE)
        self.serials = np.arange(self._healthy.size).reshape(self._healthy.shape)
        self.version, self._software = np.zeros(nodes, int), np.ones(nodes)
        self._effects = itertools.cycle(self.random.permutation(UPGRADE_EFFECTS))
        self._effect, self._upgrade_order = 0.0, self.random.permutation(nodes)
        self._is_warm = np.zeros(nodes, bool)
        self.faults: dict[int, Fault] = {}

    def start(self, day: int) -> list[int]:
        """Let a day's events happen, and return the nodes that are free to be measured."""
        self._upgrade(day - 5)
        if day % WARM_EVERY == WARM_EVERY - WARM_DAYS:
            rack = self.random.integers(RACKS)
            self._is_warm = np.arange(self.nodes) * RACKS // self.nodes == rack
        elif day % WARM_EVERY == 0:
            self._is_warm[:] = False
        for node, fault in list(self.faults.items()):
            if fault.repair_day == day:
                del self.faults[node]
                self._swap(node, fault.gpus if self.random.random() < 0.5 else [])
        for node in self._some(SWAPS):
            self._swap(node, [int(self.random.integers(GPUS_PER_NODE))])
        for node in self._some(FAULTS):
            one, every = [int(self.random.integers(GPUS_PER_NODE))], list(range(GPUS_PER_NODE))
            self.faults[node] = Fault(one if self.random.random() < 0.5 else every)
        is_rush = day % BUSY_EVERY >= BUSY_EVERY - BUSY_DAYS
        is_free = self.random.random(self.nodes) > (BUSY_SHARE if is_rush else USUALLY_BUSY)
        return [int(node) for node in np.flatnonzero(is_free)]

    def measure(self, node: int) -> Values:
        speeds = self._healthy[node] * self._software[node] * (1 - WARM_LOSS * self._is_warm[node])
        if node in self.faults:
            speeds[self.faults[node].gpus] *= 1 - LOSS
        return draw_samples(self.random, speeds)

    def _upgrade(self, day: int) -> None:
        number, day = divmod(day, UPGRADE_EVERY)
        if number < 0 or day >= len(UPGRADED_BY_DAY):
            return
        if day == 0:
            self._effect = next(self._effects)
            self._upgrade_order = self.random.permutation(self.nodes)
        due = self._upgrade_order[: max(1, round(UPGRADED_BY_DAY[day] * self.nodes))]
        due = due[self.version[due] <= number]
        self.version[due] = number + 1
        self._software[due] *= 1 + self._effect * self.random.normal(1, 0.1, len(due))

    def _swap(self, node: int, gpus: list[int]) -> None:
        fresh = draw_true_speeds(self.random, 1, TFLOPS, self._spread, self._shared)
        self._healthy[node, gpus] = fresh[gpus]
        self.serials[node, gpus] += self.serials.size

    def _some(self, share: float) -> list[int]:
        chosen = np.flatnonzero(self.random.random(self.nodes) < share).tolist()
        return [node for node in chosen if node not in self.faults]


class Trial:
    """Both rules at work on one cluster, and their scores."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._comparer, self._clock = (
            cluster,
            InMemoryCohort(GEMM),
            itertools.count(1),
        )
        self._medians = np.full((2, cluster.nodes, GPUS_PER_NODE), np.nan)  # the last two runs'
        self._last_version = np.zeros(cluster.nodes, int)
        self._blocked = {rule: set[int]() for rule in RULES}
        self._in_error = {rule: set[int]() for rule in RULES}
        self.score = Counter[str]()

    def live(self, day: int) -> None:
        """Measure the free nodes and the blocked ones, then retest those that a rule suspects."""
        due = set(self._cluster.start(day)) | self._blocked["Preflight"]
        suspects = self._measure(due, day)
        self._measure(suspects & due, day)
        for rule, blocked in self._blocked.items():
            in_error = blocked & due - self._cluster.faults.keys()
            self.score[f"{rule} good"] += len(in_error - self._in_error[rule])
            self._in_error[rule] = in_error | (self._in_error[rule] & blocked)

    def _measure(self, nodes: Iterable[int], day: int) -> set[int]:
        cluster, seen_twice = self._cluster, []
        for node in sorted(nodes):
            samples, at = cluster.measure(node), next(self._clock)
            runs = {
                str(gpu): summarise_samples(GEMM, row, at)
                for gpu, row in enumerate(samples.tolist())
            }
            serials = {str(gpu): str(serial) for gpu, serial in enumerate(cluster.serials[node])}
            self._comparer.add(str(node), runs, {"amdgpu": str(cluster.version[node])}, serials)
            self._medians[:, node] = np.median(samples, axis=1), self._medians[0, node]
            if fault := cluster.faults.get(node):
                fault.runs += 1
                if fault.runs == 1:
                    fault.came_with_upgrade = self._last_version[node] != cluster.version[node]
                elif fault.runs == 2:
                    fault.repair_day = day + REPAIR_DAYS
                    seen_twice.append(node)
            self._last_version[node] = cluster.version[node]
        suspects = self._judge()
        for node in seen_twice:
            kind = "upgrade" if cluster.faults[node].came_with_upgrade else "losses"
            self.score[kind] += 1
            self.score.update(f"{rule} {kind}" for rule in RULES if node in self._blocked[rule])
        return suspects

    def _judge(self) -> set[int]:
        found = self._comparer.evaluate().stragglers
        self._blocked["Preflight"] = {int(each.node) for each in found if each.blocks}
        latest, previous = (_superbench(medians) for medians in self._medians)
        self._blocked["SuperBench"] = _nodes(latest & previous)
        return {int(each.node) for each in found if not each.confirmed} | _nodes(latest & ~previous)


def _superbench(medians: Values) -> Flags:
    flags, has_run = np.zeros(medians.shape, bool), ~np.isnan(medians)
    if has_run.any():
        flags[has_run] = superbench(medians[has_run])
    return flags


def _nodes(flags: Flags) -> set[int]:
    return set(np.flatnonzero(flags.any(axis=1)).tolist())


def simulate(seed: int, nodes: int, spread: float, days: int) -> Counter[str]:
    trial = Trial(Cluster(seed, nodes, spread))
    for day in range(days):
        trial.live(day)
    return trial.score + Counter({"node-days": nodes * days})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"seeds": 10, "first-seed": 0, "nodes": 512, "days": 180}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        trials = [
            pool.submit(simulate, seed, args.nodes, spread, args.days)
            for seed, spread in enumerate(np.linspace(*SPREADS, args.seeds), args.first_seed)
        ]
        total = sum((trial.result() for trial in trials), Counter[str]())

    print(f"| | Out of | {' | '.join(RULES)} |\n|---|---|---|---|")
    for kind, label in ("losses", "with no upgrade"), ("upgrade", "along with an upgrade"):
        shares = " | ".join(
            f"{total[f'{rule} {kind}'] / max(total[kind], 1):.2%}" for rule in RULES
        )
        print(f"| Lost 15% {label}: blocked by the second run | {total[kind]:,} | {shares} |")
    errors = " | ".join(f"{total[f'{rule} good']:,}" for rule in RULES)
    print(f"| Good nodes blocked | {total['node-days']:,} node-days | {errors} |")


if __name__ == "__main__":
    main()
