"""Checks the kernel log for hardware faults. The files in `rules/` grade each message."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable
from itertools import product

from preflight.checks.ainic.checks import each_card
from preflight.checks.base import Check, Node, Outcome, SkipError, Tested, check, fail, ok, warn
from preflight.checks.kernel.events import BURST_SECONDS, Event
from preflight.checks.kernel.probe import KernelLog
from preflight.checks.kernel.rules import DPC_CONTAINED, Severity
from preflight.checks.pcie.probe import Route
from preflight.machine.missing_readings import Gap, GapError, known, need
from preflight.model.remedy import Remedy, action_rank
from preflight.model.repairs import RESTART_ACTIONS
from preflight.model.report import UNLATCHED_KERNEL_CHECKS, WHOLE_NODE, Status
from preflight.model.units import format_duration

READS = "/dev/kmsg, or the file given to --kernel-log"
RECOVERY_SECONDS = 180  # how long a driver gets to recover before a fatal event latches
STREAK_HOURS = 24  # how long a warning lasts if its message kept repeating
MAX_LISTED_EVENTS = 5

_OVER_REMEDY = Remedy(
    "inspect", "The fault is over. Look for its cause, and run `preflight bench` to test the node."
)


def node_with_log(node: Node) -> dict[str, KernelLog]:
    """Return the node as the only part to check, if its kernel log could be read."""
    return {WHOLE_NODE: _need_readable_log(node)}


@check("kernel.log", node_with_log, reads=READS, tested=Tested.LIVE, before_job=False)
def log_is_readable(log: KernelLog, node: Node) -> Outcome:
    """Check that the kernel log can be read. Many faults show nowhere else, so an unreadable log
    is not a clean one.
    """
    if log.missed:  # the usual state of a node that has been up for long
        return ok(
            f"log read, but {log.missed} earlier records of this boot were already overwritten "
            "(`journalctl -k` may still have them)"
        )
    return ok("log read from its start")


def _area_check(area: str, tested: Tested, description: str) -> Check:
    """Create `kernel.AREA`, which gives a finding for each part with events, or else one."""
    check_id = f"kernel.{area}"
    latches = check_id not in UNLATCHED_KERNEL_CHECKS

    def scope(node: Node) -> dict[str, list[Event]]:
        return _events_by_part(node, lambda event: event.latest.area == area) or {WHOLE_NODE: []}

    def evaluate(
        events: list[Event], node: Node, *, warn_hours: float = 2, repeats: float = 5
    ) -> Outcome:
        log = need(node.facts.kernel_log)
        fatal, warnings = [], []
        for event in events:
            status = _event_status(event, repeats, node, latches)
            if status is Status.FAIL:
                fatal.append(event)
            elif status is Status.WARN and not _has_expired(event, log, warn_hours, repeats):
                warnings.append(event)
        if not (problems := fatal + warnings):
            _need_readable_log(node)
            if events:
                return ok(f"no current fault; for information: {_format_events(events, log)}")
            return ok("no errors logged")
        message = _format_events(problems, log)
        if others := _parts_in_same_burst(problems, log):
            message += f"; errors at the same time on {', '.join(others)}"
        message += "; expected no errors in the kernel log"
        remedy = _choose_remedy(fatal or warnings, node)
        if not fatal:
            return warn(message, remedy)
        start = fatal[-1].burst_start
        return fail(message, remedy, f"{start.number or 'line'}@{start.stamp}" if latches else None)

    evaluate.__doc__ = description
    return check(check_id, scope, reads=READS, tested=tested)(evaluate)


gpu = _area_check(
    "gpu",
    Tested.CAPTURES,
    "Check the kernel log for GPU faults. A GPU that was lost, reset or hit by a memory error can "
    "look healthy again to every tool.",
)
nic = _area_check(
    "nic",
    Tested.CAPTURES,
    "Check the kernel log for NIC faults. A firmware fault or a link flap ends a job, and may "
    "leave no trace in sysfs.",
)
pcie = _area_check(
    "pcie",
    Tested.LIVE,
    "Check the kernel log for PCIe errors. A fatal error resets every device below it, and may "
    "clear its own counters.",
)
host = _area_check(
    "host",
    Tested.CAPTURES,
    "Check the kernel log for machine checks, memory errors and locked-up CPUs. They kill "
    "whichever job meets them next.",
)
storage = _area_check(
    "storage",
    Tested.FIXTURES,
    "Check the kernel log for failed drives and file systems. They fail a job at its first write.",
)


def outages_by_card(node: Node) -> dict[str, list[Event]]:
    """Return each AI NIC's firmware outages, including cards that only a saved log names."""
    outages = _events_by_part(node, lambda event: event.severity is Severity.OUTAGE)
    try:
        return {address: [] for address in each_card(node)} | outages
    except (SkipError, GapError):
        if not outages:
            raise
        return outages


@check("ainic.heartbeat", outages_by_card, reads=READS)
def heartbeat(outages: list[Event], node: Node) -> Outcome:
    """Check that the kernel log shows no AI NIC whose firmware is down. A card passes no traffic
    during an outage, and is fit again once its firmware is back.
    """
    if ongoing := [event for event in outages if not event.is_over]:
        seen = _format_events(ongoing, need(node.facts.kernel_log))
        remedy = Remedy("reboot", "Reboot, unless the firmware is being updated.")
        if all(_may_yet_recover(event, node) for event in ongoing):
            remedy = Remedy("none", "Wait, since the firmware may be restarting after an update.")
        return fail(f"{seen}; expected the firmware to be running", remedy)
    log = _need_readable_log(node)
    return ok(_format_events(outages, log) or "no firmware outage in the kernel log")


