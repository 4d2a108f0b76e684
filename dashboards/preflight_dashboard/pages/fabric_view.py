"""What the page shows of one run. A stored run never changes, so each view is made once."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
from fastapi import HTTPException

from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.fabric import RailSummary, Verdict
from preflight.model.report import clip
from preflight.model.units import counted
from preflight_dashboard.pages.fabric_map import MAX_NODES, HeatMap, heat_map
from preflight_dashboard.pages.fabric_pairs import (
    Case,
    Pair,
    case_against,
    pairs_of,
    touching,
    worst_first,
)
from preflight_server.features.fabric.graded_runs import Grade, GradedRun, graded
from preflight_server.ingest.fleet import Fleet

KEPT_VIEWS = 32
PAGE = 10
NAMED_CULPRITS = 3  # in the headline
NO_RUN = "No fabric run has that id. Runs are deleted once they are older than keep_days."


class Choice(NamedTuple):
    """The page's query. The numbers are how many of each list to skip."""

    rail: str = ""
    at: str = ""  # a node or a leaf
    span: str = ""  # or places in the run's order, as in 65-128
    cases: int = 0
    untested: int = 0
    pairs: int = 0

    def query(self, **changes: str | int) -> str:
        values = {name: value for name, value in (self._asdict() | changes).items() if value}
        return f"?{urlencode(values)}" if values else ""


class Page(NamedTuple):
    start: int
    stop: int
    total: int
    earlier: int | None

    @classmethod
    def of(cls, total: int, start: int) -> "Page":
        start = start if start < total else 0
        return cls(start, min(start + PAGE, total), total, max(start - PAGE, 0) if start else None)

    @property
    def part(self) -> slice:
        return slice(self.start, self.stop)


class RailRow(NamedTuple):
    summary: RailSummary
    slow: int
    failed: int  # or gave a wrong sum
    is_slow_throughout: bool  # beside the other rails, so that none of its pairs stands out


class RailView(NamedTuple):
    name: str
    problem: str  # why the map is not of what was asked for
    scope: str
    map: HeatMap
    pairs: list[Pair]
    page: Page


class RunView(NamedTuple):
    verdict: Verdict
    headline: str
    state: str
    nodes: int
    is_regraded: bool
    cases: list[Case]
    cases_page: Page
    untested: list[tuple[str, str]]  # a host list, and why
    untested_page: Page
    rails: list[RailRow]
    rail: RailView | None


@lru_cache(KEPT_VIEWS)
def view_of(fleet: Fleet, summary: FabricRunSummary, choice: Choice) -> RunView:
    if (run := graded(fleet, summary)) is None:
        raise HTTPException(404, NO_RUN)
    verdict = run.verdict
    named = [(c, True) for c in verdict.culprits] + [(c, False) for c in verdict.inconclusive]
    untested, rails = _by_reason(verdict), _rail_rows(run)
    cases_page = Page.of(len(named), choice.cases)
    untested_page = Page.of(len(untested), choice.untested)
    return RunView(
        verdict,
        *_headline(verdict, len(run.nodes)),
        nodes=len(run.nodes),
        is_regraded=run.is_regraded,
        cases=[case_against(run, *each) for each in named[cases_page.part]],
        cases_page=cases_page,
        untested=untested[untested_page.part],
        untested_page=untested_page,
        rails=rails,
        rail=_rail_view(run, _chosen_rail(rails, choice.rail), choice) if rails else None,
    )


def _headline(verdict: Verdict, nodes: int) -> tuple[str, str]:
    culprits, suspects, said = verdict.culprits, verdict.inconclusive, []
    if len(culprits) > NAMED_CULPRITS:
        said.append(counted(len(culprits), "culprit"))
    elif culprits:
        said.append(f"At fault: {'; '.join(dict.fromkeys(each.subject for each in culprits))}")
    said += [counted(len(suspects), "suspect")] if suspects else []
    said += [f"{counted(len(verdict.untested), 'node')} untested"] if verdict.untested else []
    if not said:
        return f"No culprit among {counted(nodes, 'node')}", "pass"
    return ". ".join(said), "fail" if culprits else "warn"


def _by_reason(verdict: Verdict) -> list[tuple[str, str]]:
    alike = defaultdict(list)
    for node, reason in verdict.why_untested.items():
        alike[reason].append(node)
    commonest = sorted(alike, key=lambda reason: -len(alike[reason]))
    return [(hostlist.fold(alike[reason]), reason) for reason in commonest]


def _rail_rows(run: GradedRun) -> list[RailRow]:
    counts = (np.bincount(tests["grade"], minlength=len(Grade)).tolist() for tests in run.tests)
    blamed = {each.component for each in run.verdict.culprits if each.kind == "fabric"}
    return [
        RailRow(summary, slow, failed + wrong, summary.name in blamed)
        for summary, (_, slow, failed, wrong) in zip(run.verdict.rails, counts, strict=True)
    ]


def _chosen_rail(rails: list[RailRow], name: str) -> int:
    names = [row.summary.name for row in rails]
    if not name:
        return rails.index(max(rails, key=lambda r: (r.is_slow_throughout, r.slow + r.failed)))
    if name not in names:
        raise HTTPException(404, f"That run has no rail {clip(name)}. It has {', '.join(names)}.")
    return names.index(name)


def _rail_view(run: GradedRun, rail: int, choice: Choice) -> RailView:
    everything, problem = range(len(run.nodes)), ""
    span = _span_of(run, choice.at) if choice.at else _parse_span(choice.span, everything)
    if span is None:
        span, problem = everything, f"This run has no node or leaf switch named {choice.at}."
    tests = listed = touching(run.tests[rail], span)
    scope = "" if span == everything else f"{run.nodes[span[0]]} to {run.nodes[span[-1]]}"
    if choice.at and not problem:
        scope = choice.at
        listed = touching(tests, [run.places[scope]]) if scope in run.places else tests
    page = Page.of(len(listed), choice.pairs)
    pairs = pairs_of(run, worst_first(listed)[page.part])
    name = run.verdict.rails[rail].name
    return RailView(name, problem, scope, heat_map(run, tests, span), pairs, page)


def _span_of(run: GradedRun, name: str) -> range | None:
    """A leaf's nodes, or a node and its neighbours."""
    if (place := run.places.get(name)) is None:
        return next((leaf.places for leaf in run.leaves if leaf.name == name), None)
    if len(run.nodes) <= MAX_NODES:
        return range(len(run.nodes))
    places = next(leaf.places for leaf in run.leaves if place in leaf.places)
    return places[places.index(place) // MAX_NODES * MAX_NODES :][:MAX_NODES]


def _parse_span(text: str, everything: range) -> range:
    if not text:
        return everything
    ends = re.fullmatch("([0-9]{1,6})-([0-9]{1,6})", text)
    if not (ends and 1 <= int(ends[1]) <= int(ends[2]) <= len(everything)):
        raise HTTPException(422, f"span: write it like 1-{len(everything)}, which is the whole run")
    return range(int(ends[1]) - 1, int(ends[2]))
