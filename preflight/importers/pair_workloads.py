"""Sorts pairs' runs into workloads, whose tests can be compared with each other."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from preflight.bench.logs.run import LATENCY, LoggedRun
from preflight.importers.node_pairs import Pair, PairRun
from preflight.importers.result import Result
from preflight.model.fabric import Outcome
from preflight.model.report import WHOLE_NODE, Better
from preflight.model.units import size

Curve = dict[int, float]  # by message size. A table without sizes uses 0


@dataclass(frozen=True)
class Work:
    source: str  # collective, perftest or csv
    metric: str
    component: str
    unit: str
    better: Better
    gpu_model: str | None = None
    params: tuple[tuple[str, bool | int | str], ...] = ()


class Test(NamedTuple):
    pair: Pair
    outcome: Outcome
    value: float  # 0 unless the outcome is ok
    result: Result


@dataclass
class Workload:
    work: Work
    size: int
    tests: list[Test] = field(default_factory=list)
    series: dict[str, set[Pair]] = field(default_factory=dict)
    pairs: set[Pair] = field(default_factory=set)

    def add(self, run: PairRun, outcome: Outcome, value: float = 0) -> None:
        self.tests.append(Test(run.pair, outcome, value, run.result))
        self.pairs.add(run.pair)
        if outcome == "ok":
            self.series.setdefault(run.series, set()).add(run.pair)

    def has_files_like(self, run: PairRun) -> bool:
        """Whether other pairs ran it in files that are named like the run's."""
        return any(pair != run.pair for pair in self.series.get(run.series, ()))


Unused = list[tuple[Result, str]]


def sort_into_workloads(runs: Sequence[PairRun]) -> tuple[list[Workload], Unused]:
    """Also gives each run that is in none of them, with the reason."""
    unused: Unused = []
    runs = list(_each_once(runs, unused))
    names = _collectives_by_place(runs)
    curves: dict[Work, list[tuple[PairRun, Curve]]] = defaultdict(list)
    for run in runs:
        for work, curve in _curves(run, names).items():
            curves[work].append((run, curve))
    workloads = [_at_one_size(work, each, unused) for work, each in curves.items()]
    _add_failures(runs, workloads, unused)
    for workload in workloads:
        if len(workload.pairs) < 2:
            lonely = "not attributed: no other pair ran the same test, and either end may be slow"
            unused += [
                (test.result, lonely if test.outcome == "ok" else test.result.cause)
                for test in workload.tests
            ]
    return [workload for workload in workloads if len(workload.pairs) > 1], unused


def _each_once(runs: Iterable[PairRun], unused: Unused) -> Iterator[PairRun]:
    """A copy, or the other end's log, must not pass for a second opinion."""
    seen = set()
    for run in sorted(runs, key=lambda run: run.result.status != "ok"):
        log, is_ok = run.result.log, run.result.status == "ok"
        if log and log.connection:
            identity: object = log.connection
        elif log and is_ok:
            identity = log.metric, log.component, tuple(log.params.items()), tuple(log.rows)
        elif log:  # two that died at once may read alike, so they are told apart by workload
            yield run
            continue
        else:
            identity = run.result.id
        if (run.pair, identity) not in seen:
            seen.add((run.pair, identity))
            yield run
        elif not (log and log.connection):
            unused.append((run.result, "a copy of another run"))


def _collectives_by_place(runs: Iterable[PairRun]) -> dict[tuple[str, int], str]:
    """An old log tells its collective only by its figures, and a very slow run's are too small."""
    names: dict[tuple[str, int], set[str]] = defaultdict(set)
    for run in runs:
        if run.result.log and run.result.log.metric:
            names[run.series, run.place].add(run.result.log.metric)
    return {place: metrics.pop() for place, metrics in names.items() if len(metrics) == 1}


