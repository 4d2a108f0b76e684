"""What an operator can do to a node. Each route answers with the node's new state."""

from typing import Annotated

from fastapi import Depends, HTTPException, Query
from pydantic import AfterValidator, AwareDatetime, Field

from preflight.model import hostlist
from preflight.model.api import NodeDetail
from preflight.model.overrides import Block, Silence
from preflight.model.report import Label, Record
from preflight.model.units import moment
from preflight.policy.modes import check_pattern
from preflight_server.features.nodes import is_known, match, node_detail
from preflight_server.http.auth import TheBearer, TheFleet, operators_only
from preflight_server.http.routing import API_PREFIX, FeatureRouter, Name, Tag
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.operator_actions import LimitError, Operator
from preflight_server.store import nodes

LONGEST_SILENCE_DAYS = 366
LONGEST_TRIAL_SECONDS = 86400
Person = Annotated[Label, Field(pattern=r"\S", max_length=64)]

router = FeatureRouter(
    Tag(40, "Operations", "What an operator can do."), operators_only, API_PREFIX + "/nodes/{name}"
)


class Remark(Record):
    by: Person | None = Field(None, description="Who is acting. The audit log adds the token.")
    reason: Label = ""


class ForceableRemark(Remark):
    force: bool = False


class SilenceRequest(Record):
    owner: Person
    until: AwareDatetime
    check: Annotated[str, AfterValidator(check_pattern)] = "*"
    reason: Label = ""


def _operator(fleet: TheFleet, name: Name, bearer: TheBearer) -> Operator:
    return Operator(fleet, name, bearer.label)


def _on_known_node(operator: Annotated[Operator, Depends(_operator)]) -> Operator:
    """Refuse a name that is not known, so that a misspelt one is not taken for a node."""
    if not is_known(operator.fleet, operator.name):
        raise HTTPException(404, f"name: {operator.name} has never reported")
    return operator


def _refuse_if_misspelt(fleet: Fleet, name: str) -> None:
    """Refuse a new name that Slurm lacks, or that is another spelling of known nodes."""
    if is_known(fleet, name):
        return
    matched = match(fleet, [name], "name")
    if meant := hostlist.fold(matched.nodes) or matched.unknown.get(name):
        raise HTTPException(404, f"name: {name} matches no node; did you mean {meant}?")
    with fleet.database.read() as connection:
        if not nodes.may_be_in_slurm(connection, name):
            raise HTTPException(404, f"name: {name} matches no node, here or in Slurm")


OnAnyNode = Annotated[Operator, Depends(_operator)]
OnKnownNode = Annotated[Operator, Depends(_on_known_node)]
NO_REMARK, NOT_FORCED = Remark(), ForceableRemark()


@router.post("/block")
def block_node(operator: OnAnyNode, remark: Remark = NO_REMARK) -> NodeDetail:
    """Keep jobs off it until it is released. It need not have reported. Earlier blocks stay."""
    _refuse_if_misspelt(operator.fleet, operator.name)
    return _block(operator, remark, is_retirement=False)


@router.post("/retire")
def retire_node(operator: OnKnownNode, remark: Remark = NO_REMARK) -> NodeDetail:
    """Block it, and leave it out of lists, comparisons and the budget. Its history is kept."""
    return _block(operator, remark, is_retirement=True)


@router.post("/release")
def release_node(operator: OnKnownNode, remark: ForceableRemark = NOT_FORCED) -> NodeDetail:
    """Lift its blocks, and return it once its failed tests pass. `force` returns it untested."""
    operator.named(remark.by).release(remark.reason, remark.force)
    return node_detail(operator.fleet, operator.name)


@router.post("/rebaseline")
def rebaseline_node(operator: OnKnownNode, remark: ForceableRemark = NOT_FORCED) -> NodeDetail:
    """Accept its parts' present speeds as normal. `force` also accepts missing parts."""
    operator.named(remark.by).rebaseline(remark.reason, remark.force)
    return node_detail(operator.fleet, operator.name)


@router.post("/retest")
def retest_node(operator: OnKnownNode, remark: Remark = NO_REMARK) -> NodeDetail:
    """Have its agent benchmark it when it is next idle."""
    operator.named(remark.by).retest()
    return node_detail(operator.fleet, operator.name)


@router.post("/silence")
def silence_node(operator: OnKnownNode, request: SilenceRequest) -> NodeDetail:
    """Until then, failures of these checks leave it `degraded` rather than `blocked`."""
    seconds = request.until.timestamp() - operator.fleet.clock()
    if not 0 < seconds <= LONGEST_SILENCE_DAYS * 86400:
        raise HTTPException(422, f"until: must be within the next {LONGEST_SILENCE_DAYS} days")
    silence = Silence(**dict(request) | {"until": moment(request.until.timestamp())})
    try:
        operator.named(request.owner).silence(silence)
    except LimitError as error:
        raise HTTPException(422, str(error)) from error
    return node_detail(operator.fleet, operator.name)


@router.delete("/silence")
def lift_silence(operator: OnKnownNode, check: Label | None = None) -> NodeDetail:
    """End the silence of that check or pattern, or all of them."""
    operator.lift_silence(check)
    return node_detail(operator.fleet, operator.name)


@router.put("/trial")
def begin_trial(
    operator: OnAnyNode, seconds: Annotated[float, Query(gt=0, le=LONGEST_TRIAL_SECONDS)] = 3600
) -> NodeDetail:
    """Let tests run on it in a reservation: meanwhile no hook refuses, and nothing drains it."""
    operator.set_maintenance(seconds)
    return node_detail(operator.fleet, operator.name)


@router.delete("/trial")
def end_trial(operator: OnAnyNode) -> NodeDetail:
    """Let it be drained again."""
    operator.set_maintenance(0)
    return node_detail(operator.fleet, operator.name)


def _block(operator: Operator, remark: Remark, is_retirement: bool) -> NodeDetail:
    block = Block(by=remark.by or "an operator", reason=remark.reason, is_retirement=is_retirement)
    try:
        operator.named(remark.by).block(block)
    except LimitError as error:
        raise HTTPException(422, str(error)) from error
    return node_detail(operator.fleet, operator.name)


router.examples = {
    Remark: {"by": "alice", "reason": "cable replaced"},
    ForceableRemark: {"by": "alice", "reason": "cable replaced", "force": False},
    SilenceRequest: {"owner": "alice", "until": "2027-02-01T00:00:00Z", "check": "rdma.link"},
}
