"""Analyses a fabric run, stores it, blocks or clears its nodes, and raises alerts."""

from dataclasses import dataclass

from sqlalchemy import Connection

from preflight.analysis.fabric.attribution import build_verdict, cleared_rails
from preflight.analysis.fabric.evidence import evaluate_rails
from preflight.model import hostlist
from preflight.model.api import FabricReceipt, FabricRunSummary
from preflight.model.fabric import FabricRun, FabricVerdict
from preflight.model.units import to_datetime
from preflight.policy.fabric_alerts import FabricAlert, RunCoverage, find_alerts, update_alerts
from preflight.policy.fabric_faults import (
    FabricFault,
    FabricRunInfo,
    faults_by_node,
    speeds_by_node,
    update_faults,
)
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.reports import ReusedIdError
from preflight_server.ingest.status_updates import update_status
from preflight_server.store import fabric, nodes, topology, uptime


@dataclass(frozen=True)
class _RunAnalysis:
    """What a run shows. This is slow to compute, so it is done before taking the write lock."""

    verdict: FabricVerdict
    trial: FabricRunInfo
    faults: dict[str, list[FabricFault]]
    cleared_gbs: dict[str, dict[str, float]]  # by node, then by its device
    coverage: RunCoverage
    alerts: list[FabricAlert]


def ingest_run(fleet: Fleet, run: FabricRun) -> tuple[FabricReceipt, bool]:
    """Store and apply a fabric run. Return the receipt, and whether the run was new."""
    with fleet.database.read() as connection:
        if receipt := _earlier_receipt(connection, run):
            return receipt, False
    now = fleet.clock()
    analysis = _analyse(run, fleet.settings.min_loss_pct, now)
    summary = _summarise(run, analysis, now)
    row = fabric.serialise_run(summary, analysis.verdict, run)
    with fleet.database.write() as connection:
        # A sender that timed out may have posted it again meanwhile.
        if receipt := _earlier_receipt(connection, run):
            return receipt, False
        fabric.append_run(connection, row, uptime.seconds_up(connection, now))
        topology.save_from_run(connection, run)
        update_status(connection, _update_node_faults(connection, analysis), fleet.settings, now)
        old = fabric.load_alerts(connection, now)
        alerts = update_alerts(
            old, analysis.alerts, analysis.verdict, analysis.coverage, analysis.trial
        )
        fabric.save_alerts(connection, alerts)
    return FabricReceipt(id=run.id, blocked=summary.blocked, verdict=analysis.verdict), True


def _earlier_receipt(connection: Connection, run: FabricRun) -> FabricReceipt | None:
    """Return the receipt of this run if it is already stored."""
    stored = fabric.load_outcome(connection, run.id)
    if stored is None:
        return None
    summary, verdict = stored
    if summary.time != run.time or set(hostlist.expand(summary.nodes)) != set(run.nodes):
        raise ReusedIdError("id: already used by a run with a different time or different nodes")
    return FabricReceipt(id=run.id, blocked=summary.blocked, verdict=verdict)


def _analyse(run: FabricRun, min_loss_pct: float, now: float) -> _RunAnalysis:
    rails = evaluate_rails(run, min_loss_pct)
    verdict, trial, coverage = (
        build_verdict(run, rails),
        FabricRunInfo.from_run(run, now),
        RunCoverage(run),
    )
    return _RunAnalysis(
        verdict=verdict,
        trial=trial,
        faults=faults_by_node(run, verdict, trial),
        cleared_gbs=speeds_by_node(run, verdict, cleared_rails(rails)),
        coverage=coverage,
        alerts=find_alerts(run, verdict, coverage, trial, now),
    )


def _summarise(run: FabricRun, analysis: _RunAnalysis, now: float) -> FabricRunSummary:
    return FabricRunSummary(
        id=run.id,
        received=to_datetime(now),
        time=run.time,
        job=run.job,
        simulated=run.simulated,
        backend=run.backend,
        bytes=run.bytes,
        nodes=hostlist.fold(run.nodes),
        rounds=analysis.verdict.rounds,
        culprit_count=len(analysis.verdict.culprits),
        untested_count=len(analysis.verdict.untested),
        blocked=hostlist.fold(analysis.faults),
        baseline=run.baseline,
    )


def _update_node_faults(connection: Connection, analysis: _RunAnalysis) -> list[str]:
    """Add and clear the nodes' fabric faults, and return the nodes that changed."""
    before, changed = nodes.load_fabric_faults(connection), []
    for name in before.keys() | analysis.faults.keys():
        old, cleared_gbs = before.get(name, ()), analysis.cleared_gbs.get(name, {})
        faults = update_faults(old, analysis.faults.get(name, ()), cleared_gbs, analysis.trial)
        if faults != old:
            nodes.save_fabric_faults(connection, name, faults)
            changed.append(name)
    return changed
