"""The children of a fabric run: workers that time collectives, and a TCPStore and its clients.

A store's calls can block for ever, so they too run in children that the launcher can kill.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from datetime import timedelta
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from .pipes import MAX_VALUE_BYTES, read_commands, send

NO_TIMEOUT = timedelta(days=7)  # the launcher enforces the deadlines
# Small integers add exactly in float32, in any order, over as many ranks as a cluster has.
PATTERN_PERIOD = 61
BLOCK_ELEMENTS = PATTERN_PERIOD << 18  # elements that are filled or compared at once
MIN_SAMPLES, TARGET_SAMPLES = 3, 10
SMALLER_SIZE_SHARE = 1 / 30  # each smaller size gets this share of the full size's time


def worker(gpu: int | None, sizes: list[int]) -> None:
    """Allocate the first of `sizes` on a GPU or the CPU, then answer `join` and `measure` commands.

    `join` enters a process group, and `measure` times it and leaves it. Both verify the values.
    """
    torch.set_num_threads(1)
    buffer = Buffer(gpu, sizes[0])
    free_bytes = None if gpu is None else torch.cuda.mem_get_info(gpu)[0]
    send("ready", free_bytes=free_bytes)
    for command in read_commands():
        if rendezvous := command.get("join"):
            store = _connect(rendezvous["host"], rendezvous["port"], rendezvous["group"])
            dist.init_process_group(
                "gloo" if gpu is None else "nccl",
                store=store,
                rank=rendezvous["rank"],
                world_size=rendezvous["world_size"],
                timeout=NO_TIMEOUT,
            )
            count = rendezvous["bytes"] // 4
            run, count_wrong, smaller_sizes = {
                "allreduce": (buffer.all_reduce, buffer.count_wrong_sums, sizes[1:]),
                "alltoall": (buffer.all_to_all, buffer.count_wrong_received, []),
            }[rendezvous["collective"]]
            # RCCL connects at first use, so this belongs to connecting, not to measuring.
            send("done", wrong=count_wrong(count))
        else:
            buffer.values.zero_()  # repeated sums of anything else would overflow
            samples = buffer.time_samples(run, count, command["measure"])
            smaller = buffer.time_smaller_sizes(run, smaller_sizes, command["measure"])
            send("done", wrong=count_wrong(count), samples=samples, smaller=smaller)
            dist.destroy_process_group()  # after the result, since it can hang
            send("ready", free_bytes=free_bytes)


class Buffer:
    """The tensor on which a worker runs collectives, and the pattern that verifies them."""

    def __init__(self, gpu: int | None, size: int) -> None:
        self.on_gpu = gpu is not None
        self.device = torch.device("cuda", gpu) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        self.values = torch.zeros(size // 4, dtype=torch.float32, device=self.device)
        length = min(BLOCK_ELEMENTS, size // 4)
        positions = torch.arange(length, dtype=torch.int32, device=self.device)
        self.pattern = positions.remainder_(PATTERN_PERIOD).add_(1).float()

    def all_reduce(self, count: int) -> None:
        """Sum the first `count` elements over the ranks."""
        dist.all_reduce(self.values[:count])

    def all_to_all(self, count: int) -> None:
        """Send each rank its chunk of the first `count` elements, and receive into the last."""
        dist.all_to_all_single(self.values[-count:], self.values[:count])

    def count_wrong_sums(self, count: int) -> int:
        """Run one all-reduce, and return how many elements came out wrong."""
        # The values differ by position and by rank, so a misplaced chunk or a lost rank shows.
        ranks = dist.get_world_size()
        self._fill(self.values[:count], 1 + dist.get_rank() % 2)
        self.all_reduce(count)
        total = ranks + ranks // 2  # even ranks gave the pattern once, and odd ranks twice
        return self._count_differing(self.values[:count], total)

    def count_wrong_received(self, count: int) -> int:
        """Run one all-to-all, and return how many elements arrived wrong."""
        # Each sender and receiver have a factor of their own, so a misrouted chunk shows.
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.values.zero_()
        for receiver, chunk in enumerate(self.values[:count].chunk(ranks)):
            self._fill(chunk, 1 + rank * ranks + receiver)
        self.all_to_all(count)
        return sum(
            self._count_differing(chunk, 1 + sender * ranks + rank)
            for sender, chunk in enumerate(self.values[-count:].chunk(ranks))
        )

    def time_smaller_sizes(
        self, run: Callable[[int], None], sizes: list[int], seconds: float
    ) -> list[tuple[int, float]]:
        """Return the bytes and the seconds per operation of each smaller size of a sweep.

        The smallest, which shows the latency, comes first. No size starts after `seconds`.
        """
        start, measured = time.perf_counter(), []
        for count in sorted(size // 4 for size in sizes):
            if self._max_over_ranks(time.perf_counter() - start) > seconds:
                break
            samples = self.time_samples(run, count, seconds * SMALLER_SIZE_SHARE)
            measured.append((4 * count, median(samples)))
        return measured

    def time_samples(self, run: Callable[[int], None], count: int, seconds: float) -> list[float]:
        """Return samples of the seconds per operation on `count` elements, over about `seconds`.

        All ranks use the slowest rank's time, so they all stop after the same iteration.
        """
        self._max_over_ranks(0)  # a barrier
        samples: list[float] = []
        spent, iterations = 0.0, 1
        while spent < seconds or len(samples) < MIN_SAMPLES:
            start = time.perf_counter()
            for _ in range(iterations):
                run(count)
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

    def _fill(self, values: Any, factor: int) -> None:
        for block in values.split(BLOCK_ELEMENTS):
            torch.mul(self.pattern[: len(block)], factor, out=block)

    def _count_differing(self, values: Any, factor: int) -> int:
        return sum(
            int(torch.count_nonzero(block != self.pattern[: len(block)] * factor))
            for block in values.split(BLOCK_ELEMENTS)
        )


def store_server(port: int) -> None:
    """Serve a store, and send its port. Port 0 picks a free one."""
    store = dist.TCPStore("127.0.0.1", port, None, True, NO_TIMEOUT, wait_for_workers=False)
    send("serving", port=store.port)
    for _ in read_commands():
        pass


def store_client(**connection: Any) -> None:
    """Write and read a store's keys on the launcher's commands.

    `set` writes values for a listener. `publish` writes values for `fetch`, which sends those that
    are there and does not wait for the rest. A counter marks a published key, because a store has
    no `check` before torch 2.3.
    """
    store = _connect_for_run(**connection)
    for command in read_commands():
        for key, value in command.get("set", ()):
            store.set(key, value)
        for key, value in command.get("publish", ()):
            store.set(key, value)
            store.add(f"published/{key}", 1)
        if "fetch" in command:
            for key in command["fetch"]:
                if store.add(f"published/{key}", 0):
                    _send_value(store, key)
            send("fetched")


def store_listener(queue: str, **connection: Any) -> None:
    """Send the values of `queue/0`, `queue/1` and so on. Each read blocks, so nothing is polled."""
    store = _connect_for_run(client=queue, **connection)
    for number in itertools.count():
        _send_value(store, f"{queue}/{number}")


def _connect(host: str, port: int, prefix: str) -> Any:
    """Return a client of the store at this address, which puts `prefix` before every key."""
    return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=NO_TIMEOUT))


def _connect_for_run(host: str, port: int, prefix: str, client: str) -> Any:
    """Connect under a prefix that counts this client's runs: torchrun's store outlasts a run."""
    store = _connect(host, port, prefix)
    return dist.PrefixStore(str(store.add(f"runs/{client}", 1)), store)


def _send_value(store: Any, key: str) -> None:
    send("value", key=key, value=store.get(key)[:MAX_VALUE_BYTES].decode(errors="replace"))
