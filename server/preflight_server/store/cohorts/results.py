"""Stores the results of analysing each cohort, so that no query has to analyse it again.

Working out an update only reads. It is then saved a few nodes at a time, so that no report waits
long for the database.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select, update

from preflight.analysis.stragglers.cohorts import RunSummary
from preflight.analysis.stragglers.distribution import Distribution
from preflight.model.api import LatestResult
from preflight.model.comparisons import (
    Alert,
    Comparison,
    DatedSuspect,
    Straggler,
    StragglerAnalysis,
    Suspect,
)
from preflight.model.record import Record
from preflight_server.store.cohorts.member_encoding import decode_member
from preflight_server.store.cohorts.members import CHECKSUM, COHORT
from preflight_server.store.cohorts.suspects import IS_LISTED, SUSPECT, replace_suspects
from preflight_server.store.sql import is_in
from preflight_server.store.tables import cohorts, members, suspects

NODES_PER_STEP = 25  # saved at a time

_SELECT_SUSPECTS = (
    select(suspects.c.node, suspects.c.body)
    .where(is_in(suspects.c.node))
    .order_by(suspects.c.node, suspects.c.cohort, suspects.c.component)
)
_SELECT_ANALYSED = (
    select(cohorts.c.judgement, cohorts.c.is_simulated)
    .where(cohorts.c.definition.is_not(None), cohorts.c.judgement.is_not(None))
    .order_by(cohorts.c.id)
)
_SELECT_SPEEDS = select(members.c.cohort, members.c.body).where(
    is_in(members.c.node), members.c.workload != CHECKSUM
)
_SELECT_COHORTS = select(cohorts.c.id, cohorts.c.definition, cohorts.c.judgement).where(
    is_in(cohorts.c.id, "ids")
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
    is_saved: bool = False
    has_conflict: bool = False  # another process has saved to this cohort in the meantime


def mark_all_stale(connection: Connection) -> None:
    """Mark every cohort for analysis, since the rules or settings may have changed."""
    connection.execute(update(cohorts).values(changes=cohorts.c.changes + 1))


def load_fleet_analysis(connection: Connection) -> StragglerAnalysis:
    """Return the stragglers, alerts and comparisons of the whole fleet."""
    bodies = connection.scalars(select(suspects.c.body).where(IS_LISTED))
    all_suspects = map(SUSPECT.validate_json, bodies)
    stragglers = [suspect for suspect in all_suspects if isinstance(suspect, Straggler)]
    rows = connection.execute(_SELECT_ANALYSED).all()
    summaries = [CohortSummary.model_validate_json(row.judgement) for row in rows]
    return StragglerAnalysis(
        stragglers=sorted(stragglers, key=lambda s: (-s.loss_pct, s.node, s.component, s.metric)),
        alerts=[alert for summary in summaries for alert in summary.alerts],
        comparisons=[summary.comparison for summary in summaries if summary.comparison],
        simulated=any(row.is_simulated for row in rows),
    )


def load_suspects(connection: Connection, names: Collection[str]) -> dict[str, list[Suspect]]:
    """Return these nodes' suspects by node. Any other name gives an empty list."""
    by_node = defaultdict(list)
    for node, body in connection.execute(_SELECT_SUSPECTS, {"names": names}):
        by_node[node].append(SUSPECT.validate_json(body))
    return by_node


def load_latest_results(
    connection: Connection, names: Collection[str]
) -> dict[str, list[LatestResult]]:
    """Return these nodes' latest measurements by node. Any other name gives an empty list."""
    rows, definitions = connection.execute(_SELECT_SPEEDS, {"names": names}).all(), {}
    for row in connection.execute(_SELECT_COHORTS, {"ids": {row.cohort for row in rows}}):
        comparison = CohortSummary.model_validate_json(row.judgement or "{}").comparison
        typical = comparison.typical if comparison and comparison.margin_pct is not None else None
        definitions[row.id] = COHORT.validate_json(row.definition), typical
    by_node = defaultdict[str, list[LatestResult]](list)
    for row in rows:
        member, (cohort, typical) = decode_member(row.body), definitions[row.cohort]
        speeds = member.numbers[:, RunSummary._fields.index("speed")].tolist()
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
    """Save the next few nodes of an update, and return those whose verdict has changed.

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
    pending.is_saved = not pending.node_updates
    return _save_node_updates(connection, cohort, step) if step else set()


def _save_node_updates(
    connection: Connection, cohort: Row[Any], step: list[NodeUpdate]
) -> set[str]:
    # A node that has run again or been released meanwhile is left to the next analysis.
    key = {"cohort_id": cohort.id, "names": [change.node for change in step]}
    changes = connection.execute(_SELECT_LAST_CHANGES, key).all()
    unchanged = {node for node, last_change in changes if last_change <= cohort.changes}
    step = [change for change in step if change.node in unchanged]
    new_suspects = [judged for change in step for judged in change.suspects]
    replace_suspects(connection, cohort.id, unchanged, new_suspects)
    return {change.node for change in step if change.changes_verdict}


def _verdicts(results: Iterable[DatedSuspect]) -> set[object]:
    return {(suspect.component, suspect.confirmed, suspect.blocks) for suspect, _ in results}


def _displayed(results: Iterable[DatedSuspect]) -> set[object]:
    """Return what users see of the suspects.

    The typical speed moves with every report, mostly in digits that are not shown.
    """
    return {(suspect.reason, suspect.serial, run_at) for suspect, run_at in results}


def _group_by_node(results: Iterable[DatedSuspect]) -> dict[str, list[DatedSuspect]]:
    nodes = defaultdict(list)
    for result in results:
        nodes[result.suspect.node].append(result)
    return nodes
