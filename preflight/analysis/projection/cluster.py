"""The nodes that a job would run on: from a data sheet, from saved reports, or from a server."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_high
from typing import NamedTuple

from preflight.analysis.allreduce_model import MIN_GBS, AllReduceModel, model_from_sweep
from preflight.analysis.forecast import IN_NODE_METRIC, PartValue, PastFabricRun, SpeedSummary
from preflight.analysis.gpu_names import find_gpu
from preflight.analysis.stragglers.cohorts import Cohort, select_measurements
from preflight.model.benchmarks import spec_for_metric
from preflight.model.hardware import GpuModel
from preflight.model.questions.common import QuestionError, format_node_list
from preflight.model.questions.projection import Precision
from preflight.model.report import CPU_BACKENDS, WHOLE_NODE, Inventory, Measurement, Report

GPUS_PER_NODE = 8  # of a data sheet
GEMM, FP8_GEMM, HBM_COPY, HOST_COPY = "gemm.bf16", "fp8.gemm", "hbm.copy", "hostmem.copy"


class Node(NamedTuple):
    """What is known of one node."""

    name: str
    inventory: Inventory
    speeds: dict[str, float]  # of its slowest part, by metric

    def is_speed(self, test: Measurement | Cohort) -> bool:
        """Return whether a test's result is a speed of what the node would train on.

        With GPUs, a run on the CPU is not, and nor is an all-reduce among only some of them.
        """
        spec, gpus = spec_for_metric(test.metric), len(self.inventory.gpus)
        is_on_gpus = test.backend not in CPU_BACKENDS and test.params.get("ranks", gpus) == gpus
        return spec is not None and test.unit == spec.unit and (is_on_gpus or not gpus)


@dataclass(frozen=True)
class Cluster:
    """Nodes of one kind, and what has been measured on them. A data sheet has no nodes."""

    gpu: GpuModel | None  # None if they train on their CPUs, with one thread on each node
    gpus_per_node: int
    node_count: int
    nodes: Sequence[Node] = ()
    allreduce: AllReduceModel | None = None  # within one of the nodes
    fabric_runs: Sequence[PastFabricRun] = ()
    cautions: Sequence[str] = ()

    def with_node_replaced(self, name: str) -> "Cluster":
        """Return the cluster with this node replaced by one as fast as the others."""
        runs = [replace(run, latest_for={*run.latest_for} - {name}) for run in self.fabric_runs]
        nodes = [node for node in self.nodes if node.name != name]
        # What only that node has measured is still the best guess for the others.
        known = {metric for node in nodes for metric in node.speeds}
        unique = {m: v for node in self.nodes for m, v in node.speeds.items() if m not in known}
        nodes[0] = nodes[0]._replace(speeds=nodes[0].speeds | unique)
        return replace(self, nodes=nodes, fabric_runs=runs)

    def summary(self, metric: str) -> SpeedSummary | None:
        """Return the typical and the slowest node at a metric, or None if none measured it."""
        values = [
            PartValue(max(node.speeds[metric], MIN_GBS), node.name, WHOLE_NODE)
            for node in self.nodes
            if metric in node.speeds
        ]
        if not values:
            return None
        return SpeedSummary(metric, "", len(values), median_high(values).value, min(values))


def metrics_for(has_gpus: bool, precision: Precision) -> list[str]:
    """Return the benchmark results that a projection uses."""
    compute = [GEMM, FP8_GEMM] if precision == "fp8" else [GEMM]
    return [*compute, HBM_COPY if has_gpus else HOST_COPY, IN_NODE_METRIC]


def cluster_from_data_sheet(name: str) -> Cluster:
    """Return one node of eight such GPUs, or of four MI300As."""
    gpu = find_gpu(name)
    return Cluster(gpu, 4 if gpu.is_apu else GPUS_PER_NODE, 1)


def cluster_from_nodes(nodes: Sequence[Node], node_count: int) -> Cluster:
    """Return the cluster that these nodes form, or raise a `QuestionError` if their GPUs differ."""
    by_model: dict[str | None, set[str]] = {}
    for node in nodes:
        for gpu in node.inventory.gpus:
            by_model.setdefault(gpu.model, set()).add(node.name)
            if gpu.partition not in (None, "SPX", "whole"):
                raise QuestionError(
                    f"nodes: {node.name} has its GPUs partitioned, as {gpu.partition}"
                )
    if len(by_model) > 1:
        kinds = (f"{model} in {format_node_list(names)}" for model, names in by_model.items())
        raise QuestionError(f"nodes: a job needs one model of GPU, but there is {', '.join(kinds)}")
    if not by_model:
        return Cluster(None, 1, node_count, nodes)
    counts = Counter(len(node.inventory.gpus) for node in nodes if node.inventory.gpus)
    per_node, cautions = max(counts, key=lambda count: (counts[count], count)), []
    if odd := [node.name for node in nodes if len(node.inventory.gpus) != per_node]:
        cautions.append(f"This counts {per_node} GPUs a node, unlike in {format_node_list(odd)}.")
    nodes = [node for node in nodes if node.inventory.gpus]
    return Cluster(find_gpu(str(*by_model)), per_node, node_count, nodes, cautions=cautions)


def cluster_from_reports(reports: Iterable[Report]) -> Cluster:
    """Return the cluster that saved reports describe, by each node's latest result of each kind."""
    in_order = sorted(reports, key=lambda report: report.time)
    nodes = {r.node: Node(r.node, r.inventory, {}) for r in in_order if r.inventory}
    if not nodes:
        raise QuestionError("report: it has no inventory; save one with `preflight bench --json`")
    allreduce = None
    for report in in_order:
        if node := nodes.get(report.node):
            results = [result for result in report.measurements if node.is_speed(result)]
            speeds = [
                (per_thread(median(r.samples), r), r.metric) for r in select_measurements(results)
            ]
            node.speeds.update((metric, speed) for speed, metric in sorted(speeds, reverse=True))
            allreduce = _allreduce_model(results) or allreduce
    return replace(cluster_from_nodes(list(nodes.values()), len(nodes)), allreduce=allreduce)


def per_thread(value: float, test: Measurement | Cohort) -> float:
    """Return one thread's share of a result that several threads reached together."""
    threads = test.params.get("threads")
    return value / threads if isinstance(threads, int) and threads > 0 else value


def _allreduce_model(results: Iterable[Measurement]) -> AllReduceModel | None:
    sweep = [result for result in results if result.metric == IN_NODE_METRIC]
    busbw: dict[float, float] = {
        size: median(result.samples)
        for result in sweep
        if isinstance(size := result.params.get("bytes"), int) and size > 0
    }
    if not busbw:
        return None
    return model_from_sweep(busbw, sweep[0].params.get("ranks"), sweep[0].backend)
