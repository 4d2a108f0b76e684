"""Runs steps in the torch worker. After a hang or a crash, a fresh one takes the rest."""

import time
from collections.abc import Callable, Iterator, Sequence
from threading import Event

from preflight.bench.corruption import judge_checksums, wrong_sums
from preflight.bench.figures import figures_of
from preflight.bench.launch import WorkerRun, run_worker
from preflight.bench.outcome import Outcome, combine, unfinished, unknown
from preflight.bench.plan import Plan, Step, ranks_of
from preflight.checks.facts import Facts
from preflight.checks.gpu.vendors import vendor_of
from preflight.model.report import Finding

CANCELLED = "stopped before it finished", "Run it again when the node is idle."
BY_HAND = "Run `preflight bench` by hand, and look at the kernel log."

Trouble = tuple[str, str]  # what was seen, and the remedy


def measure_with_torch(
    facts: Facts,
    plan: Plan,
    steps: Sequence[Step],
    python: Sequence[str],
    timeout: float,
    cancel: Event,
    on_step: Callable[[Step], object],
) -> Iterator[Outcome]:
    """One outcome for each step."""
    deadline, waiting = time.monotonic() + timeout, list(steps)

    def move_on(ended: str) -> None:
        if following := waiting[[step.name for step in waiting].index(ended) + 1 :]:
            on_step(following[0])

    while waiting:
        if reason := why_not_begin(deadline, cancel):
            yield from (Outcome([unknown(step.check, *reason)]) for step in waiting)
            return
        on_step(waiting[0])
        left = deadline - time.monotonic()
        run = run_worker(python, facts, plan, waiting, left, cancel, move_on)
        if not run.first("started"):  # a fresh worker would do no better
            trouble = _cannot_start(run, plan) or _cut_short(run, plan)
            yield from (Outcome([unknown(step.check, *trouble)]) for step in waiting)
            return
        while waiting:
            step = waiting.pop(0)
            if run.first("ended", step.name):
                yield read_step(step, run, facts, plan)
            else:
                ended = unknown if run.ending == "cancelled" else unfinished
                last = ended(step.check, *_cut_short(run, plan))
                yield _salvage(step, read_step(step, run, facts, plan), last)
                break


def try_starting(facts: Facts, plan: Plan, python: Sequence[str], timeout: float) -> str | Trouble:
    """The version of a torch that sees every GPU, or why there is none. It puts no load on them."""
    run = run_worker(python, facts, plan, [], timeout, Event(), lambda _: None)
    if said := run.first("started"):
        return str(said["torch"])
    return _cannot_start(run, plan) or _cut_short(run, plan)


def why_not_begin(deadline: float, cancel: Event) -> Trouble | None:
    if cancel.is_set():
        return CANCELLED
    if time.monotonic() >= deadline:
        return "not run, since the time was up", "Raise bench_timeout, unless another one hung."
    return None


def read_step(step: Step, run: WorkerRun, facts: Facts, plan: Plan) -> Outcome:
    """Turns the worker's messages about one step into findings, measurements and checksums."""
    outcomes = [wrong_sums(step, run, facts) or figures_of(step, run, plan)]
    if step.spec.computation:
        outcomes.append(judge_checksums(step, run, facts, plan.gpus))
    return combine(outcomes)


def _salvage(step: Step, so_far: Outcome, last: Finding) -> Outcome:
    """Parts that were finished keep their results. A sweep keeps its sizes, but does not pass."""
    kept = [f for f in so_far.findings if f.status.is_problem or len(step.parts) > 1]
    return Outcome([*kept, last], so_far.measurements, so_far.checksums)


def _cannot_start(run: WorkerRun, plan: Plan) -> Trouble | None:
    gpus = plan.gpus
    vendor = vendor_of(gpus[0]) if gpus else None
    build = f"the {vendor.runtime or vendor.name}" if vendor else "a CPU"
    use_torch = f"Install {build} build of PyTorch, or set bench_python to a Python that has it."
    if run.ending == "did not start":
        return f"the worker did not start: {run.last_words}", "Correct bench_python."
    if said := run.first("no_torch"):
        return f"{said['python']} cannot import torch ({said['error']})", use_torch
    if said := run.first("gpus_unseen"):
        return (
            f"torch {said['torch']} sees {said['seen']} of this node's {len(gpus)} GPUs",
            f"{use_torch} Check that no *_VISIBLE_DEVICES variable or cgroup hides any.",
        )
    if said := run.first("gpus_unnamed"):
        return (
            f"torch {said['torch']} cannot tell which of its {said['seen']} devices is which GPU",
            "Set bench_python to a Python with a newer PyTorch.",
        )
    return None


def _cut_short(run: WorkerRun, plan: Plan) -> Trouble:
    if run.ending == "cancelled":
        return CANCELLED
    if run.ending == "timed out":
        return f"no result within {run.waited:.0f} s, so the worker was stopped", BY_HAND
    what = "the worker ended early"
    if said := run.first("crashed"):
        what = f"rank {said['rank']} ({ranks_of(plan.gpus)[said['rank']]}) ended with {said['how']}"
    return f"{what}: {run.last_words}" if run.last_words else what, BY_HAND
