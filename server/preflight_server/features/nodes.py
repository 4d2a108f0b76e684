"""Nodes: each one's state, the evidence for it, and its history."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple, TypeVar

from fastapi import Query, Response
from fastapi.responses import JSONResponse
from sqlalchemy import Connection

from preflight.model import hostlist
from preflight.model.api import HistoryPage, JobPage, MatchedNames, NodeDetail, NodePage
from preflight.model.base_record import MAX_TEXT, Record, clip
from preflight.model.comparisons import Straggler
from preflight.model.errors import PreflightError
from preflight.model.operator_overrides import Silence
from preflight.model.problems import Problem
from preflight.model.questions.common import HostList, QuestionError, expand_host_list
from preflight.model.report import Finding, Inventory, Report, Status, benchmark_check_id
from preflight.model.units import to_datetime
from preflight.policy.coverage import is_due, is_overdue
from preflight.policy.latched_faults import finding_key
from preflight.policy.node_evidence import Evidence, all_findings
from preflight.policy.recovery import wants_retest
from preflight.policy.verdict import NodeVerdict
from preflight.scheduler.topology import Switches
from preflight_server.draining.decisions import is_budget_tripped
from preflight_server.draining.overview import describe_drain, load_enforcement
from preflight_server.draining.reconciler import load_scheduler_error
from preflight_server.features.comparisons import load_straggler_analysis, load_uncounted_results
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BLOCKED, DRAIN, FINDING, REPORT, TIME
from preflight_server.http.routing import (
    FeatureRouter,
    NodeNameParam,
    OptionalNodeName,
    PageCursor,
    PageLimit,
    Tag,
)
from preflight_server.ingest.server_context import NODES_AT_ONCE, Fleet
from preflight_server.store import (
    jobs,
    node_status,
    nodes,
    reports,
    timeline,
    topology,
    uptime_clock,
)
from preflight_server.store.cohorts import results as cohort_results

T = TypeVar("T")

NODES = Tag(50, "Nodes", "Each node's state, evidence and history.")
router = FeatureRouter(NODES, readers_only)


class TypedNames(Record):
    """A host list as a person typed it."""

    nodes: HostList


class NodeView(NamedTuple):
    """Everything that is known about one node, for the page that explains its state."""

    node: NodeDetail
    evidence: Evidence
    problems: tuple[Problem, ...]  # all of them; `node` has only the first few

    @property
    def is_silent(self) -> bool:
        """Return whether the node has stopped reporting."""
        return any(problem.code == "silent" for problem in self.problems)

    def is_covering(self, silence: Silence) -> bool:
        """Return whether a silence is keeping any problem from blocking the node."""
        symptoms = (symptom for problem in self.problems for symptom in problem.unmerged)
        return any(symptom.silence and symptom.matches(silence.check) for symptom in symptoms)


@router.post("/hostlist")
def match_names(fleet: FleetDep, request: TypedNames) -> MatchedNames:
    """Match a typed host list, such as `n001-n003`, `N002` or `n002.example`, to known nodes."""
    return match_known_nodes(fleet, expand_host_list(request.nodes), "nodes")


@router.get("/nodes")
def list_nodes(
    fleet: FleetDep, limit: PageLimit = 500, cursor: OptionalNodeName = None
) -> NodePage:
    """List the nodes that have reported, are blocked or are in the scheduler, unless retired."""
    names = node_names(fleet, after=cursor or "", limit=limit + 1)
    next_cursor = names[limit - 1] if names[limit:] else None
    with fleet.database.read() as connection:
        enforcement = load_enforcement(connection, fleet.settings)
        is_tripped, error = is_budget_tripped(connection), load_scheduler_error(fleet, connection)
    return NodePage(
        **dict(enforcement),
        alerts=[] if cursor else load_straggler_analysis(fleet).alerts,
        budget_tripped=is_tripped,
        scheduler_error=error,
        nodes=list(node_details(fleet, names[:limit])),
        next=next_cursor,
    )


@router.get("/nodes/{name}/history", response_model=HistoryPage)
def get_history(
    fleet: FleetDep, name: NodeNameParam, limit: PageLimit = 50, cursor: PageCursor = None
) -> Response:
    """List a node's reports, most recently received first."""
    with fleet.database.read() as connection:
        page = reports.load_page(connection, name, limit, before=cursor)
    # Give each report as `check --json` prints it, whichever defaults its sender left out.
    return JSONResponse(page.model_dump(mode="json", exclude_none=True) | {"next": page.next})


