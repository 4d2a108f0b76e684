"""Prints the parts of the server's answers that commands share: node states, picks, evidence."""

from collections import defaultdict
from collections.abc import Mapping

from preflight.model import hostlist
from preflight.model.api import AdmissionDecision, DrainStatus, NodeSummary
from preflight.model.problems import STATES
from preflight.model.questions.common import Basis
from preflight.model.questions.selection import NodeGroup, Selection, describe_selection
from preflight.model.record import clip
from preflight.model.units import format_age
from preflight_cli.views.console import badge, say, table

SHOWN_REASONS = 3

DRAIN_STATUS_NAMES = {"undrained": "not drained", "probation": "on probation"}
LONGEST_LIST = 200  # characters; --json has all of it


def show_decisions(decisions: Mapping[str, AdmissionDecision]) -> None:
    """Print the nodes' states. Nodes with the same state and reasons share a row."""
    groups = defaultdict(list)
    for name, decision in decisions.items():
        reasons = decision.reasons[:SHOWN_REASONS]
        if more := len(decision.reasons[SHOWN_REASONS:]):
            reasons.append(f"and {more} more")
        if not decision.admit and decision.state in ("healthy", "degraded"):
            reasons.append("(refused)")
        if isinstance(decision, NodeSummary):
            reasons += _recovery_steps(decision)
        if decision.simulated:
            reasons.append("(simulated)")
        groups[STATES.index(decision.state), "\n".join(reasons)].append(name)
    rows = table("STATE", "NODES", "WHY")
    for (rank, why), names in sorted(groups.items()):
        rows.add_row(badge(STATES[rank]), hostlist.fold(names), why)
    say("")
    say(rows)


def _recovery_steps(node: NodeSummary) -> list[str]:
    """Return lines on a node's drain, and on what would unblock it."""
    first = node.problems[0] if node.problems else None
    if first and first.code == "drained":
        return []
    lines = [f"In Slurm: {describe_drain(node.drain)}"] if node.drain else []
    return [*lines, first.cleared_by] if first and first.severity == "blocked" else lines


def describe_drain(drain: DrainStatus) -> str:
    """Return a drain's status, with its note."""
    return f"{DRAIN_STATUS_NAMES.get(drain.status, drain.status)} ({drain.note})"


def explain_selection(selection: Selection) -> None:
    """Print how good the picked nodes are, and why others were left out."""
    for line in describe_selection(selection):
        say(line)
    _show_groups("PICKED WITH A WARNING", selection.doubts)
    _show_groups("LEFT OUT", selection.left_out)
    if selection.doubts or selection.left_out:
        say("")
    say("\n".join(evidence_lines(selection.basis)))


def _show_groups(heading: str, groups: list[NodeGroup]) -> None:
    if groups:
        rows = table(heading, "WHY", "NODES")
        for group in groups:
            rows.add_row(str(group.count), group.reason, clip(group.nodes, LONGEST_LIST))
        say("")
        say(rows)


def evidence_lines(basis: Basis) -> list[str]:
    """Return the lines that end an answer: the age of its evidence, and what it does not cover."""
    ages = " to ".join(dict.fromkeys(map(format_age, (basis.oldest, basis.newest))))
    kind = "simulated results" if basis.simulated else "results"
    heading = f"Based on {kind} from {ages}." if basis.oldest else "No results are on record."
    return [heading, *(f"Not covered: {gap}" for gap in basis.unseen)]
