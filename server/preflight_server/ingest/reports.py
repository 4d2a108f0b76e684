"""Stores reports and heartbeats, applies them to their nodes, and builds the replies.

A batch takes a fixed number of SQL statements, however many nodes are in it. A heartbeat has the
same effect as the report that it replaces, but most take a short cut that updates only times.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from uuid import UUID

from sqlalchemy import Connection

from preflight.model.api import DrainCause, Receipt
from preflight.model.heartbeat import Heartbeat
from preflight.model.problems import BENCHMARK_DRAIN_CHECK
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.benchmark_hangs import confirm_by_peers
from preflight.policy.coverage import covers_node, is_due
from preflight.policy.enforcement import is_enforced
from preflight.policy.node_evidence import (
    apply_report,
    apply_tester_report,
    is_repeatable,
    measured_subjects,
    note_sender,
    removed_parts,
)
from preflight.policy.recovery import benchmarks_passed, passed_tests, wants_retest
from preflight.policy.verdict import NodeVerdict
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_loaded_status
from preflight_server.store import jobs, node_status, nodes, part_history, reports, uptime_clock
from preflight_server.store.cohorts import members, results
from preflight_server.store.node_status import NodeRecord
from preflight_server.store.reports import PreparedReport, StoredId

THINNED_STEP_SECONDS = 600  # a node's first heartbeat in each such period outlives the others

Message = PreparedReport | Heartbeat


class ReusedIdError(Exception):
    """The id already belongs to another node's report, or to another fabric run."""


class UnknownReportError(Exception):
    """A heartbeat repeats a report that is not stored. The sender should send its report whole."""


class Ingested(NamedTuple):
    """The reply to a report, and whether the report was new rather than sent again."""

    receipt: Receipt
    is_new: bool


IngestResult = Ingested | ReusedIdError | UnknownReportError


def ingest_report(fleet: Fleet, report: Report) -> Ingested:
    """Store and apply one report in a transaction of its own."""
    with fleet.database.write() as connection:
        return ingest_report_in(fleet, connection, report)


def ingest_report_in(
    fleet: Fleet, connection: Connection, report: Report, is_token_shared: bool = False
) -> Ingested:
    """Store and apply one report in the caller's transaction."""
    shared = [report.node] if is_token_shared else []
    (outcome,) = ingest_reports(fleet, connection, [PreparedReport.from_report(report)], shared)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def ingest_reports(
    fleet: Fleet, connection: Connection, batch: Sequence[Message], shared: Collection[str] = ()
) -> list[IngestResult]:
    """Store and apply a batch of reports and heartbeats, and return the outcome of each.

    A node's reports are applied in the order given: the first round takes every node's first
    report, the second round its second, and so on. `shared` lists the nodes for which a
    message came with a token that is not theirs alone.
    """
    rounds, counts = defaultdict[int, dict[str, int]](dict), Counter[str]()
    for index, message in enumerate(batch):
        name = _header(message).node
        rounds[counts[name]][name] = index
        counts[name] += 1
    wall_time = fleet.clock()
    outcomes: dict[int, IngestResult] = {}
    for indices in rounds.values():
        by_node = {name: batch[index] for name, index in indices.items()}
        for name, outcome in _ingest_round(fleet, connection, by_node, shared, wall_time).items():
            outcomes[indices[name]] = outcome
    return [outcomes[index] for index in range(len(batch))]


def _header(message: Message) -> Report | Heartbeat:
    return message if isinstance(message, Heartbeat) else message.report


