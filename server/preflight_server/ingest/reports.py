"""Takes reports in. However many nodes send one, that is a fixed number of statements."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from preflight.model.api import Concern, Receipt
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.benchmark_hangs import confirm_by_peers
from preflight.policy.evidence import absorb, removed
from preflight.policy.recovery import benchmarks_passed, tests_passed_in, wants_retest
from preflight_server.ingest.node_status import review_loaded
from preflight_server.store import jobs, nodes, part_history, uptime
from preflight_server.store import reports as history
from preflight_server.store.cohorts import members
from preflight_server.store.profiles import Directory
from preflight_server.store.reports import Draft


class ReusedIdError(Exception):
    """An id already belongs to another node's report, or to another fabric run."""


class Taken(NamedTuple):
    receipt: Receipt
    is_new: bool


class Context(NamedTuple):
    settings: Settings
    profiles: Directory
    wall_time: float
    give_way: Callable[[], None]


def take_in(
    connection: Connection, drafts: Sequence[Draft], context: Context
) -> list[Taken | ReusedIdError]:
    """An outcome for each. A node's reports are applied in the order given."""
    rounds, counts = defaultdict(list), Counter[str]()
    for index, draft in enumerate(drafts):
        rounds[counts[draft.report.node]].append(index)
        counts[draft.report.node] += 1
    outcomes: dict[int, Taken | ReusedIdError] = {}
    for indices in rounds.values():
        taken = _take_one_of_each(connection, [drafts[index] for index in indices], context)
        outcomes.update(zip(indices, taken, strict=True))
    return [outcomes[index] for index in range(len(drafts))]


def _take_one_of_each(
    connection: Connection, drafts: Sequence[Draft], context: Context
) -> list[Taken | ReusedIdError]:
    settings, profiles, wall_time, give_way = context
    now, reports = uptime.seconds_up(connection, wall_time), [draft.report for draft in drafts]
    senders, new = history.senders(connection, [report.id for report in reports]), {}
    for draft in drafts:
        if draft.report.id not in senders:
            senders[draft.report.id], new[draft.report.node] = draft.report.node, draft
    if new:
        history.append(connection, list(new.values()), wall_time, now)

    give_way()
    stored, passed = nodes.load(connection, [report.node for report in reports]), {}
    for name, draft in new.items():
        give_way()
        if not stored[name].evidence.is_history_only(draft.report):
            outcome = _apply(connection, stored[name], draft.report, settings, wall_time, now)
            stored[name], passed[name] = outcome
    nodes.save(connection, {name: stored[name] for name in passed})
    give_way()
    reviewed = review_loaded(connection, stored, passed, settings, wall_time, now)
    give_way()

    def outcome_of(report: Report) -> Taken | ReusedIdError:
        if senders[report.id] != report.node:
            return ReusedIdError("id: already used by another node's report")
        record, stored_verdict, heard_at, _ = reviewed[report.node]
        verdict = stored_verdict.at(now, heard_at, settings.silent_after)
        is_asked = stored[report.node].evidence.overrides.wants_retest
        receipt = Receipt(
            state=verdict.state,
            admit=verdict.admits(),
            reasons=verdict.reasons,
            simulated=verdict.simulated,
            id=report.id,
            mode=settings.mode,
            retest=is_asked or wants_retest(record.drain_state, record.assessment, settings),
            retests_passed=benchmarks_passed(record.drain_state),
            concerns=list(map(Concern.of, record.assessment.causes)),
            drained=record.drain_state.drain is not None,
            reconciles=settings.slurm,
            profile=profiles.digest_for(connection, report.node),
        )
        return Taken(receipt, report.node in new)

    return [outcome_of(report) for report in reports]


def _apply(
    connection: Connection,
    before: nodes.StoredNode,
    report: Report,
    settings: Settings,
    wall_time: float,
    now: float,
) -> tuple[nodes.StoredNode, Collection[str]]:
    """The node after the report, and the tests that it has passed."""
    evidence, news = absorb(before.evidence, report, now, settings.silent_after)
    evidence = part_history.carry(connection, before.evidence, evidence)
    if any(each.is_in_doubt and check in news for check, each in evidence.attempts.items()):
        peers = nodes.attempts_of_peers(connection, report.node, evidence)
        evidence = evidence.but(attempts=confirm_by_peers(evidence.attempts, peers))
    if evidence.overrides.is_retired:  # it is nobody's peer
        news = set()
    # Only a node that is labelled as simulated has made-up figures on file.
    if before.evidence.simulated and not evidence.simulated:
        members.forget_simulated(connection, report.node)
    members.remove_devices(connection, report.node, removed(before.evidence, evidence))
    is_whole = report.inventory and report.inventory.model_fields_set >= {"gpus", "nics"}
    members.record(connection, report, news, (report if is_whole else evidence).inventory, now)
    if report.jobs:
        jobs.append(connection, report.node, report.jobs, wall_time, now)
    is_heard = evidence.heard_at != before.evidence.heard_at
    after = nodes.StoredNode(evidence, wall_time if is_heard else before.last_report_at)
    return after, tests_passed_in(report, news)
