"""Pages that ask a question: a form fills in a request model, and is kept in the page's URL."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode

from fastapi import Response
from pydantic import ValidationError

from preflight.model import hostlist
from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.model.placement import parse_nodes
from preflight.model.questions.common import QuestionError
from preflight_dashboard.rendering import PageRouter, Tab, redirect, render
from preflight_dashboard.session import MAX_QUERY_LENGTH, AnyForm, TheViewer, Viewer
from preflight_server.http.auth import FleetDep

HOST_LIST_FIELDS = "nodes", "spares"

Question = TypeVar("Question", bound=Record)


class ConvertedInput(NamedTuple):
    """A form input that gives one of the model's fields in another unit."""

    field: str
    parse: Callable[[str], object]
    hint: str  # shown for a bad value, since the model's limits are in its own unit
    default: str = ""


def add_question_page(
    router: PageRouter,
    tab: Tab,
    model: type[Question],
    answer: Callable[[FleetDep, Question], object],
    inputs: Mapping[str, ConvertedInput] | None = None,
) -> None:
    """Serve a page whose form has an input for each field of a request model.

    Its template is named after its path. That gets `form` (the text as it was typed), `error`, and
    `answer`, which is None until the required inputs are filled in.
    """
    inputs = inputs or {}
    names = {*model.model_fields, *inputs} - {spec.field for spec in inputs.values()}
    defaults = {name: spec.default for name, spec in inputs.items() if spec.default}

    def filled_in(form: Mapping[str, str]) -> dict[str, str]:
        return {name: text for name, text in form.items() if name in names and text.strip()}

    def respond(viewer: Viewer, submitted: Mapping[str, str]) -> Response:
        typed, result, message = defaults | filled_in(submitted), None, ""
        try:
            if question := _parse_question(model, inputs, typed):
                result = answer(viewer.fleet, question)
        except QuestionError as error:
            message = str(error)
        status, form = 422 if message else 200, defaultdict(str, typed)
        return render(viewer, f"{tab.path}.html", status, form=form, error=message, answer=result)

    @router.page(f"/{tab.path}", tab.title, tab.order)
    def show_page(viewer: TheViewer) -> Response:
        return respond(viewer, viewer.request.query_params)

    @router.post(f"/{tab.path}")
    def submit_form(viewer: TheViewer, form: AnyForm) -> Response:
        query = encode_query(filled_in(form))
        return respond(viewer, form) if query is None else redirect(viewer, f"{tab.path}?{query}")


def _parse_question(
    model: type[Question], inputs: Mapping[str, ConvertedInput], typed: Mapping[str, str]
) -> Question | None:
    """Build the request. Return None if the only error is that a required input is empty."""
    values: dict[str, object] = {name: typed[name] for name in typed.keys() - inputs}
    hints = {spec.field: f"{name}: {spec.hint}" for name, spec in inputs.items()}
    for name, spec in inputs.items():
        try:
            if name in typed:
                values[spec.field] = spec.parse(typed[name])
        except QuestionError:  # it already names the field and the cause
            raise
        except (ValueError, OverflowError, PreflightError) as error:
            raise QuestionError(hints[spec.field]) from error
    try:
        return model.model_validate(values, strict=False)
    except ValidationError as invalid:
        for detail in invalid.errors():
            if detail["type"] != "missing":
                name = str(next(iter(detail["loc"]), "form"))
                raise QuestionError(hints.get(name, f"{name}: {detail['msg']}")) from None
        return None


def encode_query(fields: Mapping[str, str]) -> str | None:
    """Return the fields as a query with folded host lists, or None if it is invalid or too long."""
    given = {name: text for name, text in fields.items() if text.strip()}
    try:
        for name in given.keys() & HOST_LIST_FIELDS:
            given[name] = hostlist.fold(parse_nodes(given[name]))
    except PreflightError:
        return None
    query = urlencode(given)
    return query if len(query) <= MAX_QUERY_LENGTH else None