def _ingest_round(
    fleet: Fleet,
    connection: Connection,
    batch: Mapping[str, Message],
    shared: Collection[str],
    wall_time: float,
) -> dict[str, IngestResult]:
    """Ingest one report or heartbeat of each node."""
    settings, now = fleet.settings, uptime_clock.seconds_up(connection, wall_time)

    # 1. Store those that have not been seen before.
    ids = {name: _header(message).id for name, message in batch.items()}
    repeated = [message.same_as for message in batch.values() if isinstance(message, Heartbeat)]
    stored = reports.find_ids(connection, [*ids.values(), *repeated])
    new, outcomes = _select_new(batch, stored)
    whole = [message for message in new.values() if isinstance(message, PreparedReport)]
    beats = [message for message in new.values() if isinstance(message, Heartbeat)]
    if whole:
        reports.append(connection, whole, wall_time, now)

    # 2. Where a heartbeat changes nothing else, note the time.
    steady = _note_steady(connection, beats, wall_time, now) if beats else {}
    period_start = wall_time - wall_time % THINNED_STEP_SECONDS
    short_lived = {n for n, r in steady.items() if (r.assessment.reported_at or 0) >= period_start}
    reports.append_heartbeats(connection, beats, stored, short_lived, wall_time, now)
    statuses = {n: (r, r.verdict(now, now, wall_time, settings).brief()) for n, r in steady.items()}

    # 3. Apply the rest to their nodes' evidence, and derive each node's problems and state.
    if others := batch.keys() - steady.keys() - outcomes.keys():
        for prepared in whole:
            if prepared.is_from_tester:
                _apply_from_tester(connection, prepared.report, wall_time, now)
        to_apply = [prepared.report for prepared in whole if not prepared.is_from_tester]
        to_apply += _expand(connection, [beat for beat in beats if beat.node in others])
        statuses |= _apply_all(
            connection, sorted(others), to_apply, shared, settings, wall_time, now
        )

    for name, (record, verdict) in statuses.items():
        profile = fleet.profiles.digest_for(connection, name)
        receipt = _build_receipt(name, ids[name], record, verdict, profile, settings, wall_time)
        outcomes[name] = Ingested(receipt, is_new=name in new)
    return outcomes


def _select_new(
    batch: Mapping[str, Message], stored: Mapping[UUID, StoredId]
) -> tuple[dict[str, Message], dict[str, IngestResult]]:
    """Return the messages that are to be stored, and an error for each that cannot be."""
    new, errors = dict[str, Message](), dict[str, IngestResult]()
    senders = {report_id: found.node for report_id, found in stored.items()}
    check_reports = {(found.node, key) for key, found in stored.items() if found.is_check_report}
    for name, message in batch.items():
        if sender := senders.get(_header(message).id):
            if sender != name:
                errors[name] = ReusedIdError("id: already used by another node's report")
        elif isinstance(message, Heartbeat) and (name, message.same_as) not in check_reports:
            errors[name] = UnknownReportError("same_as: no such report is stored; send it whole")
        else:
            new[name], senders[_header(message).id] = message, name
    return new, errors


def _note_steady(
    connection: Connection, beats: Sequence[Heartbeat], wall_time: float, now: float
) -> dict[str, NodeRecord]:
    """Apply those heartbeats that change only times, and return their nodes' earlier records.

    Any other ends a node's silence, counts as a pass for its drain, or follows a change.
    """
    repeatable = nodes.load_repeatable(connection, [beat.node for beat in beats])
    records = node_status.load_known(connection, repeatable)
    steady, seqs = {}, {}
    for beat in beats:
        if record := records.get(beat.node):
            report_id, seq = repeatable[beat.node]
            is_steady = not (record.assessment.is_silent or record.drain_state.drain)
            if is_steady and beat.same_as == report_id:
                steady[beat.node] = record
                if beat.seq > seq and not beat.backlog:
                    seqs[beat.node] = beat.seq
    nodes.save_heartbeats(connection, seqs, wall_time, now)
    node_status.save_heartbeats(connection, {name: steady[name] for name in seqs}, wall_time, now)
    return steady


def _expand(connection: Connection, beats: Sequence[Heartbeat]) -> list[Report]:
    """Return the reports that heartbeats replace, under the ids at which they are stored whole."""
    whole = reports.load(connection, [beat.same_as for beat in beats]) if beats else {}
    return [beat.to_report(whole[beat.same_as]).with_changes(id=beat.same_as) for beat in beats]


