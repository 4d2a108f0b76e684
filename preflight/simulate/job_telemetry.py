"""Simulates the telemetry of a running job's nodes. The noise is a guess, not measured."""

import random

from preflight.analysis.slow_job.evidence import CheckReport, JobNode, JobSpan
from preflight.model.report import GpuTelemetry, PortTelemetry, Telemetry
from preflight.simulate.fabric import node_names
from preflight.simulate.node import gpu_address

SLOTS = range(8)
GPUS = [gpu_address(slot) for slot in SLOTS]
PORTS = [f"ionic_{slot}" for slot in SLOTS]
SPAN = JobSpan(start=0, end=None, silent_after=300)

# Standard deviations, as fractions of the usual value.
NODE_SPREAD, GPU_SPREAD, SAMPLE_SPREAD = 0.01, 0.025, 0.04
STALL_CHANCE = 0.05  # that a sample is taken at a checkpoint or while waiting for data


def simulate_job(
    rng: random.Random, nodes: int, samples: int, clock_loss: float = 0
) -> list[JobNode]:
    """Simulate each node's telemetry before and during a job.

    With a `clock_loss`, the first node's first GPU is slow, and all other GPUs wait for it.
    """
    congestion = rng.lognormvariate(0, 1.5)  # shared by all of the job's nodes

    def simulate_node(name: str, has_slow_gpu: bool) -> JobNode:
        cooling = rng.gauss(1, NODE_SPREAD)
        speeds = [cooling * rng.gauss(1, GPU_SPREAD) for _ in SLOTS]
        loads = [1 - clock_loss for _ in SLOTS]
        if has_slow_gpu:
            speeds[0], loads[0] = speeds[0] * (1 - clock_loss), 1
        rate = congestion * rng.lognormvariate(0, 1)
        rates = [rate * rng.uniform(0.5, 1.5) for _ in SLOTS]
        before, *during = (
            CheckReport(60 * minute, "boot", telemetry=_sample(rng, speeds, loads, rates, minute))
            for minute in (0, *range(60, 60 + samples))
        )
        return JobNode(name, before, during)

    return [simulate_node(name, index == 0) for index, name in enumerate(node_names(nodes))]


def _sample(
    rng: random.Random, speeds: list[float], loads: list[float], rates: list[float], minute: int
) -> Telemetry:
    if minute > 0 and rng.random() > STALL_CHANCE:
        mhz = [min(round(1800 * speed * rng.gauss(1, SAMPLE_SPREAD)), 2100) for speed in speeds]
        watts = [min(round(700 * load * rng.gauss(1, 2 * SAMPLE_SPREAD)), 750) for load in loads]
        gpus = GpuTelemetry(names=GPUS, mhz=mhz, watts=watts, busy_pct=[99] * 8)
    else:
        gpus = GpuTelemetry(names=GPUS, mhz=[132] * 8, watts=[140] * 8, busy_pct=[0] * 8)
    timeouts = [round(rate * minute) for rate in rates]
    lost = [round(100 * rate * minute) for rate in rates]
    return Telemetry(gpus=gpus, ports=PortTelemetry(names=PORTS, timeouts=timeouts, lost=lost))
