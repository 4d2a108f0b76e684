"""Finds what has changed on each node since the job began, and what was wrong with it before."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_high

from preflight.analysis.drift import extract_configuration, find_drift
from preflight.analysis.slow_job.evidence import CheckReport, JobNode, JobSpan, Severity, Symptom
from preflight.model import hostlist
from preflight.model.problems import NOT_REPORTING_CHECK, STRAGGLER_CHECK, describe_finding
from preflight.model.questions.slow_job import JobEvidenceKind
from preflight.model.report import Finding, Inventory, Status
from preflight.model.units import format_duration

# In other areas a warning is tuning advice, or the job's own doing, such as a full /dev/shm.
DATA_PATH_AREAS = ("gpu", "xgmi", "pcie", "rdma", "ainic", "kernel")
BENCHMARK_CHECKS = (STRAGGLER_CHECK, "bench.fabric", "bench.checksum")

FindingKey = tuple[str, str, Status, str | None]  # check, component, status and event


def finding_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
    """Yield the node's failures and warnings: those that are new, and old ones that remain."""
    if not (reports := node.reports):
        return
    at_start, at_end = _findings_by_key(reports[0]), _findings_by_key(reports[-1])
    failed_before = {key[:2] for key in at_start if key[2] is Status.FAIL}
    first_seen: dict[FindingKey, tuple[CheckReport, Finding]] = {}
    for report in reports:
        for key, finding in _findings_by_key(report).items():
            first_seen.setdefault(key, (report, finding))
    for key, (report, first) in first_seen.items():
        finding = at_end.get(key, first)
        message = describe_finding(finding)
        has_improved = finding.status is Status.WARN and key[:2] in failed_before
        if key not in at_start and not has_improved:
            ending = "" if key in at_end else ", since cleared"
            message += f" (seen {format_duration(report.time - span.start)} into the job{ending})"
            severity = _new_finding_severity(finding, key in at_end)
            yield Symptom(node.name, severity, "changed", finding.check, message)
        elif key in at_end:
            severity = _old_finding_severity(finding)
            yield Symptom(node.name, severity, "already", finding.check, message)


def problem_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
    """Yield the problems that no check reported, such as slow benchmarks and latched faults."""
    reported_checks = {f.check for report in node.during or node.reports for f in report.problems}
    kind: JobEvidenceKind = "already" if span.end is None else "later"
    for problem in node.problems:
        blocks = problem.severity == "blocked" and problem.code != "drained"
        if problem.check not in reported_checks and (blocks or problem.check in BENCHMARK_CHECKS):
            severity = Severity.OLD_FAILURE if blocks else Severity.OLD_WARNING
            if span.end is not None:  # it may have begun after the job ended
                severity = Severity.HINT
            yield Symptom(node.name, severity, kind, problem.check, problem.reason)


def reboot_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
    """Yield a symptom for each reboot during the job."""
    for earlier, later in pairwise(report for report in node.reports if report.boot_id):
        booted_at = later.booted_at or later.time
        if earlier.boot_id != later.boot_id and booted_at > span.start:
            message = f"rebooted {format_duration(booted_at - span.start)} into the job"
            yield Symptom(node.name, Severity.GONE, "changed", "host.reboot", message)


def upgrade_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
    """Yield a symptom for each version or setting that changed during the job without a reboot."""
    reports = node.recent_reports(span)
    inventories = [r.inventory for r in reports if r.inventory and r.boot_id == reports[-1].boot_id]
    if not inventories or inventories[0] is inventories[-1]:
        return
    before, after = extract_configuration(inventories[0]), extract_configuration(inventories[-1])
    for subject in sorted(before.keys() & after.keys()):
        if before[subject] != after[subject]:
            message = f"{subject} changed from {before[subject]} to {after[subject]}"
            yield Symptom(node.name, Severity.ERRORS, "changed", "software.drift", message)


def not_reporting_symptoms(nodes: Sequence[JobNode], span: JobSpan) -> Iterator[Symptom]:
    """Yield a symptom for each node that stopped reporting during the job."""
    last_times = {node.name: node.during[-1].time for node in nodes if node.during}
    # Old routine reports are deleted, so a past gap shows only against other nodes' reports.
    typical_last = median_high(last_times.values()) if last_times else span.start
    for node in nodes:
        if not (node.during or span.is_fresh(node.before)):
            continue  # it was not reporting to begin with
        last = node.reports[-1].time
        if span.end is None:
            is_silent = any(problem.code == "silent" for problem in node.problems)
        else:
            is_silent = span.end - typical_last <= span.silent_after < typical_last - last
        if is_silent:
            message = f"stopped reporting {format_duration(last - span.start)} into the job"
            yield Symptom(node.name, Severity.GONE, "changed", NOT_REPORTING_CHECK, message)


def drift_symptoms(nodes: Sequence[JobNode]) -> Iterator[Symptom]:
    """Yield a symptom for each version or setting in which a node differs from the job's others."""
    first = ((node.name, node.reports[0].inventory) for node in nodes if node.reports)
    for drift in find_drift(([name], inventory) for name, inventory in first if inventory):
        message = f"{drift.subject} is {drift.found}, but {drift.expected} on the job's other nodes"
        for name in hostlist.expand(drift.nodes):
            yield Symptom(name, Severity.ADVICE, "already", "software.drift", message)


def _findings_by_key(report: CheckReport) -> dict[FindingKey, Finding]:
    found = (f for f in report.problems if f.status is not Status.UNKNOWN)
    return {(f.check, f.component, f.status, f.event): f for f in found}


def _old_finding_severity(finding: Finding) -> Severity:
    if finding.status is Status.FAIL:
        return Severity.OLD_FAILURE
    return Severity.OLD_WARNING if finding.area in DATA_PATH_AREAS else Severity.ADVICE


def _new_finding_severity(finding: Finding, is_open: bool) -> Severity:
    if finding.status is Status.FAIL:
        return Severity.NEW_FAILURE if is_open else Severity.ERRORS
    if not is_open or finding.area not in DATA_PATH_AREAS:
        return Severity.HINT
    return Severity.THROTTLING if finding.check == "gpu.throttling" else Severity.NEW_WARNING
