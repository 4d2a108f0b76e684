"""What is currently known about a node, and how a report or an operator changes that.

Passing findings make up most of a report, and decide no state. So the evidence only names the
reports that hold them, and stays small enough to read and write at every report.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import islice
from typing import Any
from uuid import UUID

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.operator_overrides import Overrides
from preflight.model.report import (
    PROBLEM_STATUSES,
    UNFINISHED,
    AgentStatus,
    Finding,
    Inventory,
    Report,
    Status,
    checks_by_status,
)
from preflight.policy.benchmark_hangs import BenchmarkAttempts, count_unfinished, reset_finished
from preflight.policy.fabric_faults import FabricFault
from preflight.policy.latched_faults import (
    KEPT_LATCHED,
    LatchedFaults,
    finding_key,
    forget_ended_events,
    is_event,
    latch_events,
    load_tests_on_cpus,
    move_events,
    unlatch_all,
    unlatch_tested,
)
from preflight.policy.part_tracking import (
    GPU_MISSING,
    NIC_MISSING,
    NO_PARTS,
    PartChanges,
    compare_parts,
    list_devices,
    removal_moves,
)

CHECKSUMS = "(checksums)"  # the name of a report's checksums, where they are listed with metrics

# These limits keep a node from making its record grow without end.
KEPT_LAST_PASSES = 16
KEPT_CHECKS = 1000
KEPT_CONDITIONS = 2000
KEPT_SUBJECTS = 4000
KEPT_BOOTS = 16

# A late report from before a reboot arrives at once or not at all. An old boot that still reports
# after this long is a second machine.
LATE_WINDOW_SECONDS = 120


class Recency(Enum):
    """How a report compares with those that arrived before it."""

    NEWEST = auto()
    OVERTAKEN = auto()  # it is from the current boot, but a later report arrived first
    OBSOLETE = auto()  # it is from a boot that has ended


class Boot(Record):
    """One boot of a node, and its latest report."""

    id: str
    machine_id: str | None = None
    seq: int = -1
    heard_at: float = 0  # when that report arrived
    stirred_at: float | None = None  # when it first reported after another boot had replaced it


class BootHistory(Record):
    """The latest boots under one node's name. They order its reports, as its clock cannot."""

    boots: tuple[Boot, ...] = ()  # the current one last
    contested_at: float | None = None  # when two machines were last seen to use this name

    @property
    def boot_id(self) -> str | None:
        """The id of the current boot."""
        return self.boots[-1].id if self.boots else None


class LastPasses(Record):
    """The checks whose latest pass or skip is in one report."""

    report: UUID
    passed: frozenset[str] = frozenset()  # for at least one part
    skipped: frozenset[str] = frozenset()


class Evidence(Record):
    """What a node's reports and its operators have established so far."""

    node: str = Field("", exclude=True)  # it is stored under this name
    # The latest finding of each check and part, if it was a problem. Events are kept apart.
    conditions: tuple[Finding, ...] = ()
    sightings: tuple[LastPasses, ...] = ()  # which reports hold the other findings
    events: LatchedFaults = LatchedFaults()
    fabric_faults: tuple[FabricFault, ...] = ()
    attempts: dict[str, BenchmarkAttempts] = Field(default_factory=dict)  # by benchmark's check id
    order: BootHistory = BootHistory()
    overrides: Overrides = Overrides()
    agent: AgentStatus = AgentStatus()
    agent_heard_at: float = 0  # when a report last came from a resident agent
    booted_at: float | None = None  # set from a boot until the node's checks first pass
    # For each check and metric, the sequence number of its newest report in this boot.
    covered: dict[str, int] = Field(default_factory=dict)
    heard_at: float | None = None  # when the newest report arrived
    measured: bool = False  # whether the node has ever reported a benchmark result
    inventory: Inventory | None = None
    missing: Inventory = NO_PARTS  # the GPUs and NICs that it had, and no longer lists
    simulated: bool = False
    # Some of this came with a token that is not the node's own, so another node may have sent it.
    has_shared_reports: bool = False

    @property
    def findings(self) -> list[Finding]:
        """The findings that are problems, worst first."""
        latched = (entry.finding for entry in self.events.latched)
        fabric = (fault.finding for fault in self.fabric_faults)
        return sorted((*latched, *self.conditions, *fabric), key=lambda f: f.status.rank)

    @property
    def has_simulated_results(self) -> bool:
        """Whether the node's reports, or a fabric run that blamed it, were simulated."""
        return self.simulated or any(fault.trial.simulated for fault in self.fabric_faults)

    def predates_boot(self, check: str) -> bool:
        """Return whether the node has rebooted, and has not run this check since."""
        return len(self.order.boots) > 1 and check not in self.covered

    def is_history_only(self, report: Report) -> bool:
        """Return whether a report must change nothing: it is imported, or simulates a real node."""
        is_real = self.heard_at is not None and not self.simulated
        return report.imported or (report.simulated and is_real)


