"""Simulates the telemetry of a running job's nodes. The noise is a guess, not measured."""

import random
from dataclasses import dataclass

from preflight.analysis.slow_job.evidence import CheckReport, JobNode, JobSpan
from preflight.model.report import GpuTelemetry, PortTelemetry, Telemetry
from preflight.simulate.fabric import node_names
from preflight.simulate.pci import gpu_address

SLOTS = range(8)
GPUS = [gpu_address(slot) for slot in SLOTS]
PORTS = [f"ionic_{slot}" for slot in SLOTS]
SPAN = JobSpan(start=0, end=None, silent_after=300)


@dataclass(frozen=True)
class Noise:
    """Standard deviations, as fractions of the usual value (of its logarithm for error rates)."""

    between_nodes: float = 0.01
    between_gpus: float = 0.025
    between_samples: float = 0.04
    stalls: float = 0.05  # the fraction of samples taken at a checkpoint or while waiting for data
    error_rates: float = 1.0


def simulate_job(
    rng: random.Random, nodes: int, samples: int, noise: Noise, clock_loss: float = 0
) -> list[JobNode]:
    """Simulate each node's telemetry before and during a job.

    With a `clock_loss`, the first node's first GPU is slow, and all other GPUs wait for it.
    """
    congestion = rng.lognormvariate(0, 1.5)  # shared by all of the job's nodes

    def simulate_node(name: str, has_slow_gpu: bool) -> JobNode:
        cooling = rng.gauss(1, noise.between_nodes)
        speeds = [cooling * rng.gauss(1, noise.between_gpus) for _ in SLOTS]
        power_factors = [1 - clock_loss for _ in SLOTS]
        if has_slow_gpu:
            speeds[0], power_factors[0] = speeds[0] * (1 - clock_loss), 1
        rate = congestion * rng.lognormvariate(0, noise.error_rates)
        rates = [rate * rng.uniform(0.5, 1.5) for _ in SLOTS]
        readings = [
            CheckReport(
                60 * minute,
                "boot",
                telemetry=_telemetry(rng, noise, speeds, power_factors, rates, minute),
            )
            for minute in (0, *range(60, 60 + samples))
        ]
        return JobNode(name, readings[0], readings[1:])

    return [simulate_node(name, index == 0) for index, name in enumerate(node_names(nodes))]


def _telemetry(
    rng: random.Random,
    noise: Noise,
    speeds: list[float],
    power_factors: list[float],
    rates: list[float],
    minute: int,
) -> Telemetry:
    is_busy = minute > 0 and rng.random() > noise.stalls
    spread = noise.between_samples
    if is_busy:
        mhz = [min(1800 * speed * rng.gauss(1, spread), 2100) for speed in speeds]
        watts = [min(700 * factor * rng.gauss(1, 2 * spread), 750) for factor in power_factors]
    else:
        mhz, watts = [132] * len(SLOTS), [140] * len(SLOTS)
    return Telemetry(
        gpus=GpuTelemetry(
            names=GPUS,
            mhz=[max(round(value), 0) for value in mhz],
            watts=[max(round(value), 0) for value in watts],
            busy_pct=[99 if is_busy else 0 for _ in SLOTS],
        ),
        ports=PortTelemetry(
            names=PORTS,
            timeouts=[round(rate * minute) for rate in rates],
            lost=[round(100 * rate * minute) for rate in rates],
        ),
    )
