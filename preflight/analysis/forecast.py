"""The speed of a set of nodes, from their benchmarks and from the fabric runs that they were in."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from preflight.analysis.allreduce_model import Curve, Group
from preflight.model import hostlist, units
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import Culprit, Verdict
from preflight.model.questions.forecast import AllReduceForecast, SlowestMember

WITHIN = "allreduce.busbw"
COMPUTING: dict[str, Literal["compute", "memory"]] = {"gemm.bf16": "compute", "hbm.copy": "memory"}
FAR = 4  # times the measured size or number of nodes
ALL_LATENCY_BYTES = 2**16  # smaller sizes take about as long
GB = 1e9
LEAST_GBS = 1e-9  # below it, nothing moved


class Part(NamedTuple):
    value: float
    node: str
    component: str


@dataclass(frozen=True)
class Speeds:
    """The set's latest runs of one workload. Higher is better."""

    metric: str
    unit: str
    parts: int
    typical: float
    least: Part

    def slowest(
        self, work: Literal["compute", "memory", "communication"], cost: float | None = None
    ) -> SlowestMember:
        part, typical = self.least, self.typical
        return SlowestMember(
            work=work,
            **part._asdict(),
            metric=self.metric,
            typical=typical,
            unit=self.unit,
            cost_pct=100 * (typical / part.value - 1 if cost is None else cost),
        )


@dataclass(frozen=True)
class Run:
    """A fabric run that some of the set were in."""

    backend: str
    bytes: int  # of its pair tests
    verdict: Verdict
    latest_for: Collection[str]  # those of the set that no later run has tested

    @property
    def rails(self) -> dict[str, float]:
        usual = {rail.name: rail.typical_gbs or 0 for rail in self.verdict.rails}
        return {name: gbs for name, gbs in usual.items() if gbs > LEAST_GBS}

    @property
    def closing(self) -> Group | None:
        it = self.verdict.baseline
        if not it or it.error or it.is_wrong or not it.ranks >= it.nodes > 1:
            return None
        if not it.gbs or it.gbs < LEAST_GBS:
            return None
        largest = it.bytes, it.bytes * bus_factor("allreduce", it.ranks) / (it.gbs * GB)
        smaller = [point for point in it.smaller if point[0] < it.bytes]
        return Group(Curve([*smaller, largest]), it.nodes, it.ranks, self.backend)


@dataclass
class Outlook:
    allreduce: AllReduceForecast | None = None
    slowest: list[SlowestMember] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)


def slowest_at_computing(speeds: Mapping[str, Speeds]) -> list[SlowestMember]:
    return [
        speeds[metric].slowest(work)
        for metric, work in COMPUTING.items()
        if metric in speeds and speeds[metric].parts > 1
    ]


def within_a_node(group: Group, size: int) -> Outlook:
    source = f"its own benchmark, {_sizes(group)}"
    return Outlook(_forecast(group, size, 1, 1, source, []))


def between_nodes(nodes: int, size: int, runs: Sequence[Run], within: Speeds | None) -> Outlook:
    """`runs` are of one backend, the newest first."""
    if not (run := nearest(runs, nodes)):
        return Outlook(unseen=["Any test between these nodes that succeeded; see the fabric runs."])
    # With gloo a node is one rank, so nothing crosses the links within it.
    within = None if run.backend == "gloo" else within
    usual_within = within.typical if within else math.inf
    slow = [
        each
        for its in runs
        for each in (*its.verdict.culprits, *its.verdict.inconclusive)
        if each.node in its.latest_for
    ]
    worst = min(slow, key=_share, default=None)
    if worst and _share(worst) < LEAST_GBS:
        return Outlook(unseen=[f"An all-reduce that would finish: {worst}."])

    usual = min(_across(run, []), usual_within)
    by_rails = usual / min(_across(run, slow), usual_within)
    by_node = max(usual / within.least.value, 1) if within else 1
    cautions = list(_shared_faults(runs))
    if group := run.closing:
        source = f"an all-reduce on {group.nodes:,} nodes, {_sizes(group)}"
        # Between two nodes a tree sends each byte once, which no larger group can match.
        is_flattered = group.nodes == 2 < nodes and run.backend != "gloo"
        scale = max(group.bus_bandwidth / (usual * GB), 1) if is_flattered else 1
    else:
        group, scale = _from_pairs(run, usual), 1
        source = f"pairs of nodes on {units.counted(len(run.rails), 'rail')}, {_sizes(group)}"
        cautions.append("Only pairs were measured. A whole ring is seldom as fast.")

    forecast = _forecast(group, size, nodes, scale * max(by_rails, by_node), source, cautions)
    cost = forecast.seconds / group.seconds(size, nodes, scale) - 1
    if worst and by_rails >= by_node:
        return Outlook(forecast, [_slow_rail(worst, cost)])
    return Outlook(forecast, [within.slowest("communication", cost)] if within else [])


