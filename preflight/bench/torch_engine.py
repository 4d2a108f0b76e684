"""The torch engine: runs steps with one rank per GPU, and restarts after a hang or a crash."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from threading import Event
from typing import Any

from preflight.bench.fork_client import ENDED_EARLY, ForkServer, WorkerError
from preflight.bench.memory_results import evaluate_memory
from preflight.bench.outcome import (
    REBOOT_AND_RETEST,
    Outcome,
    combine,
    merge_findings_by_part,
    unfinished,
    unknown,
)
from preflight.bench.plan import Plan, Step, rank_parts, torch_indices
from preflight.bench.process import TORCH_ENVIRONMENT, describe_exit
from preflight.bench.torch_results import (
    WorkerRun,
    evaluate_checksums,
    evaluate_speeds,
    evaluate_wrong_values,
)
from preflight.checks.facts import Facts
from preflight.checks.gpu.vendors import get_vendor
from preflight.model.remedy import Remedy

MAX_SILENCE_SECONDS = 90  # from all ranks at once, before they count as hung
RERUN_REMEDY = Remedy("inspect", "Run `preflight bench` by hand, and check the kernel log.")
# The kernel's OOM killer sends SIGKILL. We send it too, but never report that as a crash.
OUT_OF_MEMORY = re.compile(
    r"out of memory|(?:can't|cannot) allocate memory|MemoryError|SIGKILL", re.I
)

Failure = tuple[str, Remedy]  # a finding's message and remedy
CANCELLED = (
    "the benchmark was stopped before it finished",
    Remedy("none", "Run it again when the node is idle."),
)
OUT_OF_TIME = (
    "the benchmark did not run, because the time limit was reached",
    Remedy("configure", "Raise bench_timeout, unless an earlier benchmark hung."),
)


@dataclass
class BenchRun:
    """What the steps of one plan share, whichever engine runs them."""

    facts: Facts
    plan: Plan
    python: Sequence[str]
    deadline: float
    cancel: Event = field(default_factory=Event)
    on_step: Callable[[Step], object] = lambda _: None  # called as each step starts
    on_line: Callable[[str], object] = lambda _: None  # called with each line that a rank prints
    environment: Mapping[str, str] = field(default_factory=TORCH_ENVIRONMENT.copy)
    max_silence: float = math.inf  # in seconds, if it is to be less than usual

    def reason_not_to_start(self) -> Failure | None:
        """Return why no further benchmark may start, or None if one may."""
        if self.cancel.is_set():
            return CANCELLED
        return OUT_OF_TIME if time.monotonic() >= self.deadline else None


def measure_with_torch(bench: BenchRun, steps: Sequence[Step]) -> Iterator[Outcome]:
    """Run the steps, and yield one outcome for each."""
    pending = list(steps)
    while pending:
        run = WorkerRun([])
        if not (failure := bench.reason_not_to_start()):
            bench.on_step(pending[0])
            failure = _run_worker(bench, pending, run)
        if not run.all("started"):  # a fresh worker would do no better
            yield from (Outcome([unknown(step.check, *failure)]) for step in pending)
            return
        while pending and run.all("ended", pending[0].name):
            yield evaluate_step(pending.pop(0), run, bench.facts, bench.plan)
        if pending:
            step = pending.pop(0)
            partial = evaluate_step(step, run, bench.facts, bench.plan)
            # The parts that finished keep their results. A sweep keeps its sizes, but no pass.
            kept = [f for f in partial.findings if f.status.is_problem or len(step.parts) > 1]
            cause, remedy = failure
            if failure is CANCELLED or OUT_OF_MEMORY.search(cause):
                ending = unknown(step.check, cause, remedy)
            else:
                remedy = REBOOT_AND_RETEST if bench.plan.gpus else remedy
                ending = unfinished(step.check, cause, remedy)
            yield Outcome([*kept, ending], partial.measurements, partial.checksums)


def probe_torch(facts: Facts, plan: Plan, python: Sequence[str], timeout: float) -> str | Failure:
    """Return torch's version if it starts and sees every GPU, or else the failure. No load runs."""
    run = WorkerRun([])
    failure = _run_worker(BenchRun(facts, plan, python, time.monotonic() + timeout), [], run)
    return str(run.messages[0]["torch"]) if run.messages else failure


def find_allocated_gpus(bench: BenchRun) -> list[str] | Failure:
    """Return the addresses of the plan's GPUs that torch sees, or the failure if it sees none."""
    timeout = bench.deadline - time.monotonic()
    with ForkServer(bench.python, bench.environment, bench.cancel) as server:
        try:
            version = server.wait_until_started(bench.deadline)["torch"]
            visible = server.visible_gpus(bench.deadline)
        except WorkerError as error:
            return _describe_error(bench.plan, error, server, timeout)
    return list(torch_indices(bench.facts, visible)) or _unseen_gpus(
        bench.plan, version, visible, 0
    )


