"""Grants benchmark slots. On Kubernetes, it drains the node first."""

import threading
import time

from sqlalchemy import Connection

from preflight.model.api import BenchmarkSlot
from preflight.policy.benchmark_slots import BUSY, NO_SLOT, SlotRequest, decide_slot
from preflight.policy.drain_state import SchedulerNode
from preflight.policy.drains import DrainDecision
from preflight.scheduler.protocol import Scheduler, SchedulerError
from preflight_server.draining.decisions import drain_transaction, load_budget
from preflight_server.draining.reconciler import load_scheduler_error
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import benchmark_slots, node_status, uptime_clock

SCHEDULER_SECONDS = 5  # for one call. An agent waits 15 s for its answer
SETTLE_SECONDS = 2  # for the scheduler to see the drain, and to bind any job that it had placed
RENEW_SECONDS = 5  # how soon a benchmark stops for a job that ignores the drain
MAX_NEW_REQUESTS = 8  # at once, so that a slow scheduler cannot take all the server's threads


class BenchmarkSlots:
    """Lets at most `max_benchmarks` nodes benchmark at once."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def request(self, request: SlotRequest) -> BenchmarkSlot:
        """Grant or renew a slot, or say why not."""
        with self._fleet.database.read() as connection:  # a refusal must delay no report
            if not self._has_room(connection, request.name):
                return _refuse(NO_SLOT)
        with self._fleet.database.write() as connection:
            is_granted = self._acquire(connection, request)
        return BenchmarkSlot(granted=True) if is_granted else _refuse(NO_SLOT)

    def release(self, name: str) -> None:
        """Free a node's slot. The reconciler then ends any drain that was made for it."""
        with self._fleet.database.write() as connection:
            benchmark_slots.release(connection, name)
            record = node_status.load(connection, [name])[name]
            if record.drain_state.benchmark_until:
                state = record.drain_state.with_changes(benchmark_until=0)
                node_status.save(connection, name, record.with_changes(drain_state=state))

    def _has_room(self, connection: Connection, name: str) -> bool:
        limit = self._fleet.settings.max_benchmarks
        return benchmark_slots.has_room(connection, name, self._uptime(connection), limit)

    def _acquire(self, connection: Connection, request: SlotRequest) -> bool:
        now, limit = self._uptime(connection), self._fleet.settings.max_benchmarks
        return benchmark_slots.acquire(connection, request.name, now, request.seconds, limit)

    def _uptime(self, connection: Connection) -> float:
        return uptime_clock.seconds_up(connection, self._fleet.clock())


class DrainingSlots(BenchmarkSlots):
    """Grants a slot only once the node is drained, and is still idle after that."""

    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        super().__init__(fleet)
        self._scheduler, self._new_requests = scheduler, threading.Semaphore(MAX_NEW_REQUESTS)

    def request(self, request: SlotRequest) -> BenchmarkSlot:
        with self._fleet.database.read() as connection:
            now = self._uptime(connection)
            is_renewal = benchmark_slots.has_slot(connection, request.name, now)
            error = load_scheduler_error(self._fleet, connection)
            if isinstance(why_not := error or self._decide(connection, request, None), str):
                return _refuse(why_not)
        if not (is_renewal or self._new_requests.acquire(blocking=False)):
            return _refuse("the server is busy with other nodes' requests")
        try:
            return self._drain_and_grant(request, is_renewal)
        except SchedulerError as failure:
            with self._fleet.database.write() as connection:
                # The drain stays on record, since a patch that timed out may still be applied.
                benchmark_slots.release(connection, request.name)
            return _refuse(str(failure))
        finally:
            if not is_renewal:
                self._new_requests.release()

    def _drain_and_grant(self, request: SlotRequest, is_renewal: bool) -> BenchmarkSlot:
        name, node = request.name, self._read(request.name)
        if isinstance(decision := self._store_decision(request, node), str):
            return _refuse(decision)
        if decision.order == "drain":
            self._scheduler.drain([name], decision.reason)
        if request.is_waiting:
            return _refuse("the node is drained, and will benchmark when its job ends")
        if not (is_renewal and node.is_drained):
            time.sleep(SETTLE_SECONDS)
            node = self._read(name)
        if node.is_busy or not node.is_ours:
            self.release(name)
            return _refuse(BUSY if node.is_busy else node.description or "its drain was removed")
        return BenchmarkSlot(granted=True, renew_after=RENEW_SECONDS)

    def _store_decision(self, request: SlotRequest, node: SchedulerNode) -> DrainDecision | str:
        """Store the drain before the scheduler is told, and take the slot if it is for now."""
        name, settings = request.name, self._fleet.settings
        with self._fleet.database.read() as connection:  # most refusals need no write
            if isinstance(why_not := self._decide(connection, request, node), str):
                return why_not
        with (
            self._fleet.database.write() as connection,
            drain_transaction(connection, settings, self._fleet.clock()) as drains,
        ):
            if not isinstance(decision := self._decide(connection, request, node), str):
                record = node_status.load(connection, [name])[name]
                drains.save(name, record, decision.state, decision.log)
                drains.budget = decision.budget or drains.budget
                if not request.is_waiting:
                    self._acquire(connection, request)
        return decision

    def _decide(
        self, connection: Connection, request: SlotRequest, node: SchedulerNode | None
    ) -> DrainDecision | str:
        name, settings, wall_time = request.name, self._fleet.settings, self._fleet.clock()
        if not (request.is_waiting or self._has_room(connection, name)):
            return NO_SLOT
        if (record := node_status.load_known(connection, [name]).get(name)) is None:
            return "the scheduler has no node of this name"
        budget, state = load_budget(connection, settings, wall_time), record.drain_state
        return decide_slot(request, record.assessment, state, node, budget, settings, wall_time)

    def _read(self, name: str) -> SchedulerNode:
        return self._scheduler.nodes([name])[name]


def _refuse(why_not: str) -> BenchmarkSlot:
    return BenchmarkSlot(granted=False, why_not=why_not)
