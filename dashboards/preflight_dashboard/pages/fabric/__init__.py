"""The Fabric page: what one run found, the open alerts, and the list of runs."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Annotated, NamedTuple
from urllib.parse import urlencode
from uuid import UUID

import numpy as np
from fastapi import Depends, HTTPException, Query, Response

from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.fabric import FabricVerdict, RailSummary
from preflight.model.record import clip
from preflight.model.units import format_count
from preflight_dashboard.pages import NavigationEntry
from preflight_dashboard.pages.fabric.heat_map import MAX_NODES, HeatMap, build_heat_map
from preflight_dashboard.pages.fabric.pairs import (
    Pair,
    SuspectEvidence,
    gather_evidence,
    tests_involving,
    to_pairs,
    worst_first,
)
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.fabric import list_fabric_runs, load_open_alerts, load_run_summary
from preflight_server.features.fabric.graded_runs import Grade, GradedRun, load_graded_run
from preflight_server.http.auth import FleetDep
from preflight_server.http.routing import PageCursor

CACHED_VIEWS = 32
PAGE_SIZE = 10
MAX_FAULTS_IN_HEADLINE = 3
RUN_NOT_FOUND = "No fabric run has that id. Runs are deleted once they are older than keep_days."


NameParameter = Annotated[str, Query(max_length=256)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]

NAVIGATION = NavigationEntry(30, "Fabric", "Fabric", path="fabric")
router = page_router()


class RunQuery(NamedTuple):
    """The page's query. Each number is the offset into one of the page's lists."""

    rail: str = ""
    at: str = ""  # the node or leaf switch that the map is centred on
    span: str = ""  # or a range of nodes by position, such as 65-128
    cases: int = 0
    untested: int = 0
    pairs: int = 0

    def link(self, **changes: str | int) -> str:
        """Return the query string with some fields changed."""
        values = {name: value for name, value in (self._asdict() | changes).items() if value}
        return f"?{urlencode(values)}" if values else ""


class Page(NamedTuple):
    """The bounds of one page of a list."""

    start: int
    stop: int
    total: int
    previous: int | None

    @classmethod
    def starting_at(cls, total: int, start: int) -> "Page":
        """Return the page that starts at an offset, or the first if the list is shorter."""
        start = start if start < total else 0
        previous = max(start - PAGE_SIZE, 0) if start else None
        return cls(start, min(start + PAGE_SIZE, total), total, previous)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


class RailRow(NamedTuple):
    """One row of the table of rails."""

    summary: RailSummary
    slow: int
    failed: int  # or gave a wrong result
    is_slow_throughout: bool  # slower than the other rails, so none of its own pairs stands out


class RailView(NamedTuple):
    """The heat map and the list of pairs for one rail."""

    name: str
    error: str  # why the map does not show what was asked for
    scope: str  # the nodes that the map covers; empty for the whole run
    map: HeatMap
    pairs: list[Pair]
    page: Page


class RunView(NamedTuple):
    """Everything that the page shows about one run."""

    verdict: FabricVerdict
    headline: str
    state: str
    nodes: int
    is_regraded: bool
    cases: list[SuspectEvidence]
    cases_page: Page
    untested: list[tuple[str, str]]  # a host list, and why
    untested_page: Page
    rails: list[RailRow]
    rail: RailView | None


def _read_query(
    rail: NameParameter = "",
    at: NameParameter = "",
    span: NameParameter = "",
    cases: Offset = 0,
    untested: Offset = 0,
    pairs: Offset = 0,
) -> RunQuery:
    return RunQuery(rail, at.strip(), span, cases, untested, pairs)


TheQuery = Annotated[RunQuery, Depends(_read_query)]


@router.get("/fabric")
def latest_run_page(
    viewer: TheViewer, query: TheQuery, before: PageCursor = None, alerts: Offset = 0
) -> Response:
    """Show the latest run."""
    return _render_run(viewer, None, query, before, alerts)


@router.get("/fabric/{run}")
def run_page(
    viewer: TheViewer, run: UUID, query: TheQuery, before: PageCursor = None, alerts: Offset = 0
) -> Response:
    """Show the run with this id."""
    return _render_run(viewer, run, query, before, alerts)


def _render_run(
    viewer: TheViewer, run: UUID | None, query: RunQuery, before: int | None, alerts_offset: int
) -> Response:
    fleet = viewer.fleet
    runs, alerts = list_fabric_runs(fleet, PAGE_SIZE, before), load_open_alerts(fleet)
    newest = runs if before is None else list_fabric_runs(fleet, 1)
    latest = next(iter(newest.runs), None)
    summary = load_run_summary(fleet, run) if run else latest
    if run and summary is None:
        raise HTTPException(404, RUN_NOT_FOUND)
    page = Page.starting_at(len(alerts), alerts_offset)
    return render(
        viewer,
        "fabric/page.html",
        summary=summary,
        is_latest=summary == latest,
        view=summary and _build_view(fleet, summary, query),
        query=query,
        alerts=alerts[page.rows],
        alerts_page=page,
        runs=runs,
        before=before,
    )


@lru_cache(CACHED_VIEWS)
def _build_view(fleet: FleetDep, summary: FabricRunSummary, query: RunQuery) -> RunView:
    """Build the view of a run. A stored run never changes, so views are cached."""
    if (run := load_graded_run(fleet, summary)) is None:
        raise HTTPException(404, RUN_NOT_FOUND)
    verdict = run.verdict
    suspects = [(culprit, True) for culprit in verdict.culprits]
    suspects += [(culprit, False) for culprit in verdict.inconclusive]
    untested, rails = _untested_by_reason(verdict), _rail_rows(run)
    cases_page = Page.starting_at(len(suspects), query.cases)
    untested_page = Page.starting_at(len(untested), query.untested)
    return RunView(
        verdict,
        *_headline(verdict, len(run.nodes)),
        nodes=len(run.nodes),
        is_regraded=run.is_regraded,
        cases=[gather_evidence(run, *suspect) for suspect in suspects[cases_page.rows]],
        cases_page=cases_page,
        untested=untested[untested_page.rows],
        untested_page=untested_page,
        rails=rails,
        rail=_rail_view(run, _choose_rail(rails, query.rail), query) if rails else None,
    )


def _headline(verdict: FabricVerdict, node_count: int) -> tuple[str, str]:
    """Return the page's headline, and the status of its badge."""
    culprits, sentences = verdict.culprits, []
    if len(culprits) > MAX_FAULTS_IN_HEADLINE:
        sentences.append(format_count(len(culprits), "faulty part"))
    elif culprits:
        subjects = dict.fromkeys(culprit.subject for culprit in culprits)
        sentences.append(f"Faulty: {'; '.join(subjects)}")
    if verdict.inconclusive:
        sentences.append(format_count(len(verdict.inconclusive), "suspect"))
    if verdict.untested:
        sentences.append(f"{format_count(len(verdict.untested), 'node')} untested")
    if not sentences:
        return f"No fault found among {format_count(node_count, 'node')}", "pass"
    return ". ".join(sentences), "fail" if culprits else "warn"


