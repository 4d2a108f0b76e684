"""Compares nodes with their peers, apart from ingest."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic, sleep

from preflight.analysis.stragglers.checksums import judge_checksums
from preflight.analysis.stragglers.columns import Table
from preflight.analysis.stragglers.detection import judge_cohort
from preflight.analysis.stragglers.thresholds import distribution_of
from preflight.model.comparisons import Judged
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.node_status import review
from preflight_server.store.cohorts import results, suspects
from preflight_server.store.cohorts.cache import CohortCache
from preflight_server.store.cohorts.members import COHORT
from preflight_server.store.cohorts.results import Revision, Summary

WRITE_SECONDS = 0.02  # after which reports get their turn
PAUSE_SECONDS = 0.005  # for them to take it

log = logging.getLogger(__name__)


class Analyst:
    """Any number may work on one database, though one is enough."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._cache = fleet, CohortCache()
        self._turn = threading.Lock()

    def judge(self) -> None:
        """On return, everything that was recorded before the call has been judged."""
        with self._turn:
            with self._fleet.database.read() as connection:
                wanted = results.stale(connection)
                self._cache.drop_the_gone(connection)
            while wanted:
                revised = self._revise(wanted)
                self._save(revised)
                wanted = {r.cohort.id: wanted[r.cohort.id] for r in revised if r.is_overtaken}

    def _revise(self, wanted: Mapping[str, int]) -> list[Revision]:
        revised = []
        for cohort_id, changes in wanted.items():
            self._fleet.priority.give_way()
            with self._fleet.database.read() as connection:
                if not (cohort := results.unless_judged(connection, cohort_id, changes)):
                    continue
                try:
                    table = self._cache.table_of(connection, cohort)
                    self._fleet.priority.give_way()
                    stored = suspects.of_cohort(connection, cohort_id)
                    min_loss_pct = self._fleet.settings.min_loss_pct
                    found, summary = _judge(cohort.definition, table, stored, min_loss_pct)
                    self._fleet.priority.give_way()
                    revised.append(results.revise(cohort, stored, found, summary))
                except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                    log.exception("cannot judge cohort %s; the others are judged", cohort_id)
        return revised

    def _save(self, revised: Iterable[Revision]) -> None:
        fleet, waiting = self._fleet, deque(revised)
        while waiting:
            with fleet.database.write() as connection:
                deadline = monotonic() + WRITE_SECONDS
                while waiting:
                    self._fleet.priority.give_way()
                    changed = results.save_step(connection, revision := waiting.popleft())
                    review(connection, sorted(changed), fleet.settings, fleet.clock())
                    if not (revision.is_saved or revision.is_overtaken):
                        waiting.append(revision)
                    if monotonic() > deadline:
                        break
            if waiting:
                sleep(PAUSE_SECONDS)


def _judge(
    definition: str | None, table: Table, before: list[Judged], min_loss_pct: float
) -> tuple[list[Judged], Summary]:
    if definition is None:
        return judge_checksums(table, before), Summary()
    cohort = COHORT.validate_json(definition)
    verdict = judge_cohort(cohort, table, before, min_loss_pct)
    return verdict.judged, Summary(
        comparison=verdict.comparison,
        alerts=tuple(verdict.alerts),
        distribution=distribution_of(cohort, verdict.limits),
    )
