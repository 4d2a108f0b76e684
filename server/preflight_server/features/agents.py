"""The routes that agents and hooks call: reports, drain permission, benchmark slots, profiles."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from preflight.machine.commands import can_run
from preflight.model.api import (
    MAX_SLOT_SECONDS,
    BenchmarkSlot,
    DrainPermission,
    DrainPermissionRequest,
    NodeCheckup,
    NodeProfile,
    Receipt,
)
from preflight.model.base_record import NodeName, Record
from preflight.model.heartbeat import Heartbeat
from preflight.model.report import Report
from preflight.model.units import to_datetime
from preflight.policy.benchmark_slots import SlotRequest
from preflight_server.draining.benchmark_slots import BenchmarkSlots
from preflight_server.draining.decisions import decide_drain_request
from preflight_server.draining.reconciler import load_scheduler_error
from preflight_server.features.nodes import node_detail
from preflight_server.http.auth import (
    BearerDep,
    FleetDep,
    get_auth,
    own_node_only,
    own_node_or_readers,
)
from preflight_server.http.openapi import (
    BLOCKED,
    ENFORCING,
    REASON,
    REPORT,
    REPORT_ID,
    RUN_ID,
    TIME,
)
from preflight_server.http.report_queue import InvalidError, ReportQueue, RevokedError, Submission
from preflight_server.http.routing import (
    FeatureRouter,
    NodeNameParam,
    Tag,
    openapi_body,
    parse_body,
    read_body,
)
from preflight_server.store import nodes, singletons
from preflight_server.store.profiles import VERSION_KEY, ProfilesVersion
from preflight_server.store.tokens import Bearer

router = FeatureRouter(Tag(30, "Agents", "The routes that agents and hooks call."))


class _Sender(Record):
    """The fields of a report or a heartbeat that decide whether it is queued."""

    node: NodeName
    backlog: bool = False


def _queued_route(path: str, shape: str) -> Callable[[Callable[..., Any]], object]:
    """Declare a route that does its own parsing, since FastAPI's would cost as much as the rest."""
    return router.post(
        path,
        status_code=201,
        response_model=Receipt,
        responses={200: {"description": "Already stored"}},
        openapi_extra=openapi_body(shape) | {"security": [{"HTTPBearer": []}]},
    )


@_queued_route("/reports", "Report-Input")
async def post_report(request: Request) -> Response:
    """Store a report. A repeated id is stored only once, and a 2xx answer means it is on disk.

    A tester may send a benchmark of any node. It is compared with peers, but clears no fault.
    """
    return await _submit(Report, request)


@_queued_route("/heartbeats", "Heartbeat")
async def post_heartbeat(request: Request) -> Response:
    """Store a heartbeat as a report is stored. After a 409 answer, send the report whole."""
    return await _submit(Heartbeat, request)


async def _submit(shape: type[Report | Heartbeat], request: Request) -> Response:
    auth, caller, body = get_auth(request), request.state.caller, await read_body(request)
    bearer: Bearer = caller.bearer  # the queue checks that it has not been revoked
    queue: ReportQueue = request.app.state.report_queue
    try:
        sender = _Sender.model_validate_json(body)
        is_from_tester = bearer.role == "tester" and shape is Report
        if is_from_tester:
            await run_in_threadpool(_require_benchmark, body)
        elif bearer.may_report_for(sender.node):
            auth.charge_node(sender.node, caller)
        else:
            cause = f"node: this {bearer.role} token may not report for {sender.node}"
            raise HTTPException(403, cause)
        is_shared = not bearer.is_only_for(sender.node)
        digest = bearer.digest if bearer.is_stored else None
        submission = Submission(shape, body, digest, is_from_tester, is_shared)
        receipt, is_new = await queue.submit(submission, sender.backlog)
    except (ValidationError, InvalidError):
        await run_in_threadpool(parse_body, shape, body)  # raises an error that names the fields
        raise
    except RevokedError:
        raise auth.reject_revoked(bearer) from None
    return Response(receipt.model_dump_json(), 201 if is_new else 200, None, "application/json")


def _require_benchmark(body: bytes) -> None:
    """Refuse a report that holds more than what `preflight bench` has just measured."""
    report = Report.model_validate_json(body)
    areas = {finding.area for finding in report.findings}
    has_results = areas or report.measurements or report.checksums
    has_more = areas - {"bench"} or report.telemetry or report.jobs or report.agent
    if not has_results or has_more or report.simulated or report.imported or report.backlog:
        raise HTTPException(403, "a tester's token may send only the report of `preflight bench`")


