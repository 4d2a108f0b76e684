"""Carries out an operator's actions on a node, logs each, and says what it did."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlalchemy import Connection

from preflight.model.operator_overrides import MAX_BLOCKS, MAX_SILENCES, Block, Overrides, Silence
from preflight.model.problems import Problem
from preflight.model.questions.common import QuestionError
from preflight.model.units import format_duration
from preflight.policy.drain_state import DrainState
from preflight.policy.node_evidence import (
    Evidence,
    accept_missing_parts,
    force_release,
    release,
    removed_parts,
)
from preflight.policy.problem_merging import merge_by_part
from preflight.policy.problems import Assessment
from preflight.policy.recovery import is_benchmark
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_status
from preflight_server.store import audit, node_status, nodes, part_history
from preflight_server.store.cohorts import members

REPEAT_SECONDS = 60
MAX_NAMED_CAUSES = 4


class Outcome(NamedTuple):
    """What an action did. The message names no node, so that a command can fold equal ones."""

    message: str
    has_effect: bool = True


@dataclass
class _NodeEdit:
    """The loaded records of a node, which an action changes before they are saved."""

    connection: Connection
    before: Assessment
    after: Assessment  # once the action has been saved
    evidence: Evidence
    drain_state: DrainState
    action: str | None  # for the audit log; None if nothing is logged

    def set_overrides(self, overrides: Overrides) -> None:
        """Replace the operator overrides in the evidence."""
        self.evidence = self.evidence.with_changes(overrides=overrides)


@dataclass(frozen=True)
class OperatorActions:
    """The actions of one operator (`actor`) on one node (`name`)."""

    fleet: Fleet
    name: str
    actor: str

    def named(self, person: str | None) -> "OperatorActions":
        """Return a copy that logs its actions under this person's name as well as the token."""
        return replace(self, actor=audit.format_actor(person, self.actor))

    def block(self, block: Block) -> Outcome:
        """Block or retire the node until it is released."""
        with self._editing(str(block)) as node:
            node.set_overrides(node.evidence.overrides.with_block(block))
            if len(node.evidence.overrides.blocks) > MAX_BLOCKS:
                raise QuestionError(f"name: a node can have at most {MAX_BLOCKS} blocks")
            node.drain_state = node.drain_state.with_changes(is_released=False)
            if block.is_retirement:
                members.retire(node.connection, self.name)
        return Outcome(f"{'retired' if block.is_retirement else 'blocked'} until it is released")

    def release(self, reason: str, force: bool = False) -> Outcome:
        """Let the node return once its failed tests pass, or with `force`, at once."""
        action = "released by force, untested" if force else "released"
        with self._editing(action, reason) as node:
            # Force also clears a part that is slow, but not yet blocked.
            is_needed = node.drain_state.drain or any(
                problem.severity == "blocked" or problem.silence or (force and problem.tests)
                for problem in node.before.problems
            )
            if not is_needed:
                node.action = "found nothing to release"
            node.evidence = force_release(node.evidence) if force else release(node.evidence)
            node.drain_state = node.drain_state.released()
            faults = (fault for fault in node.before.faults if fault.code != "fabric")
            if any(is_benchmark(fault.check) or fault.wants_retest for fault in faults):
                node.set_overrides(node.evidence.overrides.with_changes(wants_retest=True))
            if force:
                state = node.drain_state.with_changes(failures={})
                node.drain_state = state.with_drain(required=(), benchmark_before_restart=None)
                members.clear_suspects(node.connection, self.name)
        if not is_needed:
            return Outcome("nothing to release, since it has no block, fault or drain", False)
        if not (causes := _name_causes(node.after.faults)):
            return Outcome(action)
        if force:
            return Outcome(f"released, but {causes} still fails, and blocks it")
        return Outcome(f"the release is recorded, and waits for {causes} to clear")

    def rebaseline(self, reason: str, force: bool = False) -> Outcome:
        """Accept the present speeds as normal, and with `force`, the loss of missing parts."""
        action = "rebaselined, accepting any missing parts" if force else "rebaselined"
        with self._editing(action, reason) as node:
            members.rebaseline(node.connection, self.name)
            if force:
                before, node.evidence = node.evidence, accept_missing_parts(node.evidence)
                removed = removed_parts(before, node.evidence)
                members.remove_devices(node.connection, self.name, removed)
        return _describe_rebaseline(node.before, node.after)

    def retest(self) -> Outcome:
        """Request a benchmark for when the node is next idle."""
        with self._editing("asked for a retest") as node:
            node.set_overrides(node.evidence.overrides.with_changes(wants_retest=True))
        if node.after.is_silent:
            return Outcome("a retest is recorded, but cannot run until its agent reports", False)
        if not node.after.can_benchmark:
            return Outcome("a retest is recorded, but its agent runs no benchmarks", False)
        return Outcome("it will be benchmarked when it is next idle")

    def silence(self, silence: Silence) -> Outcome:
        """Add a silence, replacing any of the same check."""
        with self._editing(f"{silence.check} {silence}", silence.reason) as node:
            others = node.evidence.overrides.without_silence(silence.check)
            if len(others.silences) >= MAX_SILENCES:
                raise QuestionError(f"check: a node can have at most {MAX_SILENCES} silences")
            node.set_overrides(others.with_changes(silences=(*others.silences, silence)))
        return _describe_silence(silence, node)

    def lift_silence(self, check: str | None) -> Outcome:
        """End the silence of one check or pattern, or with None, all of them."""
        with self._editing(f"lifted the silence of {check or 'every check'}") as node:
            active = node.evidence.overrides.at(self.fleet.clock()).silences
            lifted = [silence.check for silence in active if check in (None, silence.check)]
            node.set_overrides(node.evidence.overrides.without_silence(check))
            node.action = node.action if lifted else None
        if lifted:
            return Outcome(f"the silence of {', '.join(lifted)} is lifted")
        others = ", ".join(silence.check for silence in active) or "none"
        return Outcome(f"it has no such silence to lift; it has {others}", False)

    def set_maintenance(self, seconds: float) -> None:
        """Start a maintenance window, in which the node is not drained. 0 seconds ends it."""
        until = self.fleet.clock() + seconds if seconds else 0
        started = f"in maintenance for {format_duration(seconds)}"
        with self._editing(started if seconds else "maintenance ended") as node:
            node.drain_state = node.drain_state.with_changes(maintenance_until=until)

    @contextmanager
    def _editing(self, action: str, reason: str = "") -> Iterator[_NodeEdit]:
        """Yield the node's records, then save them, log the action and update the node's status.

        An action that is sent twice, as by a double click or a retry, is logged once.
        """
        name, now = self.name, self.fleet.clock()
        with self.fleet.database.write() as connection:
            stored = nodes.load(connection, [name])[name]
            record = node_status.load(connection, [name])[name]
            before = record.assessment
            edit = _NodeEdit(
                connection, before, before, stored.evidence, record.drain_state, action
            )
            yield edit
            message = ": ".join(filter(None, (edit.action, reason)))
            evidence = part_history.sync_latched_faults(connection, stored.evidence, edit.evidence)
            nodes.save(connection, {name: replace(stored, evidence=evidence)})
            node_status.save(connection, name, record.with_changes(drain_state=edit.drain_state))
            is_repeat = evidence == stored.evidence and audit.is_repeat(
                connection, now - REPEAT_SECONDS, name, message, self.actor
            )
            if edit.action and not is_repeat:
                audit.append(connection, now, "operator", name, message, self.actor)
            update_status(connection, [name], self.fleet.settings, now)
            edit.after = node_status.load(connection, [name])[name].assessment


