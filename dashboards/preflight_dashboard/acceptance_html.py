"""Writes an acceptance report as one self-contained HTML file, with no script."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.questions.acceptance import Acceptance, AcceptanceNode
from preflight.model.record import strip_invisible
from preflight.model.report import Inventory
from preflight_dashboard.templating import templates

COLUMNS_PER_TABLE = 9


class Cell(NamedTuple):
    """The result of a node's slowest part in one benchmark."""

    value: float
    gain_pct: float | None
    outcome: str


def render_html(answer: Acceptance, give_way: Callable[[], None] = lambda: None) -> bytes:
    """Return the report as HTML.

    `give_way` is called often, so that a server can let admission requests go first.
    """
    columns, hardware = range(len(answer.benchmarks)), defaultdict(list)
    cells, page = {}, []
    for node in answer.nodes:
        give_way()
        cells[node.name] = _node_cells(answer, node)
        if node.inventory:
            hardware[_describe_inventory(node.inventory)].append(node.name)
    tables = [columns[start : start + COLUMNS_PER_TABLE] for start in columns[::COLUMNS_PER_TABLE]]
    pieces = templates.get_template("acceptance_report.html").generate(
        answer=answer,
        fold=hostlist.fold,
        cells=cells,
        tables=tables or [[]],  # with no benchmarks, one table still lists the verdicts
        hardware=hardware,
    )
    for piece in pieces:
        give_way()
        page.append(piece)
    return strip_invisible("".join(page)).encode(errors="replace")


def _node_cells(answer: Acceptance, node: AcceptanceNode) -> dict[int, Cell]:
    cells = {}
    for run in node.runs:
        benchmark = answer.benchmarks[run.benchmark]
        value = (min if benchmark.better == "higher" else max)(run.values.values())
        gain = benchmark.gain_pct(value, benchmark.typical) if benchmark.typical else None
        outcomes = set(run.unpassed.values())
        outcome = "incomplete" if outcomes else ""
        if "failed" in outcomes:
            outcome = "failed"
        cells[run.benchmark] = Cell(value, gain, outcome)
    return cells


def _describe_inventory(inventory: Inventory) -> tuple[str, str]:
    """Return one line for a node's hardware, and one for its software."""
    parts = Counter(gpu.model or "GPU" for gpu in inventory.gpus)
    parts.update(f"{nic.driver or 'RDMA'} NIC" for nic in inventory.nics)
    descriptions = [f"{count} x {part}" for part, count in parts.items()]
    software = ", ".join(f"{name} {version}" for name, version in inventory.software.items())
    return ", ".join(filter(None, [*descriptions, inventory.cpu_model])), software
