"""Limits how many nodes are drained, so that one wrong profile or check cannot empty a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.problems import Problem
from preflight.model.settings import Settings
from preflight.model.units import format_count, format_duration
from preflight.policy.drain_state import Drain, Obstacle


class BudgetUsage(Record):
    """The part of the drain budget that is stored."""

    # When each node was drained for a fault. An entry stays after its node returns, because it is
    # the rate of faults that reveals a wrong profile or check.
    recent: dict[str, float] = Field(default_factory=dict)
    tripped_at: float | None = None
    cause: str = ""  # what tripped the budget


@dataclass(frozen=True)
class DrainBudget:
    """The drain budget at one moment.

    Temporary drains have a separate budget, half as large, and never trip this one.
    """

    usage: BudgetUsage
    drains: Mapping[str, Drain]  # by node; only those that count against the budget
    nodes: int  # in the whole fleet
    settings: Settings
    now: float

    @property
    def window_limit(self) -> int:
        """How many nodes may be drained for faults within `drain_window`."""
        return self._limit(self.settings.drain_window_pct)

    @property
    def total_limit(self) -> int:
        """How many nodes may be out of service for faults at once."""
        return self._limit(self.settings.drain_total_pct)

    @property
    def recent(self) -> dict[str, float]:
        """When each node was drained for a fault, within `drain_window`."""
        return {node: time for node, time in self.usage.recent.items() if self._is_recent(time)}

    @property
    def drained(self) -> int:
        """How many nodes are out of service for a fault."""
        return sum(not drain.is_temporary for drain in self.drains.values())

    def claim(self, node: str, cause: Problem) -> tuple["DrainBudget", Obstacle | None]:
        """Count one more drain. Return the new budget, and the obstacle if the drain does not fit.

        A fault that does not fit trips the budget.
        """
        if self.usage.tripped_at is not None:
            return self, "tripped"
        if cause.is_temporary:
            return self, None if self._has_room_for_temporary_drain(cause) else "no-room"
        recent = self.recent | {node: self.now}
        if len(recent) > self.window_limit:
            window = format_duration(self.settings.drain_window)
            limit = f"{format_count(self.window_limit, 'node')} in {window}"
        elif self.drained >= self.total_limit:
            limit = f"{format_count(self.total_limit, 'node')} in total"
        else:
            return replace(self, usage=BudgetUsage(recent=recent)), None
        message = f"draining {node} would exceed the limit of {limit}; its fault is {cause.summary}"
        tripped = BudgetUsage(recent=self.recent, tripped_at=self.now, cause=message)
        return replace(self, usage=tripped), "tripped"

    def with_drain(self, node: str, drain: Drain | None) -> "DrainBudget":
        """Return the budget with one node's drain set, or removed if it is None or not counted."""
        drain = drain if drain and drain.is_counted else None
        if drain == self.drains.get(node):
            return self
        drains = {name: other for name, other in self.drains.items() if name != node}
        return replace(self, drains=drains | {node: drain} if drain else drains)

    def _has_room_for_temporary_drain(self, cause: Problem) -> bool:
        """Return whether it fits. A routine drain takes only the room that the others leave."""
        temporary = [drain for drain in self.drains.values() if drain.is_temporary]
        if cause.drain == "benchmark":
            return len(temporary) < self.total_limit // 2
        start_times = [drain.since for drain in temporary if not drain.is_routine]
        in_window = sum(map(self._is_recent, start_times))
        return in_window < self.window_limit // 2 and len(start_times) < self.total_limit // 2

    def _is_recent(self, time: float) -> bool:
        return time > self.now - self.settings.drain_window

    def _limit(self, pct: float) -> int:
        return max(self.settings.drain_at_least, int(self.nodes * pct / 100))
