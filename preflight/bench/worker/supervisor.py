"""Forks one rank for each GPU, and ends them all when standard input closes.

So no rank can outlive the launcher, even inside a container.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import fresh
from .messages import send


def main(job: dict[str, Any]) -> None:
    os.environ.update(job["environment"])
    threading.Thread(target=stop_when_abandoned, daemon=True).start()
    if not (torch := import_torch()):
        return
    from .devices import addresses, visible_addresses
    from .gpu_order import choose_gpus
    from .steps import run_steps

    version = str(torch.__version__)
    gpus: list[int] = []
    can_fork = not fresh.has_runtime_started()
    if job["on_gpus"]:
        visible = visible_addresses() if can_fork else addresses()
        gpus = choose_gpus(job["parts"], visible, job["driver_order"])
        if len(gpus) < len(job["parts"]):
            is_unnamed = None in visible and len(visible) >= len(job["parts"])
            seen = len(visible) if None in visible else len(gpus)
            send("gpus_unnamed" if is_unnamed else "gpus_unseen", seen=seen, torch=version)
            return
    # Ranks meet in a file that lives in memory: no port is opened, and a full disk is harmless.
    meeting_place = f"/proc/self/fd/{os.memfd_create('preflight')}"
    send("started", is_rocm=bool(torch.version.hip), torch=version)
    if job["steps"]:  # with none, the question was only whether it can start
        run = run_steps if can_fork else partial(fresh.call, "steps.run_steps")
        run_ranks(len(job["parts"]), lambda number: run(job, number, gpus, meeting_place))


def import_torch() -> Any:
    try:
        import torch
    except Exception as error:  # a broken ROCm install raises OSError and worse
        send("no_torch", python=sys.executable, error=f"{type(error).__name__}: {error}")
        return None
    return torch


def how_it_ended(code: int) -> str:
    return signal.Signals(-code).name if code < 0 else f"exit code {code}"


def stop_when_abandoned() -> None:
    while os.read(0, 4096):
        pass
    for child in multiprocessing.active_children():
        child.terminate()
    deadline = time.monotonic() + 3
    for child in multiprocessing.active_children():
        child.join(max(0, deadline - time.monotonic()))
        child.kill()
    os._exit(1)


def run_ranks(ranks: int, body: Callable[[int], None]) -> None:
    """Fork the ranks, so that torch is imported once. The first to die ends the run."""
    context = multiprocessing.get_context("fork")
    running = [context.Process(target=body, args=(rank,), name=str(rank)) for rank in range(ranks)]
    for process in running:
        process.start()
    while running:
        ended = multiprocessing.connection.wait([process.sentinel for process in running])
        for process in [process for process in running if process.sentinel in ended]:
            process.join()
            running.remove(process)
            if code := process.exitcode:
                send("crashed", rank=int(process.name), how=how_it_ended(code))
                for other in running:
                    other.terminate()
                return
