"""Describes one node's drain, as `preflight drains` lists it."""

from preflight.model.api import DrainStatus
from preflight.model.problems import Problem
from preflight.model.settings import Settings
from preflight.model.units import moment
from preflight.policy.drain_state import drain_reason
from preflight.policy.modes import gravest, is_enforced
from preflight.policy.verdict import way_back
from preflight_server.store.node_status import NodeRecord


def status_of(
    name: str, record: NodeRecord, wall_time: float, settings: Settings
) -> DrainStatus | None:
    """Describe a node's drain, pending drain or probation.

    Return None for a node that is simply in service, or is retired and gone from the scheduler.
    """
    state, cause = record.drain_state, gravest(record.assessment.causes, settings)
    fields = {"node": name, "relapses": state.relapses}
    if cause and cause.code == "retired" and state.obstacle == "not-in-slurm":
        return None
    if drain := state.drain:
        fields |= {"status": "held" if drain.is_hold else "drained", "since": moment(drain.since)}
        fields |= {"reason": drain.reason}
        fields |= {"note": way_back(state, drain, record.assessment, wall_time, settings)}
    elif cause and (cause.drain != "retest" or state.obstacle):
        note = state.why_not_drained or _explain_pending(cause, settings)
        fields |= {"status": "undrained", "reason": drain_reason(cause), "note": note}
    elif state.probation_until > wall_time:
        note = f"until {moment(state.probation_until):%Y-%m-%d %H:%M} UTC"
        fields |= {"status": "probation", "reason": "", "note": note}
    else:
        return None
    return DrainStatus.model_validate(fields)


def _explain_pending(cause: Problem, settings: Settings) -> str:
    if not is_enforced(cause.check, settings):
        return "observe mode"
    if not settings.slurm:
        return "the prolog will drain it at the next job"
    return "waiting to see if the failure lasts" if cause.may_be_brief else "drain pending"
