"""Latches events, such as an uncorrectable error, so that no later check or reboot clears them.

Only a load test that passes on the same part, or on its replacement, clears one.
"""

from collections.abc import Callable, Iterable

from preflight.model.base_record import Record
from preflight.model.benchmarks import BENCHMARKS, computation_name
from preflight.model.hardware import valid_serial
from preflight.model.remedy import action_rank
from preflight.model.report import (
    CPU_BACKENDS,
    PROBLEM_STATUSES,
    UNLATCHED_KERNEL_CHECKS,
    WHOLE_NODE,
    Finding,
    Inventory,
    Report,
    Status,
    checks_by_status,
)
from preflight.policy.part_tracking import PartChanges, device_names, list_devices

LOAD_TESTS = {spec.check for spec in BENCHMARKS.values() if spec.clears == "node"}
NIC_TESTS = {spec.check for spec in BENCHMARKS.values() if spec.clears == "nic"}
KEPT_LATCHED = 200
KEPT_CLEARED = 1000
WORK_SEPARATOR = "|"  # in the id of a wrong result's event, before each computation that failed

FindingKey = tuple[str, str]  # a finding's check and component
EventKey = tuple[str, str, str | None]  # its check, component and event id


class LatchedFault(Record):
    """An event that blocks its node until a test clears it."""

    finding: Finding
    boot_id: str | None = None  # of the first report that had it, like `seq`
    seq: int | None = None
    serial: str | None = None  # of the GPU or NIC that had it


class LatchedFaults(Record):
    """A node's latched faults, and those that have been cleared."""

    latched: tuple[LatchedFault, ...] = ()
    # Events that were cleared. They are remembered because a node reports one until it reboots.
    released: tuple[EventKey, ...] = ()
    # If a fault recurs after a passing test, that test cannot detect it. So a test clears it again
    # only after an operator's release.
    cleared_by_test: tuple[FindingKey, ...] = ()

    def has_recurred(self, finding: Finding) -> bool:
        """Return whether a test has cleared this check on this part before."""
        return finding_key(finding) in self.cleared_by_test


def finding_key(finding: Finding) -> FindingKey:
    """Return the check and the component, which together say what a finding is about."""
    return finding.check, finding.component


def is_event(finding: Finding) -> bool:
    """Return whether a finding latches. A fault in the kernel log does even with no event id."""
    is_logged = finding.area == "kernel" and finding.check not in UNLATCHED_KERNEL_CHECKS
    return finding.status is Status.FAIL and (bool(finding.event) or is_logged)


def clearing_tests(finding: Finding) -> set[str]:
    """Return the tests of which any one can clear this event."""
    if finding.area == "bench":
        return {finding.check}
    return NIC_TESTS if finding.check == "kernel.nic" else LOAD_TESTS


def passed_cleanly(findings: Iterable[Finding]) -> set[str]:
    """Return the checks that passed on some part, and had a problem on none."""
    checks = checks_by_status(findings)
    return checks[Status.PASS].difference(*(checks[status] for status in PROBLEM_STATUSES))


def skipped_on_gpus(report: Report, inventory: Inventory | None) -> set[str]:
    """Return the checks that left out some GPU, as in a job that has only part of the node."""
    gpus = {gpu.pci for gpu in inventory.gpus} if inventory else set()
    return {f.check for f in report.findings if f.status is Status.SKIP and f.component in gpus}


def latch_events(events: LatchedFaults, report: Report, parts: PartChanges) -> LatchedFaults:
    """Latch the report's events, unless they have been latched or cleared before."""
    devices = [*list_devices(parts.missing), *list_devices(parts.inventory)]
    serials = {name: valid_serial(part.serial) for part in devices for name in device_names(part)}
    boot_id, seq = report.boot_id, report.seq
    new = (
        LatchedFault(finding=f, boot_id=boot_id, seq=seq, serial=serials.get(f.component))
        for f in report.findings
        if is_event(f) and _event_key(f) not in events.released
    )
    return with_latches(events, new)


def with_latches(events: LatchedFaults, new: Iterable[LatchedFault]) -> LatchedFaults:
    """Add latched faults. One that is latched already keeps its first record, unless it is worse.

    A burst of kernel messages keeps its id while more lines join it, and they may call for more.
    """
    latched = {_event_key(entry.finding): entry for entry in events.latched}
    for entry in new:
        first = latched.setdefault(key := _event_key(entry.finding), entry)
        if action_rank(entry.finding.action) < action_rank(first.finding.action):
            latched[key] = entry
    return events.with_changes(latched=tuple(latched.values())[-KEPT_LATCHED:])


def move_events(events: LatchedFaults, parts: PartChanges) -> LatchedFaults:
    """Move each event to its part's new name. On a replacement, no fault counts as recurring."""
    moved = ((entry, parts.follow(entry.finding, entry.serial)) for entry in events.latched)
    cleared = ((check, parts.new_name(component)) for check, component in events.cleared_by_test)
    return events.with_changes(
        latched=tuple(entry.with_changes(finding=finding) for entry, finding in moved if finding),
        cleared_by_test=tuple(
            (check, name) for check, name in cleared if name and name not in parts.replaced
        ),
    )


