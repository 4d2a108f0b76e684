"""Groups runs between two nodes into workloads, whose tests can be compared with each other."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from preflight.bench.logs.run import LATENCY_UNIT, LoggedRun
from preflight.importers.node_pairs import Pair, PairRun
from preflight.importers.result import Result
from preflight.model.fabric import Outcome
from preflight.model.report import WHOLE_NODE, Better
from preflight.model.units import format_size

Curve = dict[int, float]  # values by message size, which is 0 for a table without sizes

Unused = list[tuple[Result, str]]  # each with the reason


class WorkloadKey(NamedTuple):
    """What two runs must have in common to be compared, apart from their message size."""

    source: str  # collective, perftest or csv
    metric: str
    component: str
    unit: str
    better: Better
    gpu_model: str | None = None
    params: tuple[tuple[str, bool | int | str], ...] = ()


class PairOutcome(NamedTuple):
    """One pair's result in one workload."""

    pair: Pair
    outcome: Outcome
    value: float  # 0 unless the outcome is ok
    result: Result


@dataclass
class Workload:
    """The comparable tests of several pairs, at one message size."""

    key: WorkloadKey
    size: int
    tests: list[PairOutcome] = field(default_factory=list)
    pairs_by_file_pattern: dict[str, set[Pair]] = field(default_factory=dict)
    pairs: set[Pair] = field(default_factory=set)

    def add(self, run: PairRun, outcome: Outcome, value: float = 0) -> None:
        """Add a run's result as one test."""
        self.tests.append(PairOutcome(run.pair, outcome, value, run.result))
        self.pairs.add(run.pair)
        if outcome == "ok":
            self.pairs_by_file_pattern.setdefault(run.file_pattern, set()).add(run.pair)

    def has_similar_files(self, run: PairRun) -> bool:
        """Return whether other pairs ran this workload in files that are named like the run's."""
        return any(p != run.pair for p in self.pairs_by_file_pattern.get(run.file_pattern, ()))


def group_into_workloads(runs: Sequence[PairRun]) -> tuple[list[Workload], Unused]:
    """Return the workloads that at least two pairs ran, and the runs that are in none."""
    unused: Unused = []
    runs = list(_deduplicate(runs, unused))
    collectives = _collectives_by_position(runs)
    curves: dict[WorkloadKey, list[tuple[PairRun, Curve]]] = defaultdict(list)
    for run in runs:
        for key, curve in _curves(run, collectives).items():
            curves[key].append((run, curve))
    workloads = [_workload_at_best_size(key, found, unused) for key, found in curves.items()]
    _add_failures(runs, workloads, unused)
    for workload in workloads:
        if len(workload.pairs) < 2:
            reason = "not attributed to a node: no other pair ran the same test to compare with"
            for test in workload.tests:
                unused.append((test.result, reason if test.outcome == "ok" else test.result.cause))
    return [workload for workload in workloads if len(workload.pairs) > 1], unused


def _deduplicate(runs: Iterable[PairRun], unused: Unused) -> Iterator[PairRun]:
    """Yield each run once. A copy, or the other end's log, must not count as a second test."""
    seen = set()
    for run in sorted(runs, key=lambda run: run.result.status != "ok"):
        log, is_ok = run.result.log, run.result.status == "ok"
        if log and log.connection:
            identity: object = log.connection
        elif log and is_ok:
            identity = log.metric, log.component, tuple(log.params.items()), tuple(log.rows)
        elif log:  # two runs that died at the start may have identical logs
            yield run
            continue
        else:
            identity = run.result.id
        if (run.pair, identity) not in seen:
            seen.add((run.pair, identity))
            yield run
        elif not (log and log.connection):
            unused.append((run.result, "a copy of another run"))


def _collectives_by_position(runs: Iterable[PairRun]) -> dict[tuple[str, int], str]:
    """Return the collective that similarly named files ran at each position, where all agree.

    An old log shows its collective only by its figures, and a very slow run's are too small for
    that.
    """
    collectives: dict[tuple[str, int], set[str]] = defaultdict(set)
    for run in runs:
        if run.result.log and run.result.log.metric:
            collectives[run.file_pattern, run.position].add(run.result.log.metric)
    return {key: metrics.pop() for key, metrics in collectives.items() if len(metrics) == 1}


