"""Sends reports to the backend, spools those that fail, and resends them when it is back."""

import logging
import random
import threading
import time
from collections.abc import Callable
from uuid import uuid4

from preflight.model.api import DrainPermission, Receipt
from preflight.model.errors import PreflightError
from preflight.model.report import AgentStatus, Report, Status
from preflight_agent.log_once import RecurringError
from preflight_agent.reporting.backend import Backend
from preflight_agent.reporting.central_profile import CentralProfile
from preflight_agent.reporting.client import TIMEOUT_SECONDS, RejectedError, ResponseError
from preflight_agent.reporting.spool import Entry, Priority, Spool

# The gap between two resent reports starts at one interval, so that a whole fleet's backlog only
# doubles the server's load. It then shrinks with each success, and grows with each failure.
GAP_FACTOR_ON_SUCCESS = 0.7
GAP_FACTOR_ON_FAILURE = 4
MIN_GAP_INTERVALS = 1 / 300
MAX_GAP_INTERVALS = 10
MIN_GAP_RESPONSE_TIMES = 5  # a slow server is a busy one, even if it does not say so
# The report itself may cause these: it may carry the node's former name, or trigger a bug.
SUSPECT_STATUSES = (403, 500)
MAX_ATTEMPTS = 5  # that end with one of those

log = logging.getLogger(__name__)


class Reporter:
    """Adds the agent's status to each report, sends it, and remembers the latest receipt."""

    def __init__(
        self, backend: Backend, backlog: "Backlog", get_status: Callable[[], AgentStatus]
    ) -> None:
        self._backend, self._backlog, self._get_status = backend, backlog, get_status
        self._send_error = RecurringError("send the report")
        self._latest: tuple[Receipt | None, float] = (None, 0)  # with its time of arrival
        # The `seq` and `agent` of the newest report that was delivered.
        self._newest_delivered: tuple[int, AgentStatus] = (-1, AgentStatus())

    def latest_receipt(self, max_age: float) -> Receipt | None:
        """Return the latest receipt, unless it is `max_age` seconds old or more."""
        receipt, received_at = self._latest
        return receipt if time.monotonic() - received_at < max_age else None

    def send_checks(self, report: Report) -> tuple[Report, Receipt | None]:
        """Send a check run. Return it as sent, with its receipt, or with None if it was spooled."""
        report = self._with_status(report)
        if receipt := self._send(report):
            self._backlog.resume()
        return report, receipt

    def send_test(self, report: Report) -> None:
        """Send the result of a benchmark or a liveness test."""
        self._send(self._with_status(report))

    def defer(self, report: Report, error: PreflightError, is_provisional: bool) -> Report:
        """Spool a report without trying to send it. Return it as spooled."""
        self._send_error.log(error)
        report = self._with_status(report)
        self._backlog.add(report, error, is_provisional)
        return report

    def request_drain(self, report: Report, job_id: str, timeout: float) -> DrainPermission:
        """Send a hook's recheck, and ask for permission to drain the node for it."""
        report = self._with_status(report)
        newest_seq, newest_status = self._newest_delivered
        if report.agent != newest_status and report.seq is not None and report.seq <= newest_seq:
            # Only a node's newest report can announce a pending test, and another has overtaken it.
            report = report.with_changes(id=uuid4(), seq=newest_seq + 1)
        try:
            permission = self._backend.request_drain(report, job_id, timeout)
        except PreflightError as error:
            self._backlog.add_if_new_failure(report, error)  # the next check run may not see it
            raise
        self._remember(permission, report)
        return permission

    def _with_status(self, report: Report) -> Report:
        return report.with_changes(agent=self._get_status())

    def _send(self, report: Report) -> Receipt | None:
        try:
            receipt = self._backend.send(report, TIMEOUT_SECONDS)
        except PreflightError as error:
            self._send_error.log(error)
            self._backlog.add(report, error)
            return None
        self._send_error.clear()
        self._remember(receipt, report)
        return receipt

    def _remember(self, receipt: Receipt, report: Report) -> None:
        if report.agent and report.seq is not None and report.seq > self._newest_delivered[0]:
            self._newest_delivered = report.seq, report.agent
        previous, self._latest = self._latest[0], (receipt, time.monotonic())
        if previous is None or receipt.state != previous.state:
            state = "; ".join([receipt.state, *receipt.reasons[:3]])
            log.info("%s has this node as %s", self._backend.name, state)


