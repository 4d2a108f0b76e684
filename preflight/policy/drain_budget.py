"""Limits how many nodes are drained, so that one wrong profile or check cannot empty a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import Field

from preflight.model.problems import Problem
from preflight.model.report import Record
from preflight.model.settings import Settings
from preflight.model.units import counted, duration
from preflight.policy.drain_state import Drain, Obstacle


class Usage(Record):
    """The part of the budget that is stored."""

    # When each node was drained for a fault. It stays after the node's return, since it is the
    # rate of faults that gives a bug away.
    recent: dict[str, float] = Field(default_factory=dict)
    tripped_at: float | None = None
    cause: str = ""


@dataclass(frozen=True)
class Budget:
    """The budget at one moment. Holds have one of their own, half as large, and never trip it."""

    usage: Usage
    drains: Mapping[str, Drain]  # those that count, by node
    nodes: int
    settings: Settings
    now: float

    @property
    def window_limit(self) -> int:
        return self._limit(self.settings.drain_window_pct)

    @property
    def total_limit(self) -> int:
        return self._limit(self.settings.drain_total_pct)

    @property
    def recent(self) -> dict[str, float]:
        return {node: time for node, time in self.usage.recent.items() if self._is_recent(time)}

    @property
    def drained(self) -> int:
        """How many nodes are out for a fault."""
        return sum(not drain.is_hold for drain in self.drains.values())

    def claim(self, node: str, cause: Problem) -> tuple["Budget", Obstacle | None]:
        """Make room for one more drain, or say why there is none. A fault then trips the budget."""
        if self.usage.tripped_at is not None:
            return self, "tripped"
        if cause.is_hold:
            held = [drain.since for drain in self.drains.values() if drain.is_hold]
            lately = sum(map(self._is_recent, held))
            fits = lately < self.window_limit // 2 and len(held) < self.total_limit // 2
            return self, None if fits else "no-room"
        recent = self.recent | {node: self.now}
        if len(recent) > self.window_limit:
            span = duration(self.settings.drain_window)
            limit = f"{counted(self.window_limit, 'node')} in {span}"
        elif self.drained >= self.total_limit:
            limit = f"{counted(self.total_limit, 'node')} in all"
        else:
            return replace(self, usage=Usage(recent=recent)), None
        why = f"draining {node} would pass the limit of {limit}; it has {cause.summary}"
        tripped = Usage(recent=self.recent, tripped_at=self.now, cause=why)
        return replace(self, usage=tripped), "tripped"

    def with_drain(self, node: str, drain: Drain | None) -> "Budget":
        """Return the budget in which this is the node's drain."""
        drain = drain if drain and drain.is_counted else None
        if drain == self.drains.get(node):
            return self
        others = {name: each for name, each in self.drains.items() if name != node}
        return replace(self, drains=others | {node: drain} if drain else others)

    def _is_recent(self, time: float) -> bool:
        return time > self.now - self.settings.drain_window

    def _limit(self, pct: float) -> int:
        return max(self.settings.drain_at_least, int(self.nodes * pct / 100))
