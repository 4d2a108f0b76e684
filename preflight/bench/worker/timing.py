"""Times an operation, sends the samples to the launcher, and gives the sizes of a sweep.

Each sample lasts a set time, so that the planned duration holds on any hardware.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .pipes import send

MIN_ITERATIONS = 3
SWEEP_MIN_BYTES = 1024
SWEEP_FACTOR = 4

Step = dict[str, Any]  # the fields of the launcher's `Step`


def time_samples(
    step: Step,
    operation: Callable[[], object],
    synchronise: Callable[[], None],
    across_ranks: Callable[[float], float] = float,
) -> Iterator[float]:
    """Warm up, then yield the seconds per operation of each sample.

    Ranks that work together combine their times with `across_ranks`, so that all of them choose
    the same number of iterations.
    """

    def timed(iterations: int) -> float:
        send("busy")  # the launcher takes silence for a hang
        across_ranks(0)  # a barrier
        synchronise()
        start = time.perf_counter()
        for _ in range(iterations):
            operation()
        synchronise()
        return across_ranks((time.perf_counter() - start) / iterations)

    def iterations_per_sample(seconds_each: float) -> int:
        return max(MIN_ITERATIONS, round(step["sample_seconds"] / seconds_each))

    timed(1)  # loads the kernel
    seconds = timed(1)
    for _ in range(step["warm_ups"]):
        seconds = timed(iterations_per_sample(seconds))
    for _ in range(step["samples"]):
        yield timed(iterations_per_sample(seconds))


def send_samples(
    step: Step, metric: str, part: str, work: float, samples: Iterable[float], **params: int
) -> None:
    """Send each sample as a rate. `work` is the bytes or FLOPs of one operation."""
    for seconds in samples:
        rate = work / seconds
        send("sample", step=step["name"], metric=metric, part=part, rate=rate, params=params)


def sweep_sizes(largest: int) -> list[int]:
    """Return the message sizes of a sweep in bytes, largest first."""
    sizes = [largest]
    while sizes[-1] // SWEEP_FACTOR >= SWEEP_MIN_BYTES:
        sizes.append(sizes[-1] // SWEEP_FACTOR)
    return sizes
