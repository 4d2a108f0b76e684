"""Operators' actions on a node. Each route answers with what it did, and the node's new state."""

from typing import Annotated

from fastapi import Depends, HTTPException, Query
from pydantic import AwareDatetime, Field

from preflight.model import hostlist
from preflight.model.api import ActionResult, NodeDetail
from preflight.model.base_record import Label, Record
from preflight.model.operator_overrides import Block, Silence
from preflight.model.units import to_datetime
from preflight.policy.enforcement import METRICS, validate_check_pattern
from preflight_server.features.nodes import (
    NODE_DETAIL,
    is_known,
    load_verdicts,
    match_known_nodes,
    node_detail,
)
from preflight_server.http.auth import BearerDep, FleetDep, operators_only
from preflight_server.http.routing import API_PREFIX, FeatureRouter, NodeNameParam, Tag
from preflight_server.ingest.operator_actions import OperatorActions, Outcome
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import nodes

MAX_SILENCE_DAYS = 366
MAX_MAINTENANCE_SECONDS = 86400
Person = Annotated[Label, Field(pattern=r"\S", max_length=64)]

router = FeatureRouter(
    Tag(40, "Operations", "Operators' actions on a node."),
    operators_only,
    API_PREFIX + "/nodes/{name}",
)


class Remark(Record):
    """Who takes an action and why, for the audit log."""

    by: Person | None = Field(None, description="Who is acting. The audit log adds the token.")
    reason: Label = ""


class ForceableRemark(Remark):
    """Who takes an action and why, and whether to force it."""

    force: bool = Field(False, description="See the route's description for its effect.")


class SilenceRequest(Record):
    """The checks to silence on a node, as an id or a pattern, and until when."""

    owner: Person = Field(description="Who is responsible for the silence.")
    until: AwareDatetime = Field(description="When the silence ends.")
    check: Label = Field("*", description="A check's id, a metric, or a pattern such as `gpu.*`.")
    reason: Label = ""


def operator_for(fleet: FleetDep, name: NodeNameParam, bearer: BearerDep) -> OperatorActions:
    """Return the first argument of the actions below: who acts, and on which node."""
    return OperatorActions(fleet, name, bearer.label)


OnAnyNode = Annotated[OperatorActions, Depends(operator_for)]


def _known_node_operator(operator: OnAnyNode) -> OperatorActions:
    """Refuse an unknown name, so that a misspelt one is not taken for a node."""
    if not is_known(operator.fleet, operator.name):
        raise HTTPException(404, f"name: {operator.name} has never reported")
    return operator


def _refuse_if_misspelt(fleet: Fleet, name: str) -> None:
    """Refuse a new name that the scheduler lacks, or that is another spelling of a known node."""
    if is_known(fleet, name):
        return
    matched = match_known_nodes(fleet, [name], "name")
    if suggestion := hostlist.fold(matched.nodes) or matched.unknown.get(name):
        raise HTTPException(404, f"name: {name} matches no node; did you mean {suggestion}?")
    with fleet.database.read() as connection:
        if nodes.find_not_in_scheduler(connection, [name]):
            raise HTTPException(404, f"name: {name} matches no node in Preflight or the scheduler")


OnKnownNode = Annotated[OperatorActions, Depends(_known_node_operator)]
NO_REMARK, NOT_FORCED = Remark(), ForceableRemark()


@router.post("/block")
def block_node(operator: OnAnyNode, remark: Remark = NO_REMARK) -> ActionResult:
    """Block a node until it is released, even if it has never reported. Earlier blocks remain."""
    _refuse_if_misspelt(operator.fleet, operator.name)
    return _block(operator, remark, is_retirement=False)


@router.post("/retire")
def retire_node(operator: OnKnownNode, remark: Remark = NO_REMARK) -> ActionResult:
    """Block a node, and leave it out of lists, comparisons and the budget. Its history is kept."""
    return _block(operator, remark, is_retirement=True)


