"""Forecasts how fast a set of nodes will be, and how often a job on it will fail."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from preflight.analysis.allreduce_model import GB, MIN_GBS, AllReduceModel, Links, TimeCurve
from preflight.model import units
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import FabricVerdict, FaultyPart
from preflight.model.questions.forecast import (
    AllReduceForecast,
    Estimate,
    Reliability,
    SlowestMember,
)

IN_NODE_METRIC = "allreduce.busbw"
COMPUTE_METRICS: dict[str, Literal["compute", "memory"]] = {
    "gemm.bf16": "compute",
    "hbm.copy": "memory",
}
MAX_EXTRAPOLATION = 4  # times the measured size or number of nodes, without a caution
LATENCY_BOUND_BYTES = 2**16  # smaller sizes take about as long

TAIL_PROBABILITY = 0.025  # on each side of a 95% confidence interval
ENOUGH_FAULTS = 5  # with fewer, an interval spans a factor of nine or more
MIN_NODE_SECONDS = 86400  # with less, even the lower bound would only show how new the server is


class PartValue(NamedTuple):
    """One part's measured value."""

    value: float
    node: str
    component: str


@dataclass(frozen=True)
class SpeedSummary:
    """A summary of the set's latest runs of one workload. Higher is better."""

    metric: str
    unit: str
    parts: int
    typical: float
    slowest_part: PartValue

    def slowest(
        self, work: Literal["compute", "memory", "communication"], cost: float | None = None
    ) -> SlowestMember:
        """Describe the slowest part. `cost` is the share of time it adds, if that is known."""
        part, typical = self.slowest_part, self.typical
        return SlowestMember(
            work=work,
            **part._asdict(),
            metric=self.metric,
            typical=typical,
            unit=self.unit,
            cost_pct=100 * (typical / max(part.value, MIN_GBS) - 1 if cost is None else cost),
        )


@dataclass(frozen=True)
class PastFabricRun:
    """A fabric run in which some nodes of the set took part."""

    backend: str
    bytes: int  # of its pair tests
    verdict: FabricVerdict
    latest_for: Collection[str]  # the nodes of the set that no later run has tested

    @property
    def rails(self) -> dict[str, float]:
        """The typical speed in GB/s of each rail that worked."""
        typical = {rail.name: rail.typical_gbs or 0 for rail in self.verdict.rails}
        return {name: gbs for name, gbs in typical.items() if gbs > MIN_GBS}

    @property
    def final_allreduce(self) -> AllReduceModel | None:
        """The all-reduce across all nodes that ended the run, if it succeeded."""
        allreduce = self.verdict.baseline
        if not allreduce or allreduce.error or allreduce.is_wrong:
            return None
        size, ranks, gbs = allreduce.bytes, allreduce.ranks, allreduce.gbs or 0
        if gbs < MIN_GBS or not ranks >= allreduce.nodes > 1:
            return None
        largest = size, size * bus_factor("allreduce", ranks) / (gbs * GB)
        curve = TimeCurve([*(point for point in allreduce.smaller if point[0] < size), largest])
        return AllReduceModel(curve, allreduce.nodes, ranks, self.backend)


@dataclass
class CommunicationForecast:
    """The communication forecast, its slowest members, and what it does not cover."""

    allreduce: AllReduceForecast | None = None
    slowest: list[SlowestMember] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    links: Links | None = None  # what predicted `allreduce`, and can predict other collectives


def slowest_compute_parts(speeds: Mapping[str, SpeedSummary]) -> list[SlowestMember]:
    """Return the slowest part at compute and at memory bandwidth, where there are several parts."""
    return [
        speeds[metric].slowest(work)
        for metric, work in COMPUTE_METRICS.items()
        if metric in speeds and speeds[metric].parts > 1
    ]


def forecast_within_node(group: AllReduceModel, size: int) -> CommunicationForecast:
    """Forecast an all-reduce of `size` bytes within one node."""
    source = f"its own benchmark, {_format_sizes(group)}"
    return CommunicationForecast(_forecast(group, size, 1, 1, source, []))


