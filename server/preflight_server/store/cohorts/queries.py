"""Reads the cohorts' stored results and members, for the features. It analyses nothing."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, func, select

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.cohorts import Cohort
from preflight.analysis.stragglers.columns import Member
from preflight.analysis.stragglers.distribution import Distribution
from preflight.model.comparisons import Alert, Comparison, Straggler
from preflight_server.store.cohorts.member_encoding import decode_member
from preflight_server.store.cohorts.members import CHECKSUM, COHORT
from preflight_server.store.cohorts.results import CohortSummary
from preflight_server.store.cohorts.suspects import IS_LISTED
from preflight_server.store.sql import is_in
from preflight_server.store.tables import cohorts, members, suspects

_SELECT_ANALYSED = select(cohorts.c.id, cohorts.c.definition, cohorts.c.judgement).where(
    cohorts.c.definition.is_not(None), cohorts.c.judgement.is_not(None)
)
# A cohort's suspects are joined into one text, since SQLite's driver releases the GIL at each row.
_SELECT_SUSPECTS = select(func.aggregate_strings(suspects.c.body, "\n")).where(
    suspects.c.cohort == cohorts.c.id
)
_SELECT_ALL = _SELECT_ANALYSED.add_columns(
    _SELECT_SUSPECTS.where(IS_LISTED).scalar_subquery().label("suspects")
)
_SELECT_BY_NODE = (
    _SELECT_ANALYSED.add_columns(
        _SELECT_SUSPECTS.where(suspects.c.node == bindparam("name"))
        .scalar_subquery()
        .label("suspects"),
        members.c.body,
    )
    .join_from(members, cohorts, members.c.cohort == cohorts.c.id)
    .where(members.c.node == bindparam("name"))
)

_SELECT_DEFINITIONS = select(cohorts.c.definition).where(cohorts.c.definition.is_not(None))
_SELECT_MEMBERS = select(members.c.cohort, members.c.newest_at, members.c.body).where(
    is_in(members.c.node),
    is_in(members.c.cohort + "", "ids"),  # or SQLite tries every cohort for every node
)


@dataclass(frozen=True)
class CohortResult:
    """The latest analysis of one cohort."""

    cohort: Cohort
    comparison: Comparison
    distribution: Distribution
    alerts: tuple[Alert, ...]
    stragglers: list[Straggler]  # the slowest first

    @cached_property
    def worst_by_node(self) -> dict[str, Straggler]:
        """Return each straggling node's slowest part, the slowest node first."""
        worst: dict[str, Straggler] = {}
        for straggler in self.stragglers:
            worst.setdefault(straggler.node, straggler)
        return worst


class LatestRun(NamedTuple):
    """One node's latest run in a cohort, with its time on the uptime clock."""

    cohort: Cohort
    time: float
    member: Member


def load_all_results(connection: Connection) -> list[CohortResult]:
    """Return the result of every cohort of speeds that has been analysed."""
    return [result for row in connection.execute(_SELECT_ALL) if (result := _parse_result(row))]


def load_node_results(connection: Connection, name: str) -> list[tuple[CohortResult, History]]:
    """Return each of a node's cohorts, with only that node's stragglers, and its history there."""
    results = []
    for row in connection.execute(_SELECT_BY_NODE, {"name": name}):
        if result := _parse_result(row):
            results.append((result, History.from_member(decode_member(row.body))))
    return results


def load_members(connection: Connection, names: Collection[str]) -> list[tuple[str, Member, bool]]:
    """Return these nodes' members as (cohort id, member, whether its last run is analysed)."""
    query = (
        select(members.c.cohort, members.c.body, members.c.last_change <= cohorts.c.changes_judged)
        .join_from(members, cohorts, members.c.cohort == cohorts.c.id)
        .where(is_in(members.c.node), members.c.workload != CHECKSUM)
    )
    rows = connection.execute(query, {"names": names}).all()
    return [(cohort, decode_member(body), bool(is_judged)) for cohort, body, is_judged in rows]


def load_definitions(connection: Connection, ids: Collection[str]) -> list[Cohort]:
    """Return the definitions of the cohorts with these ids."""
    query = select(cohorts.c.definition).where(is_in(cohorts.c.id, "ids"))
    return list(map(COHORT.validate_json, connection.scalars(query, {"ids": list(ids)})))


def load_other_members(
    connection: Connection, cohort: str, names: Collection[str], limit: int
) -> list[Member]:
    """Return the cohort's members other than these nodes, the most recent run first."""
    query = select(members.c.body).where(members.c.cohort == cohort, ~is_in(members.c.node))
    query = query.order_by(members.c.last_change.desc()).limit(limit)
    return list(map(decode_member, connection.scalars(query, {"names": names}).all()))


def load_speeds(
    connection: Connection, names: Collection[str], metrics: Collection[str]
) -> dict[str, list[LatestRun]]:
    """Return, for each metric, the nodes' latest runs of the workload that most of them ran.

    A tie goes to the newest workload. A workload may span cohorts, since a job waits for a slower
    model of GPU just as it does for a faulty one.
    """
    defined = map(COHORT.validate_json, connection.scalars(_SELECT_DEFINITIONS))
    wanted = {
        cohort.id: cohort
        for cohort in defined
        if cohort.metric in metrics and cohort.better == "higher"
    }
    by_workload = defaultdict[str, list[LatestRun]](list)
    for cohort, time, body in connection.execute(_SELECT_MEMBERS, {"names": names, "ids": wanted}):
        by_workload[wanted[cohort].workload].append(
            LatestRun(wanted[cohort], time, decode_member(body))
        )
    best_last = sorted(
        by_workload.values(), key=lambda runs: (len(runs), max(run.time for run in runs))
    )
    return {runs[0].cohort.metric: runs for runs in best_last}


def _parse_result(row: Row[Any]) -> CohortResult | None:
    summary = CohortSummary.model_validate_json(row.judgement)
    if not (summary.comparison and summary.distribution):
        return None
    slow = map(Straggler.model_validate_json, row.suspects.split("\n") if row.suspects else ())
    return CohortResult(
        cohort=COHORT.validate_json(row.definition),
        comparison=summary.comparison,
        distribution=summary.distribution,
        alerts=summary.alerts,
        stragglers=sorted(
            slow, key=lambda straggler: (-straggler.loss_pct, straggler.node, straggler.component)
        ),
    )
