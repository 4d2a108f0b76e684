"""Derives a node's problems and verdict after anything that could change them, and stores both."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from sqlalchemy import Connection

from preflight.model.settings import Settings
from preflight.policy.drains import end_drain, has_lapsed
from preflight.policy.evidence import Evidence
from preflight.policy.problems import assess
from preflight.policy.recovery import JOB_STARTED, track
from preflight.policy.verdict import Verdict, verdict_of
from preflight_server.ingest.fault_history import FaultRecord
from preflight_server.store import audit, node_status, nodes, uptime
from preflight_server.store.cohorts import results
from preflight_server.store.node_status import NodeRecord, Reviewed

SHOWN_REASONS = 3


def review(
    connection: Connection, names: Iterable[str], settings: Settings, wall_time: float
) -> None:
    if listed := list(names):
        now = uptime.seconds_up(connection, wall_time)
        review_loaded(connection, nodes.load(connection, listed), {}, settings, wall_time, now)


def review_loaded(
    connection: Connection,
    stored: Mapping[str, nodes.StoredNode],
    passed: Mapping[str, Collection[str]],
    settings: Settings,
    wall_time: float,
    now: float,
) -> dict[str, Reviewed]:
    """Review nodes that are in hand. `passed` has the tests that each has just passed."""
    records, suspects = (
        node_status.load(connection, stored),
        results.suspects_of(connection, stored),
    )
    reviewed, faults = {}, FaultRecord(wall_time)
    for name, node in stored.items():
        before, tests = records[name], passed.get(name, ())
        evidence = _with_current_silences(connection, name, node, wall_time)
        assessment = assess(evidence, suspects[name], node.last_report_at, now, settings)
        drain_state = track(before.drain_state, assessment, tests, wall_time, settings)
        if not settings.slurm and has_lapsed(drain_state, assessment, JOB_STARTED in tests):
            drain_state = end_drain(drain_state, settings, wall_time)
            audit.append(connection, wall_time, "returned", name, "its cause is gone")
        verdict = verdict_of(assessment, drain_state, wall_time, settings).brief()
        current = verdict.at(now, evidence.heard_at, settings.silent_after)
        record = before.but(state=current.state, assessment=assessment, drain_state=drain_state)
        record = faults.note(name, before, record, evidence)
        review_at = _next_change(evidence, now, wall_time, settings)
        reviewed[name] = Reviewed(record, verdict, evidence.heard_at, review_at)
        if record.state != before.state:
            audit.append(connection, wall_time, "state", name, _change(before, current))
    node_status.save_reviewed(connection, reviewed)
    faults.write(connection, now)
    return reviewed


def _change(before: NodeRecord, verdict: Verdict) -> str:
    change = f"{before.state} -> {verdict.state}" + " (simulated)" * verdict.simulated
    why = "; ".join(verdict.reasons[:SHOWN_REASONS])
    return f"{change}: {why}" if why else change


def _with_current_silences(
    connection: Connection, name: str, node: nodes.StoredNode, wall_time: float
) -> Evidence:
    before = node.evidence.overrides
    after = before.at(wall_time)
    if after.silences == before.silences:
        return node.evidence
    for silence in set(before.silences) ^ set(after.silences):
        change = "has ended" if silence in before.silences else "is back, as the clock was set back"
        message = f"{silence.owner}'s silence of {silence.check} {change}"
        audit.append(connection, wall_time, "operator", name, message)
    evidence = node.evidence.but(overrides=after)
    nodes.save(connection, {name: replace(node, evidence=evidence)})
    return evidence


def _next_change(
    evidence: Evidence, now: float, wall_time: float, settings: Settings
) -> float | None:
    """Return when time alone could next change anything, on the uptime clock."""
    spans = (
        (evidence.heard_at, settings.silent_after),
        (evidence.order.contested_at, settings.silent_after),
        (evidence.booted_at, settings.boot_grace),
    )
    times = [start + span for start, span in spans if start is not None]
    times += [now + each.until.timestamp() - wall_time for each in evidence.overrides.silences]
    return min((time for time in times if time >= now), default=None)
