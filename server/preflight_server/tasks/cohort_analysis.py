"""Compares nodes with their peers in the background, so that storing a report need not wait."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic, sleep

from preflight.analysis.stragglers.checksums import evaluate_checksums
from preflight.analysis.stragglers.cohort_arrays import CohortTable
from preflight.analysis.stragglers.detection import build_distribution, evaluate_cohort
from preflight.model.comparisons import DatedSuspect
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_status
from preflight_server.store.cohorts import results, suspects
from preflight_server.store.cohorts.cache import CohortCache
from preflight_server.store.cohorts.members import COHORT
from preflight_server.store.cohorts.results import CohortSummary, CohortUpdate

WRITE_SECONDS = 0.02  # how long to hold the write lock at a time
PAUSE_SECONDS = 0.005  # between two writes, so that reports can be stored

log = logging.getLogger(__name__)


class CohortAnalyser:
    """Analyses the cohorts that have changed. Several can safely share a database."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._cache = fleet, CohortCache()
        self._lock = threading.Lock()

    def analyse(self) -> None:
        """Analyse every measurement that was stored before the call, and save the results."""
        with self._lock:
            with self._fleet.database.read() as connection:
                pending = results.find_stale(connection)
                self._cache.drop_deleted(connection)
            while pending:
                updates = self._analyse_cohorts(pending)
                self._save(updates)
                conflicts = [update.cohort.id for update in updates if update.has_conflict]
                pending = {cohort_id: pending[cohort_id] for cohort_id in conflicts}

    def _analyse_cohorts(self, pending: Mapping[str, int]) -> list[CohortUpdate]:
        """Work out each cohort's update without writing. A cohort that fails is skipped."""
        updates, min_loss_pct = [], self._fleet.settings.min_loss_pct
        for cohort_id, changes in pending.items():
            self._fleet.priority.give_way()
            with self._fleet.database.read() as connection:
                if not (cohort := results.load_if_stale(connection, cohort_id, changes)):
                    continue
                try:
                    table = self._cache.load_table(connection, cohort)
                    self._fleet.priority.give_way()
                    stored = suspects.load_for_cohort(connection, cohort_id)
                    current, summary = _evaluate(cohort.definition, table, stored, min_loss_pct)
                    self._fleet.priority.give_way()
                    updates.append(results.plan_update(cohort, stored, current, summary))
                except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                    log.exception("cannot analyse peer group %s; skipping it", cohort_id)
        return updates

    def _save(self, updates: Iterable[CohortUpdate]) -> None:
        """Save the updates in short transactions, taking the cohorts in turn."""
        fleet, waiting = self._fleet, deque(updates)
        while waiting:
            with fleet.database.write() as connection:
                deadline = monotonic() + WRITE_SECONDS
                while waiting:
                    self._fleet.priority.give_way()
                    update = waiting.popleft()
                    changed = results.save_step(connection, update)
                    update_status(connection, sorted(changed), fleet.settings, fleet.clock())
                    if update.node_updates and not update.has_conflict:
                        waiting.append(update)
                    if monotonic() > deadline:
                        break
            if waiting:
                sleep(PAUSE_SECONDS)


def _evaluate(
    definition: str | None, table: CohortTable, before: list[DatedSuspect], min_loss_pct: float
) -> tuple[list[DatedSuspect], CohortSummary]:
    """Return a cohort's suspects and summary. A cohort with no definition compares checksums."""
    if definition is None:
        return evaluate_checksums(table, before), CohortSummary()
    cohort = COHORT.validate_json(definition)
    verdict = evaluate_cohort(cohort, table, before, min_loss_pct)
    return verdict.suspects_found, CohortSummary(
        comparison=verdict.comparison,
        alerts=tuple(verdict.alerts),
        distribution=build_distribution(cohort, verdict.thresholds),
    )
