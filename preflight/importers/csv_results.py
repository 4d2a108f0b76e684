"""Tables with a row for each sample."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NoReturn

from preflight.bench.logs.run import MOST_SAMPLES
from preflight.importers.csv_table import Cells, Table, Written, marks_shown, written
from preflight.importers.result import NotResultsError, Result, Skipped, Source
from preflight.model.errors import PreflightError
from preflight.model.metric_units import better_of, by_name, by_unit, scale_of
from preflight.model.report import WHOLE_NODE, Better, Measurement, clip
from preflight.model.units import bytes_in

LARGEST_VALUE = 1e30
MOST_MEASUREMENTS = 2000  # in one report
NO_VALUE = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"}

Hosts = tuple[str, ...]  # a node, and its peer if it has one
Params = tuple[tuple[str, int | str], ...]
Test = tuple[str, str, Params]  # a component, a metric, and its settings


class TableReader:
    """Remembers how names and units were first written, so that several files agree."""

    def __init__(self, lower_is_better: bool) -> None:
        self._lower_is_better = lower_is_better
        self._spellings: dict[tuple[str, str], str] = {}
        self._units: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        self._better = cache(self._direction)
        self._spelt, self._factor = cache(self._first_spelling), cache(self._conversion)

    def notes(self) -> list[str]:
        """What was assumed of the tables so far."""
        return list(self._notes)

    def read(self, source: Source, table: Table) -> tuple[list[Result], list[Skipped]]:
        rows, failed = [], defaultdict(list)
        skipped = [Skipped(source.path, f"line {line}: not a row") for line in table.notes]
        for row in table.rows:
            if row.has_failed:
                hosts, part, metric = self._subject(row)
                failed[tuple(sorted(hosts))].append((part, metric))
            elif row.value.casefold() in NO_VALUE:
                what = " ".join(filter(None, [row.node, row.peer, row.component, row.metric]))
                skipped.append(Skipped(source.path, clip(f"line {row.line}: no value for {what}")))
            else:
                rows.append(row)
        if not rows and not failed:
            raise NotResultsError("the table has no row with a value")
        measured = self._measurements(rows, table)
        subjects = measured | failed
        return [_result(source, s, measured.get(s, []), failed[s]) for s in subjects], skipped

    def _measurements(self, rows: list[Cells], table: Table) -> dict[Hosts, list[Measurement]]:
        found: dict[Hosts, dict[Test, Measurement]] = defaultdict(dict)
        for (hosts, test), samples in self._samples(_swept(rows), table.delimiter).items():
            component, metric, params = test
            unit = self._units.get(metric, "")
            measurement = Measurement(
                metric=metric,
                component=component,
                unit=unit,
                samples=samples,
                params=dict(params),
                better=self._better(metric, unit),
            )
            if table.ignored and max(samples) > 2 * min(samples):
                note = (
                    f"Rows of {metric} for one part differ more than twofold, and were taken as "
                    f"samples of one test. If {clip(' or '.join(table.ignored), 100)} tells them "
                    "apart, put that in the metric's name."
                )
                self._notes[note] = None
            theirs = found[tuple(sorted(hosts))]
            # A pair's two directions are one test, which is as good as the slower.
            other_way = theirs.setdefault(test, measurement)
            if other_way is not measurement:
                theirs[test] = min(other_way, measurement, key=_merit)
        if crowded := [hosts for hosts, each in found.items() if len(each) > MOST_MEASUREMENTS]:
            raise PreflightError(
                f"{crowded[0][0]} has more than {MOST_MEASUREMENTS:,} measurements; split the file"
            )
        return {hosts: list(each.values()) for hosts, each in found.items()}

    def _direction(self, metric: str, unit: str) -> Better:
        better = better_of(unit, self._lower_is_better, metric)
        if not by_unit(unit) and (by_name(metric) or not self._lower_is_better):
            fix = (
                "give it a time or a rate as its unit"
                if by_name(metric)
                else "give --lower-is-better"
            )
            note = f"For {metric}, {better} was taken to be better. If it is not, {fix}."
            self._notes[note] = None
        return better

    def _subject(self, row: Cells) -> tuple[Hosts, str, str]:
        if not (row.node and row.metric):
            _refuse(row, "has no node or no metric", "fill in both on every row")
        node, part = self._spelt("node", row.node), self._spelt("part", row.component)
        peer = node if row.peer.casefold() in NO_VALUE else self._spelt("node", row.peer)
        hosts = (node, peer) if node and peer != node else (node,)
        return hosts, part or WHOLE_NODE, self._spelt("metric", row.metric)

    def _samples(self, rows: list[Cells], delimiter: str) -> dict[tuple[Hosts, Test], list[float]]:
        values = [
            written(row.value) or _refuse(row, "is not a number of zero or more") for row in rows
        ]
        units = [row.unit or value.unit for row, value in zip(rows, values, strict=True)]
        mark, units_of = _decimal_mark(values, delimiter), defaultdict(set)
        for row, unit in zip(rows, units, strict=True):
            if unit:
                metric = self._spelt("metric", row.metric)
                self._units.setdefault(metric, clip(unit))
                units_of[metric].add(unit)
        samples: dict[tuple[Hosts, Test], list[float]] = defaultdict(list)
        for row, value, unit in zip(rows, values, units, strict=True):
            hosts, part, metric = self._subject(row)
            each = samples[hosts, (part, metric, _params(row))]
            number = _number(row, value, mark)
            each.append(number * self._scale(row, value, metric, unit, units_of[metric]))
            if each[-1] > LARGEST_VALUE:
                _refuse(row, "is too large")
            if len(each) > MOST_SAMPLES:
                _refuse(row, f"is past one part's {MOST_SAMPLES:,} samples", "keep the latest")
        return samples

    def _scale(self, row: Cells, value: Written, metric: str, unit: str, seen: set[str]) -> float:
        if value.unit and scale_of(value.unit) != scale_of(unit):
            _refuse(row, f"does not go with the unit '{clip(unit, 40)}'")
        if unit[:1].isdigit():
            _refuse(row, f"is followed by '{clip(unit, 40)}' as its unit", "use a decimal point")
        if not unit and len(seen) > 1:
            _refuse(row, f"has no unit, and {metric} has several", "give it one")
        factor = self._factor(metric, unit or next(iter(seen), ""))
        if factor is None:
            first = self._units[metric]
            _refuse(
                row,
                f"is in '{clip(unit, 40)}', which does not convert to {metric}'s '{first}'",
                "use one unit for it, spelt one way, or two metrics",
            )
        return factor

    def _conversion(self, metric: str, unit: str) -> float | None:
        first = self._units.get(metric, "")
        ours, theirs = scale_of(unit or first), scale_of(first)
        # gb/s beside GB/s may be bits, or carelessness.
        is_doubtful = ours != theirs and any(
            each.islower() or each.isupper() for each in (unit, first)
        )
        if ours.kind != theirs.kind or (is_doubtful and unit.lower() == first.lower()):
            return None
        return ours.factor / theirs.factor

    def _first_spelling(self, column: str, name: str) -> str:
        return self._spellings.setdefault((column, clip(name).casefold().rstrip(".")), clip(name))


def _swept(rows: list[Cells]) -> list[Cells]:
    """Keep only the settings that one part was measured under several of.

    Any other describes a node, such as its type, and must not part it from its peers.
    """
    seen, swept = dict[tuple[str, ...], str](), set()
    for row in rows:
        for name, cell in row.settings:
            if seen.setdefault((row.node, row.peer, row.component, row.metric, name), cell) != cell:
                swept.add(name)
    if not seen:
        return rows
    return [row._replace(settings=tuple(s for s in row.settings if s[0] in swept)) for row in rows]


def _params(row: Cells) -> Params:
    """Of a sweep over `bytes`, only the largest size is judged."""

    def param(name: str, cell: str) -> tuple[str, int | str]:
        count = bytes_in(re.sub(r"(?<=\d)[,.' ](?=\d{3}\b)", "", cell)) if name == "size" else 0
        return ("bytes", count) if 0 < count < 2**63 else (name, cell)

    return tuple(param(*setting) for setting in row.settings)


def _result(
    source: Source, hosts: Hosts, measured: list[Measurement], failures: list[tuple[str, str]]
) -> Result:
    node, pair = (hosts[0], ()) if len(hosts) == 1 else (None, hosts)
    cause = "not attributed: it ran on 2 nodes, so its speed is not one node's" if pair else ""
    if failures:
        where = f"between {' and '.join(pair)}" if pair else f"on {node}"
        cause = clip(f"the table says that {failures[0][1]} failed {where}")
    worked = [each for each in measured if (each.component, each.metric) not in failures]
    return Result(
        file=source.path,
        tool="csv",
        id=source.id_of(*hosts),
        time=source.modified,
        node=node,
        measurements=worked,
        status="failed" if failures else "ok",
        cause=cause,
        pair=pair,
        failures=failures,
    )


def _merit(measurement: Measurement) -> float:
    return median(measurement.samples) * (1 if measurement.better == "higher" else -1)


def _decimal_mark(values: Sequence[Written], delimiter: str) -> str | None:
    """The one that settles 1,234 and 1.234. None if the file does not tell."""
    if shown := marks_shown(values):
        return shown.pop() if len(shown) == 1 else None
    # The mark that the delimiter implies: where commas are decimal, cells end in semicolons.
    doubtful = [value for value in values if value.is_ambiguous]
    used = {"." if (each.by_point or 0) < (each.by_comma or 0) else "," for each in doubtful}
    if used == {"."} and delimiter == ",":
        return "."
    # With three decimals everywhere, it is a column's format. Beside 987, it may be thousands.
    is_uniform = len(doubtful) == len(values) and len(used) == 1
    return used.pop() if is_uniform and (used == {"."} or delimiter == ";") else None


def _number(row: Cells, value: Written, mark: str | None) -> float:
    if not value.is_ambiguous:
        return value.by_point or value.by_comma or 0
    if mark is None:
        low, high = sorted((value.by_point or 0, value.by_comma or 0))
        fix = "save it without thousands separators, and with two or four decimals"
        _refuse(row, f"may mean {low:g} or {high:g}", fix)
    return (value.by_point if mark == "." else value.by_comma) or 0


def _refuse(row: Cells, problem: str, fix: str = "correct it, or leave it empty") -> NoReturn:
    raise PreflightError(f"line {row.line}: the value '{clip(row.value, 40)}' {problem}; {fix}")
