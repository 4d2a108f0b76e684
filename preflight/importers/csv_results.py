"""Turns the rows of a CSV table, one for each sample, into results."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NoReturn

from preflight.bench.logs.common import MAX_SAMPLES
from preflight.importers.csv_table import ParsedNumber, Table, TableRow, parse_number
from preflight.importers.result import NotResultsError, Result, Skipped, Source
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.report import LARGEST_VALUE, MAX_MEASUREMENTS, WHOLE_NODE, Better, Measurement
from preflight.model.units import (
    direction_from_name,
    direction_from_unit,
    infer_direction,
    parse_size,
    parse_unit,
)

NO_VALUE = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"}

Hosts = tuple[str, ...]  # a node, and its peer if it has one
Params = tuple[tuple[str, int | str], ...]
Test = tuple[str, str, Params]  # a component, a metric, and its settings


class TableReader:
    """Reads tables. It keeps the first spelling of each name and unit, so that files agree."""

    def __init__(self, lower_is_better: bool) -> None:
        self._lower_is_better = lower_is_better
        self._first_spellings: dict[tuple[str, str], str] = {}
        self._units: dict[str, str] = {}
        self.notes: dict[str, None] = {}  # what had to be assumed so far, as an ordered set
        self._direction = cache(self._find_direction)
        self._canonical_name = cache(self._find_canonical_name)
        self._factor = cache(self._find_factor)

    def read(self, source: Source, table: Table) -> tuple[list[Result], list[Skipped]]:
        """Return a result for each node or pair in the table, and the lines that were skipped."""
        rows, failed = [], defaultdict(list)
        path = source.path
        skipped = [Skipped(path, f"line {n}: not a row of results") for n in table.other_lines]
        for row in table.rows:
            if row.has_failed:
                hosts, part, metric = self._identify(row)
                failed[tuple(sorted(hosts))].append((part, metric))
            elif row.value.casefold() in NO_VALUE:
                test = " ".join(filter(None, [row.node, row.peer, row.component, row.metric]))
                skipped.append(Skipped(path, clip(f"line {row.line}: no value for {test}")))
            else:
                rows.append(row)
        if not rows and not failed:
            raise NotResultsError("the table has no row with a value")
        measured = self._measurements(rows, table)
        results = [_result(source, h, measured.get(h, []), failed[h]) for h in measured | failed]
        return results, skipped

    def _measurements(self, rows: list[TableRow], table: Table) -> dict[Hosts, list[Measurement]]:
        by_hosts: dict[Hosts, dict[Test, Measurement]] = defaultdict(dict)
        samples_by_test = self._samples(_keep_swept_settings(rows), table.delimiter)
        for (hosts, test), samples in samples_by_test.items():
            component, metric, params = test
            unit = self._units.get(metric, "")
            measurement = Measurement(
                metric=metric,
                component=component,
                unit=unit,
                samples=samples,
                params=dict(params),
                better=self._direction(metric, unit),
            )
            if table.ignored_columns and max(samples) > 2 * min(samples):
                columns = clip(" or ".join(table.ignored_columns), 100)
                note = (
                    f"Rows of {metric} for one part differ more than twofold, but were treated as "
                    f"samples of one test. If the column {columns} distinguishes them, add its "
                    "value to the metric's name."
                )
                self.notes[note] = None
            tests = by_hosts[tuple(sorted(hosts))]
            # A pair's two directions are one test, which is as good as the slower.
            other_direction = tests.setdefault(test, measurement)
            if other_direction is not measurement:
                tests[test] = min(other_direction, measurement, key=_signed_median)
        for hosts, tests in by_hosts.items():
            if len(tests) > MAX_MEASUREMENTS:
                raise PreflightError(
                    f"{hosts[0]} has more than {MAX_MEASUREMENTS:,} measurements; split the file"
                )
        return {hosts: list(tests.values()) for hosts, tests in by_hosts.items()}

    def _find_direction(self, metric: str, unit: str) -> Better:
        """Return whether higher or lower is better, and add a note if that is a guess."""
        better = infer_direction(unit, self._lower_is_better, metric)
        by_name = direction_from_name(metric)
        if not direction_from_unit(unit) and (by_name or not self._lower_is_better):
            fix = "give it a time or rate unit" if by_name else "pass --lower-is-better"
            note = f"For {metric}, {better} is assumed to be better. If it is not, {fix}."
            self.notes[note] = None
        return better

    def _identify(self, row: TableRow) -> tuple[Hosts, str, str]:
        """Return a row's hosts, component and metric."""
        if not (row.node and row.metric):
            _reject(row, "has no node or no metric", "fill in both on every row")
        node = self._canonical_name("node", row.node)
        part = self._canonical_name("part", row.component)
        peer = node if row.peer.casefold() in NO_VALUE else self._canonical_name("node", row.peer)
        hosts = (node, peer) if node and peer != node else (node,)
        return hosts, part or WHOLE_NODE, self._canonical_name("metric", row.metric)

    def _samples(
        self, rows: list[TableRow], delimiter: str
    ) -> dict[tuple[Hosts, Test], list[float]]:
        """Parse the values, convert each to its metric's first unit, and group them by test."""
        problem = "is not a number of zero or more"
        values = [parse_number(row.value) or _reject(row, problem) for row in rows]
        units = [row.unit or value.unit for row, value in zip(rows, values, strict=True)]
        mark, units_by_metric = _decimal_mark(values, delimiter), defaultdict(set)
        for row, unit in zip(rows, units, strict=True):
            if unit:
                metric = self._canonical_name("metric", row.metric)
                self._units.setdefault(metric, clip(unit))
                units_by_metric[metric].add(unit)
        samples: dict[tuple[Hosts, Test], list[float]] = defaultdict(list)
        for row, value, unit in zip(rows, values, units, strict=True):
            hosts, part, metric = self._identify(row)
            series = samples[hosts, (part, metric, _params(row))]
            number = _choose_reading(row, value, mark)
            factor = self._unit_factor(row, value, metric, unit, units_by_metric[metric])
            series.append(number * factor)
            if series[-1] > LARGEST_VALUE:
                _reject(row, "is too large")
            if len(series) > MAX_SAMPLES:
                _reject(row, f"exceeds a part's {MAX_SAMPLES:,} samples", "remove older rows")
        return samples

    def _unit_factor(
        self, row: TableRow, value: ParsedNumber, metric: str, unit: str, metric_units: set[str]
    ) -> float:
        """Validate a row's unit, and return the factor that converts it to the metric's first."""
        if value.unit and parse_unit(value.unit) != parse_unit(unit):
            _reject(row, f"does not match the unit '{clip(unit, 40)}'")
        if unit[:1].isdigit():
            _reject(row, f"is followed by '{clip(unit, 40)}' as its unit", "use a decimal point")
        if not unit and len(metric_units) > 1:
            _reject(row, f"has no unit, and {metric} has several", "give it one")
        factor = self._factor(metric, unit or next(iter(metric_units), ""))
        if factor is None:
            first = self._units[metric]
            problem = f"is in '{clip(unit, 40)}', which does not convert to {metric}'s '{first}'"
            _reject(row, problem, "use one unit, spelt the same way, or two metrics")
        return factor

    def _find_factor(self, metric: str, unit: str) -> float | None:
        """Return the factor from `unit` to the metric's first unit, or None if there is none."""
        first = self._units.get(metric, "")
        from_scale, to_scale = parse_unit(unit or first), parse_unit(first)
        if from_scale.kind != to_scale.kind:
            return None
        # gb/s beside GB/s may mean bits, or may be careless typing.
        is_single_case = any(name.islower() or name.isupper() for name in (unit, first))
        if from_scale != to_scale and unit.lower() == first.lower() and is_single_case:
            return None
        return from_scale.factor / to_scale.factor

    def _find_canonical_name(self, column: str, name: str) -> str:
        name = clip(name)
        return self._first_spellings.setdefault((column, name.casefold().rstrip(".")), name)


