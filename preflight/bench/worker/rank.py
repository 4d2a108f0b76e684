"""One process of the worker, with its device."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Step = dict[str, Any]  # the fields of the launcher's `Step`


class Rank:
    def __init__(self, job: dict[str, Any], number: int) -> None:
        self.number, self.parts, self.gpus = number, job["parts"], job["gpus"]
        self.count, self.part = len(self.parts), self.parts[number]
        self.device = self.device_of(self.part)
        self._timeout = timedelta(seconds=job["timeout"])
        self._store = dist.FileStore(job["shared_file"], self.count)
        self._meetings = 0
        torch.set_num_threads(1)
        if self.gpus:
            torch.cuda.set_device(self.device)

    def device_of(self, part: str) -> Any:
        if not self.gpus:
            return torch.device("cpu")
        return torch.device("cuda", self.gpus[self.parts.index(part)])

    def synchronise(self, *devices: Any) -> None:
        """A GPU's work is only queued when the call returns."""
        if self.gpus:
            for device in devices or [self.device]:
                torch.cuda.synchronize(device)

    def meet(self) -> None:
        """Waits for the other ranks without RCCL, so that its failure costs no other benchmark."""
        self._meetings += 1
        keys = [f"meeting {self._meetings} {number}" for number in range(self.count)]
        self._store.set(keys[self.number], "here")
        self._store.wait(keys, self._timeout)

    def join_group(self) -> None:
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if self.gpus else "gloo",
                store=self._store,
                rank=self.number,
                world_size=self.count,
                timeout=self._timeout,
            )
