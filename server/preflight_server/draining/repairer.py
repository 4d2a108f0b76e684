"""Carries out repairs: reboots through the scheduler if it can, the rest by the site's command."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from preflight.machine.commands import CommandRunner
from preflight.machine.missing_readings import Gap
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.problems import Problem
from preflight.model.repairs import RepairAttempt
from preflight.model.settings import Settings
from preflight.policy.drain_state import DrainState, SchedulerNode
from preflight.policy.repairs import (
    RepairContext,
    RepairDecision,
    decide_repair,
    fault_to_repair,
    reboot_reason,
    record_order,
)
from preflight.scheduler.protocol import Rebooter, Scheduler, SchedulerError
from preflight_server.draining.decisions import drain_transaction, is_budget_tripped
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import node_status, snapshots, uptime_clock
from preflight_server.store.node_status import NodeRecord

READ_SECONDS = 10  # how soon the end of a node's last job is noticed


class _Order(NamedTuple):
    """An attempt that is stored, and is yet to be carried out."""

    node: str
    attempt: RepairAttempt
    fault: Problem
    simulated: bool


def check_repair_settings(settings: Settings) -> None:
    """Raise an error if the settings ask for a repair that the server could not carry out."""
    if settings.repair and not settings.scheduler:
        raise PreflightError(
            "`repair` needs `slurm = true` or `kubernetes = true`, since only a drained node is "
            "repaired"
        )
    if (actions := settings.command_actions) and not settings.repair_command:
        raise PreflightError(f"set `repair_command`, or take '{min(actions)}' out of `repair`")


class Repairer:
    """Starts and follows the repairs of drained nodes.

    `load_evidence` returns a node's evidence file. `may_act` is asked before each order.
    """

    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        load_evidence: Callable[[Fleet, str], bytes | None],
        may_act: Callable[[], bool] = lambda: True,
    ) -> None:
        self._fleet, self._scheduler = fleet, scheduler
        self._load_evidence, self._may_act = load_evidence, may_act
        self._commands = CommandRunner()
        self._is_needed = True  # with `repair` unset, until any earlier attempts have ended
        self._last_read: tuple[Mapping[str, DrainState], float] = {}, 0  # of what, and when

    def repair(self) -> bool:
        """Decide on each faulty node, give at most one order, and return whether there was one.

        Each order therefore follows a fresh reading of its node.
        """
        if not self._is_needed:
            return False
        with self._fleet.database.read() as connection:
            decisions = list(self._decide(connection, {}))
        has_changes = any(d.state != record.drain_state for _, record, d in decisions)
        has_attempts = any(record.drain_state.active_repair for _, record, _ in decisions)
        self._is_needed = bool(self._fleet.settings.repair) or has_attempts or has_changes
        nodes = self._read_nodes({name: d.state for name, _, d in decisions if d.needs_node})
        if not (has_changes or nodes) or not self._may_act():
            return False
        if order := self._store_decisions(nodes):
            self._carry_out(order)
        return order is not None

    def _read_nodes(self, waiting: Mapping[str, DrainState]) -> Mapping[str, SchedulerNode]:
        """Read these nodes from the scheduler, unless nothing has changed since a recent read."""
        (last_waiting, last_time), wall_time = self._last_read, self._fleet.clock()
        if waiting == last_waiting and abs(wall_time - last_time) < READ_SECONDS:
            return {}
        self._last_read = waiting, wall_time
        nodes = self._scheduler.nodes(waiting) if waiting else {}
        return {
            name: replace(node, is_idle=node.is_idle and not self._scheduler.has_jobs(name))
            for name, node in nodes.items()
        }

    def _decide(
        self, connection: Connection, nodes: Mapping[str, SchedulerNode]
    ) -> Iterator[tuple[str, NodeRecord, RepairDecision]]:
        """Yield a decision for each open node, the one that has been drained longest first."""
        records, context = node_status.load_open(connection), self._load_context(connection)
        in_repair = sum(record.drain_state.is_in_repair for record in records.values())
        for name, record in sorted(records.items(), key=lambda item: _drained_since(item[1])):
            assessment, state = record.assessment, record.drain_state
            fault = state.drain and fault_to_repair(assessment, context.settings)
            has_evidence = bool(
                fault and snapshots.has_snapshot(connection, name, assessment.boot_id, fault.check)
            )
            context = context._replace(in_repair=in_repair, has_evidence=has_evidence)
            yield name, record, decide_repair(assessment, state, nodes.get(name), context)

    def _load_context(self, connection: Connection) -> RepairContext:
        wall_time = self._fleet.clock()
        return RepairContext(
            self._fleet.settings,
            wall_time,
            uptime_clock.seconds_up(connection, wall_time),
            is_budget_tripped=is_budget_tripped(connection),
        )

    def _store_decisions(self, nodes: Mapping[str, SchedulerNode]) -> _Order | None:
        """Store decisions up to the first order. It is stored first, so that a crash counts it."""
        settings = self._fleet.settings
        with (
            self._fleet.database.write() as connection,
            drain_transaction(connection, settings, self._fleet.clock()) as drains,
        ):
            for name, record, decision in self._decide(connection, nodes):
                drains.save(name, record, decision.state, decision.log)
                if decision.order and (fault := fault_to_repair(record.assessment, settings)):
                    return _Order(name, decision.order, fault, record.assessment.simulated)
        return None

    def _carry_out(self, order: _Order) -> None:
        """Give an order, and record whether it was accepted."""
        name, attempt, error = order.node, order.attempt, None
        try:
            if attempt.action == "reboot" and isinstance(self._scheduler, Rebooter):
                self._scheduler.reboot(name, reboot_reason(attempt, order.fault))
            else:
                self._run_command(order)
        except (PreflightError, OSError) as failure:
            if isinstance(failure, SchedulerError) and failure.is_unavailable:
                return  # the next reading shows whether it has arrived
            error = clip(str(failure))
        with self._fleet.database.write() as connection:
            context = self._load_context(connection)
            record = node_status.load(connection, [name])[name]
            decision = record_order(record.assessment, record.drain_state, attempt, error, context)
            with drain_transaction(connection, context.settings, context.now) as drains:
                drains.save(name, record, decision.state, decision.log)

    def _run_command(self, order: _Order) -> None:
        """Run the site's command, and raise an error unless it succeeds in time."""
        settings, attempt = self._fleet.settings, order.attempt
        assert settings.repair_command
        with tempfile.TemporaryDirectory(prefix="preflight-repair-") as folder:
            request_file, evidence_file = Path(folder, "request.json"), None
            if evidence := self._load_evidence(self._fleet, order.node):
                evidence_file = Path(folder, "evidence.tar.gz")
                evidence_file.write_bytes(evidence)
            request = {
                "id": attempt.id,
                "node": order.node,
                "action": attempt.action,
                "part": order.fault.part and order.fault.part.model_dump(mode="json"),
                "problem": order.fault.model_dump(mode="json"),
                "evidence": evidence_file and str(evidence_file),
                "simulated": order.simulated,
            }
            request_file.write_text(json.dumps(request))
            command = [*settings.repair_command, attempt.action, order.node, str(request_file)]
            timeout = settings.repair_command_timeout
            output = self._commands.run(f"repair_command {attempt.id}", command, timeout)
        if isinstance(output, Gap):
            raise PreflightError(f"the site's command did not run: {output}")
        if output.hung:
            raise PreflightError(f"the site's command was killed after {timeout:g} s")
        if output.code:
            raise PreflightError(f"the site's command failed: {output.complaint}")


def _drained_since(record: NodeRecord) -> float:
    return record.drain_state.drain.since if record.drain_state.drain else 0
