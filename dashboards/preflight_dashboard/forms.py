"""Pages that ask a question: the form fills the request model, and is kept in the address."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from fastapi import APIRouter, Response
from pydantic import ValidationError

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.questions.question import QuestionError
from preflight.model.report import Record
from preflight_dashboard.rendering import go_to, page_router, render
from preflight_dashboard.session import AnyForm, TheViewer, Viewer
from preflight_server.ingest.fleet import Fleet

LONGEST_ADDRESS = 4000  # that any proxy will carry
HOST_LISTS = "nodes", "spares"

Question = TypeVar("Question", bound=Record)


class Input(NamedTuple):
    """A form's input that gives one of the model's fields in another unit."""

    field: str
    parse: Callable[[str], object]
    hint: str  # shown for a bad value, since the model's limits are in its own unit
    default: str = ""


MAX_HOURS = Input("max_age", lambda hours: 3600 * float(hours), "write a number above 0, like 24")


@dataclass(frozen=True)
class QuestionPage(Generic[Question]):
    """A page whose form has an input for each field of a request model.

    The template gets `form` (the texts as they were typed), `mistake`, and `answer`, which is None
    until the required inputs are filled in.
    """

    path: str
    template: str
    model: type[Question]
    answer: Callable[[Fleet, Question], object]
    inputs: Mapping[str, Input] = field(default_factory=dict)

    def router(self) -> APIRouter:
        """Returns the page's routes. A posted form is sent on to its address, if it fits in one."""
        router = page_router()

        @router.get(f"/{self.path}")
        def from_address(viewer: TheViewer) -> Response:
            return self._show(viewer, self._filled(viewer.request.query_params))

        @router.post(f"/{self.path}")
        def from_form(viewer: TheViewer, form: AnyForm) -> Response:
            typed = self._filled(form)
            if (query := query_for(typed)) is None:
                return self._show(viewer, typed)
            return go_to(viewer, f"{self.path}?{query}")

        return router

    def _filled(self, sent: Mapping[str, str]) -> dict[str, str]:
        converted = {each.field for each in self.inputs.values()}
        names = {*self.model.model_fields, *self.inputs} - converted
        return {name: text for name, text in sent.items() if name in names and text.strip()}

    def _show(self, viewer: Viewer, typed: dict[str, str]) -> Response:
        typed = {name: each.default for name, each in self.inputs.items() if each.default} | typed
        answer, mistake = None, ""
        try:
            if question := self._question(typed):
                answer = self.answer(viewer.fleet, question)
        except QuestionError as error:
            mistake = str(error)
        status, form = 422 if mistake else 200, defaultdict(str, typed)
        return render(viewer, self.template, status, form=form, mistake=mistake, answer=answer)

    def _question(self, typed: Mapping[str, str]) -> Question | None:
        """Builds the request. Returns None if all that is wrong is an empty required input."""
        values: dict[str, object] = {name: typed[name] for name in typed.keys() - self.inputs}
        hints = {each.field: f"{name}: {each.hint}" for name, each in self.inputs.items()}
        for name, each in self.inputs.items():
            try:
                if name in typed:
                    values[each.field] = each.parse(typed[name])
            except (ValueError, OverflowError, PreflightError) as error:
                raise QuestionError(hints[each.field]) from error
        try:
            return self.model.model_validate(values, strict=False)
        except ValidationError as invalid:
            for problem in invalid.errors():
                if problem["type"] != "missing":
                    name = str(next(iter(problem["loc"]), "form"))
                    raise QuestionError(hints.get(name, f"{name}: {problem['msg']}")) from None
            return None


def query_for(fields: Mapping[str, str]) -> str | None:
    """Returns the fields as a query, with host lists folded. None if they are bad or too long."""
    given = {name: text for name, text in fields.items() if text.strip()}
    try:
        lists = {k: hostlist.fold(hostlist.expand(given[k])) for k in HOST_LISTS if k in given}
    except PreflightError:
        return None
    query = urlencode(given | lists)
    return query if len(query) <= LONGEST_ADDRESS else None