def evaluate_step(step: Step, run: WorkerRun, facts: Facts, plan: Plan) -> Outcome:
    """Turn the worker's messages about one step into findings, measurements and checksums."""
    outcomes = [
        evaluate_wrong_values(step, run, facts) or evaluate_speeds(step, run, plan),
        evaluate_checksums(step, run, facts, plan.gpus),
        Outcome([evaluate_memory(result, facts) for result in run.all("memory_tested", step.name)]),
    ]
    return merge_findings_by_part(combine(outcomes))


def _run_worker(bench: BenchRun, steps: Sequence[Step], run: WorkerRun) -> Failure:
    """Run the steps until one fails, and return the failure of any that did not end.

    The messages go to `run`. It gets `started` only if torch sees every GPU, even with no steps.
    """
    timeout = bench.deadline - time.monotonic()
    parts = rank_parts(bench.plan.gpus)
    with ForkServer(bench.python, bench.environment, bench.cancel) as server:
        try:
            started = server.wait_until_started(bench.deadline)
            gpus = []
            if bench.plan.gpus:
                visible = server.visible_gpus(bench.deadline)
                indices = torch_indices(bench.facts, visible)
                gpus = [indices[part] for part in parts if part in indices]
                if len(gpus) < len(parts):
                    return _unseen_gpus(bench.plan, started["torch"], visible, len(gpus))
            run.messages.append(started)
            job = {
                "parts": parts,
                "gpus": gpus,
                "steps": [{**asdict(step), "function": step.spec.function} for step in steps],
                "timeout": timeout,
                "shared_file": started["shared_file"],
            }
            return _run_ranks(bench, server, job, steps, run) if steps else "", RERUN_REMEDY
        except WorkerError as error:
            return _describe_error(bench.plan, error, server, timeout)


def _run_ranks(
    bench: BenchRun, server: ForkServer, job: dict[str, Any], steps: Sequence[Step], run: WorkerRun
) -> str:
    """Add the ranks' messages to `run`. The first crash ends it, and its cause is returned.

    Ranks that fall silent are stopped early, which leaves time for the other benchmarks.
    """
    calls = [{"job": job, "number": number} for number in range(len(job["parts"]))]
    max_silence = min(MAX_SILENCE_SECONDS, bench.max_silence, job["timeout"] / 2)
    last_lines: dict[int, str] = {}
    ranks_done: Counter[str] = Counter()
    upcoming = iter(steps[1:])
    for rank, message in server.run_all("rank.run_steps", calls, bench.deadline, max_silence):
        match message:
            case {"kind": "printed" | "error", "text": text} if text.strip():
                bench.on_line(text)
                last_lines[rank] = text.strip()
            case {"kind": "exited", "code": code} if code:
                crash = f"rank {rank} ({job['parts'][rank]}) ended with {describe_exit(code)}"
                return f"{crash}: {last_lines[rank]}" if rank in last_lines else crash
            case {"kind": "ended", "step": name}:
                last_lines.pop(rank, None)
                ranks_done[name] += 1
                if ranks_done[name] == len(calls):  # only now have all its results arrived
                    run.messages.append(message)
                    if step := next(upcoming, None):
                        bench.on_step(step)
            case {"kind": kind} if kind not in ("busy", "printed"):
                run.messages.append(message)
    return ENDED_EARLY


def _unseen_gpus(plan: Plan, version: str, visible: list[str | None], found: int) -> Failure:
    expected = len(plan.gpus)
    seen = len(visible) if None in visible else found
    if seen >= expected:
        cause = f"torch {version} cannot match its {seen} devices to PCI addresses"
        return cause, Remedy("configure", "Set bench_python to a Python with a newer PyTorch.")
    remedy = _install(plan).plus("Check that no *_VISIBLE_DEVICES variable or cgroup hides any.")
    return f"torch {version} sees {seen} of this node's {expected} GPUs", remedy


def _describe_error(plan: Plan, error: WorkerError, server: ForkServer, timeout: float) -> Failure:
    if error.how == "did not start":
        return error.cause, Remedy("configure", "Correct bench_python.")
    if server.no_torch:
        return server.no_torch, _install(plan)
    if error.how == "cancelled":
        return CANCELLED
    if error.how == "timed out":
        waited = error.waited or timeout
        return f"no result within {waited:.0f} s, so the worker was stopped", RERUN_REMEDY
    return error.cause, RERUN_REMEDY


def _install(plan: Plan) -> Remedy:
    vendor = get_vendor(plan.gpus[0]) if plan.gpus else None
    build = f"the {vendor.runtime or vendor.name}" if vendor else "a CPU"
    text = f"Install {build} build of PyTorch, or set bench_python to a Python that has it."
    return Remedy("configure", text)
