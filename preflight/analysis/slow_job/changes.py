"""What happened to each node since the job began, and what was wrong with it before."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_high

from preflight.analysis.drift import configuration_of, find_drift
from preflight.analysis.slow_job.evidence import Clue, Look, Span, Watched, Weight
from preflight.model import hostlist
from preflight.model.problems import SILENT, STRAGGLER, describe
from preflight.model.questions.slow_job import SignKind
from preflight.model.report import Finding, Inventory, Status
from preflight.model.units import duration

# Elsewhere a warning is tuning advice, or the job's own doing, such as a full /dev/shm.
DATA_PATH = ("gpu", "xgmi", "pcie", "rdma", "ainic", "kernel")
MEASURED = (STRAGGLER, "bench.fabric", "bench.checksum")

Key = tuple[str, str, Status, str | None]


def of_findings(node: Watched, span: Span) -> Iterator[Clue]:
    if not (looks := node.looks):
        return
    old, standing = _faults(looks[0]), _faults(looks[-1])
    failed_before = {key[:2] for key in old if key[2] is Status.FAIL}
    first_seen: dict[Key, tuple[Look, Finding]] = {}
    for look in looks:
        for key, finding in _faults(look).items():
            first_seen.setdefault(key, (look, finding))
    for key, (look, first) in first_seen.items():
        finding = standing.get(key, first)
        has_eased = finding.status is Status.WARN and key[:2] in failed_before
        if key in old or has_eased:
            if key in standing:
                yield Clue(node.name, _if_old(finding), "already", finding.check, describe(finding))
            continue
        when = f"seen {duration(look.time - span.start)} into the job"
        message = f"{describe(finding)} ({when}{'' if key in standing else ', and over since'})"
        yield Clue(node.name, _if_new(finding, key in standing), "changed", finding.check, message)


def of_state(node: Watched, span: Span) -> Iterator[Clue]:
    """What no report of checks holds: benchmarks, fabric runs, latched events, operators."""
    told = {finding.check for look in node.during or node.looks for finding in look.problems}
    kind: SignKind = "already" if span.end is None else "later"
    for problem in node.problems:
        blocks = problem.severity == "blocked" and problem.code != "drained"
        if problem.check not in told and (blocks or problem.check in MEASURED):
            weight = Weight.OLD_FAILURE if blocks else Weight.OLD_WARNING
            weight = weight if span.end is None else Weight.HINT
            yield Clue(node.name, weight, kind, problem.check, problem.reason)


def of_boots(node: Watched, span: Span) -> Iterator[Clue]:
    for earlier, later in pairwise(look for look in node.looks if look.boot_id):
        booted_at = later.booted_at or later.time
        if earlier.boot_id != later.boot_id and booted_at > span.start:
            message = f"rebooted {duration(booted_at - span.start)} into the job"
            yield Clue(node.name, Weight.GONE, "changed", "host.reboot", message)


def of_upgrades(node: Watched, span: Span) -> Iterator[Clue]:
    looks = node.looks if span.is_fresh(node.before) else node.during
    steady = [look for look in looks if look.inventory and look.boot_id == looks[-1].boot_id]
    if steady and (first := steady[0].inventory) and (last := steady[-1].inventory):
        for message in _differences(first, last):
            yield Clue(node.name, Weight.ERRORS, "changed", "software.drift", message)


def of_silence(nodes: Sequence[Watched], span: Span) -> Iterator[Clue]:
    heard = {node.name: node.during[-1].time for node in nodes if node.during}
    # Old routine reports are deleted, so a past silence shows only beside others' reports.
    usual = median_high(heard.values()) if heard else span.start
    for node in nodes:
        if not (node.during or span.is_fresh(node.before)):
            continue  # it was not reporting to begin with
        last = node.looks[-1].time
        if span.end is None:
            is_silent = any(problem.code == "silent" for problem in node.problems)
        else:
            is_silent = span.end - usual <= span.silent_after < usual - last
        if is_silent:
            message = f"went silent {duration(last - span.start)} into the job"
            yield Clue(node.name, Weight.GONE, "changed", SILENT, message)


def of_drift(nodes: Sequence[Watched]) -> Iterator[Clue]:
    first = ((node.name, node.looks[0].inventory) for node in nodes if node.looks)
    for drift in find_drift(([name], inventory) for name, inventory in first if inventory):
        message = f"{drift.subject} is {drift.found}, and {drift.expected} on others of the job"
        for name in hostlist.expand(drift.nodes):
            yield Clue(name, Weight.ADVICE, "already", "software.drift", message)


def _faults(look: Look) -> dict[Key, Finding]:
    found = (each for each in look.problems if each.status is not Status.UNKNOWN)
    return {(each.check, each.component, each.status, each.event): each for each in found}


def _if_old(finding: Finding) -> Weight:
    if finding.status is Status.FAIL:
        return Weight.OLD_FAILURE
    return Weight.OLD_WARNING if finding.area in DATA_PATH else Weight.ADVICE


def _if_new(finding: Finding, stands: bool) -> Weight:
    if finding.status is Status.FAIL:
        return Weight.NEW_FAILURE if stands else Weight.ERRORS
    if not stands or finding.area not in DATA_PATH:
        return Weight.HINT
    return Weight.THROTTLING if finding.check == "gpu.throttling" else Weight.NEW_WARNING


def _differences(first: Inventory, last: Inventory) -> Iterator[str]:
    if first is not last:
        before, after = configuration_of(first), configuration_of(last)
        for subject in sorted(before.keys() & after.keys()):
            if before[subject] != after[subject]:
                yield f"{subject} changed from {before[subject]} to {after[subject]}"
