"""Who is slow, and what each benchmark looks like across the fleet."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from fastapi import Query, Response

from preflight.model.comparisons import Straggler
from preflight_dashboard import speed_figures
from preflight_dashboard.navigation import Entry
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_dashboard.speed_figures import Figure, Mark
from preflight_server.features.comparisons import (
    Standing,
    Sweep,
    cohort_results,
    sweep_of,
    with_sweeps,
)

NODES_PER_PAGE = 15
COHORTS_PER_PAGE = 18
NAMED_IN_A_COHORT = 8
MOST_ALERTS = 20

T = TypeVar("T")
PageNumber = Annotated[int, Query(ge=1)]

NAVIGATION = Entry(20, "Stragglers", "Stragglers", path="stragglers")
router = page_router()


@dataclass(frozen=True)
class Page(Generic[T]):
    items: Sequence[T]
    number: int
    last: int
    total: int


def _page(items: Sequence[T], number: int, size: int) -> Page[T]:
    """A list can shrink while it is watched, so a page past its end is its last."""
    last = max(math.ceil(len(items) / size), 1)
    number = min(number, last)
    return Page(items[(number - 1) * size : number * size], number, last, len(items))


class Slow(NamedTuple):
    """A node's worst result, and where it is."""

    worst: Straggler
    cohort: str
    more_parts: int  # that are slow in the same cohort
    other_metrics: list[str]


class Card(NamedTuple):
    standing: Standing
    named: list[Straggler]  # the worst part of each of the slowest nodes
    unnamed: int
    figure: Figure


class Curves(NamedTuple):
    standing: Standing
    sweep: Sweep
    figure: Figure


@router.get("/stragglers")
def stragglers_page(
    viewer: TheViewer, page: PageNumber = 1, metrics: PageNumber = 1, curve: str = ""
) -> Response:
    cohorts = sorted(cohort_results(viewer.fleet), key=_urgency)
    judged = _page([each for each in cohorts if _can_tell(each)], metrics, COHORTS_PER_PAGE)
    unjudged = [each for each in cohorts if not _can_tell(each)]
    swept = with_sweeps(viewer.fleet, [*judged.items, *unjudged[:COHORTS_PER_PAGE]])
    chosen = min(swept, key=lambda each: each.cohort.id != curve, default=None)
    sweep = sweep_of(viewer.fleet, chosen) if chosen else None
    slow, alerts = _slow_nodes(cohorts), [alert for each in cohorts for alert in each.alerts]
    asked = {"page": page, "metrics": metrics, "curve": curve}
    return render(
        viewer,
        "stragglers.html",
        slow=_page(slow, page, NODES_PER_PAGE),
        alerts=alerts[:MOST_ALERTS],
        more_alerts=len(alerts[MOST_ALERTS:]),
        judged=judged,
        cards=[_card(each) for each in judged.items],
        unjudged=unjudged[:COHORTS_PER_PAGE],
        more_unjudged=len(unjudged[COHORTS_PER_PAGE:]),
        swept=swept,
        curves=chosen and sweep and Curves(chosen, sweep, speed_figures.curves(chosen, sweep)),
        address=lambda **changes: _address(asked | changes),
    )


def _address(choices: dict[str, int | str]) -> str:
    return "?" + urlencode({name: each for name, each in choices.items() if each not in (1, "")})


def _can_tell(standing: Standing) -> bool:
    return standing.comparison.margin_pct is not None


def _urgency(standing: Standing) -> tuple[bool, bool, str, int, str]:
    """Nothing in it moves with every report, so that the charts keep their places."""
    cohort, nodes = standing.cohort, standing.comparison.nodes
    return not standing.stragglers, not standing.alerts, cohort.metric, -nodes, cohort.id


def _severity(straggler: Straggler) -> tuple[bool, float, str]:
    return not straggler.blocks, -straggler.loss_pct, straggler.node


def _slow_nodes(cohorts: Sequence[Standing]) -> list[Slow]:
    by_node = defaultdict(list)
    for standing in cohorts:
        for straggler in standing.stragglers:
            by_node[straggler.node].append((straggler, standing.cohort.id))
    slow = []
    for theirs in by_node.values():
        worst, cohort = min(theirs, key=lambda each: _severity(each[0]))
        others = sorted({each.metric for each, _ in theirs} - {worst.metric})
        slow.append(Slow(worst, cohort, sum(each == cohort for _, each in theirs) - 1, others))
    return sorted(slow, key=lambda each: _severity(each.worst))


def _card(standing: Standing) -> Card:
    worst = standing.worst_by_node
    named = list(worst.values())[:NAMED_IN_A_COHORT]
    marks = [Mark(each.node, each.value, each) for each in named]
    return Card(standing, named, len(worst) - len(named), speed_figures.histogram(standing, marks))
