"""Adds the dashboard's pages and static files to the server's application."""

from collections import defaultdict
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException as RoutingError

from preflight_dashboard import pages
from preflight_dashboard.rendering import PageRouter, error_page
from preflight_dashboard.session import find_viewer
from preflight_server.http.routing import modules_with_routers


class Section(NamedTuple):
    """One group of links in the navigation bar."""

    title: str
    pages: dict[str, str]  # titles by path


def _sections(routers: Iterable[PageRouter]) -> list[Section]:
    sections = defaultdict[str, dict[str, str]](dict)
    for tab, section in sorted((tab, router.section) for router in routers for tab in router.tabs):
        sections[section][tab.path] = tab.title
    return [Section(title, tabs) for title, tabs in sections.items()]


PAGES = modules_with_routers(pages)
SECTIONS = _sections(page.router for page in PAGES)


def add_dashboard(app: FastAPI) -> FastAPI:
    """Add every page and the static files to the application, and return it."""
    app.state.sections = SECTIONS
    for page in PAGES:
        app.include_router(page.router, include_in_schema=False)
    app.add_api_route("/static/plotly.js", _serve_plotly, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    app.exception_handler(RoutingError)(_no_such_page)
    return app


async def _no_such_page(request: Request, error: RoutingError) -> Response:
    """Answer an address that no route serves with a page, unless it is under the API's."""
    if request.scope["path"].startswith("/api/") or request.method != "GET":
        return await http_exception_handler(request, error)
    cause = "There is no page at this address."
    return await run_in_threadpool(lambda: error_page(find_viewer(request), 404, cause))


def _serve_plotly() -> FileResponse:
    """Serve plotly.js from the plotly package, without importing the package."""
    spec = find_spec("plotly")
    if not (spec and spec.origin):
        raise HTTPException(404, "charts need the plotly package; install it")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return FileResponse(script, headers={"Cache-Control": "max-age=86400"})
