"""Operators' forms. Each is handed to its REST route's own function, and so has the same rules."""

from collections.abc import Callable, Mapping

from fastapi import HTTPException
from pydantic import ValidationError

from preflight.model.questions.question import QuestionError
from preflight.model.report import clip
from preflight.model.units import moment
from preflight_server.features import operations
from preflight_server.features.nodes import is_known, node_detail
from preflight_server.features.operations import ForceableRemark, SilenceRequest
from preflight_server.ingest.operator_actions import Operator

SPANS = {"1 hour": 1, "4 hours": 4, "1 day": 24, "3 days": 72, "1 week": 168, "30 days": 720}

_REMARKED: dict[str, Callable[[Operator, ForceableRemark], object]] = {
    "block": operations.block_node,
    "release": operations.release_node,
    "rebaseline": operations.rebaseline_node,
    "retest": operations.retest_node,
}
ACTIONS = (*_REMARKED, "silence", "lift")
_LABELS = {"by": "Your name", "owner": "Your name", "reason": "Reason", "check": "Checks"}
_LABELS |= {"force": "Force", "name": "Node"}


class RefusedError(Exception):
    """In words for whoever filled the form in."""


def act(operator: Operator, form: Mapping[str, str]) -> None:
    action = form.get("action")
    if action not in ACTIONS:
        raise RefusedError(f"The action must be one of {', '.join(ACTIONS)}.")
    if action != "block" and not is_known(operator.fleet, operator.name):
        raise RefusedError(f"{operator.name} has never reported, so it can only be blocked.")
    filled = {field: text for field, text in form.items() if text}
    try:
        if action in _REMARKED:
            _REMARKED[action](operator, ForceableRemark.model_validate(filled))
        elif action == "silence":
            operations.silence_node(operator, _silence(filled, operator.fleet.clock()))
        else:
            _lift(operator, filled.get("check"))
    except ValidationError as error:
        raise RefusedError(_in_words(error)) from error
    except (HTTPException, QuestionError) as error:
        detail = error.detail if isinstance(error, HTTPException) else str(error)
        field, _, cause = detail.partition(": ")
        raise RefusedError(f"{_LABELS.get(field, field)}: {cause}") from error


def _silence(filled: Mapping[str, str], now: float) -> SilenceRequest:
    if (hours := SPANS.get(filled.get("span", ""))) is None:
        raise RefusedError(f"A silence must end: choose one of {', '.join(SPANS)}.")
    return SilenceRequest.model_validate({**filled, "until": moment(now + hours * 3600)})


def _lift(operator: Operator, check: str | None) -> None:
    """A page may be old, and the audit log must not tell of a lifting that lifted nothing."""
    if all(each.check != check for each in node_detail(operator.fleet, operator.name).silences):
        raise RefusedError("That silence has already ended.")
    operations.lift_silence(operator, check)


def _in_words(error: ValidationError) -> str:
    causes = (
        f"{_LABELS[str(each['loc'][0])]}: {each['msg'].removeprefix('Value error, ')}"
        for each in error.errors()
    )
    return clip("; ".join(causes))
