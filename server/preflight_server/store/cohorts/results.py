"""How a cohort's new judgement differs from the stored one. Finding that out only reads, and it
is saved a few nodes at a time, so that no report waits long for the database.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select, update

from preflight.analysis.stragglers.cohorts import Run
from preflight.analysis.stragglers.thresholds import Distribution
from preflight.model.api import LatestResult
from preflight.model.comparisons import Alert, Comparison, Judged, Judgement, Straggler, Suspect
from preflight.model.report import Record
from preflight_server.store.cohorts.member_encoding import from_text
from preflight_server.store.cohorts.members import CHECKSUM, COHORT
from preflight_server.store.cohorts.suspects import IS_LISTED, SUSPECT
from preflight_server.store.cohorts.suspects import replace as replace_suspects
from preflight_server.store.sql import among
from preflight_server.store.tables import cohorts, members, suspects

# MERGED: What judging the cohorts concluded, kept so that no question has to work it out again.


_SUSPECTS = (
    select(suspects.c.node, suspects.c.body)
    .where(among(suspects.c.node))
    .order_by(suspects.c.node, suspects.c.cohort, suspects.c.component)
)
_JUDGED = (
    select(cohorts.c.judgement, cohorts.c.is_simulated)
    .where(cohorts.c.definition.is_not(None), cohorts.c.judgement.is_not(None))
    .order_by(cohorts.c.id)
)
_SPEEDS = select(members.c.cohort, members.c.body).where(
    among(members.c.node), members.c.workload != CHECKSUM
)
_COHORTS = select(cohorts.c.id, cohorts.c.definition, cohorts.c.judgement).where(
    among(cohorts.c.id, "ids")
)


class Summary(Record):
    """What a judgement says of a cohort as a whole."""

    comparison: Comparison | None = None
    alerts: tuple[Alert, ...] = ()
    distribution: Distribution | None = None


def rejudge_all(connection: Connection) -> None:
    """The rule, or its settings, may have changed since the last start."""
    connection.execute(update(cohorts).values(changes=cohorts.c.changes + 1))


def overall(connection: Connection) -> Judgement:
    found = map(SUSPECT.validate_json, connection.scalars(select(suspects.c.body).where(IS_LISTED)))
    stragglers = [suspect for suspect in found if isinstance(suspect, Straggler)]
    rows = connection.execute(_JUDGED).all()
    summaries = [Summary.model_validate_json(row.judgement) for row in rows]
    return Judgement(
        stragglers=sorted(stragglers, key=lambda s: (-s.loss_pct, s.node, s.component, s.metric)),
        alerts=[alert for summary in summaries for alert in summary.alerts],
        comparisons=[summary.comparison for summary in summaries if summary.comparison],
        simulated=any(row.is_simulated for row in rows),
    )


def suspects_of(connection: Connection, names: Collection[str]) -> dict[str, list[Suspect]]:
    """Like `results_of`, it gives an empty list for any other name."""
    found = defaultdict(list)
    for node, body in connection.execute(_SUSPECTS, {"names": names}):
        found[node].append(SUSPECT.validate_json(body))
    return found


def results_of(connection: Connection, names: Collection[str]) -> dict[str, list[LatestResult]]:
    rows, known = connection.execute(_SPEEDS, {"names": names}).all(), {}
    for row in connection.execute(_COHORTS, {"ids": {row.cohort for row in rows}}):
        compared = Summary.model_validate_json(row.judgement or "{}").comparison
        typical = compared.typical if compared and compared.margin_pct is not None else None
        known[row.id] = COHORT.validate_json(row.definition), typical
    found = defaultdict[str, list[LatestResult]](list)
    for row in rows:
        member, (cohort, typical) = from_text(row.body), known[row.cohort]
        speeds = member.numbers[:, Run._fields.index("speed")].tolist()
        found[member.node] += (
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
    for results in found.values():
        results.sort(key=lambda result: (result.metric, result.component))
    return found


NODES_PER_STEP = 25

_ID = bindparam("cohort_id", type_=cohorts.c.id.type)
_STALE = select(cohorts.c.id, cohorts.c.changes).where(cohorts.c.changes > cohorts.c.changes_judged)
_COHORT = select(*(column for column in cohorts.c if column.name != "judgement")).where(
    cohorts.c.id == _ID, cohorts.c.changes_judged < bindparam("wanted")
)
_CLAIM = update(cohorts).where(
    cohorts.c.id == _ID,
    cohorts.c.birth == bindparam("same_birth"),
    cohorts.c.saves == bindparam("saves_before"),
)
_LAST_CHANGES = select(members.c.node, members.c.last_change).where(
    among(members.c.node),
    members.c.cohort + "" == _ID,  # as an expression, or SQLite walks the whole cohort
)


class Amendment(NamedTuple):
    node: str
    suspects: list[Judged]
    is_news: bool  # rather than the same verdict with other figures


@dataclass
class Revision:
    cohort: Row[Any]
    saves: int
    conclusion: dict[str, Any]
    amendments: list[Amendment]
    is_saved: bool = False
    is_overtaken: bool = False  # another process has saved to this cohort meanwhile


def stale(connection: Connection) -> dict[str, int]:
    """Each cohort that needs judging, and its count of changes."""
    return dict(connection.execute(_STALE).tuples().all())


def judged_so_far(connection: Connection) -> dict[str, int]:
    """The same cohorts, each with its count of changes when it was last judged."""
    query = _STALE.with_only_columns(cohorts.c.id, cohorts.c.changes_judged)
    return dict(connection.execute(query).tuples().all())


def unless_judged(connection: Connection, cohort: str, changes: int) -> Row[Any] | None:
    return connection.execute(_COHORT, {"cohort_id": cohort, "wanted": changes}).first()


def revise(
    cohort: Row[Any], stored: Iterable[Judged], found: Iterable[Judged], summary: Summary
) -> Revision:
    before, after, amendments = _by_node(stored), _by_node(found), []
    for node in {*before, *after}:
        old, new = before[node], after[node]
        was, now = ({(s.component, s.confirmed, s.blocks) for s, _ in each} for each in (old, new))
        # The typical figure moves with every report, mostly in digits that nobody is shown.
        shown, to_show = ({(s.reason, s.serial, at) for s, at in each} for each in (old, new))
        if was != now or shown != to_show:
            amendments.append(Amendment(node, new, was != now))
    amendments.sort(key=lambda each: (not each.is_news, each.node))
    conclusion = {"changes_judged": cohort.changes, "judgement": summary.model_dump_json()}
    return Revision(cohort, cohort.saves, conclusion, amendments)


def save_step(connection: Connection, revision: Revision) -> set[str]:
    """Gives the nodes whose standing has changed. The cohort is stale until the last step."""
    cohort, step = revision.cohort, revision.amendments[:NODES_PER_STEP]
    del revision.amendments[:NODES_PER_STEP]
    claim = {"cohort_id": cohort.id, "same_birth": cohort.birth, "saves_before": revision.saves}
    revision.saves += 1
    values = {"saves": revision.saves} | ({} if revision.amendments else revision.conclusion)
    if not connection.execute(_CLAIM, claim | values).rowcount:
        revision.is_overtaken = True
        return set()
    revision.is_saved = not revision.amendments
    return _amend(connection, cohort, step) if step else set()


def _amend(connection: Connection, cohort: Row[Any], step: list[Amendment]) -> set[str]:
    # A node that has run again or been released meanwhile is left to the next judgement.
    key = {"cohort_id": cohort.id, "names": [each.node for each in step]}
    changes = connection.execute(_LAST_CHANGES, key).all()
    unchanged = {node for node, last_change in changes if last_change <= cohort.changes}
    step = [each for each in step if each.node in unchanged]
    found = [judged for each in step for judged in each.suspects]
    replace_suspects(connection, cohort.id, unchanged, found)
    return {each.node for each in step if each.is_news}


def _by_node(found: Iterable[Judged]) -> dict[str, list[Judged]]:
    nodes = defaultdict(list)
    for each in found:
        nodes[each.suspect.node].append(each)
    return nodes
