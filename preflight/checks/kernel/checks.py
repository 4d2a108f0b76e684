"""What the kernel log says about hardware. `preflight.checks.kernel.rules` grades each line."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable

from preflight.checks.ainic.checks import each_card
from preflight.checks.base import (
    Check,
    Node,
    NotApplicableError,
    Outcome,
    Tested,
    check,
    fail,
    ok,
    warn,
)
from preflight.checks.kernel.events import BURST_SECONDS, Event
from preflight.checks.kernel.probe import KernelLog
from preflight.checks.kernel.rules import CONTAINED, Severity
from preflight.checks.pcie.route_probe import Route
from preflight.machine.readings import Gap, GapError, known, need
from preflight.model.report import UNLATCHED_KERNEL_CHECKS, WHOLE_NODE, Status
from preflight.model.units import duration

READS = "/dev/kmsg, or the file given to --kernel-log"
RECOVERY_SECONDS = 180
STREAK_HOURS = 24  # for which a warning that kept repeating lasts


def whole_log(node: Node) -> dict[str, KernelLog]:
    return {WHOLE_NODE: _readable(node)}


@check("kernel.log", whole_log, reads=READS, tested=Tested.LIVE)
def log_is_read(log: KernelLog, node: Node) -> Outcome:
    """Many faults show nowhere but in the kernel log, so one that cannot be read is not clean."""
    if log.missed:  # the usual state of a node that has been up for long
        return ok(
            f"read, but {log.missed} earlier records of this boot were already overwritten "
            "(`journalctl -k` may still have them)"
        )
    return ok("read from its first record")


def _events_check(area: str, tested: Tested, why: str) -> Check:
    """One finding for each part that the area's events name, or with none, one for the node."""
    check_id = f"kernel.{area}"
    latches = check_id not in UNLATCHED_KERNEL_CHECKS

    def scope(node: Node) -> dict[str, list[Event]]:
        return _by_part(node, lambda event: event.latest.area == area) or {WHOLE_NODE: []}

    def judge(
        events: list[Event], node: Node, *, warn_hours: float = 2, repeats: float = 5
    ) -> Outcome:
        log = need(node.facts.kernel_log)

        def stands(event: Event) -> bool:
            if event.earlier_boot or (event.severity is Severity.LASTING and not event.recovered):
                return True
            limit = max(warn_hours, STREAK_HOURS) if event.streak >= repeats else warn_hours
            return (log.age(event.latest.record) or 0) <= limit * 3600

        graded = [(event, _status(event, repeats, node, latches)) for event in events]
        fatal = [event for event, status in graded if status is Status.FAIL]
        lesser = [event for event, status in graded if status is Status.WARN and stands(event)]
        if not (problems := fatal + lesser):
            _readable(node)
            return ok(
                f"no fault that matters now: {told(events, log)}" if events else "none logged"
            )
        message = f"{told(problems, log)}{company(problems, log)}; expected no such line"
        remedy = min(problems, key=lambda event: event.gravity).latest.rule.remedy
        if not fatal:
            return warn(message, remedy)
        began = fatal[-1].burst
        return fail(message, remedy, f"{began.number or 'line'}@{began.stamp}" if latches else None)

    judge.__doc__ = why
    return check(check_id, scope, reads=READS, tested=tested)(judge)


gpu = _events_check(
    "gpu",
    Tested.CAPTURES,
    "A GPU that was lost, reset or hit by a memory error can look well again to every tool.",
)
nic = _events_check(
    "nic",
    Tested.CAPTURES,
    "A NIC's firmware fault or link flap ends a job, and may leave no trace in sysfs.",
)
pcie = _events_check(
    "pcie",
    Tested.LIVE,
    "A fatal PCIe error resets all that is below it, and may take its own counters with it.",
)
host = _events_check(
    "host",
    Tested.CAPTURES,
    "Machine checks, memory errors and locked-up CPUs kill whichever job meets them next.",
)
storage = _events_check(
    "storage",
    Tested.FIXTURES,
    "A drive that was dropped, or a file system that stopped, fails a job at its first write.",
)


def _status(event: Event, repeats: float, node: Node, latches: bool) -> Status:
    """What it amounts to while it is recent."""
    if event.severity is Severity.FATAL:
        is_harmless = event.is_over or _is_hot_swap(event, node)
        return (
            Status.WARN
            if is_harmless or (latches and _may_yet_recover(event, node))
            else Status.FAIL
        )
    if event.severity is Severity.JOB or event.earlier_boot:
        return Status.PASS
    # An outage fails as ainic.heartbeat instead, since a failure in this area would latch.
    stands = event.severity is not Severity.NOISE and not event.recovered
    return Status.WARN if stands or event.streak >= repeats else Status.PASS


