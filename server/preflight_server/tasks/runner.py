"""Runs the background tasks, each in its own thread so that a slow one delays no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from preflight.model.errors import PreflightError
from preflight.scheduler.factory import scheduler_for
from preflight_server.draining.reconciler import Reconciler
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.status_updates import update_due_statuses
from preflight_server.tasks.cohort_analysis import CohortAnalyser
from preflight_server.tasks.heartbeat import Heartbeat
from preflight_server.tasks.leadership import Leadership
from preflight_server.tasks.retention import prune
from preflight_server.tasks.site_files import ProfilePublisher, TopologyPublisher
from preflight_server.tasks.webhook import Webhook

TASK_INTERVAL_SECONDS = 1
STEP_PAUSE_SECONDS = 0.1  # between the steps of a long task, so that requests can run
STOP_SECONDS = 3

# A task returns True if it has more to do at once.
Task = Callable[[], bool | None]

log = logging.getLogger(__name__)


def leader_tasks(fleet: Fleet, leadership: Leadership) -> list[Task]:
    """Return the tasks that only the leading server process runs."""
    settings = fleet.settings
    tasks: list[Task] = [
        lambda: update_due_statuses(fleet),
        CohortAnalyser(fleet).analyse,
        ProfilePublisher(fleet.database, settings.profiles, fleet.clock).publish,
        TopologyPublisher(fleet.database, settings.topology).publish,
        Webhook(fleet).deliver,
        lambda: prune(fleet),
    ]
    if settings.slurm:
        tasks.append(Reconciler(fleet, scheduler_for(settings), leadership.confirm).reconcile)
    return tasks


@contextmanager
def running_tasks(
    tasks: list[Task], leadership: Leadership, heartbeat: Heartbeat
) -> Iterator[None]:
    """Run the tasks while this process leads, and the election and heartbeat at all times."""
    stop = threading.Event()

    def while_leading(task: Task) -> Task:
        return lambda: leadership.is_leader and task()

    threads = [
        threading.Thread(target=_repeat, args=(task, stop), daemon=True)
        for task in (leadership.renew, heartbeat.tick, *map(while_leading, tasks))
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
    while not stop.wait(STEP_PAUSE_SECONDS if has_more else TASK_INTERVAL_SECONDS):
        try:
            has_more, last_error = bool(task()), ""
        except Exception as error:
            if str(error) != last_error:  # a lasting error is logged once
                is_bug = not isinstance(error, PreflightError)
                log.error(
                    "a background task failed and will be retried: %s", error, exc_info=is_bug
                )
            has_more, last_error = False, str(error)
