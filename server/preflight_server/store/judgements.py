"""What judging the cohorts concluded, kept so that no question has to work it out again."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, select, update

from preflight.analysis.conclusions import Alert, Comparison, Judgement, Straggler, Suspect
from preflight.analysis.distribution import Distribution
from preflight.analysis.series import Run
from preflight.api import LatestResult
from preflight.model import Record
from preflight_server.store.member_text import from_text
from preflight_server.store.members import CHECKSUM, COHORT
from preflight_server.store.sql import among
from preflight_server.store.suspects import IS_LISTED, SUSPECT
from preflight_server.store.tables import cohorts, members, suspects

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
