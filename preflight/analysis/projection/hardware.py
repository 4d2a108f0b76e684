"""Chooses the speeds that a projection uses: measured where they are known, and else assumed."""

from dataclasses import dataclass, field, replace
from heapq import nlargest

from preflight.analysis.allreduce_model import GB, Links
from preflight.analysis.forecast import IN_NODE_METRIC, forecast_between_nodes
from preflight.analysis.projection.cluster import FP8_GEMM, GEMM, HBM_COPY, HOST_COPY, Cluster
from preflight.analysis.projection.network import Network, assumed_links
from preflight.model.hardware import PCIE_4, GpuModel, Peaks
from preflight.model.questions.common import QuestionError
from preflight.model.questions.projection import Input, InputSource, ProjectionQuestion
from preflight.model.units import GIB

# The shares of a data sheet's figures that a job reaches.
SUSTAINED_SHARE = 0.9  # of the fastest GEMM, since a hot GPU slows down; fitted
HBM_SHARE = 0.8  # AMD's floor for a copy on the MI300X is 79% of the peak
LINK_SHARE = 0.75  # published all-reduces reach 70% on the MI300X, and 78% on the A100
NIC_SHARE = 0.9  # what headers and the collective library leave of the line rate; a guess

TERA = 1e12


@dataclass
class Evidence:
    """What a projection's hardware rests on."""

    inputs: list[Input] = field(default_factory=list)
    slow_nodes: set[str] = field(default_factory=set)  # those that set one of its speeds
    cautions: list[str] = field(default_factory=list)

    def add(self, source: InputSource, name: str, value: float, unit: str, detail: str) -> float:
        """Record an input, and return its value."""
        self.inputs.append(Input(name=name, value=value, unit=unit, source=source, detail=detail))
        return value


@dataclass(frozen=True)
class Hardware:
    """One GPU's memory and speeds, and the network, at the pace of the slowest node."""

    name: str
    memory: float  # bytes
    peak_flops: float | None  # None for a CPU
    flops: float  # per second, in a large GEMM
    fp8_flops: float | None  # None unless the job uses FP8
    bandwidth: float  # of its memory, in bytes per second
    network: Network
    evidence: Evidence

    @property
    def is_gpu(self) -> bool:
        return self.peak_flops is not None


def build_hardware(question: ProjectionQuestion, cluster: Cluster, gpus: int) -> Hardware:
    """Return the hardware of a job on up to this many GPUs, or raise a `QuestionError`."""
    gpu, evidence = cluster.gpu, Evidence(cautions=list(cluster.cautions))
    uses_fp8, copy_metric = question.precision == "fp8", HBM_COPY if gpu else HOST_COPY

    def speed(name: str, metric: str, unit: str, peak: float | None, share: float = 1) -> float:
        if summary := cluster.summary(metric):
            value, node, _ = summary.slowest_part
            evidence.slow_nodes.add(node)
            return evidence.add("measured", name, value, unit, f"{metric} on {node}, the slowest")
        if gpu and peak:
            detail = f"{share:.0%} of the data sheet's {peak / gpu.dies:,.0f}"
            return evidence.add("assumed", name, share * peak / gpu.dies, unit, detail)
        if gpu:
            raise QuestionError(f"precision: the {gpu.usual_name} has no FP8")
        benchmark = metric.partition(".")[0]
        raise QuestionError(f"nodes: they have no GPUs, and no result of the {benchmark} benchmark")

    peaks, share = (gpu.peaks, SUSTAINED_SHARE * gpu.gemm_share) if gpu else (Peaks(), 0)
    memory = _memory_gib(cluster, evidence)
    tflops = speed("BF16 GEMM", GEMM, "TFLOP/s", peaks.bf16_tflops, share)
    fp8 = speed("FP8 GEMM", FP8_GEMM, "TFLOP/s", peaks.fp8_tflops, share) if uses_fp8 else None
    gbs = speed("Memory bandwidth", copy_metric, "GB/s", peaks.hbm_gbs, HBM_SHARE)
    within = between = None
    if gpu and cluster.gpus_per_node > 1:
        peak = _link_peak(gpu, cluster.gpus_per_node)
        busbw = GB * speed("All-reduce within a node", IN_NODE_METRIC, "GB/s", peak, LINK_SHARE)
        within = assumed_links(busbw, 1, cluster.gpus_per_node)
        if cluster.allreduce:
            within = Links(cluster.allreduce, cluster.allreduce.bus_bandwidth / busbw)
    if gpus > cluster.gpus_per_node:
        between = _between_nodes(cluster, gpus, within, question.network_gbps, evidence)
    return Hardware(
        name=gpu.usual_name if gpu else "CPU",
        memory=memory * GIB,
        peak_flops=TERA * peaks.bf16_tflops / gpu.dies if gpu and peaks.bf16_tflops else None,
        flops=TERA * tflops,
        fp8_flops=fp8 and TERA * fp8,
        bandwidth=GB * gbs,
        network=Network(cluster.gpus_per_node, within, between, bool(gpu and gpu.full_mesh)),
        evidence=evidence,
    )