def _apply_all(
    connection: Connection,
    names: Collection[str],
    new: Sequence[Report],
    shared: Collection[str],
    settings: Settings,
    wall_time: float,
    now: float,
) -> dict[str, tuple[NodeRecord, NodeVerdict]]:
    """Apply new reports to some of these nodes, and return the status of all of them."""
    stored, passed, repeatable = nodes.load(connection, names), {}, {}
    for report in new:
        name, node = report.node, stored[report.node]
        if not node.evidence.is_history_only(report):
            node, passed[name] = _apply(connection, node, report, settings, wall_time, now)
            stored[name] = replace(
                node, evidence=note_sender(node.evidence, report, name in shared)
            )
            if is_repeatable(stored[name].evidence, report, now, settings.silent_after):
                repeatable[name] = report.id
    nodes.save(connection, {name: stored[name] for name in passed}, repeatable)
    statuses = update_loaded_status(connection, stored, passed, settings, wall_time, now)
    return {
        name: (status.record, status.verdict.at(now, status.heard_at, settings.silent_after))
        for name, status in statuses.items()
    }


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
    reported_at = wall_time if is_current else before.last_report_at
    after = replace(before, evidence=evidence, last_report_at=reported_at)
    if report.measurements and not updated.isdisjoint(measured_subjects(report)):
        after = _count_for_coverage(after, report, wall_time)
    return after, passed_tests(report, updated)


def _apply_from_tester(
    connection: Connection, report: Report, wall_time: float, now: float
) -> None:
    """Apply and store a benchmark that can find a fault, but never clear one."""
    name = report.node
    before = nodes.load(connection, [name])[name]
    evidence = apply_tester_report(before.evidence, report)
    evidence = part_history.sync_latched_faults(connection, before.evidence, evidence)
    # Any later run at a normal speed ends a part's block, so this one must not be among them.
    is_blocked = any(suspect.blocks for suspect in results.load_suspects(connection, [name])[name])
    if not (is_blocked or evidence.overrides.is_retired):
        inventory = evidence.inventory or report.inventory  # only root can read serial numbers
        members.add_report(connection, report, measured_subjects(report), inventory, now)
    after = _count_for_coverage(replace(before, evidence=evidence), report, wall_time)
    nodes.save(connection, {name: after})


def _count_for_coverage(
    node: nodes.StoredNode, report: Report, wall_time: float
) -> nodes.StoredNode:
    """Note the time of a benchmark, if it covers the node. One from a spool may be days old."""
    if not covers_node(report, node.evidence):
        return node
    ran_at = min(report.time.timestamp(), wall_time) if report.backlog else wall_time
    return replace(node, benchmarked_at=ran_at)


def _build_receipt(
    name: str,
    id: UUID,
    record: NodeRecord,
    verdict: NodeVerdict,
    profile: str | None,
    settings: Settings,
    wall_time: float,
) -> Receipt:
    needs_retest = wants_retest(record.drain_state, record.assessment, settings)
    needs_benchmark = is_due(record.assessment.benchmarked_at, wall_time, settings)
    may_drain = needs_benchmark and is_enforced(BENCHMARK_DRAIN_CHECK, name, settings)
    return Receipt(
        state=verdict.state,
        admit=verdict.admits(),
        reasons=verdict.reasons,
        simulated=verdict.simulated,
        id=id,
        mode=settings.mode_of(name),
        retest=record.is_retest_requested or needs_retest,
        retests_passed=benchmarks_passed(record.drain_state),
        may_drain_for_benchmark=may_drain,
        concerns=list(map(DrainCause.from_problem, record.assessment.causes)),
        drained=record.drain_state.drain is not None,
        reconciles=bool(settings.scheduler),
        scheduler=settings.scheduler,
        profile=profile,
    )