def _curves(run: PairRun, names: dict[tuple[str, int], str]) -> dict[Work, Curve]:
    if (log := run.result.log) is None:
        curves: dict[Work, Curve] = defaultdict(dict)
        for each in run.result.measurements:
            params = {name: str(value) for name, value in each.params.items()}
            at = int(params.pop("bytes", 0))
            work = Work(
                "csv", each.metric, each.component, each.unit, each.better, None, (*params.items(),)
            )
            curves[work][at] = median(each.samples)
        return curves
    work = _work_of(log)
    if log.metric is None:
        unnamed = f"collective{run.place + 1}.busbw"
        work = replace(work, metric=names.get((run.series, run.place), unnamed))
    samples: dict[tuple[tuple[str, str], ...], dict[int, list[float]]] = defaultdict(dict)
    for row in log.rows if log.status == "ok" else ():
        samples[row.work].setdefault(row.size, []).append(row.value)
    return {
        replace(work, params=work.params + more): {at: median(each) for at, each in curve.items()}
        for more, curve in samples.items()
    }


def _work_of(log: LoggedRun) -> Work:
    return Work(
        source={"perftest": "perftest", "unknown": ""}.get(log.tool, "collective"),
        metric=log.metric or "",
        component=log.component,
        unit=log.unit,
        better="lower" if log.unit == LATENCY else "higher",
        gpu_model=log.gpu_model,
        params=tuple((name, value) for name, value in log.params.items() if name != "nodes"),
    )


def _at_one_size(work: Work, curves: list[tuple[PairRun, Curve]], unused: Unused) -> Workload:
    """Of the sizes that most runs have, where the typical run is best.

    Beyond that peak, congestion makes a loss look several times as large.
    """
    counts = Counter(at for _, curve in curves for at in curve)
    enough = min(max(counts.values()), len(curves) // 2 + 1)
    sign = 1 if work.better == "higher" else -1

    def merit(at: int) -> tuple[float, int]:
        return sign * median(curve[at] for _, curve in curves if at in curve), counts[at]

    workload = Workload(work, max((at for at in counts if counts[at] >= enough), key=merit))
    for run, curve in curves:
        if workload.size in curve:
            workload.add(run, "ok", curve[workload.size])
        else:
            lacking = f"{work.metric} is compared at {size(workload.size)}, which it did not run"
            unused.append((run.result, lacking))
    return workload


def _add_failures(runs: Sequence[PairRun], workloads: list[Workload], unused: Unused) -> None:
    """Those that say most about themselves go first, and leave the others fewer choices."""
    counted = set()
    failed = (run for run in runs if run.result.status != "ok")
    for run in sorted(failed, key=lambda run: not (run.result.log and run.result.log.metric)):
        log = run.result.log
        outcome: Outcome = "wrong" if log and log.has_wrong_values else "failed"
        meant = _meant_by(run, log, workloads) if log else _failed_in_table(run.result, workloads)
        if not meant:
            unused.append((run.result, run.result.cause))
        for workload in meant:
            # Two ends that never connected complain in different words.
            origin = log.connection if log and log.tool == "perftest" else run.result.id
            if (workload.work, run.pair, origin) not in counted:
                counted.add((workload.work, run.pair, origin))
                workload.add(run, outcome)


def _failed_in_table(result: Result, workloads: list[Workload]) -> list[Workload]:
    tables = (each for each in workloads if each.work.source == "csv")
    return [each for each in tables if (each.work.component, each.work.metric) in result.failures]


def _meant_by(run: PairRun, log: LoggedRun, workloads: list[Workload]) -> list[Workload]:
    """What a run that died was to measure: by what it printed, and else by its file's name."""
    said = _work_of(log)
    possible = [
        each
        for each in workloads
        if each.work.source != "csv"
        and said.source in ("", each.work.source)
        and said.metric in ("", each.work.metric)
        and said.component in (WHOLE_NODE, each.work.component)
    ]
    if log.connection or len(log.hosts) == 2:  # it came far enough to show its settings
        same = [each for each in possible if _has_settings_of(said, each.work)]
        if same or log.rows or log.status == "failed":
            return same
        possible = [each for each in possible if each.has_files_like(run)]
    possible = [each for each in possible if _is_in(run.series, each.work.component)] or possible
    alike = [each for each in possible if each.has_files_like(run)]
    lacking = [each for each in alike or possible if run.pair not in each.pairs]
    return lacking or alike[:1] or (possible if len(possible) == 1 else [])


def _is_in(name: str, device: str) -> bool:
    return bool(re.search(rf"{re.escape(device)}(?![^\W_])", name))


def _has_settings_of(said: Work, work: Work) -> bool:
    return said.gpu_model == work.gpu_model and set(said.params) <= set(work.params)
