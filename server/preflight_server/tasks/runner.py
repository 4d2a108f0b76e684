"""What the server does unasked. Each chore has a thread, so that a slow one holds up no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from preflight.model.errors import PreflightError
from preflight.scheduler.factory import scheduler_for
from preflight_server.draining.reconciler import Reconciler
from preflight_server.ingest.fleet import Fleet
from preflight_server.tasks.analysis import Analyst
from preflight_server.tasks.heartbeat import Heartbeat
from preflight_server.tasks.leadership import Leadership
from preflight_server.tasks.retention import prune
from preflight_server.tasks.site_files import Publisher, TopologyPublisher
from preflight_server.tasks.webhook import Webhook

CHORE_SECONDS = 1
BREATHER_SECONDS = 0.1  # between the steps of a long chore, for requests to have their turn
STOP_SECONDS = 3

# It answers True if there is more to do at once.
Chore = Callable[[], bool | None]

log = logging.getLogger(__name__)


def leaders_chores(fleet: Fleet, leadership: Leadership) -> list[Chore]:
    settings = fleet.settings
    chores: list[Chore] = [
        fleet.review_due,
        Analyst(fleet).judge,
        Publisher(fleet.database, settings.profiles, fleet.clock).publish,
        TopologyPublisher(fleet.database, settings.topology).publish,
        Webhook(fleet).deliver,
        lambda: prune(fleet),
    ]
    if settings.slurm:
        chores.append(Reconciler(fleet, scheduler_for(settings), leadership.confirm).reconcile)
    return chores


@contextmanager
def doing(chores: list[Chore], leadership: Leadership, heartbeat: Heartbeat) -> Iterator[None]:
    stop = threading.Event()

    def while_leading(chore: Chore) -> Chore:
        return lambda: leadership.is_ours and chore()

    threads = [
        threading.Thread(target=_repeat, args=(chore, stop), daemon=True)
        for chore in (leadership.keep, heartbeat.tick, *map(while_leading, chores))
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


def _repeat(chore: Chore, stop: threading.Event) -> None:
    has_more, trouble = False, ""
    while not stop.wait(BREATHER_SECONDS if has_more else CHORE_SECONDS):
        try:
            has_more, trouble = bool(chore()), ""
        except Exception as error:
            if str(error) != trouble:  # one that lasts is logged once
                is_a_bug = not isinstance(error, PreflightError)
                log.error("a chore will be tried again: %s", error, exc_info=is_a_bug)
            has_more, trouble = False, str(error)
