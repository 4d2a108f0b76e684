"""The fleet, as every server process reads it from the database, and this process's own state."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from sqlalchemy import Connection
from starlette.datastructures import State

from preflight.policy.drain_budget import Budget
from preflight.policy.modes import known_checks
from preflight.version import __version__
from preflight_server.draining.reconciler import CONTACT, Contact
from preflight_server.draining.status import status_of
from preflight_server.draining.transaction import load_budget
from preflight_server.features.comparisons import judgement_of
from preflight_server.ingest.fleet import Fleet
from preflight_server.store import node_status, singletons
from preflight_server.store.cohorts import results
from preflight_server.store.node_status import NodeRecord


class FleetGauges:
    """Of the nodes, only those with a fault or a drain are read one by one."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._waiting_since: dict[tuple[str, int], float] = {}

    def collect(self) -> Iterator[Metric]:
        fleet, settings, now = self._fleet, self._fleet.settings, self._fleet.clock()
        with fleet.database.read() as connection:
            states = {str(k): n for k, n in node_status.count_by_state(connection).items()}
            troubled = node_status.load_open(connection)
            budget = load_budget(connection, settings, now)
            contact = singletons.load(connection, CONTACT, Contact)
            lag = self._analysis_lag(connection, now)
        yield _gauges("nodes", "Nodes in each state", "state", states)
        yield _failing(troubled.values())

        found = (status_of(name, record, now, settings) for name, record in troubled.items())
        statuses = Counter[str](each.status for each in found if each)
        drains = {status: statuses[status] for status in ("drained", "held", "undrained")}
        yield _gauges("drains", "Nodes as `preflight drains` lists them", "status", drains)
        yield from _budget(budget)
        yield _gauge("enforcing", "1 in enforce mode", settings.mode == "enforce")
        if settings.slurm:
            yield _gauge("slurm_up", "1 while scontrol works", contact.is_working(now))

        judgement = judgement_of(fleet)
        slow = {each.node for each in judgement.stragglers}
        twice = {each.node for each in judgement.stragglers if each.blocks}
        counts = {"true": len(twice), "false": len(slow - twice)}
        yield _gauges("stragglers", "Nodes with a slow part", "confirmed", counts)
        yield _gauge("alerts", "Losses that many nodes share", len(judgement.alerts))
        yield _gauge("analysis_lag_seconds", "How long benchmarks have waited to be judged", lag)
        yield _gauge("database_bytes", "The size of the database", fleet.database.size_bytes())

    def _analysis_lag(self, connection: Connection, now: float) -> float:
        """In a busy fleet some cohort is always stale. It lags only if it is not judged again."""
        stale = results.judged_so_far(connection).items()
        since = {each: self._waiting_since.get(each, now) for each in stale}
        self._waiting_since = since
        return max(now - min(since.values(), default=now), 0)


class ProcessGauges:
    def __init__(self, state: State) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        yield _gauges("build_info", "The release", "version", {__version__: 1})
        yield _gauge("leader", "1 in the process that judges and drains", self._state.is_leader())
        is_writable = self._state.heartbeat.is_writable
        yield _gauge("database_writable", "0 while reports cannot be stored", is_writable)
        if expires_at := getattr(self._state, "tls_expires_at", None):
            yield _gauge("tls_expiry_timestamp_seconds", "When the certificate ends", expires_at)


def _failing(troubled: Collection[NodeRecord]) -> Metric:
    known = frozenset(known_checks())

    def label(check: str) -> str:
        return check if check in known else "site.*" if check.startswith("site.") else "other"

    counts = Counter(
        check for record in troubled for check in {label(f.check) for f in record.assessment.faults}
    )
    return _gauges("failing_nodes", "Nodes that each check blocks", "check", counts)


def _budget(budget: Budget) -> Iterator[Metric]:
    used = {"window": len(budget.recent), "total": budget.drained}
    limits = {"window": budget.window_limit, "total": budget.total_limit}
    yield _gauges("drain_budget_used", "Drains that count against the budget", "span", used)
    yield _gauges("drain_budget_limit", "Drains that the budget allows", "span", limits)
    yield _gauge("drain_budget_tripped", "1 until it is reset", budget.usage.tripped_at is not None)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"preflight_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"preflight_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
