"""Describes drains and the drain budget for operators, and resets the budget."""

from collections.abc import Collection

from sqlalchemy import Connection

from preflight.model import hostlist
from preflight.model.api import BudgetStatus, DrainPage
from preflight.model.units import moment
from preflight.policy.drain_budget import Usage
from preflight_server.draining.reconciler import CONTACT, Contact
from preflight_server.draining.status import status_of
from preflight_server.draining.transaction import BUDGET, load_budget
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import audit, node_status, singletons


def drain_page(fleet: Fleet, after: str, limit: int) -> DrainPage:
    """Return the budget, and a page of the nodes that are drained, faulty or on probation."""
    wall_time, settings = fleet.clock(), fleet.settings
    with fleet.database.read() as connection:
        budget = load_budget(connection, settings, wall_time)
        records = node_status.load_open_or_on_probation(connection, wall_time, after, limit + 1)
        listed = list(records.items())
        error = _scheduler_error(connection, wall_time) if settings.slurm else None
    statuses = (status_of(name, record, wall_time, settings) for name, record in listed[:limit])
    return DrainPage(
        time=moment(wall_time),
        mode=settings.mode,
        reconciles=settings.slurm,
        slurm_trouble=error,
        budget=BudgetStatus(
            tripped_at=moment(budget.usage.tripped_at) if budget.usage.tripped_at else None,
            cause=budget.usage.cause or None,
            window_seconds=settings.drain_window,
            in_window=len(budget.recent),
            window_limit=budget.window_limit,
            in_all=budget.drained,
            total_limit=budget.total_limit,
        ),
        drains=[status for status in statuses if status],
        next=listed[limit - 1][0] if listed[limit:] else None,
    )


def is_tripped(fleet: Fleet) -> bool:
    """Return whether the drain budget has tripped, which stops all draining."""
    with fleet.database.read() as connection:
        return singletons.load(connection, BUDGET, Usage).tripped_at is not None


def being_drained(fleet: Fleet, names: Collection[str]) -> str:
    """Return a host list of those nodes that the scheduler will certainly give no more jobs.

    A job that is refused because of any other node could be given that node again, for ever.
    """
    if not (names and fleet.settings.slurm):
        return ""
    wall_time = fleet.clock()
    with fleet.database.read() as connection:
        if _scheduler_error(connection, wall_time):
            return ""
        records = node_status.load_open_among(connection, names)
    return hostlist.fold(
        name
        for name, record in records.items()
        if (state := record.drain_state).drain
        and record.assessment.causes
        and not state.obstacle
        and state.maintenance_until <= wall_time
    )


def reset_budget(fleet: Fleet, actor: str) -> None:
    """Reset the drain budget. Existing drains stop counting, since the operator has seen them."""
    with fleet.database.write() as connection:
        singletons.save(connection, BUDGET, Usage())
        counted = node_status.load_counted_drains(connection)
        for name, record in node_status.load(connection, counted).items():
            state = record.drain_state.with_drain(is_counted=False)
            node_status.save(connection, name, record.but(drain_state=state))
        audit.append(connection, fleet.clock(), "operator", None, "reset the drain budget", actor)


def _scheduler_error(connection: Connection, wall_time: float) -> str | None:
    contact = singletons.load(connection, CONTACT, Contact)
    if contact.is_working(wall_time):
        return None
    return contact.trouble or "the server has not read Slurm's node states recently"