def forecast_between_nodes(
    nodes: int, size: int, runs: Sequence[PastFabricRun], within: SpeedSummary | None
) -> CommunicationForecast:
    """Forecast an all-reduce of `size` bytes across this many nodes.

    `runs` are of one backend, the newest first. `within` is the nodes' own all-reduce speed. The
    measured all-reduce is slowed by the set's worst rail or worst node, whichever costs more.
    """
    if not (run := choose_run(runs, nodes)):
        gap = "The links between these nodes, as all their fabric tests failed."
        return CommunicationForecast(unseen=[gap])
    # With gloo a node is one rank, so nothing crosses the links within it.
    within = None if run.backend == "gloo" else within
    typical_within = max(within.typical, MIN_GBS) if within else math.inf
    slow = [
        fault
        for fabric_run in runs
        for fault in (*fabric_run.verdict.culprits, *fabric_run.verdict.inconclusive)
        if fault.node in fabric_run.latest_for
    ]
    worst = min(slow, key=_remaining_share, default=None)
    if worst and _remaining_share(worst) < MIN_GBS:
        gap = f"The all-reduce time, as it would not finish: {worst}."
        return CommunicationForecast(unseen=[gap])

    typical = min(_rail_bandwidth(run, []), typical_within)
    rail_slowdown = typical / min(_rail_bandwidth(run, slow), typical_within)
    node_slowdown = max(typical / max(within.slowest_part.value, MIN_GBS), 1) if within else 1
    cautions = []
    if group := run.final_allreduce:
        source = f"an all-reduce on {group.nodes:,} nodes, {_format_sizes(group)}"
        # Between two nodes a tree sends each byte once, which no larger group can match.
        is_optimistic = group.nodes == 2 < nodes and run.backend != "gloo"
        scale = max(group.bus_bandwidth / (typical * GB), 1) if is_optimistic else 1
    else:
        group, scale = _group_from_pairs(run, typical), 1
        rails = units.format_count(len(run.rails), "rail")
        source = f"pairs of nodes on {rails}, {_format_sizes(group)}"
        cautions.append(
            "Only pairs of nodes were measured. An all-reduce across all of them is usually slower."
        )
    if any(fault.node is None for fault in run.verdict.culprits):  # its alert gives the details
        source += ", while the fabric had a fault"

    slowdown = scale * max(rail_slowdown, node_slowdown)
    forecast = _forecast(group, size, nodes, slowdown, source, cautions)
    cost = forecast.seconds / group.seconds(size, nodes, scale) - 1
    if worst and rail_slowdown >= node_slowdown:
        slowest = [_slowest_rail(worst, cost)]
    else:
        slowest = [within.slowest("communication", cost)] if within else []
    return CommunicationForecast(forecast, slowest, links=Links(group, slowdown))


def choose_run(runs: Sequence[PastFabricRun], nodes: int) -> PastFabricRun | None:
    """Return the newest run with a final all-reduce, unless another is far nearer in node count."""

    def distance(run: PastFabricRun) -> float:
        if not (group := run.final_allreduce):
            return math.inf
        return max(math.ceil(abs(math.log(group.nodes / nodes, MAX_EXTRAPOLATION))), 1)

    return min((run for run in runs if run.rails), key=distance, default=None)


def _remaining_share(fault: FaultyPart) -> float:
    return 1 - fault.loss_pct / 100


def _rail_bandwidth(run: PastFabricRun, slow: Sequence[FaultyPart]) -> float:
    """Return the bus bandwidth that the rails allow. A ring is as fast as its slowest link."""
    speeds = []
    for rail, gbs in run.rails.items():
        # A rail that this run knows by another name may be any of them.
        on_this_rail = [f for f in slow if rail in f.rails or not run.rails.keys() & f.rails]
        speeds.append(gbs * min([1, *map(_remaining_share, on_this_rail)]))
    if run.backend == "gloo":  # each all-reduce takes one rail, in turn
        return 1 / fmean(1 / gbs for gbs in speeds)
    return len(speeds) * min(speeds)  # each rail's rings carry an equal share, all at once


def _group_from_pairs(run: PastFabricRun, gbs: float) -> AllReduceModel:
    """Model the pair tests as an all-reduce on two nodes, with a GPU for each rail."""
    rails = 1 if run.backend == "gloo" else len(run.rails)
    size, ranks = run.bytes * rails, 2 * rails
    seconds = size * bus_factor("allreduce", ranks) / (gbs * GB)
    return AllReduceModel(TimeCurve([(size, seconds)]), 2, ranks, run.backend)


def _slowest_rail(fault: FaultyPart, cost: float) -> SlowestMember:
    return SlowestMember(
        work="communication",
        node=fault.node or "",
        component=fault.component,
        metric="fabric.busbw",
        value=fault.gbs,
        typical=fault.expected_gbs,
        unit="GB/s",
        cost_pct=100 * cost,
    )


def _forecast(
    group: AllReduceModel,
    size: int,
    nodes: int,
    slowdown: float,
    source: str,
    cautions: list[str],
) -> AllReduceForecast:
    seconds, ranks = group.seconds(size, nodes, slowdown), group.ranks_on(nodes)
    return AllReduceForecast(
        seconds=seconds,
        busbw_gbs=size * bus_factor("allreduce", ranks) / seconds / GB,
        latency_seconds=group.seconds(0, nodes) or None,
        ranks=ranks,
        backend=group.backend,
        source=source,
        cautions=[*_extrapolation_cautions(group, size, nodes), *cautions],
    )


