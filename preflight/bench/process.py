"""Runs a program under a deadline, and kills its whole process group afterwards.

The fork server, rccl-tests and perftest all start here.
"""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal

from preflight.bench.worker.pipes import GRACE_SECONDS, PIPE_BYTES, InputBuffer, LineSplitter
from preflight.machine.commands import without_secrets

LONGEST_LINE_BYTES = 4096
POLL_SECONDS = 0.05

How = Literal["exited", "timed out", "cancelled", "did not start"]


@dataclass(frozen=True)
class Ending:
    how: How
    exit_code: int | None = None  # if it exited; minus the signal's number if one ended it
    error: str = ""  # why it did not start


def run_process(
    argv: Sequence[str],
    on_line: Callable[[str], object],
    timeout: float,
    cancel: Event,
    environment: Mapping[str, str | None] | None = None,
    stdin: InputBuffer | None = None,
    longest_line: int = LONGEST_LINE_BYTES,
) -> Ending:
    """Runs a program, and returns within `timeout` plus twice `GRACE_SECONDS` whatever it does.

    `on_line` gets each line of its output and errors as it arrives.
    `environment` adds to ours, and takes from it what it sets to None.
    `stdin` goes to its standard input, which stays open until the process is to stop.
    """
    variables = {**without_secrets(), **(environment or {})}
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
        return Ending("did not start", error=f"{argv[0]}: {error.strerror}")
    stdin, deadline = stdin or InputBuffer(), time.monotonic() + timeout
    try:
        return _communicate(process, stdin, LineSplitter(longest_line), on_line, deadline, cancel)
    finally:
        stdin.connect(None)
        _stop(process)


def _communicate(
    process: "subprocess.Popen[bytes]",
    stdin: InputBuffer,
    lines: LineSplitter,
    on_line: Callable[[str], object],
    deadline: float,
    cancel: Event,
) -> Ending:
    assert process.stdin
    assert process.stdout
    ending = None
    stdin.connect(process.stdin.fileno())
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not ending and not cancel.is_set() and time.monotonic() < deadline:
            stdin.write()
            pause = POLL_SECONDS / 25 if stdin.unsent else POLL_SECONDS
            exit_code = _exit_code(process)  # first, so that its last lines are not missed
            chunk = process.stdout.read(PIPE_BYTES) if selector.select(pause) else None
            if chunk:
                for line in lines.add(chunk):
                    on_line(line)
            elif exit_code is not None:
                ending = Ending("exited", exit_code)
            elif chunk == b"":
                selector.unregister(process.stdout)
    for line in lines.add(b""):
        on_line(line)
    return ending or Ending("cancelled" if cancel.is_set() else "timed out")


def _exit_code(process: "subprocess.Popen[bytes]") -> int | None:
    """Does not reap it, so that its process group's id cannot be reused before we signal it."""
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _stop(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    assert process.stdout
    process.stdin.close()  # reaches a worker in a container, where our signals may not
    output = process.stdout.fileno()

    def end_with(signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal_number)
        _drain(output, time.monotonic() + GRACE_SECONDS)

    try:
        end_with(signal.SIGTERM)
    finally:  # a second Ctrl-C cuts the grace short, and must not spare a rank
        end_with(signal.SIGKILL)
    process.stdout.close()
    # A process stuck in a driver cannot be killed, and is not waited for.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)


def _drain(output: int, deadline: float) -> None:
    """Discards output until the pipe closes. The fork server holds it until its children end."""
    with selectors.DefaultSelector() as selector:
        selector.register(output, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0 and selector.select(left):
            if not os.read(output, PIPE_BYTES):
                return
