"""Simulates benchmark samples, for one MI300X node or for a fleet of eight-GPU nodes."""

import hashlib
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from numpy.typing import NDArray

from preflight.bench import perftest
from preflight.bench.fork_client import Message
from preflight.bench.logs.common import LoggedRun, Row
from preflight.bench.outcome import Outcome, combine, passed
from preflight.bench.plan import BenchRequest, Plan, Step, make_plan, rank_parts
from preflight.bench.torch_engine import evaluate_step
from preflight.bench.torch_results import WorkerRun
from preflight.checks.facts import Facts
from preflight.machine.missing_readings import need
from preflight.model.units import format_number

Values = NDArray[np.float64]

# For the samples of a fleet.
GPUS_PER_NODE = 8
SAMPLES = 5
NOISE = 0.005
DIP_CHANCE = 0.03
DIP_RANGE = (0.05, 0.30)

# For `SimulatedBench`.
STARTED_MESSAGE = {"kind": "started", "is_rocm": True, "torch": "2.7.1+rocm6.4"}
# Per second, and a little above AMD's acceptance figures where it has any.
TYPICAL_RATES = {
    "gemm.bf16": 650e12,
    "fp8.gemm": 1250e12,
    "train.steps": 80,
    "hbm.copy": 4300e9,
    "hostcopy.h2d": 55e9,
    "hostcopy.d2h": 56e9,
    "xgmi.copy": 48e9,
    "hostmem.copy": 330e9,
}
DEFAULT_RATE = 100e9
BUS_BANDWIDTH, COLLECTIVE_LATENCY = 320e9, 28e-6
RDMA_METRIC, RDMA_GBS = "rdma.write_bw", 49.0
RDMA_PARAMS: Mapping[str, bool | int | str] = {
    "queue_pairs": perftest.QUEUE_PAIRS,
    "transport": "RC",
    "bidirectional": False,
    "dual_port": False,
    "memory": "gpu",
}
HOST_THREADS = 32
# Standard deviations, as fractions of the speed.
PART_SPREAD, RUN_SPREAD, SAMPLE_SPREAD = 0.007, 0.002, 0.003


def draw_true_speeds(
    rng: np.random.Generator, nodes: int, typical: float, spread: float, shared: float = 0
) -> Values:
    """Draw every GPU's true speed. A node's GPUs share the fraction `shared` of the variance."""
    node_effect = np.repeat(rng.standard_normal(nodes), GPUS_PER_NODE)
    gpu_effect = rng.standard_normal(nodes * GPUS_PER_NODE)
    deviation = shared**0.5 * node_effect + (1 - shared) ** 0.5 * gpu_effect
    speeds: Values = typical * (1 + spread * deviation)
    return speeds


def draw_samples(rng: np.random.Generator, speeds: Values) -> Values:
    """Draw one run's samples, a row for each GPU. A few samples dip well below the true speed."""
    shape = len(speeds), SAMPLES
    dips = np.where(rng.random(shape) < DIP_CHANCE, rng.uniform(*DIP_RANGE, shape), 0)
    samples: Values = speeds[:, None] * (1 + NOISE * rng.standard_normal(shape)) * (1 - dips)
    return samples


@dataclass
class SimulatedBench:
    """One node's quick benchmark. `losses` are fractions of the speed, by metric and part.

    Only the worker's messages are simulated. The real code turns them into measurements.
    """

    rng: random.Random
    losses: dict[tuple[str, str], float] = field(default_factory=dict)
    _part_speeds: dict[tuple[str, str], float] = field(default_factory=dict)

    def run(self, facts: Facts, only: Collection[str] = ()) -> Outcome:
        """Simulate the named benchmarks, or the default ones, on the parts in `facts`."""
        plan = make_plan(facts, BenchRequest(only=only))
        return combine(self._run_step(step, plan, facts) for step in plan.steps)

    def _run_step(self, step: Step, plan: Plan, facts: Facts) -> Outcome:
        if step.spec.parts == "rail":
            ports = need(facts.rdma).ports
            return combine(self._loopback(port.name) for port in ports if port.active)
        if step.spec.is_collective:
            samples = self._collective_samples(step, plan)
        else:
            samples = self._part_samples(step)
        run = WorkerRun(messages=[STARTED_MESSAGE, *samples, *_checksums(step)])
        return evaluate_step(step, run, facts, plan)

    def _collective_samples(self, step: Step, plan: Plan) -> Iterator[Message]:
        metric, (part,), ranks = f"{step.name}.busbw", step.parts, len(rank_parts(plan.gpus))
        bandwidth = BUS_BANDWIDTH * self._relative_speed(metric, part)
        latency = COLLECTIVE_LATENCY * self.rng.gauss(1, 0.03)
        for size, _ in step.detail["sizes"]:
            bus_bytes = size * step.detail["bus_factor"]
            rate = bus_bytes / (latency + bus_bytes / bandwidth)
            yield from self._samples(step, metric, part, rate, {"bytes": size, "ranks": ranks})

    def _part_samples(self, step: Step) -> Iterator[Message]:
        params = {"bytes" if step.spec.unit == "GB/s" else "side": step.size}
        if step.spec.parts == "numa_node":
            params["threads"] = HOST_THREADS
        for metric in step.spec.metrics:
            for part in step.parts:
                rate = TYPICAL_RATES.get(metric, DEFAULT_RATE) * self._relative_speed(metric, part)
                yield from self._samples(step, metric, part, rate, params)

    def _samples(
        self, step: Step, metric: str, part: str, rate: float, params: Mapping[str, int]
    ) -> Iterator[Message]:
        sample = {"kind": "sample", "step": step.name, "metric": metric, "part": part}
        for _ in range(step.samples):
            yield {**sample, "params": params, "rate": rate * self.rng.gauss(1, SAMPLE_SPREAD)}

    def _loopback(self, port: str) -> Outcome:
        gbs = RDMA_GBS * self._relative_speed(RDMA_METRIC, port)
        rows = [Row(perftest.MESSAGE_BYTES, gbs)]
        run = LoggedRun("perftest", RDMA_METRIC, "ok", "", rows, params=RDMA_PARAMS, component=port)
        finding = passed(perftest.CHECK, f"{format_number(8 * gbs)} Gb/s in loopback", port)
        return Outcome([finding], run.measurements())

    def _relative_speed(self, metric: str, part: str) -> float:
        """Return a part's speed in this run, as a fraction of the typical speed."""
        key = metric, part
        if key not in self._part_speeds:
            self._part_speeds[key] = self.rng.gauss(1, PART_SPREAD)
        speed = self._part_speeds[key] * self.rng.gauss(1, RUN_SPREAD)
        return speed * (1 - self.losses.get(key, 0))


def _checksums(step: Step) -> Iterator[Message]:
    digest = hashlib.sha256(b"simulated").hexdigest()[:32]
    result = {"step": step.name, "digest": digest, "repeats": 400, "differing": 0, "wrong": 0}
    for name in step.spec.computations:
        for seed, part in product(step.detail["seeds"], step.parts):
            yield {"kind": "computed", "part": part, "name": f"{name} {seed}", **result}
