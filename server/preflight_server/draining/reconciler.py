"""Drains and undrains nodes in the scheduler, so that it matches the server's decisions."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from sqlalchemy import Connection

from preflight.model.base_record import NODE_NAME, Record
from preflight.policy.drain_state import SchedulerNode
from preflight.policy.drains import NodeInScheduler, decide, end_drain
from preflight.scheduler.protocol import Scheduler, SchedulerError
from preflight_server.draining.decisions import drain_transaction, load_budget
from preflight_server.ingest.server_context import Fleet
from preflight_server.ingest.status_updates import update_status
from preflight_server.store import audit, node_status, nodes, singletons
from preflight_server.store.node_status import NodeRecord

READ_SECONDS = 30  # how soon a boot, or an administrator's change, is noticed
RETRY_SECONDS = 5
# Slurm has no compare-and-set for a drain reason, so orders must follow a fresh reading.
CALLS_PER_READ = 10
SCHEDULER_CONTACT_KEY = "slurm"

log = logging.getLogger(__name__)


class SchedulerContact(Record):
    """The time and any error of the last attempt to reach the scheduler."""

    time: float = 0
    trouble: str | None = None

    def is_working(self, wall_time: float) -> bool:
        """Return whether the last attempt was recent and succeeded."""
        return self.trouble is None and wall_time - self.time < 3 * READ_SECONDS


class Reconciler:
    """Reads the scheduler's nodes, decides on each, and drains or undrains them.

    `may_act` is asked before each order, so that only one server process gives any.
    """

    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, may_act: Callable[[], bool] = lambda: True
    ) -> None:
        self._fleet, self._scheduler, self._may_act = fleet, scheduler, may_act
        self._snapshot: dict[str, SchedulerNode] | None = None
        self._next_read_at = float("-inf")

    def reconcile(self) -> None:
        """Read the scheduler, decide on each node, and send the orders.

        Nothing is read while the last reading is fresh and no decision based on it would change.
        """
        wall_time = self._fleet.clock()
        is_due = not 0 < self._next_read_at - wall_time <= READ_SECONDS
        if not (is_due or self._would_change(wall_time)):
            return
        try:
            self._snapshot, self._next_read_at = None, wall_time + RETRY_SECONDS
            snapshot = self._scheduler.nodes()
            has_acted = not self._may_act() or self._send_orders(self._decide(snapshot))
        except SchedulerError as error:
            self._record_contact(str(error))
        else:
            self._snapshot = snapshot
            self._next_read_at = wall_time + (0 if has_acted else READ_SECONDS)
            self._record_contact(None)

    def _would_change(self, wall_time: float) -> bool:
        """Return whether any decision based on the last reading would change anything."""
        if (snapshot := self._snapshot) is None:
            return False
        settings = self._fleet.settings
        with self._fleet.database.read() as connection:
            budget = load_budget(connection, settings, wall_time)
            records = self._load_candidates(connection, snapshot, wall_time)
        for name, record in records.items():
            state = record.drain_state
            node: NodeInScheduler = snapshot.get(name) or "absent"
            decision = decide(name, record.assessment, state, node, budget, settings, wall_time)
            if decision.order or decision.state != state:
                return True
        return False

    def _decide(self, snapshot: Mapping[str, SchedulerNode]) -> dict[str | None, list[str]]:
        """Return the nodes to drain, by reason, and under None those to undrain.

        A drain is stored before the scheduler is told, so that a crash cannot bypass the budget.
        """
        orders, settings, wall_time = defaultdict(list), self._fleet.settings, self._fleet.clock()
        with self._fleet.database.write() as connection:
            names = [name for name in snapshot if re.fullmatch(NODE_NAME, name)]
            update_status(connection, nodes.set_in_slurm(connection, names), settings, wall_time)
            taken = [node.name for node in snapshot.values() if node.is_someone_elses]
            records = self._load_candidates(connection, snapshot, wall_time)
            records |= node_status.load_drained_by_others(connection)
            records |= node_status.load_known(connection, taken)
            with drain_transaction(connection, settings, wall_time) as drains:
                for name in sorted(records, key=lambda name: (_faulty_since(records[name]), name)):
                    decision = drains.decide(name, records[name], snapshot.get(name) or "absent")
                    if decision.order:
                        orders[decision.reason if decision.order == "drain" else None].append(name)
        return orders

    def _send_orders(self, orders: Mapping[str | None, list[str]]) -> bool:
        """Send the orders, and return whether there were any. One that fails stops no other."""
        errors = []
        for reason, names in list(orders.items())[:CALLS_PER_READ]:
            if not self._may_act():
                break
            try:
                if reason is None:
                    self._scheduler.undrain(names)
                    self._record_undrained(names)
                else:
                    self._scheduler.drain(names, reason)
            except SchedulerError as error:
                errors.append(error)
                if error.is_timeout:
                    break
        if errors:
            raise errors[0]
        return bool(orders)

    def _record_undrained(self, names: list[str]) -> None:
        settings, wall_time = self._fleet.settings, self._fleet.clock()
        with (
            self._fleet.database.write() as connection,
            drain_transaction(connection, settings, wall_time) as drains,
        ):
            for name, record in node_status.load(connection, names).items():
                if drain := record.drain_state.drain:
                    state = end_drain(record.drain_state, settings, wall_time)
                    message = f"undrained; the drain reason was {drain.reason}"
                    drains.save(name, record, state, [drain.log_entry("returned", message)])

    def _load_candidates(
        self, connection: Connection, snapshot: Mapping[str, SchedulerNode], wall_time: float
    ) -> dict[str, NodeRecord]:
        """Load the nodes that are open, drained by us, or booted within `boot_grace`."""
        since = wall_time - self._fleet.settings.boot_grace
        names = [n.name for n in snapshot.values() if n.is_ours or (n.boot_time or since) > since]
        return node_status.load_open(connection) | node_status.load_known(connection, names)

    def _record_contact(self, error: str | None) -> None:
        """Store the outcome of an attempt, and raise an alert when it starts or stops failing."""
        wall_time = self._fleet.clock()
        with self._fleet.database.write() as connection:
            before = singletons.load(connection, SCHEDULER_CONTACT_KEY, SchedulerContact)
            contact = SchedulerContact(time=wall_time, trouble=error)
            singletons.save(connection, SCHEDULER_CONTACT_KEY, contact)
            if bool(error) != bool(before.trouble):
                message = "Slurm can be reached again"
                if error:
                    message = f"Nodes cannot be drained or returned to service: {error}"
                log.warning("%s", message)
                audit.append(connection, wall_time, "alert", None, message)


def _faulty_since(record: NodeRecord) -> float:
    """Return when the node's oldest fault began. Older faults get the budget first."""
    failing = (failure for failure in record.drain_state.failures.values() if failure.is_failing)
    return min((failure.times[-1] for failure in failing), default=float("inf"))
