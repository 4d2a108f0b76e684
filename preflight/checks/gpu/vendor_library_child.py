"""The child process that queries a GPU vendor's library.

Usage: vendor_library_child.py SCRIPT TIMEOUT ADDRESS...

SCRIPT is the vendor's part, such as `nvidia_child.py`, which defines `load` and `query`.

These libraries print, crash and hang, so they run in a process of their own, which imports nothing
of ours. It writes one JSON object a line: {"gpu": ADDRESS, "values": {...}} for each GPU, or
{"error": WHY}, or {"stuck": SECONDS}. A value is null where the GPU does not support it, and
{"error": WHY} where the query failed.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from threading import Thread
from types import ModuleType
from typing import Any

TICK_SECONDS = 0.1


class Binding:
    """Calls a library's Python binding, and counts the calls so that a hung one is noticed."""

    def __init__(self, module: Any, is_unsupported: Callable[[Exception], bool]) -> None:
        self.module = module
        self.is_unsupported = is_unsupported
        self.calls = 0

    def __call__(self, function: str, *arguments: Any) -> Any:
        self.calls += 1
        return getattr(self.module, function)(*arguments)

    def value(self, *methods: Callable[[], Any]) -> Any:
        """Return the result of the first method that works, since each GPU generation has its own.

        If none works, return {"error": WHY}, or None if the value is simply unsupported. One
        method's being unsupported does not hide a real error from another.
        """
        errors = []
        for method in methods:
            try:
                return method()
            except Exception as error:
                errors.append(error)
        if any(map(self.is_unsupported, errors)):
            errors = [e for e in errors if not self.is_unsupported(e) and not is_too_old(e)]
        return {"error": self.describe(errors[0])} if errors else None

    @staticmethod
    def describe(error: BaseException) -> str:
        """Return the error's text on one line."""
        return " ".join(str(error).split()) or type(error).__name__


def is_too_old(error: Exception) -> bool:
    """Return whether the error means that the binding, or its library, is too old for a call."""
    return isinstance(error, AttributeError) or type(error).__name__.endswith("FunctionNotFound")


def exit_if_hung(library: Binding, timeout: float, send: Callable[..., None]) -> None:
    """Report a hang and exit, once the library has made no progress for `timeout` seconds.

    It counts ticks and not clock time, so that a stopped process is not taken for a hung one.
    Opening a device counts as progress: without persistence mode, NVML's first call takes seconds
    for each GPU.
    """
    last_progress, idle_ticks = None, 0
    while idle_ticks * TICK_SECONDS < timeout:
        time.sleep(TICK_SECONDS)
        progress = library.calls, len(os.listdir("/proc/self/fd"))
        idle_ticks = idle_ticks + 1 if progress == last_progress else 0
        last_progress = progress
    send(stuck=timeout)
    os._exit(1)


def main(script: str, timeout: str, *addresses: str) -> None:
    """Query each GPU, write the results to standard output, and exit."""
    output = os.dup(1)
    os.dup2(2, 1)  # whatever the binding or the library prints must not mix with our output

    def send(**message: Any) -> None:
        os.write(output, f"{json.dumps(message)}\n".encode())

    try:
        vendor = ModuleType("vendor_child")  # loaded by its path, without the packages around it
        SourceFileLoader(vendor.__name__, script).exec_module(vendor)
        library = Binding(*vendor.load())
        Thread(target=exit_if_hung, args=(library, float(timeout), send), daemon=True).start()
        for address, values in vendor.query(library, list(addresses)):
            send(gpu=address, values=values)
    except Exception as error:
        send(error=Binding.describe(error))
    os._exit(0)  # a library's exit handlers are one more place to hang


if __name__ == "__main__":
    main(*sys.argv[1:])
