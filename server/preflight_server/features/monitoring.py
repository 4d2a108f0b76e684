"""The health check and the Prometheus metrics."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from time import perf_counter

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import (
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client import Counter as CounterMetric
from prometheus_client.core import GaugeMetricFamily, Metric
from sqlalchemy import Connection
from starlette.datastructures import State
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preflight.model.problems import next_action
from preflight.model.report import ACTIONS
from preflight.policy.drain_budget import DrainBudget
from preflight.policy.enforcement import is_enforced, known_checks
from preflight.version import __version__
from preflight_server.draining.decisions import load_budget
from preflight_server.draining.overview import describe_drain
from preflight_server.draining.reconciler import load_scheduler_error
from preflight_server.features.comparisons import load_straggler_analysis
from preflight_server.features.nodes import map_verdicts, node_names, overdue_nodes
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import node_status, nodes
from preflight_server.store.cohorts import results
from preflight_server.store.node_status import NodeRecord

# Every scraper reads this version, so it is fixed whatever the library's default is.
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 15.0)
# A route's first request creates a series for each class, or `rate` would miss its first errors.
STATUS_CLASSES = (2, 3, 4, 5)

router = FeatureRouter(Tag(100, "Server", "The server's health and metrics."), prefix="")


def add_monitoring(app: FastAPI) -> None:
    """Start collecting metrics. Call this last, so that other middleware's errors are counted."""
    registry = CollectorRegistry()
    for collector in (FleetGauges(app.state.fleet), ProcessGauges(app.state)):
        registry.register(collector)
    ProcessCollector(registry=registry)
    app.state.metrics = registry
    app.add_middleware(RequestMetrics(registry).middleware)


@router.get("/healthz")
def get_health(fleet: FleetDep) -> dict[str, str]:
    """Answer 200 while the database can be read and written. No token is needed."""
    node_names(fleet, limit=1)
    return {"status": "ok"}