def _event_status(event: Event, repeats: float, node: Node, latches: bool) -> Status:
    """Return the status that an event gives while it is recent."""
    if event.severity is Severity.FATAL:
        if event.is_over or _is_hot_swap(event, node):
            return Status.WARN
        return Status.WARN if latches and _may_yet_recover(event, node) else Status.FAIL
    if event.severity is Severity.JOB or event.earlier_boot:
        return Status.PASS
    # An outage only warns here, since a failure would latch. It fails ainic.heartbeat instead.
    is_open = event.severity is not Severity.NOISE and not event.recovered
    return Status.WARN if is_open or event.streak >= repeats else Status.PASS


def _choose_remedy(events: list[Event], node: Node) -> Remedy:
    """Return the remedy whose action comes first, and of those the most severe event's."""

    def remedy_for(event: Event) -> Remedy:
        remedy, is_over = event.latest.rule.remedy, event.is_over or _is_hot_swap(event, node)
        return _OVER_REMEDY if is_over and remedy.action in RESTART_ACTIONS else remedy

    by_severity = sorted(events, key=lambda event: event.severity_rank)
    return min(map(remedy_for, by_severity), key=lambda remedy: action_rank(remedy.action))


def _has_expired(event: Event, log: KernelLog, warn_hours: float, repeats: float) -> bool:
    """Return whether a warning is too old to report."""
    if event.earlier_boot or (event.severity is Severity.LASTING and not event.recovered):
        return False
    hours = max(warn_hours, STREAK_HOURS) if event.streak >= repeats else warn_hours
    return (log.age(event.latest.record) or 0) > hours * 3600


def _may_yet_recover(event: Event, node: Node) -> bool:
    """Return whether the driver may still log a recovery, so that it is too early to latch."""
    log = need(node.facts.kernel_log)
    age = log.age(event.latest.record) if log.clock is not None else None
    return bool(event.latest.rule.until) and age is not None and age < RECOVERY_SECONDS


def _is_hot_swap(event: Event, node: Node) -> bool:
    """Return whether DPC shut down a port with no GPU or NIC below, as when a drive is pulled."""
    port, routes = event.latest.part, known(node.facts.routes)
    if event.latest.meaning != DPC_CONTAINED or port not in node.facts.bus.functions or not routes:
        return False
    return all(
        isinstance(route, Route) and all(hop.address != port for hop in route.hops)
        for route in routes.values()
    )


def _events_by_part(node: Node, is_wanted: Callable[[Event], bool]) -> dict[str, list[Event]]:
    parts = defaultdict(list)
    for event in filter(is_wanted, need(node.facts.kernel_log).events):
        if not event.is_rare_unknown:
            parts[event.latest.part].append(event)
    return dict(parts)


def _need_readable_log(node: Node) -> KernelLog:
    """Return the log, or raise if it is unreadable now: old events count, but nothing may pass."""
    log = need(node.facts.kernel_log)
    if not isinstance(log.gap, Gap):
        return log
    is_denied = log.gap.why in map(os.strerror, (errno.EACCES, errno.EPERM))
    is_inaccessible = is_denied or log.gap.kind == "absent"
    if is_inaccessible and not (need(node.facts.gpus).devices or need(node.facts.rdma).nics):
        raise SkipError(
            "no access to the kernel log, and no GPU or RDMA device needs it"
        ) from GapError(log.gap)
    raise GapError(log.gap)


def _format_events(events: list[Event], log: KernelLog) -> str:
    listed = [_format_event(event, log) for event in events[:MAX_LISTED_EVENTS]]
    if len(events) > MAX_LISTED_EVENTS:
        listed.append(f"and {len(events) - MAX_LISTED_EVENTS} more kinds of message")
    return "; ".join(listed)


def _format_event(event: Event, log: KernelLog) -> str:
    """Describe an event, with the time stamp that `dmesg` shows, so that its line can be found."""
    match, is_repeated = event.latest, event.count > 1
    clauses = [f"{match.meaning} x{event.count}" if is_repeated else match.meaning]
    if match.record.stamp:
        when = f"at [{match.record.stamp}]"
        age = log.age(match.record)
        if log.clock is not None and age is not None:
            when = f"{format_duration(age)} ago {when}"
        clauses.append(f"last logged {when}" if is_repeated else f"logged {when}")
    if event.earlier_boot:
        clauses.append("before the last reboot")
    elif event.recovered:
        clauses.append("since recovered")
    elif event.severity is Severity.JOB:
        clauses.append("usually caused by the job")
    quote = "" if match.meaning.startswith("Xid") else f' ("{match.text}")'
    return ", ".join(clauses) + quote


def _parts_in_same_burst(problems: list[Event], log: KernelLog) -> list[str]:
    """Return the other parts with errors at that time. The first to report may not be at fault."""
    first = problems[0]
    records = [record for event in problems for record in (event.burst_start, event.latest.record)]
    parts = {
        other.latest.part
        for other in log.events
        if other.latest.area == first.latest.area
        and other.latest.part not in (first.latest.part, WHOLE_NODE)
        and other.latest.record.host == first.latest.record.host
        and other.earlier_boot == first.earlier_boot
        and other.severity is not Severity.JOB
        and not other.is_rare_unknown
        and any(
            ours.is_within(BURST_SECONDS, theirs)
            for ours, theirs in product(records, (other.burst_start, other.latest.record))
        )
    }
    return sorted(parts)
