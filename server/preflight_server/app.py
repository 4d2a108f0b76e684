"""Assembles the FastAPI application, and runs its background tasks."""

import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from preflight.model.errors import PreflightError
from preflight.scheduler.factory import server_scheduler_for
from preflight.scheduler.protocol import Scheduler
from preflight.version import __version__
from preflight_server import features
from preflight_server.draining.benchmark_slots import (
    SCHEDULER_SECONDS,
    BenchmarkSlots,
    DrainingSlots,
)
from preflight_server.draining.reconciler import Reconciler
from preflight_server.draining.repairer import Repairer, check_repair_settings
from preflight_server.features.evidence import build_evidence
from preflight_server.features.monitoring import add_monitoring
from preflight_server.features.tolerations import TolerationCache
from preflight_server.http.auth import AuthMiddleware
from preflight_server.http.errors import install_error_handlers
from preflight_server.http.openapi import add_docs
from preflight_server.http.report_queue import ReportQueue
from preflight_server.http.routing import FeatureRouter, modules_with_routers
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_due_statuses, update_missing_statuses
from preflight_server.tasks.cohort_analysis import analyse_cohorts
from preflight_server.tasks.leadership import Leadership, WriteMonitor
from preflight_server.tasks.retention import prune
from preflight_server.tasks.site_files import ProfilePublisher, TopologyPublisher
from preflight_server.tasks.webhook import Webhook

TASK_INTERVAL_SECONDS = 1
STOP_SECONDS = 3

# A task returns True if it has more to do at once.
Task = Callable[[], bool | None]

log = logging.getLogger(__name__)


def create_app(
    fleet: Fleet, *, anyone_may_read: bool = False, scheduler: Scheduler | None = None
) -> FastAPI:
    """Build the application, with its routes, middleware and background tasks.

    `anyone_may_read` allows reading without a token, and is only for a server on loopback.
    `scheduler` takes the place of the one that the settings name.
    """
    if fleet.settings.slurm and fleet.settings.kubernetes:
        raise PreflightError(
            "`slurm` and `kubernetes` are both set; keep the one that places the GPU jobs"
        )
    check_repair_settings(fleet.settings)
    leadership, report_queue = Leadership(fleet), ReportQueue(fleet)
    update_missing_statuses(fleet)
    tasks = _leader_tasks(fleet, leadership, scheduler)
    write_monitor = WriteMonitor(fleet, leadership)
    auth = AuthMiddleware(fleet, leadership, write_monitor, anyone_may_read)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with _running_tasks(tasks, leadership, write_monitor), closing(report_queue):
            yield

    app = FastAPI(
        title="Preflight",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load their scripts from the internet
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # we export to nobody
    )
    app.state.fleet, app.state.auth, app.state.report_queue = fleet, auth, report_queue
    app.state.is_leader = lambda: leadership.is_leader
    app.state.write_monitor, app.state.benchmark_slots = write_monitor, _benchmark_slots(fleet)
    app.state.tolerations = TolerationCache(fleet)
    install_error_handlers(app)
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


def _benchmark_slots(fleet: Fleet) -> BenchmarkSlots:
    if fleet.settings.kubernetes:  # which has no prolog to stop a benchmark
        return DrainingSlots(fleet, server_scheduler_for(fleet.settings, SCHEDULER_SECONDS))
    return BenchmarkSlots(fleet)


def _leader_tasks(fleet: Fleet, leadership: Leadership, scheduler: Scheduler | None) -> list[Task]:
    """Return the tasks that only the leading server process runs."""
    settings = fleet.settings
    tasks: list[Task] = [
        lambda: fleet.runners.task(update_due_statuses),
        lambda: fleet.runners.task(analyse_cohorts),
        lambda: fleet.runners.task(prune),
        ProfilePublisher(fleet.database, settings.profiles, fleet.clock).publish,
        TopologyPublisher(fleet.database, settings.topology).publish,
        Webhook(fleet).deliver,
    ]
    if settings.scheduler:
        scheduler = scheduler or server_scheduler_for(settings)
        tasks.append(Reconciler(fleet, scheduler, leadership.confirm).reconcile)
        tasks.append(Repairer(fleet, scheduler, build_evidence, leadership.confirm).repair)
    return tasks


@contextmanager
def _running_tasks(
    tasks: list[Task], leadership: Leadership, write_monitor: WriteMonitor
) -> Iterator[None]:
    """Run the tasks while this process leads, and the election and the monitor at all times.

    Each has its own thread, so that a slow one delays no other.
    """
    stop = threading.Event()

    def while_leading(task: Task) -> Task:
        return lambda: leadership.is_leader and task()

    threads = [
        threading.Thread(target=_repeat, args=(task, stop), daemon=True)
        for task in (leadership.renew, write_monitor.tick, *map(while_leading, tasks))
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _repeat(task: Task, stop: threading.Event) -> None:
    """Run a task again and again until `stop` is set, whatever it raises."""
    has_more, last_error = False, ""
    while not stop.wait(0 if has_more else TASK_INTERVAL_SECONDS):
        try:
            has_more, last_error = bool(task()), ""
        except Exception as error:
            if str(error) != last_error and not stop.is_set():  # a lasting error is logged once
                is_bug = not isinstance(error, PreflightError)
                message = "a background task failed and will be retried: %s"
                log.error(message, error, exc_info=is_bug)
            has_more, last_error = False, str(error)
