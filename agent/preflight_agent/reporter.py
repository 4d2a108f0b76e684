"""All that the agent says to whoever decides, and their last word."""

import logging
import random
import threading
import time
from collections.abc import Callable
from uuid import uuid4

from preflight.model.api import Leave, Receipt
from preflight.model.errors import PreflightError
from preflight.model.report import AgentStatus, Report, Status
from preflight_agent.decider import Decider
from preflight_agent.log_once import Trouble
from preflight_agent.server_client import TIMEOUT_SECONDS, AnswerError, RefusedError
from preflight_agent.spool import Entry, Spool, Worth

# MERGED: Keeps what the server missed, and sends it when the server is back, gently.


# The gap between two reports starts at one interval, so a fleet's return only doubles its load.
SPEEDING_UP, SLOWING_DOWN = 0.7, 4
LONGEST_GAP_INTERVALS = 10
SHORTEST_GAP_INTERVALS = 1 / 300
GAP_PER_ANSWER_TIME = 5  # a server that is slow is busy, even if it does not say so
MOST_STRIKES = 5
ITS_OWN_FAULT = (403, 500)  # perhaps: it has the node's former name, or it meets a bug

log = logging.getLogger(__name__)


class Backlog:
    def __init__(self, spool: Spool, decider: Decider, interval: float) -> None:
        self._spool, self._decider, self._interval = spool, decider, interval
        self.has_profile: Callable[[], bool] = lambda: False  # a central one
        self._gap, self._not_before = interval, 0.0
        self._is_heard = threading.Event()  # the node's current state has reached the server
        self._is_away = True
        self._last_failures: frozenset[object] = frozenset()
        self._stuck: set[Entry] = set()  # done with, but on a disk that has turned read-only
        self._trouble = Trouble("send the backlog")

    def keep(self, report: Report, cause: PreflightError, is_provisional: bool = False) -> None:
        """A report that did not get through. It waits for the disk."""
        if isinstance(cause, RefusedError):
            self._spool.put(report, Worth.REJECTED)
            return
        self._is_away, self._gap = True, max(self._gap, self._interval)
        self._heed(cause)
        self._spool.put(report, self._worth_of(report), is_provisional)

    def keep_if_news(self, report: Report, cause: PreflightError) -> None:
        """For a hook, which must not wait. An array job's many hooks all find the same."""
        if (failures := _failures_in(report)) - self._last_failures:
            self._last_failures |= failures
            worth = Worth.REJECTED if isinstance(cause, RefusedError) else Worth.NEWS
            threading.Thread(target=self._spool.put, args=(report, worth), daemon=True).start()

    def may_follow(self) -> None:
        """The server has just taken the node's current state."""
        self._is_away, self._last_failures = False, frozenset()
        self._is_heard.set()

    def run(self, stop: threading.Event) -> None:
        """For a thread of its own."""
        while not stop.is_set():
            if not self._is_heard.wait(self._interval):
                continue
            try:
                self.send(lambda: not stop.wait(self.pause()))
            except Exception:
                if not stop.is_set():
                    log.exception("sending the backlog failed; trying again after the next report")
            self._is_heard.clear()

    def pause(self) -> float:
        """Before the next report."""
        return max(self._not_before - time.monotonic(), 0) + self._gap * random.uniform(0.5, 1.5)

    def send(self, may_go_on: Callable[[], bool]) -> None:
        """Oldest first, until one fails. `may_go_on` is asked before each, and may wait."""
        waiting = [entry for entry in self._spool.waiting() if entry not in self._stuck]
        for entry in waiting:
            if self._is_away or not may_go_on() or self._is_away:
                return
            if not self._hand_over(entry):
                return
        if waiting:
            self._trouble.ended()
            log.info("the backlog is sent")

    def _hand_over(self, entry: Entry) -> bool:
        """Whether the next may follow. The receipt is old news, and nobody is told of it."""
        report, began = self._as_backlog(entry), time.monotonic()
        try:
            if report:
                self._decider.send(report, TIMEOUT_SECONDS)
        except PreflightError as error:
            return self._deal_with(entry, error)
        if report and not self._spool.remove(entry):
            self._stuck.add(entry)
        took = time.monotonic() - began
        shortest = max(self._interval * SHORTEST_GAP_INTERVALS, took * GAP_PER_ANSWER_TIME)
        self._set_gap(max(self._gap * SPEEDING_UP, shortest))
        return True

    def _as_backlog(self, entry: Entry) -> Report | None:
        if (report := self._spool.read(entry)) is None:
            return None
        changes: dict[str, object] = {"backlog": True}
        if entry.is_provisional and self.has_profile():
            # The profile may allow what they call a failure. The rest of the report is still true.
            changes["findings"] = []
        return report.model_copy(update=changes)

    def _deal_with(self, entry: Entry, error: PreflightError) -> bool:
        is_suspect = isinstance(error, AnswerError) and error.status in ITS_OWN_FAULT
        if isinstance(error, RefusedError) or (is_suspect and entry.strikes + 1 >= MOST_STRIKES):
            log.error("setting report %s aside: %s", entry.id, error)
            if not self._spool.set_aside(entry):
                self._stuck.add(entry)
            return True
        if is_suspect and not self._spool.strike(entry):
            self._stuck.add(entry)  # its strikes would never add up, so it waits for a restart
        self._trouble.began(error)
        self._set_gap(max(self._gap * SLOWING_DOWN, self._interval))
        self._heed(error)
        return False

    def _set_gap(self, seconds: float) -> None:
        self._gap = min(seconds, LONGEST_GAP_INTERVALS * self._interval)

    def _heed(self, error: PreflightError) -> None:
        if isinstance(error, AnswerError):
            self._not_before = max(self._not_before, time.monotonic() + error.retry_after)

    def _worth_of(self, report: Report) -> Worth:
        if report.measurements or report.checksums or _is_benchmark(report):
            return Worth.NEWS
        before, self._last_failures = self._last_failures, _failures_in(report)
        if report.jobs or self._last_failures - before:
            return Worth.NEWS
        return Worth.REPEATED_FAILURE if report.verdict is Status.FAIL else Worth.ROUTINE


