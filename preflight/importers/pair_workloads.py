"""Finds the runs that were between two nodes, and groups them into comparable workloads.

Where a log does not name its hosts, they are taken from the name of its file or folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from preflight.bench.logs.common import LATENCY_UNIT, LoggedRun
from preflight.importers.logs_and_reports import TEST_WORDS
from preflight.importers.result import Result
from preflight.model.fabric import Outcome
from preflight.model.report import WHOLE_NODE, Better
from preflight.model.units import format_size

Pair = tuple[str, str]

MAX_WORDS = 12  # in one host's name

_WORD = re.compile(r"[^\W_]+")
_PART_OF_A_NODE = re.compile(r"(?:gpu|nic|hca|ib|eth|port|numa|qps?)\d", re.I)
_SEPARATOR = re.compile(r"[\W_]+(?:(?:to|vs|and|from|with)[\W_]+)?", re.I)
_A_TO_B = re.compile(
    r"[\W_]*([A-Za-z][A-Za-z0-9-]*)[_. ]+(?:to|vs)[_. ]+([A-Za-z][A-Za-z0-9-]*)[\W_]*"
)

Curve = dict[int, float]  # values by message size, which is 0 for a table without sizes

Unused = list[tuple[Result, str]]  # each with the reason


class KnownHosts:
    """The hosts that the logs name. A host's short and full names count as one."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name: name for name in names}
        full_names = defaultdict(list)
        for name in self._names:
            short = name.partition(".")[0]
            if short != name and not short.isdecimal():
                full_names[short].append(name)
        for short, (name, *duplicates) in full_names.items():
            if not duplicates:  # in two domains, they are two hosts
                self._names[name] = self._names.setdefault(short, name)
        self._patterns = {_name_pattern(name) for name in self._names if not name.isdecimal()}

    def pair(self, names: Iterable[str]) -> Pair | None:
        """Return the hosts with these names in order, or None unless there are exactly two."""
        hosts = sorted({self._names.get(name, name) for name in names})
        return (hosts[0], hosts[1]) if len(hosts) == 2 else None

    def pair_in_path(self, path: Path) -> Pair | None:
        """Return the two hosts in the name of a file, or of the file and its folder.

        A dead node is in no log, so a name that differs from a known one only in its numbers also
        counts.
        """
        names = path.name, path.absolute().parent.name
        for is_host in (self._names.__contains__, self._matches_pattern):
            in_file, in_folder = (list(_hosts_in(name, is_host)) for name in names)
            if pair := self.pair(in_file) or self.pair(in_file + in_folder):
                return pair
        return None

    def path_pattern(self, path: Path) -> str:
        """Return the end of a path, with `*` in place of hosts, job numbers and times."""
        text = "/".join(path.absolute().parts[-3:])
        for host in sorted(_hosts_in(text, self._matches_pattern), key=len, reverse=True):
            text = text.replace(host, "*")
        return re.sub(r"\d{4,}", "*", text)

    def _matches_pattern(self, name: str) -> bool:
        return name in self._names or _name_pattern(name) in self._patterns


def guess_hosts_from_path(path: Path) -> tuple[str, ...]:
    """Return two hosts that a path clearly names, as in `n1_n2` or `castor_to_pollux`, or none."""
    for name in (path.name, path.absolute().parent.name):
        text = TEST_WORDS.sub("_", name)
        candidates = list(_adjacent_similar_names(text))
        longest = max((len(first) for first, _ in candidates), default=0)
        if len(best := [pair for pair in candidates if len(pair[0]) == longest]) == 1:
            return best[0]
        if match := _A_TO_B.fullmatch(text):
            return match.groups()
    return ()


class PairRun(NamedTuple):
    """A run between two known hosts."""

    pair: Pair
    result: Result
    file_pattern: str  # the same for the files that one script wrote
    position: int  # among its file's runs


def split_off_pairs(results: Sequence[Result]) -> tuple[list[PairRun], list[Result]]:
    """Split the results into runs between two known hosts, and all others."""
    by_file: dict[Path, list[Result]] = defaultdict(list)
    for result in results:
        by_file[result.file].append(result)
    hosts = KnownHosts(_all_hosts(results))
    pairs, others = [], []
    for file, runs in by_file.items():
        if not any(len(run.hosts) == 2 or _may_be_unnamed_pair(run) for run in runs):
            others += runs
            continue
        file_pattern, in_name = hosts.path_pattern(file), hosts.pair_in_path(file)
        # Hosts that the runs print are more reliable than the file's name.
        printed = {host for run in runs if not _may_be_unnamed_pair(run) for host in run.hosts}
        file_pair = hosts.pair(printed) if printed else in_name
        for position, run in enumerate(runs):
            if _may_be_unnamed_pair(run):
                pair = file_pair and hosts.pair([*file_pair, *run.hosts])
            else:
                pair = hosts.pair(run.hosts)
            if pair:
                pairs.append(PairRun(pair, run, file_pattern, position))
            else:
                others.append(run)
    return pairs, others


def _adjacent_similar_names(text: str) -> Iterator[Pair]:
    """Yield each two names that stand side by side and differ only in their numbers."""
    for first in _WORD.finditer(text):
        for end in _word_ends(text, first.start()):
            name, separator = text[first.start() : end], _SEPARATOR.match(text, end)
            if separator and _may_be_host(name):
                start = separator.end()
                others = (text[start:last] for last in _word_ends(text, start))
                similar = (other for other in others if _name_pattern(other) == _name_pattern(name))
                yield from ((name, other) for other in similar if other != name)


def _may_be_host(name: str) -> bool:
    is_name = re.fullmatch(r"[A-Za-z][^\s_]*|\d+(?:\.\d+){3}", name)
    return bool(is_name) and _name_pattern(name) != name and not _PART_OF_A_NODE.fullmatch(name)


def _hosts_in(text: str, is_host: Callable[[str], bool]) -> Iterator[str]:
    """Yield the hosts in a text. The longest match wins, so gpu-1 is not found in gpu-1-2."""
    consumed = 0
    for word in _WORD.finditer(text):
        if word.start() >= consumed:
            names = [text[word.start() : end] for end in _word_ends(text, word.start())]
            if name := next(filter(is_host, reversed(names)), None):
                consumed = word.start() + len(name)
                yield name


def _word_ends(text: str, start: int) -> list[int]:
    return [word.end() for word in _WORD.finditer(text, start)][:MAX_WORDS]


def _name_pattern(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _all_hosts(results: Sequence[Result]) -> Iterator[str]:
    printed = {host for result in results for host in result.hosts}
    yield from printed
    known = KnownHosts(printed)
    for file in {result.file for result in results if _may_be_unnamed_pair(result)}:
        if not known.pair_in_path(file):
            yield from guess_hosts_from_path(file)


def _may_be_unnamed_pair(result: Result) -> bool:
    """Return whether the run may have been on two hosts that its log does not both name."""
    if (log := result.log) is None or len(log.hosts) > 1:
        return False
    if log.tool == "perftest":
        return log.spans_nodes or not log.connection
    is_cut_off_in_rank_list = log.status == "incomplete" and not log.rows
    return "nodes" not in log.params or is_cut_off_in_rank_list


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

    An old log shows its collective only by its figures, and a very slow run's are too small.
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