def _memory_gib(cluster: Cluster, evidence: Evidence) -> float:
    if (gpu := cluster.gpu) and gpu.memory_gib:
        return evidence.add("assumed", "Memory", gpu.memory_gib / gpu.dies, "GiB", "the data sheet")
    sizes = (
        sum(numa.memory_bytes or 0 for numa in node.inventory.numa_nodes) for node in cluster.nodes
    )
    if not (smallest := min((size for size in sizes if size > 0), default=0)):
        raise QuestionError("nodes: they have no GPUs, and the size of their memory is not known")
    return evidence.add("measured", "Memory", smallest / GIB, "GiB", "the smallest node's")


def _link_peak(gpu: GpuModel, per_node: int) -> float | None:
    """Return the GB/s at which a GPU can send to the others of its node."""
    peaks = gpu.peaks
    if gpu.full_mesh and peaks.xgmi_link_gbs:
        return peaks.xgmi_link_gbs * (per_node - 1)
    return peaks.all_links_gbs or peaks.pcie_gbs


def _between_nodes(
    cluster: Cluster, gpus: int, within: Links | None, gbps: float | None, evidence: Evidence
) -> Links:
    """Return the links between nodes: as given, as measured, or by the rate of their NICs."""
    name, per_node = "All-reduce between nodes", cluster.gpus_per_node
    if not gbps and (links := _measured_links(cluster, -(-gpus // per_node), evidence)):
        model, slowdown = links
        detail = f"an all-reduce of {model.ranks:,} ranks, at the pace of the slowest link"
        evidence.add("measured", name, model.bus_bandwidth / slowdown / GB, "GB/s", detail)
        return links
    gbps = gbps or _nic_gbps(cluster, evidence)
    busbw = NIC_SHARE * per_node * gbps / 8
    detail = f"{NIC_SHARE:.0%} of {gbps:g} Gb/s for each GPU"
    if within and (limit := within.model.bus_bandwidth / within.slowdown / GB) < busbw:
        busbw, detail = limit, f"as within a node, since {gbps:g} Gb/s for each GPU is faster"
    evidence.add("assumed", name, busbw, "GB/s", detail)
    return assumed_links(GB * busbw, 2, 2 * per_node)


def _measured_links(cluster: Cluster, nodes: int, evidence: Evidence) -> Links | None:
    """Return the links that the forecast would use. A test with gloo says nothing about GPUs."""
    if runs := [run for run in cluster.fabric_runs if (run.backend == "gloo") != bool(cluster.gpu)]:
        forecast = forecast_between_nodes(nodes, GIB, runs, cluster.summary(IN_NODE_METRIC))
        evidence.slow_nodes |= {member.node for member in forecast.slowest}
        evidence.cautions += [f"Not covered: {gap}" for gap in forecast.unseen]
        evidence.cautions += forecast.allreduce.cautions if forecast.allreduce else []
        return forecast.links
    if not cluster.gpu and (model := cluster.allreduce):
        return Links(replace(model, nodes=model.ranks))  # each of its ranks stands for a node
    return None


def _nic_gbps(cluster: Cluster, evidence: Evidence) -> float:
    """Return the slowest node's NIC rate for each GPU, or else the fastest that PCIe can feed."""
    per_node = cluster.gpus_per_node
    rates = (
        (sum(nlargest(per_node, (nic.rate_gbps or 0 for nic in inventory.nics))), name)
        for name, inventory, _ in cluster.nodes
    )
    if slowest := min((each for each in rates if each[0]), default=None):
        evidence.slow_nodes.add(slowest[1])
        return slowest[0] / per_node
    if cluster.nodes:
        evidence.cautions.append(
            "These nodes have no active RDMA NIC, so give the network's speed."
        )
    return 200 if cluster.gpu and cluster.gpu.peaks.pcie_gbs == PCIE_4 else 400
