"""Latches events, such as an uncorrectable error. No later check and no reboot clears one.

Only a load test that passes on the same part, or on its replacement, does.
"""

from collections.abc import Callable, Iterable

from preflight.model.benchmarks import BENCHMARKS
from preflight.model.report import (
    CPU_BACKENDS,
    PROBLEMS,
    UNLATCHED_KERNEL_CHECKS,
    WHOLE_NODE,
    Finding,
    Inventory,
    Record,
    Report,
    Status,
    checks_by_status,
)
from preflight.model.serial_numbers import real_serial
from preflight.policy.part_tracking import PartChanges, devices_in, names_of

LOAD_TESTS = {spec.check for spec in BENCHMARKS.values() if spec.clears == "node"}
NIC_TESTS = {spec.check for spec in BENCHMARKS.values() if spec.clears == "nic"}
KEPT_LATCHED = 200
KEPT_RELEASED = 1000

Part = tuple[str, str]  # check and component
Occurrence = tuple[str, str, str | None]  # and event


class Latch(Record):
    finding: Finding
    boot_id: str | None = None
    seq: int | None = None  # of the first report that had it
    serial: str | None = None  # of the GPU or NIC that had it


class Events(Record):
    latched: tuple[Latch, ...] = ()
    # Those that have been cleared. A node goes on reporting an event until it reboots.
    released: tuple[Occurrence, ...] = ()
    # A fault that recurs after a passing test is one that the test cannot see, so a test clears
    # it again only after an operator's release.
    cleared_by_test: tuple[Part, ...] = ()

    def has_recurred(self, finding: Finding) -> bool:
        return _part(finding) in self.cleared_by_test


def is_event(finding: Finding) -> bool:
    """Returns whether a finding latches. A kernel log line does even with no event id."""
    is_logged = finding.area == "kernel" and finding.check not in UNLATCHED_KERNEL_CHECKS
    return finding.status is Status.FAIL and (bool(finding.event) or is_logged)


def tests_for(finding: Finding) -> set[str]:
    """Return the tests of which any one can clear this event."""
    if finding.area == "bench":
        return {finding.check}
    return NIC_TESTS if finding.check == "kernel.nic" else LOAD_TESTS


def passed_cleanly(findings: Iterable[Finding]) -> set[str]:
    """Return the checks that some part passed, and with which none had a problem."""
    checks = checks_by_status(findings)
    return checks[Status.PASS].difference(*(checks[status] for status in PROBLEMS))


def latch(events: Events, report: Report, parts: PartChanges) -> Events:
    """Add the report's events, unless they have been latched or cleared before."""
    devices = [*devices_in(parts.missing), *devices_in(parts.inventory)]
    serials = {name: real_serial(part.serial) for part in devices for name in names_of(part)}
    new = (
        Latch(finding=f, boot_id=report.boot_id, seq=report.seq, serial=serials.get(f.component))
        for f in report.findings
        if is_event(f) and _occurrence(f) not in events.released
    )
    return with_latches(events, new)


def with_latches(events: Events, new: Iterable[Latch]) -> Events:
    latched = {_occurrence(entry.finding): entry for entry in events.latched}
    for entry in new:
        latched.setdefault(_occurrence(entry.finding), entry)
    return events.but(latched=tuple(latched.values())[-KEPT_LATCHED:])


def follow_parts(events: Events, parts: PartChanges) -> Events:
    """Move each event to its part's new name. A replacement has had no fault before."""
    moved = ((entry, parts.follow(entry.finding, entry.serial)) for entry in events.latched)
    cleared = ((check, parts.new_name(component)) for check, component in events.cleared_by_test)
    return events.but(
        latched=tuple(entry.but(finding=finding) for entry, finding in moved if finding),
        cleared_by_test=tuple(
            (c, part) for c, part in cleared if part and part not in parts.replaced
        ),
    )


