"""`preflight status` prints every node's state, and `preflight node` the evidence for one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import click
from rich.text import Text

from preflight.model import hostlist
from preflight.model.api import NodeDetail, NodePage, NodeSummary
from preflight.model.problems import STATES, Problem
from preflight.model.units import format_age, format_count
from preflight_cli import options
from preflight_cli.client import connect, one_node
from preflight_cli.views.answers import describe_drain, show_decisions
from preflight_cli.views.console import badge, print_answer, say, say_table
from preflight_cli.views.report import show_findings

HELP_SECTION = "ask", 10


@click.command()
@options.server
@options.as_json
def status(server: str | None, as_json: bool) -> int:
    """Show every node's state. Exits 1 if any is blocked."""
    with connect(server) as client:
        page = client.get_all_pages(NodePage, "nodes", "nodes")
    print_answer(page, as_json, _show_fleet, exclude={"next"})
    return int(any(node.state == "blocked" for node in page.nodes))


def _show_fleet(page: NodePage) -> None:
    if not page.nodes:
        say("No node has reported yet. On each node, run `preflight agent --server URL`.")
        return
    counts = Counter(node.state for node in page.nodes)
    tally = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    fit = sum(node.admit for node in page.nodes)
    say(f"{format_count(len(page.nodes), 'node')}: {tally}. {fit:,} can take a job.")
    say(_describe_coverage(page.nodes))
    if page.mode == "observe":
        say("Observe mode: Slurm jobs start even on blocked nodes.")
    if page.budget_tripped:
        say("The drain budget has tripped, so no more nodes are drained. See `preflight drains`.")
    show_decisions({node.name: node for node in page.nodes})


def _describe_coverage(nodes: Sequence[NodeSummary]) -> str:
    overdue = [node.name for node in nodes if node.benchmark_overdue]
    recent = f"Recent benchmarks: {len(nodes) - len(overdue):,} of {len(nodes):,}."
    return f"{recent} Overdue: {hostlist.fold(overdue)}" if overdue else recent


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
    about.append(f"last benchmark {format_age(node.last_benchmark)}")
    details = ", ".join(filter(None, about))
    heading = Text.assemble((node.name, "bold"), ": ", badge(node.state), f" ({details})")
    say(heading)
    _show_problems(node.problems)
    if node.drain:
        say(f"Drain status: {describe_drain(node.drain)}")
    for silence in node.silences:
        say(f"{silence.check} is {silence}")
    say("")
    shown = {(problem.check, problem.component) for problem in node.problems}
    others = [f for f in node.findings if (f.check, f.component) not in shown]
    if node.state == "blocked" and not node.stragglers:  # long tables would scroll the fault away
        show_findings([finding for finding in others if finding.status.is_problem])
        say("--json also lists the checks that passed, and the measurements.")
        return
    show_findings(others)
    rows = []
    for result in node.results:
        typical = "too few to compare" if result.typical is None else f"{result.typical:.4g}"
        latest = f"{result.value:.4g} {result.unit}"
        rows.append((result.metric, result.component, result.backend, latest, typical))
    say_table("METRIC", "PART", "BACKEND", "LATEST", "PEERS", rows=rows)
    say(Text("\n") + heading)  # again, since the tables have scrolled it away


def _show_problems(problems: Sequence[Problem]) -> None:
    """Print each problem, its fix and what clears it. Problems with the same advice share it."""
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.remedy, problem.cleared_by].append(problem.reason)
    for (remedy, cleared_by), reasons in groups.items():
        say("\n".join(f"  {reason}" for reason in reasons))
        if remedy:
            say(Text(f"    Fix: {remedy}", "cyan"))
        if cleared_by:
            say(Text(f"    {cleared_by}", "cyan"))
