"""One rank of a benchmark run within a node: its main loop, device, barriers and timing.

Each sample lasts a set time, so that the planned duration holds on any hardware.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .boot import find_function
from .pipes import send

MIN_ITERATIONS = 3

Step = dict[str, Any]  # the fields of the launcher's `Step`


def run_steps(job: dict[str, Any], number: int) -> None:
    """Run every step of the job as the rank with this number."""
    rank = Rank(job, number)
    rank.barrier()
    for step in job["steps"]:
        find_function(step["function"])(rank, step)
        if rank.gpus:
            torch.cuda.empty_cache()
        rank.barrier()
        send("ended", step=step["name"])
        rank.barrier()  # otherwise a quick crash in the next step would be blamed on this one


class Rank:
    """This process as one of the ranks. There is one for each GPU, or two on CPUs."""

    def __init__(self, job: dict[str, Any], number: int) -> None:
        self.number = number
        self.parts = job["parts"]  # each rank's GPU address, or a name for a CPU rank
        self.gpus = job["gpus"]  # torch's index for each of them; empty on CPUs
        self.world_size = len(self.parts)
        self.part = self.parts[number]
        self.device = self.device_for(self.part)
        self._timeout = timedelta(seconds=job["timeout"])
        self._store = dist.FileStore(job["shared_file"], self.world_size)
        self._barriers = 0
        torch.set_num_threads(1)
        if self.gpus:
            torch.cuda.set_device(self.device)

    def device_for(self, part: str) -> Any:
        """Return the torch device of one of the job's parts."""
        if not self.gpus:
            return torch.device("cpu")
        return torch.device("cuda", self.gpus[self.parts.index(part)])

    def synchronise(self, *devices: Any) -> None:
        """Wait for the work that is queued on these devices, or else on this rank's own."""
        if self.gpus:
            for device in devices or [self.device]:
                torch.cuda.synchronize(device)

    def barrier(self) -> None:
        """Wait for the other ranks. It avoids RCCL, whose failure must cost no other benchmark."""
        self._barriers += 1
        keys = [f"barrier {self._barriers} {number}" for number in range(self.world_size)]
        self._store.set(keys[self.number], "here")
        self._store.wait(keys, self._timeout)

    def init_process_group(self) -> None:
        """Join the process group of all ranks, unless this rank already has."""
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if self.gpus else "gloo",
                store=self._store,
                rank=self.number,
                world_size=self.world_size,
                timeout=self._timeout,
            )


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
