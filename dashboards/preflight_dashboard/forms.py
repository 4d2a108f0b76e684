"""Pages that ask a question: a form fills in a request model, and is kept in the page's URL."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from fastapi import APIRouter, Response
from pydantic import ValidationError

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.questions.common import QuestionError
from preflight.model.record import Record
from preflight_dashboard.rendering import page_router, redirect, render
from preflight_dashboard.session import AnyForm, TheViewer, Viewer
from preflight_server.http.auth import FleetDep

MAX_QUERY_LENGTH = 4000  # short enough for any proxy
HOST_LIST_FIELDS = "nodes", "spares"

Question = TypeVar("Question", bound=Record)


class ConvertedInput(NamedTuple):
    """A form input that gives one of the model's fields in another unit."""

    field: str
    parse: Callable[[str], object]
    hint: str  # shown for a bad value, since the model's limits are in its own unit
    default: str = ""


MAX_AGE_IN_HOURS = ConvertedInput(
    "max_age", lambda hours: 3600 * float(hours), "enter a number above 0, such as 24"
)


@dataclass(frozen=True)
class QuestionPage(Generic[Question]):
    """A page whose form has an input for each field of a request model.

    The template gets `form` (the text as it was typed), `error`, and `answer`, which is None until
    the required inputs are filled in.
    """

    path: str
    template: str
    model: type[Question]
    answer: Callable[[FleetDep, Question], object]
    inputs: Mapping[str, ConvertedInput] = field(default_factory=dict)

    def router(self) -> APIRouter:
        """Return the page's routes. A posted form is redirected to a URL, if it fits in one."""
        router = page_router()

        @router.get(f"/{self.path}")
        def show_page(viewer: TheViewer) -> Response:
            return self._render_answer(viewer, self._known_fields(viewer.request.query_params))

        @router.post(f"/{self.path}")
        def submit_form(viewer: TheViewer, form: AnyForm) -> Response:
            typed = self._known_fields(form)
            if (query := encode_query(typed)) is None:
                return self._render_answer(viewer, typed)
            return redirect(viewer, f"{self.path}?{query}")

        return router

    def _known_fields(self, submitted: Mapping[str, str]) -> dict[str, str]:
        """Return the submitted fields that belong to this form and are not blank."""
        converted = {spec.field for spec in self.inputs.values()}
        names = {*self.model.model_fields, *self.inputs} - converted
        return {name: text for name, text in submitted.items() if name in names and text.strip()}

    def _render_answer(self, viewer: Viewer, typed: dict[str, str]) -> Response:
        typed = {name: spec.default for name, spec in self.inputs.items() if spec.default} | typed
        answer, message = None, ""
        try:
            if question := self._parse_question(typed):
                answer = self.answer(viewer.fleet, question)
        except QuestionError as error:
            message = str(error)
        status, form = 422 if message else 200, defaultdict(str, typed)
        return render(viewer, self.template, status, form=form, error=message, answer=answer)

    def _parse_question(self, typed: Mapping[str, str]) -> Question | None:
        """Build the request. Return None if the only error is that a required input is empty."""
        values: dict[str, object] = {name: typed[name] for name in typed.keys() - self.inputs}
        hints = {spec.field: f"{name}: {spec.hint}" for name, spec in self.inputs.items()}
        for name, spec in self.inputs.items():
            try:
                if name in typed:
                    values[spec.field] = spec.parse(typed[name])
            except (ValueError, OverflowError, PreflightError) as error:
                raise QuestionError(hints[spec.field]) from error
        try:
            return self.model.model_validate(values, strict=False)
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
        folded = {
            name: hostlist.fold(hostlist.expand(given[name]))
            for name in HOST_LIST_FIELDS
            if name in given
        }
    except PreflightError:
        return None
    query = urlencode(given | folded)
    return query if len(query) <= MAX_QUERY_LENGTH else None