def apply_report(
    evidence: Evidence, report: Report, now: float, silent_after: float
) -> tuple[Evidence, set[str]]:
    """Apply a report to a node's evidence.

    Return the new evidence, and the checks and metrics for which the report is the newest and so
    may count as a pass.
    """
    if evidence.is_history_only(report):
        return evidence, set()
    if evidence.simulated and not report.simulated:  # a real node inherits no simulated results
        evidence = Evidence(overrides=evidence.overrides, fabric_faults=evidence.fabric_faults)

    # Find out which of the report's results are newer than what is known.
    order, recency = _order_report(evidence.order, report, now, silent_after)
    covered = evidence.covered if order.boot_id == evidence.order.boot_id else {}
    metrics, checks = measured_subjects(report), checks_by_status(report.findings)
    current = metrics.union(*checks.values())
    if recency is Recency.OBSOLETE:
        current = set()
    elif recency is Recency.OVERTAKEN:
        current = {subject for subject in current if covered.get(subject, -1) < (report.seq or 0)}

    # While two machines use one name, passes and new parts may be the other machine's.
    may_clear = not has_name_conflict(order.contested_at, now, silent_after)
    parts = PartChanges(evidence.inventory or report.inventory, evidence.missing)
    if recency is Recency.NEWEST and may_clear:
        parts = compare_parts(evidence.inventory, evidence.missing, report)
        evidence = _follow_parts(evidence, parts)
    findings = [finding for finding in report.findings if finding.check in current] + parts.findings

    events = evidence.events
    if current and may_clear:
        events = unlatch_tested(forget_ended_events(events, findings), report, parts)
    if checks[Status.FAIL]:  # an event happened, however late it is reported
        events = latch_events(events, report, parts)

    ran_on_cpus = load_tests_on_cpus(report, parts)
    attempts = count_unfinished(evidence.attempts, report, current, now, evidence.measured)
    if may_clear and not parts.missing.gpus:
        attempts = reset_finished(attempts, report, current, now, ran_on_cpus, parts.inventory)

    current_checks = {status: ids & current for status, ids in checks.items()}
    has_benchmark = bool(metrics & current)
    changes: dict[str, Any] = {
        "node": report.node,
        "conditions": _merge_conditions(evidence.conditions, findings, may_clear, ran_on_cpus),
        "sightings": _update_last_passes(evidence.sightings, report.id, current_checks),
        "events": events,
        "attempts": attempts,
        "order": order,
        "covered": _update_covered(covered, current, report.seq),
        "measured": evidence.measured or has_benchmark,
    }
    if recency is Recency.NEWEST:
        changes |= {"heard_at": now, "simulated": report.simulated}
        changes |= {"inventory": parts.inventory, "missing": parts.missing}
        changes["booted_at"] = _booted_at(evidence, report, parts.findings, now)
        if report.agent:
            changes |= {"agent": report.agent, "agent_heard_at": now}
        elif now - evidence.agent_heard_at > silent_after:
            # The agent is gone, and nothing else would ever finish its tests.
            changes["agent"] = evidence.agent.with_changes(hold=None, wants_benchmark_drain=False)
    wants_retest = not has_benchmark and (evidence.overrides.wants_retest or bool(parts.replaced))
    if wants_retest != evidence.overrides.wants_retest:
        changes["overrides"] = evidence.overrides.with_changes(wants_retest=wants_retest)
    return evidence.with_changes(**changes), current if may_clear else set()


