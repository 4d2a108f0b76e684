"""The context that every part of one server process shares."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from preflight.model.settings import Settings
from preflight_server.store.cohorts.cache import CohortCache, RelativeSpeedCache
from preflight_server.store.database import Database
from preflight_server.store.profiles import ProfileCache

NODES_AT_ONCE = 200  # how many nodes to read or write in one transaction

T = TypeVar("T")


class Runner(Protocol):
    """Returns `function(fleet, *arguments)`, which it may compute in another process."""

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T: ...


class Runners(NamedTuple):
    """Where each kind of heavy work is done. `preflight server` gives each a process of its own."""

    ingest: Runner
    task: Runner
    question: Runner


class Fleet:
    """The database, settings, clock and caches of one server process."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        clock: Callable[[], float] | None = None,
        runners: Runners | None = None,
    ) -> None:
        self.database = database
        self.settings = settings
        self.clock = clock or database.clock  # wall time, in seconds since the epoch
        self.profiles = ProfileCache()
        self.relative_speeds = RelativeSpeedCache(database)
        self.cohorts, self.analysis_lock = CohortCache(), threading.Lock()
        self.last_status_check = 0.0  # to notice when the clock is set back
        self.runners = runners or Runners(self._run_here, self._run_here, self._run_here)

    def _run_here(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self, *arguments)
