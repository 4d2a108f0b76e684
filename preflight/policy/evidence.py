"""What is currently known about a node, and how each report changes that."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any
from uuid import UUID

from pydantic import Field

from preflight.model.overrides import Overrides
from preflight.model.report import (
    PROBLEMS,
    AgentStatus,
    Finding,
    Inventory,
    Record,
    Report,
    Status,
    checks_by_status,
)
from preflight.policy.benchmark_hangs import Attempts, count_unfinished, note_finished
from preflight.policy.fabric_faults import FabricFault
from preflight.policy.latched_faults import (
    Events,
    follow_parts,
    forget_ended,
    is_event,
    latch,
    load_tests_on_cpus,
    unlatch_all,
    unlatch_tested,
)
from preflight.policy.part_tracking import (
    GPU_MISSING,
    NIC_MISSING,
    NO_PARTS,
    PartChanges,
    compare_parts,
    devices_in,
    removal_of,
)
from preflight.policy.report_order import Order, Standing, is_contested, place

# MERGED: Where a node's passing findings are to be found.  They are most of every report, and
# decide no state. So the evidence only names the reports that hold them, and stays small enough to
# read and write at every report.


KEPT_SIGHTINGS = 16
KEPT_CHECKS = 1000


class Sighting(Record):
    """The checks on which one report is the latest word."""

    report: UUID
    passed: frozenset[str] = frozenset()  # for at least one part
    skipped: frozenset[str] = frozenset()


def revise_sightings(
    old: Sequence[Sighting], report: UUID, checks: Mapping[Status, set[str]]
) -> tuple[Sighting, ...]:
    """`checks` are those on which the report is news."""
    covered = set().union(*checks.values())
    revised = [
        Sighting(report=each.report, passed=each.passed - covered, skipped=each.skipped - covered)
        for each in old
        if not (each.passed <= covered and each.skipped <= covered)
    ]
    passed, skipped = (
        frozenset(islice(checks[status], KEPT_CHECKS)) for status in (Status.PASS, Status.SKIP)
    )
    revised.append(Sighting(report=report, passed=passed, skipped=skipped))
    return tuple(each for each in revised if each.passed or each.skipped)[-KEPT_SIGHTINGS:]


def with_passes(
    problems: Sequence[Finding], sightings: Iterable[Sighting], reports: Mapping[UUID, Report]
) -> list[Finding]:
    """Every finding, worst first. A report that is no longer kept adds none."""
    rest = {
        (finding.check, finding.component): finding
        for each in sightings
        if each.report in reports
        for status, checks in ((Status.SKIP, each.skipped), (Status.PASS, each.passed))
        for finding in reports[each.report].findings
        if finding.status is status and finding.check in checks
    }
    for problem in problems:
        rest.pop((problem.check, problem.component), None)
    return [*problems, *sorted((rest[key] for key in sorted(rest)), key=lambda f: f.status.rank)]


CHECKSUMS = "(checksums)"  # stands among the metrics for a report's checksums
# So that no node can make its record grow without end.
KEPT_CONDITIONS = 2000
KEPT_SUBJECTS = 4000


class Evidence(Record):
    # The latest finding of each check and component, if that was a problem.
    conditions: tuple[Finding, ...] = ()
    sightings: tuple[Sighting, ...] = ()  # where the rest is to be found
    events: Events = Events()
    fabric_faults: tuple[FabricFault, ...] = ()
    attempts: dict[str, Attempts] = Field(default_factory=dict)  # by benchmark
    order: Order = Order()
    overrides: Overrides = Overrides()
    agent: AgentStatus = AgentStatus()
    agent_heard_at: float = 0
    booted_at: float | None = None  # set from a boot until the node's checks first pass
    # For each check and metric, the sequence number of its newest report in this boot.
    covered: dict[str, int] = Field(default_factory=dict)
    heard_at: float | None = None
    measured: bool = False
    inventory: Inventory | None = None
    missing: Inventory = NO_PARTS  # the GPUs and NICs that it had, and no longer lists
    simulated: bool = False

    @property
    def findings(self) -> list[Finding]:
        """The findings that are problems, worst first."""
        latched = (entry.finding for entry in self.events.latched)
        fabric = (fault.finding for fault in self.fabric_faults)
        return sorted((*latched, *self.conditions, *fabric), key=lambda each: each.status.rank)

    @property
    def has_simulated_part(self) -> bool:
        return self.simulated or any(fault.trial.simulated for fault in self.fabric_faults)

    def is_history_only(self, report: Report) -> bool:
        """Whether a report must change nothing: an imported log, or a simulation of a real node."""
        is_real = self.heard_at is not None and not self.simulated
        return report.imported or (report.simulated and is_real)


def absorb(
    evidence: Evidence, report: Report, now: float, silent_after: float
) -> tuple[Evidence, set[str]]:
    """Return the evidence after a report, and the checks and metrics on which it is current."""
    if evidence.is_history_only(report):
        return evidence, set()
    if evidence.simulated and not report.simulated:  # nothing that was made up holds for it
        evidence = Evidence(overrides=evidence.overrides, fabric_faults=evidence.fabric_faults)
    order, standing = place(evidence.order, report, now, silent_after)
    covered = evidence.covered if order.boot_id == evidence.order.boot_id else {}
    metrics = {measurement.metric for measurement in report.measurements}
    metrics |= {CHECKSUMS} if report.checksums else set()
    checks = checks_by_status(report.findings)
    news = metrics.union(*checks.values())
    if standing is Standing.OBSOLETE:
        news = set()
    elif standing is Standing.OVERTAKEN:
        news = {subject for subject in news if covered.get(subject, -1) < (report.seq or 0)}

    # While two machines claim one name, good news and new parts may be the other machine's.
    may_clear = not is_contested(order.contested_at, now, silent_after)
    parts = PartChanges(evidence.inventory or report.inventory, evidence.missing)
    if standing is Standing.NEWEST and may_clear:
        parts = compare_parts(evidence.inventory, evidence.missing, report)
        evidence = _follow(evidence, parts)

    events = evidence.events
    fresh = [finding for finding in report.findings if finding.check in news] + parts.findings
    if news and may_clear:
        events = unlatch_tested(forget_ended(events, fresh), report, parts)
    if checks[Status.FAIL]:
        events = latch(events, report, parts)  # however late it is reported, an event happened
    on_cpus = load_tests_on_cpus(report, parts)
    attempts = count_unfinished(evidence.attempts, report, news, now, evidence.measured)
    if may_clear and not parts.missing.gpus:
        attempts = note_finished(attempts, report, news, now, on_cpus, parts.inventory)
    fresh_checks = {status: each & news for status, each in checks.items()}
    changes: dict[str, Any] = {
        "conditions": _merge(evidence.conditions, fresh, may_clear, on_cpus),
        "sightings": revise_sightings(evidence.sightings, report.id, fresh_checks),
        "events": events,
        "attempts": attempts,
        "order": order,
        "covered": _cover(covered, news, report.seq),
        "measured": evidence.measured or bool(metrics & news),
    }
    if standing is Standing.NEWEST:
        changes |= {"heard_at": now, "simulated": report.simulated}
        changes |= {"inventory": parts.inventory, "missing": parts.missing}
        if report.agent:
            changes |= {"agent": report.agent, "agent_heard_at": now}
        elif now - evidence.agent_heard_at > silent_after:  # it is gone, and only it ends a hold
            changes["agent"] = evidence.agent.but(hold=None)
        changes["booted_at"] = _booted_at(evidence, report, parts.findings, now)
    wants_retest = not metrics & news and (evidence.overrides.wants_retest or bool(parts.replaced))
    if wants_retest != evidence.overrides.wants_retest:
        changes["overrides"] = evidence.overrides.but(wants_retest=wants_retest)
    return evidence.but(**changes), news if may_clear else set()


def release(evidence: Evidence) -> Evidence:
    """Lift operators' blocks, and let a passing test clear even a fault that has recurred."""
    events = evidence.events.but(cleared_by_test=())
    return evidence.but(events=events, overrides=evidence.overrides.but(blocks=()))


