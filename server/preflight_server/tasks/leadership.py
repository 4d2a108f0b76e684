"""Of the servers on one database, one leads: it alone does the chores and acts on Slurm."""

import logging
from typing import Any

from pydantic import Field
from sqlalchemy import Connection

from preflight.model.errors import PreflightError
from preflight.model.report import Record
from preflight.model.settings import Settings
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import node_status, nodes, singletons, uptime
from preflight_server.store.cohorts import results
from preflight_server.store.database import revision_of

POLICY = "policy"
# The settings that bear on an answer or an action.
SHARED = {
    *("mode", "observe", "enforce", "silent_after", "min_loss_pct", "max_benchmarks"),
    *("slurm", "debounce", "boot_grace", "auto_undrain", "return_passes", "probation"),
    *("max_relapses", "drain_window", "drain_window_pct", "drain_total_pct", "drain_at_least"),
    *("keep_days", "keep_routine_days"),
}

log = logging.getLogger(__name__)


class Policy(Record):
    """The leader's, which the others must share."""

    settings: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings) -> "Policy":
        shared = settings.model_dump(mode="json", include=SHARED)
        # One is a secret, and the other a path that may differ between machines.
        is_set = {
            key: "set" if getattr(settings, key) else "unset" for key in ("webhook", "profiles")
        }
        return cls(settings=shared | is_set)


class Leadership:
    """Made as a process starts, which it refuses if that would answer differently from the rest."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._policy = fleet, Policy.of(fleet.settings)
        self.is_ours = False
        self.discord: str | None = None  # why this process must not answer
        with fleet.database.write() as connection:  # so that a new leader's policy is in place
            self._revision = revision_of(connection)
            if fleet.database.take_lead():
                self._assume(connection)
                self.is_ours = True
            elif discord := self._difference(connection):
                raise PreflightError(discord)

    def keep(self) -> None:
        """Once a second: keeps the lead, or takes it if its holder is gone."""
        try:
            self.is_ours, discord = self._contest()
        except PreflightError:
            self.is_ours = False
            raise
        if discord and discord != self.discord:
            log.error("%s", discord)
        self.discord = discord

    def confirm(self) -> bool:
        """Asks the database, since a process that was frozen may have been replaced meanwhile."""
        return self.is_ours and self._fleet.database.take_lead()

    def _contest(self) -> tuple[bool, str | None]:
        database = self._fleet.database
        database.set_clock()
        with database.read() as connection:
            is_outdated = revision_of(connection) != self._revision
            difference = None if is_outdated else self._difference(connection)
        if is_outdated:
            database.give_up_lead()
            return False, "a newer preflight has upgraded the database; upgrade this server too"
        if not database.take_lead():
            return False, difference
        if not self.is_ours:
            with database.write() as connection:
                self._assume(connection)
            log.warning("this server process leads now")
        return True, None

    def _assume(self, connection: Connection) -> None:
        singletons.save(connection, POLICY, self._policy)
        uptime.resume(connection, self._fleet.clock())
        results.rejudge_all(connection)
        node_status.review_all(connection)
        if not self._fleet.settings.slurm:
            nodes.set_in_slurm(connection, ())

    def _difference(self, connection: Connection) -> str | None:
        theirs = singletons.load(connection, POLICY, Policy).settings
        for key, ours in self._policy.settings.items():
            if theirs.get(key, ours) != ours:
                return (
                    f"the leading server on this database has {key} = {theirs[key]}, and this one "
                    f"{ours}; give all the same settings, and stop all before you change them"
                )
        return None
