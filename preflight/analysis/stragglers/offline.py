"""Finds stragglers in results that were never sent to a server, by the server's own rule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from preflight.analysis.stragglers.baselines import History
from preflight.analysis.stragglers.checksums import (
    checksum_cohort_id,
    checksum_row,
    checksum_software,
    evaluate_checksums,
)
from preflight.analysis.stragglers.cohort_arrays import CohortTable
from preflight.analysis.stragglers.cohorts import (
    Cohort,
    RunSummary,
    group_by_cohort,
    select_measurements,
    software_versions,
    summarise_samples,
)
from preflight.analysis.stragglers.detection import CohortVerdict, evaluate_cohort
from preflight.model.comparisons import Mismatch, StragglerAnalysis
from preflight.model.hardware import component_serial
from preflight.model.report import Checksum, Inventory, Measurement
from preflight.model.settings import MIN_LOSS_PCT


@dataclass(frozen=True)
class NodeRun:
    """What one node measured on one occasion."""

    node: str
    measurements: Sequence[Measurement]
    inventory: Inventory | None = None
    simulated: bool = False
    checksums: Sequence[Checksum] = ()


class InMemoryCohort:
    """One cohort's histories and last verdict, kept in memory in place of a server's database."""

    def __init__(self, cohort: Cohort, min_loss_pct: float = MIN_LOSS_PCT) -> None:
        self._cohort, self._min_loss_pct = cohort, min_loss_pct
        self._histories: dict[str, History] = defaultdict(History)
        self._changed: dict[str, History] = {}
        self._table = CohortTable()
        self._verdict: CohortVerdict | None = None

    def add(
        self,
        node: str,
        runs: Mapping[str, RunSummary],
        versions: Mapping[str, str],
        serials: Mapping[str, str | None] | None = None,
    ) -> None:
        """Record one benchmark of a node, given as a run for each component."""
        history = self._changed[node] = self._histories[node]
        history.add(runs, versions, serials)

    def evaluate(self) -> CohortVerdict:
        """Evaluate the cohort, with all the runs that were added so far."""
        self._table.update([history.as_member(node) for node, history in self._changed.items()])
        self._changed.clear()
        previous = self._verdict.suspects_found if self._verdict else ()
        self._verdict = evaluate_cohort(self._cohort, self._table, previous, self._min_loss_pct)
        return self._verdict


def evaluate_runs(runs: Iterable[NodeRun], min_loss_pct: float = MIN_LOSS_PCT) -> StragglerAnalysis:
    """Find the stragglers among these runs. Each node's runs must come oldest first."""
    cohorts = dict[Cohort, InMemoryCohort]()
    for run in runs:
        selected = select_measurements(run.measurements)
        for cohort, measurements in group_by_cohort(selected, run.inventory, run.simulated).items():
            if cohort not in cohorts:
                cohorts[cohort] = InMemoryCohort(cohort, min_loss_pct)
            cohorts[cohort].add(
                run.node,
                {m.component: summarise_samples(cohort, m.samples, at=0) for m in measurements},
                software_versions(measurements[0], run.inventory),
                {m.component: component_serial(m.component, run.inventory) for m in measurements},
            )
    verdicts = [in_memory.evaluate() for in_memory in cohorts.values()]
    stragglers = (straggler for verdict in verdicts for straggler in verdict.stragglers)
    return StragglerAnalysis(
        stragglers=sorted(stragglers, key=lambda straggler: -straggler.loss_pct),
        alerts=[alert for verdict in verdicts for alert in verdict.alerts],
        comparisons=[verdict.comparison for verdict in verdicts],
        simulated=any(cohort.simulated for cohort in cohorts),
    )


def compare_checksums(runs: Iterable[NodeRun]) -> list[Mismatch]:
    """Find the parts that their peers outvote in any computation, given one run of each node."""
    cohorts = defaultdict[str, dict[str, History]](lambda: defaultdict(History))
    for run in runs:
        for checksum in run.checksums:
            history = cohorts[checksum_cohort_id(checksum, run.inventory, run.simulated)][run.node]
            history.software = checksum_software(checksum)
            history.rows[checksum.component] = checksum_row(checksum, None, at=0)
    mismatches = {}
    for histories in cohorts.values():
        table = CohortTable([history.as_member(node) for node, history in histories.items()])
        for suspect, _ in evaluate_checksums(table):
            if isinstance(suspect, Mismatch):
                mismatches[suspect.node, suspect.component] = suspect
    return list(mismatches.values())