class Backlog:
    """Spools the reports that did not get through, and resends them without flooding the server."""

    def __init__(
        self, spool: Spool, backend: Backend, interval: float, profile: CentralProfile | None = None
    ) -> None:
        self._spool, self._backend, self._profile = spool, backend, profile
        self._interval, self._gap, self._not_before = interval, interval, 0.0
        self._may_send = threading.Event()  # the node's current state has reached the server
        self._is_server_down = True
        self._last_failures: frozenset[object] = frozenset()
        self._stuck: set[Entry] = set()  # finished with, but on a disk that has become read-only
        self._send_error = RecurringError("send the backlog")

    def add(self, report: Report, error: PreflightError, is_provisional: bool = False) -> None:
        """Spool a report that failed with `error`. This waits for the disk."""
        if isinstance(error, RejectedError):
            self._spool.put(report, Priority.REJECTED)
            return
        self._is_server_down = True
        self._gap = max(self._gap, self._interval)
        self._respect_retry_after(error)
        self._spool.put(report, self._prioritize(report), is_provisional)

    def add_if_new_failure(self, report: Report, error: PreflightError) -> None:
        """Spool a hook's report in the background, unless another hook has found the same."""
        if (failures := _failure_keys(report)) - self._last_failures:
            self._last_failures |= failures
            priority = Priority.REJECTED if isinstance(error, RejectedError) else Priority.NEWS
            threading.Thread(target=self._spool.put, args=(report, priority), daemon=True).start()

    def resume(self) -> None:
        """Allow resending, now that the server has received the node's current state."""
        self._is_server_down, self._last_failures = False, frozenset()
        self._may_send.set()

    def run(self, stop: threading.Event) -> None:
        """Resend the backlog after each `resume`, until `stop` is set. Run it in its own thread."""
        while not stop.is_set():
            if not self._may_send.wait(self._interval):
                continue
            try:
                self.send(lambda: not stop.wait(self.next_delay()))
            except Exception:
                if not stop.is_set():
                    log.exception("sending the backlog failed; trying again after the next report")
            self._may_send.clear()

    def next_delay(self) -> float:
        """Return how many seconds to wait before resending the next report."""
        return max(self._not_before - time.monotonic(), 0) + self._gap * random.uniform(0.5, 1.5)

    def send(self, should_continue: Callable[[], bool]) -> None:
        """Resend reports, oldest first, until one fails. `should_continue` precedes each."""
        waiting = [entry for entry in self._spool.waiting() if entry not in self._stuck]
        for entry in waiting:
            # `should_continue` may sleep, and the server may go down meanwhile.
            if self._is_server_down or not should_continue() or self._is_server_down:
                return
            if not self._resend(entry):
                return
        if waiting:
            self._send_error.clear()
            log.info("the backlog has been sent")

    def _resend(self, entry: Entry) -> bool:
        """Send one report, and return whether to go on. Its receipt is stale, and is ignored."""
        report = self._spool.read(entry)
        start = time.monotonic()
        if report:
            if entry.is_provisional and self._profile and self._profile.exists():
                # The profile may allow what these call a failure. The rest is still true.
                report = report.with_changes(findings=[])
            try:
                self._backend.send(report.with_changes(backlog=True), TIMEOUT_SECONDS)
            except PreflightError as error:
                return self._handle_error(entry, error)
            if not self._spool.remove(entry):
                self._stuck.add(entry)
        elapsed = time.monotonic() - start
        min_gap = max(self._interval * MIN_GAP_INTERVALS, elapsed * MIN_GAP_RESPONSE_TIMES)
        self._set_gap(max(self._gap * GAP_FACTOR_ON_SUCCESS, min_gap))
        return True

    def _handle_error(self, entry: Entry, error: PreflightError) -> bool:
        """Give up on the report, or else back off. Return whether to go on with the next."""
        is_suspect = isinstance(error, ResponseError) and error.status in SUSPECT_STATUSES
        attempts = entry.failed_attempts + 1
        if isinstance(error, RejectedError) or (is_suspect and attempts >= MAX_ATTEMPTS):
            log.error("giving up on report %s: %s", entry.id, error)
            if not self._spool.update(entry, priority=Priority.REJECTED):  # kept for inspection
                self._stuck.add(entry)
            return True
        if is_suspect and not self._spool.update(entry, failed_attempts=attempts):
            self._stuck.add(entry)  # it would never reach the limit, so skip it until a restart
        self._send_error.log(error)
        self._set_gap(max(self._gap * GAP_FACTOR_ON_FAILURE, self._interval))
        self._respect_retry_after(error)
        return False

    def _set_gap(self, seconds: float) -> None:
        self._gap = min(seconds, MAX_GAP_INTERVALS * self._interval)

    def _respect_retry_after(self, error: PreflightError) -> None:
        if isinstance(error, ResponseError):
            self._not_before = max(self._not_before, time.monotonic() + error.retry_after)

    def _prioritize(self, report: Report) -> Priority:
        """Return a report's priority, and remember its failures for comparison with the next."""
        is_benchmark = any(finding.area == "bench" for finding in report.findings)
        if report.measurements or report.checksums or is_benchmark:
            return Priority.NEWS
        previous, self._last_failures = self._last_failures, _failure_keys(report)
        if report.jobs or self._last_failures - previous:
            return Priority.NEWS
        return Priority.REPEATED_FAILURE if report.verdict is Status.FAIL else Priority.ROUTINE


def _failure_keys(report: Report) -> frozenset[object]:
    failures = (f for f in report.findings if f.status is Status.FAIL or f.event)
    return frozenset((finding.check, finding.component, finding.event) for finding in failures)