def _describe_rebaseline(before: Assessment, after: Assessment) -> Outcome:
    """Describe a rebaseline, which ends no block against peers or a floor."""
    is_unmeasured = before.benchmarked_at is None and before.problems == after.problems
    clauses = ["it has no baseline to reset" if is_unmeasured else "its baselines are reset"]
    if slow := [problem for problem in after.faults if problem.metric]:
        clauses.append(f"{_name_causes(slow)} is still slow against its peers or a floor")
    if any(problem.code == "missing" for problem in after.problems):
        clauses.append("its missing parts are accepted only by force")
    return Outcome("; ".join(clauses), not is_unmeasured)


def _describe_silence(silence: Silence, node: _NodeEdit) -> Outcome:
    """Describe a silence, and what still keeps jobs off the node."""
    after = node.after
    failures = (p for p in node.before.problems if p.silence or p.drain not in (None, "operator"))
    has_effect = any(problem.matches(silence.check) for problem in failures)
    clauses = [f"{silence.check} is {silence}"]
    if not has_effect:
        clauses.append("that changes nothing for now, since no such failure blocks it")
    if after.faults:
        clauses.append(f"it is still blocked by {_name_causes(after.faults)}")
    if any(problem.drain == "operator" for problem in after.problems):
        clauses.append("only a release lifts an operator's block")
    elif node.drain_state.drain and has_effect and not after.faults:
        clauses.append("a release ends its drain")
    return Outcome("; ".join(clauses), has_effect)


def _name_causes(problems: Sequence[Problem]) -> str:
    causes = list(dict.fromkeys(problem.cause for problem in merge_by_part(problems)))
    more = f" and {len(causes) - MAX_NAMED_CAUSES} more" if causes[MAX_NAMED_CAUSES:] else ""
    return ", ".join(causes[:MAX_NAMED_CAUSES]) + more
