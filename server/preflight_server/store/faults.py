"""Stores the history of faults, and each node's exposure, from which failure rates are derived.

Exposure is the time in which a node could have been seen to fail: it was reporting, had no fault
and was not blocked by an operator. A fault that was silenced or widespread is excused, and counts
toward no rate or ranking.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, case, func, insert, select, update

from preflight.analysis.offenders import DAY, WINDOW_SECONDS, NodeRisk, PartHistory, rank_by_risk
from preflight.analysis.offenders import Fault as Fault
from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE
from preflight.model.serial_numbers import identified_parts, reported_serials
from preflight.policy.evidence import Evidence
from preflight.policy.fault_counting import (
    SAME_FAULT_SECONDS,
    Exemption,
    is_faulty,
    is_widespread,
    serial_at_fault,
)
from preflight_server.store import audit, nodes, part_history
from preflight_server.store.node_status import NodeRecord
from preflight_server.store.sql import is_in
from preflight_server.store.tables import exposure_periods, faults, nodes

RETENTION_SECONDS = 365 * DAY

_END_EXPOSURE = update(exposure_periods).where(
    exposure_periods.c.node == bindparam("name"), exposure_periods.c.ended_at.is_(None)
)


_IS_COUNTED = faults.c.excuse.is_(None)
_SELECT_COUNTED = select(*(faults.c[name] for name in Fault._fields)).where(_IS_COUNTED)
_IS_OPEN_SINCE = faults.c.ended_at.is_(None) | (faults.c.ended_at >= bindparam("since"))
_SELECT_IN_ORDER = _SELECT_COUNTED.where(_IS_OPEN_SINCE).order_by(
    faults.c.began_at, faults.c.position
)


class Exposure(NamedTuple):
    """A number of faults, and the node time in which they happened."""

    faults: int
    node_seconds: float  # of exposure
    since: float | None


def begin_exposure(connection: Connection, times: Mapping[str, float]) -> None:
    """Start a period of exposure for each node, at its given time."""
    if times:
        rows = [{"node": name, "began_at": time} for name, time in times.items()]
        connection.execute(insert(exposure_periods), rows)


def end_exposure(connection: Connection, times: Mapping[str, float], now: float) -> None:
    """End each node's open period of exposure, at its given time."""
    if times:
        rows = [{"name": name, "ended_at": time, "stored_at": now} for name, time in times.items()]
        connection.execute(_END_EXPOSURE, rows)


