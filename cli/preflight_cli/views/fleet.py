"""The server's answers as tables. Nodes with the same story share a line."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rich.text import Text

from preflight import hostlist
from preflight.analysis.conclusions import Drift
from preflight.api import Decision, DrainStatus, NodeDetail, NodePage, NodeSummary
from preflight.policy.problems import STATES, Problem
from preflight.questions.admission import Admission
from preflight.units import ago, counted
from preflight_cli.views.console import badge, say, table
from preflight_cli.views.report import show_findings
from preflight_cli.views.selection import show_replacements

SHOWN_REASONS = 3


def show_fleet(page: NodePage) -> None:
    if not page.nodes:
        say("No node has reported yet. On each node, run `preflight agent --server URL`.")
        return
    counts = Counter(node.state for node in page.nodes)
    tally = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    fit = sum(node.admit for node in page.nodes)
    say(f"{counted(len(page.nodes), 'node')}: {tally}. {fit:,} can take a job.")
    if page.mode == "observe":
        say("Observe mode: Slurm jobs start even on blocked nodes.")
    if page.budget_tripped:
        say("The drain budget has tripped, so nothing more is drained. See `preflight drains`.")
    show_decisions({node.name: node for node in page.nodes})


def show_admission(admission: Admission) -> None:
    total = counted(len(admission.nodes), "node")
    refused = sum(not decision.admit for decision in admission.nodes.values())
    say(f"Refused: {refused} of {total}" if refused else f"Admitted: {total}")
    show_decisions(admission.nodes)
    if offer := admission.replacements:
        show_replacements(offer, [name for name, each in admission.nodes.items() if each.admit])
    if refused:
        say(f"\n--exclude={admission.exclude}")


def show_node(node: NodeDetail) -> None:
    about = [node.hardware, "simulated" * node.simulated, f"last report {ago(node.last_report)}"]
    details = ", ".join(filter(None, about))
    say(Text.assemble((node.name, "bold"), ": ", badge(node.state), f" ({details})"))
    _show_problems(node.problems)
    if node.drain:
        say(f"In Slurm: {_drain_in_words(node.drain)}")
    for silence in node.silences:
        say(f"{silence.check} is {silence}")
    say("")
    shown = {(problem.check, problem.component) for problem in node.problems}
    show_findings([f for f in node.findings if (f.check, f.component) not in shown])
    if node.results:
        rows = table("METRIC", "PART", "BACKEND", "LATEST", "LIKE NODES")
        for result in node.results:
            typical = "too few to compare" if result.typical is None else f"{result.typical:.4g}"
            latest = f"{result.value:.4g} {result.unit}"
            rows.add_row(result.metric, result.component, result.backend, latest, typical)
        say("")
        say(rows)


def show_drift(drift: Sequence[Drift]) -> None:
    if not drift:
        say("No node differs from its group.")
        return
    rows = table("GROUP", "WHAT", "MOST HAVE", "THESE HAVE", "NODES")
    for each in drift:
        rows.add_row(each.group, each.subject, each.expected, each.found, each.nodes)
    say(rows)


def show_decisions(decisions: Mapping[str, Decision]) -> None:
    stories = defaultdict(list)
    for name, decision in decisions.items():
        reasons = decision.reasons[:SHOWN_REASONS]
        if more := len(decision.reasons[SHOWN_REASONS:]):
            reasons.append(f"and {more} more")
        if not decision.admit and decision.state in ("healthy", "degraded"):
            reasons.append("(refused)")
        if isinstance(decision, NodeSummary):
            reasons += _way_back(decision)
        story = "\n".join(reasons + ["(simulated)"] * decision.simulated)
        stories[STATES.index(decision.state), story].append(name)
    rows = table("STATE", "NODES", "WHY")
    for (rank, story), names in sorted(stories.items()):
        rows.add_row(badge(STATES[rank]), hostlist.fold(names), story)
    say("")
    say(rows)


def _show_problems(problems: Sequence[Problem]) -> None:
    """Problems with the same remedy share it."""
    alike = defaultdict(list)
    for problem in problems:
        alike[problem.remedy, problem.cleared_by].append(problem.reason)
    for advice, reasons in alike.items():
        say("\n".join(f"  {reason}" for reason in reasons))
        for line in filter(None, advice):
            say(Text(f"    {line}", "cyan"))


def _way_back(node: NodeSummary) -> list[str]:
    """Say what Slurm has of a node that its reasons do not, and what would unblock it."""
    first = node.problems[0] if node.problems else None
    if first and first.code == "drained":
        return []
    lines = [f"In Slurm: {_drain_in_words(node.drain)}"] if node.drain else []
    return [*lines, first.cleared_by] if first and first.severity == "blocked" else lines


def _drain_in_words(drain: DrainStatus) -> str:
    status = {"undrained": "not drained", "probation": "on probation"}.get(
        drain.status, drain.status
    )
    return f"{status} ({drain.note})"
