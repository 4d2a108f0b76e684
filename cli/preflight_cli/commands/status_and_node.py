"""`preflight status` prints every node's state, and `preflight node` the evidence for one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import click
from rich.text import Text

from preflight.model import hostlist
from preflight.model.api import NodeDetail, NodePage, NodeSummary
from preflight.model.problems import STATES, Problem
from preflight.model.units import format_age, format_count, format_number
from preflight_cli import options
from preflight_cli.client import connect, one_node
from preflight_cli.views.answers import (
    describe_drain,
    describe_repairs,
    show_alerts,
    show_decisions,
)
from preflight_cli.views.console import STYLES, badge, print_answer, say, say_labelled, say_table
from preflight_cli.views.report import advice, show_findings

HELP_SECTION = "ask", 10
LISTED_SYMPTOMS = 2
LISTED_UNCOUNTED = 20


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
        say("No node has reported yet. Start the agents, as `preflight setup node` does.")
        return
    counts = Counter(node.state for node in page.nodes)
    tally = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    fit = sum(node.admit for node in page.nodes)
    say(f"{format_count(len(page.nodes), 'node')}: {tally}. {fit:,} can take a job.")
    say(_describe_coverage(page.nodes))
    if page.mode == "observe":
        say(f"Observe mode: jobs start even on blocked nodes{page.exceptions}.")
    if page.warning:
        say(Text(page.warning, STYLES["warn"]))
    if page.budget_tripped:
        say("The drain budget has tripped, so no more nodes are drained. See `preflight drains`.")
    if page.scheduler_error:
        say(f"Nodes cannot be drained or undrained: {page.scheduler_error}")
    show_alerts(page.alerts)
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
    last = "last counted" if node.uncounted else "last"
    about = [node.hardware, label, f"{last} report {format_age(node.last_report)}"]
    about.append(f"{last} benchmark {format_age(node.last_benchmark)}")
    details = ", ".join(filter(None, about))
    heading = Text.assemble((node.name, "bold"), ": ", badge(node.state), f" ({details})")
    say(heading)
    _show_problems(node.problems)
    say("")
    if node.drain:
        say(f"Drain status: {describe_drain(node.drain)}")
        if node.drain.repairs:
            say_labelled([("Tried", describe_repairs(node.drain.repairs))])
    for silence in node.silences:
        say(f"{silence.check} is {silence}")
    if node.drain or node.silences:
        say("")
    shown = {(each.check, each.component) for p in node.problems for each in p.unmerged}
    others = [f for f in node.findings if (f.check, f.component) not in shown]
    if node.state == "blocked" and not node.stragglers:  # long tables would scroll the fault away
        show_findings([f for f in others if f.status.is_problem])
        say("--json also lists the checks that passed, and the measurements.")
        return
    show_findings(others)
    say_table("METRIC", "PART", "BACKEND", "LATEST", "PEERS", rows=_result_rows(node))
    shown_runs = node.uncounted[:LISTED_UNCOUNTED]
    rows = ((run.when, run.metric, run.figures, run.why) for run in shown_runs)
    say_table("MEASURED", "METRIC", "RESULT", "NOT COUNTED", rows=rows)
    if earlier := len(node.uncounted) - len(shown_runs):
        say(f"And {earlier:,} earlier, which --json lists.")
    say(Text("\n") + heading)  # again, since the tables have scrolled it away


def _show_problems(problems: Sequence[Problem]) -> None:
    """Print each problem with its part, its fix and what clears it.

    Problems of no part share their advice, if it is the same.
    """
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.part, problem.action, problem.remedy, problem.cleared_by].append(problem)
    for (part, action, remedy, cleared_by), group in groups.items():
        symptoms = [symptom for problem in group for symptom in problem.unmerged]
        # One reboot serves every symptom, but each inspection or setting is a job of its own.
        is_by_hand = action in ("inspect", "configure") and not (part and part.is_missing)
        others = {s.remedy for s in symptoms if is_by_hand and s.action == action} - {remedy}
        say("")
        say_labelled(
            [
                ("Part", Text(str(part or ""), "bold")),
                *(("" if n else "Seen", line) for n, line in enumerate(_symptom_lines(symptoms))),
                ("Fix", advice(action, remedy)),
                *(("", advice(action, other)) for other in sorted(others)),
                ("Clears", cleared_by),
            ]
        )


def _symptom_lines(symptoms: Sequence[Problem]) -> Iterator[str]:
    """Yield a line for each symptom. Many parts that say the very same share one."""
    groups = defaultdict(list)
    for symptom in symptoms:
        groups[symptom.check, symptom.message].append(symptom.reason)
    for reasons in groups.values():
        if len(reasons) > LISTED_SYMPTOMS:
            yield f"{reasons[0]}; the same on {len(reasons) - 1} more"
        else:
            yield from reasons


def _result_rows(node: NodeDetail) -> Iterator[tuple[str | None, ...]]:
    """Yield a row for each metric, with the range of its parts. A slow part has its own row."""
    slow = {(straggler.metric, straggler.component) for straggler in node.stragglers}
    groups = defaultdict(list)
    for result in node.results:
        apart = (result.metric, result.component) in slow and result.component
        groups[result.metric, result.backend, result.unit, apart].append(result)
    for (metric, backend, unit, _), results in groups.items():
        part = f"{len(results)} parts" if results[1:] else results[0].component
        latest = _format_range([result.value for result in results])
        typical = _format_range([r.typical for r in results if r.typical is not None])
        yield metric, part, backend, f"{latest} {unit}", typical or "too few to compare"


def _format_range(values: Sequence[float]) -> str:
    ends = (min(values), max(values)) if values else ()
    return " to ".join(dict.fromkeys(format_number(value) for value in ends))
