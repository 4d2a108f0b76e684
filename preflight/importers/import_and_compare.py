"""Does the work of `preflight import` and `preflight stragglers FILE`, and defines their JSON."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

from pydantic import Field

from preflight.bench.logs.common import BANDWIDTH_UNIT, LATENCY_UNIT, RunStatus
from preflight.importers.files import LoadedResults, format_path
from preflight.importers.pair_workloads import group_into_workloads, split_off_pairs
from preflight.importers.result import Result
from preflight.model.base_record import Record
from preflight.model.comparisons import Straggler, StragglerAnalysis, UnexplainedPair
from preflight.model.report import Inventory, Measurement, Report
from preflight.scheduler.factory import read_topology
from preflight.scheduler.topology import Switches, look_up_switches


class ImportedRun(Record):
    """The summary of one imported run."""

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
    """A file or a run that was not used, and the reason."""

    file: str
    node: str | None = None
    status: str = "skipped"
    reason: str


class Imported(Record):
    """The runs that were read, and the files that were skipped."""

    runs: list[ImportedRun]
    skipped: list[LeftOut]


class Stragglers(StragglerAnalysis):
    """The stragglers among single nodes and among pairs, and what could not be compared."""

    suspects: list[Straggler] = Field(
        [], description="Possible stragglers, tested with too few partners to be sure."
    )
    stray_pairs: list[UnexplainedPair] = Field([])
    notes: list[str] = Field([])
    not_judged: list[LeftOut] = Field([])

    @property
    def failed(self) -> list[LeftOut]:
        """The runs that crashed or computed wrong values, and so have no speed to compare."""
        return [run for run in self.not_judged if run.status == "failed"]


def import_results(loaded: LoadedResults, send: Callable[[Report], object] | None) -> Imported:
    """Summarise each run. If `send` is given, also pass it each run that a server can store."""
    runs = []
    for result in loaded.results:
        why_not = result.why_not_sendable if send else None
        if send and not why_not:
            send(result.as_imported_report())
        runs.append(_summarise_run(result, sent=why_not == "", not_sent_because=why_not or None))
    return Imported(runs=runs, skipped=_skipped(loaded))


def find_stragglers(
    loaded: LoadedResults, min_loss_pct: float, topology: Path | None = None
) -> Stragglers:
    """Compare the results: runs on one node with their peers, and runs on two as a fabric test."""
    # Imported here because they load numpy, which `preflight import` does not need.
    from preflight.analysis.stragglers.offline import NodeRun, evaluate_runs
    from preflight.importers.pair_attribution import evaluate_pairs, list_hosts

    pair_runs, others = split_off_pairs(loaded.results)
    workloads, unused = group_into_workloads(pair_runs)
    switches: Switches = {}
    notes: list[str] = []
    if topology:
        hosts = list_hosts(workloads)
        switches, notes = look_up_switches(hosts, read_topology(topology), format_path(topology))
    by_pair = evaluate_pairs(workloads, switches, min_loss_pct)
    left_out = [_left_out(result, None, reason) for result, reason in unused]
    runs = [NodeRun(*run) for run in _single_node_runs(others, left_out)]
    by_node = evaluate_runs(runs, min_loss_pct)
    return Stragglers(
        stragglers=sorted(by_node.stragglers + by_pair.stragglers, key=lambda item: -item.loss_pct),
        alerts=by_node.alerts + by_pair.alerts,
        comparisons=by_node.comparisons + by_pair.comparisons,
        suspects=by_pair.suspects,
        stray_pairs=by_pair.stray_pairs,
        notes=loaded.notes + notes + by_pair.notes,
        not_judged=sorted(left_out, key=lambda item: item.file) + _skipped(loaded),
        simulated=any(result.simulated for result in loaded.results),
    )


def _single_node_runs(
    results: list[Result], left_out: list[LeftOut]
) -> Iterator[tuple[str, Sequence[Measurement], Inventory | None, bool]]:
    """Yield each distinct run on one node, the oldest first, and add all others to `left_out`."""
    first_by_run = dict[object, Result]()
    for result in sorted(results, key=lambda result: result.time):
        reason = result.cause
        if result.node and result.measurements:
            # A copy, or the other end's log, must not count as a second run.
            connection = result.log.connection if result.log else None
            first = first_by_run.setdefault((result.node, connection or result.id), result)
            if first is result:
                yield result.node, result.measurements, result.inventory, result.simulated
            else:
                reason = f"the same run as in {format_path(first.file)}"
        if reason:
            left_out.append(_left_out(result, result.node, reason))


def _left_out(result: Result, node: str | None, reason: str) -> LeftOut:
    return LeftOut(file=format_path(result.file), node=node, status=result.status, reason=reason)


def _skipped(loaded: LoadedResults) -> list[LeftOut]:
    return [LeftOut(file=format_path(file), reason=reason) for file, reason in loaded.skipped]


def _summarise_run(result: Result, sent: bool, not_sent_because: str | None) -> ImportedRun:
    log, measurements = result.log, result.measurements
    bandwidths = [
        median(m.samples)
        for m in measurements
        if m.metric.endswith(("busbw", "_bw")) and m.unit == BANDWIDTH_UNIT
    ]
    peak = log.peak_gbs if log else max(bandwidths, default=None)
    rows = log.rows if log else []
    metrics = [log.metric] if log and log.metric else [m.metric for m in measurements]
    return ImportedRun(
        file=format_path(result.file),
        tool=result.tool,
        status=result.status,
        cause=result.cause or None,
        node=result.node,
        hosts=list(result.hosts),
        metrics=list(dict.fromkeys(metrics)),
        peak_gbs=peak,
        peak_bytes=next((row.size for row in rows if row.value == peak), None),
        latency_us=min(rows).value if log and rows and log.unit == LATENCY_UNIT else None,
        rows=len(rows) if log else sum(len(m.samples) for m in measurements),
        gpu_model=log.gpu_model if log else None,
        simulated=result.simulated,
        sent=sent,
        not_sent_because=not_sent_because,
        measurements=list(measurements),
    )
