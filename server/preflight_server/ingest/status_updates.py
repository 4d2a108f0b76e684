"""Derives a node's problems and state after anything that could change them, and stores both."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from sqlalchemy import Connection

from preflight.model.problems import next_action
from preflight.model.settings import Settings
from preflight.policy.drain_state import DrainState
from preflight.policy.drains import end_drain, is_hook_drain_over
from preflight.policy.node_evidence import Evidence
from preflight.policy.problems import assess
from preflight.policy.recovery import FLAP_SECONDS, JOB_STARTED, update_counts
from preflight.policy.repairs import escalate
from preflight.policy.verdict import NodeVerdict, build_verdict
from preflight_server.ingest.server_context import NODES_AT_ONCE, Fleet
from preflight_server.store import audit, node_status, nodes, uptime_clock
from preflight_server.store.cohorts import results
from preflight_server.store.faults import FaultRecorder
from preflight_server.store.node_status import DerivedStatus, NodeRecord

SHOWN_REASONS = 3
CLOCK_STEP_SECONDS = 5


def update_status(
    connection: Connection, names: Iterable[str], settings: Settings, wall_time: float
) -> None:
    """Derive and store the problems, state and drain state of these nodes."""
    if listed := list(names):
        now = uptime_clock.seconds_up(connection, wall_time)
        stored = nodes.load(connection, listed)
        update_loaded_status(connection, stored, {}, settings, wall_time, now)


def update_loaded_status(
    connection: Connection,
    stored: Mapping[str, nodes.StoredNode],
    passed: Mapping[str, Collection[str]],
    settings: Settings,
    wall_time: float,
    now: float,
) -> dict[str, DerivedStatus]:
    """Do the same for nodes that are already loaded, and return each one's status.

    `passed` has the tests that each node has just passed. `now` is on the uptime clock.
    """
    records = node_status.load(connection, stored)
    suspects = results.load_suspects(connection, stored)
    statuses, fault_recorder = {}, FaultRecorder(wall_time)
    for name, node in stored.items():
        before, tests = records[name], passed.get(name, ())
        evidence = _expire_silences(connection, name, node, wall_time)
        assessment = assess(
            evidence, suspects[name], node.last_report_at, now, settings, node.benchmarked_at
        )
        drain_state = update_counts(before.drain_state, assessment, tests, wall_time, settings)
        hook_drain = None if settings.scheduler else drain_state.drain
        if hook_drain and is_hook_drain_over(drain_state, assessment, JOB_STARTED in tests):
            drain_state = end_drain(drain_state, settings, wall_time)
            kind, message = hook_drain.log_entry("returned", "the cause of the drain has cleared")
            audit.append(connection, wall_time, kind, name, message)
        assessment = escalate(assessment, drain_state)
        verdict = build_verdict(assessment, drain_state, wall_time, settings).brief()
        current = verdict.at(now, evidence.heard_at, settings.silent_after)
        record = before.with_changes(
            state=current.state,
            assessment=assessment,
            drain_state=drain_state,
            is_retest_requested=evidence.overrides.wants_retest,
        )
        record = fault_recorder.observe(name, before, record, evidence)
        review_at = _next_update_time(evidence, drain_state, now, wall_time, settings)
        statuses[name] = DerivedStatus(record, verdict, evidence.heard_at, review_at)
        if record.state != before.state:
            message, action = _describe_change(before, current), next_action(current.problems)
            audit.append(connection, wall_time, "state", name, message, action=action)
    node_status.save_derived(connection, statuses)
    fault_recorder.write(connection, now)
    return statuses


def update_missing_statuses(fleet: Fleet) -> None:
    """Derive the statuses that a migration has left out. Call it before serving requests."""
    with fleet.database.write() as connection:
        names = node_status.find_without_verdict(connection)
        update_status(connection, names, fleet.settings, fleet.clock())


def update_due_statuses(fleet: Fleet) -> bool:
    """Update some of the nodes whose status changes with time. Return whether more are due.

    Time alone makes a node unknown, and ends a silence, a check's flapping or a boot's grace.
    """
    previous_check, fleet.last_status_check = fleet.last_status_check, fleet.clock()
    if fleet.last_status_check < previous_check - CLOCK_STEP_SECONDS:
        # The clock was set back, so silences may have ended too soon.
        with fleet.database.write() as connection:
            node_status.mark_all_due(connection)
    with fleet.database.read() as connection:
        now = uptime_clock.seconds_up(connection, fleet.clock())
        due = node_status.find_due(connection, now, fleet.settings.silent_after, NODES_AT_ONCE)
    if due:
        with fleet.database.write() as connection:
            update_status(connection, due, fleet.settings, fleet.clock())
    return len(due) == NODES_AT_ONCE


def _describe_change(before: NodeRecord, verdict: NodeVerdict) -> str:
    change = f"{before.state} -> {verdict.state}{' (simulated)' if verdict.simulated else ''}"
    reasons = "; ".join(verdict.reasons[:SHOWN_REASONS])
    return f"{change}: {reasons}" if reasons else change


def _expire_silences(
    connection: Connection, name: str, node: nodes.StoredNode, wall_time: float
) -> Evidence:
    """Store and audit the silences that have ended or resumed, and return the evidence."""
    before = node.evidence.overrides
    after = before.at(wall_time)
    if after.silences == before.silences:
        return node.evidence
    for silence in set(before.silences) ^ set(after.silences):
        change = "has ended" if silence in before.silences else "applies again: the clock went back"
        message = f"{silence.owner}'s silence of {silence.check} {change}"
        audit.append(connection, wall_time, "operator", name, message)
    evidence = node.evidence.with_changes(overrides=after)
    nodes.save(connection, {name: replace(node, evidence=evidence)})
    return evidence


def _next_update_time(
    evidence: Evidence, state: DrainState, now: float, wall_time: float, settings: Settings
) -> float | None:
    """Return when time alone could next change a reporting node's status, on the uptime clock."""
    spans = (
        (evidence.order.contested_at, settings.silent_after),
        (evidence.booted_at, settings.boot_grace),
    )
    times = [start + span for start, span in spans if start is not None]
    ends = [silence.until.timestamp() for silence in evidence.overrides.silences]
    ends += [time + FLAP_SECONDS for failures in state.failures.values() for time in failures.times]
    times += [now + end - wall_time for end in ends]
    return min((time for time in times if time >= now), default=None)
