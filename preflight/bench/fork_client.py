"""Starts the fork server in the site's Python, and runs the worker's functions as its children.

Benchmarks, the GPU liveness test and fabric runs all start their processes here.
"""

import contextlib
import itertools
import json
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from preflight.bench import worker
from preflight.bench.process import POLL_SECONDS, How, run_process
from preflight.bench.worker.boot import python_arguments
from preflight.bench.worker.messages import LONGEST_LINE_BYTES, MARK
from preflight.bench.worker.pipes import InputBuffer
from preflight.model.errors import PreflightError
from preflight.model.report import clip

START_SECONDS = 180  # torch may load from a slow file system
USE_TORCH = "install PyTorch, or set bench_python to a Python that has it"

# A child's own messages come with four more kinds: `printed` for any other line, `error` for an
# exception, and at the end `exited`, or else `lost` if the fork server failed.
Message = dict[str, Any]
Listener = Callable[[Message], object]


class WorkerError(PreflightError):
    """The worker did not start, ended early, timed out or was cancelled."""

    def __init__(self, message: str, how: How, detail: str = "", waited: float = 0) -> None:
        super().__init__(message)
        self.how: How = how
        self.detail = detail  # the cause alone, without advice
        self.waited = waited  # the silence that it timed out after, if not at its deadline


class Child:
    """A child of the fork server that takes commands and answers them."""

    def __init__(self, command: Callable[..., None], on_line: Callable[[str], object]) -> None:
        self._command, self._on_line = command, on_line
        self._messages: SimpleQueue[Message | None] = SimpleQueue()
        self.heard_at = time.monotonic()
        self.ending: str | None = None  # why it ended, once it has

    def tell(self, **what: Any) -> None:
        """Sends it one command."""
        self._command(tell=what)

    def kill(self) -> None:
        self._command(kill=True)

    def next(self, seconds: float) -> Message | None:
        """Returns its next message, or None if none comes in time or it has ended."""
        try:
            return self._messages.get(not self.ending, max(seconds, 0))
        except Empty:
            return None

    def receive(self, message: Message) -> None:
        match message:
            case {"kind": "printed", "text": text}:
                self._on_line(text)
            case {"kind": "error", "text": why} | {"kind": "lost", "why": why}:
                self._end(why)
            case {"kind": "exited", "code": code}:
                self._end(f"the worker ended with {describe_exit(code)}")
            case _:
                self.heard_at = time.monotonic()
                self._messages.put(message)

    def _end(self, why: str) -> None:
        self.ending = self.ending or clip(why, 500)
        self._messages.put(None)


