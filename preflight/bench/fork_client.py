"""Starts the fork server in the site's Python, and runs the worker's functions as its children.

Benchmarks, the GPU liveness test and fabric runs all start their processes here.
"""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from preflight.bench import worker
from preflight.bench.process import POLL_SECONDS, EndReason, describe_exit, run_process
from preflight.bench.worker.boot import python_arguments
from preflight.bench.worker.pipes import MAX_LINE_BYTES, MESSAGE_PREFIX, InputBuffer
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError

START_SECONDS = 180  # torch may load from a slow file system
TIMED_OUT = "the worker timed out"
ENDED_EARLY = "the worker ended early"
INSTALL_TORCH = "install PyTorch, or set bench_python to a Python that has it"

# Besides what a child sends itself, there are four kinds of message: `printed` for any other line
# of its output, `error` for an exception, and lastly `exited`, or `lost` if the fork server failed.
Message = dict[str, Any]
Listener = Callable[[Message], object]
Inbox = SimpleQueue[tuple[int, Message]]  # each message with the index of its call


class WorkerError(PreflightError):
    """The worker did not start, ended early, timed out or was cancelled."""

    def __init__(self, cause: str, how: EndReason, advice: str = "", waited: float = 0) -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.cause = cause
        self.how: EndReason = how
        self.waited = waited  # seconds of silence, if that and not the deadline ended it


class Child:
    """A child of the fork server that takes commands and answers them."""

    def __init__(self, command: Callable[..., None], on_line: Callable[[str], object]) -> None:
        self._command = command
        self._on_line = on_line
        self._messages: SimpleQueue[Message | None] = SimpleQueue()
        self.last_message_at = time.monotonic()
        self.exit_reason: str | None = None  # why it ended, once it has

    def send(self, **fields: Any) -> None:
        """Send the child one command."""
        self._command(send=fields)

    def kill(self) -> None:
        """Ask the fork server to kill the child."""
        self._command(kill=True)

    def next_message(self, seconds: float) -> Message | None:
        """Return its next message, or None if none comes within `seconds` or it has ended."""
        try:
            return self._messages.get(not self.exit_reason, max(seconds, 0))
        except Empty:
            return None

    def deliver(self, message: Message) -> None:
        """Take a message from the fork server about this child."""
        match message:
            case {"kind": "printed", "text": text}:
                self._on_line(text)
            case {"kind": "error", "text": reason} | {"kind": "lost", "reason": reason}:
                self._record_exit(reason)
            case {"kind": "exited", "code": code}:
                self._record_exit(f"the worker ended with {describe_exit(code)}")
            case _:
                self.last_message_at = time.monotonic()
                self._messages.put(message)

    def _record_exit(self, reason: str) -> None:
        self.exit_reason = self.exit_reason or clip(reason, 500)
        self._messages.put(None)


