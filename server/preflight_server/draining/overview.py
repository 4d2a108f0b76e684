"""Describes drains and the drain budget for operators, and resets the budget."""

from collections.abc import Collection
from functools import partial

from sqlalchemy import Connection

from preflight.model import hostlist
from preflight.model.api import BudgetStatus, DrainPage, DrainStatus, Enforcement
from preflight.model.problems import Problem, main_problem
from preflight.model.settings import Settings
from preflight.model.units import to_datetime
from preflight.policy.drain_budget import BudgetUsage
from preflight.policy.drain_state import drain_reason
from preflight.policy.enforcement import is_enforced, most_severe_cause
from preflight.policy.part_tracking import MAX_LISTED_PARTS
from preflight.policy.verdict import recovery_steps
from preflight_server.draining.decisions import BUDGET_KEY, load_budget
from preflight_server.draining.reconciler import load_scheduler_error
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import audit, fabric, node_status, nodes, singletons
from preflight_server.store.node_status import NodeRecord


def load_drain_page(fleet: Fleet, after: str, limit: int) -> DrainPage:
    """Return the budget, and a page of the nodes that are drained, faulty or on probation."""
    wall_time, settings = fleet.clock(), fleet.settings
    with fleet.database.read() as connection:
        budget = load_budget(connection, settings, wall_time)
        records = node_status.load_open_or_on_probation(connection, wall_time, after, limit + 1)
        listed = list(records.items())
        error = load_scheduler_error(fleet, connection)
        enforcement = load_enforcement(connection, settings)
        alerts = fabric.load_alerts(connection, wall_time)
    statuses = (describe_drain(*node, wall_time, settings, error) for node in listed[:limit])
    return DrainPage(
        **dict(enforcement),
        time=to_datetime(wall_time),
        reconciles=bool(settings.scheduler),
        scheduler=settings.scheduler,
        slurm_trouble=error,
        budget=BudgetStatus(
            tripped_at=to_datetime(budget.usage.tripped_at) if budget.usage.tripped_at else None,
            cause=budget.usage.cause or None,
            window_seconds=settings.drain_window,
            in_window=len(budget.recent),
            window_limit=budget.window_limit,
            in_all=budget.drained,
            total_limit=budget.total_limit,
        ),
        alerts=alerts,
        drains=[status for status in statuses if status],
        next=listed[limit - 1][0] if listed[limit:] else None,
    )


def load_enforcement(connection: Connection, settings: Settings) -> Enforcement:
    """Return the server's mode, with the checks and the nodes that are enforced in any mode."""
    return Enforcement(
        mode=settings.mode,
        enforce=settings.enforce,
        enforce_nodes=hostlist.fold(settings.enforce_nodes),
        unknown_enforce_nodes=hostlist.fold(
            nodes.find_unrecorded(connection, settings.enforce_nodes)
        ),
    )


def nodes_being_drained(fleet: Fleet, connection: Connection, names: Collection[str]) -> str:
    """Return a host list of those nodes that the scheduler will certainly give no more jobs.

    A job that is refused because of any other node could be given that node again, for ever.
    """
    if not (names and fleet.settings.scheduler) or load_scheduler_error(fleet, connection):
        return ""
    wall_time = fleet.clock()
    return hostlist.fold(
        name
        for name, record in node_status.load_open_among(connection, names).items()
        if (state := record.drain_state).drain
        and record.assessment.causes
        and not state.obstacle
        and state.maintenance_until <= wall_time
    )


def reset_budget(fleet: Fleet, actor: str) -> None:
    """Reset the drain budget. Existing drains stop counting, since the operator has seen them."""
    with fleet.database.write() as connection:
        singletons.save(connection, BUDGET_KEY, BudgetUsage())
        counted = node_status.load_counted_drains(connection)
        for name, record in node_status.load(connection, counted).items():
            state = record.drain_state.with_drain(is_counted=False)
            node_status.save(connection, name, record.with_changes(drain_state=state))
        audit.append(connection, fleet.clock(), "operator", None, "reset the drain budget", actor)


def describe_drain(
    name: str, record: NodeRecord, wall_time: float, settings: Settings, error: str | None = None
) -> DrainStatus | None:
    """Describe a node's drain, pending drain or probation. `error` is the scheduler's.

    Return None for a node that is simply in service, or is retired and gone from the scheduler.
    """
    state, causes = record.drain_state, record.assessment.causes
    cause, main = most_severe_cause(causes, name, settings), main_problem(causes)
    parts = dict.fromkeys(problem.part for problem in (main, *causes) if problem and problem.part)
    starts = [failures.times[-1] for failures in state.failures.values() if failures.is_failing]
    starts += [state.drain.since] if state.drain else []
    describe = partial(
        DrainStatus,
        node=name,
        first_seen=to_datetime(min(starts)) if starts else None,
        relapses=state.relapses,
        action=main.action if main else "inspect" if state.awaits_inspection else "none",
        remedy=main.remedy if main else "",
        parts=list(parts)[:MAX_LISTED_PARTS],
        repairs=list(state.repairs),
    )
    if cause and cause.code == "retired" and state.obstacle == "not-in-slurm":
        return None
    drain = state.drain
    is_wanted = cause and cause.drain != "benchmark" and is_enforced(cause.check, name, settings)
    if error and cause and is_wanted and not (drain and drain.is_in_slurm):
        return describe(status="undrained", reason=drain_reason(cause), note=error)
    if drain:
        note = recovery_steps(state, drain, record.assessment, wall_time, settings)
        if error and not cause:
            note = f"it cannot return to service: {error}"
        status, since = "held" if drain.is_temporary else "drained", to_datetime(drain.since)
        return describe(status=status, reason=drain.reason, note=note, since=since)
    if cause and cause.drain != "benchmark" and (cause.drain != "retest" or state.obstacle):
        note = state.why_not_drained or _explain_pending(cause, name, settings)
        return describe(status="undrained", reason=drain_reason(cause), note=note)
    if state.probation_until > wall_time:
        note = f"until {to_datetime(state.probation_until):%Y-%m-%d %H:%M} UTC"
        return describe(status="probation", reason="", note=note)
    return None


def _explain_pending(cause: Problem, name: str, settings: Settings) -> str:
    if not is_enforced(cause.check, name, settings):
        return "observe mode"
    if not settings.scheduler:
        return "the prolog will drain it at the next job"
    return "waiting to see if the failure lasts" if cause.may_be_brief else "drain pending"
