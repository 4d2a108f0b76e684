"""Operators' forms. Each is handed to its REST route's own function, and so has the same rules."""

from collections.abc import Callable, Mapping

from fastapi import HTTPException
from pydantic import ValidationError

from preflight.model import clip
from preflight.units import moment
from preflight_server.routes import operations
from preflight_server.routes.operations import ForceableRemark, SilenceRequest
from preflight_server.updates.operators import Operator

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
    if action != "block" and not operator.fleet.knows(operator.name):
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
    except HTTPException as error:
        field, _, cause = error.detail.partition(": ")
        raise RefusedError(f"{_LABELS.get(field, field)}: {cause}") from error


def _silence(filled: Mapping[str, str], now: float) -> SilenceRequest:
    if (hours := SPANS.get(filled.get("span", ""))) is None:
        raise RefusedError(f"A silence must end: choose one of {', '.join(SPANS)}.")
    return SilenceRequest.model_validate({**filled, "until": moment(now + hours * 3600)})


def _lift(operator: Operator, check: str | None) -> None:
    """A page may be old, and the audit log must not tell of a lifting that lifted nothing."""
    if all(each.check != check for each in operator.fleet.detail(operator.name).silences):
        raise RefusedError("That silence has already ended.")
    operator.lift_silence(check)


def _in_words(error: ValidationError) -> str:
    causes = (
        f"{_LABELS[str(each['loc'][0])]}: {each['msg'].removeprefix('Value error, ')}"
        for each in error.errors()
    )
    return clip("; ".join(causes))
