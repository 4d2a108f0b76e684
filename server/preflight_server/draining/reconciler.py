"""Keeps the scheduler's drains in line with the server's decisions."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from sqlalchemy import Connection

from preflight.model.report import NODE_NAME, Record
from preflight.policy.drains import decide, end_drain
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.protocol import Scheduler, SchedulerError
from preflight_server.draining.transaction import drain_transaction, load_budget
from preflight_server.ingest.fleet import Fleet
from preflight_server.ingest.node_status import review
from preflight_server.store import audit, node_status, nodes, singletons
from preflight_server.store.node_status import NodeRecord

READ_SECONDS = 30  # how soon a boot, or an administrator's change, is noticed
RETRY_SECONDS = 5
# Slurm cannot change a reason only if it is unchanged, so what was read must not grow old.
CALLS_PER_READ = 10
CONTACT = "slurm"

log = logging.getLogger(__name__)


class Contact(Record):
    """The last attempt to read Slurm and to tell it."""

    time: float = 0
    trouble: str | None = None

    def is_working(self, now: float) -> bool:
        return self.trouble is None and now - self.time < 3 * READ_SECONDS


class Reconciler:
    """Reads the scheduler's nodes, decides on each, and drains or undrains them.

    `may_act` is asked before each order, so that only one server process gives any.
    """

    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, may_act: Callable[[], bool] = lambda: True
    ) -> None:
        self._fleet, self._scheduler, self._may_act = fleet, scheduler, may_act
        self._seen: dict[str, SchedulerNode] | None = None
        self._read_again_at = float("-inf")

    def reconcile(self) -> None:
        """Reconciles once. It reads the scheduler only if the last reading is old or suggests a
        change.
        """
        now = self._fleet.clock()
        is_due = not 0 < self._read_again_at - now <= READ_SECONDS
        if not is_due and (self._seen is None or not self._would_change(self._seen, now)):
            return
        try:
            self._seen, self._read_again_at = None, now + RETRY_SECONDS
            seen = self._scheduler.nodes()
            has_acted = not self._may_act() or self._act(self._decide(seen))
        except SchedulerError as error:
            self._note_contact(str(error))
        else:
            self._seen, self._read_again_at = seen, now + (0 if has_acted else READ_SECONDS)
            self._note_contact(None)

    def _would_change(self, seen: Mapping[str, SchedulerNode], now: float) -> bool:
        settings = self._fleet.settings
        with self._fleet.database.read() as connection:
            budget = load_budget(connection, settings, now)
            records = node_status.load_open(connection) | self._ours_or_booting(
                connection, seen, now
            )
        for name, record in records.items():
            state, node = record.drain_state, seen.get(name)
            decision = decide(
                name, record.assessment, state, node or "absent", budget, settings, now
            )
            if decision.order or decision.state != state:
                return True
        return False

    def _decide(self, seen: Mapping[str, SchedulerNode]) -> dict[str | None, list[str]]:
        """Return the nodes to drain, by reason, and under None those to undrain.

        A drain is on disk before Slurm hears of it, so that a crash cannot cheat the budget.
        """
        orders, settings, now = defaultdict(list), self._fleet.settings, self._fleet.clock()
        with self._fleet.database.write() as connection:
            names = [name for name in seen if re.fullmatch(NODE_NAME, name)]
            review(connection, nodes.set_in_slurm(connection, names), settings, now)
            taken = [node.name for node in seen.values() if node.is_someone_elses]
            records = node_status.load_open(connection) | self._ours_or_booting(
                connection, seen, now
            )
            records |= node_status.load_taken(connection) | node_status.load_known(
                connection, taken
            )
            with drain_transaction(connection, settings, now) as drains:
                for name in sorted(records, key=lambda name: (_faulty_since(records[name]), name)):
                    decision = drains.decide(name, records[name], seen.get(name) or "absent")
                    if decision.order:
                        orders[decision.reason if decision.order == "drain" else None].append(name)
        return orders

    def _act(self, orders: Mapping[str | None, list[str]]) -> bool:
        """One order that Slurm refuses does not hold up the others."""
        refusals = []
        for reason, names in list(orders.items())[:CALLS_PER_READ]:
            if not self._may_act():
                break
            try:
                if reason is None:
                    self._scheduler.undrain(names)
                    self._note_returned(names)
                else:
                    self._scheduler.drain(names, reason)
            except SchedulerError as error:
                refusals.append(error)
                if error.is_timeout:
                    break
        if refusals:
            raise refusals[0]
        return bool(orders)

    def _note_returned(self, names: list[str]) -> None:
        settings, now = self._fleet.settings, self._fleet.clock()
        with (
            self._fleet.database.write() as connection,
            drain_transaction(connection, settings, now) as drains,
        ):
            for name, record in node_status.load(connection, names).items():
                if drain := record.drain_state.drain:
                    state = end_drain(record.drain_state, settings, now)
                    drains.save(
                        name, record, state, [("returned", f"undrained, after {drain.reason}")]
                    )

    def _ours_or_booting(
        self, connection: Connection, seen: Mapping[str, SchedulerNode], now: float
    ) -> dict[str, NodeRecord]:
        since = now - self._fleet.settings.boot_grace
        names = [n.name for n in seen.values() if n.is_ours or (n.boot_time or since) > since]
        return node_status.load_known(connection, names)

    def _note_contact(self, trouble: str | None) -> None:
        now = self._fleet.clock()
        with self._fleet.database.write() as connection:
            before = singletons.load(connection, CONTACT, Contact).trouble
            singletons.save(connection, CONTACT, Contact(time=now, trouble=trouble))
            if bool(trouble) != bool(before):
                message = (
                    f"Nothing is drained or returned: {trouble}"
                    if trouble
                    else "Slurm answers again"
                )
                log.warning("%s", message)
                audit.append(connection, now, "alert", None, message)


def _faulty_since(record: NodeRecord) -> float:
    """Return when its oldest fault began. That one has first call on the budget."""
    failing = (each for each in record.drain_state.failures.values() if each.is_failing)
    return min((each.times[-1] for each in failing), default=float("inf"))