@router.get("/metrics", dependencies=[Depends(readers_only)], response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Return Prometheus metrics for the whole fleet and for this server process."""
    return Response(generate_latest(request.app.state.metrics), media_type=TEXT_FORMAT)


class FleetGauges:
    """Collects the fleet's gauges, which every server process reads from the database.

    Only the nodes with a fault or a drain are read one by one.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._waiting_since: dict[tuple[str, int], float] = {}

    def collect(self) -> Iterator[Metric]:
        """Yield the current value of each gauge."""
        fleet, settings, now = self._fleet, self._fleet.settings, self._fleet.clock()
        with fleet.database.read() as connection:
            error = load_scheduler_error(fleet, connection)
            is_just_read = bool(settings.scheduler) and error is None
            deleted = nodes.deleted_names(connection, now - settings.silent_after, is_just_read)
            states = node_status.count_by_state(connection, without=deleted)
            open_records = node_status.load_open(connection)
            budget = load_budget(connection, settings, now)
            lag = self._analysis_lag(connection, now)
        node_counts = {str(state): count for state, count in states.items()}
        yield _labelled_gauge("nodes", "Nodes in each state", "state", node_counts)
        yield _failing_nodes_gauge(open_records.values())
        yield _actions_gauge(fleet)
        overdue = len(set(overdue_nodes(fleet)) - deleted)
        coverage = {"recent": sum(states.values()) - overdue, "overdue": overdue}
        yield _labelled_gauge("benchmark_coverage", "Nodes by last benchmark", "status", coverage)

        described = (describe_drain(*entry, now, settings, error) for entry in open_records.items())
        status_of = {drain.node: drain.status for drain in described if drain}
        statuses = Counter[str](status_of.values())
        drains = {status: statuses[status] for status in ("drained", "held", "undrained")}
        yield _labelled_gauge("drains", "Nodes by status in `preflight drains`", "status", drains)
        not_drained = sum(
            any(is_enforced(cause.check, name, settings) for cause in record.assessment.causes)
            for name, record in open_records.items()
            if status_of.get(name) == "undrained"
        )
        yield _gauge("faults_not_drained", "Nodes with an enforced fault and no drain", not_drained)
        yield from _repair_gauges(open_records.values())
        yield from _budget_gauges(budget)
        yield _gauge("enforcing", "1 in enforce mode", settings.mode == "enforce")
        if scheduler := settings.scheduler:
            description = "1 while the server can read and drain the scheduler's nodes"
            yield _gauge(f"{scheduler}_up", description, is_just_read)

        analysis = load_straggler_analysis(fleet)
        slow = {straggler.node for straggler in analysis.stragglers}
        confirmed = {straggler.node for straggler in analysis.stragglers if straggler.blocks}
        counts = {"true": len(confirmed), "false": len(slow - confirmed)}
        yield _labelled_gauge("stragglers", "Nodes with a slow part", "confirmed", counts)
        yield _gauge("alerts", "Slowdowns that many nodes share", len(analysis.alerts))
        yield _gauge("analysis_lag_seconds", "How long results have awaited analysis", lag)
        yield _gauge("database_bytes", "The size of the database", fleet.database.size_bytes())

    def _analysis_lag(self, connection: Connection, now: float) -> float:
        """Return the seconds for which the oldest stale cohort has waited to be analysed.

        In a busy fleet some cohort is always stale. It lags only if no new analysis of it appears.
        """
        stale = results.load_progress(connection).items()
        since = {version: self._waiting_since.get(version, now) for version in stale}
        self._waiting_since = since
        return max(now - min(since.values(), default=now), 0)


class ProcessGauges:
    """Collects the gauges that describe this server process."""

    def __init__(self, state: State) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        """Yield the current value of each gauge."""
        yield _labelled_gauge("build_info", "The version of Preflight", "version", {__version__: 1})
        yield _gauge("leader", "1 in the process that analyses and drains", self._state.is_leader())
        is_writable = self._state.write_monitor.is_writable
        yield _gauge("database_writable", "0 while reports cannot be stored", is_writable)
        if expires_at := getattr(self._state, "tls_expires_at", None):
            yield _gauge("tls_expiry_timestamp_seconds", "When the certificate expires", expires_at)


def _failing_nodes_gauge(open_records: Collection[NodeRecord]) -> Metric:
    """Count the nodes that each check blocks. A check id that a node invents makes no new label."""
    known = frozenset(known_checks())

    def label(check: str) -> str:
        if check in known:
            return check
        return "site.*" if check.startswith("site.") else "other"

    counts = Counter[str]()
    for record in open_records:
        counts.update({label(fault.check) for fault in record.assessment.faults})
    return _labelled_gauge("failing_nodes", "Nodes that each check blocks", "check", counts)


def _actions_gauge(fleet: Fleet) -> Metric:
    actions = map_verdicts(fleet, node_names(fleet), lambda verdict: next_action(verdict.problems))
    needed = Counter(actions.values())
    counts = {str(action): needed[action] for action in ACTIONS}
    return _labelled_gauge("node_actions", "Nodes by the action that they need", "action", counts)


def _repair_gauges(open_records: Collection[NodeRecord]) -> Iterator[Metric]:
    in_repair, unfinished = 0, {"timed-out": 0, "aborted": 0}
    for state in (record.drain_state for record in open_records):
        in_repair += state.is_in_repair
        if (drain := state.drain) and not drain.is_temporary:
            # The last restart and the last ticket, since a ticket does not bring a node back.
            last = {a.is_restart: a.status for a in state.repairs if a.started_at >= drain.since}
            for status in unfinished.keys() & last.values():
                unfinished[status] += 1
    yield _gauge("nodes_in_repair", "Nodes being restarted, or tested afterwards", in_repair)
    description = "Drained nodes whose last repair did not finish"
    yield _labelled_gauge("unfinished_repairs", description, "status", unfinished)


def _budget_gauges(budget: DrainBudget) -> Iterator[Metric]:
    used = {"window": len(budget.recent), "total": budget.drained}
    limits = {"window": budget.window_limit, "total": budget.total_limit}
    yield _labelled_gauge("drain_budget_used", "Drains that count against the budget", "span", used)
    yield _labelled_gauge("drain_budget_limit", "Drains that the budget allows", "span", limits)
    is_tripped = budget.usage.tripped_at is not None
    yield _gauge("drain_budget_tripped", "1 while the drain budget is tripped", is_tripped)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"preflight_{name}", description, value)


def _labelled_gauge(name: str, description: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"preflight_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class RequestMetrics:
    """Counts and times this process's HTTP requests."""

    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # omit `_created` series
        self._requests = CounterMetric(
            "preflight_http_requests",
            "Requests answered",
            ("method", "route", "status"),
            registry=registry,
        )
        self._durations = Histogram(
            "preflight_http_request_duration_seconds",
            "Time taken to answer a request",
            ("method", "route"),
            registry=registry,
            buckets=BUCKET_SECONDS,
        )
        self._cached_series = cache(self._create_series)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Wrap an application, so that each of its requests is counted and timed."""

        async def measured_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            started_at, status = perf_counter(), 500  # an exception becomes a 500

            async def record_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                return await app(scope, receive, record_status)
            finally:
                durations, by_class = self._cached_series(*_route_labels(scope))
                durations.observe(perf_counter() - started_at)
                by_class[status // 100].inc()

        return measured_app

    def _create_series(self, method: str, route: str) -> tuple[Histogram, dict[int, CounterMetric]]:
        by_class = {n: self._requests.labels(method, route, f"{n}xx") for n in STATUS_CLASSES}
        return self._durations.labels(method, route), by_class


def _route_labels(scope: Scope) -> tuple[str, str]:
    """Return the method and the route's template, or `other` if no route matches.

    A client can send any method and path, which must not create new series.
    """
    route = scope.get("route")
    if not isinstance(route, APIRoute) or scope["method"] not in (route.methods or ()):
        return "other", "other"
    # Newer FastAPIs leave the router's prefix out of the template.
    prefix = scope["path"].rsplit("/", route.path.count("/"))[0]
    return scope["method"], prefix + route.path