def _may_yet_recover(event: Event, node: Node) -> bool:
    """A failure would latch, although the driver is about to say that all is well again."""
    log = need(node.facts.kernel_log)
    age = log.age(event.latest.record) if log.clock is not None else None
    return bool(event.latest.rule.until) and age is not None and age < RECOVERY_SECONDS


def _is_hot_swap(event: Event, node: Node) -> bool:
    """Pulling a drive shuts its port's link down. It matters only above a GPU or a NIC."""
    port, routes = event.latest.part, known(node.facts.routes)
    if event.latest.meaning != CONTAINED or port not in node.facts.bus.functions or not routes:
        return False
    return all(
        isinstance(route, Route) and all(hop.address != port for hop in route.hops)
        for route in routes.values()
    )


def outages_by_card(node: Node) -> dict[str, list[Event]]:
    """A saved log may name cards that this machine does not have."""
    outages = _by_part(node, lambda event: event.severity is Severity.OUTAGE)
    try:
        return {address: [] for address in each_card(node)} | outages
    except (NotApplicableError, GapError):
        if not outages:
            raise
        return outages


@check("ainic.heartbeat", outages_by_card, reads=READS)
def heartbeat(outages: list[Event], node: Node) -> Outcome:
    """A card passes no traffic while its firmware is down, and is fit again once it is back."""
    if ongoing := [event for event in outages if not event.is_over]:
        return fail(
            f"{told(ongoing, need(node.facts.kernel_log))}; expected it to come back",
            "Wait if its firmware is being updated; else reset the card or reboot.",
        )
    log = _readable(node)
    return ok(told(outages, log) or "no firmware outage in the kernel log")


def _by_part(node: Node, is_wanted: Callable[[Event], bool]) -> dict[str, list[Event]]:
    parts = defaultdict(list)
    for event in filter(is_wanted, need(node.facts.kernel_log).events):
        if not event.is_chatter:
            parts[event.latest.part].append(event)
    return dict(parts)


def _readable(node: Node) -> KernelLog:
    """What was seen earlier stands, but nothing passes while the log cannot be read."""
    log = need(node.facts.kernel_log)
    if not isinstance(log.gap, Gap):
        return log
    is_denied = log.gap.why in map(os.strerror, (errno.EACCES, errno.EPERM))
    is_closed = is_denied or log.gap.kind == "absent"
    if is_closed and not (need(node.facts.gpus).devices or need(node.facts.rdma).nics):
        raise NotApplicableError("no access to the kernel log, and no GPU or RDMA device needs it")
    raise GapError(log.gap)


# MERGED: Puts the kernel log's events into words.


MAX_TOLD = 5


def told(events: list[Event], log: KernelLog) -> str:
    kinds = [_one_told(event, log) for event in events[:MAX_TOLD]]
    if len(events) > MAX_TOLD:
        kinds.append(f"and {len(events) - MAX_TOLD} more kinds")
    return "; ".join(kinds)


def _one_told(event: Event, log: KernelLog) -> str:
    line = event.latest
    words = [line.meaning + (f" x{event.count}" if event.count > 1 else "")]
    if stamp := line.record.stamp:
        words.append(("last " if event.count > 1 else "") + _when(event, stamp, log))
    if event.earlier_boot:
        words.append("before the last reboot")
    elif event.recovered:
        words.append("since recovered")
    elif event.severity is Severity.JOB:
        words.append("usually the job's own doing")
    quoted = "" if line.meaning.startswith("Xid") else f' ("{line.text}")'
    return ", ".join(words) + quoted


def _when(event: Event, stamp: str, log: KernelLog) -> str:
    """With the stamp that `dmesg` shows, so that the line can be found."""
    age = log.age(event.latest.record)
    if log.clock is not None and age is not None:
        return f"{duration(age)} ago at [{stamp}]"
    return f"at [{stamp}]"


def company(problems: list[Event], log: KernelLog) -> str:
    """The first part to complain is not always the broken one."""
    line = problems[0].latest
    moments = [record for event in problems for record in (event.burst, event.latest.record)]
    others = {
        other.latest.part
        for other in log.events
        if other.latest.area == line.area
        and other.latest.part not in (line.part, WHOLE_NODE)
        and other.latest.record.host == line.record.host
        and other.severity is not Severity.JOB
        and not other.is_chatter
        and other.earlier_boot == problems[0].earlier_boot
        and any(
            moment.is_within(BURST_SECONDS, theirs)
            for moment in moments
            for theirs in (other.burst, other.latest.record)
        )
    }
    return f"; the same burst names {', '.join(sorted(others))}" if others else ""
