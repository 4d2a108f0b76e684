"""The table of benchmarks, and the levels at which they run.

A benchmark is one `BenchmarkSpec` here and one function in the worker. Planning, reporting,
acceptance and policy all read this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from preflight.model.hardware import GpuModel
from preflight.model.report import Checksum
from preflight.model.units import GIB, MIB

FLOOR_BYTES = 8 * GIB  # the message size for which AMD publishes its floors
SEEDS = 5  # of the matrix products: one for every run, and the others in turn, a day each

# The checks that run under load, where their ids get the prefix `bench.`.
# Conditions count only while the GPU is busy: just after the load, a healthy GPU is still hot.
CONDITION_CHECKS = {"gpu.throttling", "gpu.temperature", "pcie.speed", "pcie.width"}
COUNTER_CHECKS = {
    "gpu.ecc",
    "gpu.pcie_replays",
    "xgmi.errors",
    "pcie.aer",
    "host.ecc",
    "rdma.errors",
}


class GpuSetup(NamedTuple):
    """What a benchmark's theoretical peak depends on."""

    model: GpuModel
    partitions: int  # per GPU; benchmarks use the first
    gpu_count: int  # in the node


@dataclass(frozen=True)
class Floor:
    """The lowest speeds that the vendor accepts, for one exact workload on unpartitioned GPUs."""

    size: int
    gpus: int
    by_model: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class BenchmarkSpec:
    """Everything about one benchmark except the code that puts load on the hardware."""

    name: str
    function: str | None  # the worker's `module.function`; None if perftest measures it
    rccl_program: str | None = None  # the program of rccl-tests that can measure it instead

    # What gets a result of its own. "collective" is all GPUs together, over a sweep of sizes.
    parts: Literal["gpu", "collective", "xgmi_link", "numa_node", "rail"] = "gpu"
    one_at_a_time: bool = False  # parts take turns, so the time grows with their number
    by_default: Literal["always", "with_gpus", "never"] = "with_gpus"  # otherwise only by name
    is_long: bool = False  # a routine quick run leaves it out
    needs_whole_node: bool = False  # it uses what all jobs share: host memory, PCIe or the NICs

    # Each metric is named `name.something`, and maps to the words that follow its value.
    metrics: Mapping[str, str] = field(default_factory=dict)
    unit: str = "GB/s"
    # The seeded work whose checksums are compared, once for each seed. A fault is cleared only by
    # the work that found it, so neither a name here nor its arithmetic may change.
    computations: tuple[str, ...] = ()
    seeds: int = 1  # they are numbered from 1

    # In bytes, or the side of a matrix. A buffer should be far larger than any cache.
    size: int = 0
    cpu_size: int | None = None  # on a node without GPUs; None if it cannot run there
    sample_seconds: Mapping[str, float]  # the length of one sample, by level
    setup_seconds: float = 0  # an estimate of the time spent outside the samples

    peak: Callable[[GpuSetup], float | None] = lambda _: None  # only shown, never a threshold
    floor: Floor | None = None
    remedy: str | None = None  # how to inspect a slow part
    clears: Literal["node", "nic"] | None = None  # whose latched faults a pass clears
    needed_for_acceptance: bool = False

    @property
    def check(self) -> str:
        """The check id of its findings."""
        return f"bench.{self.name}"

    @property
    def is_collective(self) -> bool:
        return self.parts == "collective"


def bus_factor(collective: str, ranks: int) -> float:
    """Return the factor from bytes per second to bus bandwidth, as rccl-tests defines it."""
    return (2 if collective in ("allreduce", "nicloop") else 1) * (ranks - 1) / ranks


def computation_name(checksum: Checksum) -> str:
    """Return a checksum's work and seed, such as `fp64 product 3`, without its size or library."""
    return checksum.computation.partition(",")[0]


def _compute_peak(tflops: float | None, gpus: GpuSetup) -> float | None:
    return tflops / gpus.model.dies / gpus.partitions if tflops else None


# How much of the shared memory and links one partition can use is not known, so it has no peak.
def _hbm_peak(gpus: GpuSetup) -> float | None:
    gbs = gpus.model.peaks.hbm_gbs
    return gbs / gpus.model.dies if gbs and gpus.partitions == 1 else None


