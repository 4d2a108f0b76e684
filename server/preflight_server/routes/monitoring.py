from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from preflight_server.metrics.gauges import FleetGauges, ProcessGauges
from preflight_server.metrics.traffic import Traffic
from preflight_server.web.access import TheFleet, readers_only

# The version that every scraper reads, whichever is the library's newest.
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter()


def add_monitoring(app: FastAPI) -> None:
    """Call it after adding any other middleware, so that their refusals are counted too."""
    registry = CollectorRegistry()
    for collector in (FleetGauges(app.state.fleet), ProcessGauges(app.state)):
        registry.register(collector)
    ProcessCollector(registry=registry)
    app.state.metrics = registry
    app.add_middleware(Traffic(registry).middleware)
    app.include_router(router)


@router.get("/healthz")
def get_health(fleet: TheFleet) -> dict[str, str]:
    """Answers 200 while the database can be read and written. Needs no token."""
    fleet.names(limit=1)
    return {"status": "ok"}


@router.get("/metrics", dependencies=[Depends(readers_only)], response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Prometheus metrics: the whole fleet's, and this process's own."""
    return Response(generate_latest(request.app.state.metrics), media_type=TEXT_FORMAT)
