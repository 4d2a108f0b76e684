"""Finds the symptoms of a job's nodes: what changed on each, and how it differs from the others.

A straggler's peers wait for it, spinning in a collective at a high clock and a low power. So a low
clock is a symptom, high power is a hint, and low power alone counts against no node.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from statistics import NormalDist, median, median_high
from typing import Literal, NamedTuple

from preflight.analysis.drift import extract_configuration, find_drift
from preflight.analysis.slow_job.evidence import CheckReport, JobNode, JobSpan, Severity, Symptom
from preflight.analysis.stragglers.cohorts import robust_sigma
from preflight.model import hostlist
from preflight.model.problems import NOT_REPORTING_CHECK, STRAGGLER_CHECK, describe_finding
from preflight.model.questions.slow_job import JobEvidenceKind
from preflight.model.report import Finding, Status
from preflight.model.units import format_duration

# In other areas a warning is tuning advice, or the job's own doing, such as a full /dev/shm.
DATA_PATH_AREAS = ("gpu", "xgmi", "pcie", "rdma", "ainic", "kernel")
BENCHMARK_CHECKS = (STRAGGLER_CHECK, "bench.fabric", "bench.checksum")

FindingKey = tuple[str, str, Status, str | None]  # check, component, status and event

FALSE_ALARM_RATE = 0.0005  # in one comparison, if the values were normal and their spread known

MIN_RATE_RATIO = 10
MIN_ERROR_COUNT = 10
RECENT_REPORTS = 5

BUSY_PCT = 50
MIN_SAMPLES, MAX_SAMPLES = 3, 15
MIN_GPUS = 4
MIN_CLOCK_LOSS = 0.10
MIN_EXTRA_POWER = 0.20


def find_symptoms(nodes: Sequence[JobNode], span: JobSpan, load: "GpuLoad") -> Iterator[Symptom]:
    """Yield all the symptoms of a job's nodes."""
    for node in nodes:
        yield from _finding_symptoms(node, span)
        yield from _problem_symptoms(node, span)
        yield from _reboot_symptoms(node, span)
        yield from _upgrade_symptoms(node, span)
    yield from _not_reporting_symptoms(nodes, span)
    yield from _drift_symptoms(nodes)
    yield from _counter_symptoms(nodes, span)
    yield from _load_symptoms(load)


def _finding_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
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


def _problem_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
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


def _reboot_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
    for earlier, later in pairwise(report for report in node.reports if report.boot_id):
        booted_at = later.booted_at or later.time
        if earlier.boot_id != later.boot_id and booted_at > span.start:
            message = f"rebooted {format_duration(booted_at - span.start)} into the job"
            yield Symptom(node.name, Severity.GONE, "changed", "host.reboot", message)


def _upgrade_symptoms(node: JobNode, span: JobSpan) -> Iterator[Symptom]:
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


def _not_reporting_symptoms(nodes: Sequence[JobNode], span: JobSpan) -> Iterator[Symptom]:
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


def _drift_symptoms(nodes: Sequence[JobNode]) -> Iterator[Symptom]:
    """Yield a symptom for each version or setting in which a node differs from the job's others."""
    first = ((node.name, node.reports[0].inventory) for node in nodes if node.reports)
    for drift in find_drift(([name], inventory) for name, inventory in first if inventory):
        message = (
            f"{drift.subject} is {drift.these_have}; among the job's nodes, {drift.others_have}"
        )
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


class ErrorCounter(NamedTuple):
    """A counter in the telemetry. Its floor is a rule of thumb, as in the checks."""

    parts: Literal["gpus", "ports"]
    column: str
    check: str
    label: str
    floor_per_minute: float


FLAP_COUNTER = ErrorCounter("ports", "flaps", "rdma.flaps", "link flaps", 0)
RATE_COUNTERS = (
    ErrorCounter("gpus", "ecc_errors", "gpu.ecc", "corrected ECC errors", 50),
    ErrorCounter("gpus", "xgmi_errors", "xgmi.errors", "corrected XGMI errors", 50),
    ErrorCounter("gpus", "pcie_replays", "gpu.pcie_replays", "PCIe replays", 50),
    ErrorCounter("ports", "damaged", "rdma.errors", "damaged packets", 10),
    ErrorCounter("ports", "timeouts", "rdma.errors", "retransmits after a timeout", 10),
    ErrorCounter("ports", "lost", "rdma.errors", "lost packets", 1000),
)


