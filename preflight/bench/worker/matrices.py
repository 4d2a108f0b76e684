"""The BF16 matrix benchmarks: `gemm` measures speed, and `checksum` finds silent corruption."""

from __future__ import annotations

import ctypes
import hashlib
import time
from typing import Any

import torch

from .pipes import send
from .rank import Rank, Step, send_samples, time_samples

SEED = 20
DEPTH = 256  # of the exact product: BF16 holds every integer up to this, and so every such sum
EXACT_SIDE = 2048
MIN_REPEATS = 3


def gemm(rank: Rank, step: Step) -> None:
    """Time a matrix product on all GPUs at once, which also loads the power supply and cooling."""
    side = step["size"]
    torch.manual_seed(SEED)
    # Zeros would draw less power, and so run faster than a real job.
    left, right, product = (
        torch.randn(side, side, dtype=torch.bfloat16, device=rank.device) for _ in range(3)
    )
    samples = time_samples(step, lambda: torch.mm(left, right.t(), out=product), rank.synchronise)
    send_samples(step, "gemm.bf16", rank.part, 2 * side**3, samples, side=side)


def checksum(rank: Rank, step: Step) -> None:
    """Repeat two matrix products, and count the repeats that give a different result.

    One product rounds, so it is compared with its own first result, and its hash with other GPUs'.
    The other is exact, so it is compared with the CPU's answer.
    """
    generator = torch.Generator().manual_seed(SEED)

    def random_integers(largest: int, *shape: int) -> Any:
        # Unlike normally distributed values, these do not depend on the CPU's vector instructions.
        return torch.randint(-largest, largest + 1, shape, generator=generator, dtype=torch.int16)

    side, exact_side = step["size"], min(step["size"], EXACT_SIDE)
    rounded = [random_integers(255, side, side) for _ in range(2)]
    exact = [random_integers(1, exact_side, DEPTH), random_integers(1, DEPTH, exact_side)]
    exact_answer = torch.mm(*(matrix.float() for matrix in exact)).bfloat16().to(rank.device)
    rounded, exact = ([m.to(rank.device).bfloat16() for m in pair] for pair in (rounded, exact))

    torch.set_deterministic_debug_mode("error")  # forbids atomic additions
    first_product = torch.mm(*rounded)
    first_bits = first_product.view(torch.int16)
    repeats = differing = wrong = 0
    for _ in range(step["samples"]):
        deadline = time.monotonic() + step["sample_seconds"]
        min_repeats = repeats + MIN_REPEATS
        while repeats < min_repeats or time.monotonic() < deadline:
            repeats += 1
            differing += not torch.equal(torch.mm(*rounded).view(torch.int16), first_bits)
            wrong += not torch.equal(torch.mm(*exact), exact_answer)
        counts = {"repeats": repeats, "differing": differing, "wrong": wrong}
        send("checksum_progress", step=step["name"], part=rank.part, **counts)
    torch.set_deterministic_debug_mode("default")
    send("computed", step=step["name"], part=rank.part, digest=_hash(first_product), **counts)


def _hash(matrix: Any) -> str:
    on_host = matrix.cpu().contiguous()
    data = ctypes.string_at(on_host.data_ptr(), on_host.numel() * on_host.element_size())
    return hashlib.sha256(data).hexdigest()[:32]
