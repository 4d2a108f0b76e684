"""Runs a node's benchmarks and the checks under load, and makes one report of them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from threading import Event, Lock, Thread

from preflight.bench.memory_results import add_ecc_counts
from preflight.bench.nic_loop import measure_nic_loop
from preflight.bench.other_processes import OtherProcesses
from preflight.bench.outcome import Outcome, combine, passed, skipped, unknown
from preflight.bench.perftest import measure_loopback
from preflight.bench.plan import (
    BenchRequest,
    Plan,
    Step,
    make_plan,
    plan_nothing,
    unpartitioned_model,
)
from preflight.bench.rccl_tests import measure_collective
from preflight.bench.torch_engine import BenchRun, find_allocated_gpus, measure_with_torch
from preflight.bench.torch_results import add_peak_and_fit
from preflight.checks.base import Node
from preflight.checks.facts import Facts
from preflight.checks.report_builder import make_report
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.model.benchmarks import CONDITION_CHECKS, COUNTER_CHECKS
from preflight.model.remedy import Remedy
from preflight.model.report import Finding, Report, Status
from preflight.model.settings import Settings
from preflight.policy.latched_faults import LOAD_TESTS, passed_cleanly

MAX_TOOL_SECONDS = 300

AREAS = {check.partition(".")[0] for check in CONDITION_CHECKS | COUNTER_CHECKS}
POLL_SECONDS = 1.5

Key = tuple[str, str]  # a check id and a part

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
    run = BenchRun(facts, make_plan(facts, request), settings.bench_python, deadline, cancel)
    plan = _plan_for_allocation(run, request) if request.allocated_only else run.plan
    others = OtherProcesses(open_machine(inspector.root), plan.gpus, facts)
    others.observe(facts)

    def on_step(step: Step) -> None:
        others.max_workers = len(plan.gpus) if step.spec.function else math.inf
        seconds = [planned.seconds for planned in plan.steps]
        progress(step.name, sum(seconds[: plan.steps.index(step)]) / (sum(seconds) or 1))

    run = replace(run, plan=plan, on_step=on_step)
    monitor = LoadMonitor(inspector, before, others.observe)
    with monitor.polling() if plan.gpus else nullcontext():
        outcome = combine(_run_steps(run, Node(facts, inspector.profile), settings))
    is_monitored = plan.gpus and not cancel.is_set()
    if is_monitored:
        monitor.poll()
    outcome = others.invalidate(outcome)
    findings = [add_ecc_counts(f, facts, inspector.facts or facts) for f in outcome.findings]
    if is_monitored:
        under_load = monitor.findings(was_loaded=bool(passed_cleanly(findings) & LOAD_TESTS))
        ours = {gpu.address for gpu in plan.gpus}  # a job's run says nothing about other parts
        findings += [f for f in under_load if f.component in ours or not plan.other_gpus]
    findings += plan.left_out
    # The report is dated from the start, so that it cannot clear a fault that arose meanwhile.
    return make_report(facts, inspector.name, findings, outcome.measurements, outcome.checksums)


def _plan_for_allocation(run: BenchRun, request: BenchRequest) -> Plan:
    """Plan again, for only those of the node's GPUs that torch sees."""
    if not run.plan.gpus:
        return run.plan
    found = find_allocated_gpus(run)
    if isinstance(found, list):
        return make_plan(run.facts, request, found)
    return plan_nothing(request, *found)


def _run_steps(run: BenchRun, node: Node, settings: Settings) -> Iterator[Outcome]:
    """Yield each step's outcome: first from rccl-tests, then torch, and last those on the NICs."""
    torch_steps, nic_steps = [], []
    for step in run.plan.steps:
        if step.name in ("rdma", "nicloop"):
            nic_steps.append(step)
        elif step.spec.rccl_program and (outcome := _run_rccl_tests(step, run, settings)):
            yield outcome
        else:
            torch_steps.append(step)
    yield from measure_with_torch(run, torch_steps)
    for step in nic_steps:
        if step.spec.function:
            yield measure_nic_loop(run, step, node)
        elif step.seconds and (reason := run.reason_not_to_start()):
            yield Outcome([unknown(step.check, *reason)])
        else:
            run.on_step(step)
            timeout = min(MAX_TOOL_SECONDS, run.deadline - time.monotonic())
            yield measure_loopback(node, step.sample_seconds, timeout, run.cancel)