class Increase(NamedTuple):
    """How far one part's counter rose, and in what time."""

    node: str
    part: str
    amount: int
    seconds: float

    @property
    def per_minute(self) -> float:
        return self.amount * 60 / max(self.seconds, 60)

    @property
    def log_rate(self) -> float:
        """The logarithm of the rate. Half a count is added; more would hide how low rates vary."""
        return math.log((self.amount + 0.5) * 60 / max(self.seconds, 60))

    def symptom(
        self, counter: ErrorCounter, severity: Severity, magnitude: float = 0, suffix: str = ""
    ) -> Symptom:
        """Return the symptom that reports this increase."""
        duration = format_duration(self.seconds)
        message = f"{self.part}: {counter.label} rose by {self.amount:,} in {duration}{suffix}"
        return Symptom(self.node, severity, "changed", counter.check, message, magnitude)


def _counter_symptoms(nodes: Sequence[JobNode], span: JobSpan) -> Iterator[Symptom]:
    """Yield a symptom for each link flap, and for error rates that are high or are outliers."""
    whole_job = {n.name: found for n in nodes if len(found := reports_with_counters(n, span)) > 1}
    for increase in _increases(whole_job, FLAP_COUNTER):
        if increase.amount:
            yield increase.symptom(FLAP_COUNTER, Severity.NEW_WARNING, increase.amount)
    # A long job would dilute what began a few minutes ago.
    recent = {name: reports[-RECENT_REPORTS:] for name, reports in whole_job.items()}
    windows = [whole_job] if recent == whole_job else [whole_job, recent]
    for counter in RATE_COUNTERS:
        symptoms = (symptom for reports in windows for symptom in _rate_symptoms(reports, counter))
        yield from {symptom.node: symptom for symptom in symptoms}.values()


def reports_with_counters(node: JobNode, span: JobSpan) -> list[CheckReport]:
    """Return the node's reports that have telemetry, within the job and the node's last boot."""
    reports = node.recent_reports(span)
    return [r for r in reports if r.telemetry and r.boot_id == reports[-1].boot_id]


class BusyGpu(NamedTuple):
    """One GPU's median readings, over the samples in which it was busy."""

    node: str
    address: str
    mhz: float | None
    watts: float | None
    celsius: float | None

    def __str__(self) -> str:
        readings = (self.mhz, "MHz"), (self.watts, "W"), (self.celsius, "C")
        return ", ".join(f"{value:.0f} {unit}" for value, unit in readings if value is not None)


class GpuLoad(NamedTuple):
    """The job's busy GPUs, and its idle nodes."""

    groups: list[list[BusyGpu]]  # each of one model, and large enough to compare
    idle: list[str]  # the nodes on which no GPU was ever seen busy


def summarise_load(nodes: Sequence[JobNode], span: JobSpan) -> GpuLoad:
    """Summarise the recent GPU readings of the job's nodes."""
    groups, idle = defaultdict(list), []
    for node in nodes:
        reports = [report for report in node.during if span.end is None or report.time <= span.end]
        tables = [report.telemetry.gpus for report in reports[-MAX_SAMPLES:] if report.telemetry]
        samples = defaultdict(list)
        for table in tables:
            rows = zip_longest(table.names, table.busy_pct, table.mhz, table.watts, table.celsius)
            for address, busy, *readings in rows:
                if busy is not None and busy >= BUSY_PCT:
                    samples[address].append(readings)
        if not samples and sum(bool(table.busy_pct) for table in tables) >= MIN_SAMPLES:
            idle.append(node.name)
        inventory = reports[-1].inventory if reports else None
        models = {gpu.pci: gpu.model for gpu in inventory.gpus} if inventory else {}
        for address, busy_rows in samples.items():
            if len(busy_rows) >= MIN_SAMPLES:
                medians = map(_median_if_enough, zip(*busy_rows, strict=True))
                groups[models.get(address)].append(BusyGpu(node.name, address, *medians))
    return GpuLoad([gpus for gpus in groups.values() if len(gpus) >= MIN_GPUS], idle)


