"""Writes an acceptance report as HTML or CSV."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.base_record import strip_invisible
from preflight.model.questions.acceptance import Acceptance, AcceptanceNode, fill_in_nodes
from preflight.model.report import Inventory
from preflight_dashboard.jinja_environment import templates

COLUMNS_PER_TABLE = 9  # in the HTML
COLUMNS = (
    *("node", "verdict", "simulated", "kind", "subject", "part", "result", "value", "unit"),
    *("floor", "peers", "rest_of_fleet", "serial", "time", "detail", "remedy", "warnings"),
)
# A spreadsheet runs a cell that starts with one of these. The last four are full-width forms.
FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

Row = dict[str, object]


class Cell(NamedTuple):
    """The result of a node's slowest part in one benchmark."""

    value: float
    gain_pct: float | None
    outcome: str


def render_html(answer: Acceptance) -> bytes:
    """Return the report as one self-contained HTML file, with no script."""
    columns, hardware = range(len(answer.benchmarks)), defaultdict(list)
    for node in answer.nodes:
        if node.inventory:
            hardware[_describe_inventory(node.inventory)].append(node.name)
    tables = [columns[start : start + COLUMNS_PER_TABLE] for start in columns[::COLUMNS_PER_TABLE]]
    page = templates.get_template("acceptance_report.html").render(
        answer=answer,
        cells={node.name: _node_cells(answer, node) for node in answer.nodes},
        tables=tables or [[]],  # with no benchmarks, one table still lists the verdicts
        hardware=hardware,
    )
    return strip_invisible(page).encode(errors="replace")


def _node_cells(answer: Acceptance, node: AcceptanceNode) -> dict[int, Cell]:
    cells = {}
    for run in node.runs:
        benchmark = answer.benchmarks[run.benchmark]
        value = (min if benchmark.better == "higher" else max)(run.values.values())
        gain = benchmark.gain_pct(value, benchmark.typical) if benchmark.typical and value else None
        outcomes = set(run.unpassed.values())
        outcome = "failed" if "failed" in outcomes else "incomplete" if outcomes else ""
        cells[run.benchmark] = Cell(value, gain, outcome)
    return cells


def _describe_inventory(inventory: Inventory) -> tuple[str, str]:
    """Return one line for a node's hardware, and one for its software."""
    parts = Counter(gpu.model or "GPU" for gpu in inventory.gpus)
    parts.update(f"{nic.driver or 'RDMA'} NIC" for nic in inventory.nics)
    descriptions = [f"{count} x {part}" for part, count in parts.items()]
    software = ", ".join(f"{name} {version}" for name, version in inventory.software.items())
    return ", ".join(filter(None, [*descriptions, inventory.cpu_model])), software


def render_csv(answer: Acceptance) -> bytes:
    """Return a row for each fact about each node, after the byte-order mark that Excel needs."""
    text = io.StringIO()
    # Text is always quoted, so that a semicolon in it cannot begin a cell in any locale.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    drift_rows = defaultdict[str, list[Row]](list)
    for drift in answer.drift:
        detail = f"{drift.these_have}; {drift.others_have}"
        for name in set(hostlist.expand(drift.nodes)):
            drift_rows[name].append({"kind": "drift", "subject": drift.subject, "detail": detail})
    for node in answer.nodes:
        node_cells = {"node": node.name, "verdict": node.verdict, "simulated": node.simulated}
        defaults = dict.fromkeys(COLUMNS, "") | _format_row(node_cells)
        defaults["warnings"] = node.warning_count
        for row in (*_node_rows(answer, node), *drift_rows[node.name]):
            writer.writerow((defaults | _format_row(row)).values())
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _node_rows(answer: Acceptance, node: AcceptanceNode) -> Iterator[Row]:
    summary = f"{node.checks_passed} checks and {len(node.rails_passed)} rails passed"
    yield {"kind": "node", "result": node.result, "time": node.last_report, "detail": summary}
    for remark in node.remarks:
        row: Row = {"kind": "remark", "subject": remark.check, "part": remark.component}
        remedy = fill_in_nodes(remark, node.name).remedy
        yield row | {"result": remark.kind, "detail": remark.message, "remedy": remedy}
    for run in node.runs:
        benchmark = answer.benchmarks[run.benchmark]
        row = {
            "kind": "benchmark",
            "subject": benchmark.metric,
            "unit": benchmark.unit,
            "detail": benchmark.workload,
            "floor": benchmark.floor,
            "peers": benchmark.typical,
            "rest_of_fleet": benchmark.rest_median,
            "time": _format_cell(run.time),
            "simulated": benchmark.simulated,
        }
        for part, value in run.values.items():
            yield row | {"part": part, "value": value, "result": run.unpassed.get(part, "passed")}
    for rail in node.rails_passed:
        yield {"kind": "rail", "part": rail, "result": "passed"}
    for fault in node.faults:
        row = {"kind": "fault", "subject": fault.check, "part": fault.component}
        end = f"ended {_format_cell(fault.ended)}" if fault.ended else "has not ended"
        yield row | {"time": fault.began, "detail": end}
    if inventory := node.inventory:
        for gpu in inventory.gpus:
            yield {"kind": "gpu", "subject": gpu.model, "part": gpu.pci, "serial": gpu.serial}
        for nic in inventory.nics:
            row = {"kind": "nic", "subject": nic.driver, "part": nic.name}
            yield row | {"serial": nic.serial, "detail": nic.firmware}
        for name, version in inventory.software.items():
            yield {"kind": "software", "subject": name, "detail": version}


def _format_row(row: Mapping[str, object]) -> Row:
    return {column: _format_cell(value) for column, value in row.items()}


def _format_cell(value: object) -> object:
    """Format a value for a cell. Text that a spreadsheet would run gets a leading apostrophe."""
    if isinstance(value, str):
        text = strip_invisible(value)
        return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value