def _untested_by_reason(verdict: FabricVerdict) -> list[tuple[str, str]]:
    by_reason = defaultdict(list)
    for node, reason in verdict.why_untested.items():
        by_reason[reason].append(node)
    commonest = sorted(by_reason, key=lambda reason: -len(by_reason[reason]))
    return [(hostlist.fold(by_reason[reason]), reason) for reason in commonest]


def _rail_rows(run: GradedRun) -> list[RailRow]:
    counts = (np.bincount(tests["grade"], minlength=len(Grade)).tolist() for tests in run.tests)
    slow_rails = {culprit.component for culprit in run.verdict.culprits if culprit.kind == "fabric"}
    return [
        RailRow(summary, slow, failed + wrong, summary.name in slow_rails)
        for summary, (_, slow, failed, wrong) in zip(run.verdict.rails, counts, strict=True)
    ]


def _choose_rail(rails: list[RailRow], name: str) -> int:
    """Return the index of the named rail or, without a name, of the worst one."""
    names = [row.summary.name for row in rails]
    if not name:
        worst = max(rails, key=lambda row: (row.is_slow_throughout, row.slow + row.failed))
        return rails.index(worst)
    if name not in names:
        raise HTTPException(404, f"That run has no rail {clip(name)}. It has {', '.join(names)}.")
    return names.index(name)


def _rail_view(run: GradedRun, rail: int, query: RunQuery) -> RailView:
    whole_run, error = range(len(run.nodes)), ""
    span = _span_around(run, query.at) if query.at else _parse_span(query.span, whole_run)
    if span is None:
        span, error = whole_run, f"This run has no node or leaf switch named {query.at}."
    tests = listed = tests_involving(run.tests[rail], span)
    scope = "" if span == whole_run else f"{run.nodes[span[0]]} to {run.nodes[span[-1]]}"
    if query.at and not error:
        scope = query.at
        listed = tests_involving(tests, [run.indexes[scope]]) if scope in run.indexes else tests
    page = Page.starting_at(len(listed), query.pairs)
    pairs = to_pairs(run, worst_first(listed)[page.rows])
    name = run.verdict.rails[rail].name
    return RailView(name, error, scope, build_heat_map(run, tests, span), pairs, page)


def _span_around(run: GradedRun, name: str) -> range | None:
    """Return the indexes of a leaf's nodes, or of a node and its neighbours. None if unknown."""
    if (index := run.indexes.get(name)) is None:
        return next((leaf.indexes for leaf in run.leaves if leaf.name == name), None)
    if len(run.nodes) <= MAX_NODES:
        return range(len(run.nodes))
    indexes = next(leaf.indexes for leaf in run.leaves if index in leaf.indexes)
    start = indexes.index(index) // MAX_NODES * MAX_NODES  # a large leaf is shown in blocks
    return indexes[start : start + MAX_NODES]


def _parse_span(text: str, whole_run: range) -> range:
    if not text:
        return whole_run
    match = re.fullmatch("([0-9]{1,6})-([0-9]{1,6})", text)
    if not (match and 1 <= int(match[1]) <= int(match[2]) <= len(whole_run)):
        raise HTTPException(422, f"span: expected a range within 1-{len(whole_run)}")
    return range(int(match[1]) - 1, int(match[2]))
