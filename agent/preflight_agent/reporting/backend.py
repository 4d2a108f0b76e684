"""The backend, usually the server: takes reports, and has the node drained or undrained."""

import logging
import random
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol
from uuid import UUID

from preflight.model.api import (
    MAX_SLOT_SECONDS,
    BenchmarkSlot,
    DrainPermission,
    DrainPermissionRequest,
    Receipt,
    SlurmNodeState,
)
from preflight.model.errors import PreflightError
from preflight.model.heartbeat import Heartbeat, digest_outline
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.drain_state import REASON_PREFIX, SchedulerNode
from preflight.policy.drains import may_undrain_without_server
from preflight.scheduler.protocol import AgentScheduler, SchedulerError
from preflight_agent.reporting.client import Client, ResponseError

SCHEDULER_SECONDS = 5.0
DRAIN_REQUEST_SECONDS = 5.0  # for the loop's requests, which no job waits for
# A hook that has permission drains its node, and Slurm then acts on its exit code. An undrain in
# between would be undone, with a reason that is not ours.
HOOK_SECONDS = 5.0
MARKER_MAX_AGE_SECONDS = 3600
# A report goes whole this often, to renew the figures in its messages. The range spreads the load.
WHOLE_REPORT_SECONDS = (3600, 7200)

log = logging.getLogger(__name__)


class NodeDrain:
    """Drains and undrains this node in the scheduler, in the cases where the server does not.

    `is_known_clear` remembers that we have no drain to undo, so that a healthy node never calls
    Slurm. A health check, which exits after one run, remembers that in the file `marker`.
    Forgetting then means removing a file, which works on a full disk.
    """

    def __init__(self, scheduler: AgentScheduler, marker: Path | None = None) -> None:
        self._scheduler, self._marker = scheduler.with_timeout(SCHEDULER_SECONDS), marker
        self.is_known_clear, self._hook_deadline = False, 0.0
        with suppress(OSError):
            age = time.time() - marker.stat().st_mtime if marker else -1
            self.is_known_clear = 0 <= age < MARKER_MAX_AGE_SECONDS

    @property
    def awaits_hook(self) -> bool:
        """Whether a hook has drain permission and may not have used it yet."""
        return time.monotonic() < self._hook_deadline

    def expect_hook(self) -> None:
        """Note that a hook is about to drain the node."""
        self._hook_deadline = time.monotonic() + HOOK_SECONDS
        self._set_clear(False)

    def read(self, name: str, timeout: float = SCHEDULER_SECONDS) -> SchedulerNode:
        """Return this node's current status in the scheduler."""
        node = self._scheduler.with_timeout(timeout).nodes([name]).get(name)
        if node is None:
            raise SchedulerError(f"Slurm has no node {name}; set `node` to its NodeName")
        if not (node.is_out_of_service and node.reason.startswith(REASON_PREFIX)):
            self._set_clear(True)
        return node

    def may_drain(self, node: SchedulerNode, reason: str) -> bool:
        """Return whether `reason` may replace the one that the node has."""
        return self._scheduler.may_drain(node, reason)

    def drain(self, node: SchedulerNode, reason: str) -> None:
        """Drain the node, unless that would replace a reason that must stay."""
        if self.may_drain(node, reason):
            self._set_clear(False)
            self._scheduler.drain([node.name], reason)
            log.warning("drained the node: %s", reason)

    def undrain(self, node: SchedulerNode) -> None:
        """Undrain the node, if the drain is ours and no hook is about to drain it."""
        if node.is_ours and not self.awaits_hook:
            self._scheduler.undrain([node.name])
            log.warning("undrained the node; the drain reason was %s", node.reason)
            self._set_clear(True)

    def _set_clear(self, is_clear: bool) -> None:
        self.is_known_clear = is_clear and not self.awaits_hook
        with suppress(OSError):
            if self._marker and self.is_known_clear:
                self._marker.touch()
            elif self._marker:
                self._marker.unlink()


class Backend(Protocol):
    """Takes reports and decides on drains. A method that gets no answer raises PreflightError."""

    name: str  # for log lines
    grants_slots: bool

    def send(self, report: Report, timeout: float) -> Receipt:
        """Deliver a report, and return the node's resulting state."""

    def request_drain(self, report: Report, job_id: str, timeout: float) -> DrainPermission:
        """Ask for drain permission on behalf of a hook, which then drains the node itself."""

    def sync_drain(self, report: Report, receipt: Receipt | None) -> None:
        """Drain or undrain the node as needed, after a full check run has been sent."""

    def acquire_slot(self, node: str, wait: bool = False) -> BenchmarkSlot:
        """Request or renew a benchmark slot. With `wait`, ask for one after the present job."""

    def release_slot(self, node: str) -> None:
        """Give the benchmark slot back."""


class _WholeReport(NamedTuple):
    """The last check run that the server received whole."""

    id: UUID
    outline: str
    renew_at: float


