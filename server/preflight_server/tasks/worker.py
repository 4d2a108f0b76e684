"""Runs the server's heavy work in child processes, where it cannot hold up an admission."""

import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_server.ingest.server_context import Fleet, Runners
from preflight_server.store.database import UnavailableError, database_at

CALL_SECONDS = 600
ANALYSIS_NICENESS = 10  # where all cores are busy, requests and reports come first

T = TypeVar("T")


@contextmanager
def fork_workers(settings: Settings) -> Iterator[Runners]:
    """Keep one child process for each kind of work during the block.

    Forking spares them the imports. It is safe only before threads start or the database is open.
    """
    with ExitStack() as stack:
        workers = [Worker(settings, nice) for nice in (0, ANALYSIS_NICENESS, ANALYSIS_NICENESS)]
        for worker in workers:
            stack.enter_context(closing(worker)).start(multiprocessing.get_context("fork").Process)
        yield Runners(*(worker.call for worker in workers))


class Worker:
    """A child process with a `Fleet` of its own. A call spawns one if none is running."""

    def __init__(self, settings: Settings, niceness: int = 0) -> None:
        self._setup, self._queue = (settings, niceness), ThreadPoolExecutor(1, "worker")
        self._child: tuple[BaseProcess, Connection] | None = None

    def start(self, new_process: Callable[..., BaseProcess]) -> Connection:
        """Start the process, and return the connection to it."""
        ours, theirs = multiprocessing.Pipe()
        process = new_process(target=_serve, args=(theirs, ours, *self._setup), daemon=True)
        with theirs:
            process.start()
        self._child = process, ours
        return ours

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(fleet, *arguments)`. Calls take turns, and all values are pickled."""
        call = self._queue.submit(self._exchange, (function, arguments))
        try:
            answer: T | Exception = call.result(CALL_SECONDS)
        except (TimeoutError, EOFError, OSError) as error:
            if not call.cancel():
                self._kill()
            raise UnavailableError("a child of the server crashed or took too long") from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """End the process. Whatever it has not committed has not been acknowledged either."""
        self._queue.shutdown(wait=False, cancel_futures=True)
        self._kill()

    def _exchange(self, request: object) -> Any:
        if self._child and self._child[0].is_alive():
            child = self._child[1]
        else:
            child = self.start(multiprocessing.get_context("spawn").Process)
        child.send(request)
        return child.recv()

    def _kill(self) -> None:
        if self._child:
            self._child[0].kill()
            self._child[0].join(1)


def _serve(parent: Connection, parents_end: Connection, settings: Settings, niceness: int) -> None:
    """Answer the parent's calls until it has gone, even if it was killed."""
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which then ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.nice(niceness)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    fleet = None
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = parent.recv()
            try:
                fleet = fleet or Fleet(
                    database_at(settings.database_url, must_exist=True), settings
                )
                fleet.database.sync_clock()
                answer = function(fleet, *arguments)
            except PreflightError as error:
                answer = error
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            parent.send(answer)
