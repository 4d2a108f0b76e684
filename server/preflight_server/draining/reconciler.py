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
from preflight_server.store import audit, node_status, nodes, singletons, topology
from preflight_server.store.node_status import NodeRecord

READ_SECONDS = 30  # how soon a boot, or an administrator's change, is noticed
RETRY_SECONDS = 5
# Slurm has no compare-and-set for a drain reason, so orders must follow a fresh reading.
CALLS_PER_READ = 10
MAX_NAMED_NODES = 32  # Kubernetes takes two calls for each
SCHEDULER_CONTACT_KEY = "slurm"

Nodes = dict[str, SchedulerNode]
Orders = dict[str | None, list[str]]  # the nodes to drain, by reason, and under None to undrain

log = logging.getLogger(__name__)


class SchedulerContact(Record):
    """The time and any error of the last attempt to reach the scheduler."""

    time: float = 0
    trouble: str | None = None


def load_scheduler_error(fleet: Fleet, connection: Connection) -> str | None:
    """Return why the server cannot drain nodes just now, if it is meant to."""
    if not fleet.settings.scheduler:
        return None
    contact = singletons.load(connection, SCHEDULER_CONTACT_KEY, SchedulerContact)
    if contact.trouble is None and fleet.clock() - contact.time < 3 * READ_SECONDS:
        return None
    return contact.trouble or "the server has not read the scheduler's nodes recently"


class Reconciler:
    """Reads the scheduler's nodes, decides on each, and drains or undrains them.

    `may_act` is asked before each order, so that only one server process gives any.
    """

    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, may_act: Callable[[], bool] = lambda: True
    ) -> None:
        self._fleet, self._scheduler, self._may_act = fleet, scheduler, may_act
        self._snapshot: Nodes | None = None
        self._next_read_at = float("-inf")

    def reconcile(self) -> None:
        """Read the scheduler, decide on the nodes that were read, and send the orders.

        Between two readings of all nodes, it reads only those whose decision would change.
        """
        wall_time = self._fleet.clock()
        is_due = not 0 < self._next_read_at - wall_time <= READ_SECONDS
        names = [] if is_due else self._find_changing(wall_time)
        if not (is_due or names):
            return
        snapshot, next_read_at = self._snapshot or {}, self._next_read_at
        try:
            self._snapshot, self._next_read_at = None, wall_time + RETRY_SECONDS
            if fresh := self._read_again(names, snapshot):
                snapshot |= fresh
            else:
                snapshot, next_read_at = self._scheduler.nodes(), wall_time + READ_SECONDS
            if self._may_act():
                self._send_orders(self._decide_some(fresh) if fresh else self._decide_all(snapshot))
        except SchedulerError as error:
            self._record_contact(str(error))
        else:
            self._snapshot, self._next_read_at = snapshot, next_read_at
            self._record_contact(None)

    def _find_changing(self, wall_time: float) -> list[str]:
        """Return the nodes for which a decision on the last reading would change anything."""
        if (snapshot := self._snapshot) is None:
            return []
        settings, names = self._fleet.settings, []
        with self._fleet.database.read() as connection:
            budget = load_budget(connection, settings, wall_time)
            records = self._load_candidates(connection, snapshot, wall_time)
        for name, record in records.items():
            state = record.drain_state
            node: NodeInScheduler = snapshot.get(name) or "absent"
            decision = decide(name, record.assessment, state, node, budget, settings, wall_time)
            if decision.order or decision.state != state:
                names.append(name)
        return names

    def _read_again(self, names: list[str], snapshot: Nodes) -> Nodes:
        """Read a few known nodes by name. Return none if it takes a reading of all to be sure."""
        if not (0 < len(names) <= MAX_NAMED_NODES and snapshot.keys() >= set(names)):
            return {}
        try:
            fresh = self._scheduler.nodes(names)
        except SchedulerError as error:
            if error.is_unavailable:
                raise
            return {}  # one of them may have been deleted
        return fresh if fresh.keys() == set(names) else {}

    def _decide_some(self, fresh: Nodes) -> Orders:
        with self._fleet.database.write() as connection:
            return self._decide(connection, node_status.load_known(connection, fresh), fresh)

    def _decide_all(self, snapshot: Nodes) -> Orders:
        """Record which nodes the scheduler has, and decide on any that may need it."""
        settings, wall_time = self._fleet.settings, self._fleet.clock()
        with self._fleet.database.write() as connection:
            names = [name for name in snapshot if re.fullmatch(NODE_NAME, name)]
            update_status(
                connection, nodes.set_in_scheduler(connection, names), settings, wall_time
            )
            switches = {n.name: list(n.switches) for n in snapshot.values() if n.switches}
            topology.save_from_scheduler(connection, switches)
            taken = [node.name for node in snapshot.values() if node.is_someone_elses]
            records = self._load_candidates(connection, snapshot, wall_time)
            records |= node_status.load_drained_by_others(connection)
            records |= node_status.load_known(connection, taken)
            return self._decide(connection, records, snapshot)

    def _decide(
        self, connection: Connection, records: Mapping[str, NodeRecord], fresh: Nodes
    ) -> Orders:
        """Store a decision for each record, and return the orders.

        A drain is stored before the scheduler is told, so that a crash cannot bypass the budget.
        """
        orders: Orders = defaultdict(list)
        with drain_transaction(connection, self._fleet.settings, self._fleet.clock()) as drains:
            for name in sorted(records, key=lambda name: (_faulty_since(records[name]), name)):
                decision = drains.decide(name, records[name], fresh.get(name) or "absent")
                if decision.order:
                    orders[decision.reason if decision.order == "drain" else None].append(name)
        return orders

    def _send_orders(self, orders: Orders) -> None:
        """Send the orders. One that fails stops no other."""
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
                if error.is_unavailable:
                    break
        if errors:
            raise errors[0]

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
        self, connection: Connection, snapshot: Nodes, wall_time: float
    ) -> dict[str, NodeRecord]:
        """Load the nodes that are open, drained by us, or booted within `boot_grace`."""
        since = wall_time - self._fleet.settings.boot_grace
        names = [
            name
            for name, node in snapshot.items()
            if node.is_ours or node.has_leftover_reason or (node.boot_time or since) > since
        ]
        return node_status.load_open(connection) | node_status.load_known(connection, names)

    def _record_contact(self, error: str | None) -> None:
        """Store the outcome of an attempt, and raise an alert when it starts or stops failing."""
        wall_time = self._fleet.clock()
        with self._fleet.database.write() as connection:
            before = singletons.load(connection, SCHEDULER_CONTACT_KEY, SchedulerContact)
            contact = SchedulerContact(time=wall_time, trouble=error)
            singletons.save(connection, SCHEDULER_CONTACT_KEY, contact)
            if bool(error) != bool(before.trouble):
                message = f"{str(self._fleet.settings.scheduler).title()} can be reached again"
                if error:
                    message = f"Nodes cannot be drained or returned to service: {error}"
                log.warning("%s", message)
                audit.append(connection, wall_time, "alert", None, message)


def _faulty_since(record: NodeRecord) -> float:
    """Return when the node's oldest fault began. Older faults get the budget first."""
    failing = (failure for failure in record.drain_state.failures.values() if failure.is_failing)
    return min((failure.times[-1] for failure in failing), default=float("inf"))
