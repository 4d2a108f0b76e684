"""Assembles the FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from preflight.version import __version__
from preflight_server import features
from preflight_server.features.monitoring import add_monitoring
from preflight_server.http.docs_page import add_docs
from preflight_server.http.errors import install_error_handlers
from preflight_server.http.middleware import AuthMiddleware
from preflight_server.http.report_queue import ReportQueue
from preflight_server.http.routing import FeatureRouter, modules_with_routers
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.status_updates import update_missing_statuses
from preflight_server.tasks.heartbeat import Heartbeat
from preflight_server.tasks.leadership import Leadership
from preflight_server.tasks.runner import leader_tasks, running_tasks


def create_app(fleet: Fleet, *, anyone_may_read: bool = False) -> FastAPI:
    """Build the application, with its routes, middleware and background tasks.

    `anyone_may_read` allows reading without a token, and is only for a server on loopback.
    """
    leadership, report_queue = Leadership(fleet), ReportQueue(fleet)
    update_missing_statuses(fleet)
    tasks, heartbeat = leader_tasks(fleet, leadership), Heartbeat(fleet, leadership)
    auth = AuthMiddleware(fleet, leadership, heartbeat, anyone_may_read)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with running_tasks(tasks, leadership, heartbeat), closing(report_queue):
            yield

    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(
        title="Preflight", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.fleet, app.state.auth, app.state.report_queue = fleet, auth, report_queue
    app.state.is_leader = lambda: leadership.is_leader
    app.state.heartbeat = heartbeat
    install_error_handlers(app)
    app.add_middleware(fleet.priority.middleware)
    app.add_middleware(auth.middleware)
    if anyone_may_read:
        # Otherwise any web site could point its own name at 127.0.0.1 and read through a browser.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    routers = feature_routers()
    for router in routers:
        app.include_router(router)
    add_monitoring(app)
    add_docs(app, routers)
    return app


def feature_routers() -> list[FeatureRouter]:
    """Return every feature's router, in the order of their headings."""
    routers = [module.router for module in modules_with_routers(features)]
    return sorted(routers, key=lambda router: router.tag)