def nearest(runs: Sequence[Run], nodes: int) -> Run | None:
    """The newest that closed with an all-reduce, unless an older one is far nearer in size."""

    def distance(run: Run) -> float:
        group = run.closing
        if not group:
            return math.inf
        return max(math.ceil(abs(math.log(group.nodes / nodes, FAR))), 1)

    return min((run for run in runs if run.rails), key=distance, default=None)


def _share(culprit: Culprit) -> float:
    return 1 - culprit.loss_pct / 100


def _across(run: Run, slow: Sequence[Culprit]) -> float:
    """The bus bandwidth that the rails allow. A ring is as fast as its slowest link."""
    speeds = []
    for rail, gbs in run.rails.items():
        # A rail that this run knows by another name may be any of them.
        on_it = [each for each in slow if rail in each.rails or not run.rails.keys() & each.rails]
        speeds.append(gbs * min([1, *map(_share, on_it)]))
    if run.backend == "gloo":  # each all-reduce takes one rail, in turn
        return 1 / fmean(1 / gbs for gbs in speeds)
    return len(speeds) * min(speeds)  # each rail's rings carry an equal share, all at once


def _from_pairs(run: Run, gbs: float) -> Group:
    """As two nodes, with a GPU for each rail."""
    rails = 1 if run.backend == "gloo" else len(run.rails)
    size, ranks = run.bytes * rails, 2 * rails
    seconds = size * bus_factor("allreduce", ranks) / (gbs * GB)
    return Group(Curve([(size, seconds)]), 2, ranks, run.backend)


def _shared_faults(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        for each in run.verdict.culprits:
            if not each.node and not set(run.latest_for).isdisjoint(_names(each.nodes)):
                yield f"A fabric run blamed {each.subject}, which this set may feel more or less."


def _names(listed: str) -> list[str]:
    return hostlist.expand(listed) if listed else []


def _slow_rail(culprit: Culprit, cost: float) -> SlowestMember:
    return SlowestMember(
        work="communication",
        node=culprit.node or "",
        component=culprit.component,
        metric="fabric.busbw",
        value=culprit.gbs,
        typical=culprit.expected_gbs,
        unit="GB/s",
        cost_pct=100 * cost,
    )


def _forecast(
    group: Group, size: int, nodes: int, slowdown: float, source: str, cautions: list[str]
) -> AllReduceForecast:
    seconds, ranks = group.seconds(size, nodes, slowdown), group.ranks_on(nodes)
    return AllReduceForecast(
        seconds=seconds,
        busbw_gbs=size * bus_factor("allreduce", ranks) / seconds / GB,
        latency_seconds=group.seconds(0, nodes) or None,
        ranks=ranks,
        backend=group.backend,
        source=source,
        cautions=list(dict.fromkeys([*_extrapolations(group, size, nodes), *cautions])),
    )


def _extrapolations(group: Group, size: int, nodes: int) -> Iterator[str]:
    like, sizes = group.like_size(size, nodes), group.curve.sizes
    if nodes > FAR * group.nodes:
        yield (
            f"It extrapolates from {group.nodes:,} nodes to {nodes:,}, and so misses congestion "
            "between switches: expect longer."
        )
    elif FAR * nodes < group.nodes:
        yield f"It extrapolates from {group.nodes:,} nodes to {nodes:,}, which may do better."
    if like > FAR * sizes[-1]:
        yield f"It extrapolates to {like / sizes[-1]:,.0f} times the largest size measured."
    elif FAR * like < sizes[0] and (sizes[0] > ALL_LATENCY_BYTES or len(sizes) == 1):
        yield "No size nearly as small was measured, so the latency is in doubt: expect longer."


def _sizes(group: Group) -> str:
    ends = group.curve.sizes[0], group.curve.sizes[-1]
    return "at " + " to ".join(dict.fromkeys(map(units.size, ends)))
