"""Forks and kills children on command, so that a run between nodes imports torch only once.

It never touches a GPU and keeps no thread, so that a fork is safe. Commands come on standard
input, one JSON object per line. When that closes, it ends, and every child with it.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import resource
import select
import signal
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from . import fresh
from .messages import LONGEST_LINE_BYTES, send
from .supervisor import how_it_ended, import_torch

PR_SET_PDEATHSIG = 1
CHUNK_BYTES = 1 << 16


@dataclass
class Child:
    pid: int
    input: int
    output: int
    unsent: bytearray = field(default_factory=bytearray)
    unfinished_line: bytes = b""
    has_closed: bool = False


def main(job: dict[str, Any]) -> None:
    os.environ.update(job["environment"])
    with _ending_if_abandoned():
        torch = import_torch()
    if not torch:
        return
    # A store has a file for each client. RDMA locks memory, and Slurm hands on cron's low limit.
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, most = resource.getrlimit(limit)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (most, most))
    send("started", torch=str(torch.__version__))
    children: dict[int, Child] = {}
    try:
        _serve(children)
    finally:
        for child in children.values():
            os.kill(child.pid, signal.SIGKILL)
    os._exit(0)  # torch takes a second to unload


@contextlib.contextmanager
def _ending_if_abandoned() -> Iterator[None]:
    """No command comes before we have started, so until then input can only be its end."""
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
    commands = bytearray()
    while True:
        talking = [child.output for child in children.values() if not child.has_closed]
        addressed = [child.input for child in children.values() if child.unsent]
        pause = 0.02 if len(talking) < len(children) else None
        readable, writable, _ = select.select([0, *talking], addressed, [], pause)
        for number, child in list(children.items()):
            if child.input in writable:
                _pass_on(child)
            if child.output in readable:
                _relay(number, child)
            if child.has_closed and _reap(number, child):
                del children[number]
        if 0 in readable:
            if not (chunk := os.read(0, CHUNK_BYTES)):
                return
            commands += chunk
            if b"\n" in chunk:
                *lines, commands = commands.split(b"\n")
                for line in lines:
                    _obey(json.loads(line), children)


def _obey(command: dict[str, Any], children: dict[int, Child]) -> None:
    number = command["child"]
    if "start" in command:
        try:
            children[number] = _fork(command, children)
        except OSError as error:
            send("ended", child=number, how=f"cannot fork: {error.strerror}")
    elif number in children and "tell" in command:
        children[number].unsent += json.dumps(command["tell"]).encode() + b"\n"
    elif number in children:
        os.kill(children[number].pid, signal.SIGKILL)


def _pass_on(child: Child) -> None:
    try:
        del child.unsent[: os.write(child.input, child.unsent[:CHUNK_BYTES])]
    except BrokenPipeError:
        child.unsent.clear()


def _relay(number: int, child: Child) -> None:
    chunk = os.read(child.output, CHUNK_BYTES)
    child.has_closed = not chunk
    so_far = child.unfinished_line[-LONGEST_LINE_BYTES:] + (chunk or b"\n")
    *lines, child.unfinished_line = so_far.split(b"\n")
    for line in filter(None, lines):
        send("line", child=number, text=line.decode(errors="replace"))


def _reap(number: int, child: Child) -> bool:
    """Never waits: one that is stuck in a driver may not end at all."""
    pid, status = os.waitpid(child.pid, os.WNOHANG)
    if pid:
        os.close(child.input)
        os.close(child.output)
        send("ended", child=number, how=how_it_ended(os.waitstatus_to_exitcode(status)))
    return bool(pid)


def _fork(command: dict[str, Any], children: dict[int, Child]) -> Child:
    (its_input, our_input), (our_output, its_output) = os.pipe(), os.pipe()
    parent = os.getpid()
    is_afresh = command["start"].startswith("between_nodes.") and fresh.has_runtime_started()
    if not (pid := os.fork()):
        for source, target in ((its_input, 0), (its_output, 1), (its_output, 2)):
            os.dup2(source, target)
        siblings = [end for child in children.values() for end in (child.input, child.output)]
        for end in (its_input, its_output, our_input, our_output, *siblings):
            os.close(end)
        _live(command, parent, is_afresh)
    os.close(its_input)
    os.close(its_output)
    os.set_blocking(our_input, False)
    return Child(pid, our_input, our_output)


def _live(command: dict[str, Any], parent: int, is_afresh: bool) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == parent:
            os.environ.update(command["environment"])
            if is_afresh:
                fresh.call("nursery.play", command)
            play(command)
    finally:
        os._exit(0)


def play(command: dict[str, Any]) -> None:
    try:
        module, function = command["start"].split(".")
        role = getattr(importlib.import_module(f".{module}", __package__), function)
        with open(0, "rb") as told:
            role(map(json.loads, told), **command["arguments"])
    except Exception as error:
        traceback.print_exc()
        # Torch follows the cause with advice and a C++ stack.
        cause = str(error).strip().partition("\n")[0][:1000]
        send("error", text=cause or type(error).__name__)
