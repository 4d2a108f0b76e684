"""Collectives over a sweep of sizes, with every element verified."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .messages import send
from .rank import Rank, Step
from .timing import report, time_samples


class Exchange(NamedTuple):
    operation: Callable[[], object]
    given: Any
    result: Any
    expected: Any


MakeExchange = Callable[[Rank, Any], Exchange]  # from a rank and the pattern of values


def _swept(make_exchange: MakeExchange) -> Callable[[Rank, Step], None]:
    """Returns a benchmark function that times and verifies a collective at each planned size."""

    def sweep(rank: Rank, step: Step) -> None:
        rank.join_group()
        for size, sample_seconds in step["detail"]["sizes"]:
            _one_size(make_exchange, rank, {**step, "sample_seconds": sample_seconds}, size)

    return sweep


def _one_size(make_exchange: MakeExchange, rank: Rank, step: Step, size: int) -> None:
    def mean_over_ranks(value: float) -> float:
        total = torch.tensor([value], dtype=torch.float64, device=rank.device)
        dist.all_reduce(total)
        return float(total.item()) / rank.count

    # Small whole numbers add exactly in float32, in any order. They differ by position and by
    # rank, so that a misplaced chunk or a missing rank changes the result.
    positions = torch.arange(size // 4, dtype=torch.int32, device=rank.device)
    pattern = positions.remainder_(251).add_(1).float()

    def verified() -> Exchange:
        exchange = make_exchange(rank, pattern)
        exchange.operation()
        wrong = int(torch.count_nonzero(exchange.result != exchange.expected))
        count = exchange.result.numel()
        send("verified", step=step["name"], rank=rank.number, wrong=wrong, of=count)
        return exchange

    exchange = verified()
    exchange.given.zero_()  # repeated sums of anything else would overflow
    samples = [*time_samples(step, exchange.operation, rank.synchronise, mean_over_ranks)]
    del exchange
    verified()
    mean_over_ranks(0)  # every rank has had its say on the sums before a figure goes out
    if rank.number == 0:
        metric = f"{step['name']}.busbw"
        work = size * step["detail"]["bus_factor"]
        report(step, metric, "node", work, samples, bytes=size, ranks=rank.count)


def _weights(rank: Rank) -> Any:
    """A column of what each rank multiplies the pattern by."""
    return torch.arange(1, rank.count + 1, device=rank.device).float().view(-1, 1)


def _own_chunk(rank: Rank, pattern: Any) -> Any:
    return pattern.view(rank.count, -1)[rank.number]


@_swept
def all_reduce(rank: Rank, pattern: Any) -> Exchange:
    buffer = pattern * (rank.number + 1)
    return Exchange(lambda: dist.all_reduce(buffer), buffer, buffer, pattern * _weights(rank).sum())


@_swept
def all_gather(rank: Rank, pattern: Any) -> Exchange:
    given, result = _own_chunk(rank, pattern) * (rank.number + 1), torch.zeros_like(pattern)
    expected = (pattern.view(rank.count, -1) * _weights(rank)).flatten()
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return Exchange(lambda: gather(result, given), given, result, expected)


@_swept
def reduce_scatter(rank: Rank, pattern: Any) -> Exchange:
    given, expected = pattern * (rank.number + 1), _own_chunk(rank, pattern) * _weights(rank).sum()
    result = torch.zeros_like(expected)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return Exchange(lambda: scatter(result, given), given, result, expected)


@_swept
def all_to_all(rank: Rank, pattern: Any) -> Exchange:
    given, result = pattern * (rank.number + 1), torch.zeros_like(pattern)
    expected = (_own_chunk(rank, pattern) * _weights(rank)).flatten()
    return Exchange(lambda: dist.all_to_all_single(result, given), given, result, expected)