def _link_peak(gpus: GpuSetup) -> float | None:
    return gpus.model.peaks.xgmi_link_gbs if gpus.partitions == 1 else None


def _mesh_peak(gpus: GpuSetup) -> float | None:
    gbs = _link_peak(gpus)
    return gbs * (gpus.gpu_count - 1) if gbs and gpus.model.full_mesh else None


def _collective_spec(name: str, function: str, rccl_program: str) -> BenchmarkSpec:
    return BenchmarkSpec(
        name=name,
        function=function,
        rccl_program=rccl_program,
        parts="collective",
        by_default="never",
        metrics={f"{name}.busbw": ""},
        size=GIB,
        cpu_size=16 * MIB,
        sample_seconds={"quick": 0.25, "sustained": 1},
        setup_seconds=6,
        peak=_mesh_peak,
    )


_SLOW_GPU_REMEDY = (
    "Check this GPU's cooling and power cap, and that nothing else runs on it. If it is still slow "
    "after a power cycle, have it replaced."
)

# In the order in which they run.
_SPECS = (
    replace(
        _collective_spec("allreduce", "collectives.all_reduce", "all_reduce_perf"),
        by_default="always",
        # In-place bus bandwidth, from AMD's Instinct system acceptance guide. For the MI350X and
        # MI355X it gives both 304 and 350.
        floor=Floor(FLOOR_BYTES, 8, dict.fromkeys(("MI300X", "MI325X", "MI350X", "MI355X"), 304)),
        clears="node",
        needed_for_acceptance=True,
    ),
    _collective_spec("allgather", "collectives.all_gather", "all_gather_perf"),
    _collective_spec("reducescatter", "collectives.reduce_scatter", "reduce_scatter_perf"),
    _collective_spec("alltoall", "collectives.all_to_all", "alltoall_perf"),
    BenchmarkSpec(
        name="gemm",
        function="matrices.gemm",
        metrics={"gemm.bf16": ""},
        unit="TFLOP/s",
        size=8192,
        cpu_size=256,
        sample_seconds={"quick": 0.6, "sustained": 12},
        peak=lambda gpus: _compute_peak(gpus.model.peaks.bf16_tflops, gpus),
        remedy=_SLOW_GPU_REMEDY,
        clears="node",
        needed_for_acceptance=True,
    ),
    BenchmarkSpec(
        name="checksum",
        function="matrices.checksum",
        computations=("bf16 product", "fp16 product", "fp32 product", "fp64 product"),
        seeds=SEEDS,
        size=4096,
        cpu_size=256,
        sample_seconds={"quick": 0.2, "sustained": 3},
        setup_seconds=2,
    ),
    BenchmarkSpec(
        name="fp8",
        function="matrices.fp8",
        metrics={"fp8.gemm": ""},
        unit="TFLOP/s",
        computations=("fp8 product",),
        seeds=SEEDS,
        size=8192,
        cpu_size=128,
        sample_seconds={"quick": 0.1, "sustained": 0.5},
        setup_seconds=2,
        peak=lambda gpus: _compute_peak(gpus.model.peaks.fp8_tflops, gpus),
        remedy=_SLOW_GPU_REMEDY,
    ),
    BenchmarkSpec(
        name="train",
        function="training.train",
        metrics={"train.steps": ""},
        unit="steps/s",
        computations=("training",),
        size=1024,
        cpu_size=64,
        sample_seconds={"quick": 0.2, "sustained": 0.8},
        setup_seconds=2,
        remedy=f"Look for other work on this node's CPUs. {_SLOW_GPU_REMEDY}",
    ),
    BenchmarkSpec(
        name="hbm",
        function="copies.hbm",
        metrics={"hbm.copy": "read plus written"},
        size=GIB,
        sample_seconds={"quick": 0.1, "sustained": 1},
        peak=_hbm_peak,
        remedy="Check this GPU's memory temperature and ECC counts. If it is still slow after a "
        "power cycle, have it replaced.",
        needed_for_acceptance=True,
    ),
    BenchmarkSpec(
        name="hostcopy",
        function="copies.hostcopy",
        one_at_a_time=True,
        needs_whole_node=True,
        metrics={"hostcopy.h2d": "to the GPU", "hostcopy.d2h": "from the GPU"},
        size=256 * MIB,
        sample_seconds={"quick": 0.03, "sustained": 0.1},
        setup_seconds=1,
        peak=lambda gpus: gpus.model.peaks.pcie_gbs,
        remedy="Check the width and speed of this GPU's PCIe link, then reseat it and its riser.",
        needed_for_acceptance=True,
    ),
    BenchmarkSpec(
        name="xgmi",
        function="copies.xgmi",
        parts="xgmi_link",
        one_at_a_time=True,
        metrics={"xgmi.copy": ""},
        size=128 * MIB,
        sample_seconds={"quick": 0.015, "sustained": 0.03},
        setup_seconds=2,
        peak=_link_peak,
        remedy="Check that both GPU modules are seated. If the link is still slow after a power "
        "cycle, have the board serviced.",
    ),
    BenchmarkSpec(
        name="hostmem",
        function="copies.hostmem",
        parts="numa_node",
        one_at_a_time=True,
        by_default="always",
        needs_whole_node=True,
        metrics={"hostmem.copy": "read plus written"},
        size=2 * GIB,
        cpu_size=256 * MIB,
        sample_seconds={"quick": 0.1, "sustained": 0.2},
        setup_seconds=1,
        remedy="Look for a missing or slowed DIMM on this socket, and compare its BIOS settings "
        "with a peer's.",
    ),
    # After those that time the GPUs, as the driver may wipe the freed memory in the background.
    BenchmarkSpec(
        name="memtest",
        function="memory.memtest",
        is_long=True,
        size=1024 * GIB,  # at most
        cpu_size=64 * MIB,
        sample_seconds={"quick": 0.4, "sustained": 1.5},
        setup_seconds=6,
    ),
    BenchmarkSpec(
        name="rdma",
        function=None,
        parts="rail",
        by_default="always",
        needs_whole_node=True,
        metrics={"rdma.write_bw": ""},
        sample_seconds={"quick": 1, "sustained": 5},
        setup_seconds=1,  # for each rail
        remedy="Check this NIC's cable, switch port and PCIe link, then run `preflight fabric`.",
        clears="nic",
    ),
    BenchmarkSpec(
        name="nicloop",
        function="collectives.all_reduce",
        parts="collective",
        is_long=True,
        needs_whole_node=True,
        metrics={"nicloop.busbw": ""},
        size=256 * MIB,
        sample_seconds={"quick": 0.1, "sustained": 0.2},
        setup_seconds=12,  # it starts a worker of its own
        remedy="Look for a slow rail in this node's `rdma` figures, and check that GPUDirect works "
        "and ACS is off. Then run `preflight fabric`.",
    ),
)
BENCHMARKS = {spec.name: spec for spec in _SPECS}
# What the agent and `verify` run on a node without GPUs. Its memory is often shared, and each
# figure is another chance to be blocked.
CPU_BENCHMARKS = "allreduce", "rdma"


def spec_for_metric(metric: str) -> BenchmarkSpec | None:
    """Return the benchmark that a metric is named after. An imported metric may have none."""
    return BENCHMARKS.get(metric.partition(".")[0])


@dataclass(frozen=True)
class Level:
    """How long the benchmarks run, and on how much data. The mappings are by benchmark name."""

    name: str
    warm_ups: int  # samples that are discarded
    samples: int
    sample_seconds: Mapping[str, float]
    gpu_sizes: Mapping[str, int]
    cpu_sizes: Mapping[str, int]


def _make_level(name: str, warm_ups: int, samples: int) -> Level:
    return Level(
        name,
        warm_ups,
        samples,
        sample_seconds={spec.name: spec.sample_seconds[name] for spec in _SPECS},
        gpu_sizes={spec.name: spec.size for spec in _SPECS},
        cpu_sizes={spec.name: spec.cpu_size for spec in _SPECS if spec.cpu_size},
    )


QUICK = _make_level("quick", warm_ups=2, samples=5)
# The GEMM's five warm-ups take a minute, in which the GPUs heat up.
SUSTAINED = _make_level("sustained", warm_ups=5, samples=20)
LEVELS = {level.name: level for level in (QUICK, SUSTAINED)}