def apply_tester_report(evidence: Evidence, report: Report) -> Evidence:
    """Apply a benchmark that came with a tester's token. It can add a fault, but never clear one.

    Any user of the node may have run it, with any PyTorch. So it says nothing of whether the node
    is alive or which parts it has, and nor does a benchmark that could not start.
    """
    problems = [
        finding
        for finding in report.findings
        if finding.status in (Status.FAIL, Status.WARN) or finding.code == UNFINISHED
    ]
    # Past either limit, a new problem would push an old one out.
    latched, conditions = evidence.events.latched, evidence.conditions
    del problems[min(KEPT_LATCHED - len(latched), KEPT_CONDITIONS - len(conditions)) :]
    passes = [finding for finding in report.findings if finding.status is Status.PASS]
    faults = [finding for finding in conditions if finding.status is Status.FAIL]
    updated = _merge_conditions(conditions, problems + passes, True, set())
    parts = PartChanges(evidence.inventory or report.inventory, evidence.missing)
    return evidence.with_changes(
        conditions=_merge_conditions(faults, list(updated), False, set()),
        events=latch_events(evidence.events, report.with_changes(findings=problems), parts),
        measured=evidence.measured or bool(report.measurements),
        has_shared_reports=evidence.has_shared_reports or bool(problems),
    )


def note_sender(evidence: Evidence, report: Report, is_token_shared: bool) -> Evidence:
    """Note whose token an applied report came with.

    A fault or a list of parts can outlast the report that brought it. So a shared token is
    forgotten only when the node's own shows the same parts, and no fault.
    """
    if is_token_shared == evidence.has_shared_reports:
        return evidence
    has_fault = any(finding.status is Status.FAIL for finding in evidence.findings)
    is_in_doubt = is_token_shared or has_fault or report.inventory != evidence.inventory
    return evidence.with_changes(has_shared_reports=is_in_doubt)


def measured_subjects(report: Report) -> set[str]:
    """Return a report's metrics, and `CHECKSUMS` if it has any."""
    metrics = {measurement.metric for measurement in report.measurements}
    return metrics | {CHECKSUMS} if report.checksums else metrics


def apply_heartbeat(evidence: Evidence, seq: int, now: float) -> Evidence:
    """Return the evidence as it would be if its newest report came again, numbered `seq`.

    That holds only for a report of which `is_repeatable` was true, if nothing has changed since.
    """
    *earlier, boot = evidence.order.boots
    boots = (*earlier, boot.with_changes(seq=seq, heard_at=now))
    return evidence.with_changes(
        order=evidence.order.with_changes(boots=boots),
        covered={check: seq if at == boot.seq else at for check, at in evidence.covered.items()},
        heard_at=now,
        agent_heard_at=now,
    )


def is_repeatable(evidence: Evidence, report: Report, now: float, silent_after: float) -> bool:
    """Return whether applying a report again, which has just been applied, would change only times.

    It must be a resident agent's newest, with none of its passes held back by a name conflict.
    """
    newest = [(boot.id, boot.seq, boot.heard_at) for boot in evidence.order.boots[-1:]]
    if newest != [(report.boot_id, report.seq, now)] or report.backlog or not report.agent:
        return False
    return not has_name_conflict(evidence.order.contested_at, now, silent_after)


def release(evidence: Evidence) -> Evidence:
    """Lift operators' blocks, and let a passing test clear even a fault that has recurred."""
    events = evidence.events.with_changes(cleared_by_test=())
    overrides = evidence.overrides.with_changes(blocks=())
    return evidence.with_changes(events=events, overrides=overrides)


