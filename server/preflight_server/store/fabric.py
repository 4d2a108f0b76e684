"""Stores fabric runs with their verdicts, and the open alerts about switches and fabrics."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile
from uuid import UUID

from sqlalchemy import Connection, delete, insert, select

from preflight.model.api import FabricRunPage, FabricRunSummary
from preflight.model.comparisons import Alert
from preflight.model.fabric import FabricRun, FabricVerdict
from preflight.policy.fabric_faults import ALERT_LIFETIME_SECONDS, FabricAlert
from preflight_server.store.sql import execute_each
from preflight_server.store.tables import fabric_alerts, fabric_runs

RunWithVerdict = tuple[FabricRunSummary, FabricVerdict]


def serialise_run(
    summary: FabricRunSummary, verdict: FabricVerdict, run: FabricRun
) -> dict[str, str]:
    """Serialise a run for `append_run`. It takes time, so do it before taking the write lock."""
    return {
        "id": str(run.id),
        "summary": summary.model_dump_json(),
        "verdict": verdict.model_dump_json(),
        "body": run.to_json(),
    }


def append_run(connection: Connection, row: dict[str, str], now: float) -> None:
    """Store a serialised run."""
    connection.execute(insert(fabric_runs), {**row, "stored_at": now})


def load_outcome(connection: Connection, run: UUID) -> RunWithVerdict | None:
    """Return a run's summary and verdict, or None if it is not stored."""
    query = select(fabric_runs.c.summary, fabric_runs.c.verdict).filter_by(id=str(run))
    row = connection.execute(query).first()
    if row is None:
        return None
    summary = FabricRunSummary.model_validate_json(row.summary)
    return summary, FabricVerdict.model_validate_json(row.verdict)


def load_outcomes_since(
    connection: Connection, wall_time: float, limit: int
) -> Iterator[RunWithVerdict]:
    """Yield the summaries and verdicts of the runs measured since then, the latest first."""
    for summary in load_page(connection, limit, None).runs:
        is_recent = summary.measured_at.timestamp() >= wall_time
        if is_recent and (outcome := load_outcome(connection, summary.id)):
            yield outcome


def load_run_json(connection: Connection, run: UUID) -> str | None:
    """Return a `FabricRun` as JSON, to be parsed after the transaction has ended."""
    return connection.scalar(select(fabric_runs.c.body).where(fabric_runs.c.id == str(run)))


def load_detail_json(connection: Connection, run: UUID) -> str | None:
    """Return a `FabricRunDetail` as JSON, without parsing what may be 100,000 tests."""
    outcome, body = load_outcome(connection, run), load_run_json(connection, run)
    if outcome is None or body is None:
        return None
    summary, verdict = (record.model_dump_json() for record in outcome)
    return f'{{"summary":{summary},"verdict":{verdict},"run":{body}}}'


def load_page(connection: Connection, limit: int, before: int | None) -> FabricRunPage:
    """Return a page of run summaries, the latest measured first.

    `before` is the position of the previous page's last run.
    """
    runs = _load_summaries(connection)
    if before is not None:
        runs = list(dropwhile(lambda run: run[0] != before, runs))[1:]
    following = runs[limit - 1][0] if runs[limit:] else None
    return FabricRunPage(runs=[summary for _, summary in runs[:limit]], next=following)


def _load_summaries(connection: Connection) -> list[tuple[int, FabricRunSummary]]:
    """Return every run's position and summary, the latest measured first."""
    rows = connection.execute(select(fabric_runs.c.position, fabric_runs.c.summary))
    runs = [(position, FabricRunSummary.model_validate_json(text)) for position, text in rows]
    return sorted(runs, key=lambda run: (run[1].measured_at, run[0]), reverse=True)


def load_alerts(connection: Connection, wall_time: float) -> list[Alert]:
    """Return the fabric alerts that have not expired."""
    return [record.alert for record in load_alert_records(connection, wall_time)]


def load_alert_records(connection: Connection, wall_time: float) -> list[FabricAlert]:
    """Return the fabric alerts that have not expired, each with when and by what it was raised."""
    is_recent = fabric_alerts.c.raised_at > wall_time - ALERT_LIFETIME_SECONDS
    query = select(fabric_alerts.c.body).where(is_recent).order_by(fabric_alerts.c.position)
    return [FabricAlert.model_validate_json(body) for body in connection.scalars(query)]


def save_alerts(connection: Connection, alerts: Sequence[FabricAlert]) -> None:
    """Replace all fabric alerts. There are few, so they are rewritten together."""
    connection.execute(delete(fabric_alerts))
    rows = [
        {"position": position, "raised_at": alert.raised_at, "body": alert.model_dump_json()}
        for position, alert in enumerate(alerts)
    ]
    execute_each(connection, insert(fabric_alerts), rows)
