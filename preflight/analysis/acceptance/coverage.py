"""What a node was not tested for, and the command that would test it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from preflight.analysis.acceptance.speeds import Trial
from preflight.analysis.floors import floor_for_gpus
from preflight.model import hostlist
from preflight.model.api import FabricRunSummary
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.fabric import FABRIC_CHECK as FABRIC
from preflight.model.fabric import Verdict
from preflight.model.questions.acceptance import AcceptanceRemark
from preflight.model.report import Inventory
from preflight.model.units import size

BURN_IN = "`preflight burn-in LIST`"
HEATS_THE_GPUS = "gemm.bf16"

Counts = Mapping[str, int]  # of parts, by metric


def untested(check: str, message: str, remedy: str = BURN_IN) -> AcceptanceRemark:
    return AcceptanceRemark(kind="untested", check=check, message=message, remedy=remedy)


def parts_measured(name: str, trials: Iterable[Trial]) -> Counts:
    parts = defaultdict[str, set[str]](set)
    for trial in trials:
        parts[trial.cohort.metric].update(trial.ours[name].speeds)
    return {metric: len(each) for metric, each in parts.items()}


def benchmark_gaps(
    name: str, has: Inventory, trials: Sequence[Trial], others_ran: Counts
) -> Iterator[AcceptanceRemark]:
    """`trials` are those in which the node has a recent run."""
    if not trials:
        yield untested("benchmarks", "no recent benchmark")
        return
    ran, wanted = parts_measured(name, trials), dict(others_ran)
    for metric, count in _needed_parts(len(has.gpus)).items():
        wanted[metric] = max(wanted.get(metric, 0), count)
    for metric, count in sorted(wanted.items()):
        if metric not in ran:
            yield untested(metric, "no recent run of this benchmark")
        elif ran[metric] < count:
            yield untested(metric, f"run on {ran[metric]} parts, expected {count}")
    sustained = {trial.cohort.metric for trial in trials if trial.is_sustained}
    if not (HEATS_THE_GPUS in sustained if has.gpus else sustained):
        yield untested("benchmarks", "no sustained run, so it was not measured hot")
    yield from _floors_not_run(has, {t.cohort.metric for t in trials if t.cohort.floor})


def _needed_parts(gpus: int) -> Counts:
    """Returns on how many parts acceptance needs each metric. A collective needs two GPUs."""
    return {
        metric: 1 if spec.is_collective else gpus
        for spec in BENCHMARKS.values()
        if spec.needed_for_acceptance and gpus >= (2 if spec.is_collective else 1)
        for metric in spec.metrics
    }


def _floors_not_run(has: Inventory, compared: set[str]) -> Iterator[AcceptanceRemark]:
    """Yields a remark for each of the node's floors whose metric is not in `compared`."""
    for spec in BENCHMARKS.values():
        floor = spec.floor
        if floor and len(has.gpus) == floor.gpus and floor_for_gpus(floor, has.gpus):
            workload = f"{spec.rccl_program} at {size(floor.size)}"
            message = f"the workload of the published floor was not run ({workload})"
            for metric in sorted(spec.metrics.keys() - compared):
                yield untested(metric, message, f"Install rccl-tests there, then {BURN_IN}")


class FabricCoverage:
    def __init__(self, names: Iterable[str]) -> None:
        self._runs: dict[str, list[tuple[FabricRunSummary, set[str], str]]] = {n: [] for n in names}

    def add(self, summary: FabricRunSummary, verdict: Verdict) -> None:
        """The newest first. Runs are many and large, so only what may count is kept."""
        if not (theirs := self._runs.keys() & _names(summary.nodes)):
            return
        rails, passing = {rail.name for rail in verdict.rails}, _names(verdict.passing)
        for name in theirs:
            later = (tested for it, tested, _ in self._runs[name] if _are_alike(it, summary))
            if not any(rails <= tested for tested in later):
                self._runs[name].append((summary, rails, _doubt(name, verdict, passing)))

    def of(
        self, name: str, has: Inventory, is_simulated: bool
    ) -> tuple[list[FabricRunSummary], list[str], list[AcceptanceRemark]]:
        """The runs that count, and the rails that passed. The newest word on a rail stands."""
        counted, passed, why, why_none = [], dict[str, bool](), "", "no recent fabric run"
        for summary, tested, doubt in self._runs[name]:
            if summary.simulated and not is_simulated:
                continue
            if summary.backend == "gloo" and has.gpus:
                why_none = "its fabric runs used gloo, which tests neither RDMA nor the GPUs"
                continue
            if rails := tested - passed.keys():
                counted.append(summary)
                passed, why = passed | dict.fromkeys(rails, not doubt), why or doubt
        good = sorted(rail for rail, is_good in passed.items() if is_good)
        # A node may have more NICs than rails, for storage, but seldom more rails than GPUs.
        wanted = min(len(has.nics), len(has.gpus))
        if not passed:
            why = why_none
        elif not why and len(good) < wanted:
            why = f"tested on {len(good)} rails, expected {wanted}"
        remedy = f"{BURN_IN}, or `srun preflight fabric` on it together with good nodes"
        return counted, good, [untested(FABRIC, why, remedy)] if why else []


def _are_alike(one: FabricRunSummary, other: FabricRunSummary) -> bool:
    return (one.backend, one.simulated) == (other.backend, other.simulated)


def _doubt(name: str, verdict: Verdict, passing: set[str]) -> str:
    if any(each.node == name for each in verdict.fallbacks):
        return "its fabric run fell back to TCP"
    if name in passing:
        return ""
    return f"its fabric run did not clear it: {verdict.why_untested.get(name, 'slow or in doubt')}"


def _names(nodes: str) -> set[str]:
    return set(hostlist.expand(nodes)) if nodes else set()
