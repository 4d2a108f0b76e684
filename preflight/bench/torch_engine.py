"""The torch engine: runs steps in the worker, and restarts it after a hang or a crash."""

import time
from collections.abc import Callable, Iterator, Sequence
from threading import Event

from preflight.bench.outcome import Outcome, combine, unfinished, unknown
from preflight.bench.plan import Plan, Step, rank_parts
from preflight.bench.results import evaluate_checksums, evaluate_speeds, evaluate_wrong_values
from preflight.bench.worker_run import WorkerRun, run_worker
from preflight.checks.facts import Facts
from preflight.checks.gpu.vendors import get_vendor
from preflight.model.report import Finding

CANCELLED = "the benchmark was stopped before it finished", "Run it again when the node is idle."
RERUN_REMEDY = "Run `preflight bench` by hand, and check the kernel log."

Failure = tuple[str, str]  # a finding's message and remedy


def measure_with_torch(
    facts: Facts,
    plan: Plan,
    steps: Sequence[Step],
    python: Sequence[str],
    timeout: float,
    cancel: Event,
    on_step: Callable[[Step], object],
) -> Iterator[Outcome]:
    """Run the steps, and yield one outcome for each. `on_step` is called as each one starts."""
    deadline = time.monotonic() + timeout
    pending = list(steps)

    def on_step_ended(ended: str) -> None:
        following = [step.name for step in pending].index(ended) + 1
        if following < len(pending):
            on_step(pending[following])

    while pending:
        if reason := reason_not_to_start(deadline, cancel):
            yield from (Outcome([unknown(step.check, *reason)]) for step in pending)
            return
        on_step(pending[0])
        remaining = deadline - time.monotonic()
        run = run_worker(python, facts, plan, pending, remaining, cancel, on_step_ended)
        if not run.first("started"):  # a fresh worker would do no better
            failure = _start_failure(run, plan) or _run_failure(run, plan)
            yield from (Outcome([unknown(step.check, *failure)]) for step in pending)
            return
        while pending:
            step = pending.pop(0)
            if run.first("ended", step.name):
                yield evaluate_step(step, run, facts, plan)
            else:
                make_finding = unknown if run.ending == "cancelled" else unfinished
                ending = make_finding(step.check, *_run_failure(run, plan))
                yield _keep_partial_results(step, evaluate_step(step, run, facts, plan), ending)
                break


def probe_torch(facts: Facts, plan: Plan, python: Sequence[str], timeout: float) -> str | Failure:
    """Return the version of torch if it starts and sees every GPU, and otherwise the failure.

    It puts no load on the GPUs.
    """
    run = run_worker(python, facts, plan, [], timeout, Event(), lambda _: None)
    if message := run.first("started"):
        return str(message["torch"])
    return _start_failure(run, plan) or _run_failure(run, plan)


def reason_not_to_start(deadline: float, cancel: Event) -> Failure | None:
    """Return why no further benchmark may start, or None if one may."""
    if cancel.is_set():
        return CANCELLED
    if time.monotonic() >= deadline:
        return (
            "the benchmark did not run, because the time limit was reached",
            "Raise bench_timeout, unless an earlier benchmark hung.",
        )
    return None


def evaluate_step(step: Step, run: WorkerRun, facts: Facts, plan: Plan) -> Outcome:
    """Turn the worker's messages about one step into findings, measurements and checksums."""
    outcomes = [evaluate_wrong_values(step, run, facts) or evaluate_speeds(step, run, plan)]
    if step.spec.computation:
        outcomes.append(evaluate_checksums(step, run, facts, plan.gpus))
    return combine(outcomes)


def _keep_partial_results(step: Step, partial: Outcome, ending: Finding) -> Outcome:
    """Keep the results of the parts that finished. A sweep keeps its sizes, but does not pass."""
    kept = [
        finding for finding in partial.findings if finding.status.is_problem or len(step.parts) > 1
    ]
    return Outcome([*kept, ending], partial.measurements, partial.checksums)


def _start_failure(run: WorkerRun, plan: Plan) -> Failure | None:
    """Return what is wrong with the site's Python or torch, if the worker could not start."""
    gpus = plan.gpus
    vendor = get_vendor(gpus[0]) if gpus else None
    build = f"the {vendor.runtime or vendor.name}" if vendor else "a CPU"
    install = f"Install {build} build of PyTorch, or set bench_python to a Python that has it."
    if run.ending == "did not start":
        return f"the worker did not start: {run.last_line}", "Correct bench_python."
    if message := run.first("no_torch"):
        return f"{message['python']} cannot import torch ({message['error']})", install
    if message := run.first("gpus_missing"):
        return (
            f"torch {message['torch']} sees {message['seen']} of this node's {len(gpus)} GPUs",
            f"{install} Check that no *_VISIBLE_DEVICES variable or cgroup hides any.",
        )
    if message := run.first("gpus_unidentified"):
        return (
            f"torch {message['torch']} cannot match its {message['seen']} devices to PCI addresses",
            "Set bench_python to a Python with a newer PyTorch.",
        )
    return None


def _run_failure(run: WorkerRun, plan: Plan) -> Failure:
    """Describe a run that was cancelled, timed out or crashed."""
    if run.ending == "cancelled":
        return CANCELLED
    if run.ending == "timed out":
        return f"no result within {run.waited:.0f} s, so the worker was stopped", RERUN_REMEDY
    cause = "the worker ended early"
    if message := run.first("crashed"):
        rank = message["rank"]
        cause = f"rank {rank} ({rank_parts(plan.gpus)[rank]}) ended with {message['how']}"
    if run.last_line:
        cause += f": {run.last_line}"
    return cause, RERUN_REMEDY
