"""Writes the `history.txt` of a node's evidence: plain text for a person, or a vendor's ticket."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime

from sqlalchemy import Connection

from preflight.model.hardware import IdentifiedPart, endpoint_names
from preflight.model.report import WHOLE_NODE
from preflight.model.snapshots import StoredSnapshot
from preflight.model.units import align_columns, format_number, to_datetime
from preflight_server.features.comparisons import MAX_REPORTS
from preflight_server.store import audit, benchmark_runs, faults, part_history
from preflight_server.store.cohorts.results import load_latest_results

MAX_FORMER_NODES = 3  # whose benchmarks are searched for the part
MAX_BENCHMARKS = 10  # of each node
MAX_RESULTS = 2000
MAX_ROWS = 200  # of the other tables

Cells = tuple[str, ...]


def describe_history(
    connection: Connection, node: str, snapshot: StoredSnapshot, wall_time: float
) -> str:
    """Describe the parts that a snapshot was taken for. If it names none, describe them all."""
    fitted = part_history.load_parts_at(connection, node, snapshot.received.timestamp())
    blamed = {name for fault in snapshot.faults for name in _device_names(fault.component)}
    for fault in snapshot.faults:  # a missing part's finding is about the whole node
        blamed |= {end.pci for part in fault.parts for end in (part, part.peer) if end and end.pci}
    parts = [part for part in fitted if blamed & {part.component, part.address}]
    serials = {part.serial for part in parts or fitted}
    periods = part_history.load_periods(connection, serials, MAX_ROWS)
    former_nodes = [period.node for period in periods if period.node != node][-MAX_FORMER_NODES:]
    period_rows = (
        (p.serial, p.node, p.component, p.address, _time(p.began_at), _time(p.ended_at))
        for p in periods
    )
    fault_rows = (
        (_time(f.began_at), _time(f.ended_at), f.node, f.serial or "-", f.why)
        for f in faults.load_latest(connection, node, serials, MAX_ROWS)
    )
    entries = audit.load_page(connection, [node], MAX_ROWS, None).audit
    lines = [
        f"Evidence of a fault on {node}" + (" (SIMULATED)" if snapshot.simulated else ""),
        f"Written at {_time(wall_time)}. All times are in UTC.",
        f"Snapshot {snapshot.id}, of boot {snapshot.boot_id or 'unknown'},",
        f"was taken at {_time(snapshot.time)} by the node's clock, for:",
        *(f"  {fault}" for fault in snapshot.faults),
        *_table(
            "Where each part has been, by a GPU's unique id or a NIC's GUID",
            ("ID", "NODE", "PART", "ADDRESS", "FROM", "TO"),
            period_rows,
        ),
        *_table(
            "Faults of the node and of these parts",
            ("BEGAN", "ENDED", "NODE", "ID", "FAULT"),
            fault_rows,
        ),
        *_table(
            "Latest results in this position, beside the typical peer's",
            ("METRIC", "PART", "VALUE", "PEERS", "DIFFERENCE", "UNIT"),
            _peer_rows(connection, node, parts),
        ),
        *_table(
            "Benchmark results",
            ("METRIC", "TIME", "NODE", "PART", "VALUE", "UNIT"),
            sorted(_result_rows(connection, {node, *former_nodes}, node, parts))[:MAX_RESULTS],
        ),
        *_table(
            "The node's audit log, with drains and repairs",
            ("TIME", "KIND", "ENTRY"),
            ((_time(entry.time), entry.kind, entry.message) for entry in reversed(entries)),
        ),
    ]
    return "\n".join(lines) + "\n"


def _peer_rows(connection: Connection, node: str, parts: list[IdentifiedPart]) -> Iterator[Cells]:
    names = {WHOLE_NODE, *(name for part in parts for name in (part.component, part.address))}
    for result in load_latest_results(connection, [node])[node]:
        if not parts or names & _device_names(result.component):
            value, typical = result.value, result.typical
            peers = (
                (format_number(typical), f"{value / typical - 1:+.1%}") if typical else ("-", "-")
            )
            yield result.metric, result.component, format_number(value), *peers, result.unit


def _result_rows(
    connection: Connection, hosts: Collection[str], node: str, parts: list[IdentifiedPart]
) -> Iterator[Cells]:
    """Yield the results that these parts had a share in, or with no parts, all of the node's."""
    serials = {part.serial for part in parts}
    for host in hosts if parts else [node]:
        stored = benchmark_runs.load_for_node(connection, host, MAX_REPORTS)
        for report in [each for each in stored if each.uncounted != "imported"][-MAX_BENCHMARKS:]:
            for cohort, measured, medians, *_ in report.workloads.values():
                for part, value in medians.items():
                    if not parts or serials.intersection((measured[part].serial or "").split("+")):
                        time, figure = _time(report.time), format_number(value)
                        yield cohort.metric, time, host, part, figure, cohort.unit


def _device_names(component: str) -> set[str]:
    return {name for end in endpoint_names(component) for name in end}


def _time(time: datetime | float | None) -> str:
    if time is None:
        return "-"
    seconds = time.timestamp() if isinstance(time, datetime) else time
    try:
        return f"{to_datetime(seconds):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError):  # a node's clock may give any year
        return str(time)


def _table(title: str, headings: Cells, rows: Iterable[Cells]) -> list[str]:
    lines = align_columns([headings, *rows])
    return ["", title, "-" * len(title), *(lines if lines[1:] else ["None on record."])]
