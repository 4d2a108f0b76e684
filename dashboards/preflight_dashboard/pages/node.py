"""One node: its verdict, what to do about it, where the fault is, and what has happened to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import Query, Response

from preflight.model.report import AREAS, Finding, Inventory, Status
from preflight_dashboard.pages.node_actions import SPANS, RefusedError, act
from preflight_dashboard.pages.node_drawing import draw
from preflight_dashboard.pages.node_measurements import measurements_of
from preflight_dashboard.pages.node_parts import parts_of
from preflight_dashboard.pages.node_problems import PER_PAGE, numbered
from preflight_dashboard.rendering import go_to, page_router, render
from preflight_dashboard.session import OperatorsForm, TheViewer, Viewer
from preflight_server.features.nodes import node_view_of, timeline_of
from preflight_server.http.routing import Name, Position
from preflight_server.ingest.operator_actions import Operator

TIMELINE_ENTRIES = 20
FINDINGS_OF_AN_AREA = 200
NEWEST = None, None  # positions in the audit log and among the job events

router = page_router()


@dataclass(frozen=True)
class Area:
    """Its findings that are no problem."""

    name: str
    passed: int
    skipped: int
    shown: list[Finding]


@dataclass(frozen=True)
class Refusal:
    cause: str
    form: Mapping[str, str]  # so that nothing need be typed again


@router.get("/nodes/{name}")
def show_node(
    viewer: TheViewer,
    name: Name,
    page: Annotated[int, Query(ge=1)] = 1,
    audit: Position = None,
    jobs: Position = None,
    metric: str = "",
) -> Response:
    return _page(viewer, name, page, (audit, jobs), metric)


@router.post("/nodes/{name}")
def act_on_node(viewer: TheViewer, name: Name, form: OperatorsForm) -> Response:
    try:
        act(Operator(viewer.fleet, name, viewer.actor), form)
    except RefusedError as error:
        return _page(viewer, name, refusal=Refusal(str(error), form))
    return go_to(viewer, f"nodes/{name}")


def _page(
    viewer: Viewer,
    name: str,
    page: int = 1,
    before: tuple[int | None, int | None] = NEWEST,
    metric: str = "",
    refusal: Refusal | None = None,
) -> Response:
    view = node_view_of(viewer.fleet, name)
    node, problems = view.node, numbered(view.problems)
    parts = parts_of(node.inventory or Inventory(), view.evidence.missing, problems)
    pages = problems[-1].page if problems else 1
    page = min(page, pages)  # problems may have ended since the link was made
    return render(
        viewer,
        "node.html",
        422 if refusal else 200,
        node=node,
        view=view,
        problems=problems[(page - 1) * PER_PAGE : page * PER_PAGE],
        page=page,
        pages=pages,
        failing_checks=sorted(
            {p.check for p in problems if p.drain in ("fault", "boot") or p.silence}
        ),
        drawing=draw(parts),
        part_of={problem.number: part for part in parts.devices for problem in part.problems},
        areas=_areas(node.findings),
        measurements=measurements_of(viewer.fleet, name, metric),
        timeline=timeline_of(viewer.fleet, name, TIMELINE_ENTRIES, *before),
        is_newest=before == NEWEST,
        spans=SPANS,
        refusal=refusal,
    )


def _areas(findings: Sequence[Finding]) -> list[Area]:
    by_area: dict[str, list[Finding]] = {area: [] for area in AREAS}
    for finding in findings:
        if not finding.status.is_problem:
            by_area[finding.area].append(finding)
    areas = []
    for name, found in by_area.items():
        if found:
            passed = sum(finding.status is Status.PASS for finding in found)
            areas.append(Area(name, passed, len(found) - passed, found[:FINDINGS_OF_AN_AREA]))
    return areas