@router.post("/nodes/{name}/leave", dependencies=[Depends(own_node_only)])
def request_drain_permission(
    fleet: FleetDep, name: NodeNameParam, bearer: BearerDep, request: DrainPermissionRequest
) -> DrainPermission:
    """Store a hook's report, and answer whether the hook may drain its node.

    Permission counts against the drain budget.
    """
    if request.report.node != name:
        raise HTTPException(422, f"report.node: expected {name}, the node in the URL")
    return decide_drain_request(fleet, request, is_token_shared=not bearer.is_only_for(name))


@router.get("/nodes/{name}/standing", dependencies=[Depends(own_node_or_readers)])
def get_node_status(fleet: FleetDep, name: NodeNameParam, bearer: BearerDep) -> NodeCheckup:
    """Return a node's state and mode, the token's rights, and the server's time and repairs."""
    settings = fleet.settings
    command = settings.repair_command if settings.command_actions else None
    with fleet.database.read() as connection:
        can_tell = settings.scheduler and not load_scheduler_error(fleet, connection)
        is_in_scheduler = not nodes.find_not_in_scheduler(connection, [name]) if can_tell else None
        profiles = singletons.load(connection, VERSION_KEY, ProfilesVersion)
    return NodeCheckup(
        **dict(node_detail(fleet, name)),
        time=to_datetime(fleet.clock()),
        role=bearer.role,
        may_report=bearer.may_report_for(name),
        mode=settings.mode_of(name),
        reconciles=bool(settings.scheduler),
        scheduler=settings.scheduler,
        is_in_scheduler=is_in_scheduler,
        is_own_token=bearer.is_only_for(name),
        repair=list(settings.repair),
        reboot_timeout=settings.reboot_timeout,
        can_run_repair_command=can_run(command[0]) if command and bearer.may_read else None,
        profiles_error=profiles.trouble,
    )


@router.put("/nodes/{name}/bench-slot", dependencies=[Depends(own_node_only)])
def request_benchmark_slot(
    request: Request,
    name: NodeNameParam,
    seconds: Annotated[float, Query(gt=0, le=MAX_SLOT_SECONDS)] = 600,
    wait: Annotated[bool, Query(description="Every GPU is in use; keep the next job off.")] = False,
) -> BenchmarkSlot:
    """Request or renew a benchmark slot. At most `max_benchmarks` nodes have one at a time.

    On Kubernetes, the server taints the node and lists its pods again before it grants one.
    """
    slots: BenchmarkSlots = request.app.state.benchmark_slots
    return slots.request(SlotRequest(name, seconds, wait))


@router.delete("/nodes/{name}/bench-slot", dependencies=[Depends(own_node_only)])
def release_benchmark_slot(request: Request, name: NodeNameParam) -> BenchmarkSlot:
    """Release the node's benchmark slot, so that another node can use it."""
    slots: BenchmarkSlots = request.app.state.benchmark_slots
    slots.release(name)
    return BenchmarkSlot(granted=False)


@router.get("/nodes/{name}/profile", dependencies=[Depends(own_node_or_readers)])
def get_profile(fleet: FleetDep, name: NodeNameParam) -> NodeProfile:
    """Return the profile that the server assigns to a node, even if it has never reported."""
    with fleet.database.read() as connection:
        return fleet.profiles.profile_for(connection, name)


_RECEIPT = BLOCKED | {"id": REPORT_ID, "mode": "enforce", "retest": False}
router.examples = {
    Report: REPORT,
    Heartbeat: {"id": RUN_ID, "node": "n007", "time": TIME, "seq": 7260, "same_as": REPORT_ID},
    Receipt: _RECEIPT,
    DrainPermissionRequest: {"report": REPORT, "job": "4121"},
    DrainPermission: _RECEIPT | {"granted": True, "reason": f"pf:{REASON}"},
    NodeCheckup: BLOCKED | ENFORCING | {"last_report": TIME, "role": "agent", "may_report": True},
    BenchmarkSlot: {"granted": True},
    NodeProfile: {"group": "mi300x", "digest": "9f2c41d7", "profile": {"gpu": {"count": 8}}},
}
