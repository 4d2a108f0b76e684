"""A node's page: its state, problems, parts, benchmarks and timeline, and operators' actions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated
from uuid import UUID

from fastapi import HTTPException, Query, Response
from pydantic import ValidationError

from preflight.model.api import ActionResult
from preflight.model.base_record import clip
from preflight.model.questions.common import QuestionError
from preflight.model.report import AREAS, Finding, Inventory, Status
from preflight.model.units import to_datetime
from preflight_dashboard.pages.node.drawing import find_parts, lay_out, number_problems
from preflight_dashboard.pages.node.measurements import load_measurements
from preflight_dashboard.rendering import PageRouter, redirect, render
from preflight_dashboard.session import OperatorForm, TheViewer, Viewer
from preflight_server.features import evidence, operator_actions
from preflight_server.features.nodes import (
    is_known,
    load_node_view,
    load_timeline,
    load_verdicts,
    resolve_names,
)
from preflight_server.features.operator_actions import ForceableRemark, OnAnyNode, SilenceRequest
from preflight_server.http.routing import NodeNameParam, PageCursor

TIMELINE_ENTRIES = 20
MAX_FINDINGS_PER_AREA = 200
NEWEST = None, None  # the timeline's cursors: in the audit log, and among the job events
SILENCE_HOURS = {
    "1 hour": 1,
    "4 hours": 4,
    "1 day": 24,
    "3 days": 72,
    "1 week": 168,
    "30 days": 720,
}
# The actions whose forms hold only a name, a reason and `force`.
SIMPLE_ACTIONS: dict[str, Callable[[OnAnyNode, ForceableRemark], ActionResult]] = {
    "block": operator_actions.block_node,
    "release": operator_actions.release_node,
    "rebaseline": operator_actions.rebaseline_node,
    "retest": operator_actions.retest_node,
}
ACTIONS = (*SIMPLE_ACTIONS, "silence", "lift")
FIELD_LABELS = {
    "by": "Your name",
    "owner": "Your name",
    "reason": "Reason",
    "check": "Checks",
    "force": "Force",
    "name": "Node",
}

router = PageRouter()


class FormError(Exception):
    """An action was refused. The message is for the operator who sent the form."""


@router.get("/nodes/{name}")
def node_page(
    viewer: TheViewer,
    name: NodeNameParam,
    page: Annotated[int, Query(ge=1)] = 1,
    audit: PageCursor = None,
    jobs: PageCursor = None,
    metric: str = "",
) -> Response:
    """Show a node. `page` pages its problems, and `audit` and `jobs` its timeline.

    The fields of an action's form may be in the query too, as after signing in. They only fill it.
    """
    meant, *more = [name] if is_known(viewer.fleet, name) else resolve_names(viewer.fleet, name)
    if meant != name:
        return redirect(viewer, f"?nodes={name}" if more else f"nodes/{meant}")
    typed = viewer.request.query_params
    return _render_node(viewer, name, typed, page=page, cursors=(audit, jobs), metric=metric)


@router.post("/nodes/{name}")
def submit_action(viewer: TheViewer, name: NodeNameParam, form: OperatorForm) -> Response:
    """Carry out an operator's action, or show the form again with the reason for refusing it."""
    try:
        *earlier, last = results = _apply_action(viewer, name, form)
    except FormError as error:
        return _render_node(viewer, name, form, str(error))
    others = " The form's other checks are silenced too." if earlier else ""
    has_effect = any(result.has_effect for result in results)
    return redirect(viewer, f"nodes/{name}", f"{name}: {last.outcome}.{others}", has_effect)


@router.get("/nodes/{name}/evidence")
def download_evidence(
    viewer: TheViewer, name: NodeNameParam, snapshot: UUID | None = None
) -> Response:
    """Send what `preflight evidence` saves."""
    return evidence.get_evidence(viewer.fleet, name, snapshot)


