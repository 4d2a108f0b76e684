"""An acceptance report as one table, with a row for each thing that is known of a node."""

import csv
import io
from collections.abc import Callable, Iterator
from datetime import datetime

from preflight.model import hostlist
from preflight.model.questions.acceptance import Acceptance, AcceptanceNode, aimed
from preflight.model.report import visible

COLUMNS = (
    *("node", "verdict", "simulated", "kind", "subject", "part", "result", "value", "unit"),
    *("floor", "peers", "rest_of_fleet", "serial", "time", "detail", "remedy"),
)
# A spreadsheet would run a cell that begins with one. The last four are their full-width forms.
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

Row = dict[str, object]


def as_csv(answer: Acceptance, give_way: Callable[[], None] = lambda: None) -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    text = io.StringIO()
    # Text is always quoted, so that a semicolon in it cannot begin a cell in any locale.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    drifted = [(set(hostlist.expand(each.nodes)), each) for each in answer.drift]
    for node in answer.nodes:
        give_way()
        whose = {"node": node.name, "verdict": node.verdict, "simulated": node.simulated}
        drift: list[Row] = [
            {"kind": "drift", "subject": it.subject, "detail": f"{it.found}; most: {it.expected}"}
            for names, it in drifted
            if node.name in names
        ]
        blank = dict.fromkeys(COLUMNS, "") | {key: _cell(value) for key, value in whose.items()}
        for row in (*_rows(answer, node), *drift):
            writer.writerow((blank | {key: _cell(value) for key, value in row.items()}).values())
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _rows(answer: Acceptance, node: AcceptanceNode) -> Iterator[Row]:
    summary = f"{node.checks_passed} checks and {len(node.rails_passed)} rails passed"
    yield {"kind": "node", "result": node.verdict, "time": node.last_report, "detail": summary}
    for remark in node.remarks:
        about: Row = {"kind": "remark", "subject": remark.check, "part": remark.component}
        remedy = aimed(remark, node.name).remedy
        yield about | {"result": remark.kind, "detail": remark.message, "remedy": remedy}
    for run in node.runs:
        it = answer.benchmarks[run.benchmark]
        about = {"kind": "benchmark", "subject": it.metric, "unit": it.unit, "detail": it.workload}
        about |= {"floor": it.floor, "peers": it.typical, "rest_of_fleet": it.rest_median}
        about |= {"time": _cell(run.time), "simulated": it.simulated}
        for part, value in run.values.items():
            yield about | {"part": part, "value": value, "result": run.unpassed.get(part, "passed")}
    for rail in node.rails_passed:
        yield {"kind": "rail", "part": rail, "result": "passed"}
    for fault in node.faults:
        about = {"kind": "fault", "subject": fault.check, "part": fault.component}
        end = f"ended {_cell(fault.ended)}" if fault.ended else "has not ended"
        yield about | {"time": fault.began, "detail": end}
    if has := node.inventory:
        for gpu in has.gpus:
            yield {"kind": "gpu", "subject": gpu.model, "part": gpu.pci, "serial": gpu.serial}
        for nic in has.nics:
            about = {"kind": "nic", "subject": nic.driver, "part": nic.name}
            yield about | {"serial": nic.serial, "detail": nic.firmware}
        for name, version in has.software.items():
            yield {"kind": "software", "subject": name, "detail": version}


def _cell(value: object) -> object:
    if isinstance(value, str):
        text = visible(value)
        return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value
