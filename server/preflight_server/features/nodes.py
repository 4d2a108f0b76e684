"""Each node's state, the evidence for it, and its history."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Query, Response
from fastapi.responses import JSONResponse
from sqlalchemy import Connection

from preflight.model import hostlist
from preflight.model.api import HistoryPage, JobPage, MatchedNames, NodeDetail, NodePage
from preflight.model.comparisons import Straggler
from preflight.model.errors import PreflightError
from preflight.model.problems import Problem
from preflight.model.questions.question import HostList, QuestionError, names_in
from preflight.model.report import Inventory, Record, benchmark_of
from preflight.model.units import moment
from preflight.policy.evidence import Evidence, with_passes
from preflight.policy.recovery import wants_retest
from preflight.policy.verdict import Verdict
from preflight.scheduler.topology import Switches
from preflight_server.draining.overview import is_tripped
from preflight_server.draining.status import status_of
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.examples import BLOCKED, DRAIN, FINDING, REPORT, TIME
from preflight_server.http.routing import AnyName, FeatureRouter, Limit, Name, Position, Tag
from preflight_server.ingest.fleet import NODES_AT_ONCE, Fleet
from preflight_server.store import jobs, node_status, nodes, timeline, topology, uptime
from preflight_server.store import reports as history
from preflight_server.store.cohorts import results as judgements

T = TypeVar("T")

NODES = Tag(50, "Nodes", "State, evidence and history.")
router = FeatureRouter(NODES, readers_only)


class TypedNames(Record):
    nodes: HostList


@dataclass(frozen=True)
class NodeView:
    """All that is known of one node, for the page that explains its state."""

    node: NodeDetail
    evidence: Evidence
    problems: tuple[Problem, ...]  # all of them, where `node` has only the first

    @property
    def is_silent(self) -> bool:
        return any(problem.code == "silent" for problem in self.problems)


@router.post("/hostlist")
def match_names(fleet: TheFleet, typed: TypedNames) -> MatchedNames:
    """The nodes that a host list means, as people type one: `n001-n003`, `N002`, `n002.example`."""
    return match(fleet, names_in(typed.nodes), "nodes")


@router.get("/nodes")
def list_nodes(fleet: TheFleet, limit: Limit = 500, cursor: AnyName = None) -> NodePage:
    """Every node that has reported, is blocked or is in Slurm, by name. Not retired ones."""
    names = node_names(fleet, after=cursor or "", limit=limit + 1)
    following = names[limit - 1] if names[limit:] else None
    return NodePage(
        mode=fleet.settings.mode,
        budget_tripped=is_tripped(fleet),
        nodes=list(node_details(fleet, names[:limit])),
        next=following,
    )


@router.get("/nodes/{name}/history", response_model=HistoryPage)
def get_history(
    fleet: TheFleet, name: Name, limit: Limit = 50, cursor: Position = None
) -> Response:
    """The node's reports, the last to arrive first."""
    with fleet.database.read() as connection:
        page = history.page(connection, name, limit, before=cursor)
    # Reports as `check --json` prints them, whichever defaults their senders left out.
    return JSONResponse(page.model_dump(mode="json", exclude_none=True) | {"next": page.next})


@router.get("/jobs")
def list_jobs(
    fleet: TheFleet,
    node: AnyName = None,
    job: Annotated[str | None, Query(pattern=r"^[0-9]{1,20}$")] = None,
    limit: Limit = 100,
    cursor: Position = None,
) -> JobPage:
    """Jobs' starts, ends and refusals on each node, the last to arrive first."""
    with fleet.database.read() as connection:
        return jobs.page(connection, node, job, limit, before=cursor)


@router.get("/nodes/{name}", name="get_node")
def node_detail(fleet: TheFleet, name: Name) -> NodeDetail:
    """One node's state and the evidence for it. A node never seen is `unknown`."""
    with fleet.database.read() as connection:
        (node,) = _details(fleet, connection, [name])
        sightings = nodes.load(connection, [name])[name].evidence.sightings
        reports = history.load(connection, [each.report for each in sightings])
        results = judgements.results_of(connection, [name])[name]
    # A benchmark's `pass` says only that it ran, which misleads beside a slow figure.
    slow = {(benchmark_of(each.metric), each.component) for each in node.stragglers}
    findings = [
        finding
        for finding in with_passes(node.findings, sightings, reports)
        if finding.status.is_problem or (finding.check, finding.component) not in slow
    ]
    return node.model_copy(update={"findings": findings, "results": results})


def node_details(fleet: Fleet, names: Sequence[str]) -> Iterator[NodeDetail]:
    """Yields each node's state and problems, without its results and passed checks."""
    for batch in _batches(names):
        with fleet.database.read() as connection:
            found = list(_details(fleet, connection, batch))
        yield from found


def node_names(fleet: Fleet, after: str = "", limit: int | None = None) -> list[str]:
    """Returns the names of the nodes that are not retired, in order."""
    with fleet.database.read() as connection:
        return nodes.names(connection, after, limit)


