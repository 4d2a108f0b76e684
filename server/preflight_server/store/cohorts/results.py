"""Stores and reads the results of analysing each cohort, so that no query has to analyse it again.

Working out an update only reads. It is then saved a few nodes at a time, so that no report waits
long for the database.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, func, select, update

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.cohort_arrays import Member
from preflight.analysis.stragglers.cohorts import Cohort, RunSummary
from preflight.analysis.stragglers.detection import Distribution
from preflight.model.api import LatestResult
from preflight.model.base_record import Record
from preflight.model.comparisons import (
    Alert,
    Comparison,
    DatedSuspect,
    Mismatch,
    Straggler,
    StragglerAnalysis,
    Suspect,
)
from preflight_server.store.cohorts.member_encoding import decode_member
from preflight_server.store.cohorts.members import CHECKSUM, COHORT
from preflight_server.store.cohorts.suspects import IS_LISTED, SUSPECT, replace_suspects
from preflight_server.store.sql import is_in
from preflight_server.store.tables import cohorts, members, suspects

NODES_PER_STEP = 25  # saved at a time
SPEED_COLUMN = RunSummary._fields.index("speed")  # of a member's `numbers`

_SELECT_SUSPECTS = (
    select(suspects.c.node, suspects.c.body)
    .where(is_in(suspects.c.node))
    .order_by(suspects.c.node, suspects.c.cohort, suspects.c.component)
)
_SELECT_ANALYSED = select(*cohorts.c["id", "definition", "judgement", "is_simulated"]).where(
    cohorts.c.definition.is_not(None), cohorts.c.judgement.is_not(None)
)
# A cohort's suspects are joined into one text, since SQLite's driver releases the GIL at each row.
_JOIN_SUSPECTS = select(func.aggregate_strings(suspects.c.body, "\n")).where(
    suspects.c.cohort == cohorts.c.id
)
_NODE_SUSPECTS = _JOIN_SUSPECTS.where(suspects.c.node == bindparam("name")).label("suspects")
_SELECT_ALL = _SELECT_ANALYSED.add_columns(_JOIN_SUSPECTS.where(IS_LISTED).label("suspects"))
_SELECT_BY_NODE = (
    _SELECT_ANALYSED.add_columns(_NODE_SUSPECTS, members.c.body)
    .join_from(members, cohorts, members.c.cohort == cohorts.c.id)
    .where(members.c.node == bindparam("name"))
)
_SELECT_SPEEDS = (
    select(members.c.body)
    .join_from(members, cohorts, members.c.cohort == cohorts.c.id)
    .where(is_in(members.c.node), members.c.workload != CHECKSUM)
)
_SELECT_DEFINITIONS = select(cohorts.c.definition).where(cohorts.c.definition.is_not(None))
_SELECT_MEMBERS = select(members.c.cohort, members.c.newest_at, members.c.body).where(
    is_in(members.c.node),
    is_in(members.c.cohort + "", "ids"),  # or SQLite tries every cohort for every node
)

_ID = bindparam("cohort_id", type_=cohorts.c.id.type)
_SELECT_STALE = select(cohorts.c.id, cohorts.c.changes).where(
    cohorts.c.changes > cohorts.c.changes_judged
)
_SELECT_IF_STALE = select(*(column for column in cohorts.c if column.name != "judgement")).where(
    cohorts.c.id == _ID, cohorts.c.changes_judged < bindparam("wanted")
)
_UPDATE_IF_UNCHANGED = update(cohorts).where(
    cohorts.c.id == _ID,
    cohorts.c.birth == bindparam("same_birth"),
    cohorts.c.saves == bindparam("saves_before"),
)
_SELECT_LAST_CHANGES = select(members.c.node, members.c.last_change).where(
    is_in(members.c.node),
    members.c.cohort + "" == _ID,  # as an expression, or SQLite walks the whole cohort
)


class CohortSummary(Record):
    """The result of analysing a cohort as a whole, apart from its suspects."""

    comparison: Comparison | None = None
    alerts: tuple[Alert, ...] = ()
    distribution: Distribution | None = None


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


class NodeUpdate(NamedTuple):
    """The new suspects of one node in a cohort."""

    node: str
    suspects: list[DatedSuspect]
    changes_verdict: bool  # False if only the numbers in its messages change


@dataclass
class CohortUpdate:
    """The difference between a cohort's new analysis and its stored one, while it is saved."""

    cohort: Row[Any]
    saves: int
    final_columns: dict[str, Any]
    node_updates: list[NodeUpdate]
    has_conflict: bool = False  # another process has saved to this cohort in the meantime


