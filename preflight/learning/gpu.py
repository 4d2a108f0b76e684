"""What a good node's GPUs have."""

from typing import Any

from preflight.checks.base import Node
from preflight.checks.gpu.probe import GpuHealth
from preflight.checks.gpu.vendors import vendor_of
from preflight.learning.common import shared
from preflight.profile.gpu import GpuProfile
from preflight.readings import known


def learn_gpu(node: Node) -> GpuProfile:
    gpus, health = known(node.facts.gpus), known(node.facts.gpu_health) or GpuHealth()
    if not gpus or not gpus.devices:
        return GpuProfile()
    vitals = [known(health.vitals[gpu.address]) for gpu in gpus.devices if health.vitals]
    has_nvlink = all(vendor_of(gpu).interconnect == "NVLink" for gpu in gpus.devices)

    def of_each(name: str) -> list[Any]:
        return [getattr(each, name, None) for each in vitals]

    peers = (known(peers) for peers in health.xgmi_peers.values())
    links = map(known, of_each("links")) if has_nvlink else ()
    return GpuProfile(
        count=len(gpus.devices),
        model=shared(gpu.model for gpu in gpus.devices),
        compute_partition=shared(of_each("compute_partition")),
        memory_partition=shared(of_each("memory_partition")),
        # A package's second die has no cap of its own.
        power_cap_watts=shared(cap for cap in of_each("cap_watts") if cap is not None) or None,
        xgmi_peers=shared(None if found is None else len(found) for found in peers),
        nvlinks=shared(states.count("U") if states else None for states in links),
    )