def _keep_swept_settings(rows: list[TableRow]) -> list[TableRow]:
    """Keep only the settings of which some part was measured with several values.

    Any other setting describes a node, such as its type, and must not separate it from its peers.
    """
    seen, swept = dict[tuple[str, ...], str](), set()
    for row in rows:
        for name, cell in row.settings:
            if seen.setdefault((row.node, row.peer, row.component, row.metric, name), cell) != cell:
                swept.add(name)
    if not seen:
        return rows
    return [row._replace(settings=tuple(s for s in row.settings if s[0] in swept)) for row in rows]


def _params(row: TableRow) -> Params:
    """Convert a row's settings to a measurement's parameters, with its size as `bytes`."""

    def param(name: str, cell: str) -> tuple[str, int | str]:
        count = parse_size(re.sub(r"(?<=\d)[,.' ](?=\d{3}\b)", "", cell)) if name == "size" else 0
        return ("bytes", count) if 0 < count < 2**63 else (name, cell)

    return tuple(param(*setting) for setting in row.settings)


def _result(
    source: Source, hosts: Hosts, measured: list[Measurement], failures: list[tuple[str, str]]
) -> Result:
    node, pair = (hosts[0], ()) if len(hosts) == 1 else (None, hosts)
    cause = "not attributed to one node: it ran on 2 nodes" if pair else ""
    if failures:
        where = f"between {' and '.join(pair)}" if pair else f"on {node}"
        cause = clip(f"the table reports that {failures[0][1]} failed {where}")
    worked = [m for m in measured if (m.component, m.metric) not in failures]
    return Result(
        file=source.path,
        tool="csv",
        id=source.make_id(*hosts),
        time=source.modified,
        node=node,
        measurements=worked,
        status="failed" if failures else "ok",
        cause=cause,
        pair=pair,
        failures=failures,
    )