def load_fleet_analysis(connection: Connection) -> StragglerAnalysis:
    """Return the stragglers, alerts and comparisons of the whole fleet."""
    bodies = connection.scalars(select(suspects.c.body).where(IS_LISTED))
    all_suspects = map(SUSPECT.validate_json, bodies)
    stragglers = [suspect for suspect in all_suspects if isinstance(suspect, Straggler)]
    rows = connection.execute(_SELECT_ANALYSED.order_by(cohorts.c.id)).all()
    summaries = [CohortSummary.model_validate_json(row.judgement) for row in rows]
    return StragglerAnalysis(
        stragglers=sorted(stragglers, key=lambda s: (-s.loss_pct, s.node, s.component, s.metric)),
        alerts=[alert for summary in summaries for alert in summary.alerts],
        comparisons=[summary.comparison for summary in summaries if summary.comparison],
        simulated=any(row.is_simulated for row in rows),
    )


def load_suspects(connection: Connection, names: Collection[str]) -> dict[str, list[Suspect]]:
    """Return these nodes' suspects by node. Any other name gives an empty list.

    A bad GPU gets many checksums wrong, so each part has one mismatch, a blocking one if any.
    """
    by_node = defaultdict[str, list[Suspect]](list)
    mismatches: dict[tuple[str, str], Mismatch] = {}
    for node, body in connection.execute(_SELECT_SUSPECTS, {"names": names}):
        if isinstance(suspect := SUSPECT.validate_json(body), Straggler):
            by_node[node].append(suspect)
        elif suspect.blocks or (node, suspect.component) not in mismatches:
            mismatches[node, suspect.component] = suspect
    for mismatch in mismatches.values():
        by_node[mismatch.node].append(mismatch)
    return by_node


def load_latest_results(
    connection: Connection, names: Collection[str]
) -> dict[str, list[LatestResult]]:
    """Return these nodes' latest measurements by node. Any other name gives an empty list."""
    query = _SELECT_SPEEDS.add_columns(cohorts.c.definition, cohorts.c.judgement)
    by_node = defaultdict[str, list[LatestResult]](list)
    for body, definition, summary in connection.execute(query, {"names": names}):
        member, cohort = decode_member(body), COHORT.validate_json(definition)
        comparison = CohortSummary.model_validate_json(summary or "{}").comparison
        typical = comparison.typical if comparison and comparison.margin_pct is not None else None
        speeds = member.numbers[:, SPEED_COLUMN].tolist()
        by_node[member.node] += (
            LatestResult(
                metric=cohort.metric,
                component=component,
                unit=cohort.unit,
                backend=cohort.backend,
                value=cohort.value(speed),
                typical=typical,
            )
            for component, speed in zip(member.components, speeds, strict=True)
        )
    for results in by_node.values():
        results.sort(key=lambda result: (result.metric, result.component))
    return by_node


def load_all_results(connection: Connection) -> list[CohortResult]:
    """Return the result of every cohort of speeds that has been analysed."""
    return [result for row in connection.execute(_SELECT_ALL) if (result := _parse_result(row))]


def load_node_results(connection: Connection, name: str) -> list[tuple[CohortResult, History]]:
    """Return each of a node's cohorts, with only that node's stragglers, and its history there."""
    rows = connection.execute(_SELECT_BY_NODE, {"name": name})
    parsed = ((_parse_result(row), row.body) for row in rows)
    return [(result, History.from_member(decode_member(body))) for result, body in parsed if result]


def load_members(connection: Connection, names: Collection[str]) -> list[tuple[str, Member, bool]]:
    """Return these nodes' members as (cohort id, member, whether its last run is analysed)."""
    is_analysed = members.c.last_change <= cohorts.c.changes_judged
    rows = connection.execute(
        _SELECT_SPEEDS.add_columns(cohorts.c.id, is_analysed), {"names": names}
    )
    return [(cohort, decode_member(body), bool(analysed)) for body, cohort, analysed in rows.all()]