def reporting_span(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[float]:
    """Return the first and last times since `since` at which any of the nodes reported.

    The list is empty if none has reported. `names=None` means the whole fleet.
    """
    first, last = (
        select(func.min(exposure_periods.c.began_at)),
        select(func.max(nodes.c.last_report_at)),
    )
    if names is not None:
        first, last = first.where(is_in(exposure_periods.c.node)), last.where(is_in(nodes.c.name))
    times = (connection.scalar(query, {"names": names}) for query in (first, last))
    return [max(time, since) for time in times if time is not None]


def rank_offenders(
    connection: Connection, wall_time: float
) -> tuple[list[NodeRisk], dict[str, PartHistory]]:
    """Rank the nodes by their recent faults. Also return where each moved faulty part is now."""
    recent = load_counted(connection, None, wall_time - WINDOW_SECONDS)
    parts = part_history.locate_parts(
        connection, {fault.serial for fault in recent if fault.serial}
    )
    return rank_by_risk(recent, parts, wall_time), parts


def count_excused(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[tuple[Exemption, str, int]]:
    """Count the excused faults by excuse and check, the most frequent first."""
    kind = faults.c.excuse, faults.c.check
    query = select(*kind, func.count()).where(~_IS_COUNTED, _IS_OPEN_SINCE).group_by(*kind)
    if names is not None:
        query = query.where(is_in(faults.c.node))
    query = query.order_by(func.count().desc(), *kind)
    return list(connection.execute(query, {"names": names, "since": since}).tuples())


def load_exposure(
    connection: Connection, names: Collection[str] | None, wall_time: float
) -> Exposure:
    """Return the nodes' faults and exposure over the last year.

    A fault counts for the node where it happened, even if its part has since moved.
    """
    start = wall_time - RETENTION_SECONDS
    query = select(func.count()).where(_IS_COUNTED, faults.c.began_at >= start)
    if names is not None:
        query = query.where(is_in(faults.c.node))
    count = connection.execute(query, {"names": names}).scalar_one()
    return Exposure(count, *_sum_exposure(connection, names, start))


def load_counted(
    connection: Connection, names: Collection[str] | None, since: float
) -> list[Fault]:
    """Return the counted faults that were open at or after `since`, oldest first.

    `names=None` means the whole fleet.
    """
    query = _SELECT_IN_ORDER if names is None else _SELECT_IN_ORDER.where(is_in(faults.c.node))
    rows = connection.execute(query, {"names": names, "since": since}).all()
    return [Fault(*row) for row in rows]


def record_starts(
    connection: Connection, begun: Mapping[str, Fault], wall_time: float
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
    if new := [fault for name, fault in begun.items() if name not in resumed]:
        connection.execute(insert(faults), [fault._asdict() for fault in new])
    return new


def record_ends(
    connection: Connection,
    names: Collection[str],
    wall_time: float,
    now: float,
    excuse: Exemption | None = None,
) -> None:
    """End the nodes' open faults, and excuse them if `excuse` is given."""
    open_faults = update(faults).where(is_in(faults.c.node), faults.c.ended_at.is_(None))
    values = {"ended_at": wall_time, "stored_at": now}
    excused = {"excuse": func.coalesce(faults.c.excuse, excuse)} if excuse else {}
    connection.execute(open_faults.values(**values, **excused), {"names": names})


def count_started(connection: Connection, check: str, since: float) -> int:
    """Count the faults of a check that began at or after `since`."""
    query = select(func.count()).where(faults.c.check == check, faults.c.began_at >= since)
    return connection.execute(query).scalar_one()


def excuse_as_widespread(connection: Connection, check: str, since: float) -> None:
    """Excuse the faults of a check that began at or after `since`."""
    matching = update(faults).where(
        faults.c.check == check, faults.c.began_at >= since, _IS_COUNTED
    )
    connection.execute(matching.values(excuse="widespread"))


def _sum_exposure(
    connection: Connection, names: Collection[str] | None, since: float
) -> tuple[float, float | None]:
    """Return the seconds of exposure since a time, and when the first of them was."""
    began = case((exposure_periods.c.began_at > since, exposure_periods.c.began_at), else_=since)
    ended = func.coalesce(exposure_periods.c.ended_at, nodes.c.last_report_at)
    query = select(func.sum(ended - began), func.min(began)).where(ended >= began)
    query = query.join_from(exposure_periods, nodes, exposure_periods.c.node == nodes.c.name)
    if names is not None:
        query = query.where(is_in(exposure_periods.c.node))
    seconds, first = connection.execute(query, {"names": names}).one()
    return seconds or 0.0, first


# MERGED: Records when faults begin and end, how long nodes run without one, and changes of parts.
# A report that changes none of these costs no SQL statement.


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
        """Collect what changed between two records of a node.

        Return `after`, with the fields that the next comparison needs.
        """
        assessment = after.assessment
        has_fault = is_faulty(before.has_fault, assessment.causes)
        if has_fault and not before.has_fault:
            self.begun[name] = assessment.faults, evidence
        elif before.has_fault and not has_fault:
            still_failing = {problem.check for problem in assessment.problems if problem.silence}
            is_silenced = any(cause.check in still_failing for cause in before.assessment.causes)
            (self.silenced if is_silenced else self.ended).append(name)

        reported_at, previous_report_at = (
            assessment.reported_at or 0,
            before.assessment.reported_at or 0,
        )
        is_watched = not (assessment.is_silent or has_fault or evidence.overrides.blocks)
        if is_watched != before.is_watched:
            (self.exposure_starts if is_watched else self.exposure_ends)[name] = reported_at

        serials = _digest_serials(evidence)
        if serials != before.serials:
            self.part_changes[name] = part_history.PartList(
                identified_parts(evidence.inventory), reported_at, previous_report_at
            )

        if (has_fault, is_watched, serials) == (after.has_fault, after.is_watched, after.serials):
            return after
        return after.with_changes(has_fault=has_fault, is_watched=is_watched, serials=serials)

    def write(self, connection: Connection, now: float) -> None:
        """Store all that was collected. `now` is on the uptime clock."""
        end_exposure(connection, self.exposure_ends, now)
        begin_exposure(connection, self.exposure_starts)
        if self.part_changes:
            for name, old, new in part_history.record_changes(connection, self.part_changes, now):
                message = f"{new.component} was replaced: now {new.serial}, was {old.serial}"
                audit.append(connection, self.wall_time, "part", name, message)
        if self.ended:
            record_ends(connection, self.ended, self.wall_time, now)
        if self.silenced:
            record_ends(connection, self.silenced, self.wall_time, now, "silenced")
        if self.begun:
            serials = part_history.load_serials(connection, self.begun)
            begun = {name: self._build_fault(name, serials[name]) for name in self.begun}
            new_faults = record_starts(connection, begun, self.wall_time)
            self._excuse_widespread(connection, {fault.check for fault in new_faults})

    def _build_fault(self, name: str, serials: Mapping[str, str]) -> Fault:
        failing, evidence = self.begun[name]
        # Prefer a part to the whole node, and a part's name to its PCI address.
        first = min(failing, key=lambda p: (p.component == WHOLE_NODE, p.component[:1].isdigit()))
        return Fault(
            node=name,
            check=first.check,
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
            count = count_started(connection, check, since)
            if not is_widespread(count, 0):  # too few for a fleet of any size, so do not count it
                continue
            if is_widespread(count, nodes.count_reporting(connection)):
                excuse_as_widespread(connection, check, since)


def _digest_serials(evidence: Evidence) -> str:
    claims = reported_serials(evidence.inventory)
    return hashlib.blake2b(to_json(claims), digest_size=8).hexdigest() if claims else ""
