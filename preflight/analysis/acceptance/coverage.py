"""Finds what a delivered node was not tested for, and gives the command that would test it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from preflight.analysis.acceptance.speeds import BenchmarkResults
from preflight.analysis.floors import floor_for_gpus
from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.fabric import FABRIC_CHECK as FABRIC
from preflight.model.fabric import FabricVerdict
from preflight.model.questions.acceptance import AcceptanceRemark
from preflight.model.report import Inventory
from preflight.model.units import format_size

BURN_IN = "`preflight burn-in LIST`"
HEATING_METRIC = "gemm.bf16"

PartCounts = Mapping[str, int]  # by metric


def untested(check: str, message: str, remedy: str = BURN_IN) -> AcceptanceRemark:
    """Return a remark that leaves a node's acceptance incomplete."""
    return AcceptanceRemark(kind="untested", check=check, message=message, remedy=remedy)


def count_measured_parts(name: str, results: Iterable[BenchmarkResults]) -> PartCounts:
    """Return on how many of a node's parts each metric was measured."""
    parts = defaultdict[str, set[str]](set)
    for result in results:
        parts[result.cohort.metric].update(result.delivered[name].speeds)
    return {metric: len(names) for metric, names in parts.items()}


def benchmark_gaps(
    name: str, inventory: Inventory, results: Sequence[BenchmarkResults], peer_counts: PartCounts
) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each benchmark that a node lacks, or ran on too few parts.

    `results` are those in which the node has a recent run. `peer_counts` is the most that any
    delivered node with the same GPU model ran.
    """
    if not results:
        yield untested("benchmarks", "no recent benchmark run")
        return
    counts, expected = count_measured_parts(name, results), dict(peer_counts)
    for metric, count in _required_counts(len(inventory.gpus)).items():
        expected[metric] = max(expected.get(metric, 0), count)
    for metric, count in sorted(expected.items()):
        if metric not in counts:
            yield untested(metric, "no recent run of this benchmark")
        elif counts[metric] < count:
            yield untested(metric, f"ran on {counts[metric]} parts, expected {count}")
    sustained = {result.cohort.metric for result in results if result.cohort.is_sustained}
    if not (HEATING_METRIC in sustained if inventory.gpus else sustained):
        yield untested("benchmarks", "no sustained benchmark has run")
    yield from _floors_not_run(inventory, {t.cohort.metric for t in results if t.cohort.floor})


class _NodeFabricRun(NamedTuple):
    summary: FabricRunSummary
    rails: set[str]
    why_not_passed: str  # empty if the node passed


class FabricCoverage:
    """The recent fabric runs of a delivery's nodes."""

    def __init__(self, names: Iterable[str]) -> None:
        self._runs: dict[str, list[_NodeFabricRun]] = {name: [] for name in names}

    def add(self, summary: FabricRunSummary, verdict: FabricVerdict) -> None:
        """Add a run, which must be older than all that were added before.

        Runs are many and large, so a node keeps none that a newer run of the same kind covers.
        """
        if not (names := self._runs.keys() & _expand(summary.nodes)):
            return
        rails, passing = {rail.name for rail in verdict.rails}, _expand(verdict.passing)
        for name in names:
            newer = (run for run in self._runs[name] if _is_same_kind(run.summary, summary))
            if not any(rails <= run.rails for run in newer):
                why_not_passed = _why_not_passed(name, verdict, passing)
                self._runs[name].append(_NodeFabricRun(summary, rails, why_not_passed))

    def evaluate(
        self, name: str, inventory: Inventory, is_simulated: bool
    ) -> tuple[list[FabricRunSummary], list[str], list[AcceptanceRemark]]:
        """Return the runs that count for a node, the rails that passed, and what is untested.

        The newest run that tested a rail decides whether it passed.
        """
        used_runs: list[FabricRunSummary] = []
        rail_passed: dict[str, bool] = {}
        gap, why_no_run = "", "no recent fabric run"
        for summary, rails, why_not_passed in self._runs[name]:
            if summary.simulated and not is_simulated:
                continue
            if summary.backend == "gloo" and inventory.gpus:
                why_no_run = "its fabric runs used gloo, which tests neither RDMA nor the GPUs"
                continue
            if new_rails := rails - rail_passed.keys():
                used_runs.append(summary)
                rail_passed |= dict.fromkeys(new_rails, not why_not_passed)
                gap = gap or why_not_passed
        passed = sorted(rail for rail, has_passed in rail_passed.items() if has_passed)
        # A node may have more NICs than rails, for storage, but seldom more rails than GPUs.
        expected = min(len(inventory.nics), len(inventory.gpus))
        if not rail_passed:
            gap = why_no_run
        elif not gap and len(passed) < expected:
            gap = f"tested on {len(passed)} rails, expected {expected}"
        remedy = f"{BURN_IN}, or `srun preflight fabric` on it together with healthy nodes"
        return used_runs, passed, [untested(FABRIC, gap, remedy)] if gap else []


def _required_counts(gpus: int) -> PartCounts:
    """Return on how many parts acceptance needs each metric. A collective needs two GPUs."""
    return {
        metric: 1 if spec.is_collective else gpus
        for spec in BENCHMARKS.values()
        if spec.needed_for_acceptance and gpus >= (2 if spec.is_collective else 1)
        for metric in spec.metrics
    }


def _floors_not_run(inventory: Inventory, compared: set[str]) -> Iterator[AcceptanceRemark]:
    """Yield a remark for each of the node's floors whose metric is not in `compared`."""
    for spec in BENCHMARKS.values():
        floor = spec.floor
        if floor and len(inventory.gpus) == floor.gpus and floor_for_gpus(floor, inventory.gpus):
            workload = f"{spec.rccl_program} at {format_size(floor.size)}"
            message = f"the workload of the published floor was not run ({workload})"
            remedy = f"Install rccl-tests on the node, then run {BURN_IN}"
            for metric in sorted(spec.metrics.keys() - compared):
                yield untested(metric, message, remedy)


def _is_same_kind(one: FabricRunSummary, other: FabricRunSummary) -> bool:
    return (one.backend, one.simulated) == (other.backend, other.simulated)


def _why_not_passed(name: str, verdict: FabricVerdict, passing: set[str]) -> str:
    if any(fallback.node == name for fallback in verdict.fallbacks):
        return "its fabric run fell back to TCP"
    if name in passing:
        return ""
    reason = verdict.why_untested.get(name, "it was slow, or the result was inconclusive")
    return f"it did not pass its fabric run: {reason}"


def _expand(nodes: str) -> set[str]:
    return set(hostlist.expand(nodes)) if nodes else set()
