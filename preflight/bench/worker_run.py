"""Runs benchmark steps with one rank for each GPU, and collects the ranks' messages."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from threading import Event
from typing import Any

from preflight.bench.fork_client import ForkServer, Message, WorkerError, describe_exit
from preflight.bench.plan import Plan, Step, gpu_runtime_order, rank_parts, torch_indices
from preflight.bench.process import TORCH_ENVIRONMENT, EndReason
from preflight.checks.facts import Facts

MAX_SILENCE_SECONDS = 90  # from all ranks at once, before they count as hung


@dataclass
class WorkerRun:
    """The messages of one start of the worker, and how it ended."""

    ending: EndReason = "exited"
    messages: list[Message] = field(default_factory=list)
    last_line: str = ""  # the last line of the process that failed
    waited: float = 0  # the time limit that was exceeded, if it timed out

    def all(self, kind: str, step: str | None = None) -> list[Message]:
        """Return the messages of one kind, limited to one step if it is given."""
        return [
            message
            for message in self.messages
            if message["kind"] == kind and step in (None, message.get("step"))
        ]

    def first(self, kind: str, step: str | None = None) -> Message | None:
        """Return the first such message, or None."""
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
    """Run the steps until one fails. With no steps, only test whether torch sees every GPU.

    Ranks that fall silent are stopped early, which leaves time for the other benchmarks.
    """
    run = WorkerRun()
    deadline = time.monotonic() + timeout
    parts = rank_parts(plan.gpus)
    with ForkServer(python, TORCH_ENVIRONMENT, cancel) as server:
        try:
            started = server.wait_until_started(deadline)
            visible = server.visible_gpus(deadline) if plan.gpus else []
            gpus = torch_indices(parts, visible, gpu_runtime_order(facts)) if plan.gpus else []
            if len(gpus) < len(plan.gpus):
                lacks_addresses = None in visible and len(visible) >= len(parts)
                kind = "gpus_unidentified" if lacks_addresses else "gpus_missing"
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
            run.ending, run.last_line = error.how, error.detail
            run.waited = error.waited or timeout
            if server.no_torch:
                run.messages.append(server.no_torch)
    return run


def _run_ranks(
    server: ForkServer,
    job: Mapping[str, Any],
    deadline: float,
    run: WorkerRun,
    on_step_ended: Callable[[str], object],
) -> None:
    """Start the ranks, and add their messages to `run`. The first rank to crash ends the run."""
    calls = [{"job": job, "number": number} for number in range(len(job["parts"]))]
    max_silence = min(MAX_SILENCE_SECONDS, job["timeout"] / 2)
    last_lines: dict[int, str] = {}
    ranks_done: Counter[str] = Counter()
    for rank, message in server.run_all("rank.run_steps", calls, deadline, max_silence):
        match message:
            case {"kind": "printed", "text": text} if text.strip():
                last_lines[rank] = text.strip()
            case {"kind": "exited", "code": code} if code:
                run.messages.append({"kind": "crashed", "rank": rank, "how": describe_exit(code)})
                run.last_line = last_lines.get(rank, "")
                return
            case {"kind": "ended", "step": step}:
                last_lines.pop(rank, None)
                ranks_done[step] += 1
                if ranks_done[step] == len(calls):  # only now have all its results arrived
                    run.messages.append(message)
                    on_step_ended(step)
            case {"kind": kind} if kind not in ("busy", "printed"):
                run.messages.append(message)