def forget_ended_events(events: LatchedFaults, findings: Iterable[Finding]) -> LatchedFaults:
    """Forget cleared events that the node no longer reports.

    A driver reload resets a counter, so a new first error would have the id of the cleared one.
    """
    if not events.released:
        return events
    ended = {finding_key(f) for f in findings if f.status in (Status.PASS, Status.WARN)}
    return events.with_changes(released=tuple(k for k in events.released if k[:2] not in ended))


def unlatch_all(events: LatchedFaults) -> LatchedFaults:
    """Clear every latched fault without a test."""
    return _unlatch(events, lambda _: True).with_changes(cleared_by_test=())


def unlatch_tested(events: LatchedFaults, report: Report, parts: PartChanges) -> LatchedFaults:
    """Clear the events whose part has passed a load test that began after them."""
    if not events.latched or report.verdict is Status.FAIL:
        return events
    passed = passed_cleanly(report.findings)

    def is_cleared(entry: LatchedFault) -> bool:
        if _began_before(report, entry) or events.has_recurred(entry.finding):
            return False
        if not _repeated_work(entry.finding, report):
            return False
        tests = passed & clearing_tests(entry.finding)
        return any(_loaded_part(test, entry.finding, report, parts) for test in tests)

    # A pass on a replacement says nothing about whether the test can detect the fault.
    fitted = {None, *(device.serial for device in list_devices(parts.inventory))}
    keys = {finding_key(e.finding) for e in events.latched if e.serial in fitted and is_cleared(e)}
    cleared_by_test = (*events.cleared_by_test, *sorted(keys))[-KEPT_CLEARED:]
    return _unlatch(events, is_cleared).with_changes(cleared_by_test=cleared_by_test)


def load_tests_on_cpus(report: Report, parts: PartChanges) -> set[str]:
    """Return the load tests that a node with GPUs ran on its CPUs instead."""
    has_gpus = parts.missing.gpus or (parts.inventory and parts.inventory.gpus)
    return {test for test in LOAD_TESTS if has_gpus and _ran_on_cpus(test, report)}


def _began_before(report: Report, entry: LatchedFault) -> bool:
    """Return whether the report's run is known to be no later than the event."""
    if entry.boot_id != report.boot_id or entry.seq is None or report.seq is None:
        return False
    return report.seq <= entry.seq


def _repeated_work(fault: Finding, report: Report) -> bool:
    """Return whether the part has redone the computations that it got wrong, with their seeds."""
    _, *failed = (fault.event or "").split(WORK_SEPARATOR)
    done = {computation_name(c) for c in report.checksums if c.component == fault.component}
    return fault.area != "bench" or done.issuperset(failed)


def _loaded_part(test: str, fault: Finding, report: Report, parts: PartChanges) -> bool:
    """Return whether this run of the test put load on the part that had the fault."""
    inventory = parts.inventory or Inventory()
    if test in NIC_TESTS:
        devices = [device_names(nic) for nic in inventory.nics]
        is_incomplete = bool(parts.missing.nics)
    else:
        devices = [device_names(gpu) for gpu in inventory.gpus]
        needs_gpu = inventory.gpus or not {"gpu", "xgmi"}.isdisjoint(fault.check.split("."))
        is_incomplete = bool(parts.missing.gpus or (needs_gpu and _ran_on_cpus(test, report)))
    if is_incomplete:
        return False
    tested = {f.component for f in report.findings if (f.check, f.status) == (test, Status.PASS)}
    tested |= {name.rpartition(":")[0] for name in tested}  # testing a NIC's port tests the NIC
    if test in skipped_on_gpus(report, inventory):
        return fault.component in tested
    if WHOLE_NODE in tested or fault.component == WHOLE_NODE:
        return True
    if not devices:  # with no inventory, only names of the same form can be compared
        comparable = {name for name in tested if name.count(":") == fault.component.count(":")}
        return fault.component in comparable or not comparable
    # A PCIe switch or a DIMM matches no device. No test names those, so any pass counts for them.
    return all(not tested.isdisjoint(names) for names in devices if fault.component in names)


def _ran_on_cpus(test: str, report: Report) -> bool:
    inventory = report.inventory
    if inventory and "gpus" in inventory.model_fields_set and not inventory.gpus:
        return True
    return any(m.check == test and m.backend in CPU_BACKENDS for m in report.measurements)


def _unlatch(events: LatchedFaults, is_cleared: Callable[[LatchedFault], bool]) -> LatchedFaults:
    cleared = [_event_key(e.finding) for e in events.latched if is_cleared(e) and e.finding.event]
    return events.with_changes(
        latched=tuple(entry for entry in events.latched if not is_cleared(entry)),
        released=(*events.released, *cleared)[-KEPT_CLEARED:],
    )


def _event_key(finding: Finding) -> EventKey:
    return finding.check, finding.component, finding.event
