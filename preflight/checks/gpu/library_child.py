"""Queries a vendor's library about some GPUs: `library_child.py SCRIPT PATIENCE ADDRESS...`.

SCRIPT is the vendor's part, such as `nvidia_child.py`, which defines `load` and `ask`.

These libraries print, crash and hang, so this runs as a process of its own, and imports nothing of
ours. It writes one JSON object a line: {"gpu": ADDRESS, "values": {...}} for each GPU, or
{"error": WHY}, or {"stuck": SECONDS}. A value is null where the GPU has no such figure, and
{"error": WHY} where asking failed.
"""

import importlib.util
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

TICK_SECONDS = 0.1


class Binding:
    """Calls into a binding, and keeps count so that a call which never returns is noticed."""

    def __init__(self, module: Any, is_unsupported: Callable[[Exception], bool]) -> None:
        self.module, self.is_unsupported = module, is_unsupported
        self.calls = 0

    def __call__(self, function: str, *arguments: Any) -> Any:
        self.calls += 1
        return getattr(self.module, function)(*arguments)

    def value(self, *ways: Callable[[], Any]) -> Any:
        """By the first way that works, since each generation of GPU and driver has its own.

        That another generation's way is unsupported is no excuse for an error in this one's.
        """
        errors = []
        for way in ways:
            try:
                return way()
            except Exception as error:
                errors.append(error)
        if any(map(self.is_unsupported, errors)):
            errors = [e for e in errors if not (self.is_unsupported(e) or is_too_new(e))]
        return {"error": self.describe(errors[0])} if errors else None

    @staticmethod
    def describe(error: BaseException) -> str:
        """Returns the error's text on one line."""
        return " ".join(str(error).split()) or type(error).__name__


def is_too_new(error: Exception) -> bool:
    """The binding, or the library under it, lacks the function."""
    return isinstance(error, AttributeError) or type(error).__name__.endswith("FunctionNotFound")


def report_if_stuck(library: Binding, patience: float, say: Callable[..., None]) -> None:
    """Counts ticks, so that being stopped is not a hang. Opening a device is progress too:
    without persistence mode, NVML's first call takes seconds for each GPU.
    """
    last, ticks = None, 0
    while ticks * TICK_SECONDS < patience:
        time.sleep(TICK_SECONDS)
        progress = library.calls, len(os.listdir("/proc/self/fd"))
        last, ticks = progress, ticks + 1 if progress == last else 0
    say(stuck=patience)
    os._exit(1)


def import_script(path: str) -> Any:
    """Imports a file by its path, without the packages around it."""
    spec = importlib.util.spec_from_file_location("vendor_child", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {path}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(script: str, patience: str, *addresses: str) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # whatever the binding or the library prints must not mix with the answers

    def say(**message: Any) -> None:
        os.write(answers, f"{json.dumps(message)}\n".encode())

    try:
        vendor = import_script(script)
        library = Binding(*vendor.load())
        watching = library, float(patience), say
        threading.Thread(target=report_if_stuck, args=watching, daemon=True).start()
        for address, values in vendor.ask(library, list(addresses)):
            say(gpu=address, values=values)
    except Exception as error:
        say(error=Binding.describe(error))
    os._exit(0)  # a library's exit handlers are one more place to hang


if __name__ == "__main__":
    main(*sys.argv[1:])
