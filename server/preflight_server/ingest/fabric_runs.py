"""Analyses a fabric run, stores it, blocks or clears its nodes, and raises alerts."""

from sqlalchemy import Connection

from preflight.analysis.fabric.attribution import build_verdict, cleared_rails
from preflight.analysis.fabric.evidence import evaluate_rails
from preflight.model import hostlist
from preflight.model.api import FabricReceipt, FabricRunSummary
from preflight.model.fabric import FabricRun, FabricVerdict
from preflight.model.units import to_datetime
from preflight.policy.fabric_faults import (
    FabricRunInfo,
    RunCoverage,
    faults_by_node,
    find_alerts,
    speeds_by_node,
    update_alerts,
    update_faults,
)
from preflight_server.ingest.reports import ReusedIdError
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_status
from preflight_server.store import fabric, nodes, topology, uptime_clock


def ingest_run(fleet: Fleet, run: FabricRun) -> tuple[FabricReceipt, bool]:
    """Store and apply a fabric run. Return the receipt, and whether the run was new."""
    with fleet.database.read() as connection:
        if receipt := _earlier_receipt(connection, run):
            return receipt, False

    # The analysis is slow, so it is done before taking the write lock.
    now, rails = fleet.clock(), evaluate_rails(run, fleet.settings.min_loss_pct)
    verdict = build_verdict(run, rails)
    info, coverage = FabricRunInfo.from_run(run, now), RunCoverage(run)
    faults = faults_by_node(run, verdict, info)
    cleared_gbs = speeds_by_node(run, verdict, cleared_rails(rails))
    new_alerts = find_alerts(run, verdict, coverage, info, now)
    summary = _summarise(run, verdict, hostlist.fold(faults), now)
    row = fabric.serialise_run(summary, verdict, run)

    with fleet.database.write() as connection:
        # A sender that timed out may have posted it again meanwhile.
        if receipt := _earlier_receipt(connection, run):
            return receipt, False
        fabric.append_run(connection, row, uptime_clock.seconds_up(connection, now))
        topology.save_from_run(connection, run)
        before, changed = nodes.load_fabric_faults(connection), []
        for name in before.keys() | faults.keys():
            old = before.get(name, ())
            new = update_faults(old, faults.get(name, ()), cleared_gbs.get(name, {}), info)
            if new != old:
                nodes.save_fabric_faults(connection, name, new)
                changed.append(name)
        update_status(connection, changed, fleet.settings, now)
        alerts = fabric.load_alert_records(connection, now)
        fabric.save_alerts(connection, update_alerts(alerts, new_alerts, verdict, coverage, info))
    return FabricReceipt(id=run.id, blocked=summary.blocked, verdict=verdict), True


def _earlier_receipt(connection: Connection, run: FabricRun) -> FabricReceipt | None:
    """Return the receipt of this run if it is already stored."""
    stored = fabric.load_outcome(connection, run.id)
    if stored is None:
        return None
    summary, verdict = stored
    if summary.time != run.time or set(hostlist.expand(summary.nodes)) != set(run.nodes):
        raise ReusedIdError("id: already used by a run with a different time or different nodes")
    return FabricReceipt(id=run.id, blocked=summary.blocked, verdict=verdict)


def _summarise(
    run: FabricRun, verdict: FabricVerdict, blocked: str, now: float
) -> FabricRunSummary:
    return FabricRunSummary(
        id=run.id,
        received=to_datetime(now),
        time=run.time,
        job=run.job,
        simulated=run.simulated,
        backend=run.backend,
        bytes=run.bytes,
        nodes=hostlist.fold(run.nodes),
        rounds=verdict.rounds,
        culprit_count=len(verdict.culprits),
        suspect_count=len(verdict.inconclusive),
        untested_count=len(verdict.untested),
        blocked=blocked,
        baseline=run.baseline,
    )