@router.get("/jobs")
def list_jobs(
    fleet: FleetDep,
    node: OptionalNodeName = None,
    job: Annotated[str | None, Query(pattern=r"^[0-9]{1,20}$")] = None,
    limit: PageLimit = 100,
    cursor: PageCursor = None,
) -> JobPage:
    """List job starts, ends and refusals on each node, most recently received first."""
    with fleet.database.read() as connection:
        return jobs.load_page(connection, node, job, limit, before=cursor)


@router.get("/nodes/{name}", name="get_node")
def node_detail(fleet: FleetDep, name: NodeNameParam) -> NodeDetail:
    """Return one node's state and the evidence for it. A node that never reported is `unknown`."""
    return load_node_view(fleet, name).node


def load_node_view(fleet: Fleet, name: str) -> NodeView:
    """Return a node's state with all of its evidence and problems."""
    with fleet.database.read() as connection:
        ((node, evidence, problems),) = _load_views(fleet, connection, [name])
        last_passes = evidence.sightings
        stored_reports = reports.load(connection, [last_pass.report for last_pass in last_passes])
        results = cohort_results.load_latest_results(connection, [name])[name]
    # A benchmark's `pass` says only that it ran, which would mislead next to a slow result.
    slow = {(benchmark_check_id(part.metric), part.component) for part in node.stragglers}
    findings = [
        finding
        for finding in all_findings(node.findings, last_passes, stored_reports)
        if finding.status.is_problem or (finding.check, finding.component) not in slow
    ]
    findings += _cleared_events(evidence, stored_reports.values(), findings)
    uncounted = load_uncounted_results(fleet, name)
    node = node.with_changes(findings=findings, results=results, uncounted=uncounted)
    return NodeView(node, evidence, problems)


def node_details(fleet: Fleet, names: Sequence[str]) -> Iterator[NodeDetail]:
    """Yield each node's state and problems, without its results and passed checks."""
    for start in range(0, len(names), NODES_AT_ONCE):
        with fleet.database.read() as connection:
            views = list(_load_views(fleet, connection, names[start : start + NODES_AT_ONCE]))
        yield from (view.node for view in views)


def node_names(fleet: Fleet, after: str = "", limit: int | None = None) -> list[str]:
    """Return the names of the nodes that are not retired, in order."""
    with fleet.database.read() as connection:
        return nodes.list_names(connection, after, limit)


def match_known_nodes(fleet: Fleet, typed: list[str], field: str) -> MatchedNames:
    """Match typed names to the nodes on record. An error names the request's `field`."""
    with fleet.database.read() as connection:
        known = nodes.all_names(connection) | nodes.retired_names(connection)
    if known.issuperset(typed):
        return MatchedNames(nodes=typed, unknown={})
    try:
        matched = hostlist.match(typed, known)
    except PreflightError as error:
        raise QuestionError(f"{field}: {error}") from error
    return MatchedNames(nodes=matched.nodes, unknown=matched.unknown)


def resolve_names(fleet: Fleet, typed: str | list[str], field: str = "nodes") -> list[str]:
    """Return the nodes that a typed host list names, with those that are not on record."""
    return match_known_nodes(fleet, expand_host_list(typed, field), field).names


def is_known(fleet: Fleet, name: str) -> bool:
    """Return whether the node is on record."""
    with fleet.database.read() as connection:
        return nodes.exists(connection, name)


def load_verdicts(fleet: Fleet, names: Sequence[str]) -> dict[str, NodeVerdict]:
    """Return each node's verdict, read from one short row."""
    return map_verdicts(fleet, names, lambda verdict: verdict)


def map_verdicts(
    fleet: Fleet, names: Sequence[str], convert: Callable[[NodeVerdict], T]
) -> dict[str, T]:
    """Return `convert(verdict)` for each node, calling it once for nodes that share a verdict."""
    silent_after = fleet.settings.silent_after
    with fleet.database.read() as connection:
        now = uptime_clock.seconds_up(connection, fleet.clock())
        since = now - silent_after
        groups = node_status.load_verdicts(connection, names, since)
    converted = dict.fromkeys(names, convert(NodeVerdict().at(now, None, silent_after)))
    for verdict, heard_at, members in groups:
        # All nodes that are still reporting come with the time `since`.
        current = verdict.at(now, now if heard_at == since else heard_at, silent_after)
        converted |= dict.fromkeys(members, convert(current))
    return converted


def overdue_nodes(fleet: Fleet) -> list[str]:
    """Return the nodes that are overdue for a benchmark, apart from retired ones."""
    with fleet.database.read() as connection:
        times = nodes.load_benchmark_times(connection)
    now = fleet.clock()
    return [name for name, at in times.items() if is_overdue(at, now, fleet.settings)]


