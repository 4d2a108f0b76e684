"""The fork server: imports torch once, then forks and kills children on command.

Every benchmark rank, GPU test and fabric worker is such a child. The server never touches a GPU and
keeps no thread, so that a fork is safe. Commands come on standard input, one JSON object per line.
When that closes, the server ends every child and exits. So no child outlives the launcher, even in
a container that the launcher's signals do not reach.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from .boot import find_function, python_arguments
from .pipes import GRACE_SECONDS, MAX_LINE_BYTES, PIPE_BYTES, InputBuffer, LineSplitter, send

PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.02
RUNTIME_DEVICES = {"/dev/kfd", "/dev/nvidia-uvm"}


class Child:
    """A forked process, and our ends of its pipes."""

    def __init__(self, number: int, pid: int, stdin: int, stdout: int) -> None:
        self.number, self.pid = number, pid
        self.stdin, self.stdout = stdin, stdout
        self._lines = LineSplitter(MAX_LINE_BYTES)
        self.input = InputBuffer()
        self.input.connect(stdin)
        self.closed_at = 0.0  # when its output ended

    def relay_output(self) -> None:
        """Read what the child has printed, and pass each line on to the launcher."""
        if not (chunk := os.read(self.stdout, PIPE_BYTES)):
            self.closed_at = time.monotonic()
        for line in filter(None, self._lines.add(chunk)):
            send("line", child=self.number, text=line)

    def reap(self) -> int | None:
        """Return its exit code if it has ended. A child stuck in a driver may never end."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if not pid:
            return None
        os.close(self.stdin)
        os.close(self.stdout)
        return os.waitstatus_to_exitcode(status)


def main(environment: dict[str, str]) -> None:
    """Import torch, send `started`, and handle commands until standard input closes."""
    os.environ.update(environment)
    try:
        with _exiting_if_input_closes():
            import torch
    except Exception as error:  # a broken ROCm install raises OSError and worse
        send("no_torch", python=sys.executable, error=f"{type(error).__name__}: {error}")
        return
    # A TCPStore needs an open file for each client, and RDMA needs locked memory. Slurm passes on
    # the submitter's limits, which are low under cron.
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard_limit = resource.getrlimit(limit)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (hard_limit, hard_limit))
    # SIGTERM acts as the end of input, so that the children get their time to stop.
    signal.signal(signal.SIGTERM, lambda *_: os.dup2(os.open(os.devnull, os.O_RDONLY), 0))
    # The ranks' FileStore lives in memory, so that no port is opened and a full disk is harmless.
    shared_file = f"/proc/self/fd/{os.memfd_create('preflight')}"
    version, is_rocm = str(torch.__version__), bool(torch.version.hip)
    send("started", torch=version, is_rocm=is_rocm, shared_file=shared_file)
    children: dict[int, Child] = {}
    try:
        _serve(children)
    finally:
        _stop_children(list(children.values()))
    os._exit(0)  # torch takes a second to unload


def run_child(function: str, arguments: dict[str, Any]) -> NoReturn:
    """Call a child's function, report any exception, and exit."""
    try:
        find_function(function)(**arguments)
    except Exception as error:
        traceback.print_exc()
        # Torch follows the cause with advice and a C++ stack.
        cause = str(error).strip().partition("\n")[0][:1000]
        send("error", text=cause or type(error).__name__)
        os._exit(1)
    os._exit(0)


@contextlib.contextmanager
def _exiting_if_input_closes() -> Iterator[None]:
    """Exit if standard input closes. No command comes this early, so any input is its end."""
    done, signal_done = os.pipe()

    def watch() -> None:
        if 0 in select.select([0, done], [], [])[0]:
            os._exit(1)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        os.close(signal_done)
        watcher.join()
        os.close(done)


def _serve(children: dict[int, Child]) -> None:
    """Relay the children's input and output, and handle commands, until standard input closes."""
    commands = LineSplitter(sys.maxsize)
    while True:
        outputs = [child.stdout for child in children.values() if not child.closed_at]
        inputs = [child.stdin for child in children.values() if child.input.unsent]
        timeout = POLL_SECONDS if len(outputs) < len(children) else None
        readable, writable, _ = select.select([0, *outputs], inputs, [], timeout)
        for child in children.values():
            if child.stdin in writable:
                child.input.write()
            if child.stdout in readable:
                child.relay_output()
        # Report exits in the order in which they happened: the first crash causes the others.
        for child in sorted(children.values(), key=lambda child: child.closed_at):
            if child.closed_at and (code := child.reap()) is not None:
                del children[child.number]
                send("exited", child=child.number, code=code)
        if 0 in readable:
            if not (chunk := os.read(0, PIPE_BYTES)):
                return
            for line in commands.add(chunk):
                _handle_command(json.loads(line), children)


def _handle_command(command: dict[str, Any], children: dict[int, Child]) -> None:
    """Start a child, send it a command, or kill it."""
    number = command["child"]
    if "start" in command:
        try:
            children[number] = _fork(command, children)
        except OSError as error:
            send("lost", child=number, reason=f"the worker cannot fork: {error.strerror}")
    elif number in children and "send" in command:
        children[number].input.write(json.dumps(command["send"]).encode() + b"\n")
    elif number in children:
        os.kill(children[number].pid, signal.SIGKILL)


def _stop_children(children: list[Child]) -> None:
    for child in children:
        os.kill(child.pid, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while children and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        children = [child for child in children if child.reap() is None]
    for child in children:
        os.kill(child.pid, signal.SIGKILL)


def _fork(command: dict[str, Any], children: dict[int, Child]) -> Child:
    child_input, our_input = os.pipe()
    our_output, child_output = os.pipe()
    server_pid = os.getpid()
    may_use_gpu = not command["start"].startswith("between_nodes.store_")
    needs_new_interpreter = may_use_gpu and _has_gpu_runtime_started()
    if pid := os.fork():
        os.close(child_input)
        os.close(child_output)
        return Child(command["child"], pid, our_input, our_output)
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for source, target in ((child_input, 0), (child_output, 1), (child_output, 2)):
            os.dup2(source, target)
        siblings = [end for child in children.values() for end in (child.stdin, child.stdout)]
        for descriptor in (child_input, child_output, our_input, our_output, *siblings):
            os.close(descriptor)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == server_pid:  # it may have died before that call
            os.environ.update(command.get("environment") or {})
            run = _run_in_new_interpreter if needs_new_interpreter else run_child
            run(command["start"], command["arguments"])
    finally:
        os._exit(1)


def _has_gpu_runtime_started() -> bool:
    """Return whether HIP or CUDA has started here, as some packages make it do on import.

    Neither survives a fork. Ask before the fork, because torch answers no afterwards.
    """
    import torch

    return torch.cuda.is_initialized() or not RUNTIME_DEVICES.isdisjoint(_open_files().values())


def _run_in_new_interpreter(function: str, arguments: dict[str, Any]) -> NoReturn:
    """Call `run_child` in a new Python, which takes seconds to import torch again."""
    request = os.memfd_create("preflight")
    sources = __loader__.files  # type: ignore[name-defined]
    call = {"function": function, "arguments": arguments}
    with open(request, "w", closefd=False) as file:
        json.dump([sources, "fork_server.run_child", call], file)
        file.seek(0)
    for descriptor, target in _open_files().items():
        if target.startswith("/memfd:"):  # the request, and the ranks' FileStore
            os.set_inheritable(descriptor, True)
    os.execv(sys.executable, [sys.executable, *python_arguments(request)])


def _open_files() -> dict[int, str]:
    """Return the path behind each of this process's file descriptors."""
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets
