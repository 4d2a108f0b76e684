"""Stores the history of faults, and each node's exposure, from which failure rates are derived.

Exposure is the time in which a node could have been seen to fail: it was reporting, had no fault
and was not blocked by an operator. A fault that was silenced or widespread is excused, and counts
toward no rate or ranking. A report that changes none of this costs no SQL statement.

`names=None` means the whole fleet.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Connection, Row, bindparam, case, func, insert, select, update

from preflight.analysis.forecast import FaultCount
from preflight.analysis.offenders import DAY, WINDOW_SECONDS, NodeRisk, PartHistory, rank_by_risk
from preflight.analysis.offenders import Fault as Fault
from preflight.model.hardware import identified_parts, reported_serials
from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE
from preflight.policy.fault_counting import (
    SAME_FAULT_SECONDS,
    Exemption,
    is_faulty,
    is_widespread,
    serial_at_fault,
)
from preflight.policy.node_evidence import Evidence
from preflight_server.store import audit, part_history
from preflight_server.store.node_status import NodeRecord
from preflight_server.store.nodes import count_reporting
from preflight_server.store.sql import execute_each, is_in, is_in_or_all, select_page
from preflight_server.store.tables import exposure_periods, faults, nodes

RETENTION_SECONDS = 365 * DAY

_BEGIN_EXPOSURE = insert(exposure_periods)
_END_EXPOSURE = update(exposure_periods).filter_by(node=bindparam("name"), ended_at=None)
_END_FAULTS = update(faults).where(is_in(faults.c.node), faults.c.ended_at.is_(None))
_END_SILENCED_FAULTS = _END_FAULTS.values(excuse=func.coalesce(faults.c.excuse, "silenced"))
_IS_COUNTED = faults.c.excuse.is_(None)
_SELECT_COUNTED = select(*(faults.c[name] for name in Fault._fields)).where(_IS_COUNTED)
_IS_OPEN_SINCE = faults.c.ended_at.is_(None) | (faults.c.ended_at >= bindparam("since"))


@dataclass
class FaultRecorder:
    """Collects the changes of many nodes, so that they can be written together."""

    wall_time: float
    begun: dict[str, tuple[list[Problem], Evidence]] = field(default_factory=dict)
    ended: list[str] = field(default_factory=list)
    silenced: list[str] = field(default_factory=list)
    exposure_starts: dict[str, float] = field(default_factory=dict)
    exposure_ends: dict[str, float] = field(default_factory=dict)
    part_changes: dict[str, part_history.PartList] = field(default_factory=dict)

    def observe(
        self, name: str, before: NodeRecord, after: NodeRecord, evidence: Evidence
    ) -> NodeRecord:
        """Collect what changed. Return `after` with the fields for the next comparison."""
        assessment = after.assessment
        has_fault = is_faulty(before.has_fault, assessment.causes)
        if has_fault and not before.has_fault:
            self.begun[name] = assessment.faults, evidence
        elif before.has_fault and not has_fault:
            still_failing = {problem.check for problem in assessment.problems if problem.silence}
            is_silenced = any(cause.check in still_failing for cause in before.assessment.causes)
            (self.silenced if is_silenced else self.ended).append(name)

        reported_at = assessment.reported_at or 0
        is_watched = not (assessment.is_silent or has_fault or evidence.overrides.blocks)
        if is_watched != before.is_watched:
            (self.exposure_starts if is_watched else self.exposure_ends)[name] = reported_at

        claims = reported_serials(evidence.inventory)
        serials = hashlib.blake2b(to_json(claims), digest_size=8).hexdigest() if claims else ""
        if serials != before.serials:
            parts, previous_at = identified_parts(evidence.inventory), before.assessment.reported_at
            self.part_changes[name] = part_history.PartList(parts, reported_at, previous_at or 0)

        if (has_fault, is_watched, serials) == (after.has_fault, after.is_watched, after.serials):
            return after
        return after.with_changes(has_fault=has_fault, is_watched=is_watched, serials=serials)

    def write(self, connection: Connection, now: float) -> None:
        """Store all that was collected. `now` is on the uptime clock."""
        ends = [{"name": name, "ended_at": at} for name, at in self.exposure_ends.items()]
        execute_each(connection, _END_EXPOSURE, [end | {"stored_at": now} for end in ends])
        starts = [{"node": name, "began_at": at} for name, at in self.exposure_starts.items()]
        execute_each(connection, _BEGIN_EXPOSURE, starts)
        if self.part_changes:
            for name, old, new in part_history.record_changes(connection, self.part_changes, now):
                message = f"{new.component} was replaced: now {new.serial}, was {old.serial}"
                audit.append(connection, self.wall_time, "part", name, message)
        ending = {"ended_at": self.wall_time, "stored_at": now}
        if self.ended:
            connection.execute(_END_FAULTS, {**ending, "names": self.ended})
        if self.silenced:
            connection.execute(_END_SILENCED_FAULTS, {**ending, "names": self.silenced})
        if self.begun:
            serials = part_history.load_serials(connection, self.begun)
            begun = {name: self._build_fault(name, serials[name]) for name in self.begun}
            boots = {name: evidence.order.boot_id for name, (_, evidence) in self.begun.items()}
            new_faults = _record_starts(connection, begun, boots, self.wall_time)
            self._excuse_widespread(connection, {fault.check for fault in new_faults})

    def _build_fault(self, name: str, serials: Mapping[str, str]) -> Fault:
        failing, evidence = self.begun[name]
        # Prefer a part to the whole node, and a part's name to its PCI address.
        first = min(failing, key=lambda p: (p.component == WHOLE_NODE, p.component[:1].isdigit()))
        return Fault(
            node=name,
            check=first.cause,
            component=first.component,
            began_at=self.wall_time,
            ended_at=None,
            why=first.summary,
            serial=serial_at_fault(failing, serials),
            simulated=evidence.has_simulated_results,
        )

    def _excuse_widespread(self, connection: Connection, checks: Collection[str]) -> None:
        """Stop counting the faults of checks that have just failed on many nodes at once."""
        since = self.wall_time - SAME_FAULT_SECONDS
        for check in checks:
            is_recent = (faults.c.check == check) & (faults.c.began_at >= since)
            count = connection.execute(select(func.count()).where(is_recent)).scalar_one()
            # The fleet is counted only if there are enough faults for a fleet of any size.
            if is_widespread(count, 0) and is_widespread(count, count_reporting(connection)):
                excuse = update(faults).where(is_recent, _IS_COUNTED).values(excuse="widespread")
                connection.execute(excuse)


def reporting_span(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[float]:
    """Return the first and last times since `since` at which any of the nodes reported, if any."""
    first = select(func.min(exposure_periods.c.began_at)).where(
        is_in_or_all(exposure_periods.c.node, names)
    )
    last = select(func.max(nodes.c.last_report_at)).where(is_in_or_all(nodes.c.name, names))
    times = (connection.scalar(query, {"names": names}) for query in (first, last))
    return [max(time, since) for time in times if time is not None]


def rank_offenders(
    connection: Connection, wall_time: float
) -> tuple[list[NodeRisk], dict[str, PartHistory]]:
    """Rank the nodes by their recent faults. Also return where each moved faulty part is now."""
    recent = load_counted(connection, None, wall_time - WINDOW_SECONDS)
    parts = part_history.locate_parts(connection, {f.serial for f in recent if f.serial})
    return rank_by_risk(recent, parts, wall_time), parts


def count_excused(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[tuple[Exemption, str, int]]:
    """Count the excused faults by excuse and check, the most frequent first."""
    kind = faults.c.excuse, faults.c.check
    query = select(*kind, func.count()).where(~_IS_COUNTED, _IS_OPEN_SINCE).group_by(*kind)
    query = query.where(is_in_or_all(faults.c.node, names)).order_by(func.count().desc(), *kind)
    return list(connection.execute(query, {"names": names, "since": since}).tuples())


def load_exposure(
    connection: Connection, names: Collection[str] | None, wall_time: float
) -> FaultCount:
    """Return the nodes' faults and exposure over the last year.

    A fault counts for the node where it happened, even if its part has since moved.
    """
    start, values = wall_time - RETENTION_SECONDS, {"names": names}
    counted = select(func.count()).where(_IS_COUNTED, faults.c.began_at >= start)
    count = connection.scalars(counted.where(is_in_or_all(faults.c.node, names)), values).one()
    began = case((exposure_periods.c.began_at > start, exposure_periods.c.began_at), else_=start)
    ended = func.coalesce(exposure_periods.c.ended_at, nodes.c.last_report_at)
    query = (
        select(func.sum(ended - began))
        .join_from(exposure_periods, nodes, exposure_periods.c.node == nodes.c.name)
        .where(ended >= began, is_in_or_all(exposure_periods.c.node, names))
    )
    return FaultCount(count, connection.scalar(query, values) or 0.0)


def load_counted(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[Fault]:
    """Return the counted faults that were open at or after `since`, oldest first."""
    query = _SELECT_COUNTED.where(_IS_OPEN_SINCE, is_in_or_all(faults.c.node, names))
    query = query.order_by(faults.c.began_at, faults.c.position)
    rows = connection.execute(query, {"names": names, "since": since}).all()
    return [Fault(*row) for row in rows]


def load_latest(
    connection: Connection, node: str, serials: Collection[str], limit: int
) -> Sequence[Row[Any]]:
    """Return the latest faults of a node, and of these parts in any node, oldest first."""
    query = select(faults).where((faults.c.node == node) | faults.c.serial.in_(serials))
    return select_page(connection, query, limit, None)[0][::-1]


def _record_starts(
    connection: Connection,
    begun: Mapping[str, Fault],
    boots: Mapping[str, str | None],
    wall_time: float,
) -> list[Fault]:
    """Record that faults have begun, and return those that are new.

    If a node's last fault has only just ended, that one is reopened instead.
    """
    is_recent = faults.c.ended_at >= wall_time - SAME_FAULT_SECONDS
    # An excuse covers only the check that it was made for.
    recent = select(faults).where(is_in(faults.c.node), is_recent).order_by(faults.c.position)
    resumed = {
        row.node: row.position
        for row in connection.execute(recent, {"names": list(begun)})
        if row.excuse is None or (row.excuse, row.check) == ("widespread", begun[row.node].check)
    }
    if resumed:
        reopen = update(faults).where(faults.c.position.in_(resumed.values()))
        connection.execute(reopen.values(ended_at=None, stored_at=None))
    new = [fault for name, fault in begun.items() if name not in resumed]
    rows = [fault._asdict() | {"boot_id": boots[fault.node]} for fault in new]
    execute_each(connection, insert(faults), rows)
    return new
