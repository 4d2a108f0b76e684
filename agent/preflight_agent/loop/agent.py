"""The agent: runs the checks, reports the results, and starts the tests that are due."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from preflight.bench.gpu_liveness import check_gpu_liveness
from preflight.bench.plan import BenchRequest
from preflight.bench.runner import benchmark_node
from preflight.bench.worker.pipes import GRACE_SECONDS
from preflight.checks.facts import gather_facts
from preflight.checks.profile_loading import load_node_profile, load_profile
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.model.api import BenchmarkSlot, DrainPermission, Receipt
from preflight.model.benchmarks import CPU_BENCHMARKS
from preflight.model.errors import PreflightError
from preflight.model.problems import describe_finding
from preflight.model.profile import Profile
from preflight.model.report import AgentStatus, Report, Status
from preflight.model.settings import Settings
from preflight.policy.drains import BENCHMARK_WAIT_SECONDS, ROUTINE_LINGER_SECONDS
from preflight.policy.latched_faults import FindingKey
from preflight.scheduler.factory import agent_scheduler_for
from preflight_agent.kill_switch import why_off, why_off_or_paused
from preflight_agent.log_once import RecurringError
from preflight_agent.loop.benchmarking import Benchmarker, free_gpus, why_busy, why_unavailable
from preflight_agent.loop.check_runs import (
    SHORT_INTERVAL_SECONDS,
    CheckRun,
    CheckRunner,
    CheckSchedule,
)
from preflight_agent.loop.fault_snapshots import FaultSnapshots
from preflight_agent.loop.jobs import JobGpus, JobTracker
from preflight_agent.loop.liveness import LivenessTester, PendingTests
from preflight_agent.reporting.backend import Backend, NodeDrain, ServerBackend
from preflight_agent.reporting.central_profile import CentralProfile
from preflight_agent.reporting.client import Client
from preflight_agent.reporting.local_backend import LocalBackend
from preflight_agent.reporting.reporter import Backlog, Reporter
from preflight_agent.reporting.spool import Spool

STOP_SECONDS = 3 * GRACE_SECONDS  # for a benchmark worker to stop
# How long readiness waits for the first receipt, so that a first drain comes before slurmd starts.
FIRST_RECEIPT_SECONDS = 3.0
# After a new failure, checks run often until the server's debounce (10 s by default) is over.
WATCH_FAILURE_SECONDS = 13.0
WATCH_PENDING_SECONDS = 120.0
TRUSTED_JOB_SECONDS = 3600
# A run that the node is drained for must report its hangs before the drain ends.
BETWEEN_JOBS_SECONDS = 0.8 * BENCHMARK_WAIT_SECONDS["benchmark"]

log = logging.getLogger(__name__)


class Agent:
    """Runs the main loop, and holds the state that the loop shares with the hooks."""

    def __init__(
        self,
        settings: Settings,
        inspector: Inspector,
        backend: Backend,
        state_dir: Path | None = None,  # without it, a restart forgets the pending GPU tests
        spool: Spool | None = None,
        central_profile: CentralProfile | None = None,
        snapshots: FaultSnapshots | None = None,
    ) -> None:
        self.settings = settings
        self.snapshots = snapshots
        self.checks = CheckRunner(inspector)
        self.schedule = CheckSchedule(settings.interval)
        self.jobs = JobTracker()
        self.job_gpus = JobGpus(inspector, settings)
        self.pending_tests = PendingTests(state_dir)
        self.benchmarker = Benchmarker(settings, self, on_drain_change=self._report_drain_change)
        self.liveness = LivenessTester(settings, self, on_finish=self.schedule.check_now)
        self.backlog = Backlog(spool or Spool(), backend, settings.interval, central_profile)
        self.reported_failures: frozenset[FindingKey] = frozenset()
        self._inspector = inspector
        self._backend = backend
        self._central_profile = central_profile
        self._reporter = Reporter(backend, self.backlog, self._status)
        self._drain_error = RecurringError("update the node's drain in Slurm")
        self._node_name = ""  # known after the first check run
        self._has_ever_passed = False

    @property
    def receipt(self) -> Receipt | None:
        """The latest receipt, or None once it is too old to rely on."""
        return self._reporter.latest_receipt(self.settings.silent_after)

    @property
    def can_benchmark(self) -> bool:
        return self._backend.grants_slots and self.why_tests_disabled() is None

    def run(self, stop: threading.Event, on_ready: Callable[[], None] = lambda: None) -> None:
        """Run the loop until `stop` is set. Call `on_ready` after the first check run."""

        def wake_on_stop() -> None:
            stop.wait()
            self.schedule.check_now()

        threading.Thread(target=wake_on_stop, daemon=True).start()
        threading.Thread(target=self.backlog.run, args=(stop,), daemon=True).start()
        if self.snapshots:
            threading.Thread(target=self.snapshots.run, args=(stop,), daemon=True).start()
        try:
            timer = threading.Timer(FIRST_RECEIPT_SECONDS, on_ready)
            timer.daemon = True
            self._run_cycle(on_checked=timer.start)
            if not timer.finished.is_set():  # even after a failure: our bug must not delay slurmd
                timer.cancel()
                on_ready()
            while not stop.is_set():
                self.schedule.wait()
                if not stop.is_set():
                    self._run_cycle()
        finally:
            self.stop_tests(STOP_SECONDS)
            self.pending_tests.save()

    def check_and_report(self, on_checked: Callable[[], None] = lambda: None) -> Report:
        """Run all checks, send the report, and update the node's drain. Return the report."""
        run = self.checks.run_all()
        on_checked()
        report, receipt = self.report(run)
        self.sync_drain(report, receipt)
        return report

    def report(self, run: CheckRun) -> tuple[Report, Receipt | None]:
        """Send a full check run. Return the report as it was sent, and the receipt if one came."""
        self._node_name = run.report.node
        run, profile_error = self._confirm_profile(run)
        self.pending_tests.add_resets(run)
        self.pending_tests.update_blocking_pids(run)
        if not self.benchmarker.is_running:
            self.liveness.start_if_due(run)
        self._adjust_schedule(run)
        self.reported_failures = frozenset(run.failures)
        events = self.jobs.unreported_events()
        report = run.report.with_changes(jobs=events or None)
        if profile_error:
            report, receipt = self._reporter.defer(report, profile_error, self._lacks_profile), None
        else:
            report, receipt = self._reporter.send_checks(report)
        if self.snapshots:
            self.snapshots.note(report, receipt)
        if receipt and self._central_profile:
            self._central_profile.refresh(self._node_name, receipt, self._change_profile)
        self.jobs.mark_reported(events)  # they are now with the server or in the spool
        if self.jobs.unreported_events():
            self.schedule.report_jobs_soon()
        return report, receipt

    def sync_drain(self, report: Report, receipt: Receipt | None) -> None:
        """Save the pending tests, and drain or undrain the node if the backend decides so."""
        self.pending_tests.save()
        try:
            self._backend.sync_drain(report, receipt)
            self._drain_error.clear()
        except PreflightError as error:
            self._drain_error.log(error)

    def request_drain(self, run: CheckRun, job_id: str, timeout: float) -> DrainPermission:
        """Ask the backend whether a hook may drain the node for what `run` found."""
        if self._lacks_profile:
            raise PreflightError("the agent has not yet received its profile from the server")
        self._adjust_schedule(run)
        self.reported_failures |= run.failures.keys()
        permission = self._reporter.request_drain(run.report, job_id, timeout)
        if permission.granted:
            self.pending_tests.wait_for_hook()
            self.schedule.check_often(WATCH_FAILURE_SECONDS)
        return permission

    def wants_gap_for_benchmark(self) -> bool:
        """Return whether the node may be drained for a benchmark, if its last job has ended."""
        # An older job's epilog may have been missed, so then it is worth asking the scheduler.
        since, receipt = time.monotonic() - TRUSTED_JOB_SECONDS, self.receipt
        has_job = any(tracked.started_at > since for tracked in self.jobs.running())
        is_due = bool(receipt and receipt.may_drain_for_benchmark)
        return is_due and not has_job and self._may_start_benchmark

    def stop_tests(self, timeout: float) -> None:
        """Stop the benchmark or the liveness test. At most one of them is running."""
        self.benchmarker.stop(timeout)
        self.liveness.stop(timeout)

    # What the benchmarker and the liveness tester call.

    def run_benchmarks(self, cancel: threading.Event) -> Report:
        """Run the benchmarks, and also the liveness test if the server asked for a retest."""
        last_run, only, receipt = self.checks.last_full_run, self.settings.bench_only, self.receipt
        if not only and last_run and not last_run.gpus:
            only = list(CPU_BENCHMARKS)
        gpus = []
        if last_run:
            gpus = [gpu.address for gpu in last_run.gpus if gpu.address not in last_run.leaks]
        inspector = Inspector(None, self._inspector.profile, self._inspector.name)
        request = BenchRequest(only=only, is_retest=bool(receipt and receipt.retest))
        settings = self.settings
        if self.benchmarker.keeps_jobs_waiting and settings.bench_timeout > BETWEEN_JOBS_SECONDS:
            settings = settings.model_copy(update={"bench_timeout": BETWEEN_JOBS_SECONDS})
        with self.checks.worker_vram.using(gpus):
            report = benchmark_node(inspector, settings, request, cancel)
            if not (last_run and gpus and receipt and receipt.retest) or cancel.is_set():
                return report
            # The liveness test may be the one that a drained node has to pass.
            findings = check_gpu_liveness(last_run.facts, gpus, self.settings.bench_python, cancel)
        return report.with_changes(findings=[*report.findings, *findings])

    def send_test_report(self, report: Report) -> None:
        """Log and send the result of a benchmark or a liveness test."""
        for finding in report.findings:
            if finding.status is not Status.SKIP:
                log.info("%s", describe_finding(finding))
        self._reporter.send_test(report)
        if self.snapshots and report.verdict is Status.FAIL:
            self.snapshots.note(report, None)
            self.schedule.check_now()  # its receipt starts the upload

    def why_tests_disabled(self) -> str | None:
        """Return why this agent runs no benchmark or liveness test, or None if it may."""
        if self._inspector.root:
            return "with --root, a test would measure this machine and not the one being checked"
        if not self.settings.bench:
            return "benchmarks are turned off"
        return why_off_or_paused(self.settings.state_dir)

    def why_busy(self) -> str | None:
        """Return why the node is not idle, or None if it is."""
        open_live = partial(open_machine, None, self._inspector.probe_state, quick=True)
        facts = self._inspector.facts or gather_facts(open_live())
        return why_busy(open_live(), facts, self._node_name, self.settings)

    def why_unavailable(self) -> str | None:
        """Return why a running benchmark must stop, or None if it may go on."""
        if self.pending_tests.by_gpu:
            return "a GPU is waiting for a liveness test"
        return why_unavailable(self._node_name, self.settings)

    def free_gpus(self, run: CheckRun) -> set[str]:
        """Return the GPUs that no job is using or has been given."""
        return free_gpus(run, self.jobs, self.job_gpus, self.settings)

    def acquire_slot(self) -> BenchmarkSlot:
        """Request or renew a benchmark slot."""
        return self._backend.acquire_slot(self._node_name)

    def request_slot_after_job(self) -> None:
        """Ask the server to keep the next job off a full node that is due, if no epilog will."""
        receipt, run = self.receipt, self.checks.last_full_run
        is_due = receipt and receipt.scheduler == "kubernetes" and receipt.may_drain_for_benchmark
        if is_due and run and run.gpus and not self.free_gpus(run):
            self._backend.acquire_slot(self._node_name, wait=True)

    def release_slot(self) -> None:
        """Give the benchmark slot back."""
        self._backend.release_slot(self._node_name)

    @property
    def _lacks_profile(self) -> bool:
        return self._central_profile is not None and not self._central_profile.is_known

    @property
    def _may_start_benchmark(self) -> bool:
        return self.can_benchmark and not (self.pending_tests.by_gpu or self.liveness.is_running)

    def _report_drain_change(self) -> None:
        """Report at once, and often until the drain has had time to change. A job is waiting."""
        self.schedule.check_now()
        self.schedule.check_often(ROUTINE_LINGER_SECONDS + SHORT_INTERVAL_SECONDS)

    def _confirm_profile(self, run: CheckRun) -> tuple[CheckRun, PreflightError | None]:
        """Return the run, repeated if it used the wrong profile, and any reason not to send it."""

        def rerun_with(profile: Profile) -> None:
            nonlocal run
            self._inspector.profile = profile
            run = self.checks.run_all()

        try:
            if self._central_profile:
                self._central_profile.confirm(self._node_name, rerun_with)
        except PreflightError as error:
            return run, error
        return run, None

    def _change_profile(self, profile: Profile) -> None:
        self._inspector.profile = profile
        self.schedule.check_now()  # it may correct a profile for which the node is blocked

    def _run_cycle(self, on_checked: Callable[[], None] = lambda: None) -> None:
        try:
            self.check_and_report(on_checked)
            receipt = self.receipt
            if self.benchmarker.is_running or self._may_start_benchmark:
                retest, passed = (receipt.retest, receipt.retests_passed) if receipt else (False, 0)
                self.benchmarker.start_if_due(retest, passed)
        except Exception:
            log.exception("this check run failed; trying again at the next interval")

    def _adjust_schedule(self, run: CheckRun) -> None:
        """Check more often during a boot, after a new failure, and while a test is pending."""
        self._has_ever_passed |= not run.failures
        uptime, grace = run.report.uptime, self.settings.boot_grace
        is_booting = not self._has_ever_passed and uptime is not None and uptime < grace
        pending_seconds = time.monotonic() - self.pending_tests.last_added_at
        if is_booting or run.failures.keys() - self.reported_failures:
            self.schedule.check_often(WATCH_FAILURE_SECONDS)
        elif self.pending_tests.by_gpu and pending_seconds < WATCH_PENDING_SECONDS:
            self.schedule.check_often(SHORT_INTERVAL_SECONDS)

    def _status(self) -> AgentStatus:
        return AgentStatus(
            hold=self.pending_tests.reason,
            hold_pid=self.pending_tests.blocking_pid,
            can_benchmark=self.can_benchmark,
            wants_benchmark_drain=self.benchmarker.wants_drain,
            is_switched_off=why_off(self.settings.state_dir) is not None,
        )


