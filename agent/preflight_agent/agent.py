"""The agent's loop, and what its parts know of each other."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from preflight.bench.liveness import try_gpus
from preflight.bench.plan import Request
from preflight.bench.suite import bench_node
from preflight.bench.worker.pipes import GRACE_SECONDS
from preflight.checks.facts import gather_facts
from preflight.checks.runner import Inspector
from preflight.machine import Machine, open_machine
from preflight.model.api import Leave, Receipt
from preflight.model.errors import PreflightError
from preflight.model.problems import describe
from preflight.model.profile import Profile
from preflight.model.report import AgentStatus, Report, Status
from preflight.model.settings import Settings
from preflight.policy.latched_faults import Part
from preflight_agent import check_runs
from preflight_agent.benchmarking import Benchmarker
from preflight_agent.central_profile import CentralProfile
from preflight_agent.check_runs import Look, Lookout
from preflight_agent.decider import Decider
from preflight_agent.idle import free_gpus, why_busy, why_claimed, why_forbidden
from preflight_agent.job_gpus import GpuNumbers
from preflight_agent.jobs import Jobs
from preflight_agent.liveness import Liveness
from preflight_agent.log_once import Trouble
from preflight_agent.pending_gpu_test import Hold
from preflight_agent.reporter import Backlog, Reporter
from preflight_agent.spool import Spool
from preflight_agent.switches import why_off

STOP_SECONDS = 3 * GRACE_SECONDS
FIRST_ANSWER_SECONDS = 3.0  # that readiness waits for, so that a first drain precedes slurmd

log = logging.getLogger(__name__)


class Agent:
    """It keeps a hold in the folder `memory`, if it is given one."""

    def __init__(
        self,
        settings: Settings,
        inspector: Inspector,
        decider: Decider,
        memory: Path | None = None,
        spool: Spool | None = None,
        central: CentralProfile | None = None,
    ) -> None:
        self.settings, self._inspector, self._decider = settings, inspector, decider
        self.lookout, self.hold, self.jobs = Lookout(inspector), Hold(memory), Jobs()
        self.gpu_numbers = GpuNumbers(inspector, settings)
        self.pace = check_runs.Pace(settings.interval)
        self.benchmarker = Benchmarker(settings, self)
        self.liveness = Liveness(settings, self, on_end=self.pace.look_now)
        self.told_failures: frozenset[Part] = frozenset()
        self._name = ""  # known from the first pass on
        self._has_passed = False
        self.backlog = Backlog(spool or Spool(), decider, settings.interval)
        self._central = central
        if central:
            self.backlog.has_profile = central.exists
        self._reporter = Reporter(decider, self.backlog, self._status)
        self._tending = Trouble("see to the drain in Slurm")

    @property
    def word(self) -> Receipt | None:
        """The decider's last, until it is too old to go by."""
        return self._reporter.word_within(self.settings.silent_after)

    @property
    def can_benchmark(self) -> bool:
        return self._decider.gives_slots and self.why_no_test() is None

    def run(self, stop: threading.Event, on_ready: Callable[[], None] = lambda: None) -> None:
        def wake_to_stop() -> None:
            stop.wait()
            self.pace.look_now()

        threading.Thread(target=wake_to_stop, daemon=True).start()
        threading.Thread(target=self.backlog.run, args=(stop,), daemon=True).start()
        try:
            self._first_cycle(on_ready)
            while not stop.is_set():
                self.pace.wait()
                if not stop.is_set():
                    self._cycle()
        finally:
            self.stop_work(STOP_SECONDS)
            self.hold.save()

    def check_and_report(self, on_look: Callable[[], None] = lambda: None) -> Report:
        look = self.lookout.full_pass()
        on_look()
        report, word = self.report(look)
        self.tend(report, word)
        return report

    def report(self, look: Look) -> tuple[Report, Receipt | None]:
        """Of a full pass: the report as it was sent, and the answer if one came."""
        self._name = look.report.node
        look, obstacle = self._by_its_profile(look)
        self.hold.notice_resets(look)
        if not self.benchmarker.is_running:
            self.liveness.advance(look)
        self._set_pace(look)
        self.told_failures, events = frozenset(look.failures), self.jobs.untold()
        with_jobs = look.report.model_copy(update={"jobs": events or None})
        if obstacle:
            report, word = self._reporter.hold_back(with_jobs, obstacle, self._lacks_profile), None
        else:
            report, word = self._reporter.send_checks(with_jobs)
        if word and self._central:
            self._central.follow(self._name, word, self._change_profile)
        self.jobs.acknowledge(events)  # the server has them, or else the backlog
        if self.jobs.untold():
            self.pace.tell_of_jobs()
        return report, word

    def tend(self, report: Report, word: Receipt | None) -> None:
        self.hold.save()
        try:
            self._decider.tend(report, word)
        except PreflightError as error:
            self._tending.began(error)
        else:
            self._tending.ended()

    def ask_leave(self, look: Look, job: str, timeout: float) -> Leave:
        if self._lacks_profile:
            raise PreflightError("the agent has yet to hear from the server what its profile is")
        self._set_pace(look)
        self.told_failures |= look.failures.keys()
        leave = self._reporter.ask_leave(look.report, job, timeout)
        if leave.granted:
            self.hold.prolong()
            self.pace.hurry(check_runs.AFTER_FAILURE_SECONDS)
        return leave

    def stop_work(self, timeout: float) -> None:
        """At most one of the two is running."""
        self.benchmarker.make_way(timeout)
        self.liveness.make_way(timeout)

    def make_way(self, timeout: float) -> None:
        """For a pause or the kill switch, of which the server should hear at once."""
        self.stop_work(timeout)
        self.pace.look_now()

    def bench(self, cancel: threading.Event) -> Report:
        ours, only, last = self._inspector, self.settings.bench_only, self.lookout.last_pass
        if not only and last and not last.gpus:
            # Each figure is another chance to be blocked, and a CPU node's memory is often shared.
            only = ["allreduce", "rdma"]
        gpus = [gpu.address for gpu in last.gpus if gpu.address not in last.clutter] if last else []
        fresh, word = Inspector(None, ours.profile, ours.name), self.word
        with self.lookout.leftovers.working_on(gpus):
            report = bench_node(fresh, self.settings, Request(only=only), cancel)
            if not (last and gpus and word and word.retest) or cancel.is_set():
                return report
            # It may be the test that a drained node owes passes of.
            tried = try_gpus(last.facts, gpus, self.settings.bench_python, cancel)
        return report.model_copy(update={"findings": [*report.findings, *tried]})

    def why_no_test(self) -> str | None:
        if self._inspector.root:
            return "under --root, a result would be another machine's"
        if not self.settings.bench:
            return "benchmarks are turned off"
        return why_forbidden(self.settings)

    def free_gpus(self, look: Look) -> set[str]:
        return free_gpus(look, self.jobs, self.gpu_numbers, self.settings)

    def why_busy(self) -> str | None:
        facts = self._inspector.facts or gather_facts(self._quick_machine())
        return why_busy(self._quick_machine(), facts, self._name, self.settings)

    def why_claimed(self) -> str | None:
        if self.hold.causes:
            return "the node is held for a liveness test"
        return why_claimed(self._name, self.settings)

    def take_slot(self) -> bool:
        return self._decider.take_slot(self._name)

    def give_back_slot(self) -> None:
        self._decider.give_back_slot(self._name)

    def deliver(self, report: Report) -> None:
        for finding in report.findings:
            if finding.status is not Status.SKIP:
                log.info("%s", describe(finding))
        self._reporter.send_test(report)

    @property
    def _lacks_profile(self) -> bool:
        return self._central is not None and not self._central.is_known

    def _by_its_profile(self, look: Look) -> tuple[Look, PreflightError | None]:
        """The look, taken again if its profile was wrong, and why it cannot be sent now."""

        def look_again(profile: Profile) -> None:
            self.lookout.go_by(profile)
            looks.append(self.lookout.full_pass())

        looks = [look]
        try:
            if self._central:
                self._central.confirm(self._name, look_again)
        except PreflightError as error:
            return looks[-1], error
        return looks[-1], None

    def _change_profile(self, profile: Profile) -> None:
        self.lookout.go_by(profile)
        self.pace.look_now()  # if it mends a wrong one, nodes are waiting for that

    def _first_cycle(self, on_ready: Callable[[], None]) -> None:
        """Ready even if the pass fails: a bug of ours must not keep slurmd from starting."""
        timer = threading.Timer(FIRST_ANSWER_SECONDS, on_ready)
        timer.daemon = True
        self._cycle(on_look=timer.start)
        if not timer.finished.is_set():
            timer.cancel()
            on_ready()

    def _cycle(self, on_look: Callable[[], None] = lambda: None) -> None:
        try:
            self.check_and_report(on_look)
            word, is_held = self.word, bool(self.hold.causes) or self.liveness.is_running
            if self.benchmarker.is_running or (self.can_benchmark and not is_held):
                retest, passed = (word.retest, word.retests_passed) if word else (False, 0)
                self.benchmarker.start_if_due(retest, passed)
        except Exception:
            log.exception("this pass failed; trying again at the next")

    def _set_pace(self, look: Look) -> None:
        self._has_passed |= not look.failures
        uptime = look.report.uptime
        is_booting = (
            not self._has_passed and uptime is not None and uptime < self.settings.boot_grace
        )
        if is_booting or look.failures.keys() - self.told_failures:
            self.pace.hurry(check_runs.AFTER_FAILURE_SECONDS)
        elif (
            self.hold.causes
            and time.monotonic() - self.hold.began_at < check_runs.WHILE_HELD_SECONDS
        ):
            self.pace.hurry(check_runs.HURRIED_SECONDS)

    def _status(self) -> AgentStatus:
        return AgentStatus(
            hold=self.hold.reason,
            can_benchmark=self.can_benchmark,
            is_switched_off=why_off(self.settings.state_dir) is not None,
        )

    def _quick_machine(self) -> Machine:
        return open_machine(None, self._inspector.memory, quick=True)
