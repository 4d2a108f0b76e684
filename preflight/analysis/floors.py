"""Published floors. Each holds for its exact workload only."""

from collections.abc import Sequence

from preflight.fabric.run import FabricRun
from preflight.model import GpuInfo, Measurement
from preflight.units import GIB

# In-place bus bandwidth in GB/s of `all_reduce_perf` at 8 GiB on one node's eight GPUs, from AMD's
# Instinct system acceptance guide. For the MI350X and MI355X it gives both 304 and 350.
ALL_REDUCE_FLOORS = dict.fromkeys(("MI300X", "MI325X", "MI350X", "MI355X"), 304)
# The same on the sixteen GPUs and eight 400G rails of two nodes. The guide has none for more nodes.
TWO_NODE_FLOORS = {"MI300X": 304, "MI350X": 350, "MI355X": 350}


def is_acceptance_workload(measurement: Measurement) -> bool:
    params = measurement.params
    return (
        (measurement.metric, measurement.unit) == ("allreduce.busbw", "GB/s")
        and measurement.engine in ("rccl-tests", None)
        and measurement.backend != "gloo"
        and not params.keys() & {"type", "op", "placement"}  # given only where they are unusual
        and (params.get("bytes"), params.get("ranks"), params.get("nodes", 1)) == (8 * GIB, 8, 1)
    )


def published_floor(measurement: Measurement, gpus: Sequence[GpuInfo]) -> float | None:
    models = {gpu.model or "" for gpu in gpus}
    is_whole = all(gpu.partition in ("SPX", None) for gpu in gpus)
    if is_acceptance_workload(measurement) and is_whole and len(models) == 1:
        return ALL_REDUCE_FLOORS.get(models.pop())
    return None


def two_node_floor(run: FabricRun) -> float | None:
    if (baseline := run.baseline) is None:
        return None
    has_that_fabric = sum((rail.link_gbps or 400) >= 400 for rail in run.rails) >= 8
    is_that_work = (baseline.nodes, baseline.ranks, baseline.bytes) == (2, 16, 8 * GIB)
    return (
        TWO_NODE_FLOORS.get(baseline.gpu_model or "") if has_that_fabric and is_that_work else None
    )
