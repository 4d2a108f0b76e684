"""Whether the pods that a Kubernetes node needs tolerate our taint. Agents cannot ask that API."""

import asyncio

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from preflight.model.tolerations import Tolerations
from preflight.scheduler.factory import toleration_reader_for
from preflight_server.features.drains import DRAINS
from preflight_server.http.auth import BearerDep
from preflight_server.http.routing import FeatureRouter
from preflight_server.ingest.server_context import Fleet

CACHE_SECONDS = 10
API_SECONDS = 4  # for each call, so that the error arrives before the doctor gives up

router = FeatureRouter(DRAINS)


class TolerationCache:
    """Caches the tolerations or the error, so that concurrent requests cause one API call."""

    def __init__(self, fleet: Fleet) -> None:
        self._clock, self._read = fleet.clock, toleration_reader_for(fleet.settings, API_SECONDS)
        self._last, self._read_at = Tolerations(scheduler=fleet.settings.scheduler), float("-inf")
        self._lock = asyncio.Lock()

    async def get(self) -> Tolerations:
        """Return the last reading, or a new one if that is too old."""
        async with self._lock:
            if self._read and not 0 <= self._clock() - self._read_at < CACHE_SECONDS:
                self._last = await run_in_threadpool(self._read)
                self._read_at = self._clock()
            return self._last


@router.get("/tolerations")
async def get_tolerations(request: Request, _: BearerDep) -> Tolerations:
    """Say whether the agents, GPU drivers and device plugins tolerate the taint of a drained node.

    Any token may ask. The answer is up to 10 seconds old.
    """
    cache: TolerationCache = request.app.state.tolerations
    return await cache.get()


_TAINT = "preflight-unhealthy:NoSchedule"
_PLUGIN = {
    "purpose": "device plugin",
    "kind": "DaemonSet",
    "namespace": "kube-amd-gpu",
    "name": "default-device-plugin",
    "tolerates": False,
    "set_in": "spec.devicePlugin.devicePluginTolerations of DeviceConfig default",
}
router.examples = {
    Tolerations: {"scheduler": "kubernetes", "taint": _TAINT, "workloads": [_PLUGIN]}
}
