"""The context that every part of one server process shares."""

from collections.abc import Callable

from preflight.model.settings import Settings
from preflight_server.ingest.admission_priority import AdmissionPriority
from preflight_server.store.cohorts.cache import RelativeSpeedCache
from preflight_server.store.database import Database
from preflight_server.store.profiles import ProfileCache

NODES_AT_ONCE = 200  # how many nodes to read or write in one transaction


class Fleet:
    """The database, settings, clock and caches of one server process."""

    def __init__(
        self, database: Database, settings: Settings, clock: Callable[[], float] | None = None
    ) -> None:
        self.database = database
        self.settings = settings
        self.clock = clock or database.clock  # wall time, in seconds since the epoch
        self.profiles = ProfileCache()
        self.relative_speeds = RelativeSpeedCache(database)
        self.priority = AdmissionPriority()
        self.last_status_check = 0.0  # to notice when the clock is set back
