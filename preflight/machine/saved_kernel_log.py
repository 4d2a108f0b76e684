"""A machine whose kernel log is a file that somebody saved."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from preflight.machine.base import Machine
from preflight.machine.files import KERNEL_LOG, read_file
from preflight.machine.readings import Gap, Reading
from preflight.model.errors import PreflightError
from preflight.model.text import MOST_LINES, decode

T = TypeVar("T")

# The question whose answer is the time now, on the clock that stamps the log's records.
LOG_CLOCK = "kernel log clock"


def with_kernel_log(machine: Machine, path: Path) -> Machine:
    log = read_file(str(path), KERNEL_LOG)
    if isinstance(log, Gap):
        raise PreflightError(f"cannot read the kernel log {path}: {log.why or 'no such file'}")
    if log.count(b"\n") > MOST_LINES:
        raise PreflightError(f"{path} is past the limit of {MOST_LINES:,} lines; split it")
    return _WithLog(machine, decode(log).encode())


class _WithLog(Machine):
    def __init__(self, machine: Machine, log: bytes) -> None:
        self.memory = machine.memory
        self._machine, self._log = machine, log

    def read_bytes(self, path: str) -> Reading[bytes]:
        return self._log if path == KERNEL_LOG else self._machine.read_bytes(path)

    def ask(self, name: str, question: Callable[[], Reading[T]]) -> Reading[T]:
        if name == LOG_CLOCK:
            return Gap("absent", name, "is not this machine's")
        return self._machine.ask(name, question)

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