def _signed_median(measurement: Measurement) -> float:
    return median(measurement.samples) * (1 if measurement.better == "higher" else -1)


def _decimal_mark(values: Sequence[ParsedNumber], delimiter: str) -> str | None:
    """Return the decimal mark that decides 1,234 and 1.234, or None if the file shows none."""
    unambiguous = (v for v in values if v.with_point is None or v.with_comma is None)
    if evident := {"," if value.with_point is None else "." for value in unambiguous}:
        return evident.pop() if len(evident) == 1 else None
    # The mark that the delimiter implies: where commas are decimal, cells end in semicolons.
    ambiguous = [value for value in values if value.is_ambiguous]
    used = {"." if (v.with_point or 0) < (v.with_comma or 0) else "," for v in ambiguous}
    if used == {"."} and delimiter == ",":
        return "."
    # With three decimals everywhere, it is a column's format. Beside 987, it may be thousands.
    is_uniform = len(ambiguous) == len(values) and len(used) == 1
    return used.pop() if is_uniform and (used == {"."} or delimiter == ";") else None


def _choose_reading(row: TableRow, value: ParsedNumber, mark: str | None) -> float:
    """Return a number's value with this decimal mark, or reject it if it stays ambiguous."""
    if not value.is_ambiguous:
        return value.with_point or value.with_comma or 0
    if mark is None:
        low, high = sorted((value.with_point or 0, value.with_comma or 0))
        fix = "save it without thousands separators, and with two or four decimals"
        _reject(row, f"may mean {low:g} or {high:g}", fix)
    return (value.with_point if mark == "." else value.with_comma) or 0


def _reject(row: TableRow, problem: str, fix: str = "correct it, or leave it empty") -> NoReturn:
    raise PreflightError(f"line {row.line}: the value '{clip(row.value, 40)}' {problem}; {fix}")
