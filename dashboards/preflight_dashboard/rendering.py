"""Turns a view, or an error, into a page."""

import hashlib
import html
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from preflight.model.report import visible
from preflight_dashboard.session import Viewer
from preflight_dashboard.templating import templates
from preflight_server.features.drains import notices_of
from preflight_server.http.errors import REFUSED, explain

# plotly.js adds an empty <style>, and fills it by script.
EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'self' {EMPTY_STYLE}; "
    "script-src 'self'; connect-src 'self'; img-src 'self' data:; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def render(viewer: Viewer, template: str, status: int = 200, **values: Any) -> Response:
    # An error page reads nothing, as the database may be what failed.
    is_bare = viewer.bearer is None or status >= 500
    frame = {
        "viewer": viewer,
        "root": viewer.root,
        "sections": viewer.request.app.state.sections,
        "is_live": status == 200 and viewer.request.method == "GET",
        "notices": None if is_bare else notices_of(viewer.fleet),
    }
    page = visible(templates.get_template(template).render(values | frame)).encode()
    tag = f'"{hashlib.blake2b(page, digest_size=12).hexdigest()}"'
    # The browser's clock may be wrong, and the page says how long ago things were.
    headers = HEADERS | {"ETag": tag, "X-Server-Time": f"{viewer.fleet.clock():.0f}"}
    if frame["is_live"] and viewer.request.headers.get("if-none-match", "").endswith(tag):
        return Response(status_code=304, headers=headers)
    return HTMLResponse(page, status, headers)


def go_to(viewer: Viewer, path: str) -> Response:
    return RedirectResponse(viewer.root + path, 303, HEADERS)


def chart_text(text: str) -> str:
    """plotly.js reads tags in a label, and `%{...}` in a template."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


class PageRoute(APIRoute):
    """Refuses with a page, where the API would with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await handle(request)
            except REFUSED as error:
                return await run_in_threadpool(_refusal_page, request, error)

        return handler


def page_router() -> APIRouter:
    return APIRouter(route_class=PageRoute)


def _refusal_page(request: Request, error: Exception) -> Response:
    status, cause, _ = explain(request, error)
    if status == 401:
        asked = f"{request.url.path[1:]}?{request.url.query}".removesuffix("?")
        wanted = asked if request.method == "GET" else ""
        return render(Viewer(request), "signin.html", status, refused=False, wanted=wanted)
    viewer = getattr(request.state, "viewer", Viewer(request))
    return render(viewer, "error.html", status, cause=cause)
