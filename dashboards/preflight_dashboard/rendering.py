"""Renders templates and errors as pages, with the headers that every page needs."""

import hashlib
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from preflight.model.base_record import strip_invisible
from preflight_dashboard.jinja_environment import templates
from preflight_dashboard.session import Viewer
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


Function = TypeVar("Function", bound=Callable[..., Response])


def render(viewer: Viewer, template: str, status: int = 200, **values: Any) -> Response:
    """Render a template as a page, or answer 304 if the browser already has the same page."""
    # After a server error the notices are not read, since the database may be what failed.
    skip_notices = viewer.identity is None or status >= 500
    common = {
        "viewer": viewer,
        "root": viewer.root,
        "sections": viewer.request.app.state.sections,
        "on_kubernetes": viewer.fleet.settings.kubernetes,
        "is_live": status == 200 and viewer.request.method == "GET",
        "notices": None if skip_notices else load_notices(viewer.fleet),
    }
    page = strip_invisible(templates.get_template(template).render(values | common)).encode()
    etag = f'"{hashlib.blake2b(page, digest_size=12).hexdigest()}"'
    # The browser's clock may be wrong, and the page shows times relative to now.
    headers = PAGE_HEADERS | {"ETag": etag, "X-Server-Time": f"{viewer.fleet.clock():.0f}"}
    if common["is_live"] and viewer.request.headers.get("if-none-match", "").endswith(etag):
        return Response(status_code=304, headers=headers)
    return HTMLResponse(page, status, headers)


def redirect(viewer: Viewer, path: str) -> Response:
    """Redirect the browser to a path relative to the dashboard's root."""
    return RedirectResponse(viewer.root + path, 303, PAGE_HEADERS)


class PageRoute(APIRoute):
    """A route that shows its errors as a page, where the API would answer with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Wrap the route's handler, so that an expected error becomes a page."""
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await handle(request)
            except EXPECTED_ERRORS as error:
                return await run_in_threadpool(_error_page, request, error)

        return handler


class Tab(NamedTuple):
    """A page's place in the navigation."""

    order: int
    title: str
    path: str


class PageRouter(APIRouter):
    """The routes of some pages. Routers that name the same section share its row of tabs."""

    def __init__(self, section: str = "") -> None:
        super().__init__(route_class=PageRoute)
        self.section, self.tabs = section, list[Tab]()

    def page(self, path: str, title: str, order: int) -> Callable[[Function], Function]:
        """Serve a function by GET, and list it in the navigation."""
        self.tabs.append(Tab(order, title, path.removeprefix("/")))
        return self.get(path)


def _error_page(request: Request, error: Exception) -> Response:
    """Show the sign-in form for a 401, and the error's message otherwise."""
    status, cause, _ = describe_error(request, error)
    if status == 401:
        path = f"{request.url.path[1:]}?{request.url.query}".removesuffix("?")
        next_page = path if request.method == "GET" else ""
        return render(Viewer(request), "signin.html", status, refused=False, next_page=next_page)
    viewer = getattr(request.state, "viewer", Viewer(request))
    return render(viewer, "error.html", status, error=cause)
