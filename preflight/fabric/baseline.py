"""The baseline: an all-reduce and an all-to-all across the usable nodes, as in a job."""

import math
from collections.abc import Collection, Sequence

from preflight.fabric.dispatch import Dispatcher, Results, WorkerId, evaluate_group
from preflight.fabric.messages import Collective
from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.benchmarks import FLOOR_BYTES
from preflight.model.fabric import CollectiveResult, FinalAllReduce
from preflight.model.hostlist import fold
from preflight.model.units import MIB, format_count, format_size

# Every rank of an all-to-all connects to every other, so jobs keep such groups small too.
MAX_ALL_TO_ALL_NODES = 32


def measure_baseline(
    dispatcher: Dispatcher, passing: Results, timeout: float
) -> FinalAllReduce | None:
    """Measure the baseline, or return None if there are too few ranks for one.

    `passing` has the nodes, with what their workers said when they started.
    """
    if not _has_two_ranks(dispatcher, passing):
        return None
    size = _choose_size(dispatcher, passing)
    nodes = format_count(len(passing), "node")
    dispatcher.progress(f"baseline: {format_size(size)} across {nodes}")
    for _ in range(2):  # if a node drops out, try once more without it
        group = _start_workers(dispatcher, passing, size, timeout)
        if not group:
            break
        if all_reduce := _measure(dispatcher, group, "allreduce", size, timeout):
            hellos = [dispatcher.hellos[node] for node, _ in group]
            models = {hello.gpu_model if hello.gpus else None for hello in hellos}
            has_links = all_reduce.gbs is not None and all_reduce.nodes > 1
            return FinalAllReduce(
                **dict(all_reduce),
                gpu_model=models.pop() if len(models) == 1 else None,
                all_to_all=_all_to_all(dispatcher, group, size, timeout) if has_links else None,
            )
    return None


def _has_two_ranks(dispatcher: Dispatcher, nodes: Collection[str]) -> bool:
    """Return whether there are two nodes, or else a run's only node has two GPUs."""
    is_alone = len(dispatcher.record.header.nodes) == 1
    return len(nodes) > 1 or (is_alone and any(dispatcher.hellos[n].gpus > 1 for n in nodes))


def _choose_size(dispatcher: Dispatcher, passing: Results) -> int:
    """Return the floor's 8 GiB, halved until it fits in GPU memory.

    Over TCP that would take minutes, so there the size of the pair tests is used.
    """
    free = [r.free_bytes for results in passing.values() for r in results.values() if r.free_bytes]
    rails = dispatcher.record.membership.rails.values()
    if not free or not any(rail[min(passing)].is_rdma for rail in rails):
        return dispatcher.record.header.bytes
    size = FLOOR_BYTES
    while size > max(min(free) / 2, MIB):
        size //= 2
    return size


def _start_workers(
    dispatcher: Dispatcher, nodes: Collection[str], size: int, timeout: float
) -> list[WorkerId]:
    """Start a worker for each GPU of the nodes that are present. Return none if too few start."""
    record = dispatcher.record
    ready = dispatcher.prepare(set(filter(record.is_present, nodes)), size, timeout, True)
    for node, by_worker in ready.items():
        for result in by_worker.values():
            if result.state != "ok":
                record.mark_absent(node, None, f"for the baseline, {result.error}")
    nodes = list(filter(record.is_present, nodes))
    group = [(node, worker) for node in nodes for worker in ready[node]]
    return group if _has_two_ranks(dispatcher, nodes) else []


def _all_to_all(
    dispatcher: Dispatcher, group: Sequence[WorkerId], buffer_bytes: int, timeout: float
) -> CollectiveResult | None:
    """Time an all-to-all, from one half of each worker's buffer to the other.

    It has a process group of its own, since it hangs where rails cannot reach each other.
    """
    nodes = list(dict.fromkeys(node for node, _ in group))[:MAX_ALL_TO_ALL_NODES]
    group = [(node, worker) for node, worker in group if node in nodes]
    multiple = 4 * len(group)  # float32, in equal chunks
    size = buffer_bytes // 2 // multiple * multiple
    return _measure(dispatcher, group, "alltoall", size, timeout) if size else None


def _measure(
    dispatcher: Dispatcher,
    group: Sequence[WorkerId],
    collective: Collective,
    size: int,
    timeout: float,
) -> CollectiveResult | None:
    """Time one collective in the group, or return None if a node drops out."""
    seconds = timeout * (1 + math.log2(len(group)) / 4)  # a larger group is slower to connect
    results = dispatcher.measure([group], collective, size, seconds, "during the baseline")
    if results.keys() != {node for node, _ in group}:
        return None
    ranks = [results[node][worker] for node, worker in group]
    outcome, gbs = evaluate_group(ranks, collective, size)
    return CollectiveResult(
        nodes=len(results),
        ranks=len(group),
        bytes=size,
        gbs=gbs if outcome == "ok" else None,
        smaller=ranks[0].smaller if outcome == "ok" else [],  # the same on every rank
        error=_likeliest_error(results),
        is_wrong=outcome == "wrong",
    )


def _likeliest_error(results: Results) -> str | None:
    """Return the rarest error with its nodes, since most ranks only suffer from another's fault."""
    nodes_by_error: dict[str, set[str]] = {}
    for node, by_worker in results.items():
        for result in by_worker.values():
            if result.state != "ok":
                error = "RCCL used TCP sockets" if result.state == "fallback" else result.error
                nodes_by_error.setdefault(error, set()).add(node)
    if not nodes_by_error:
        return None
    error, nodes = min(nodes_by_error.items(), key=lambda item: len(item[1]))
    return clip(f"{error} (on {fold(nodes)})", MAX_TEXT)
