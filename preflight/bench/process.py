"""Runs a benchmark program under a deadline, and kills its whole process group afterwards.

The fork server, rccl-tests and perftest all start here.
"""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import IO, Literal

from preflight.bench.logs import parse_log
from preflight.bench.logs.common import LoggedRun
from preflight.bench.worker.pipes import GRACE_SECONDS, PIPE_BYTES, InputBuffer, LineSplitter
from preflight.checks.gpu.vendors import VENDORS
from preflight.machine.commands import environment_without_secrets

MAX_LINE_BYTES = 4096
KEPT_LINES = 100_000  # room for a site's NCCL_DEBUG=INFO
POLL_SECONDS = 0.05

# Every benchmark process gets these variables, whatever the site has set.
# Each GPU runtime ignores the others' variables, so a process gets those of every vendor.
GPU_ENVIRONMENT = {
    name: value for vendor in VENDORS.values() for name, value in vendor.environment.items()
}
# A run within one node has no use for the network, and must not depend on it.
SINGLE_NODE_ENVIRONMENT = {
    **GPU_ENVIRONMENT,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",  # a site's NCCL_NET=IB would ask for what we have just disabled
    "NCCL_NET_PLUGIN": "none",  # a plugin may ignore NCCL_IB_DISABLE
}
TORCH_ENVIRONMENT = {
    **SINGLE_NODE_ENVIRONMENT,
    # Choose the same kernel each time, and make its results reproducible.
    "PYTORCH_TUNABLEOP_ENABLED": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # some images set it, which turns FP32 into TF32
}

Environment = Mapping[str, str | None]  # adds to ours; None removes a variable
EndReason = Literal["exited", "timed out", "cancelled", "did not start"]


@dataclass(frozen=True)
class ProcessEnd:
    """How a process ended."""

    how: EndReason
    exit_code: int | None = None  # if it exited; minus the signal's number if one ended it
    error: str = ""  # why it did not start


def run_process(
    argv: Sequence[str],
    on_line: Callable[[str], object],
    timeout: float,
    cancel: Event,
    environment: Environment | None = None,
    stdin: InputBuffer | None = None,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> ProcessEnd:
    """Run a program, and return within `timeout` plus twice `GRACE_SECONDS` whatever it does.

    `on_line` gets each line of its output and errors as it arrives. `stdin` goes to its standard
    input, which stays open until the process is to stop.
    """
    variables = {**environment_without_secrets(), **(environment or {})}
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            cwd="/",  # `python -c` imports from its working directory
            env={name: value for name, value in variables.items() if value is not None},
            start_new_session=True,
        )
    except OSError as error:
        return ProcessEnd("did not start", error=f"{argv[0]}: {error.strerror}")
    assert process.stdin
    assert process.stdout
    stdin, lines, output = stdin or InputBuffer(), LineSplitter(max_line_bytes), process.stdout
    deadline, exit_code = time.monotonic() + timeout, None
    try:
        stdin.connect(process.stdin.fileno())
        while exit_code is None and not cancel.is_set() and time.monotonic() < deadline:
            stdin.write()
            pause = POLL_SECONDS / 25 if stdin.unsent else POLL_SECONDS
            ended = _peek_exit_code(process.pid)  # first, so that its last lines are not missed
            if chunk := _read(output, pause):
                for line in lines.add(chunk):
                    on_line(line)
            elif (exit_code := ended) is None and chunk == b"":
                time.sleep(pause)  # its output has ended, but it has not
        for line in lines.add(b""):
            on_line(line)
        if exit_code is None:
            return ProcessEnd("cancelled" if cancel.is_set() else "timed out")
        return ProcessEnd("exited", exit_code)
    finally:
        stdin.connect(None)
        process.stdin.close()  # reaches a worker in a container, where our signals may not
        try:
            _signal_group(process.pid, signal.SIGTERM, output)
        finally:  # a second Ctrl-C cuts the wait short, and must not leave a rank running
            _signal_group(process.pid, signal.SIGKILL, output)
        output.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)  # a process that is stuck in a driver cannot be killed


@dataclass(frozen=True)
class ToolRun:
    """One start of rccl-tests or perftest: how it ended, and what it printed."""

    ending: ProcessEnd
    output: str = ""
    counted_seconds: int | None = None  # as for `parse_log`

    @cached_property
    def log(self) -> LoggedRun | None:
        """The run that the output shows, if any."""
        return next(iter(parse_log(self.output, counted_seconds=self.counted_seconds)), None)

    @property
    def problem(self) -> str:
        """What went wrong, to follow the program's name in a message, or "" for a valid run."""
        if self.ending.how == "did not start":
            return f"did not start: {self.ending.error}"
        if self.ending.how == "cancelled":
            return "was stopped before it finished"
        if self.ending.how == "timed out":
            return "gave no result in the time allowed, and was stopped"
        if self.log and self.log.status == "failed":
            return f"failed: {self.log.cause}"
        code = self.ending.exit_code or 0
        if self.log and self.log.status == "ok" and code == 0:
            return ""
        failure = f"ended with {describe_exit(code)} and no valid result"
        lines = [line.strip() for line in self.output.split("\n") if line.strip("#- \t")]
        return f"{failure}: {lines[-1]}" if lines else failure


def run_tool(
    argv: Sequence[str], timeout: float, cancel: Event, environment: Environment | None = None
) -> ToolRun:
    """Run rccl-tests or perftest, and keep its output."""
    lines: deque[str] = deque(maxlen=KEPT_LINES)
    ending = run_process(argv, lines.append, timeout, cancel, environment)
    return ToolRun(ending, "\n".join(lines))


def describe_exit(code: int) -> str:
    """Return an exit code in words. A negative one is the signal that ended the process."""
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"


def _read(pipe: IO[bytes], seconds: float) -> bytes | None:
    """Return the next output, which is empty at its end, or None if none comes in `seconds`."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return pipe.read(PIPE_BYTES) if poller.poll(1000 * seconds) else None


def _peek_exit_code(pid: int) -> int | None:
    """Return the exit code without reaping, so that the group's id is not reused too early."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _signal_group(pid: int, signal_number: int, output: IO[bytes]) -> None:
    """Signal the group, and wait for its output to end, as the fork server's does last of all."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal_number)
    deadline = time.monotonic() + GRACE_SECONDS
    while (remaining := deadline - time.monotonic()) > 0 and _read(output, remaining):
        pass