def load_definitions(connection: Connection) -> list[Cohort]:
    """Return the definition of every cohort of speeds."""
    return list(map(COHORT.validate_json, connection.scalars(_SELECT_DEFINITIONS)))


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
    defined = load_definitions(connection)
    wanted = {c.id: c for c in defined if c.metric in metrics and c.better == "higher"}
    by_workload = defaultdict[str, list[LatestRun]](list)
    for cohort, time, body in connection.execute(_SELECT_MEMBERS, {"names": names, "ids": wanted}):
        run = LatestRun(wanted[cohort], time, decode_member(body))
        by_workload[run.cohort.workload].append(run)
    ranked = sorted(by_workload.values(), key=lambda runs: (len(runs), max(r.time for r in runs)))
    return {runs[0].cohort.metric: runs for runs in ranked}  # the last wins


def mark_all_stale(connection: Connection) -> None:
    """Mark every cohort for analysis, since the rules or settings may have changed."""
    connection.execute(update(cohorts).values(changes=cohorts.c.changes + 1))


def find_stale(connection: Connection) -> dict[str, int]:
    """Return the cohorts that need analysis, each with its count of changes."""
    return dict(connection.execute(_SELECT_STALE).tuples().all())


def load_progress(connection: Connection) -> dict[str, int]:
    """Return the cohorts that need analysis, each with its count of changes when last analysed."""
    query = _SELECT_STALE.with_only_columns(cohorts.c.id, cohorts.c.changes_judged)
    return dict(connection.execute(query).tuples().all())


def load_if_stale(connection: Connection, cohort: str, changes: int) -> Row[Any] | None:
    """Return a cohort's row, or None if it has been analysed up to that count of changes."""
    return connection.execute(_SELECT_IF_STALE, {"cohort_id": cohort, "wanted": changes}).first()


def plan_update(
    cohort: Row[Any],
    stored: Iterable[DatedSuspect],
    current: Iterable[DatedSuspect],
    summary: CohortSummary,
) -> CohortUpdate:
    """Compare a cohort's new suspects with its stored ones, and return what must be saved."""
    before, after, node_updates = _group_by_node(stored), _group_by_node(current), []
    for node in {*before, *after}:
        old, new = before[node], after[node]
        changes_verdict = _verdicts(old) != _verdicts(new)
        if changes_verdict or _displayed(old) != _displayed(new):
            node_updates.append(NodeUpdate(node, new, changes_verdict))
    node_updates.sort(key=lambda change: (not change.changes_verdict, change.node))
    final_columns = {"changes_judged": cohort.changes, "judgement": summary.model_dump_json()}
    return CohortUpdate(cohort, cohort.saves, final_columns, node_updates)


def save_step(connection: Connection, pending: CohortUpdate) -> set[str]:
    """Save the next few nodes of an update, and return them.

    The cohort counts as stale until the last step is saved.
    """
    cohort, step = pending.cohort, pending.node_updates[:NODES_PER_STEP]
    del pending.node_updates[:NODES_PER_STEP]
    expected = {"cohort_id": cohort.id, "same_birth": cohort.birth, "saves_before": pending.saves}
    pending.saves += 1
    values = {"saves": pending.saves}
    if not pending.node_updates:
        values |= pending.final_columns
    if not connection.execute(_UPDATE_IF_UNCHANGED, expected | values).rowcount:
        pending.has_conflict = True
        return set()
    if not step:
        return set()
    # A node that has run again or been released meanwhile is left to the next analysis.
    key = {"cohort_id": cohort.id, "names": [change.node for change in step]}
    changes = connection.execute(_SELECT_LAST_CHANGES, key).all()
    unchanged = {node for node, last_change in changes if last_change <= cohort.changes}
    step = [change for change in step if change.node in unchanged]
    new_suspects = [dated for change in step for dated in change.suspects]
    replace_suspects(connection, cohort.id, unchanged, new_suspects)
    return {change.node for change in step}


def _verdicts(results: Iterable[DatedSuspect]) -> set[object]:
    return {(suspect.component, suspect.confirmed, suspect.blocks) for suspect, _ in results}


def _displayed(results: Iterable[DatedSuspect]) -> set[object]:
    """Return what users see. The typical speed moves with every report, mostly in hidden digits."""
    return {(suspect.reason, suspect.serial, run_at) for suspect, run_at in results}


def _group_by_node(results: Iterable[DatedSuspect]) -> dict[str, list[DatedSuspect]]:
    nodes = defaultdict(list)
    for result in results:
        nodes[result.suspect.node].append(result)
    return nodes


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
        stragglers=sorted(slow, key=lambda s: (-s.loss_pct, s.node, s.component)),
    )
