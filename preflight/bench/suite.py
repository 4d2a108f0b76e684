"""Runs a node's benchmarks, each with its engine, and makes one report of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from threading import Event

from preflight.bench.checks_under_load import LoadMonitor
from preflight.bench.outcome import Outcome, combine, unknown
from preflight.bench.perftest import measure_loopback
from preflight.bench.plan import BenchRequest, Plan, Step, make_plan, unpartitioned_model
from preflight.bench.rccl_tests import measure_collective
from preflight.bench.results import add_peak_and_fit
from preflight.bench.torch_engine import measure_with_torch, reason_not_to_start
from preflight.checks.base import Node
from preflight.checks.reporting import make_report
from preflight.checks.runner import Inspector
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.latched_faults import LOAD_TESTS, passed_cleanly

MAX_TOOL_SECONDS = 300

# Called with the benchmark that is starting, and the share of the planned time that is done.
Progress = Callable[[str, float], object]


def benchmark_node(
    inspector: Inspector,
    settings: Settings,
    request: BenchRequest,
    cancel: Event | None = None,
    progress: Progress = lambda name, share: None,
) -> Report:
    """Run the requested benchmarks on this node, and return the report.

    `inspector` must be a fresh one: the checks under load are compared with its first reading.
    """
    deadline = time.monotonic() + settings.bench_timeout
    cancel = cancel or Event()
    before = inspector.inspect()
    facts = inspector.facts
    assert facts
    plan = make_plan(facts, request)
    suite = _Suite(Node(facts, inspector.profile), plan, settings, deadline, cancel, progress)
    monitor = LoadMonitor(inspector, before)
    with monitor.polling() if plan.gpus else nullcontext():
        outcome = combine(suite.outcomes())
    findings = [*outcome.findings, *plan.left_out]
    if plan.gpus and not cancel.is_set():
        monitor.poll()
        findings += monitor.findings(was_loaded=bool(passed_cleanly(outcome.findings) & LOAD_TESTS))
    # The report is dated from the start, so that it cannot clear a fault that arose meanwhile.
    return make_report(facts, inspector.name, findings, outcome.measurements, outcome.checksums)


@dataclass
class _Suite:
    """Runs the steps of a plan under one deadline."""

    node: Node
    plan: Plan
    settings: Settings
    deadline: float
    cancel: Event
    progress: Progress

    def outcomes(self) -> Iterator[Outcome]:
        """Yield each step's outcome: first from rccl-tests, then torch, then perftest."""
        torch_steps = []
        for step in self.plan.steps:
            if step.spec.rccl_program and (outcome := self._run_rccl_tests(step)):
                yield outcome
            elif step.spec.function:
                torch_steps.append(step)
        python = self.settings.bench_python
        remaining = self.deadline - time.monotonic()
        yield from measure_with_torch(
            self.node.facts,
            self.plan,
            torch_steps,
            python,
            remaining,
            self.cancel,
            self._report_progress,
        )
        yield from (self._run_perftest(step) for step in self.plan.steps if not step.spec.function)

    def _run_rccl_tests(self, step: Step) -> Outcome | None:
        """Measure a collective with rccl-tests, or return None to leave it to torch."""
        engine, folder = self.settings.bench_engine, self.settings.bench_tools
        if engine == "torch" or (engine is None and not self.plan.gpus):
            return None
        if reason := reason_not_to_start(self.deadline, self.cancel):
            return Outcome([unknown(step.check, *reason)])
        self._report_progress(step)
        timeout = self._tool_timeout(share=0.5)  # a hang must leave time for the others
        facts, largest = self.node.facts, self._largest_size(step)
        outcome = measure_collective(facts, step.name, largest, timeout, self.cancel, folder)
        if outcome is None and engine:
            missing = f"{step.spec.rccl_program} was not found in {folder or 'the PATH'}"
            remedy = "Set bench_tools to the build folder of rccl-tests or nccl-tests."
            return Outcome([unknown(step.check, missing, remedy)])
        return outcome and add_peak_and_fit(outcome, self.plan.gpus)

    def _largest_size(self, step: Step) -> int:
        """Return the floor's size if a floor applies to this node, and otherwise the usual one.

        Between GPUs on PCIe, the floor's 8 GiB would outlast the deadline.
        """
        floor, gpus = step.spec.floor, self.plan.gpus
        if floor and len(gpus) == floor.gpus and unpartitioned_model(gpus) in floor.by_model:
            return floor.size
        return step.size

    def _run_perftest(self, step: Step) -> Outcome:
        if step.seconds and (reason := reason_not_to_start(self.deadline, self.cancel)):
            return Outcome([unknown(step.check, *reason)])
        self._report_progress(step)
        timeout = self._tool_timeout(share=1)
        return measure_loopback(self.node, step.sample_seconds, timeout, self.cancel)

    def _tool_timeout(self, share: float) -> float:
        return min(MAX_TOOL_SECONDS, share * (self.deadline - time.monotonic()))

    def _report_progress(self, step: Step) -> None:
        steps = self.plan.steps
        done = sum(earlier.seconds for earlier in steps[: steps.index(step)])
        total = sum(planned.seconds for planned in steps)
        self.progress(step.name, done / (total or 1))
