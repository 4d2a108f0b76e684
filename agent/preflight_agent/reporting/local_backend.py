"""The backend for local mode, in which the node decides by itself, with no server.

It applies the server's policy, but with no drain budget. There is no `preflight release` either, so
resuming the node in Slurm counts as a forced release.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import Field

from preflight.model.api import BenchmarkSlot, DrainCause, DrainPermission, Receipt
from preflight.model.base_record import Record
from preflight.model.problems import Problem
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.drain_state import (
    Drain,
    DrainState,
    RequiredPasses,
    SchedulerNode,
    drain_reason,
)
from preflight.policy.drains import DrainDecision, NodeInScheduler, decide
from preflight.policy.node_evidence import (
    Evidence,
    accept_missing_parts,
    apply_report,
    force_release,
)
from preflight.policy.part_tracking import list_devices
from preflight.policy.problems import Assessment, assess
from preflight.policy.recovery import passed_tests, update_counts
from preflight.policy.verdict import build_verdict
from preflight.scheduler.protocol import SchedulerError
from preflight_agent.reporting.backend import NodeDrain
from preflight_agent.state_file import StateFile

NO_BUDGET_WARNING = (
    "NO DRAIN BUDGET: with no server, each node decides alone, so a fault or a wrong profile "
    "that all nodes share drains all of them"
)

log = logging.getLogger(__name__)


class _FirstReleaseDrain(Record):
    """The drain state as release 0.1.0 stored it."""

    fault: DrainCause | None = None
    is_in_slurm: bool = False
    passes: int = 0
    returned_at: float | None = None
    relapses: int = 0

    def migrate(self, now: float, settings: Settings) -> DrainState:
        """Convert it to the present drain state."""
        probation_until = self.returned_at + settings.probation if self.returned_at else 0
        state = DrainState(probation_until=probation_until, relapses=self.relapses)
        if (fault := self.fault) is None:
            return state
        cause = Problem(code="blocked", check=fault.check, severity="blocked", message=fault.why)
        drain = Drain(
            kind="fault",
            check=fault.check,
            component=fault.component,
            reason=drain_reason(cause),
            since=now,
            is_in_slurm=self.is_in_slurm,
            required=(RequiredPasses(tests=fault.tests, passes=self.passes),),
        )
        return state.with_changes(drain=drain)


class LocalState(Record):
    """The contents of `local.json`. Only release 0.1.0 wrote `case`."""

    evidence: Evidence = Evidence()
    drain_state: DrainState = DrainState()
    case: _FirstReleaseDrain | None = Field(None, exclude=True)


class LocalBackend:
    """Decides on this node's drain from its own reports, and keeps its state in `local.json`."""

    name = "the local policy"
    # Nothing would limit how many nodes draw full power, and there are no peers to compare with.
    grants_slots = False

    def __init__(
        self, settings: Settings, drain: NodeDrain, clock: Callable[[], float] = time.time
    ) -> None:
        self._settings = settings.model_copy(update={"local": True})
        self._drain, self._clock = drain, clock
        self._file = StateFile(settings.state_dir, "local.json", LocalState())
        self._lock = threading.RLock()
        saved = self._file.load()
        self._evidence = saved.evidence
        self._state = saved.case.migrate(clock(), settings) if saved.case else saved.drain_state
        self._last_saved = self._durable_state()

    def send(self, report: Report, timeout: float = 0) -> Receipt:
        settings = self._settings
        with self._lock:
            now = self._clock()
            self._evidence, news = apply_report(self._evidence, report, now, settings.silent_after)
            assessment, passed = self._assess(), passed_tests(report, news)
            self._state = update_counts(self._state, assessment, passed, now, settings)
            verdict = build_verdict(assessment, self._state, now, settings).brief()
        return Receipt(
            state=verdict.state,
            admit=verdict.admits(unknown=True),
            reasons=verdict.reasons,
            simulated=report.simulated,
            id=report.id,
            mode=settings.mode_of(report.node),
            retest=False,
            concerns=list(map(DrainCause.from_problem, assessment.causes)),
        )

    def request_drain(self, report: Report, job_id: str, timeout: float) -> DrainPermission:
        if self._is_drained_for_fault:  # a job has come, so it may have just been resumed
            with suppress(SchedulerError):
                self._release_if_resumed(self._drain.read(report.node, 0.7 * timeout))
        receipt = self.send(report)
        decision = self._decide(report.node, "unread", is_confirmed=True)
        if decision.is_granted:
            self._drain.expect_hook()
        return decision.reply(receipt)

    def sync_drain(self, report: Report, receipt: Receipt | None) -> None:
        try:
            self._update_scheduler(report.node)
        finally:
            with self._lock:
                durable_state = self._durable_state()
                state = LocalState(evidence=self._evidence, drain_state=self._state)
            if durable_state != self._last_saved and self._file.save(state):
                self._last_saved = durable_state

    def acquire_slot(self, node: str, wait: bool = False) -> BenchmarkSlot:
        return BenchmarkSlot(granted=False)

    def release_slot(self, node: str) -> None:
        pass

    def _update_scheduler(self, name: str) -> None:
        if self._drain.awaits_hook:
            return
        is_clear = self._drain.is_known_clear and not self._state.drain
        if is_clear and not self._decide(name, "unread", keep_drain=False).is_granted:
            return  # a healthy node never calls Slurm
        node = self._drain.read(name)
        self._release_if_resumed(node)
        decision = self._decide(name, node)
        if decision.order == "drain":
            self._drain.drain(node, decision.reason)
        elif decision.order == "undrain":
            self._drain.undrain(node)
        if decision.order:
            self._decide(name, self._drain.read(name))  # to record that it was done

    def _decide(
        self, name: str, node: NodeInScheduler, is_confirmed: bool = False, keep_drain: bool = True
    ) -> DrainDecision:
        """Apply the drain policy. Without `keep_drain`, a new drain is only previewed."""
        with self._lock:
            # Only a check run shows that a failure has lasted, so time counts up to the last.
            now = self._evidence.heard_at or self._clock()
            assessment, state, settings = self._assess(), self._state, self._settings
            decision = decide(
                name, assessment, state, node, None, settings, now, is_confirmed=is_confirmed
            )
            if keep_drain or not decision.is_granted:
                self._state = decision.state
                for kind, message in decision.log:
                    if kind not in ("drained", "returned"):  # `NodeDrain` logs those
                        log.warning("%s for %s", kind, message)
            return decision

    def _assess(self) -> Assessment:
        return assess(self._evidence, [], self._evidence.heard_at, self._clock(), self._settings)

    @property
    def _is_drained_for_fault(self) -> bool:
        drain = self._state.drain
        return drain is not None and drain.is_in_slurm and not drain.is_temporary

    def _release_if_resumed(self, node: SchedulerNode) -> None:
        """Clear the node's faults if an operator has resumed it in Slurm."""
        with self._lock:
            if self._is_drained_for_fault and not node.is_out_of_service:
                log.warning("an operator has resumed the node in Slurm, which clears its faults")
                self._evidence = force_release(accept_missing_parts(self._evidence))
                self._state = DrainState()

    def _durable_state(self) -> object:
        """Return what is worth a disk write. Times and readings change at every check run."""
        evidence = self._evidence
        part_count = len(list_devices(evidence.inventory))
        return evidence.events, evidence.order.boot_id, evidence.booted_at, part_count, self._state