class ForkServer:
    """A running fork server. Torch starts to load on entry, and no process is left on exit.

    Call `wait_until_started` before starting a child. Once `cancel` is set, every wait here raises.
    """

    def __init__(
        self, python: Sequence[str], environment: Mapping[str, str], cancel: Event | None = None
    ) -> None:
        # The worker's source travels on standard input, so a container needs no shared path.
        files = [file for file in resources.files(worker).iterdir() if file.name.endswith(".py")]
        sources = {file.name.removesuffix(".py"): file.read_text() for file in files}
        request = json.dumps([sources, "fork_server.main", {"environment": environment}])
        self._argv = [*python, *python_arguments(0)]
        self._input = InputBuffer(f"{request}\n".encode())
        self._listeners: dict[int, Listener] = {}
        self._child_numbers = itertools.count()
        self._cancel = cancel or Event()
        self._stop = Event()
        self._thread = Thread(target=self._run, daemon=True)
        self._started: Inbox = SimpleQueue()
        self._failure: WorkerError | None = None
        self._last_line = ""
        self.no_torch = ""  # why the import failed, if it did

    def __enter__(self) -> "ForkServer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def wait_until_started(self, deadline: float = math.inf) -> Message:
        """Return the server's first message, which has "torch", "is_rocm" and "shared_file"."""
        too_slow = f"torch did not load in {START_SECONDS} s; check the file system that it is on"
        return self._receive(self._started, deadline, START_SECONDS, time.monotonic(), too_slow)[1]

    def raise_if_ended(self) -> None:
        """Raise `WorkerError` if the server has ended."""
        if self._failure:
            raise self._failure

    def start(
        self,
        function: str,
        environment: Mapping[str, str] | None = None,
        on_line: Callable[[str], object] = lambda _: None,
        **arguments: Any,
    ) -> Child:
        """Start a child that calls the worker's `module.function`. It has no deadline."""
        number = next(self._child_numbers)
        child = Child(partial(self._command, number), on_line)
        self._fork(number, child.deliver, function, arguments=arguments, environment=environment)
        return child

    def run_all(
        self,
        function: str,
        calls: Sequence[Mapping[str, Any]],
        deadline: float,
        max_silence: float = math.inf,
    ) -> Iterator[tuple[int, Message]]:
        """Start a child for each set of arguments, and yield their messages until all have ended.

        Each message comes with its call's index. Raise `WorkerError` at the deadline, or if no
        child sends a message for `max_silence` seconds.
        """
        inbox: Inbox = SimpleQueue()

        def listener(index: int) -> Listener:
            return lambda message: inbox.put((index, message))

        for index, arguments in enumerate(calls):
            self._fork(next(self._child_numbers), listener(index), function, arguments=arguments)
        running, last_message_at = len(calls), time.monotonic()
        while running:
            index, message = self._receive(inbox, deadline, max_silence, last_message_at, TIMED_OUT)
            if message["kind"] == "lost":
                self.raise_if_ended()
                raise WorkerError(message["reason"], "exited")
            if message["kind"] != "printed":
                last_message_at = time.monotonic()
            if message["kind"] == "exited":
                running -= 1
            yield index, message

    def visible_gpus(self, deadline: float) -> list[str | None]:
        """Return the PCI address of each of torch's devices. Only a child may touch a GPU."""
        for _, message in self.run_all("devices.list_gpus", [{}], deadline, START_SECONDS):
            if message["kind"] == "gpus":
                return list(message["gpus"])
            if message["kind"] in ("error", "exited"):
                break
        cause = message.get("text") or describe_exit(message["code"])
        raise WorkerError(f"torch cannot list the GPUs ({cause})", "exited")

    def _receive(
        self, inbox: Inbox, deadline: float, max_silence: float, since: float, too_slow: str
    ) -> tuple[int, Message]:
        while not self._cancel.is_set():
            if time.monotonic() >= deadline:
                raise WorkerError(too_slow, "timed out")
            if inbox.empty() and time.monotonic() - since > max_silence:
                raise WorkerError(too_slow, "timed out", waited=max_silence)
            failure = self._failure  # read first, so that the last messages are not missed
            with contextlib.suppress(Empty):
                return inbox.get(timeout=POLL_SECONDS)
            if failure:
                raise failure
        raise WorkerError("the worker was cancelled", "cancelled")

    def _fork(self, number: int, listener: Listener, function: str, **fields: Any) -> None:
        self._listeners[number] = listener
        self.raise_if_ended()
        self._command(number, start=function, **fields)

    def _command(self, number: int, **fields: Any) -> None:
        self._input.write(json.dumps({"child": number, **fields}).encode() + b"\n")

    def _run(self) -> None:
        """Run the server's process. When it ends, tell every child's listener why."""
        ending = run_process(
            self._argv,
            self._dispatch_line,
            math.inf,
            self._stop,
            stdin=self._input,
            max_line_bytes=2 * MAX_LINE_BYTES,
        )
        if ending.error:
            cause, advice = f"the worker did not start ({ending.error})", "correct bench_python"
        elif self.no_torch:
            cause, advice = self.no_torch, INSTALL_TORCH
        else:
            detail = clip(self._last_line) or describe_exit(ending.exit_code or 0)
            cause, advice = f"{ENDED_EARLY} ({detail})", "check the kernel log"
        self._failure = WorkerError(cause, ending.how, advice)
        for listener in list(self._listeners.values()):
            listener({"kind": "lost", "reason": str(self._failure)})

    def _dispatch_line(self, line: str) -> None:
        match message := _parse_line(line.strip()):
            case {"kind": "line", "child": number, "text": text}:
                self._listeners[number](_parse_line(text))
            case {"kind": "exited" | "lost", "child": number}:
                self._listeners.pop(number)(message)
            case {"kind": "started"}:
                self._last_line = ""
                self._started.put((0, message))
            case {"kind": "no_torch", "python": python, "error": error}:
                self.no_torch = f"{python} cannot import torch ({clip(error)})"
            case _:
                self._last_line = line.strip() or self._last_line


def _parse_line(line: str) -> Message:
    if line.startswith(MESSAGE_PREFIX):
        with contextlib.suppress(ValueError):
            message: Message = json.loads(line.removeprefix(MESSAGE_PREFIX))
            return message
    return {"kind": "printed", "text": line}
