"""Compares the congestion on a job's rails with that on other nodes' in the same period.

Congestion is normal under load, and the port that counts it is seldom its cause. So it is shown,
and is never a symptom of a node.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median, median_low

from preflight.analysis.slow_job.evidence import CheckReport
from preflight.analysis.slow_job.symptoms import Increase
from preflight.model import hostlist
from preflight.model.questions.common import format_node_list
from preflight.model.questions.slow_job import CongestionRates, RailCongestion
from preflight.model.report import CONGESTION_COUNTERS

MIN_SECONDS = 60
OUTLIER_RATIO, OUTLIER_FLOOR_PER_MINUTE = 20, 6000  # rules of thumb

ReportsByNode = Mapping[str, Sequence[CheckReport]]  # from the job's run, oldest first


def compare_congestion(
    job: ReportsByNode, others: ReportsByNode
) -> tuple[list[RailCongestion], list[str]]:
    """Return the rates on each rail of each counter that was read, and what was not read."""
    ports = {name: _port_names(reports) for name, reports in job.items()}
    rails = sorted(set().union(*ports.values()), key=hostlist.natural_sort_key)
    if not any(report.simulated for reports in job.values() for report in reports):
        others = {name: [r for r in reports if not r.simulated] for name, reports in others.items()}
    rows, unread = [], defaultdict(list)
    for counter, label in CONGESTION_COUNTERS.items():
        inside, outside = _increases_by_rail(job, counter), _increases_by_rail(others, counter)
        rows += [_compare(counter, r, inside[r], outside[r]) for r in (rails if inside else ())]
        read = {(i.node, i.part) for increases in inside.values() for i in increases}
        if names := [n for n in job if any((n, port) not in read for port in ports[n])]:
            unread[format_node_list(names)].append(label)
    return rows, [
        f"Counters that were not read, or only once in the run, on some or all ports of {names}: "
        f"{', '.join(labels)}."
        for names, labels in unread.items()
    ]


def _port_names(reports: Sequence[CheckReport]) -> set[str]:
    return {name for report in reports if report.telemetry for name in report.telemetry.ports.names}


def _increases_by_rail(nodes: ReportsByNode, counter: str) -> defaultdict[str, list[Increase]]:
    by_rail = defaultdict(list)
    for name, reports in nodes.items():
        for increase in _port_increases(name, reports, counter):
            by_rail[increase.part].append(increase)
    return by_rail


def _port_increases(node: str, reports: Sequence[CheckReport], counter: str) -> Iterator[Increase]:
    """Yield how far the counter rose on each of a node's ports.

    The time across a reboot, a reset or a wrap is left out, since the rise in it is unknown.
    """
    readings = defaultdict(list)
    for report in reports:
        if table := report.telemetry and report.telemetry.ports:
            for port, count in zip(table.names, getattr(table, counter), strict=False):
                if count is not None:
                    readings[port].append((report, count))
    for port, series in readings.items():
        amount, seconds = 0, 0.0
        for (earlier, old), (later, new) in pairwise(series):
            if new >= old and later.boot_id == earlier.boot_id:
                amount, seconds = amount + new - old, seconds + later.time - earlier.time
        if seconds >= MIN_SECONDS:
            yield Increase(node, port, amount, seconds)


def _compare(
    counter: str, rail: str, inside: list[Increase], outside: list[Increase]
) -> RailCongestion:
    typical = median_low([increase.per_minute for increase in inside] or [0])
    limit = max(OUTLIER_RATIO * typical, OUTLIER_FLOOR_PER_MINUTE)
    return RailCongestion(
        counter=counter,
        rail=rail,
        job=_summarise(inside),
        others=_summarise(outside),
        outliers=hostlist.fold(i.node for i in inside if i.per_minute > limit),
    )


def _summarise(increases: list[Increase]) -> CongestionRates | None:
    if not increases:
        return None
    worst = max(increases, key=lambda increase: increase.per_minute)
    return CongestionRates(
        median=median(increase.per_minute for increase in increases),
        worst=worst.per_minute,
        worst_node=worst.node,
        node_count=len(increases),
    )