def load_timeline(
    fleet: Fleet, name: str, limit: int, audit: int | None, jobs: int | None
) -> timeline.Timeline:
    """Return a node's audit entries and job events before the two cursors, newest first."""
    with fleet.database.read() as connection:
        return timeline.load_page(connection, name, limit, timeline.Cursor(audit, jobs))


def load_switches(fleet: Fleet) -> Switches:
    """Return the switches above each node, leaf first."""
    with fleet.database.read() as connection:
        return topology.load(connection)


def _load_views(fleet: Fleet, connection: Connection, names: Sequence[str]) -> Iterator[NodeView]:
    wall_time, settings = fleet.clock(), fleet.settings
    now = uptime_clock.seconds_up(connection, wall_time)
    records = node_status.load(connection, names)
    suspects_by_node = cohort_results.load_suspects(connection, names)
    error = load_scheduler_error(fleet, connection)
    for name, stored in nodes.load(connection, names).items():
        evidence, suspects, record = stored.evidence, suspects_by_node[name], records[name]
        whole = record.verdict(evidence.heard_at, now, wall_time, settings)
        verdict = whole.brief()
        reported_at, benchmarked_at = stored.last_report_at, stored.benchmarked_at
        needs_retest = wants_retest(record.drain_state, record.assessment, settings)
        detail = NodeDetail(
            name=name,
            state=verdict.state,
            admit=verdict.admits(),
            reasons=verdict.reasons,
            problems=list(verdict.problems),
            simulated=verdict.simulated,
            last_report=None if reported_at is None else to_datetime(reported_at),
            last_benchmark=None if benchmarked_at is None else to_datetime(benchmarked_at),
            benchmark_overdue=is_overdue(benchmarked_at, wall_time, settings),
            benchmark_due=is_due(benchmarked_at, wall_time, settings),
            hardware=_describe_gpus(evidence.inventory),
            results=[],
            inventory=evidence.inventory,
            findings=evidence.findings,
            stragglers=[suspect for suspect in suspects if isinstance(suspect, Straggler)],
            retest=evidence.overrides.wants_retest or needs_retest,
            drain=describe_drain(name, record, wall_time, settings, error),
            silences=list(evidence.overrides.silences),
            retired=evidence.overrides.is_retired,
        )
        yield NodeView(detail, evidence, whole.problems)


def _cleared_events(
    evidence: Evidence, latest: Iterable[Report], listed: Iterable[Finding]
) -> list[Finding]:
    """Return as passes the latched faults that are cleared, which a node reports until it boots."""
    if not (released := set(evidence.events.released)):
        return []
    keys = set(map(finding_key, listed))
    cleared = {
        finding_key(finding): Finding(
            check=finding.check,
            component=finding.component,
            status=Status.PASS,
            message=clip(f"cleared since: {finding.message}", MAX_TEXT),
        )
        for report in latest
        for finding in report.findings
        if (*finding_key(finding), finding.event) in released
    }
    return [finding for key, finding in cleared.items() if key not in keys]


def _describe_gpus(inventory: Inventory | None) -> str:
    if inventory is None:
        return ""
    models = Counter(gpu.model or "GPU" for gpu in inventory.gpus)
    return ", ".join(f"{count} x {model}" for model, count in models.items()) or "no GPU"


PART = {"kind": "nic", "name": "ionic_3", "pci": "0000:69:00.0", "slot": "slot 4"}
_PROBLEM = {"code": "condition", "severity": "blocked", "action": "inspect", "part": PART}
_PROBLEM |= {field: FINDING[field] for field in ("check", "component", "message", "remedy")}
_NODE = BLOCKED | {"name": "n007", "last_report": TIME, "hardware": "8 x MI300X"}
_NODE |= {"problems": [_PROBLEM]}
_JOB = {"job": "4121", "event": "refused", "time": TIME, "node": "n007", "received": TIME}
NODE_DETAIL = _NODE | {
    "results": [],
    "inventory": {"gpus": [{"pci": "0000:05:00.0", "model": "MI300X"}]},
    "findings": [FINDING],
    "stragglers": [],
    "retest": False,
    "drain": DRAIN,
    "silences": [],
    "retired": False,
}
router.examples = {
    TypedNames: {"nodes": "N007,n8"},
    MatchedNames: {"nodes": ["n007"], "unknown": {"n8": "n008"}},
    NodePage: {"mode": "enforce", "budget_tripped": False, "nodes": [_NODE], "next": "n007"},
    NodeDetail: NODE_DETAIL,
    HistoryPage: {"history": [{"received": TIME, "report": REPORT}], "next": 1207},
    JobPage: {"jobs": [_JOB], "next": None},
}