def _run_rccl_tests(step: Step, run: BenchRun, settings: Settings) -> Outcome | None:
    """Measure a collective with rccl-tests, or return None to leave it to torch."""
    engine, folder, gpus = settings.bench_engine, settings.bench_tools, run.plan.gpus
    if engine == "torch" or (engine is None and not gpus) or run.plan.other_gpus:
        return None
    if reason := run.reason_not_to_start():
        return Outcome([unknown(step.check, *reason)])
    run.on_step(step)
    # A hang must leave time for the others.
    timeout = min(MAX_TOOL_SECONDS, (run.deadline - time.monotonic()) / 2)
    # The floor's 8 GiB is used only where it applies: on PCIe it would outlast the deadline.
    floor, largest = step.spec.floor, step.size
    if floor and len(gpus) == floor.gpus and unpartitioned_model(gpus) in floor.by_model:
        largest = floor.size
    outcome = measure_collective(run.facts, step.name, largest, timeout, run.cancel, folder)
    if outcome is None and engine:
        missing = f"{step.spec.rccl_program} was not found in {folder or 'the PATH'}"
        remedy = Remedy(
            "configure", "Set bench_tools to the build folder of rccl-tests or nccl-tests."
        )
        return Outcome([unknown(step.check, missing, remedy)])
    return outcome and add_peak_and_fit(outcome, gpus)


class LoadMonitor:
    """Polls the checks during a benchmark run, since some faults show only under load.

    The findings get `bench.` before the check's id, so that they clear no ordinary check.
    """

    def __init__(
        self, inspector: Inspector, before: Report, on_poll: Callable[[Facts], None]
    ) -> None:
        self._inspector, self._on_poll = inspector, on_poll
        gpus = {gpu.pci for gpu in before.inventory.gpus} if before.inventory else set()
        self._before = {
            (finding.check, finding.component): finding
            for finding in before.findings
            if finding.check in COUNTER_CHECKS
            or (finding.check in CONDITION_CHECKS and finding.component in gpus)
        }
        self._worst: dict[Key, Finding] = {}
        self._severity: dict[Key, tuple[int, float]] = {}
        self._lock = Lock()

    @contextmanager
    def polling(self) -> Iterator[None]:
        """Poll in a background thread for as long as the block runs."""
        stop = Event()

        def keep_polling() -> None:
            while not stop.wait(POLL_SECONDS):
                self.poll()

        Thread(target=keep_polling, daemon=True).start()
        try:
            yield
        finally:
            stop.set()  # the thread is not joined, so that a starting job does not wait for it

    def poll(self) -> None:
        """Run the checks once, and keep each finding that is the worst so far.

        A condition counts only on a GPU under load. Of two findings with one status, a condition
        keeps that of the hotter moment, and a counter the later.
        """
        with self._lock:
            findings, facts = self._inspector.inspect(AREAS).findings, self._inspector.facts
            assert facts
            for finding in findings:
                check, part = key = finding.check, finding.component
                celsius = 0.0
                if check in CONDITION_CHECKS and facts.is_under_load(part):
                    vitals = facts.known_vitals(part)
                    celsius = (vitals and vitals.max_celsius) or 0
                elif check not in COUNTER_CHECKS:
                    continue
                finding = self._without_old_problems(finding)
                severity = -finding.status.rank, celsius
                if severity >= self._severity.get(key, severity):
                    self._worst[key], self._severity[key] = finding, severity
            self._on_poll(facts)

    def findings(self, was_loaded: bool) -> list[Finding]:
        """Return the worst finding of each check and part.

        If no load ran, only problems are returned: a pass without load must not clear a fault.
        """
        unread = {
            (check, part): skipped(check, "not read while the GPU was busy", part)
            for check, part in self._before
        }
        return [
            finding.with_changes(check=f"bench.{finding.check}")
            for finding in (unread | self._worst).values()
            if was_loaded or finding.status.is_problem
        ]

    def _without_old_problems(self, finding: Finding) -> Finding:
        """Replace a problem that was there before the load, which the ordinary check reports.

        Otherwise an old error would fail the very benchmark that has to pass to clear it.
        """
        check, part = finding.check, finding.component
        before = self._before.get((check, part))
        if before and finding.event and finding.event == before.event:
            return passed(check, "no new uncorrectable error", part)
        if before and finding.status is before.status is Status.UNKNOWN:
            return skipped(check, "unreadable when idle too; see `preflight check`", part)
        return finding
