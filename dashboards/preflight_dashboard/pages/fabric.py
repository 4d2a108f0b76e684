"""The fabric: what one run found, the alerts that stand, and the other runs."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, HTTPException, Query, Response

from preflight_dashboard.navigation import Entry
from preflight_dashboard.pages.fabric_view import NO_RUN, PAGE, Choice, Page, view_of
from preflight_dashboard.rendering import page_router, render
from preflight_dashboard.session import TheViewer
from preflight_server.features.fabric import list_fabric_runs, open_alerts, run_summary
from preflight_server.http.routing import Position

Name = Annotated[str, Query(max_length=256)]
Skipped = Annotated[int, Query(ge=0, lt=2**31)]

NAVIGATION = Entry(30, "Fabric", "Fabric", path="fabric")
router = page_router()


def _choice(
    rail: Name = "",
    at: Name = "",
    span: Name = "",
    cases: Skipped = 0,
    untested: Skipped = 0,
    pairs: Skipped = 0,
) -> Choice:
    return Choice(rail, at.strip(), span, cases, untested, pairs)


TheChoice = Annotated[Choice, Depends(_choice)]


@router.get("/fabric")
def latest_run(
    viewer: TheViewer, choice: TheChoice, before: Position = None, alerts: Skipped = 0
) -> Response:
    return _show(viewer, None, choice, before, alerts)


@router.get("/fabric/{run}")
def one_run(
    viewer: TheViewer, run: UUID, choice: TheChoice, before: Position = None, alerts: Skipped = 0
) -> Response:
    return _show(viewer, run, choice, before, alerts)


def _show(
    viewer: TheViewer, run: UUID | None, choice: Choice, before: int | None, skipped_alerts: int
) -> Response:
    fleet = viewer.fleet
    runs, alerts = list_fabric_runs(fleet, PAGE, before), open_alerts(fleet)
    newest = runs if before is None else list_fabric_runs(fleet, 1)
    latest = next(iter(newest.runs), None)
    summary = run_summary(fleet, run) if run else latest
    if run and summary is None:
        raise HTTPException(404, NO_RUN)
    page = Page.of(len(alerts), skipped_alerts)
    return render(
        viewer,
        "fabric.html",
        summary=summary,
        is_latest=summary == latest,
        view=summary and view_of(fleet, summary, choice),
        choice=choice,
        alerts=alerts[page.part],
        alerts_page=page,
        runs=runs,
        before=before,
    )
