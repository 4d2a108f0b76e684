"""Stores reports, applies them to their nodes, and builds the replies.

A batch takes a fixed number of SQL statements, however many nodes are in it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from preflight.model.api import DrainCause, Receipt
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.benchmark_hangs import confirm_by_peers
from preflight.policy.node_evidence import apply_report, removed_parts
from preflight.policy.recovery import benchmarks_passed, passed_tests, wants_retest
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_loaded_status
from preflight_server.store import jobs, nodes, part_history, reports, uptime_clock
from preflight_server.store.cohorts import members
from preflight_server.store.node_status import DerivedStatus
from preflight_server.store.reports import PreparedReport


class ReusedIdError(Exception):
    """The id already belongs to another node's report, or to another fabric run."""


class Ingested(NamedTuple):
    """The reply to a report, and whether the report was new rather than sent again."""

    receipt: Receipt
    is_new: bool


def ingest_report(fleet: Fleet, report: Report) -> Ingested:
    """Store and apply one report in a transaction of its own."""
    with fleet.database.write() as connection:
        return ingest_report_in(fleet, connection, report)


def ingest_report_in(fleet: Fleet, connection: Connection, report: Report) -> Ingested:
    """Store and apply one report in the caller's transaction."""
    (outcome,) = ingest_reports(fleet, connection, [PreparedReport.from_report(report)])
    if isinstance(outcome, ReusedIdError):
        raise outcome
    return outcome


def ingest_reports(
    fleet: Fleet, connection: Connection, batch: Sequence[PreparedReport]
) -> list[Ingested | ReusedIdError]:
    """Store and apply a batch of reports, and return the outcome of each.

    A node's reports are applied in the order given: the first round takes every node's first
    report, the second round its second, and so on.
    """
    rounds, counts = defaultdict(list), Counter[str]()
    for index, prepared in enumerate(batch):
        rounds[counts[prepared.report.node]].append(index)
        counts[prepared.report.node] += 1
    wall_time = fleet.clock()
    outcomes: dict[int, Ingested | ReusedIdError] = {}
    for indices in rounds.values():
        results = _ingest_round(fleet, connection, [batch[index] for index in indices], wall_time)
        outcomes.update(zip(indices, results, strict=True))
    return [outcomes[index] for index in range(len(batch))]


def _ingest_round(
    fleet: Fleet, connection: Connection, batch: Sequence[PreparedReport], wall_time: float
) -> list[Ingested | ReusedIdError]:
    """Ingest at most one report of each node."""
    settings, give_way = fleet.settings, fleet.priority.give_way
    now = uptime_clock.seconds_up(connection, wall_time)
    received = [prepared.report for prepared in batch]

    # 1. Store the reports that have not been seen before.
    senders = reports.find_senders(connection, [report.id for report in received])
    new: dict[str, PreparedReport] = {}
    for prepared in batch:
        if prepared.report.id not in senders:
            senders[prepared.report.id] = prepared.report.node
            new[prepared.report.node] = prepared
    if new:
        reports.append(connection, list(new.values()), wall_time, now)
    give_way()

    # 2. Apply each to its node's evidence.
    stored = nodes.load(connection, [report.node for report in received])
    passed: dict[str, Collection[str]] = {}
    for name, prepared in new.items():
        give_way()
        node, report = stored[name], prepared.report
        if not node.evidence.is_history_only(report):
            stored[name], passed[name] = _apply(connection, node, report, settings, wall_time, now)
    nodes.save(connection, {name: stored[name] for name in passed})
    give_way()

    # 3. Derive each node's problems and state, and reply with them.
    statuses = update_loaded_status(connection, stored, passed, settings, wall_time, now)
    give_way()
    outcomes: list[Ingested | ReusedIdError] = []
    for report in received:
        if senders[report.id] != report.node:
            outcomes.append(ReusedIdError("id: already used by another node's report"))
            continue
        status, node = statuses[report.node], stored[report.node]
        receipt = _build_receipt(fleet, connection, report, node, status, now)
        outcomes.append(Ingested(receipt, is_new=report.node in new))
    return outcomes


def _apply(
    connection: Connection,
    before: nodes.StoredNode,
    report: Report,
    settings: Settings,
    wall_time: float,
    now: float,
) -> tuple[nodes.StoredNode, Collection[str]]:
    """Apply a report to its node. Return the updated node and the tests that it has passed."""
    evidence, updated = apply_report(before.evidence, report, now, settings.silent_after)
    evidence = part_history.sync_latched_faults(connection, before.evidence, evidence)
    attempts = evidence.attempts
    if any(attempt.is_in_doubt and check in updated for check, attempt in attempts.items()):
        peers = nodes.load_peer_attempts(connection, report.node, evidence)
        evidence = evidence.with_changes(attempts=confirm_by_peers(attempts, peers))
    if evidence.overrides.is_retired:  # a retired node is not compared with its peers
        updated = set()
    # Only a node that is labelled as simulated can have simulated measurements stored.
    if before.evidence.simulated and not evidence.simulated:
        members.remove_simulated(connection, report.node)
    members.remove_devices(connection, report.node, removed_parts(before.evidence, evidence))
    lists_all_devices = report.inventory and report.inventory.model_fields_set >= {"gpus", "nics"}
    inventory = report.inventory if lists_all_devices else evidence.inventory
    members.add_report(connection, report, updated, inventory, now)
    if report.jobs:
        jobs.append(connection, report.node, report.jobs, wall_time, now)
    is_current = evidence.heard_at != before.evidence.heard_at
    after = nodes.StoredNode(evidence, wall_time if is_current else before.last_report_at)
    return after, passed_tests(report, updated)


def _build_receipt(
    fleet: Fleet,
    connection: Connection,
    report: Report,
    node: nodes.StoredNode,
    status: DerivedStatus,
    now: float,
) -> Receipt:
    settings, record = fleet.settings, status.record
    verdict = status.verdict.at(now, status.heard_at, settings.silent_after)
    is_retest_requested = node.evidence.overrides.wants_retest
    return Receipt(
        state=verdict.state,
        admit=verdict.admits(),
        reasons=verdict.reasons,
        simulated=verdict.simulated,
        id=report.id,
        mode=settings.mode,
        retest=is_retest_requested or wants_retest(record.drain_state, record.assessment, settings),
        retests_passed=benchmarks_passed(record.drain_state),
        concerns=list(map(DrainCause.from_problem, record.assessment.causes)),
        drained=record.drain_state.drain is not None,
        reconciles=settings.slurm,
        profile=fleet.profiles.digest_for(connection, report.node),
    )
