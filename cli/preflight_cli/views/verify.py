"""Prints the verdict on a job's allocation."""

from collections import defaultdict

from rich.text import Text

from preflight.model.hostlist import fold
from preflight.model.placement import avoid_nodes
from preflight.model.problems import STATES, Problem
from preflight.model.units import format_count
from preflight.model.verification import Verification
from preflight_cli.views.console import badge, say, say_table
from preflight_cli.views.fabric import show_baseline, show_notes


def show_verification(verification: Verification, is_pod: bool = False) -> None:
    """Print the problems, what was not run, and last the `--exclude` or affinity to paste."""
    say(summarise_verification(verification))
    # Nodes with the very same problem share a row.
    problems = defaultdict[Problem, list[str]](
        list, {shared: [] for shared in verification.problems}
    )
    not_run = defaultdict(list)
    for node in verification.nodes:
        for problem in node.problems:
            problems[problem].append(node.name)
        if node.not_run:
            not_run[", ".join(node.not_run)].append(node.name)
    rows = (
        (
            badge(problem.severity),
            fold(problems[problem]) or "all",
            Text.assemble(problem.summary, (problem.remedy and f"\n{problem.remedy}", "cyan")),
        )
        for problem in sorted(problems, key=lambda problem: STATES.index(problem.severity))
    )
    say_table("STATE", "NODES", "PROBLEM", rows=rows)
    show_baseline(verification.fabric)
    for checks, nodes in not_run.items():
        say(f"\nNot run on {fold(nodes)}, as they need root: {checks}")
    show_notes(verification.notes)
    if exclude := verification.exclude:
        say(f"\n{avoid_nodes(exclude, is_pod)}")


def summarise_verification(verification: Verification) -> str:
    """Return the verdict in one line."""
    return _headline(verification) + (" (simulated)" if verification.simulated else "")


def _headline(verification: Verification) -> str:
    nodes = format_count(len(verification.nodes), "node")
    if verification.exclude:
        return f"Not fit: exclude {verification.exclude}, of {nodes}."
    if verification.has_fault:
        return "Not fit, but there is no node to exclude."
    if not verification.fit:
        return "NOT VERIFIED: no benchmark gave a result."
    if verification.unknown:
        return f"No fault found in {nodes}, but NOT FULLY VERIFIED: {verification.unknown}."
    return f"Fit: {nodes}."
