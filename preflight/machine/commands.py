"""Runs external commands with a timeout and an output limit, and never lets them pile up."""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from preflight.machine.deadlines import TICK_SECONDS, Stopwatch
from preflight.machine.missing_readings import Gap, Reading

SECRET_VARIABLES = ("PREFLIGHT_TOKEN", "PREFLIGHT_DB", "PREFLIGHT_WEBHOOK", "PGPASSWORD")
MAX_OUTPUT_BYTES = 4 << 20
# Appended to PATH, because a service or a hook has a short PATH or none.
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def environment_without_secrets() -> dict[str, str]:
    """Return a child's environment, without our secrets: what it prints may end up in a report."""
    return {key: value for key, value in os.environ.items() if key not in SECRET_VARIABLES}


@dataclass(frozen=True)
class CommandOutput:
    """A command's exit code and what it printed."""

    code: int | None  # None if it had not finished by its deadline
    stdout: str
    stderr: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.stdout, str) and isinstance(self.stderr, str)):
            raise TypeError("stdout and stderr must be text")

    @property
    def hung(self) -> bool:
        return self.code is None

    @property
    def complaint(self) -> str:
        """The last line of its output, to quote as the reason for a failure."""
        lines = (self.stderr.strip() or self.stdout.strip()).splitlines()
        return lines[-1] if lines else f"exit code {self.code}"


class CommandRunner:
    """Runs commands, and remembers those that could not be killed."""

    def __init__(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._unkillable: dict[str, tuple[subprocess.Popen[bytes], CommandOutput]] = {}

    def run(self, name: str, command: Sequence[str], timeout: float) -> Reading[CommandOutput]:
        """Run a command, one child per `name` at a time. While one is stuck, repeat its timeout."""
        lock = self._locks.setdefault(name, threading.Lock())
        if not lock.acquire(blocking=False):
            return Gap("unreadable", name, "its previous run has not finished")
        try:
            if name in self._unkillable:
                process, output = self._unkillable[name]
                if process.poll() is None:
                    return output
                del self._unkillable[name]
            return self._run(name, command, timeout)
        finally:
            lock.release()

    def _run(self, name: str, command: Sequence[str], timeout: float) -> Reading[CommandOutput]:
        try:
            process = _start(command)
        except FileNotFoundError:
            return Gap("absent", command[0], "is not installed")
        except (OSError, ValueError) as error:
            return Gap("unreadable", name, f"{command[0]} did not start ({error})")
        output = _collect_output(process, timeout)
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            try:
                process.wait(0.2)
            except subprocess.TimeoutExpired:  # blocked in a driver or on a dead mount
                self._unkillable[name] = process, output or CommandOutput(None, "")
        return output or Gap("unreadable", name, "it printed more than 4 MiB")


def can_run(program: str) -> bool:
    """Return whether `CommandRunner` would find this program, and be allowed to execute it."""
    name = os.path.join("/", program) if "/" in program else program  # commands run in /
    return shutil.which(name, path=_search_path()) is not None


def _search_path() -> str:
    return ":".join(filter(None, [os.environ.get("PATH"), DEFAULT_PATH]))


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    environment = environment_without_secrets() | {"PATH": _search_path()}
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd="/",
        env=environment | {"LC_ALL": "C"},  # a decimal comma shifts columns
        start_new_session=True,
    )


def _collect_output(process: "subprocess.Popen[bytes]", timeout: float) -> CommandOutput | None:
    """Read a child's output until it exits or times out. Return None if it prints too much."""
    assert process.stdout
    assert process.stderr
    buffers = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    with process.stdout, process.stderr, selectors.DefaultSelector() as selector:
        for descriptor in buffers:
            selector.register(descriptor, selectors.EVENT_READ)
        stopwatch = Stopwatch()
        while stopwatch.seconds() < timeout:
            exited = process.poll() is not None
            if not selector.get_map():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TICK_SECONDS)
            ready = selector.select(0 if exited or not selector.get_map() else TICK_SECONDS)
            if exited and not ready:  # a daemon may have inherited the pipes, and keep them open
                break
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    buffers[key.fd] += chunk
                else:
                    selector.unregister(key.fd)
            if sum(map(len, buffers.values())) > MAX_OUTPUT_BYTES:
                return None
    stdout, stderr = (data.decode(errors="replace") for data in buffers.values())
    return CommandOutput(process.poll(), stdout, stderr)
