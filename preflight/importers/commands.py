"""What `import` and `stragglers` say about the results that they were given."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

from pydantic import Field

from preflight.bench.logs.run import BANDWIDTH, LATENCY, RunStatus
from preflight.importers.files import Brought, shown
from preflight.importers.node_pairs import split_off_pairs
from preflight.importers.pair_workloads import sort_into_workloads
from preflight.importers.result import Result
from preflight.model.comparisons import Judgement, Straggler, StrayPair
from preflight.model.report import Inventory, Measurement, Record, Report
from preflight.scheduler.factory import read_topology
from preflight.scheduler.topology import switches_of


class Run(Record):
    file: str
    tool: str
    status: RunStatus
    cause: str | None
    node: str | None
    hosts: list[str]
    metrics: list[str]
    peak_gbs: float | None
    peak_bytes: int | None = None
    latency_us: float | None = None
    rows: int
    gpu_model: str | None = None
    simulated: bool
    sent: bool
    not_sent_because: str | None
    measurements: list[Measurement]


class LeftOut(Record):
    file: str
    node: str | None = None
    status: str = "skipped"
    reason: str


class Imported(Record):
    runs: list[Run]
    skipped: list[LeftOut]


class Stragglers(Judgement):
    suspects: list[Straggler] = Field([], description="Too few partners to tell.")
    stray_pairs: list[StrayPair] = Field([])
    notes: list[str] = Field([])
    not_judged: list[LeftOut] = Field([])
    simulated: bool = False

    @property
    def failed(self) -> list[LeftOut]:
        """The runs that crashed or computed wrong values, and so have no speed to judge."""
        return [each for each in self.not_judged if each.status == "failed"]


def import_results(brought: Brought, send: Callable[[Report], object] | None) -> Imported:
    runs = []
    for result in brought.results:
        obstacle = result.why_not_sendable if send else None
        if send and not obstacle:
            send(result.as_history())
        runs.append(_run(result, sent=obstacle == "", obstacle=obstacle or None))
    return Imported(runs=runs, skipped=_skipped(brought))


def find_stragglers(
    brought: Brought, min_loss_pct: float, topology: Path | None = None
) -> Stragglers:
    from preflight.analysis.stragglers.offline import (
        NodeRun,
        judge_runs,  # `import` does without numpy
    )
    from preflight.importers.pair_attribution import hosts_of, judge_pairs

    pair_runs, others = split_off_pairs(brought.results)
    workloads, unused = sort_into_workloads(pair_runs)
    switches, notes = (
        switches_of(hosts_of(workloads), read_topology(topology), shown(topology))
        if topology
        else ({}, [])
    )
    pairs = judge_pairs(workloads, switches, min_loss_pct)
    left_out = [_left_out(result, None, reason) for result, reason in unused]
    runs = [NodeRun(*run) for run in _each_nodes_runs(others, left_out)]
    nodes = judge_runs(runs, min_loss_pct)
    return Stragglers(
        stragglers=sorted(nodes.stragglers + pairs.stragglers, key=lambda each: -each.loss_pct),
        alerts=nodes.alerts + pairs.alerts,
        comparisons=nodes.comparisons + pairs.comparisons,
        suspects=pairs.suspects,
        stray_pairs=pairs.stray_pairs,
        notes=brought.notes + notes + pairs.notes,
        not_judged=sorted(left_out, key=lambda each: each.file) + _skipped(brought),
        simulated=any(result.simulated for result in brought.results),
    )


def _each_nodes_runs(
    results: list[Result], left_out: list[LeftOut]
) -> Iterator[tuple[str, Sequence[Measurement], Inventory | None, bool]]:
    firsts = dict[object, Result]()
    for result in sorted(results, key=lambda result: result.time):
        reason = result.cause
        if result.node and result.measurements:
            # A copy, or the other end's log, must not pass for a second opinion.
            connection = result.log.connection if result.log else None
            first = firsts.setdefault((result.node, connection or result.id), result)
            if first is result:
                yield result.node, result.measurements, result.inventory, result.simulated
            else:
                reason = f"the same run as in {shown(first.file)}"
        if reason:
            left_out.append(_left_out(result, result.node, reason))


def _left_out(result: Result, node: str | None, reason: str) -> LeftOut:
    return LeftOut(file=shown(result.file), node=node, status=result.status, reason=reason)


def _skipped(brought: Brought) -> list[LeftOut]:
    return [LeftOut(file=shown(each.file), reason=each.reason) for each in brought.skipped]


def _run(result: Result, sent: bool, obstacle: str | None) -> Run:
    log, measured = result.log, result.measurements
    rates = [
        median(m.samples)
        for m in measured
        if m.metric.endswith(("busbw", "_bw")) and m.unit == BANDWIDTH
    ]
    peak = log.peak_gbs if log else max(rates, default=None)
    rows = log.rows if log else []
    metrics = [log.metric] if log and log.metric else [each.metric for each in measured]
    return Run(
        file=shown(result.file),
        tool=result.tool,
        status=result.status,
        cause=result.cause or None,
        node=result.node,
        hosts=list(result.hosts),
        metrics=list(dict.fromkeys(metrics)),
        peak_gbs=peak,
        peak_bytes=next((row.size for row in rows if row.value == peak), None),
        latency_us=min(rows).value if log and rows and log.unit == LATENCY else None,
        rows=len(rows) if log else sum(len(each.samples) for each in measured),
        gpu_model=log.gpu_model if log else None,
        simulated=result.simulated,
        sent=sent,
        not_sent_because=obstacle,
        measurements=list(measured),
    )
