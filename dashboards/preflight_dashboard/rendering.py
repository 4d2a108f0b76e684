"""Renders templates and errors as pages, with the headers that every page needs."""

import hashlib
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from email.utils import formatdate
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from pydantic import Field, ValidationError

from preflight.model.base_record import Record, strip_invisible
from preflight_dashboard.jinja_environment import templates
from preflight_dashboard.session import Viewer, cookie_name, remember_form
from preflight_server.features.drains import load_notices
from preflight_server.http.errors import EXPECTED_ERRORS, describe_error

# plotly.js adds an empty <style>, and fills it by script.
EMPTY_STYLE_HASH = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
PAGE_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'self' {EMPTY_STYLE_HASH}; "
    "script-src 'self'; connect-src 'self'; img-src 'self' data:; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
OUTCOME_SECONDS = 60
MAX_OUTCOME = 400  # characters; a cookie holds 4 kB

Function = TypeVar("Function", bound=Callable[..., Response])
Offset = Annotated[int, Query(ge=0, lt=2**31)]  # of a page in a list


def render(viewer: Viewer, template: str, status: int = 200, **values: Any) -> Response:
    """Render a template as a page, or answer 304 if the browser already has the same page."""
    # After a server error the notices are not read, since the database may be what failed.
    skip_notices = viewer.identity is None or status >= 500
    request, outcome = viewer.request, _read_outcome(viewer)
    question = getattr(request.state, "question", "")
    common = {
        "viewer": viewer,
        "root": viewer.root,
        "sections": request.app.state.sections,
        "on_kubernetes": viewer.fleet.settings.kubernetes,
        "notices": None if skip_notices else load_notices(viewer.fleet),
        "outcome": outcome,
        "status": status,
        "question": question,
    }
    page = strip_invisible(templates.get_template(template).render(common | values)).encode()
    etag = f'"{hashlib.blake2b(page, digest_size=12).hexdigest()}"'
    # The browser's clock may be wrong, and the page shows times relative to now.
    now = formatdate(viewer.fleet.clock(), usegmt=True)
    headers = PAGE_HEADERS | {"ETag": etag, "Last-Modified": now, "X-Server-Time": now}
    if status == 200 and request.headers.get("if-none-match", "").endswith(etag):
        return Response(status_code=304, headers=headers)
    response = HTMLResponse(page, status, headers)
    if outcome:
        response.delete_cookie(_outcome_cookie(request))
    return response


def redirect(viewer: Viewer, path: str, outcome: str = "", has_effect: bool = True) -> Response:
    """Redirect the browser to a path relative to the dashboard's root.

    The page there shows `outcome`. It travels in a cookie, so that going back does not repeat it.
    """
    response = RedirectResponse(viewer.root + path, 303, PAGE_HEADERS)
    if outcome:
        message = outcome[:MAX_OUTCOME]
        shown = ShownOutcome(message=message, has_effect=has_effect, time=viewer.fleet.clock())
        value = quote(shown.model_dump_json())
        response.set_cookie(_outcome_cookie(viewer.request), value, OUTCOME_SECONDS, httponly=True)
    return response


class Page(NamedTuple):
    """One page of a list. The macro `pager` links to the pages around it."""

    rows: Any  # a list, or an array
    start: int
    size: int
    total: int


def paginate(items: Any, start: int, size: int) -> Page:
    """Return the page at an offset, or the first one if the list has since become shorter."""
    start = start if start < len(items) else 0
    return Page(items[start : start + size], start, size, len(items))


def query_string(fields: Mapping[str, object]) -> str:
    """Return a link's query, with its `?` and without the fields that are empty or 0."""
    return "?" + urlencode({name: value for name, value in fields.items() if value})


class ShownOutcome(Record):
    """What a form did, and when."""

    message: str
    has_effect: bool
    time: float = Field(gt=0, lt=2**33)


def _outcome_cookie(request: Request) -> str:
    return f"{cookie_name(request)}_outcome"


def _read_outcome(viewer: Viewer) -> ShownOutcome | None:
    """Return the outcome of the form just sent, unless it is another tab that is refreshing."""
    value = viewer.request.cookies.get(_outcome_cookie(viewer.request))
    if value and "x-refresh" not in viewer.request.headers:
        with suppress(ValidationError):
            return ShownOutcome.model_validate_json(unquote(value))
    return None


class PageRoute(APIRoute):
    """A route that shows its errors as a page, where the API would answer with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Wrap the route's handler, so that an expected error becomes a page."""
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await handle(request)
            except EXPECTED_ERRORS as error:
                if request.method == "POST":
                    await remember_form(request)
                return await run_in_threadpool(_expected_error_page, request, error)

        return handler


class Tab(NamedTuple):
    """A page's place in the navigation."""

    order: int
    title: str
    path: str


class PageRouter(APIRouter):
    """The routes of some pages. Routers that name the same section share its heading."""

    def __init__(self, section: str = "") -> None:
        super().__init__(route_class=PageRoute)
        self.section, self.tabs = section, list[Tab]()

    def page(self, path: str, title: str, order: int) -> Callable[[Function], Function]:
        """Serve a function by GET, and list it in the navigation."""
        self.tabs.append(Tab(order, title, path.removeprefix("/")))
        return self.get(path)


def error_page(viewer: Viewer, status: int, cause: str) -> Response:
    """Show the sign-in form for a 401, and the cause otherwise. Both lead back to a posted form."""
    if status == 401:
        next_page = "" if viewer.address == "signout" else viewer.address
        values = {"next_page": next_page, "is_resent": next_page and "form_token" in viewer.form}
        return render(Viewer(viewer.request), "signin.html", status, error="", **values)
    if viewer.request.method == "POST":  # it is not refreshed, so it shows nothing that can change
        return render(viewer, "error.html", status, error=cause, was_posted=True, notices=None)
    return render(viewer, "error.html", status, error=cause, was_posted=False)


def _expected_error_page(request: Request, error: Exception) -> Response:
    status, cause, _ = describe_error(request, error)
    return error_page(getattr(request.state, "viewer", Viewer(request)), status, cause)
