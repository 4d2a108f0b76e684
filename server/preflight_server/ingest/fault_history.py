"""Records when faults begin and end, how long nodes run without one, and changes of parts.

A report that changes none of these costs no SQL statement.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pydantic_core import to_json
from sqlalchemy import Connection

from preflight.analysis.offenders import Fault
from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE
from preflight.model.serial_numbers import identified_parts, reported_serials
from preflight.policy.evidence import Evidence
from preflight.policy.fault_counting import (
    SAME_FAULT_SECONDS,
    is_faulty,
    is_widespread,
    serial_at_fault,
)
from preflight_server.store import audit, faults, nodes, part_history
from preflight_server.store.node_status import NodeRecord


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
        faults.end_exposure(connection, self.exposure_ends, now)
        faults.begin_exposure(connection, self.exposure_starts)
        if self.part_changes:
            for name, old, new in part_history.record_changes(connection, self.part_changes, now):
                message = f"{new.component} was replaced: now {new.serial}, was {old.serial}"
                audit.append(connection, self.wall_time, "part", name, message)
        if self.ended:
            faults.record_ends(connection, self.ended, self.wall_time, now)
        if self.silenced:
            faults.record_ends(connection, self.silenced, self.wall_time, now, "silenced")
        if self.begun:
            serials = part_history.load_serials(connection, self.begun)
            begun = {name: self._build_fault(name, serials[name]) for name in self.begun}
            new_faults = faults.record_starts(connection, begun, self.wall_time)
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
            count = faults.count_started(connection, check, since)
            if not is_widespread(count, 0):  # too few for a fleet of any size, so do not count it
                continue
            if is_widespread(count, nodes.count_reporting(connection)):
                faults.excuse_as_widespread(connection, check, since)


def _digest_serials(evidence: Evidence) -> str:
    claims = reported_serials(evidence.inventory)
    return hashlib.blake2b(to_json(claims), digest_size=8).hexdigest() if claims else ""
