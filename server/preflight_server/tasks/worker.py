"""Runs long computations in child processes, where they cannot hold up the server's requests."""

import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import UnavailableError, create_database

CALL_SECONDS = 600
NICENESS = 10  # where all cores are busy, requests come first

T = TypeVar("T")


@contextmanager
def using_workers(fleet: Fleet) -> Iterator[None]:
    """Give the fleet's tasks one child process during the block, and its long questions another."""
    with closing(Worker(fleet.settings)) as tasks, closing(Worker(fleet.settings)) as questions:
        fleet.run_task, fleet.run_question = tasks.call, questions.call
        yield


class Worker:
    """A child process with a `Fleet` of its own. A call starts it if it is not running."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._queue = settings, ThreadPoolExecutor(1, "worker")
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(fleet, *arguments)`. Calls take turns, and all values are pickled."""
        call = self._queue.submit(self._exchange, (function, arguments))
        try:
            answer: T | Exception = call.result(CALL_SECONDS)
        except (TimeoutError, EOFError, OSError) as error:
            if not call.cancel():
                self._kill()
            raise UnavailableError("the analysis process crashed or took too long") from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """End the process. What it has not committed is worked out again after a restart."""
        self._queue.shutdown(wait=False, cancel_futures=True)
        self._kill()

    def _exchange(self, request: object) -> Any:
        if not (self._child and self._child[0].is_alive()):
            ours, theirs = multiprocessing.Pipe()
            spawn = multiprocessing.get_context("spawn")
            process = spawn.Process(target=_serve, args=(theirs, self._settings), daemon=True)
            with theirs:
                process.start()
            self._child = process, ours
        self._child[1].send(request)
        return self._child[1].recv()

    def _kill(self) -> None:
        if self._child:
            self._child[0].kill()
            self._child[0].join(1)


def _serve(parent: Connection, settings: Settings) -> None:
    """Answer the parent's calls until it has gone, even if it was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too
    os.nice(NICENESS)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    fleet = Fleet(create_database(settings.database_url, must_exist=True), settings)
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = parent.recv()
            try:
                fleet.database.sync_clock()
                answer = function(fleet, *arguments)
            except PreflightError as error:
                answer = error
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            parent.send(answer)
