"""Compares check runs, to tell how fast a counter grows or how long a state has lasted.

Error counters only ever grow, so their totals say little about the present.
"""

from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.base import Node
from preflight.checks.facts import Facts
from preflight.machine.readings import Gap, GapError, Reading, need
from preflight.model.units import format_duration


@dataclass(frozen=True)
class CounterGrowth:
    """How much a counter grew, and over what time."""

    count: int
    seconds: float
    since_boot: bool

    @property
    def per_minute(self) -> float:
        """The rate. Less than a minute counts as a minute, so that one error is never a flood."""
        return self.count * 60 / max(self.seconds, 60)

    @property
    def span(self) -> str:
        """The time span in words, for a message."""
        return "since boot" if self.since_boot else f"in the last {format_duration(self.seconds)}"


def counter_growth(node: Node, counter: Callable[[Facts], Reading[int]]) -> CounterGrowth:
    """Return how much a counter grew since its oldest recent reading, or else since boot."""
    total = need(counter(node.facts))
    for facts in node.earlier:
        before = _read_earlier(counter, facts)
        if before is not None and before <= total:  # otherwise the counter was reset
            return CounterGrowth(total - before, node.seconds_since(facts), since_boot=False)
    uptime = need(node.facts.uptime) if total else 0
    return CounterGrowth(total, uptime, since_boot=True)


def seconds_lasted(node: Node, condition: Callable[[Facts], Reading[bool]]) -> float:
    """Return for how long a condition that is true now has been true at every check run."""
    seconds = 0.0
    for facts in reversed(node.earlier):
        if not _read_earlier(condition, facts):
            break
        seconds = node.seconds_since(facts)
    return seconds


def _read_earlier(read: Callable[[Facts], Reading[int]], facts: Facts) -> int | None:
    """Return a value from earlier facts, or None if the part was missing or unreadable then."""
    try:
        value = read(facts)
    except (GapError, LookupError):
        return None
    return None if isinstance(value, Gap) else value