@contextmanager
def open_agent(settings: Settings, root: Path | None, is_daemon: bool = True) -> Iterator[Agent]:
    """Build an agent that reports to the server or, in local mode, decides by itself.

    Without `is_daemon` it is for one health check: no hook will ask it, so it does its own drains.
    """
    if settings.token_source is None and not settings.local:
        raise PreflightError(
            "the agent has no token; set PREFLIGHT_TOKEN to one from "
            "`preflight token create --role agent --nodes LIST`, or use --local for no server"
        )
    open_machine(root)  # rejects a wrong --root now, and not at every check run
    if settings.local and not root:
        profile = load_node_profile(settings)
    else:  # with a server, `CentralProfile` loads the cached copy
        profile = load_profile(settings.profile, root)
    state_dir = settings.state_dir
    inspector = Inspector(root, profile, settings.node, settings.scripts)
    marker = None if is_daemon else state_dir / "not-drained"
    drain = NodeDrain(agent_scheduler_for(settings, is_live=not root), marker)
    if settings.local:
        local, snapshots = LocalBackend(settings, drain), FaultSnapshots(inspector, state_dir)
        yield Agent(settings, inspector, local, state_dir, snapshots=snapshots)
        return
    with closing(Client.of(settings)) as client:
        backend = ServerBackend(settings, client, drain, has_hooks=is_daemon)
        spool = Spool(state_dir / "spool", settings.spool_mib)
        central_profile = None if settings.profile else CentralProfile(client, state_dir, profile)
        if central_profile:
            inspector.profile = central_profile.profile
        snapshots = FaultSnapshots(inspector, state_dir, client)
        yield Agent(settings, inspector, backend, state_dir, spool, central_profile, snapshots)
