"""Gives a forked child a new interpreter, where the parent has started the GPU runtime.

Neither HIP nor CUDA survives a fork, and some packages start them as soon as torch is imported.
Otherwise a fork is used as it is, since importing torch again takes seconds.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from typing import Any, NoReturn

RUNTIME_DEVICES = {"/dev/kfd", "/dev/nvidia-uvm"}
_BOOTSTRAP = (
    "import sys,json;f,job=json.load(open(int(sys.argv[1])));exec(f['boot']);boot(f,job)"
    "  # preflight worker"
)


def has_runtime_started() -> bool:
    """Ask before the fork: afterwards torch denies it."""
    import torch

    return torch.cuda.is_initialized() or not RUNTIME_DEVICES.isdisjoint(_open_files().values())


def call(function: str, *arguments: Any) -> NoReturn:
    """Replace this process with one that calls the worker's `module.function`."""
    request = os.memfd_create("preflight")
    job = {"module": "fresh", "function": function, "arguments": arguments}
    with open(request, "w", closefd=False) as file:
        json.dump([__loader__.files, job], file)  # type: ignore[name-defined]
        file.seek(0)
    for descriptor, target in _open_files().items():
        if target.startswith(("pipe:", "/memfd:")):  # the parent watches one, and ranks meet in one
            os.set_inheritable(descriptor, True)
    os.execv(sys.executable, [sys.executable, "-c", _BOOTSTRAP, str(request)])


def main(job: dict[str, Any]) -> None:
    module, function = job["function"].split(".")
    getattr(importlib.import_module(f".{module}", __package__), function)(*job["arguments"])
    os._exit(0)  # as a forked child ends


def _open_files() -> dict[int, str]:
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets
