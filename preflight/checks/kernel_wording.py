"""Puts the kernel log's events into words."""

from preflight.kernel_log.classify import BURST_SECONDS
from preflight.kernel_log.events import Event
from preflight.kernel_log.rules import Severity
from preflight.model import WHOLE_NODE
from preflight.probes.kernel_log import KernelLog
from preflight.units import duration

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
