"""Made-up figures of a running job's nodes. The noise is a guess: none was measured on GPUs."""

import random
from dataclasses import dataclass

from preflight.analysis.slow_job.evidence import Look, Span, Watched
from preflight.model.report import GpuFigures, PortFigures, Telemetry
from preflight.simulate.fabric import node_names
from preflight.simulate.pci import gpu_address

SLOTS = range(8)
GPUS, PORTS = [gpu_address(slot) for slot in SLOTS], [f"ionic_{slot}" for slot in SLOTS]
SPAN = Span(start=0, end=None, silent_after=300)


@dataclass(frozen=True)
class Noise:
    """Standard deviations, as shares of the usual figure, or of its logarithm for error rates."""

    between_nodes: float = 0.01
    between_gpus: float = 0.025
    between_samples: float = 0.04
    stalls: float = 0.05  # of the samples catch a node idle, at a checkpoint or waiting for data
    error_rates: float = 1.0


def made_up_job(
    luck: random.Random, nodes: int, samples: int, noise: Noise, clock_loss: float = 0
) -> list[Watched]:
    """With a `clock_loss`, the first node's first GPU is slow, and the others wait for it."""
    congestion = luck.lognormvariate(0, 1.5)  # which all of a job's nodes share

    def watched(name: str, is_first: bool) -> Watched:
        cooling = luck.gauss(1, noise.between_nodes)
        speeds = [cooling * luck.gauss(1, noise.between_gpus) for _ in SLOTS]
        draws = [1 - clock_loss for _ in SLOTS]
        if is_first:
            speeds[0], draws[0] = speeds[0] * (1 - clock_loss), 1
        rate = congestion * luck.lognormvariate(0, noise.error_rates)
        rates = [rate * luck.uniform(0.5, 1.5) for _ in SLOTS]
        looks = [
            Look(60 * minute, "boot", telemetry=_figures(luck, noise, speeds, draws, rates, minute))
            for minute in (0, *range(60, 60 + samples))
        ]
        return Watched(name, looks[0], looks[1:])

    return [watched(name, not place) for place, name in enumerate(node_names(nodes))]


def _figures(
    luck: random.Random,
    noise: Noise,
    speeds: list[float],
    draws: list[float],
    rates: list[float],
    minute: int,
) -> Telemetry:
    is_busy, blur = minute > 0 and luck.random() > noise.stalls, noise.between_samples
    mhz = [min(1800 * speed * luck.gauss(1, blur), 2100) if is_busy else 132 for speed in speeds]
    watts = [min(700 * draw * luck.gauss(1, 2 * blur), 750) if is_busy else 140 for draw in draws]
    return Telemetry(
        gpus=GpuFigures(
            names=GPUS,
            mhz=[max(round(each), 0) for each in mhz],
            watts=[max(round(each), 0) for each in watts],
            busy_pct=[99 * is_busy for _ in SLOTS],
        ),
        ports=PortFigures(
            names=PORTS,
            timeouts=[round(rate * minute) for rate in rates],
            lost=[round(100 * rate * minute) for rate in rates],
        ),
    )