def _load_symptoms(load: GpuLoad) -> Iterator[Symptom]:
    """Yield symptoms for low clocks and high power, and for idle nodes while most are busy."""
    for gpus in load.groups:
        yield from _clock_symptoms(gpus)
        yield from _power_symptoms(gpus)
    if len({gpu.node for gpus in load.groups for gpu in gpus}) > len(load.idle):
        message = "its GPUs are idle while other nodes' are busy, so those may be waiting for it"
        for name in load.idle:
            yield Symptom(name, Severity.HINT, "peers", "gpu.idle", message)


def _median_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """Return the median, and the distance from it beyond which a value is an outlier.

    The z-score rises with the number of values, since each is a chance of a false alarm. It is also
    raised for a small sample, whose spread is uncertain.
    """
    typical = median(values)
    sigma = robust_sigma(values, typical)
    z_score = -NormalDist().inv_cdf(FALSE_ALARM_RATE / len(values))
    return typical, z_score * (1 + 8 / len(values)) * sigma


def _rate_symptoms(
    reports: dict[str, list[CheckReport]], counter: ErrorCounter
) -> Iterator[Symptom]:
    """Yield a symptom for each high rate that is an outlier, or a hint if most rates are high."""
    increases = list(_increases(reports, counter))
    floor = counter.floor_per_minute
    high = [i for i in increases if i.amount >= MIN_ERROR_COUNT and i.per_minute > floor]
    if not high:
        return
    # Error rates have long tails, so their logarithms are compared. The highest is left out.
    log_rates = sorted(increase.log_rate for increase in increases)
    typical, margin = _median_and_margin(log_rates[:-1] or [0])
    others_rate = median(sorted(increase.per_minute for increase in increases)[:-1] or [0])
    # One or two other nodes show no spread, so it takes a larger ratio to stand out from them.
    other_count = len(increases) - 1
    min_log_ratio = math.log(MIN_RATE_RATIO) * (1 + 1 / other_count) if other_count else math.inf
    for increase in high:
        if increase.log_rate - typical > max(margin, min_log_ratio):
            suffix = f", against {others_rate:,.1f} a minute on the job's other nodes"
            yield increase.symptom(counter, Severity.ERRORS, increase.per_minute / floor, suffix)
        elif 2 * len(high) > len(increases):
            yield increase.symptom(counter, Severity.HINT)


def _increases(reports: dict[str, list[CheckReport]], counter: ErrorCounter) -> Iterator[Increase]:
    """Yield the increase on each node's worst part. A counter that fell was reset to zero."""
    for name, (first, *_, last) in reports.items():
        before, after = _counts(first, counter), _counts(last, counter)
        by_part = [
            (count - old_count if count >= old_count else count, part)
            for part, count in after.items()
            if count is not None and (old_count := before.get(part)) is not None
        ]
        if by_part:
            amount, part = max(by_part)
            yield Increase(name, part, amount, last.time - first.time)


def _counts(report: CheckReport, counter: ErrorCounter) -> dict[str, int | None]:
    readings = getattr(report.telemetry, counter.parts)
    return dict(zip(readings.names, getattr(readings, counter.column), strict=False))


def _clock_symptoms(gpus: list[BusyGpu]) -> Iterator[Symptom]:
    if len(clocks := {gpu: gpu.mhz for gpu in gpus if gpu.mhz}) < MIN_GPUS:
        return
    typical, margin = _median_and_margin(list(clocks.values()))
    for gpu, mhz in clocks.items():
        if typical - mhz > max(margin, typical * MIN_CLOCK_LOSS):
            loss = 1 - mhz / typical
            gap = f"{loss:.0%} below the job's median of {typical:.0f} MHz"
            message = f"{gpu.address} runs at {gpu}: {gap}"
            yield Symptom(gpu.node, Severity.LOW_CLOCK, "peers", "gpu.clock", message, loss)


def _power_symptoms(gpus: list[BusyGpu]) -> Iterator[Symptom]:
    if len(draws := {gpu: gpu.watts for gpu in gpus if gpu.watts}) < MIN_GPUS:
        return
    typical, margin = _median_and_margin(list(draws.values()))
    for gpu, watts in draws.items():
        if watts - typical > max(margin, typical * MIN_EXTRA_POWER):
            message = (
                f"{gpu.address} draws {watts:.0f} W against the job's {typical:.0f} W, so the "
                "others may be waiting for it, or it has more of the work"
            )
            yield Symptom(gpu.node, Severity.HINT, "peers", "gpu.power", message, watts / typical)


def _median_if_enough(values: Sequence[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if len(known) >= MIN_SAMPLES else None
