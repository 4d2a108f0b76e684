"""Runs the doctor's checks side by side, so that one that hangs or breaks hides no other."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

from preflight.model.settings import Settings
from preflight.scheduler.protocol import SchedulerError
from preflight_cli.doctor import hooks, node, server
from preflight_cli.doctor.burn_ins import check_burn_ins
from preflight_cli.doctor.config import Config, check_config, config_path, read_config
from preflight_cli.doctor.notes import Diagnosis, Note, unknown
from preflight_cli.doctor.situation import Situation, SlurmView, ask_slurm, ask_who, own_name

SECONDS = 30
HUNG = "Look for a hung mount or driver, and run this again."

T = TypeVar("T")


def examine(**flags: str | None) -> Diagnosis:
    here = _situation(flags)
    has_health_check = isinstance(slurm := here.slurm, SlurmView) and bool(
        _outcome(_start(lambda: hooks.ours_of(hooks.HEALTH, slurm.config)), _in(SECONDS), None)
    )
    checks: dict[str, Callable[[], Iterable[Note]]] = {
        "config": lambda: check_config(here.config),
        "agent": lambda: node.check_agent(here, has_health_check),
        "server": lambda: server.check_server(here, has_health_check),
        "name": lambda: node.check_name(here),
        "hooks": lambda: hooks.check_hooks(here, has_health_check),
        "burn-in": lambda: check_burn_ins(here),
        "torch": lambda: node.check_torch(here),
    }
    found: dict[str, list[Note]] = {part: [] for part in checks}

    def run(part: str) -> "Future[None]":
        return _start(lambda: found[part].extend(checks[part]()))  # keeps what came before an error

    notes, deadline = [], _in(SECONDS)
    for part, work in {part: run(part) for part in checks}.items():
        try:
            work.result(
                max(0, deadline + node.TORCH_SECONDS * (part == "torch") - time.monotonic())
            )
        except futures.TimeoutError:
            found[part].append(unknown(part, "looking at it did not end in time", HUNG))
        except Exception as error:
            cause = str(error) or repr(error)
            found[part].append(
                unknown(part, f"could not be looked at: {cause}", "Mend that first.")
            )
        notes += found[part]
    return Diagnosis(node=here.node, findings=notes)


def _situation(flags: dict[str, str | None]) -> Situation:
    unread = Config(config_path(), Settings(), f"{config_path()}: reading it did not end")
    config = _outcome(_start(lambda: read_config(**flags)), _in(SECONDS), unread)
    settings, deadline = config.settings, _in(SECONDS)
    name, agent = _start(lambda: own_name(settings)), _start(lambda: ask_who(settings))
    slurm = _start(lambda: ask_slurm(settings))
    return Situation(
        config,
        _outcome(name, deadline, socket.gethostname().partition(".")[0]),
        _outcome(agent, deadline, TimeoutError("timed out")),
        _outcome(slurm, deadline, SchedulerError("scontrol did not answer")),
    )


def _start(work: Callable[[], T]) -> "Future[T]":
    """In a thread that may be left behind, which a pool's may not."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _outcome(work: "Future[T]", deadline: float, otherwise: T) -> T:
    try:
        return work.result(max(0, deadline - time.monotonic()))
    except (futures.TimeoutError, OSError):
        return otherwise


def _in(seconds: float) -> float:
    return time.monotonic() + seconds
