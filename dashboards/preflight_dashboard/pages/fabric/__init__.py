"""The Fabric page: what one run found, the open alerts, and the list of runs."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, NamedTuple
from uuid import UUID

import numpy as np
from fastapi import Depends, HTTPException, Query, Response
from pydantic import AfterValidator

from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricVerdict, RailSummary
from preflight.model.placement import parse_nodes
from preflight_dashboard.pages.fabric.heat_map import MAX_NODES, build_heat_map
from preflight_dashboard.pages.fabric.pairs import (
    gather_evidence,
    tests_involving,
    to_pairs,
    worst_first,
)
from preflight_dashboard.rendering import Offset, PageRouter, paginate, query_string, render
from preflight_dashboard.session import MAX_QUERY_LENGTH, TheViewer
from preflight_server.features import fabric
from preflight_server.features.fabric import Grade, GradedRun
from preflight_server.http.auth import FleetDep

CACHED_VIEWS = 32
MAX_RUNS = 100_000
PAGE_SIZE = 10
RUN_NOT_FOUND = "No fabric run has that id. Runs are deleted once they are older than keep_days."


NameParameter = Annotated[str, Query(max_length=256)]
StrippedName = Annotated[str, Query(max_length=MAX_QUERY_LENGTH), AfterValidator(str.strip)]

router = PageRouter("Health")


class RunQuery(NamedTuple):
    """The page's query. Each number is the offset into one of the page's lists."""

    rail: NameParameter = ""
    at: StrippedName = ""  # the nodes or the leaf switch that the map is centred on
    span: NameParameter = ""  # or a range of nodes by position, such as 65-128
    alerts: Offset = 0
    cases: Offset = 0
    untested: Offset = 0
    pairs: Offset = 0
    runs: Offset = 0

    def link(self, changes: Mapping[str, object]) -> str:
        """Return the query string with some fields changed."""
        return query_string(self._asdict() | dict(changes)).rstrip("?")


class RailRow(NamedTuple):
    """One row of the table of rails."""

    summary: RailSummary
    slow: int
    failed: int  # or gave a wrong result
    is_slow_throughout: bool  # slower than the other rails, so none of its own pairs stands out


@router.page("/fabric", "Fabric", order=30)
@router.get("/fabric/{run}")
def run_page(
    viewer: TheViewer, query: Annotated[RunQuery, Depends()], run: UUID | None = None
) -> Response:
    """Show the run with this id, or else the latest, for which real runs come first."""
    fleet = viewer.fleet
    runs = fabric.list_fabric_runs(fleet, MAX_RUNS).runs
    latest = min(runs, key=lambda each: each.simulated, default=None)
    summary = next((each for each in runs if each.id == run), None) if run else latest
    if run and summary is None:
        raise HTTPException(404, RUN_NOT_FOUND)
    blamed = hostlist.expand(summary.blocked) if summary and summary.blocked else ()
    listed = paginate(runs, query.runs, PAGE_SIZE)
    return render(
        viewer,
        "fabric/page.html",
        summary=summary,
        latest=latest,
        view=summary and _build_view(fleet, summary, query),
        query=query,
        alerts=paginate(fabric.load_open_alerts(fleet), query.alerts, PAGE_SIZE),
        other_faults=hostlist.fold(fabric.load_faulty_nodes(fleet).difference(blamed)),
        runs=listed._replace(rows=fabric.load_outcomes(fleet, listed.rows)),
    )


@lru_cache(CACHED_VIEWS)
def _build_view(fleet: FleetDep, summary: FabricRunSummary, query: RunQuery) -> dict[str, object]:
    """Build the view of a run. A stored run never changes, so views are cached."""
    if (run := fabric.load_graded_run(fleet, summary)) is None:
        raise HTTPException(404, RUN_NOT_FOUND)
    verdict = run.verdict
    suspects = [(culprit, True) for culprit in verdict.culprits]
    suspects += [(culprit, False) for culprit in verdict.inconclusive]
    cases, rails = paginate(suspects, query.cases, PAGE_SIZE), _rail_rows(run)
    return {
        "verdict": verdict,
        "nodes": len(run.nodes),
        "is_regraded": run.is_regraded,
        "cases": cases._replace(rows=[gather_evidence(run, *row) for row in cases.rows]),
        "untested": paginate(_untested_by_reason(verdict), query.untested, PAGE_SIZE),
        "rails": rails,
        "rail": _rail_view(run, _choose_rail(rails, query.rail), query) if rails else None,
    }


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


def _rail_view(run: GradedRun, rail: int, query: RunQuery) -> dict[str, object]:
    """Build the heat map and the list of pairs for one rail."""
    span: range | None
    whole_run, error = range(len(run.nodes)), ""
    chosen = _nodes_named(run, query.at)
    if chosen:
        span = _span_around(run, [run.indexes[name] for name in chosen])
    elif query.at:
        span = next((leaf.indexes for leaf in run.leaves if leaf.name == query.at), None)
    else:
        span = _parse_span(query.span, whole_run)
    if span is None:
        span, error = whole_run, f"This run has no node or leaf switch named {clip(query.at)}."
    tests = listed = tests_involving(run.tests[rail], span)
    scope = "" if span == whole_run else f"{run.nodes[span[0]]} to {run.nodes[span[-1]]}"
    if query.at and not error:
        scope = hostlist.fold(chosen) or query.at
        listed = tests_involving(tests, [run.indexes[name] for name in chosen]) if chosen else tests
    pairs = paginate(worst_first(listed), query.pairs, PAGE_SIZE)
    return {
        "name": run.verdict.rails[rail].name,
        "error": error,
        "chosen": chosen,
        "scope": scope,  # the nodes that the map covers; empty for the whole run
        "map": build_heat_map(run, tests, span),
        "pairs": pairs._replace(rows=to_pairs(run, pairs.rows)),
    }


def _nodes_named(run: GradedRun, text: str) -> list[str]:
    """Return the nodes of a host list that took part in the run."""
    try:
        return hostlist.match(parse_nodes(text), run.indexes).nodes
    except PreflightError:  # it may be a switch's name
        return []


def _span_around(run: GradedRun, indexes: list[int]) -> range:
    """Return the indexes of these nodes and their neighbours."""
    if len(run.nodes) <= MAX_NODES:
        return range(len(run.nodes))

    def block(index: int) -> range:
        leaf = next(leaf.indexes for leaf in run.leaves if index in leaf.indexes)
        start = leaf.index(index) // MAX_NODES * MAX_NODES  # a large leaf is shown in blocks
        return leaf[start : start + MAX_NODES]

    return range(block(min(indexes)).start, block(max(indexes)).stop)


def _parse_span(text: str, whole_run: range) -> range:
    if not text:
        return whole_run
    match = re.fullmatch("([0-9]{1,6})-([0-9]{1,6})", text)
    if not (match and 1 <= int(match[1]) <= int(match[2]) <= len(whole_run)):
        raise HTTPException(422, f"span: expected a range within 1-{len(whole_run)}")
    return range(int(match[1]) - 1, int(match[2]))
