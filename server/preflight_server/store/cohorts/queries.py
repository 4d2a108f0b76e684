"""How each cohort was judged and who is in it, as it was saved. Nothing is judged here."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, func, select

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.columns import Member
from preflight.analysis.stragglers.thresholds import Distribution
from preflight.model.comparisons import Alert, Comparison, Straggler
from preflight_server.store.cohorts.member_encoding import from_text
from preflight_server.store.cohorts.members import CHECKSUM, COHORT
from preflight_server.store.cohorts.results import Summary
from preflight_server.store.cohorts.suspects import IS_LISTED
from preflight_server.store.sql import among
from preflight_server.store.tables import cohorts, members, suspects

_SPEEDS = select(cohorts.c.id, cohorts.c.definition, cohorts.c.judgement).where(
    cohorts.c.definition.is_not(None), cohorts.c.judgement.is_not(None)
)
# A cohort's suspects come as one text: SQLite's driver gives up the interpreter at each row.
_SUSPECTS = select(func.aggregate_strings(suspects.c.body, "\n")).where(
    suspects.c.cohort == cohorts.c.id
)
_ALL = _SPEEDS.add_columns(_SUSPECTS.where(IS_LISTED).scalar_subquery().label("suspects"))
_OF_NODE = (
    _SPEEDS.add_columns(
        _SUSPECTS.where(suspects.c.node == bindparam("name")).scalar_subquery().label("suspects"),
        members.c.body,
    )
    .join_from(members, cohorts, members.c.cohort == cohorts.c.id)
    .where(members.c.node == bindparam("name"))
)


@dataclass(frozen=True)
class Standing:
    cohort: Cohort
    comparison: Comparison
    distribution: Distribution
    alerts: tuple[Alert, ...]
    stragglers: list[Straggler]  # the slowest first

    @cached_property
    def worst_by_node(self) -> dict[str, Straggler]:
        worst: dict[str, Straggler] = {}
        for straggler in self.stragglers:
            worst.setdefault(straggler.node, straggler)
        return worst


def of_fleet(connection: Connection) -> list[Standing]:
    return [standing for row in connection.execute(_ALL) if (standing := _standing(row))]


def of_node(connection: Connection, name: str) -> list[tuple[Standing, History]]:
    """Each of its cohorts, with only its own stragglers, and its parts there."""
    found = []
    for row in connection.execute(_OF_NODE, {"name": name}):
        if standing := _standing(row):
            found.append((standing, History.of(from_text(row.body))))
    return found


def members_among(connection: Connection, names: Collection[str]) -> list[tuple[str, Member, bool]]:
    """Each with its cohort's id, and whether its latest run has been judged."""
    query = (
        select(members.c.cohort, members.c.body, members.c.last_change <= cohorts.c.changes_judged)
        .join_from(members, cohorts, members.c.cohort == cohorts.c.id)
        .where(among(members.c.node), members.c.workload != CHECKSUM)
    )
    rows = connection.execute(query, {"names": names}).all()
    return [(cohort, from_text(body), bool(is_judged)) for cohort, body, is_judged in rows]


def cohorts_among(connection: Connection, ids: Collection[str]) -> list[Cohort]:
    query = select(cohorts.c.definition).where(among(cohorts.c.id, "ids"))
    return list(map(COHORT.validate_json, connection.scalars(query, {"ids": list(ids)})))


def latest_outside(
    connection: Connection, cohort: str, names: Collection[str], limit: int
) -> list[Member]:
    """The cohort's other members, the latest to run first."""
    query = select(members.c.body).where(members.c.cohort == cohort, ~among(members.c.node))
    query = query.order_by(members.c.last_change.desc()).limit(limit)
    return list(map(from_text, connection.scalars(query, {"names": names}).all()))


def _standing(row: Row[Any]) -> Standing | None:
    summary = Summary.model_validate_json(row.judgement)
    if not (summary.comparison and summary.distribution):
        return None
    slow = map(Straggler.model_validate_json, row.suspects.split("\n") if row.suspects else ())
    return Standing(
        cohort=COHORT.validate_json(row.definition),
        comparison=summary.comparison,
        distribution=summary.distribution,
        alerts=summary.alerts,
        stragglers=sorted(slow, key=lambda each: (-each.loss_pct, each.node, each.component)),
    )


# MERGED: What a forecast reads of the benchmarks: a set's latest speeds.


_COHORTS = select(cohorts.c.definition).where(cohorts.c.definition.is_not(None))
_MEMBERS = select(members.c.cohort, members.c.newest_at, members.c.body).where(
    among(members.c.node),
    among(members.c.cohort + "", "ids"),  # or SQLite tries every cohort for every node
)


class Measured(NamedTuple):
    cohort: Cohort
    time: float
    member: Member


def speeds_of(
    connection: Connection, names: Collection[str], metrics: Collection[str]
) -> dict[str, list[Measured]]:
    """By metric, the runs of the one workload that most of the nodes have; of equals, the newest.

    A workload may span cohorts: a job waits for a slower model of GPU as for a faulty one.
    """
    defined = map(COHORT.validate_json, connection.scalars(_COHORTS))
    wanted = {it.id: it for it in defined if it.metric in metrics and it.better == "higher"}
    by_workload = defaultdict[str, list[Measured]](list)
    for cohort, time, body in connection.execute(_MEMBERS, {"names": names, "ids": wanted}):
        by_workload[wanted[cohort].workload].append(Measured(wanted[cohort], time, from_text(body)))
    best_last = sorted(
        by_workload.values(), key=lambda runs: (len(runs), max(r.time for r in runs))
    )
    return {runs[0].cohort.metric: runs for runs in best_last}
