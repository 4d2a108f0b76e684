"""What changed lately. Counters only ever grow, so their totals say little about now."""

from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.base import Node
from preflight.checks.facts import Facts
from preflight.machine.readings import Gap, GapError, Reading, need
from preflight.model.units import duration


@dataclass(frozen=True)
class Growth:
    count: int
    seconds: float
    since_boot: bool

    @property
    def per_minute(self) -> float:
        """A span of under a minute counts as one, so that one error is never called a flood."""
        return self.count * 60 / max(self.seconds, 60)

    @property
    def span(self) -> str:
        return "since boot" if self.since_boot else f"in the last {duration(self.seconds)}"


def growth(node: Node, counter: Callable[[Facts], Reading[int]]) -> Growth:
    """How far a counter has risen since its oldest recent reading, or with none, since boot."""
    total = need(counter(node.facts))
    for facts in node.earlier:
        before = _attempt(counter, facts)
        if before is not None and before <= total:  # else it was reset meanwhile
            return Growth(total - before, node.seconds_since(facts), since_boot=False)
    uptime = need(node.facts.uptime) if total else 0
    return Growth(total, uptime, since_boot=True)


def seconds_true(node: Node, condition: Callable[[Facts], Reading[bool]]) -> float:
    """For how long something that is true now has been seen to be, without a break."""
    seconds = 0.0
    for facts in reversed(node.earlier):
        if not _attempt(condition, facts):
            break
        seconds = node.seconds_since(facts)
    return seconds


def _attempt(look: Callable[[Facts], Reading[int]], facts: Facts) -> int | None:
    """The part may not have been there, or not readable, at that time."""
    try:
        value = look(facts)
    except (GapError, LookupError):
        return None
    return None if isinstance(value, Gap) else value