def _extrapolation_cautions(group: AllReduceModel, size: int, nodes: int) -> Iterator[str]:
    equivalent, sizes = group.equivalent_size(size, nodes), group.curve.sizes
    shows_latency = len(sizes) > 1 and sizes[0] <= LATENCY_BOUND_BYTES
    if nodes > MAX_EXTRAPOLATION * group.nodes:
        yield (
            f"This is extrapolated from {group.nodes:,} nodes to {nodes:,}, so it misses "
            "congestion between switches. Expect a longer time."
        )
    elif MAX_EXTRAPOLATION * nodes < group.nodes:
        yield f"This is extrapolated from {group.nodes:,} nodes to {nodes:,}, which may be faster."
    if equivalent > MAX_EXTRAPOLATION * sizes[-1]:
        factor = equivalent / sizes[-1]
        yield f"This is extrapolated to {factor:,.0f} times the largest size measured."
    elif MAX_EXTRAPOLATION * equivalent < sizes[0] and not shows_latency:
        yield "Only much larger sizes were measured, so the latency is uncertain and may be higher."


def _format_sizes(group: AllReduceModel) -> str:
    ends = group.curve.sizes[0], group.curve.sizes[-1]
    return "at " + " to ".join(dict.fromkeys(map(units.format_size, ends)))


class FaultCount(NamedTuple):
    """How many faults were seen, in how much observed time."""

    faults: int
    node_seconds: float


def estimate_reliability(
    nodes: int, own: FaultCount, fleet: FaultCount, checkpoint_seconds: float
) -> Reliability | None:
    """Estimate the mean time between failures and the checkpoint interval, given enough history.

    Any node's fault ends a synchronous job, so the nodes' rates add up.
    """
    if not own.node_seconds:
        return None
    uses_fleet = _can_use_fleet_rate(own, fleet)
    history = fleet if uses_fleet else own
    if history.node_seconds < MIN_NODE_SECONDS:
        return None
    fewest, most = poisson_interval(history.faults)
    observed_seconds = history.node_seconds / nodes
    low = observed_seconds / most
    mtbf = observed_seconds / history.faults if history.faults else None
    high = observed_seconds / fewest if history.faults else None
    return Reliability(
        mtbf=Estimate(seconds=mtbf, low=low, high=high),
        source="fleet" if uses_fleet else "set",
        faults=history.faults,
        node_days=history.node_seconds / 86400,
        own_faults=own.faults,
        checkpoint_seconds=checkpoint_seconds,
        checkpoint_every=Estimate(
            seconds=mtbf and young_daly_interval(checkpoint_seconds, mtbf),
            low=young_daly_interval(checkpoint_seconds, low),
            high=high and young_daly_interval(checkpoint_seconds, high),
        ),
        overhead_pct=100 * checkpoint_overhead(checkpoint_seconds, mtbf or low),
    )


def young_daly_interval(checkpoint: float, mtbf: float) -> float:
    """Return the time between checkpoints that loses the least work, by Young and Daly."""
    return math.sqrt(2 * checkpoint * mtbf)


def checkpoint_overhead(checkpoint: float, mtbf: float) -> float:
    """Return the share of time that checkpoints and lost work take at the Young-Daly interval.

    This is Daly's exact form, since the first-order one passes 100% where faults are frequent.
    """
    work = young_daly_interval(checkpoint, mtbf)
    expected_faults = (work + checkpoint) / mtbf
    return 1 - work / mtbf * math.exp(-expected_faults) / -math.expm1(-expected_faults)


def poisson_interval(count: int) -> tuple[float, float]:
    """Return Garwood's exact confidence interval for a Poisson mean, given one count."""
    fewest = _solve_poisson_mean(count - 1, 1 - TAIL_PROBABILITY) if count else 0
    return fewest, _solve_poisson_mean(count, TAIL_PROBABILITY)


def _can_use_fleet_rate(own: FaultCount, fleet: FaultCount) -> bool:
    """Return whether the set has too few faults of its own, and they fit the fleet's rate."""
    if own.faults >= ENOUGH_FAULTS or fleet.faults <= own.faults or not fleet.node_seconds:
        return False
    fewest, most = poisson_interval(own.faults)
    return fewest <= fleet.faults * own.node_seconds / fleet.node_seconds <= most


def _solve_poisson_mean(count: int, probability: float) -> float:
    """Find, by bisection, the mean at which at most `count` events have this probability."""
    half_width = 5 * math.sqrt(count) + 5
    low, high = max(count - half_width, 0), count + half_width
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _poisson_cdf(count, middle) > probability else (low, middle)
    return (low + high) / 2


def _poisson_cdf(count: int, mean: float) -> float:
    first = max(0, int(mean - 10 * math.sqrt(mean) - 10))  # the terms before it vanish
    logs = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(first, count + 1))
    return sum(map(math.exp, logs))
