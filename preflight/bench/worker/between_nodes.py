"""Children that all-reduce with other nodes, one group after another."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from .messages import commands, send
from .sizes import sizes_down_from
from .stores import FOR_EVER, connect
from .timing import LEAST_ITERATIONS

# Small whole numbers add exactly in float32, in any order, over as many ranks as a cluster has.
PERIOD = 61
BLOCK = PERIOD << 18  # elements that are filled or compared at once
SAMPLES_WANTED = 10
SIZE_SHARE = 1 / 30  # of the time for the full size, for each smaller one


def reduce(gpu: int | None, size: int, sweeps: bool) -> None:
    torch.set_num_threads(1)
    buffer = Buffer(gpu, size)
    free = None if gpu is None else torch.cuda.mem_get_info(gpu)[0]
    send("ready", free_bytes=free)
    for command in commands():
        if seat := command.get("join"):
            store = connect(seat["host"], seat["port"], seat["group"])
            group = {"rank": seat["rank"], "world_size": seat["ranks"], "timeout": FOR_EVER}
            dist.init_process_group("gloo" if gpu is None else "nccl", store=store, **group)
            # RCCL connects at first use, so this belongs to connecting, not to measuring.
            send("done", wrong=buffer.wrong_sums())
        else:
            samples = buffer.samples(buffer.values, command["measure"])
            smaller = buffer.smaller_sizes(command["measure"]) if sweeps else []
            send("done", wrong=buffer.wrong_sums(), samples=samples, smaller=smaller)
            dist.destroy_process_group()  # after the result, since it can hang
            send("ready", free_bytes=free)


class Buffer:
    def __init__(self, gpu: int | None, size: int) -> None:
        self.on_gpu = gpu is not None
        self.device = torch.device("cuda", gpu) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        self.values = torch.zeros(size // 4, dtype=torch.float32, device=self.device)
        positions = torch.arange(min(BLOCK, size // 4), dtype=torch.int32, device=self.device)
        self.pattern = positions.remainder_(PERIOD).add_(1).float()

    def wrong_sums(self) -> int:
        """Values differ by position and by rank, so a misplaced chunk or a lost rank shows."""
        ranks = dist.get_world_size()
        for block, pattern in self._blocks():
            torch.mul(pattern, 1 + dist.get_rank() % 2, out=block)
        dist.all_reduce(self.values)
        total = ranks + ranks // 2
        return sum(int(torch.count_nonzero(b != p * total)) for b, p in self._blocks())

    def smaller_sizes(self, seconds: float) -> list[tuple[int, float]]:
        """Bytes, and seconds per all-reduce. The smallest, which shows the latency, comes first,
        and none begins after `seconds`.
        """
        counts = [size // 4 for size in sizes_down_from(4 * len(self.values))]
        start, measured = time.perf_counter(), []
        for count in reversed(counts[1:]):
            if self._slowest(time.perf_counter() - start) > seconds:
                break
            samples = self.samples(self.values[:count], seconds * SIZE_SHARE)
            measured.append((4 * count, median(samples)))
        return measured

    def samples(self, values: Any, seconds: float) -> list[float]:
        """Seconds per all-reduce. Ranks agree on each time, and so on when to stop."""
        values.zero_()  # repeated sums of anything else would overflow
        self._slowest(0)
        samples: list[float] = []
        spent, iterations = 0.0, 1
        while spent < seconds or len(samples) < LEAST_ITERATIONS:
            start = time.perf_counter()
            for _ in range(iterations):
                dist.all_reduce(values)
            if self.on_gpu:
                torch.cuda.synchronize(self.device)
            took = self._slowest(time.perf_counter() - start)
            spent += took
            samples.append(took / iterations)
            iterations = max(1, round(seconds / SAMPLES_WANTED / samples[-1]))
        return samples

    def _slowest(self, seconds: float) -> float:
        value = torch.tensor([seconds], dtype=torch.float64, device=self.device)
        dist.all_reduce(value, op=dist.ReduceOp.MAX)
        return float(value.item())

    def _blocks(self) -> list[tuple[Any, Any]]:
        return [(block, self.pattern[: len(block)]) for block in self.values.split(BLOCK)]
