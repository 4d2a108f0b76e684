"""Writes down faults, time without one, and changes of parts. A routine report costs nothing."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pydantic_core import to_json
from sqlalchemy import Connection

from preflight.analysis.offenders import Fault
from preflight.model.problems import Problem
from preflight.model.report import WHOLE_NODE
from preflight.model.serial_numbers import claims_in, parts_in
from preflight.policy.evidence import Evidence
from preflight.policy.incidents import SAME_FAULT_SECONDS, is_faulty, is_widespread, serial_at_fault
from preflight_server.store import audit, faults, nodes, part_history
from preflight_server.store.node_status import NodeRecord


@dataclass
class FaultRecord:
    """Gathers the changes of many nodes, to write them together."""

    wall_time: float
    begun: dict[str, tuple[list[Problem], Evidence]] = field(default_factory=dict)
    ended: list[str] = field(default_factory=list)
    silenced: list[str] = field(default_factory=list)
    watched_from: dict[str, float] = field(default_factory=dict)
    watched_until: dict[str, float] = field(default_factory=dict)
    listings: dict[str, part_history.Listing] = field(default_factory=dict)

    def note(
        self, name: str, before: NodeRecord, after: NodeRecord, evidence: Evidence
    ) -> NodeRecord:
        """Return `after`, with what must be remembered for the next time."""
        assessment = after.assessment
        has_fault = is_faulty(before.has_fault, assessment.causes)
        if has_fault and not before.has_fault:
            self.begun[name] = assessment.faults, evidence
        elif before.has_fault and not has_fault:
            still_failing = {problem.check for problem in assessment.problems if problem.silence}
            is_silenced = any(cause.check in still_failing for cause in before.assessment.causes)
            (self.silenced if is_silenced else self.ended).append(name)

        heard, last_heard = assessment.reported_at or 0, before.assessment.reported_at or 0
        is_watched = not (assessment.is_silent or has_fault or evidence.overrides.blocks)
        if is_watched != before.is_watched:
            (self.watched_from if is_watched else self.watched_until)[name] = heard

        serials = _digest(evidence)
        if serials != before.serials:
            self.listings[name] = part_history.Listing(
                parts_in(evidence.inventory), heard, last_heard
            )

        if (has_fault, is_watched, serials) == (after.has_fault, after.is_watched, after.serials):
            return after
        return after.but(has_fault=has_fault, is_watched=is_watched, serials=serials)

    def write(self, connection: Connection, now: float) -> None:
        faults.end(connection, self.watched_until, now)
        faults.begin(connection, self.watched_from)
        if self.listings:
            for name, old, new in part_history.revise(connection, self.listings, now):
                message = f"{new.component} is now {new.serial}, in place of {old.serial}"
                audit.append(connection, self.wall_time, "part", name, message)
        if self.ended:
            faults.end_faults(connection, self.ended, self.wall_time, now)
        if self.silenced:
            faults.end_faults(connection, self.silenced, self.wall_time, now, "silenced")
        if self.begun:
            serials = part_history.last_serials(connection, self.begun)
            begun = {name: self._fault(name, serials[name]) for name in self.begun}
            fresh = faults.begin_faults(connection, begun, self.wall_time)
            self._excuse_widespread(connection, {fault.check for fault in fresh})

    def _fault(self, name: str, serials: Mapping[str, str]) -> Fault:
        failing, evidence = self.begun[name]
        # The plainest: a part rather than the node, and by its name rather than its address.
        first = min(failing, key=lambda c: (c.component == WHOLE_NODE, c.component[:1].isdigit()))
        return Fault(
            node=name,
            check=first.check,
            component=first.component,
            began_at=self.wall_time,
            ended_at=None,
            why=first.summary,
            serial=serial_at_fault(failing, serials),
            simulated=evidence.has_simulated_part,
        )

    def _excuse_widespread(self, connection: Connection, checks: Collection[str]) -> None:
        since = self.wall_time - SAME_FAULT_SECONDS
        for check in checks:
            struck = faults.count_begun(connection, check, since)
            # The fleet is counted only if its size could matter.
            if is_widespread(struck, 0) and is_widespread(
                struck, nodes.count_reporting(connection)
            ):
                faults.excuse_as_widespread(connection, check, since)


def _digest(evidence: Evidence) -> str:
    claims = claims_in(evidence.inventory)
    return hashlib.blake2b(to_json(claims), digest_size=8).hexdigest() if claims else ""