def _render_node(
    viewer: Viewer,
    name: str,
    typed: Mapping[str, str],  # a form, to show as it was filled in
    error: str = "",
    page: int = 1,
    cursors: tuple[int | None, int | None] = NEWEST,
    metric: str = "",
) -> Response:
    view = load_node_view(viewer.fleet, name)
    node, problems = view.node, number_problems(view.problems)
    parts = find_parts(node.inventory or Inventory(), view.evidence.missing, problems)
    last_page = problems[-1].page if problems else 1
    page = min(page, last_page)  # problems may have ended since the link was made
    # A part's failure is silenced only if every check that saw it is.
    failing_checks = (
        ", ".join({p.cause: p for p in problem.unmerged if p.drain in ("fault", "boot")})
        for problem in problems
    )
    return render(
        viewer,
        "node/page.html",
        422 if error else 200,
        node=node,
        view=view,
        problems=[problem for problem in problems if problem.page == page],
        page=page,
        last_page=last_page,
        failing_checks=list(dict.fromkeys(filter(None, failing_checks))),
        drawing=lay_out(parts),
        areas=list(_findings_by_area(node.findings)),
        measurements=load_measurements(viewer.fleet, name, metric),
        timeline=load_timeline(viewer.fleet, name, TIMELINE_ENTRIES, *cursors),
        is_newest=cursors == NEWEST,
        silence_spans=SILENCE_HOURS,
        snapshots=evidence.list_snapshots(viewer.fleet, name).snapshots,
        sent=typed,
        error=error,
    )


def _findings_by_area(findings: Sequence[Finding]) -> Iterator[dict[str, object]]:
    """Yield the passed and skipped findings of each area of checks."""
    for area in AREAS:
        if found := [f for f in findings if f.area == area and not f.status.is_problem]:
            passed = sum(finding.status is Status.PASS for finding in found)
            shown = found[:MAX_FINDINGS_PER_AREA]
            yield {"name": area, "passed": passed, "skipped": len(found) - passed, "shown": shown}


def _apply_action(viewer: Viewer, name: str, form: Mapping[str, str]) -> list[ActionResult]:
    """Pass a form to the function behind the action's REST route, so the same rules apply."""
    action = form.get("action")
    if action not in ACTIONS:
        raise FormError(f"The action must be one of {', '.join(ACTIONS)}.")
    if action != "block" and not is_known(viewer.fleet, name):
        raise FormError(f"{name} has never sent a live report, so it can only be blocked.")
    operator = operator_actions.operator_for(viewer.fleet, name, viewer.bearer)
    fields = {field: text for field, text in form.items() if text}
    try:
        if action in SIMPLE_ACTIONS:
            return [SIMPLE_ACTIONS[action](operator, ForceableRemark.model_validate(fields))]
        if not (checks := re.findall(r"[^\s,'\"]+", fields.get("check", ""))):
            raise FormError("Checks: name one, or write * for all.")
        if action == "lift":
            return [operator_actions.lift_silence(operator, fields["check"])]
        # The last outcome is shown, so a check that covers a failure goes last.
        problems = load_verdicts(viewer.fleet, [name])[name].unmerged
        checks.sort(key=lambda check: any(p.drain and p.matches(check) for p in problems))
        silences = [_parse_silence(fields | {"check": c}, viewer.fleet.clock()) for c in checks]
        for check in checks:  # all of them first, so that a refused form has done nothing
            operator_actions.validate_cause(operator, check)
        return [operator_actions.silence_node(operator, silence) for silence in silences]
    except ValidationError as error:
        raise FormError(_describe_invalid_fields(error)) from error
    except (HTTPException, QuestionError) as error:
        detail = error.detail if isinstance(error, HTTPException) else str(error)
        field, _, cause = detail.partition(": ")
        raise FormError(f"{FIELD_LABELS.get(field, field)}: {cause}") from error


def _parse_silence(fields: Mapping[str, str], now: float) -> SilenceRequest:
    if (hours := SILENCE_HOURS.get(fields.get("span", ""))) is None:
        raise FormError(f"A silence must end: choose one of {', '.join(SILENCE_HOURS)}.")
    until = to_datetime(now + hours * 3600).replace(second=0, microsecond=0)  # as it is shown
    return SilenceRequest.model_validate({**fields, "until": until})


def _describe_invalid_fields(error: ValidationError) -> str:
    causes = (
        f"{FIELD_LABELS[str(detail['loc'][0])]}: {detail['msg'].removeprefix('Value error, ')}"
        for detail in error.errors()
    )
    return clip("; ".join(causes))