def force_release(evidence: Evidence) -> Evidence:
    """Lift blocks and clear every fault, untested. A condition that persists is reported again."""
    return release(evidence).but(
        conditions=tuple(f for f in evidence.conditions if f.status is not Status.FAIL),
        events=unlatch_all(evidence.events),
        fabric_faults=(),
        attempts={check: each for check, each in evidence.attempts.items() if not each.unfinished},
    )


def accept_missing_parts(evidence: Evidence) -> Evidence:
    """Take the parts that the node has now for all that it should have."""
    moves = removal_of(devices_in(evidence.missing), evidence.inventory or NO_PARTS)
    evidence = _follow(evidence, PartChanges(evidence.inventory, NO_PARTS, moves))
    kept = tuple(f for f in evidence.conditions if f.check not in (GPU_MISSING, NIC_MISSING))
    return evidence.but(conditions=kept, missing=NO_PARTS)


def removed(before: Evidence, after: Evidence) -> set[str]:
    """Name the parts whose absence has been accepted between two moments."""
    had, has = ([*devices_in(e.inventory), *devices_in(e.missing)] for e in (before, after))
    return set(removal_of(had, after.inventory or NO_PARTS)) if len(has) < len(had) else set()


def _follow(evidence: Evidence, parts: PartChanges) -> Evidence:
    """Keep each fault with its part, or with the replacement that must pass the test for it."""
    if not (parts.moves or parts.replaced):
        return evidence
    fabric = (fault.renamed(parts.new_name) for fault in evidence.fabric_faults)
    return evidence.but(
        conditions=tuple(filter(None, map(parts.follow, evidence.conditions))),
        events=follow_parts(evidence.events, parts),
        fabric_faults=tuple(filter(None, fabric)),
    )


