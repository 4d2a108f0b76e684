"""Runs benchmark steps with one rank for each GPU, and collects the ranks' messages."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from threading import Event
from typing import Any

from preflight.bench.fork_client import ForkServer, Message, WorkerError, describe_exit
from preflight.bench.plan import Plan, Step, choose_gpus, driver_order, ranks_of
from preflight.bench.process import How
from preflight.bench.variables import FOR_TORCH
from preflight.checks.facts import Facts

PATIENCE_SECONDS = 90


@dataclass
class WorkerRun:
    """The messages of one start of the worker, and how it ended."""

    ending: How = "exited"
    messages: list[Message] = field(default_factory=list)
    last_words: str = ""  # the last line of the process that failed
    waited: float = 0  # the limit that it passed, if it timed out

    def all(self, kind: str, step: str | None = None) -> list[Message]:
        return [m for m in self.messages if m["kind"] == kind and step in (None, m.get("step"))]

    def first(self, kind: str, step: str | None = None) -> Message | None:
        return next(iter(self.all(kind, step)), None)


def run_worker(
    python: Sequence[str],
    facts: Facts,
    plan: Plan,
    steps: Sequence[Step],
    timeout: float,
    cancel: Event,
    on_step_ended: Callable[[str], object],
) -> WorkerRun:
    """Runs the steps until one fails. With none, it only tests whether torch sees every GPU.

    Ranks that fall silent are stopped early, which leaves time for the other benchmarks.
    """
    run, deadline, parts = WorkerRun(), time.monotonic() + timeout, ranks_of(plan.gpus)
    with ForkServer(python, FOR_TORCH, cancel) as server:
        try:
            started = server.wait_until_started(deadline)
            visible = server.visible_gpus(deadline) if plan.gpus else []
            gpus = choose_gpus(parts, visible, driver_order(facts)) if plan.gpus else []
            if len(gpus) < len(plan.gpus):
                is_unnamed = None in visible and len(visible) >= len(parts)
                kind = "gpus_unnamed" if is_unnamed else "gpus_unseen"
                seen = len(visible) if None in visible else len(gpus)
                run.messages.append({"kind": kind, "seen": seen, "torch": started["torch"]})
                return run
            run.messages.append(started)
            job = {
                "parts": parts,
                "gpus": gpus,
                "steps": [{**asdict(step), "function": step.spec.function} for step in steps],
                "timeout": timeout,
                "shared_file": started["shared_file"],
            }
            if steps:
                _run_ranks(server, job, deadline, run, on_step_ended)
        except WorkerError as error:
            run.ending, run.last_words = error.how, error.detail
            run.waited = error.waited or timeout
            run.messages += [server.no_torch] if server.no_torch else []
    return run


def _run_ranks(
    server: ForkServer,
    job: Mapping[str, Any],
    deadline: float,
    run: WorkerRun,
    on_step_ended: Callable[[str], object],
) -> None:
    """Adds the ranks' messages to `run`. The first rank to crash ends it."""
    calls = [{"job": job, "number": number} for number in range(len(job["parts"]))]
    patience = min(PATIENCE_SECONDS, job["timeout"] / 2)
    last_lines, ranks_done = dict[int, str](), Counter[str]()
    for rank, message in server.run_all("steps.run_steps", calls, deadline, patience):
        match message:
            case {"kind": "printed", "text": text} if text.strip():
                last_lines[rank] = text.strip()
            case {"kind": "exited", "code": code} if code:
                run.messages.append({"kind": "crashed", "rank": rank, "how": describe_exit(code)})
                run.last_words = last_lines.get(rank, "")
                return
            case {"kind": "ended", "step": step}:
                last_lines.pop(rank, None)
                ranks_done[step] += 1
                if ranks_done[step] == len(calls):  # only now have all its results arrived
                    run.messages.append(message)
                    on_step_ended(step)
            case {"kind": kind} if kind not in ("busy", "printed"):
                run.messages.append(message)
