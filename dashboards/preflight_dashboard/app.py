"""Adds the dashboard's pages and static files to the server's application."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import FastAPI, HTTPException
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from preflight_dashboard import pages
from preflight_dashboard.pages import group_into_sections
from preflight_server.http.routing import modules_with_routers

PAGES = modules_with_routers(pages)
SECTIONS = group_into_sections(page.NAVIGATION for page in PAGES if hasattr(page, "NAVIGATION"))


def add_dashboard(app: FastAPI) -> FastAPI:
    """Add every page and the static files to the application, and return it."""
    app.state.sections = SECTIONS
    for page in PAGES:
        app.include_router(page.router, include_in_schema=False)
    app.add_api_route("/static/plotly.js", _serve_plotly, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    return app


def _serve_plotly() -> FileResponse:
    """Serve plotly.js from the plotly package, without importing the package."""
    spec = find_spec("plotly")
    if not (spec and spec.origin):
        raise HTTPException(404, "charts need the plotly package; install it")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return FileResponse(script, headers={"Cache-Control": "max-age=86400"})
