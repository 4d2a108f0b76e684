"""The worker of a fabric run: it times all-reduces with other nodes, one group after another."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from .pipes import read_commands, send
from .stores import NO_TIMEOUT, connect
from .timing import MIN_ITERATIONS, sweep_sizes

# Small integers add exactly in float32, in any order, over as many ranks as a cluster has.
PATTERN_PERIOD = 61
BLOCK_ELEMENTS = PATTERN_PERIOD << 18  # elements that are filled or compared at once
TARGET_SAMPLES = 10
SMALLER_SIZE_SHARE = 1 / 30  # each smaller size gets this share of the full size's time


def run_worker(gpu: int | None, size: int, with_sweep: bool) -> None:
    """Allocate `size` bytes on a GPU or the CPU, then answer `join` and `measure` commands.

    `join` enters a process group, and `measure` times it and leaves it. Both verify the sums.
    """
    torch.set_num_threads(1)
    buffer = AllReduceBuffer(gpu, size)
    free_bytes = None if gpu is None else torch.cuda.mem_get_info(gpu)[0]
    send("ready", free_bytes=free_bytes)
    for command in read_commands():
        if rendezvous := command.get("join"):
            store = connect(rendezvous["host"], rendezvous["port"], rendezvous["group"])
            dist.init_process_group(
                "gloo" if gpu is None else "nccl",
                store=store,
                rank=rendezvous["rank"],
                world_size=rendezvous["world_size"],
                timeout=NO_TIMEOUT,
            )
            # RCCL connects at first use, so this belongs to connecting, not to measuring.
            send("done", wrong=buffer.count_wrong_sums())
        else:
            samples = buffer.time_all_reduce(buffer.values, command["measure"])
            smaller = buffer.time_smaller_sizes(command["measure"]) if with_sweep else []
            send("done", wrong=buffer.count_wrong_sums(), samples=samples, smaller=smaller)
            dist.destroy_process_group()  # after the result, since it can hang
            send("ready", free_bytes=free_bytes)


class AllReduceBuffer:
    """The tensor that a worker all-reduces, and the pattern that verifies the result."""

    def __init__(self, gpu: int | None, size: int) -> None:
        self.on_gpu = gpu is not None
        self.device = torch.device("cuda", gpu) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        self.values = torch.zeros(size // 4, dtype=torch.float32, device=self.device)
        length = min(BLOCK_ELEMENTS, size // 4)
        positions = torch.arange(length, dtype=torch.int32, device=self.device)
        self.pattern = positions.remainder_(PATTERN_PERIOD).add_(1).float()

    def count_wrong_sums(self) -> int:
        """Run one all-reduce, and return how many elements came out wrong.

        The values differ by position and by rank, so a misplaced chunk or a lost rank shows.
        """
        ranks = dist.get_world_size()
        for block, pattern in self._blocks():
            torch.mul(pattern, 1 + dist.get_rank() % 2, out=block)
        dist.all_reduce(self.values)
        total = ranks + ranks // 2  # even ranks gave the pattern once, and odd ranks twice
        return sum(
            int(torch.count_nonzero(block != pattern * total)) for block, pattern in self._blocks()
        )

    def time_smaller_sizes(self, seconds: float) -> list[tuple[int, float]]:
        """Return the bytes and the seconds per all-reduce of each smaller size of a sweep.

        The smallest, which shows the latency, comes first. No size starts after `seconds`.
        """
        counts = [size // 4 for size in sweep_sizes(4 * len(self.values))]
        start, measured = time.perf_counter(), []
        for count in reversed(counts[1:]):
            if self._max_over_ranks(time.perf_counter() - start) > seconds:
                break
            samples = self.time_all_reduce(self.values[:count], seconds * SMALLER_SIZE_SHARE)
            measured.append((4 * count, median(samples)))
        return measured

    def time_all_reduce(self, values: Any, seconds: float) -> list[float]:
        """Return samples of the seconds per all-reduce, taken over about `seconds`.

        All ranks use the slowest rank's time, so they all stop after the same iteration.
        """
        values.zero_()  # repeated sums of anything else would overflow
        self._max_over_ranks(0)  # a barrier
        samples: list[float] = []
        spent, iterations = 0.0, 1
        while spent < seconds or len(samples) < MIN_ITERATIONS:
            start = time.perf_counter()
            for _ in range(iterations):
                dist.all_reduce(values)
            if self.on_gpu:
                torch.cuda.synchronize(self.device)
            elapsed = self._max_over_ranks(time.perf_counter() - start)
            spent += elapsed
            samples.append(elapsed / iterations)
            iterations = max(1, round(seconds / TARGET_SAMPLES / samples[-1]))
        return samples

    def _max_over_ranks(self, seconds: float) -> float:
        value = torch.tensor([seconds], dtype=torch.float64, device=self.device)
        dist.all_reduce(value, op=dist.ReduceOp.MAX)
        return float(value.item())

    def _blocks(self) -> list[tuple[Any, Any]]:
        return [(block, self.pattern[: len(block)]) for block in self.values.split(BLOCK_ELEMENTS)]
