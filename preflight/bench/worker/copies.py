"""The copy benchmarks: within a GPU, between host and GPU, between GPUs, and within the host."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .pipes import send
from .rank import Rank, Step, send_samples, time_samples

MAX_THREADS = 32
SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # syscall numbers; libc has no wrapper
MPOL_DEFAULT, MPOL_BIND = 0, 2
MASK_BITS = 1024


def hbm(rank: Rank, step: Step) -> None:
    """Time a copy within each GPU's memory."""
    size = step["size"]
    source, target = _filled_buffer(size, rank.device), _filled_buffer(size, rank.device)
    samples = time_samples(step, partial(target.copy_, source), rank.synchronise)
    send_samples(step, "hbm.copy", rank.part, 2 * size, samples, bytes=size)  # read plus written


def hostcopy(rank: Rank, step: Step) -> None:
    """Time copies to and from pinned memory. GPUs take turns, as they share PCIe and memory."""
    size = step["size"]
    with _bound_to_numa_node(step["detail"]["numa_nodes"][rank.number]):
        host = torch.ones(size // 4, pin_memory=bool(rank.gpus))
        device = _filled_buffer(size, rank.device)
        for active_rank in range(rank.world_size):
            rank.barrier()
            if active_rank != rank.number:
                continue
            for direction, source, target in (("h2d", host, device), ("d2h", device, host)):
                copy = partial(target.copy_, source, non_blocking=True)
                samples = time_samples(step, copy, rank.synchronise)
                send_samples(step, f"hostcopy.{direction}", rank.part, size, samples, bytes=size)


def xgmi(rank: Rank, step: Step) -> None:
    """Time a copy over each XGMI link, one at a time, so that a slow result has one cause."""
    if rank.number != 0:
        return
    size = step["size"]
    buffers = {part: _filled_buffer(size, rank.device_for(part)) for part in rank.parts}
    for link in step["parts"]:
        source, target = link.split(">")
        devices = rank.device_for(source), rank.device_for(target)
        copy = partial(buffers[target].copy_, buffers[source], non_blocking=True)
        samples = time_samples(step, copy, partial(rank.synchronise, *devices))
        send_samples(step, "xgmi.copy", link, size, samples, bytes=size)


def hostmem(rank: Rank, step: Step) -> None:
    """Time a copy within the memory of each NUMA node, on that node's CPUs."""
    if rank.number != 0:
        return
    for part, numa_node in zip(step["parts"], step["detail"]["numa_nodes"]):  # noqa: B905
        if threads := min(len(_usable_cpus(numa_node)), MAX_THREADS):
            with _bound_to_numa_node(numa_node), ThreadPoolExecutor(threads) as pool:
                _copy_in_threads(step, part, pool, threads)
        else:
            reason = "this process may not run on any CPU of this NUMA node"
            send("skipped", step=step["name"], part=part, reason=reason)


def _copy_in_threads(step: Step, part: str, pool: ThreadPoolExecutor, threads: int) -> None:
    """Time a copy that is split over our own threads. Torch's pool stays on its first CPUs."""
    bytes_per_thread = step["size"] // threads // 4 * 4
    buffers = list(pool.map(lambda _: _filled_buffer(bytes_per_thread, "cpu"), range(2 * threads)))

    def copy() -> None:
        list(pool.map(torch.Tensor.copy_, buffers[:threads], buffers[threads:]))

    samples = time_samples(step, copy, lambda: None)
    work = 2 * bytes_per_thread * threads  # read plus written
    send_samples(step, "hostmem.copy", part, work, samples, bytes=step["size"], threads=threads)


def _filled_buffer(size: int, device: Any) -> Any:
    """Allocate a buffer and write to it, so that every page of it exists."""
    return torch.ones(size // 4, dtype=torch.float32, device=device)


def _usable_cpus(numa_node: int | None) -> set[int]:
    """Return the CPUs that we may run on, limited to one NUMA node if one is given."""
    allowed = os.sched_getaffinity(0)
    if numa_node is None:
        return allowed
    cpu_folders = Path(f"/sys/devices/system/node/node{numa_node}").glob("cpu[0-9]*")
    return allowed & {int(path.name[3:]) for path in cpu_folders}


@contextlib.contextmanager
def _bound_to_numa_node(numa_node: int | None) -> Iterator[None]:
    """Keep this thread, and those that it starts, on one NUMA node's CPUs and memory."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _usable_cpus(numa_node) or before)
    _bind_memory(numa_node)
    try:
        yield
    finally:
        _bind_memory(None)
        os.sched_setaffinity(0, before)


def _bind_memory(numa_node: int | None) -> None:
    """Allocate only from this NUMA node from now on, or from any if it is None.

    Without binding, a node that is full of page cache hands out another node's pages, and looks
    slow. A container may refuse the call. Pages then come from the node that first touches them.
    """
    if syscall_number := SET_MEMPOLICY.get(platform.machine()):
        mask = (0 if numa_node is None else 1 << numa_node).to_bytes(MASK_BITS // 8, "little")
        mode = MPOL_DEFAULT if numa_node is None else MPOL_BIND
        long = ctypes.c_long
        ctypes.CDLL(None).syscall(long(syscall_number), long(mode), mask, long(MASK_BITS))
