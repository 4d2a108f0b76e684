"""Made-up samples of a quick benchmark of MI300X. The real code makes figures of them."""

import hashlib
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from preflight.bench import perftest
from preflight.bench.fork_client import Message
from preflight.bench.launch import WorkerRun
from preflight.bench.logs.run import LoggedRun, Row
from preflight.bench.outcome import Outcome, combine, passed
from preflight.bench.plan import Plan, Request, Step, make_plan, ranks_of
from preflight.bench.torch_engine import read_step
from preflight.checks.facts import Facts
from preflight.machine.readings import need

# MERGED: Made-up benchmark samples for a fleet of eight-GPU nodes.


Values = NDArray[np.float64]

GPUS_PER_NODE = 8
SAMPLES = 5
NOISE = 0.005
DIP_CHANCE = 0.03
DIP_RANGE = (0.05, 0.30)


def true_speeds(
    random: np.random.Generator, nodes: int, typical: float, spread: float, shared: float = 0
) -> Values:
    """One per GPU, node by node. `shared` is the part of the variance that a node's GPUs share."""
    of_node = np.repeat(random.standard_normal(nodes), GPUS_PER_NODE)
    of_gpu = random.standard_normal(nodes * GPUS_PER_NODE)
    speeds: Values = typical * (1 + spread * (shared**0.5 * of_node + (1 - shared) ** 0.5 * of_gpu))
    return speeds


def samples_of(random: np.random.Generator, speeds: Values) -> Values:
    """One run: a row of samples per GPU, a few of which dip."""
    shape = len(speeds), SAMPLES
    dips = np.where(random.random(shape) < DIP_CHANCE, random.uniform(*DIP_RANGE, shape), 0)
    samples: Values = speeds[:, None] * (1 + NOISE * random.standard_normal(shape)) * (1 - dips)
    return samples


STARTED = {"kind": "started", "is_rocm": True, "torch": "2.7.1+rocm6.4"}
# Per second, and a little above AMD's acceptance figures where it has any.
TYPICAL = {
    "gemm.bf16": 650e12,
    "hbm.copy": 4300e9,
    "hostcopy.h2d": 55e9,
    "hostcopy.d2h": 56e9,
    "xgmi.copy": 48e9,
    "hostmem.copy": 330e9,
}
OTHER_METRICS = 100e9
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
# Standard deviations, as shares of the speed.
BETWEEN_PARTS, BETWEEN_RUNS, BETWEEN_SAMPLES = 0.007, 0.002, 0.003


@dataclass
class MadeUpBench:
    """One node's speeds. `losses` are shares of them, by metric and part."""

    luck: random.Random
    losses: dict[tuple[str, str], float] = field(default_factory=dict)
    _shares: dict[tuple[str, str], float] = field(default_factory=dict)

    def run(self, facts: Facts, only: Collection[str] = ()) -> Outcome:
        plan = make_plan(facts, Request(only=only))
        return combine(self._step(step, plan, facts) for step in plan.steps)

    def _step(self, step: Step, plan: Plan, facts: Facts) -> Outcome:
        if step.spec.parts == "rail":
            return combine(self._loopback(p.name) for p in need(facts.rdma).ports if p.active)
        samples = self._sweep(step, plan) if step.spec.is_collective else self._each_part(step)
        checksums = _checksums(step) if step.spec.computation else ()
        return read_step(step, WorkerRun(messages=[STARTED, *samples, *checksums]), facts, plan)

    def _sweep(self, step: Step, plan: Plan) -> Iterator[Message]:
        metric, (part,), ranks = f"{step.name}.busbw", step.parts, len(ranks_of(plan.gpus))
        bandwidth = BUS_BANDWIDTH * self._share(metric, part)
        latency = COLLECTIVE_LATENCY * self.luck.gauss(1, 0.03)
        for size, _ in step.detail["sizes"]:
            moved = size * step.detail["bus_factor"]
            rate = moved / (latency + moved / bandwidth)
            yield from self._samples(step, metric, part, rate, {"bytes": size, "ranks": ranks})

    def _each_part(self, step: Step) -> Iterator[Message]:
        params = {"side" if step.spec.unit == "TFLOP/s" else "bytes": step.size}
        params |= {"threads": HOST_THREADS} if step.spec.parts == "numa_node" else {}
        for metric in step.spec.metrics:
            for part in step.parts:
                rate = TYPICAL.get(metric, OTHER_METRICS) * self._share(metric, part)
                yield from self._samples(step, metric, part, rate, params)

    def _samples(
        self, step: Step, metric: str, part: str, rate: float, params: Mapping[str, int]
    ) -> Iterator[Message]:
        said = {"kind": "sample", "step": step.name, "metric": metric, "part": part}
        for _ in range(step.samples):
            yield {**said, "params": params, "rate": rate * self.luck.gauss(1, BETWEEN_SAMPLES)}

    def _loopback(self, port: str) -> Outcome:
        gbs = RDMA_GBS * self._share(RDMA_METRIC, port)
        rows = [Row(perftest.MESSAGE_BYTES, gbs)]
        run = LoggedRun("perftest", RDMA_METRIC, "ok", "", rows, params=RDMA_PARAMS, component=port)
        finding = passed(perftest.CHECK, f"{8 * gbs:.4g} Gb/s in loopback", port)
        return Outcome([finding], run.measurements())

    def _share(self, metric: str, part: str) -> float:
        """Of the typical speed, in this run."""
        key = metric, part
        if key not in self._shares:
            self._shares[key] = self.luck.gauss(1, BETWEEN_PARTS)
        return self._shares[key] * self.luck.gauss(1, BETWEEN_RUNS) * (1 - self.losses.get(key, 0))


def _checksums(step: Step) -> Iterator[Message]:
    digest = hashlib.sha256(b"simulated").hexdigest()[:32]
    tally = {"repeats": 400, "differing": 0, "wrong": 0}
    for part in step.parts:
        yield {"kind": "computed", "step": step.name, "part": part, "digest": digest, **tally}
