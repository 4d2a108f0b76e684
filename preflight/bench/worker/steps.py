"""What each rank does: every step of the job, together with the others."""

from __future__ import annotations

from typing import Any

import torch

from .boot import find_function
from .messages import send
from .rank import Rank


def run_steps(job: dict[str, Any], number: int) -> None:
    """Runs the job's steps as the rank with this number."""
    rank = Rank(job, number)
    rank.meet()
    for step in job["steps"]:
        find_function(step["function"])(rank, step)
        if rank.gpus:
            torch.cuda.empty_cache()
        rank.meet()
        send("ended", step=step["name"])
        rank.meet()  # or a quick crash in the next step would be blamed on this one
