"""The memory test: writes patterns over most of a GPU's memory, and reads them back."""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any

import torch

from .pipes import send
from .rank import Rank, Step

SHARE = 0.9  # of the free memory; the rest is for comparing
BLOCK_BYTES = 1 << 28
WORD_BYTES = 8
ALTERNATING_BITS = 0x5555555555555555
PATTERNS = ("own address", "zeros", "alternating bits", "seeded random")


def memtest(rank: Rank, step: Step) -> None:
    """Try every pattern and its inverse until the time is up, or until a word reads back wrong."""
    free, total = torch.cuda.mem_get_info(rank.device) if rank.gpus else (float("inf"),) * 2
    blocks = _allocate(int(min(step["size"], SHARE * free)), rank.device)
    deadline = time.monotonic() + step["samples"] * step["sample_seconds"]
    for passes, pattern in enumerate(itertools.cycle(PATTERNS), start=1):
        send("busy")
        flip = _try_pattern(blocks, pattern, passes)
        if flip or (passes >= len(PATTERNS) and time.monotonic() >= deadline):
            break
    result = {"tested": WORD_BYTES * sum(map(len, blocks)), "wanted": min(step["size"], total)}
    send("memory_tested", step=step["name"], part=rank.part, passes=passes, flip=flip, **result)


def _allocate(size: int, device: Any) -> list[Any]:
    """Allocate up to `size` bytes in blocks. If memory runs out, leave some for comparing."""
    block_bytes, blocks = max(min(size // 4, BLOCK_BYTES), WORD_BYTES), []
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        for _ in range(size // block_bytes):
            blocks.append(torch.empty(block_bytes // WORD_BYTES, dtype=torch.int64, device=device))
        return blocks
    return blocks[:-4]


def _try_pattern(blocks: list[Any], pattern: str, seed: int) -> dict[str, Any] | None:
    """Write a pattern, read and invert it going up, and read it going down. Return the first flip.

    All blocks are written before any is read, so that no cache can answer, and so that a write
    that lands at the wrong address shows.
    """
    numbered = list(enumerate(blocks, start=seed * len(blocks)))
    for number, block in numbered:
        block.copy_(_expected(block, pattern, number))
    for number, block in numbered:
        if flip := _find_flip(block, _expected(block, pattern, number), pattern):
            return flip
        block.bitwise_not_()
    for number, block in reversed(numbered):
        if flip := _find_flip(block, ~_expected(block, pattern, number), f"inverted {pattern}"):
            return flip
    return None


def _expected(block: Any, pattern: str, seed: int) -> Any:
    if pattern == "own address":
        return torch.arange(len(block), device=block.device).mul_(WORD_BYTES).add_(block.data_ptr())
    if pattern == "seeded random":
        generator = torch.Generator(block.device).manual_seed(seed)
        return torch.empty_like(block).random_(-(2**63), None, generator=generator)
    return torch.full_like(block, 0 if pattern == "zeros" else ALTERNATING_BITS)


def _find_flip(block: Any, expected: Any, pattern: str) -> dict[str, Any] | None:
    """Describe the block's first wrong word, if it has one."""
    wrong_bits = block ^ expected  # read only once, since a second read may come out right
    if not wrong_bits.any():
        return None
    index = int(wrong_bits.bool().byte().argmax())
    written, flipped = (int(words[index]) % 2**64 for words in (expected, wrong_bits))
    address = block.data_ptr() + WORD_BYTES * index
    return {"address": address, "read": written ^ flipped, "written": written, "pattern": pattern}