def force_release(evidence: Evidence) -> Evidence:
    """Lift blocks and clear every fault, untested. A condition that persists is reported again."""
    return release(evidence).with_changes(
        conditions=tuple(f for f in evidence.conditions if f.status is not Status.FAIL),
        events=unlatch_all(evidence.events),
        fabric_faults=(),
        attempts={check: runs for check, runs in evidence.attempts.items() if not runs.unfinished},
    )


def accept_missing_parts(evidence: Evidence) -> Evidence:
    """Accept that the node's missing parts are gone for good, and drop their faults."""
    moves = removal_moves(list_devices(evidence.missing), evidence.inventory or NO_PARTS)
    evidence = _follow_parts(evidence, PartChanges(evidence.inventory, NO_PARTS, moves))
    kept = tuple(f for f in evidence.conditions if f.check not in (GPU_MISSING, NIC_MISSING))
    return evidence.with_changes(conditions=kept, missing=NO_PARTS)


def removed_parts(before: Evidence, after: Evidence) -> set[str]:
    """Return the names of the parts that were accepted as gone between two states of evidence."""
    old_parts = [*list_devices(before.inventory), *list_devices(before.missing)]
    new_parts = [*list_devices(after.inventory), *list_devices(after.missing)]
    if len(new_parts) >= len(old_parts):
        return set()
    return set(removal_moves(old_parts, after.inventory or NO_PARTS))


def all_findings(
    problems: Sequence[Finding], last_passes: Iterable[LastPasses], reports: Mapping[UUID, Report]
) -> list[Finding]:
    """Return a node's problems, then the passes and skips in those reports that are not pruned."""
    others = {
        finding_key(finding): finding
        for entry in last_passes
        if entry.report in reports
        for status, checks in ((Status.SKIP, entry.skipped), (Status.PASS, entry.passed))
        for finding in reports[entry.report].findings
        if finding.status is status and finding.check in checks
    }
    for problem in problems:
        others.pop(finding_key(problem), None)
    return [*problems, *sorted(others.values(), key=_worst_first)]


def has_name_conflict(contested_at: float | None, now: float, silent_after: float) -> bool:
    """Return whether two machines have reported under one name within `silent_after`."""
    return contested_at is not None and now - contested_at < silent_after


def _order_report(
    history: BootHistory, report: Report, now: float, silent_after: float
) -> tuple[BootHistory, Recency]:
    """Return the boot history after a report, and how recent that report is."""
    current = history.boots[-1] if history.boots else None
    if report.backlog:  # if its boot is unknown, that is an old boot and not a new one
        is_current = current and report.seq is not None and report.boot_id == current.id
        return history, Recency.OVERTAKEN if is_current else Recency.OBSOLETE
    if report.boot_id is None or report.seq is None:
        return history, Recency.NEWEST
    known = next((boot for boot in history.boots if boot.id == report.boot_id), None)
    if known and report.seq <= known.seq:
        return history, Recency.OVERTAKEN if known is current else Recency.OBSOLETE

    updated = Boot(id=report.boot_id, machine_id=report.machine_id, seq=report.seq, heard_at=now)
    others = [boot for boot in history.boots if boot is not known][-KEPT_BOOTS:]
    if current and known is not current:
        machine_ids = {current.machine_id, report.machine_id} - {None}
        is_other_machine = len(machine_ids) == 2 or (known and _is_running(known, current, now))
        if known and not is_other_machine:
            stirred_at = now if known.stirred_at is None else known.stirred_at
            updated = updated.with_changes(stirred_at=stirred_at)
            return history.with_changes(boots=(updated, *others)), Recency.OBSOLETE
        if is_other_machine and now - current.heard_at < silent_after:
            history = history.with_changes(contested_at=now)
    return history.with_changes(boots=(*others, updated)), Recency.NEWEST


def _is_running(replaced: Boot, current: Boot, now: float) -> bool:
    """Return whether a boot that seemed to have ended is another machine, still running."""
    if replaced.stirred_at is None:
        return False
    reports_alternate = current.heard_at > replaced.heard_at
    return reports_alternate or now - replaced.stirred_at > LATE_WINDOW_SECONDS


