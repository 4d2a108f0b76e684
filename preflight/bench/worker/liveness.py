"""Tests whether one GPU can allocate memory and multiply two small matrices."""

from __future__ import annotations

import torch

from .messages import send

SIDE = 1024


def try_gpu(index: int) -> None:
    """Reports `alive`, `wrong`, or the exception that was `raised`."""
    try:
        torch.set_num_threads(1)
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        ones = torch.ones(SIDE, SIDE, device=device)
        # Every element is a small whole number, so anything else, a NaN included, is wrong.
        is_right = bool((torch.mm(ones, ones).cpu() == SIDE).all())
    except Exception as error:
        send("raised", error=f"{type(error).__name__}: {error}"[:300])
    else:
        send("alive" if is_right else "wrong")
