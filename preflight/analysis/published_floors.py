"""Looks up the vendor's published floors. Each holds for its exact workload only."""

from collections.abc import Sequence

from preflight.model.benchmarks import FLOOR_BYTES, Floor, spec_for_metric
from preflight.model.fabric import FabricRun
from preflight.model.report import GpuInfo, Measurement

# In-place all-reduce bus bandwidth in GB/s on the sixteen GPUs and eight 400G rails of two nodes,
# from AMD's Instinct system acceptance guide. It has none for more nodes.
TWO_NODE_FLOORS = {"MI300X": 304, "MI350X": 350, "MI355X": 350}


def published_floor(measurement: Measurement, gpus: Sequence[GpuInfo]) -> float | None:
    """Return the floor for this measurement on these GPUs, if there is one."""
    floor = workload_floor(measurement)
    return floor_for_gpus(floor, gpus) if floor else None


def floor_for_gpus(floor: Floor, gpus: Sequence[GpuInfo]) -> float | None:
    """Return the figure for these GPUs, if they are of one model and none is partitioned."""
    models = {gpu.model or "" for gpu in gpus}
    is_unpartitioned = all(gpu.partition in ("SPX", None) for gpu in gpus)
    return floor.by_model.get(models.pop()) if is_unpartitioned and len(models) == 1 else None


def two_node_floor(run: FabricRun) -> float | None:
    """Return the floor in GB/s for a fabric run's final all-reduce, if one is published for it."""
    if (baseline := run.baseline) is None:
        return None
    has_published_fabric = sum((rail.link_gbps or 400) >= 400 for rail in run.rails) >= 8
    is_published_workload = (baseline.nodes, baseline.ranks, baseline.bytes) == (2, 16, FLOOR_BYTES)
    floor = TWO_NODE_FLOORS.get(baseline.gpu_model or "")
    return floor if has_published_fabric and is_published_workload else None


def workload_floor(measurement: Measurement) -> Floor | None:
    """Return the floors that are published for this workload, on any GPU model."""
    spec, params = spec_for_metric(measurement.metric), measurement.params
    if spec is None or spec.floor is None:
        return None
    work = params.get("bytes"), params.get("ranks"), params.get("nodes", 1)
    is_published_workload = (
        measurement.metric in spec.metrics
        and measurement.unit == spec.unit
        and measurement.engine in ("rccl-tests", None)
        and measurement.backend != "gloo"
        and not params.keys() & {"type", "op", "placement"}  # given only where they are unusual
        and work == (spec.floor.size, spec.floor.gpus, 1)
    )
    return spec.floor if is_published_workload else None
