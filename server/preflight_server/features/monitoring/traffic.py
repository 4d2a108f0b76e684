"""Counts and times this process's requests."""

from functools import cache
from time import perf_counter

from fastapi.routing import APIRoute
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from starlette.types import ASGIApp, Message, Receive, Scope, Send

BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 15.0)
# Each is there from a route's first request, or `rate` would miss the first errors.
CLASSES = (2, 3, 4, 5)
OTHER = ("other", "other")


class Traffic:
    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # a timestamp for each series
        self._requests = Counter(
            "preflight_http_requests",
            "Requests answered",
            ("method", "route", "status"),
            registry=registry,
        )
        self._durations = Histogram(
            "preflight_http_request_duration_seconds",
            "Time to answer",
            ("method", "route"),
            registry=registry,
            buckets=BUCKET_SECONDS,
        )
        self._series_of = cache(self._series)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            began, status = perf_counter(), 500  # what an exception is about to become

            async def noting(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                return await app(scope, receive, noting)
            finally:
                durations, by_class = self._series_of(*_labels(scope))
                durations.observe(perf_counter() - began)
                by_class[status // 100].inc()

        return counted

    def _series(self, method: str, route: str) -> tuple[Histogram, dict[int, Counter]]:
        by_class = {digit: self._requests.labels(method, route, f"{digit}xx") for digit in CLASSES}
        return self._durations.labels(method, route), by_class


def _labels(scope: Scope) -> tuple[str, str]:
    """The method and the template, if a route has them. A sender can make up any other."""
    route = scope.get("route")
    if not isinstance(route, APIRoute) or scope["method"] not in (route.methods or ()):
        return OTHER
    # Newer FastAPIs leave the router's prefix out of the template.
    prefix = scope["path"].rsplit("/", route.path.count("/"))[0]
    return scope["method"], prefix + route.path
