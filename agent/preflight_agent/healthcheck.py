"""One turn of the agent's loop, for Slurm's HealthCheckProgram."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from preflight.machine.private_files import make_private_folder, open_private
from preflight.model.api import Receipt
from preflight.model.errors import PreflightError
from preflight.policy.latched_faults import Part
from preflight_agent import own_drain
from preflight_agent.agent import Agent
from preflight_agent.gate import SharedWork
from preflight_agent.hooks.client import SOCKET_NAME

DEADLINE_SECONDS = 45.0  # Slurm kills it at 60
LONGEST_PAUSE_SECONDS = 15.0
TENDING_SECONDS = 10.0
BACKLOG_SECONDS = 5.0
BACKLOG_REPORTS = 10


def check_once(agent: Agent) -> Receipt | None:
    """The decider's word, if it gave one."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    done = SharedWork[list[Receipt | None]]().result(lambda: [_turn(agent, deadline)], deadline)
    if done is None:
        raise PreflightError(
            f"the health check did not end within {DEADLINE_SECONDS:g} s; "
            "run `preflight check` to see what is slow"
        )
    _send_some_backlog(agent, deadline)
    return done[0]


def _send_some_backlog(agent: Agent, deadline: float) -> None:
    """Only a few, since Slurm may start this on every node at once."""
    deadline, turns = (
        min(deadline, time.monotonic() + BACKLOG_SECONDS),
        iter(range(BACKLOG_REPORTS)),
    )

    def may_go_on() -> bool:
        return next(turns, None) is not None and time.monotonic() < deadline

    SharedWork[None]().result(lambda: agent.backlog.send(may_go_on), deadline)


def _turn(agent: Agent, deadline: float) -> Receipt | None:
    began = time.monotonic()
    report, word = agent.report(agent.lookout.full_pass())
    # The next turn is minutes away, and may remember nothing, so the second look is taken now.
    pause = min(agent.settings.debounce, LONGEST_PAUSE_SECONDS) if _conditions(word) else 0
    pause = max(pause, 0 if agent.hold.may_end else own_drain.HOOK_SECONDS)
    seen, took = _conditions(word), time.monotonic() - began
    if pause and time.monotonic() + pause + took + TENDING_SECONDS < deadline:
        time.sleep(pause)
        report, word = agent.report(agent.lookout.full_pass())
    only_once = _conditions(word) - seen
    is_unconfirmed = word and only_once and len(only_once) == len(word.concerns)
    agent.tend(report, None if is_unconfirmed else word)
    return word


def _conditions(word: Receipt | None) -> set[Part]:
    return {(c.check, c.component) for c in word.concerns if not c.is_lasting} if word else set()


@contextmanager
def turn_taken(state_dir: Path) -> Iterator[str | None]:
    """Why there is nothing to do, or None while this process has the node to itself."""
    try:
        make_private_folder(state_dir)
        # Not the agent's lock, which an agent that is starting must be able to take.
        lock = open_private(state_dir / "healthcheck.lock", os.O_RDONLY | os.O_CREAT)
    except OSError:
        lock = None  # any file that others can open would let them stop every health check
    try:
        if agent_listens(state_dir):
            yield "a resident agent is running"
        else:
            yield (
                "another health check is running" if lock is not None and _is_taken(lock) else None
            )
    finally:
        if lock is not None:
            os.close(lock)


def _is_taken(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a file system may have no locks
        return isinstance(error, BlockingIOError)
    return False


def agent_listens(state_dir: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        folder = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
        try:
            connection.setblocking(False)
            with suppress(BlockingIOError):  # it is there, with a full queue
                connection.connect(f"/proc/self/fd/{folder}/{SOCKET_NAME}")
            return True
        finally:
            os.close(folder)
    return False
