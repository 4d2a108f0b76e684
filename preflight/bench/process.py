"""Runs a benchmark program under a deadline, and kills its whole process group afterwards.

The fork server, rccl-tests and perftest all start here.
"""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal

from preflight.bench.logs.run import LoggedRun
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
}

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
    environment: Mapping[str, str | None] | None = None,
    stdin: InputBuffer | None = None,
    max_line_bytes: int = MAX_LINE_BYTES,
) -> ProcessEnd:
    """Run a program, and return within `timeout` plus twice `GRACE_SECONDS` whatever it does.

    `on_line` gets each line of its output and errors as it arrives. `environment` adds to ours, and
    a value of None removes a variable. `stdin` goes to its standard input, which stays open until
    the process is to stop.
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
    stdin = stdin or InputBuffer()
    deadline = time.monotonic() + timeout
    try:
        return _communicate(process, stdin, LineSplitter(max_line_bytes), on_line, deadline, cancel)
    finally:
        stdin.connect(None)
        _kill_process_group(process)


def run_program(
    argv: Sequence[str],
    timeout: float,
    cancel: Event,
    environment: Mapping[str, str | None] | None = None,
) -> tuple[ProcessEnd, list[str]]:
    """Run a program, and return how it ended and the lines that it printed."""
    lines: deque[str] = deque(maxlen=KEPT_LINES)
    ending = run_process(argv, lines.append, timeout, cancel, environment)
    return ending, list(lines)


def read_usage(program: str, timeout: float, cancel: Event) -> str:
    """Return a program's `--help` text, the only way to learn what this build supports."""
    _, lines = run_program([program, "--help"], timeout, cancel)
    return "\n".join(lines)


def describe_failure(ending: ProcessEnd, run: LoggedRun | None, lines: Iterable[str]) -> str:
    """Return what went wrong, to follow the program's name in a message, or "" for a valid run."""
    if ending.how == "did not start":
        return f"did not start: {ending.error}"
    if ending.how == "cancelled":
        return "was stopped before it finished"
    if ending.how == "timed out":
        return "gave no result in the time allowed, and was stopped"
    if run and run.status == "failed":
        return f"failed: {run.cause}"
    code = ending.exit_code or 0
    if run and run.status == "ok" and code == 0:
        return ""
    status = f"signal {-code}" if code < 0 else f"exit code {code}"
    failure = f"ended with {status} and no valid result"
    output = [line.strip() for line in lines if line.strip("#- \t")]
    return f"{failure}: {output[-1]}" if output else failure


def _communicate(
    process: "subprocess.Popen[bytes]",
    stdin: InputBuffer,
    lines: LineSplitter,
    on_line: Callable[[str], object],
    deadline: float,
    cancel: Event,
) -> ProcessEnd:
    """Feed the process and read its output, until it exits, times out or is cancelled."""
    assert process.stdin
    assert process.stdout
    ending = None
    stdin.connect(process.stdin.fileno())
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not ending and not cancel.is_set() and time.monotonic() < deadline:
            stdin.write()
            pause = POLL_SECONDS / 25 if stdin.unsent else POLL_SECONDS
            exit_code = _peek_exit_code(process)  # first, so that its last lines are not missed
            chunk = process.stdout.read(PIPE_BYTES) if selector.select(pause) else None
            if chunk:
                for line in lines.add(chunk):
                    on_line(line)
            elif exit_code is not None:
                ending = ProcessEnd("exited", exit_code)
            elif chunk == b"":
                selector.unregister(process.stdout)
    for line in lines.add(b""):
        on_line(line)
    return ending or ProcessEnd("cancelled" if cancel.is_set() else "timed out")


def _peek_exit_code(process: "subprocess.Popen[bytes]") -> int | None:
    """Return the exit code without reaping, so that the group's id is not reused too early."""
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _kill_process_group(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    assert process.stdout
    process.stdin.close()  # reaches a worker in a container, where our signals may not
    output = process.stdout.fileno()

    def signal_group(signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal_number)
        _discard_output(output, time.monotonic() + GRACE_SECONDS)

    try:
        signal_group(signal.SIGTERM)
    finally:  # a second Ctrl-C cuts the wait short, and must not leave a rank running
        signal_group(signal.SIGKILL)
    process.stdout.close()
    # A process stuck in a driver cannot be killed, and is not waited for.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)


def _discard_output(output: int, deadline: float) -> None:
    """Read until the pipe closes. The fork server holds it open until its children have ended."""
    with selectors.DefaultSelector() as selector:
        selector.register(output, selectors.EVENT_READ)
        while (remaining := deadline - time.monotonic()) > 0 and selector.select(remaining):
            if not os.read(output, PIPE_BYTES):
                return
