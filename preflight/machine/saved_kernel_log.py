"""Replaces a machine's kernel log with a saved file, for `preflight check --kernel-log`."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from preflight.machine.base import Machine
from preflight.machine.files import KERNEL_LOG, read_file
from preflight.machine.readings import Gap, Reading
from preflight.model.decoding import MAX_FILE_LINES, decode
from preflight.model.errors import PreflightError

T = TypeVar("T")

# The query that gives the current time on the clock that stamps the log's records.
LOG_CLOCK = "kernel log clock"


def with_kernel_log(machine: Machine, path: Path) -> Machine:
    """Return a view of `machine` whose kernel log is the file at `path`."""
    log = read_file(str(path), KERNEL_LOG)
    if isinstance(log, Gap):
        raise PreflightError(f"cannot read the kernel log {path}: {log.why or 'no such file'}")
    if log.count(b"\n") > MAX_FILE_LINES:
        raise PreflightError(f"{path} exceeds the limit of {MAX_FILE_LINES:,} lines; split it")
    return MachineWithLog(machine, decode(log).encode())


class MachineWithLog(Machine):
    """Another machine, with the given text as its kernel log."""

    def __init__(self, machine: Machine, log: bytes) -> None:
        self.probe_state = machine.probe_state
        self._machine, self._log = machine, log

    def read_bytes(self, path: str) -> Reading[bytes]:
        return self._log if path == KERNEL_LOG else self._machine.read_bytes(path)

    def ask(self, name: str, query: Callable[[], Reading[T]]) -> Reading[T]:
        if name == LOG_CLOCK:
            return Gap("absent", name, "does not apply to a saved log")
        return self._machine.ask(name, query)

    def list_dir(self, path: str) -> Reading[list[str]]:
        return self._machine.list_dir(path)

    def resolve(self, path: str) -> Reading[str]:
        return self._machine.resolve(path)

    def now(self) -> datetime:
        return self._machine.now()

    def sequence(self) -> int:
        return self._machine.sequence()

    def fallback_name(self) -> str:
        return self._machine.fallback_name()

    def recorded_name(self) -> str | None:
        return self._machine.recorded_name()
