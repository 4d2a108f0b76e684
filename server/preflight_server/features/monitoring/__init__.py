"""The health check, and what Prometheus reads."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from preflight_server.features.monitoring.gauges import FleetGauges, ProcessGauges
from preflight_server.features.monitoring.traffic import Traffic
from preflight_server.features.nodes import node_names
from preflight_server.http.auth import TheFleet, readers_only
from preflight_server.http.routing import FeatureRouter, Tag

# The version that every scraper reads, whichever is the library's newest.
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

router = FeatureRouter(Tag(100, "Server", "The server itself."), prefix="")


def add_monitoring(app: FastAPI) -> None:
    """Starts collecting metrics. Call it last, so that other middleware's errors are counted."""
    registry = CollectorRegistry()
    for collector in (FleetGauges(app.state.fleet), ProcessGauges(app.state)):
        registry.register(collector)
    ProcessCollector(registry=registry)
    app.state.metrics = registry
    app.add_middleware(Traffic(registry).middleware)


@router.get("/healthz")
def get_health(fleet: TheFleet) -> dict[str, str]:
    """Answers 200 while the database can be read and written. Needs no token."""
    node_names(fleet, limit=1)
    return {"status": "ok"}


@router.get("/metrics", dependencies=[Depends(readers_only)], response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Prometheus metrics: the whole fleet's, and this process's own."""
    return Response(generate_latest(request.app.state.metrics), media_type=TEXT_FORMAT)
