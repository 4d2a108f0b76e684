"""One rank of a benchmark run within a node: its device, its barriers and its main loop."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .boot import find_function
from .pipes import send


def run_steps(job: dict[str, Any], number: int) -> None:
    """Run every step of the job as the rank with this number."""
    rank = Rank(job, number)
    rank.barrier()
    for step in job["steps"]:
        find_function(step["function"])(rank, step)
        if rank.gpus:
            torch.cuda.empty_cache()
        rank.barrier()
        send("ended", step=step["name"])
        rank.barrier()  # otherwise a quick crash in the next step would be blamed on this one


class Rank:
    """This process's place among the ranks. There is one for each GPU, or two on CPUs."""

    def __init__(self, job: dict[str, Any], number: int) -> None:
        self.number = number
        self.parts = job["parts"]  # each rank's GPU address, or a name for a CPU rank
        self.gpus = job["gpus"]  # torch's index for each of them; empty on CPUs
        self.world_size = len(self.parts)
        self.part = self.parts[number]
        self.device = self.device_for(self.part)
        self._timeout = timedelta(seconds=job["timeout"])
        self._store = dist.FileStore(job["shared_file"], self.world_size)
        self._barriers = 0
        torch.set_num_threads(1)
        if self.gpus:
            torch.cuda.set_device(self.device)

    def device_for(self, part: str) -> Any:
        """Return the torch device of one of the job's parts."""
        if not self.gpus:
            return torch.device("cpu")
        return torch.device("cuda", self.gpus[self.parts.index(part)])

    def synchronise(self, *devices: Any) -> None:
        """Wait for the work that is queued on these devices, or else on this rank's own."""
        if self.gpus:
            for device in devices or [self.device]:
                torch.cuda.synchronize(device)

    def barrier(self) -> None:
        """Wait for the other ranks. It avoids RCCL, whose failure must cost no other benchmark."""
        self._barriers += 1
        keys = [f"barrier {self._barriers} {number}" for number in range(self.world_size)]
        self._store.set(keys[self.number], "here")
        self._store.wait(keys, self._timeout)

    def init_process_group(self) -> None:
        """Join the process group of all ranks, unless this rank already has."""
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if self.gpus else "gloo",
                store=self._store,
                rank=self.number,
                world_size=self.world_size,
                timeout=self._timeout,
            )
