"""Compares nodes with their peers in the background, so that storing a report need not wait."""

import logging
from collections.abc import Mapping

from preflight.analysis.stragglers.checksums import evaluate_checksums
from preflight.analysis.stragglers.cohort_arrays import CohortTable
from preflight.analysis.stragglers.detection import build_distribution, evaluate_cohort
from preflight.model.comparisons import DatedSuspect
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_status
from preflight_server.store.cohorts import results, suspects
from preflight_server.store.cohorts.members import COHORT
from preflight_server.store.cohorts.results import CohortSummary, CohortUpdate

log = logging.getLogger(__name__)


def analyse_cohorts(fleet: Fleet) -> None:
    """Analyse every measurement that was stored before the call, and save the results.

    Several processes can safely do so at once.
    """
    with fleet.analysis_lock:
        with fleet.database.read() as connection:
            pending = results.find_stale(connection)
            fleet.cohorts.drop_deleted(connection)
        while pending:
            updates = _plan_updates(fleet, pending)
            _save(fleet, updates)
            conflicts = [update.cohort.id for update in updates if update.has_conflict]
            pending = {cohort_id: pending[cohort_id] for cohort_id in conflicts}


def _plan_updates(fleet: Fleet, pending: Mapping[str, int]) -> list[CohortUpdate]:
    """Work out each cohort's update without writing. A cohort that fails is skipped."""
    updates, min_loss_pct = [], fleet.settings.min_loss_pct
    for cohort_id, changes in pending.items():
        with fleet.database.read() as connection:
            if not (cohort := results.load_if_stale(connection, cohort_id, changes)):
                continue
            try:
                table = fleet.cohorts.load_table(connection, cohort)
                stored = suspects.load_for_cohort(connection, cohort_id)
                current, summary = _evaluate(cohort.definition, table, stored, min_loss_pct)
                updates.append(results.plan_update(cohort, stored, current, summary))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                log.exception("cannot analyse peer group %s; skipping it", cohort_id)
    return updates


def _save(fleet: Fleet, updates: list[CohortUpdate]) -> None:
    """Save the updates, with one step of each in a transaction."""
    while updates:
        with fleet.database.write() as connection:
            changed = {name for update in updates for name in results.save_step(connection, update)}
            update_status(connection, sorted(changed), fleet.settings, fleet.clock())
        updates = [update for update in updates if update.node_updates and not update.has_conflict]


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
