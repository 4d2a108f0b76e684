"""Prints the parts of the server's answers that commands share: node states and evidence."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from preflight.model import hostlist
from preflight.model.api import AdmissionDecision, DrainStatus, NodeSummary
from preflight.model.comparisons import Alert
from preflight.model.problems import STATES, main_problem
from preflight.model.questions import forecast
from preflight.model.questions.common import Basis
from preflight.model.repairs import RepairAttempt
from preflight.model.units import format_age, to_datetime
from preflight_cli.views.console import badge, say, say_section, say_table

SHOWN_REASONS = 3


def show_decisions(decisions: Mapping[str, AdmissionDecision], with_advice: bool = True) -> None:
    """Print the nodes' states. Nodes with the same state and reasons share a row."""
    groups = defaultdict(list)
    for name, decision in decisions.items():
        reasons = decision.reasons[:SHOWN_REASONS]
        if more := len(decision.reasons[SHOWN_REASONS:]):
            reasons.append(f"and {more} more")
        if not decision.admit and decision.state in ("healthy", "degraded"):
            reasons.append("(refused)")
        if isinstance(decision, NodeSummary):
            reasons += _recovery_steps(decision, with_advice)
        if decision.simulated:
            reasons.append("(simulated)")
        groups[STATES.index(decision.state), "\n".join(reasons)].append(name)
    rows = (
        (badge(STATES[rank]), hostlist.fold(names), why)
        for (rank, why), names in sorted(groups.items())
    )
    say_table("STATE", "NODES", "WHY", rows=rows)


def _recovery_steps(node: NodeSummary, with_advice: bool) -> list[str]:
    """Return lines on what a node needs, on its drain, and on what would unblock it."""
    first = node.problems[0] if node.problems else None
    if first and first.code == "drained":
        return []
    main = main_problem(node.problems)
    lines = [f"Action: {main.action}"] if main and main.action != "none" else []
    if node.drain:
        lines.append(f"Drain status: {describe_drain(node.drain)}")
    if with_advice and first and first.severity == "blocked":
        lines.append(first.cleared_by)
    return lines


def show_alerts(alerts: Iterable[Alert]) -> None:
    """Print the faults that many nodes share, which are no node's problem."""
    for alert in alerts:
        say(f"Shared by many nodes: {alert.message}")


def describe_drain(drain: DrainStatus) -> str:
    """Return a drain's status, with its note."""
    return f"{drain.label} ({drain.note})"


def describe_repairs(repairs: Iterable[RepairAttempt]) -> str:
    """Return a line for each attempt to repair a node: what it was, when, and how it went."""
    return "\n".join(
        f"{attempt.action} {format_age(to_datetime(attempt.started_at))}: {attempt.status}"
        + (f" ({attempt.message})" if attempt.message else "")
        for attempt in repairs
    )


def show_reliability(reliability: forecast.Reliability | None) -> None:
    """Print how often to expect a fault, and so how often to checkpoint."""
    if reliability:
        say_section(forecast.failures_heading(reliability), forecast.failures_detail(reliability))
        say_section(
            forecast.checkpoint_heading(reliability), forecast.checkpoint_detail(reliability)
        )
    else:
        say_section("Failures cannot be forecast")


def describe_evidence(basis: Basis) -> str:
    """Return the lines that end an answer: the age of its evidence, and what it does not cover."""
    ages = " to ".join(dict.fromkeys(map(format_age, (basis.oldest, basis.newest))))
    kind = "simulated results" if basis.simulated else "results"
    heading = f"Based on {kind} from {ages}." if basis.oldest else "No results are on record."
    return "\n".join([heading, *(f"Not covered: {gap}" for gap in basis.unseen)])