def _booted_at(
    evidence: Evidence, report: Report, of_parts: Iterable[Finding], now: float
) -> float | None:
    if evidence.booted_at is None and report.boot_id == evidence.order.boot_id:
        return None
    checks = {finding.status for finding in report.findings if finding.area != "bench"}
    checks |= {finding.status for finding in of_parts} - {Status.PASS}
    if Status.PASS in checks and Status.FAIL not in checks:
        return None
    if report.boot_id in (None, evidence.order.boot_id) or report.seq is None:
        return evidence.booted_at
    if report.uptime is not None:
        return now - report.uptime
    return now if evidence.order.boot_id else None


def _cover(covered: dict[str, int], news: set[str], seq: int | None) -> dict[str, int]:
    if seq is not None:
        covered = covered | dict.fromkeys(news, seq)
    if len(covered) <= KEPT_SUBJECTS:
        return covered
    return dict(sorted(covered.items(), key=lambda each: each[1])[-KEPT_SUBJECTS:])


def _merge(
    old: Sequence[Finding], fresh: list[Finding], may_clear: bool, on_cpus: set[str]
) -> tuple[Finding, ...]:
    # Worst last, so that it wins where a report speaks of one part twice.
    problems = [f for f in fresh if f.status in PROBLEMS and not is_event(f)]
    merged = {_key(f): f for f in sorted(problems, key=lambda f: -f.status.rank)}
    troubled = {finding.check for finding in old}
    revisited = [finding for finding in fresh if finding.check in troubled] if old else []
    covered = {finding.check for finding in revisited}
    passed = {_key(finding) for finding in revisited if finding.status is Status.PASS}
    for finding in old:
        newer = merged.get(_key(finding))
        if not may_clear:
            stands = newer is None or finding.status.rank < newer.status.rank
        elif finding.status is not Status.FAIL:
            stands = finding.check not in covered
        elif newer:
            stands = newer.status is Status.UNKNOWN
        else:  # only seeing the part work clears a failure
            stands = _key(finding) not in passed or finding.check in on_cpus
        if stands:
            merged[_key(finding)] = finding
    worst_first = sorted(merged.values(), key=lambda f: (f.status.rank, _key(f)))
    return tuple(worst_first[:KEPT_CONDITIONS])


def _key(finding: Finding) -> tuple[str, str]:
    return finding.check, finding.component
