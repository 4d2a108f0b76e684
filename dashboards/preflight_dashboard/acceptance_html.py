"""An acceptance report as one HTML file, which has no script and asks for nothing else."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.questions.acceptance import Acceptance, AcceptanceNode
from preflight.model.report import Inventory, visible
from preflight_dashboard.templating import templates

COLUMNS_ON_A_PAGE = 9


class Cell(NamedTuple):
    """A node's slowest part in one benchmark."""

    value: float
    gain_pct: float | None
    outcome: str


def as_html(answer: Acceptance, give_way: Callable[[], None] = lambda: None) -> bytes:
    places, hardware = range(len(answer.benchmarks)), defaultdict(list)
    cells, page = {}, []
    for node in answer.nodes:
        give_way()
        cells[node.name] = _cells(answer, node)
        if node.inventory:
            hardware[_hardware(node.inventory)].append(node.name)
    pieces = templates.get_template("acceptance_report.html").generate(
        answer=answer,
        fold=hostlist.fold,
        cells=cells,
        tables=[places[at : at + COLUMNS_ON_A_PAGE] for at in places[::COLUMNS_ON_A_PAGE]] or [[]],
        hardware=hardware,
    )
    for piece in pieces:
        give_way()
        page.append(piece)
    return visible("".join(page)).encode(errors="replace")


def _cells(answer: Acceptance, node: AcceptanceNode) -> dict[int, Cell]:
    cells = {}
    for run in node.runs:
        it = answer.benchmarks[run.benchmark]
        value = (min if it.better == "higher" else max)(run.values.values())
        gain = it.gain_pct(value, it.typical) if it.typical else None
        outcomes = set(run.unpassed.values())
        outcome = "failed" if "failed" in outcomes else "incomplete" if outcomes else ""
        cells[run.benchmark] = Cell(value, gain, outcome)
    return cells


def _hardware(has: Inventory) -> tuple[str, str]:
    parts = Counter(gpu.model or "GPU" for gpu in has.gpus)
    parts.update(f"{nic.driver or 'RDMA'} NIC" for nic in has.nics)
    listed = [f"{count} x {part}" for part, count in parts.items()]
    software = ", ".join(f"{name} {version}" for name, version in has.software.items())
    return ", ".join(filter(None, [*listed, has.cpu_model])), software