class ForkServer:
    """A context manager: torch starts to load on entry, and no process is left on exit.

    Call `wait_until_started` before starting a child. Once `cancel` is set, every wait here raises.
    """

    def __init__(
        self, python: Sequence[str], environment: Mapping[str, str], cancel: Event | None = None
    ) -> None:
        # The worker's source travels on standard input, so a container needs no shared path.
        request = json.dumps([_worker_sources(), "fork_server.main", {"environment": environment}])
        self._argv = [*python, *python_arguments(0)]
        self._input = InputBuffer(f"{request}\n".encode())
        self._listeners: dict[int, Listener] = {}
        self._numbers = itertools.count()
        self._cancel, self._stop = cancel or Event(), Event()
        self._thread = Thread(target=self._run, daemon=True)
        self._started: SimpleQueue[tuple[int, Message]] = SimpleQueue()
        self._failure: WorkerError | None = None
        self._last_line = ""
        self.no_torch: Message | None = None  # has "python" and "error", if the import failed

    def __enter__(self) -> "ForkServer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def wait_until_started(self, deadline: float = math.inf) -> Message:
        """Returns the server's first message, which has "torch", "is_rocm" and "shared_file"."""
        late = f"torch did not load in {START_SECONDS} s; check its disk"
        return self._next(self._started, deadline, START_SECONDS, time.monotonic(), late)[1]

    def check(self) -> None:
        """Raises `WorkerError` if the server has ended."""
        if self._failure:
            raise self._failure

    def start(
        self,
        function: str,
        environment: Mapping[str, str] | None = None,
        on_line: Callable[[str], object] = lambda _: None,
        **arguments: Any,
    ) -> Child:
        """Starts a child that calls the worker's `module.function`. The caller keeps the time."""
        number = next(self._numbers)
        child = Child(lambda **what: self._command(number, **what), on_line)
        self._fork(number, child.receive, function, arguments, environment or {})
        return child

    def run_all(
        self,
        function: str,
        calls: Sequence[Mapping[str, Any]],
        deadline: float,
        longest_silence: float = math.inf,
    ) -> Iterator[tuple[int, Message]]:
        """Starts a child for each set of arguments, and yields their messages until all have ended.

        Each message comes with its call's index. Raises `WorkerError` at the deadline, or if no
        child sends a message for `longest_silence` seconds.
        """
        inbox: SimpleQueue[tuple[int, Message]] = SimpleQueue()

        def listener(index: int) -> Listener:
            return lambda message: inbox.put((index, message))

        for index, arguments in enumerate(calls):
            self._fork(next(self._numbers), listener(index), function, arguments, {})
        running, heard_at = len(calls), time.monotonic()
        while running:
            index, message = self._next(inbox, deadline, longest_silence, heard_at)
            if message["kind"] == "lost":
                self.check()
                raise WorkerError(message["why"], "exited", message["why"])
            if message["kind"] != "printed":
                heard_at = time.monotonic()
            running -= message["kind"] == "exited"
            yield index, message

    def visible_gpus(self, deadline: float) -> list[str | None]:
        """Returns the PCI address of each of torch's devices. Only a child may touch a GPU."""
        for _, message in self.run_all("devices.survey", [{}], deadline, START_SECONDS):
            if message["kind"] == "surveyed":
                return list(message["gpus"])
            if message["kind"] in ("error", "exited"):
                break
        cause = message.get("text") or describe_exit(message["code"])
        raise WorkerError(f"torch cannot list the GPUs ({cause})", "exited", cause)

    def _next(
        self,
        inbox: SimpleQueue[tuple[int, Message]],
        deadline: float,
        longest_silence: float,
        heard_at: float,
        late: str = "the worker timed out",
    ) -> tuple[int, Message]:
        while not self._cancel.is_set():
            if time.monotonic() >= deadline:
                raise WorkerError(late, "timed out")
            if inbox.empty() and time.monotonic() - heard_at > longest_silence:
                raise WorkerError(late, "timed out", waited=longest_silence)
            failure = self._failure  # read first, so that the last messages are not missed
            with contextlib.suppress(Empty):
                return inbox.get(timeout=POLL_SECONDS)
            if failure:
                raise failure
        raise WorkerError("the worker was cancelled", "cancelled")

    def _fork(
        self,
        number: int,
        listener: Listener,
        function: str,
        arguments: Mapping[str, Any],
        environment: Mapping[str, str],
    ) -> None:
        self._listeners[number] = listener
        self.check()
        self._command(number, start=function, arguments=arguments, environment=environment)

    def _command(self, number: int, **what: Any) -> None:
        self._input.write(json.dumps({"child": number, **what}).encode() + b"\n")

    def _run(self) -> None:
        ending = run_process(
            self._argv,
            self._receive,
            math.inf,
            self._stop,
            stdin=self._input,
            longest_line=2 * LONGEST_LINE_BYTES,
        )
        if ending.error:
            why = f"the worker did not start ({ending.error}); correct bench_python"
        elif failed := self.no_torch:
            why = f"{failed['python']} cannot import torch ({clip(failed['error'])}); {USE_TORCH}"
        else:
            cause = clip(self._last_line) or f"exit code {ending.exit_code}"
            why = f"the worker ended early ({cause}); see the kernel log"
        self._failure = WorkerError(why, ending.how, ending.error or self._last_line)
        for listener in list(self._listeners.values()):
            listener({"kind": "lost", "why": why})

    def _receive(self, line: str) -> None:
        match message := _message_in(line.strip()):
            case {"kind": "line", "child": number, "text": text}:
                self._listeners[number](_message_in(text))
            case {"kind": "exited" | "lost", "child": number}:
                self._listeners.pop(number)(message)
            case {"kind": "started"}:
                self._last_line = ""
                self._started.put((0, message))
            case {"kind": "no_torch"}:
                self.no_torch = message
            case _:
                self._last_line = line.strip() or self._last_line


def describe_exit(code: int) -> str:
    """Returns an exit code in words. A negative one is the signal that ended the process."""
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"


def _message_in(line: str) -> Message:
    if line.startswith(MARK):
        with contextlib.suppress(ValueError):
            message: Message = json.loads(line.removeprefix(MARK))
            return message
    return {"kind": "printed", "text": line}


def _worker_sources() -> dict[str, str]:
    files = (file for file in resources.files(worker).iterdir() if file.name.endswith(".py"))
    return {file.name.removesuffix(".py"): file.read_text() for file in files}
