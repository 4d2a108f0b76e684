"""Loads what is on record about a set of nodes, for forecasts and projections."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from sqlalchemy import Connection

from preflight.analysis import forecast
from preflight.analysis.allreduce_model import AllReduceModel, model_from_sweep
from preflight.analysis.forecast import SpeedSummary, estimate_reliability
from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.hardware import reported_serials
from preflight.model.questions.common import Basis, build_basis, format_node_list
from preflight.model.questions.forecast import Reliability
from preflight.model.report import Inventory
from preflight_server.store import benchmark_runs, fabric, faults, node_status
from preflight_server.store.cohorts.cache import to_wall_times
from preflight_server.store.cohorts.results import SPEED_COLUMN, LatestRun, load_speeds
from preflight_server.store.nodes import load_inventories

MAX_SEARCHED_RUNS = 200
MAX_SEARCHED_NODES = 100_000  # in all those runs together


class NodeHistory:
    """Reads these nodes' history, and notes how old it is and what it does not cover."""

    def __init__(self, connection: Connection, names: Sequence[str], now: float) -> None:
        self.connection, self.names, self.now = connection, names, now
        self.simulated = node_status.is_any_simulated(connection, names)
        self.times, self.unseen = list[float](), list[str]()

    @property
    def basis(self) -> Basis:
        return build_basis(self.times, self.unseen, self.simulated)

    @cached_property
    def inventories(self) -> dict[str, Inventory]:
        return load_inventories(self.connection, self.names)

    def latest_runs(self, metrics: Sequence[str]) -> dict[str, list[LatestRun]]:
        """Return the nodes' latest runs of each metric, on the parts that they have now.

        Simulated runs count only if no run is real.
        """
        stored = load_speeds(self.connection, self.names, metrics)
        is_simulated = all(run.cohort.simulated for runs in stored.values() for run in runs)
        measured: dict[str, list[LatestRun]] = {}
        for run in chain(*stored.values()):
            if run.cohort.simulated == is_simulated and self._has_parts_of(run):
                measured.setdefault(run.cohort.metric, []).append(run)
        run_times = {run.time for runs in measured.values() for run in runs}
        self.times += to_wall_times(self.connection, run_times, self.now).values()
        missing_metrics = dict[str, list[str]]()
        for metric in metrics:
            if missing := set(self.names) - {run.member.node for run in measured.get(metric, [])}:
                missing_metrics.setdefault(format_node_list(missing), []).append(metric)
        self.unseen += (
            f"A comparable run of {', '.join(metrics)} on {nodes}."
            for nodes, metrics in missing_metrics.items()
        )
        return measured

    def allreduce_within_node(self, measured: Sequence[LatestRun]) -> AllReduceModel | None:
        """Return the all-reduce of the first of these runs that had several sizes."""
        for cohort, _, member in measured:
            runs = benchmark_runs.load_last_runs(
                self.connection, cohort.id, cohort.workload, [member.node]
            )
            curves = [curve for run in runs.values() for curve in run.curves.values()]
            ranks = cohort.params.get("ranks") if cohort.unit == "GB/s" else None
            if curves and (model := model_from_sweep(curves[0], ranks, cohort.backend)):
                return model
        return None

    def fabric_runs(self) -> list[forecast.PastFabricRun]:
        """Return the latest fabric run that tested each node, and any nearer to the set's size."""
        runs, untested = list[forecast.PastFabricRun](), set(self.names)
        for summary, participants in self._matching_fabric_runs():
            if not (outcome := fabric.load_outcome(self.connection, summary.id)):
                continue
            _, verdict = outcome
            blamed = {culprit.node for culprit in verdict.culprits}
            tested = participants - (set(verdict.untested) - blamed)
            run = forecast.PastFabricRun(summary.backend, summary.bytes, verdict, tested & untested)
            if run.latest_for or forecast.choose_run([*runs, run], len(self.names)) is run:
                runs.append(run)
                self.times.append(summary.measured_at.timestamp())
                self.simulated |= summary.simulated
            untested -= tested
        if not runs:
            self.unseen.append("The links between these nodes. Run `preflight fabric` on them.")
        elif untested:
            nodes = format_node_list(untested)
            self.unseen.append(f"The links of {nodes}, which are assumed to be typical.")
        return runs

    def reliability(self, checkpoint_seconds: float) -> Reliability | None:
        """Estimate how often the nodes fail, or return None if they have too little history."""
        own = faults.load_exposure(self.connection, self.names, self.now)
        fleet = faults.load_exposure(self.connection, None, self.now)
        reliability = estimate_reliability(len(self.names), own, fleet, checkpoint_seconds)
        if not reliability:
            self.unseen.append(
                "How often these nodes fail: they have too little history for a rate."
            )
            return None
        self.unseen.append(
            "Failures that are not on record, so expect more: crashes that left no failed check, "
            "faults that hit much of the fleet at once, and failures of the job's software or "
            "storage."
        )
        source_nodes = None if reliability.source == "fleet" else self.names
        self.simulated |= node_status.is_any_simulated(self.connection, source_nodes)
        # Benchmark times come first: a year of fault history would hide how old the benchmarks are.
        since = self.now - faults.RETENTION_SECONDS
        self.times = self.times or faults.reporting_span(self.connection, source_nodes, since)
        return reliability

    @cached_property
    def _serials(self) -> dict[str, set[str]]:
        by_node = self.inventories.items()
        return {name: {serial for *_, serial in reported_serials(each)} for name, each in by_node}

    def _has_parts_of(self, run: LatestRun) -> bool:
        """Return False if serial numbers show that a part in the run has left its node."""
        measured = "+".join(filter(None, run.member.serials))
        present = measured and self._serials.get(run.member.node)
        return not present or present.issuperset(measured.split("+"))

    def _matching_fabric_runs(self) -> list[tuple[FabricRunSummary, set[str]]]:
        """Return the runs that tested any of the nodes, newest first, each with those it tested.

        Only runs of the best kind are returned: real before simulated, and on GPUs before gloo.
        """
        wanted, matches, searched_nodes = set(self.names), [], 0
        for summary in fabric.load_page(self.connection, MAX_SEARCHED_RUNS, None).runs:
            participants = hostlist.expand(summary.nodes)
            if shared := wanted.intersection(participants):
                matches.append((summary, shared))
            searched_nodes += len(participants)
            if searched_nodes >= MAX_SEARCHED_NODES:
                break
        kinds = [(summary.simulated, summary.backend) for summary, _ in matches]
        best = min(kinds, key=lambda kind: (kind[0], kind[1] == "gloo"), default=None)
        return [match for match, kind in zip(matches, kinds, strict=True) if kind == best]


def summarize_speeds(runs: Sequence[LatestRun]) -> SpeedSummary:
    """Return the slowest and the typical part among runs of one workload."""
    cohort, members = runs[0].cohort, [run.member for run in runs]
    speeds = np.concatenate([member.numbers for member in members])[:, SPEED_COLUMN]
    parts = [(member.node, component) for member in members for component in member.components]
    slowest = forecast.PartValue(cohort.value(float(speeds.min())), *parts[int(speeds.argmin())])
    typical = cohort.value(float(np.quantile(speeds, 0.5, method="higher")))
    return SpeedSummary(cohort.metric, cohort.unit, len(parts), typical, slowest)