class ServerBackend:
    """Lets the server decide. With no `drain`, it never calls Slurm."""

    name = "the server"
    grants_slots = True

    def __init__(
        self,
        settings: Settings,
        client: Client,
        drain: NodeDrain | None = None,
        has_hooks: bool = True,  # without them, it drains the node as a hook would
    ) -> None:
        self._settings, self._client = settings, client
        self._drain, self._has_hooks = drain, has_hooks
        self._server_reconciles = True  # until it says otherwise, it may undrain nodes itself
        self._last_reply_at = time.monotonic()
        self._last_whole: _WholeReport | None = None

    def send(self, report: Report, timeout: float) -> Receipt:
        outline = digest_outline(report)
        if not (receipt := self._send_heartbeat(report, outline, timeout)):
            receipt = self._client.send(report, timeout)
            if outline and report.seq is not None and not report.backlog:
                renew_at = time.monotonic() + random.uniform(*WHOLE_REPORT_SECONDS)
                self._last_whole = _WholeReport(report.id, outline, renew_at)
        if not report.backlog:
            self._server_reconciles, self._last_reply_at = receipt.reconciles, time.monotonic()
        if receipt.scheduler == "kubernetes":  # there, only the server can end a drain
            self._drain = None
        return receipt

    def request_drain(self, report: Report, job_id: str, timeout: float) -> DrainPermission:
        request = DrainPermissionRequest(report=report, job=job_id or None)
        permission = self._post_request(request, timeout)
        if permission.granted and self._drain:
            self._drain.expect_hook()
        return permission

    def sync_drain(self, report: Report, receipt: Receipt | None) -> None:
        """Send the server this node's status in Slurm, and apply its decision."""
        drain = self._drain
        if drain is None or drain.awaits_hook:
            return
        if receipt is None:
            self._undrain_without_server(drain, report)
            return
        may_drain = not self._has_hooks and bool(receipt.concerns)
        has_nothing_to_undo = drain.is_known_clear and not receipt.drained
        if not may_drain and (receipt.reconciles or has_nothing_to_undo):
            return
        for _ in range(2):  # the second round shows the server what the first has done
            node = drain.read(report.node)
            if not (may_drain or receipt.drained or node.is_ours):
                return
            status = SlurmNodeState(state=node.state, reason=node.reason)
            request = DrainPermissionRequest(
                report=report, slurm=status, is_confirmed=not self._has_hooks
            )
            permission = self._post_request(request, DRAIN_REQUEST_SECONDS)
            # Slurm is read again, since an administrator may have drained the node meanwhile.
            if permission.may_undrain:
                drain.undrain(drain.read(report.node))
            elif permission.granted and drain.may_drain(node, permission.reason):
                drain.drain(drain.read(report.node), permission.reason)
            else:
                return

    def acquire_slot(self, node: str, wait: bool = False) -> BenchmarkSlot:
        seconds = min(2 * self._settings.bench_timeout, MAX_SLOT_SECONDS)
        return self._call_slot_route("PUT", node, params={"seconds": seconds, "wait": wait})

    def release_slot(self, node: str) -> None:
        self._call_slot_route("DELETE", node)

    def _send_heartbeat(
        self, report: Report, outline: str | None, timeout: float
    ) -> Receipt | None:
        """Send a heartbeat in place of a report. Return None if the report has to go whole."""
        last = self._last_whole
        if not last or outline != last.outline or report.jobs or time.monotonic() > last.renew_at:
            return None
        body = Heartbeat.from_report(report, last.id).model_dump_json(exclude_defaults=True)
        try:
            return self._client.ask(Receipt, "POST", "heartbeats", content=body, timeout=timeout)
        except ResponseError as error:
            if error.status >= 500:
                raise
            return None  # the server lacks that report, or is too old to know heartbeats

    def _undrain_without_server(self, drain: NodeDrain, report: Report) -> None:
        """End a `pf:held` drain whose cause is gone, so that a dead server strands no node."""
        seconds_without_reply = time.monotonic() - self._last_reply_at
        if drain.is_known_clear or not may_undrain_without_server(
            report, self._server_reconciles, seconds_without_reply, self._settings
        ):
            return
        if (node := drain.read(report.node)).is_temporarily_drained:
            drain.undrain(node)

    def _post_request(self, request: DrainPermissionRequest, timeout: float) -> DrainPermission:
        path = f"nodes/{request.report.node}/leave"
        body = request.model_dump_json(exclude_none=True)
        permission = self._client.ask(DrainPermission, "POST", path, content=body, timeout=timeout)
        if request.report.agent and request.report.agent.is_switched_off:
            why_not = "Preflight is switched off on this node"
            return permission.with_changes(granted=False, why_not=why_not)
        if permission.granted and not permission.reason.startswith(REASON_PREFIX):
            # We could never undo such a drain.
            raise PreflightError(f"the server's drain reason does not start with {REASON_PREFIX}")
        return permission

    def _call_slot_route(self, method: str, node: str, **options: object) -> BenchmarkSlot:
        """Return the server's answer. Without the server, which limits power use, it is no."""
        try:
            return self._client.ask(BenchmarkSlot, method, f"nodes/{node}/bench-slot", **options)
        except PreflightError as error:
            return BenchmarkSlot(granted=False, why_not=str(error))