@router.post("/release")
def release_node(operator: OnKnownNode, remark: ForceableRemark = NOT_FORCED) -> ActionResult:
    """Lift a node's blocks, and return it to service once it passes the tests that it failed.

    With `force`, it returns untested.
    """
    return _result(operator, operator.named(remark.by).release(remark.reason, remark.force))


@router.post("/rebaseline")
def rebaseline_node(operator: OnKnownNode, remark: ForceableRemark = NOT_FORCED) -> ActionResult:
    """Accept a node's present speeds as its baselines. `force` also accepts missing parts."""
    return _result(operator, operator.named(remark.by).rebaseline(remark.reason, remark.force))


@router.post("/retest")
def retest_node(operator: OnKnownNode, remark: Remark = NO_REMARK) -> ActionResult:
    """Ask a node's agent to run the benchmarks when the node is next idle."""
    return _result(operator, operator.named(remark.by).retest())


@router.post("/silence")
def silence_node(operator: OnKnownNode, request: SilenceRequest) -> ActionResult:
    """Silence checks on a node until a given time.

    Their failures then leave the node `degraded` rather than `blocked`.
    """
    validate_cause(operator, request.check)
    seconds = request.until.timestamp() - operator.fleet.clock()
    if not 0 < seconds <= MAX_SILENCE_DAYS * 86400:
        raise HTTPException(422, f"until: must be within the next {MAX_SILENCE_DAYS} days")
    silence = Silence(**dict(request) | {"until": to_datetime(request.until.timestamp())})
    return _result(operator, operator.named(request.owner).silence(silence))


@router.delete("/silence")
def lift_silence(operator: OnKnownNode, check: Label | None = None) -> ActionResult:
    """End a node's silence of one check or pattern, or all of its silences if none is given."""
    return _result(operator, operator.lift_silence(check))


@router.put("/trial")
def begin_maintenance(
    operator: OnAnyNode, seconds: Annotated[float, Query(gt=0, le=MAX_MAINTENANCE_SECONDS)] = 3600
) -> NodeDetail:
    """Start a maintenance window, so that tests can run on the node in a reservation.

    During the window no hook refuses a job on the node, and nothing drains it.
    """
    operator.set_maintenance(seconds)
    return node_detail(operator.fleet, operator.name)


@router.delete("/trial")
def end_maintenance(operator: OnAnyNode) -> NodeDetail:
    """End the node's maintenance window."""
    operator.set_maintenance(0)
    return node_detail(operator.fleet, operator.name)


def _block(operator: OperatorActions, remark: Remark, is_retirement: bool) -> ActionResult:
    block = Block(by=remark.by or "an operator", reason=remark.reason, is_retirement=is_retirement)
    return _result(operator, operator.named(remark.by).block(block))


def validate_cause(operator: OperatorActions, pattern: str) -> None:
    """Refuse a pattern that matches no check, no benchmark's metric and no problem of the node."""
    verdict = load_verdicts(operator.fleet, [operator.name])[operator.name]
    if not any(problem.matches(pattern) for problem in verdict.unmerged):
        try:
            validate_check_pattern(pattern, METRICS)
        except ValueError as error:
            raise HTTPException(422, f"check: {error}") from error


def _result(operator: OperatorActions, outcome: Outcome) -> ActionResult:
    node = dict(node_detail(operator.fleet, operator.name))
    return ActionResult(**node, outcome=outcome.message, has_effect=outcome.has_effect)


router.examples = {
    ActionResult: NODE_DETAIL | {"outcome": "blocked until it is released", "has_effect": True},
    Remark: {"by": "alice", "reason": "cable replaced"},
    ForceableRemark: {"by": "alice", "reason": "cable replaced", "force": False},
    SilenceRequest: {"owner": "alice", "until": "2027-02-01T00:00:00Z", "check": "rdma.link"},
}