def _curves(run: PairRun, collectives: dict[tuple[str, int], str]) -> dict[WorkloadKey, Curve]:
    """Return the run's median value at each message size, for each workload in it."""
    if (log := run.result.log) is None:
        curves: dict[WorkloadKey, Curve] = defaultdict(dict)
        for m in run.result.measurements:
            params = {name: str(value) for name, value in m.params.items()}
            size = int(params.pop("bytes", 0))
            key = WorkloadKey("csv", m.metric, m.component, m.unit, m.better)
            curves[key._replace(params=tuple(params.items()))][size] = median(m.samples)
        return curves
    key = _key_from_log(log)
    if log.metric is None:
        unnamed = f"collective{run.position + 1}.busbw"
        key = key._replace(metric=collectives.get((run.file_pattern, run.position), unnamed))
    samples: dict[tuple[tuple[str, str], ...], dict[int, list[float]]] = defaultdict(dict)
    for row in log.rows if log.status == "ok" else ():
        samples[row.work].setdefault(row.size, []).append(row.value)
    return {
        key._replace(params=key.params + work): {size: median(v) for size, v in curve.items()}
        for work, curve in samples.items()
    }


def _key_from_log(log: LoggedRun) -> WorkloadKey:
    return WorkloadKey(
        source={"perftest": "perftest", "unknown": ""}.get(log.tool, "collective"),
        metric=log.metric or "",
        component=log.component,
        unit=log.unit,
        better="lower" if log.unit == LATENCY_UNIT else "higher",
        gpu_model=log.gpu_model,
        params=tuple((name, value) for name, value in log.params.items() if name != "nodes"),
    )


def _workload_at_best_size(
    key: WorkloadKey, curves: list[tuple[PairRun, Curve]], unused: Unused
) -> Workload:
    """Build the workload at the size where the median run is best, of those that most runs have.

    Beyond that peak, congestion makes a loss look several times as large.
    """
    counts = Counter(size for _, curve in curves for size in curve)
    min_runs = min(max(counts.values()), len(curves) // 2 + 1)
    sign = 1 if key.better == "higher" else -1

    def preference(size: int) -> tuple[float, int]:
        values = (curve[size] for _, curve in curves if size in curve)
        return sign * median(values), counts[size]

    common_sizes = (size for size, runs in counts.items() if runs >= min_runs)
    workload = Workload(key, max(common_sizes, key=preference))
    for run, curve in curves:
        if workload.size in curve:
            workload.add(run, "ok", curve[workload.size])
        else:
            compared = format_size(workload.size)
            reason = f"{key.metric} is compared at {compared}, a size that this run lacks"
            unused.append((run.result, reason))
    return workload


def _add_failures(runs: Sequence[PairRun], workloads: list[Workload], unused: Unused) -> None:
    """Add each failed run to the workloads that it was meant to measure.

    Runs that name their metric go first, which leaves the others fewer choices.
    """
    counted = set()
    failed = (run for run in runs if run.result.status != "ok")
    for run in sorted(failed, key=lambda run: not (run.result.log and run.result.log.metric)):
        log = run.result.log
        outcome: Outcome = "wrong" if log and log.has_wrong_values else "failed"
        if log:
            intended = _intended_workloads(run, log, workloads)
        else:
            intended = _failed_in_table(run.result, workloads)
        if not intended:
            unused.append((run.result, run.result.cause))
        for workload in intended:
            # Two ends that never connected log different errors, but are one test.
            origin = log.connection if log and log.tool == "perftest" else run.result.id
            if (workload.key, run.pair, origin) not in counted:
                counted.add((workload.key, run.pair, origin))
                workload.add(run, outcome)


def _failed_in_table(result: Result, workloads: list[Workload]) -> list[Workload]:
    tables = (w for w in workloads if w.key.source == "csv")
    return [w for w in tables if (w.key.component, w.key.metric) in result.failures]


def _intended_workloads(run: PairRun, log: LoggedRun, workloads: list[Workload]) -> list[Workload]:
    """Infer what a run that died was to measure, from its log or else from its file's name."""
    logged = _key_from_log(log)
    candidates = [
        w
        for w in workloads
        if w.key.source != "csv"
        and logged.source in ("", w.key.source)
        and logged.metric in ("", w.key.metric)
        and logged.component in (WHOLE_NODE, w.key.component)
    ]
    if log.connection or len(log.hosts) == 2:  # it ran long enough to log its settings
        matching = [w for w in candidates if _has_same_settings(logged, w.key)]
        if matching or log.rows or log.status == "failed":
            return matching
        candidates = [w for w in candidates if w.has_similar_files(run)]
    on_named_device = [w for w in candidates if _mentions_device(run.file_pattern, w.key.component)]
    candidates = on_named_device or candidates
    named_alike = [w for w in candidates if w.has_similar_files(run)]
    lacking_this_pair = [w for w in named_alike or candidates if run.pair not in w.pairs]
    return lacking_this_pair or named_alike[:1] or (candidates if len(candidates) == 1 else [])


def _mentions_device(name: str, device: str) -> bool:
    return bool(re.search(rf"{re.escape(device)}(?![^\W_])", name))


def _has_same_settings(logged: WorkloadKey, key: WorkloadKey) -> bool:
    return logged.gpu_model == key.gpu_model and set(logged.params) <= set(key.params)