def forget_ended(events: Events, fresh: Iterable[Finding]) -> Events:
    """Forget cleared events that the node no longer reports.

    A driver reload resets a counter, so a new first error would have the id of the cleared one.
    """
    if not events.released:
        return events
    ended = {_part(f) for f in fresh if f.status in (Status.PASS, Status.WARN)}
    return events.but(released=tuple(each for each in events.released if each[:2] not in ended))


def unlatch_all(events: Events) -> Events:
    return _unlatch(events, lambda _: True).but(cleared_by_test=())


def unlatch_tested(events: Events, report: Report, parts: PartChanges) -> Events:
    """Clear the events whose part has passed a load test that began after them."""
    if not events.latched or report.verdict is Status.FAIL:
        return events
    passed = passed_cleanly(report.findings)

    def is_cleared(entry: Latch) -> bool:
        is_ordered = entry.boot_id == report.boot_id and entry.seq is not None
        if is_ordered and report.seq is not None and report.seq <= (entry.seq or 0):
            return False
        tests = () if events.has_recurred(entry.finding) else passed & tests_for(entry.finding)
        return any(_exercised(test, entry.finding, report, parts) for test in tests)

    # What a replacement has passed says nothing of whether the test can see the fault.
    present = {None, *(part.serial for part in devices_in(parts.inventory))}
    own = {_part(e.finding) for e in events.latched if e.serial in present and is_cleared(e)}
    cleared_by_test = (*events.cleared_by_test, *sorted(own))[-KEPT_RELEASED:]
    return _unlatch(events, is_cleared).but(cleared_by_test=cleared_by_test)


def load_tests_on_cpus(report: Report, parts: PartChanges) -> set[str]:
    """Return the load tests that a node with GPUs ran on its CPUs."""
    has_gpus = parts.missing.gpus or (parts.inventory and parts.inventory.gpus)
    return {test for test in LOAD_TESTS if has_gpus and _ran_on_cpus(test, report)}


def _exercised(test: str, fault: Finding, report: Report, parts: PartChanges) -> bool:
    """Whether this run of the test put load on the part that had the fault."""
    has = parts.inventory or Inventory()
    if test in NIC_TESTS:
        devices, is_incomplete = devices_in(Inventory(nics=has.nics)), bool(parts.missing.nics)
    else:
        needs_gpu = has.gpus or not {"gpu", "xgmi"}.isdisjoint(fault.check.split("."))
        is_incomplete = bool(parts.missing.gpus or (needs_gpu and _ran_on_cpus(test, report)))
        devices = devices_in(Inventory(gpus=has.gpus))
    tested = {f.component for f in report.findings if (f.check, f.status) == (test, Status.PASS)}
    tested |= {name.rpartition(":")[0] for name in tested}  # a NIC's port stands for the NIC
    if is_incomplete or WHOLE_NODE in tested:
        return not is_incomplete
    if fault.component == WHOLE_NODE:
        return True
    if not devices:  # with no inventory, only names of one form can be compared
        comparable = {name for name in tested if name.count(":") == fault.component.count(":")}
        return fault.component in comparable or not comparable
    # A switch or a DIMM is not tested by name.
    theirs = [names_of(part) for part in devices if fault.component in names_of(part)]
    return all(not tested.isdisjoint(names) for names in theirs)


def _ran_on_cpus(test: str, report: Report) -> bool:
    has = report.inventory
    if has and "gpus" in has.model_fields_set and not has.gpus:
        return True
    return any(each.check == test and each.backend in CPU_BACKENDS for each in report.measurements)


def _unlatch(events: Events, is_over: Callable[[Latch], bool]) -> Events:
    over = [_occurrence(e.finding) for e in events.latched if is_over(e) and e.finding.event]
    return events.but(
        latched=tuple(entry for entry in events.latched if not is_over(entry)),
        released=(*events.released, *over)[-KEPT_RELEASED:],
    )


def _part(finding: Finding) -> Part:
    return finding.check, finding.component


def _occurrence(finding: Finding) -> Occurrence:
    return *_part(finding), finding.event
