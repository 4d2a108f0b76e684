"""`preflight node`: prints one node's state, and the evidence for it."""

from collections import defaultdict
from collections.abc import Sequence

import click
from rich.text import Text

from preflight.model.api import NodeDetail
from preflight.model.problems import Problem
from preflight.model.units import format_age
from preflight_cli import options
from preflight_cli.client import connect, one_node
from preflight_cli.views.answers import describe_drain
from preflight_cli.views.console import badge, print_answer, say, table
from preflight_cli.views.report import show_findings

HELP_SECTION = "ask", 20


@click.command()
@click.argument("name")
@options.server
@options.as_json
def node(name: str, server: str | None, as_json: bool) -> int:
    """Show one node's state and the evidence for it. Exits 1 if it would be refused."""
    with connect(server) as client:
        detail = client.ask(NodeDetail, "GET", f"nodes/{one_node(client, name)}")
    print_answer(detail, as_json, _show_node)
    return int(not detail.admit)


def _show_node(node: NodeDetail) -> None:
    label = "simulated" if node.simulated else ""
    about = [node.hardware, label, f"last report {format_age(node.last_report)}"]
    details = ", ".join(filter(None, about))
    say(Text.assemble((node.name, "bold"), ": ", badge(node.state), f" ({details})"))
    _show_problems(node.problems)
    if node.drain:
        say(f"In Slurm: {describe_drain(node.drain)}")
    for silence in node.silences:
        say(f"{silence.check} is {silence}")
    say("")
    shown = {(problem.check, problem.component) for problem in node.problems}
    show_findings([f for f in node.findings if (f.check, f.component) not in shown])
    if node.results:
        rows = table("METRIC", "PART", "BACKEND", "LATEST", "PEERS")
        for result in node.results:
            typical = "too few to compare" if result.typical is None else f"{result.typical:.4g}"
            latest = f"{result.value:.4g} {result.unit}"
            rows.add_row(result.metric, result.component, result.backend, latest, typical)
        say("")
        say(rows)


def _show_problems(problems: Sequence[Problem]) -> None:
    """Print each problem, its fix and what clears it. Problems with the same advice share it."""
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.remedy, problem.cleared_by].append(problem.reason)
    for advice, reasons in groups.items():
        say("\n".join(f"  {reason}" for reason in reasons))
        for label, line in zip(("Fix", "Return"), advice, strict=True):
            if line:
                say(Text(f"    {label}: {line}", "cyan"))