def match(fleet: Fleet, typed: list[str], field: str) -> MatchedNames:
    """Matches the names that were typed in a request's `field` with the nodes on record."""
    with fleet.database.read() as connection:
        known = nodes.all_names(connection) | nodes.retired(connection)
    try:
        matched = hostlist.match(typed, known)
    except PreflightError as error:
        raise QuestionError(f"{field}: {error}") from error
    return MatchedNames(nodes=matched.nodes, unknown=matched.unknown)


def is_known(fleet: Fleet, name: str) -> bool:
    """Returns whether the node is on record."""
    with fleet.database.read() as connection:
        return nodes.exists(connection, name)


def verdicts_of(fleet: Fleet, names: Sequence[str]) -> dict[str, Verdict]:
    """Returns each node's verdict, read from one short row."""
    return for_each_verdict(fleet, names, lambda verdict: verdict)


def for_each_verdict(
    fleet: Fleet, names: Sequence[str], conclude: Callable[[Verdict], T]
) -> dict[str, T]:
    """Applies `conclude` to the nodes' verdicts, once for each group that shares one."""
    silent_after = fleet.settings.silent_after
    with fleet.database.read() as connection:
        now = uptime.seconds_up(connection, fleet.clock())
        groups = node_status.verdicts(connection, names, since := now - silent_after)
    found = dict.fromkeys(names, conclude(Verdict().at(now, None, silent_after)))
    for verdict, heard_at, theirs in groups:
        current = verdict.at(now, now if heard_at == since else heard_at, silent_after)
        found |= dict.fromkeys(theirs, conclude(current))
    return found


def node_view_of(fleet: Fleet, name: str) -> NodeView:
    """Returns a node's state with all of its evidence and problems."""
    node, wall_time = node_detail(fleet, name), fleet.clock()
    with fleet.database.read() as connection:
        evidence = nodes.load(connection, [name])[name].evidence
        record = node_status.load(connection, [name])[name]
        now = uptime.seconds_up(connection, wall_time)
    verdict = record.verdict(evidence.heard_at, now, wall_time, fleet.settings)
    return NodeView(node, evidence, verdict.problems)


def timeline_of(
    fleet: Fleet, name: str, limit: int, audit: int | None, jobs: int | None
) -> timeline.Timeline:
    """Returns a node's audit entries and job events before those positions, the newest first."""
    with fleet.database.read() as connection:
        return timeline.page(connection, name, limit, timeline.Cursor(audit, jobs))


def switches_above(fleet: Fleet) -> Switches:
    """Returns the switches above each node, its leaf first."""
    with fleet.database.read() as connection:
        return topology.load(connection)


def _details(fleet: Fleet, connection: Connection, names: Sequence[str]) -> Iterator[NodeDetail]:
    wall_time, settings = fleet.clock(), fleet.settings
    now, records = uptime.seconds_up(connection, wall_time), node_status.load(connection, names)
    suspects_of = judgements.suspects_of(connection, names)
    for name, stored in nodes.load(connection, names).items():
        evidence, suspects, record = stored.evidence, suspects_of[name], records[name]
        verdict = record.verdict(evidence.heard_at, now, wall_time, settings).brief()
        is_asked = evidence.overrides.wants_retest
        yield NodeDetail(
            name=name,
            state=verdict.state,
            admit=verdict.admits(),
            reasons=verdict.reasons,
            problems=list(verdict.problems),
            simulated=verdict.simulated,
            last_report=None if stored.last_report_at is None else moment(stored.last_report_at),
            hardware=_hardware(evidence.inventory),
            results=[],
            inventory=evidence.inventory,
            findings=evidence.findings,
            stragglers=[each for each in suspects if isinstance(each, Straggler)],
            retest=is_asked or wants_retest(record.drain_state, record.assessment, settings),
            drain=status_of(name, record, wall_time, settings),
            silences=list(evidence.overrides.silences),
            retired=evidence.overrides.is_retired,
        )


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + NODES_AT_ONCE] for start in range(0, len(names), NODES_AT_ONCE))


def _hardware(inventory: Inventory | None) -> str:
    if inventory is None:
        return ""
    models = Counter(gpu.model or "GPU" for gpu in inventory.gpus)
    return ", ".join(f"{count} x {model}" for model, count in models.items()) or "no GPU"


_NODE = BLOCKED | {"name": "n007", "last_report": TIME, "hardware": "8 x MI300X"}
_JOB = {"job": "4121", "event": "refused", "time": TIME, "node": "n007", "received": TIME}
router.examples = {
    TypedNames: {"nodes": "N007,n8"},
    MatchedNames: {"nodes": ["n007"], "unknown": {"n8": "n008"}},
    NodePage: {"mode": "enforce", "budget_tripped": False, "nodes": [_NODE], "next": "n007"},
    NodeDetail: {
        **_NODE,
        "results": [],
        "inventory": {"gpus": [{"pci": "0000:05:00.0", "model": "MI300X"}]},
        "findings": [FINDING],
        "stragglers": [],
        "retest": False,
        "drain": DRAIN,
        "silences": [],
        "retired": False,
    },
    HistoryPage: {"history": [{"received": TIME, "report": REPORT}], "next": 1207},
    JobPage: {"jobs": [_JOB], "next": None},
}