def _update_last_passes(
    old: Sequence[LastPasses], report: UUID, checks: Mapping[Status, set[str]]
) -> tuple[LastPasses, ...]:
    """Record that a report is now the newest for `checks`, and drop reports that hold no more."""
    covered = set().union(*checks.values())
    entries = [
        entry.with_changes(passed=entry.passed - covered, skipped=entry.skipped - covered)
        for entry in old
        if not (entry.passed <= covered and entry.skipped <= covered)
    ]
    passed = frozenset(islice(checks[Status.PASS], KEPT_CHECKS))
    skipped = frozenset(islice(checks[Status.SKIP], KEPT_CHECKS))
    if passed or skipped:
        entries.append(LastPasses(report=report, passed=passed, skipped=skipped))
    return tuple(entries[-KEPT_LAST_PASSES:])


def _follow_parts(evidence: Evidence, parts: PartChanges) -> Evidence:
    """Keep each fault with its part, or with the replacement that must pass the test for it."""
    if not (parts.moves or parts.replaced):
        return evidence
    fabric_faults = (fault.with_new_names(parts.new_name) for fault in evidence.fabric_faults)
    return evidence.with_changes(
        conditions=tuple(filter(None, map(parts.follow, evidence.conditions))),
        events=move_events(evidence.events, parts),
        fabric_faults=tuple(filter(None, fabric_faults)),
    )


def _booted_at(
    evidence: Evidence, report: Report, part_findings: Iterable[Finding], now: float
) -> float | None:
    """Return when the node booted, or None once its checks have passed in this boot."""
    if evidence.booted_at is None and report.boot_id == evidence.order.boot_id:
        return None
    statuses = {finding.status for finding in report.findings if finding.area != "bench"}
    statuses |= {finding.status for finding in part_findings} - {Status.PASS}
    if Status.PASS in statuses and Status.FAIL not in statuses:
        return None
    if report.boot_id in (None, evidence.order.boot_id) or report.seq is None:
        return evidence.booted_at
    if report.uptime is not None:
        return now - report.uptime
    return now if evidence.order.boot_id else None


def _update_covered(covered: dict[str, int], current: set[str], seq: int | None) -> dict[str, int]:
    """Record the report's sequence number for its checks and metrics, and keep only the newest."""
    if seq is not None:
        covered = covered | dict.fromkeys(current, seq)
    if len(covered) <= KEPT_SUBJECTS:
        return covered
    return dict(sorted(covered.items(), key=lambda item: item[1])[-KEPT_SUBJECTS:])


def _merge_conditions(
    old: Sequence[Finding], findings: list[Finding], may_clear: bool, ran_on_cpus: set[str]
) -> tuple[Finding, ...]:
    """Return the problems among new findings, and the old conditions that those leave open."""
    problems = [f for f in findings if f.status in PROBLEM_STATUSES and not is_event(f)]
    # Worst last, so that it wins where a report has two findings for one part.
    merged = {finding_key(f): f for f in sorted(problems, key=lambda f: -f.status.rank)}
    old_checks = {finding.check for finding in old}
    rechecked = [finding for finding in findings if finding.check in old_checks] if old else []
    rechecked_ids = {finding.check for finding in rechecked}
    passed = {finding_key(finding) for finding in rechecked if finding.status is Status.PASS}
    for finding in old:
        key = finding_key(finding)
        newer = merged.get(key)
        if not may_clear:
            is_open = newer is None or finding.status.rank < newer.status.rank
        elif finding.status is not Status.FAIL:
            is_open = finding.check not in rechecked_ids
        elif newer:
            is_open = newer.status is Status.UNKNOWN
        else:  # only seeing the part work clears a failure
            is_open = key not in passed or finding.check in ran_on_cpus
        if is_open:
            merged[key] = finding
    return tuple(sorted(merged.values(), key=_worst_first)[:KEPT_CONDITIONS])


def _worst_first(finding: Finding) -> tuple[int, str, str]:
    return finding.status.rank, finding.check, finding.component
