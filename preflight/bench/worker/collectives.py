"""The collective benchmarks within one node. Each sweeps sizes, and verifies every element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .pipes import send
from .rank import Rank, Step, send_samples, time_samples


class Collective(NamedTuple):
    """A collective call that is ready to run, with its tensors."""

    operation: Callable[[], object]
    source: Any
    result: Any
    expected: Any  # what `result` must hold after one operation


MakeCollective = Callable[[Rank, Any], Collective]  # takes a rank and the pattern of values


def _as_sweep(make_collective: MakeCollective) -> Callable[[Rank, Step], None]:
    """Return a benchmark function that times and verifies a collective at each planned size."""

    def sweep(rank: Rank, step: Step) -> None:
        rank.init_process_group()
        for size, sample_seconds in step["detail"]["sizes"]:
            _measure_size(make_collective, rank, {**step, "sample_seconds": sample_seconds}, size)

    return sweep


def _measure_size(make_collective: MakeCollective, rank: Rank, step: Step, size: int) -> None:
    """Verify the collective at one size, time it, and verify it again."""

    def mean_over_ranks(value: float) -> float:
        total = torch.tensor([value], dtype=torch.float64, device=rank.device)
        dist.all_reduce(total)
        return float(total.item()) / rank.world_size

    # Small integers add exactly in float32, in any order. They differ by position and by
    # rank, so that a misplaced chunk or a missing rank changes the result.
    positions = torch.arange(size // 4, dtype=torch.int32, device=rank.device)
    pattern = positions.remainder_(251).add_(1).float()

    def run_and_verify() -> Collective:
        collective = make_collective(rank, pattern)
        collective.operation()
        wrong = int(torch.count_nonzero(collective.result != collective.expected))
        count = collective.result.numel()
        send("verified", step=step["name"], rank=rank.number, wrong=wrong, total=count)
        return collective

    collective = run_and_verify()
    collective.source.zero_()  # repeated sums of anything else would overflow
    samples = [*time_samples(step, collective.operation, rank.synchronise, mean_over_ranks)]
    del collective
    run_and_verify()
    mean_over_ranks(0)  # a barrier: every rank reports wrong values before any sample is sent
    if rank.number == 0:
        metric = f"{step['name']}.busbw"
        work = size * step["detail"]["bus_factor"]
        send_samples(step, metric, "node", work, samples, bytes=size, ranks=rank.world_size)


def _weights(rank: Rank) -> Any:
    """Return a column of the factors by which each rank multiplies the pattern."""
    return torch.arange(1, rank.world_size + 1, device=rank.device).float().view(-1, 1)


def _own_chunk(rank: Rank, pattern: Any) -> Any:
    return pattern.view(rank.world_size, -1)[rank.number]


@_as_sweep
def all_reduce(rank: Rank, pattern: Any) -> Collective:
    """Set up an in-place all-reduce."""
    buffer = pattern * (rank.number + 1)
    expected = pattern * _weights(rank).sum()
    return Collective(lambda: dist.all_reduce(buffer), buffer, buffer, expected)


@_as_sweep
def all_gather(rank: Rank, pattern: Any) -> Collective:
    """Set up an all-gather of each rank's chunk of the pattern."""
    source, result = _own_chunk(rank, pattern) * (rank.number + 1), torch.zeros_like(pattern)
    expected = (pattern.view(rank.world_size, -1) * _weights(rank)).flatten()
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return Collective(lambda: gather(result, source), source, result, expected)


@_as_sweep
def reduce_scatter(rank: Rank, pattern: Any) -> Collective:
    """Set up a reduce-scatter."""
    source, expected = pattern * (rank.number + 1), _own_chunk(rank, pattern) * _weights(rank).sum()
    result = torch.zeros_like(expected)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return Collective(lambda: scatter(result, source), source, result, expected)


@_as_sweep
def all_to_all(rank: Rank, pattern: Any) -> Collective:
    """Set up an all-to-all."""
    source, result = pattern * (rank.number + 1), torch.zeros_like(pattern)
    expected = (_own_chunk(rank, pattern) * _weights(rank)).flatten()
    return Collective(lambda: dist.all_to_all_single(result, source), source, result, expected)