def _is_benchmark(report: Report) -> bool:
    return any(finding.area == "bench" for finding in report.findings)


def _failures_in(report: Report) -> frozenset[object]:
    return frozenset(
        (finding.check, finding.component, finding.event)
        for finding in report.findings
        if finding.status is Status.FAIL or finding.event
    )


class Reporter:
    def __init__(
        self, decider: Decider, backlog: Backlog, status: Callable[[], AgentStatus]
    ) -> None:
        self._decider, self._status, self._trouble = decider, status, Trouble("report")
        self._word: tuple[Receipt, float] | None = None  # and when it came
        self._newest: tuple[int, str | None] = (-1, None)  # the last report heard: its seq and hold
        self._backlog = backlog

    def word_within(self, seconds: float) -> Receipt | None:
        said = self._word
        return said[0] if said and time.monotonic() - said[1] < seconds else None

    def send_checks(self, report: Report) -> tuple[Report, Receipt | None]:
        """The report as it was sent, and the answer. With none, the report is in the backlog."""
        report = self._with_status(report)
        if word := self._send(report):
            self._backlog.may_follow()
        return report, word

    def hold_back(self, report: Report, cause: PreflightError, is_provisional: bool) -> Report:
        """Straight to the backlog."""
        self._trouble.began(cause)
        self._backlog.keep(report := self._with_status(report), cause, is_provisional)
        return report

    def send_test(self, report: Report) -> None:
        self._send(self._with_status(report))

    def ask_leave(self, report: Report, job: str, timeout: float) -> Leave:
        report, (seq, told_hold) = self._with_status(report), self._newest
        is_news = report.agent is not None and report.agent.hold != told_hold
        if is_news and report.seq is not None and report.seq <= seq:
            # Only a node's newest report can say that it is held, and another has got in ahead.
            report = report.model_copy(update={"id": uuid4(), "seq": seq + 1})
        try:
            leave = self._decider.ask_leave(report, job, timeout)
        except PreflightError as error:
            self._backlog.keep_if_news(report, error)  # the next pass may no longer see it
            raise
        self._hear(leave, report)
        return leave

    def _with_status(self, report: Report) -> Report:
        return report.model_copy(update={"agent": self._status()})

    def _send(self, report: Report) -> Receipt | None:
        try:
            word = self._decider.send(report, TIMEOUT_SECONDS)
        except PreflightError as error:
            self._trouble.began(error)
            self._backlog.keep(report, error)
            return None
        self._trouble.ended()
        self._hear(word, report)
        return word

    def _hear(self, word: Receipt, report: Report) -> None:
        if report.agent and report.seq is not None and report.seq > self._newest[0]:
            self._newest = report.seq, report.agent.hold
        before, self._word = self._word, (word, time.monotonic())
        if before is None or word.state != before[0].state:
            state = "; ".join([word.state, *word.reasons[:3]])
            log.info("%s has this node as %s", self._decider.name, state)
