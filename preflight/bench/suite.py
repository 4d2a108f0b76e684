"""Runs a node's benchmarks, each by its engine, and gives one report."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from threading import Event

from preflight.bench.figures import with_fit
from preflight.bench.outcome import Outcome, combine, unknown
from preflight.bench.perftest import measure_loopback
from preflight.bench.plan import Plan, Request, Step, make_plan, whole_model
from preflight.bench.rccl_tests import measure_collective
from preflight.bench.torch_engine import measure_with_torch, why_not_begin
from preflight.bench.under_load import LoadWatch
from preflight.checks.base import Node
from preflight.checks.reporting import make_report
from preflight.checks.runner import Inspector
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.latched_faults import LOAD_TESTS, passed_cleanly

LONGEST_TOOL_SECONDS = 300

# Told the benchmark that begins, and the share of the planned time that is behind.
Progress = Callable[[str, float], object]


def bench_node(
    inspector: Inspector,
    settings: Settings,
    request: Request,
    cancel: Event | None = None,
    progress: Progress = lambda name, share: None,
) -> Report:
    """`inspector` must be a fresh one: its first reading is what the load is compared with."""
    deadline, cancel = time.monotonic() + settings.bench_timeout, cancel or Event()
    before = inspector.inspect()
    facts = inspector.facts
    assert facts
    plan = make_plan(facts, request)
    run = _Run(Node(facts, inspector.profile), plan, settings, deadline, cancel, progress)
    watch = LoadWatch(inspector, before)
    with watch.watching() if plan.gpus else nullcontext():
        found = combine(run.outcomes())
    findings = [*found.findings, *plan.left_out]
    if plan.gpus and not cancel.is_set():
        watch.read()
        findings += watch.findings(was_loaded=bool(passed_cleanly(found.findings) & LOAD_TESTS))
    # Dated from its start, so that a pass cannot vouch for a fault that arose while it ran.
    return make_report(facts, inspector.name, findings, found.measurements, found.checksums)


@dataclass
class _Run:
    node: Node
    plan: Plan
    settings: Settings
    deadline: float
    cancel: Event
    progress: Progress

    def outcomes(self) -> Iterator[Outcome]:
        for_torch = []
        for step in self.plan.steps:
            if step.spec.rccl_program and (outcome := self._by_rccl_tests(step)):
                yield outcome
            elif step.spec.function:
                for_torch.append(step)
        python, left = self.settings.bench_python, self.deadline - time.monotonic()
        yield from measure_with_torch(
            self.node.facts, self.plan, for_torch, python, left, self.cancel, self._announce
        )
        yield from (self._by_perftest(step) for step in self.plan.steps if not step.spec.function)

    def _by_rccl_tests(self, step: Step) -> Outcome | None:
        """None leaves the collective to torch."""
        engine, folder = self.settings.bench_engine, self.settings.bench_tools
        if engine == "torch" or (engine is None and not self.plan.gpus):
            return None
        if reason := why_not_begin(self.deadline, self.cancel):
            return Outcome([unknown(step.check, *reason)])
        self._announce(step)
        timeout = self._tool_seconds(share=0.5)  # a hang must leave time for the others
        facts, largest = self.node.facts, self._largest_size(step)
        outcome = measure_collective(facts, step.name, largest, timeout, self.cancel, folder)
        if outcome is None and engine:
            missing = f"there is no {step.spec.rccl_program} in {folder or 'the PATH'}"
            remedy = "Set bench_tools to the build folder of rccl-tests or nccl-tests."
            return Outcome([unknown(step.check, missing, remedy)])
        return outcome and with_fit(outcome, self.plan.gpus)

    def _largest_size(self, step: Step) -> int:
        """Returns the floor's size if a floor applies to this node, and otherwise the usual one.

        Between GPUs on PCIe, the floor's 8 GiB would outlast the deadline.
        """
        floor, gpus = step.spec.floor, self.plan.gpus
        if floor and len(gpus) == floor.gpus and whole_model(gpus) in floor.by_model:
            return floor.size
        return step.size

    def _by_perftest(self, step: Step) -> Outcome:
        if step.seconds and (reason := why_not_begin(self.deadline, self.cancel)):
            return Outcome([unknown(step.check, *reason)])
        self._announce(step)
        timeout = self._tool_seconds(share=1)
        return measure_loopback(self.node, step.sample_seconds, timeout, self.cancel)

    def _tool_seconds(self, share: float) -> float:
        return min(LONGEST_TOOL_SECONDS, share * (self.deadline - time.monotonic()))

    def _announce(self, step: Step) -> None:
        steps = self.plan.steps
        behind = sum(each.seconds for each in steps[: steps.index(step)])
        self.progress(step.name, behind / (sum(each.seconds for each in steps) or 1))
