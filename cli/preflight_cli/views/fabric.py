"""Prints the verdict of a fabric run."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from preflight.model.fabric import CollectiveResult, FabricVerdict, FaultyPart, RailSummary
from preflight.model.hostlist import fold
from preflight.model.placement import avoid_nodes, require_nodes
from preflight.model.units import format_count, format_number, format_size
from preflight_cli.views.console import STYLES, say, say_table


def show_verdict(verdict: FabricVerdict, is_pod: bool = False) -> None:
    """Print what a run found, and last the nodes to use or avoid."""
    show_findings(verdict)
    for nodes, reason in verdict.excluded_groups:
        say(f"Left out {nodes}: {reason}")
    if verdict.passing and not is_pod:  # a pod has room for one affinity
        say(require_nodes(verdict.passing, is_pod))
    if verdict.exclude:
        say(avoid_nodes(verdict.exclude, is_pod))


def show_findings(verdict: FabricVerdict) -> None:
    """Print the faulty and suspect parts, the untested nodes, and each rail's speed."""
    say(_headline(verdict))
    _show_parts("Faulty", "fail", verdict.culprits)
    _show_parts("Suspect", "warn", verdict.inconclusive)
    if verdict.inconclusive:
        say("\nThe evidence on a suspect is inconclusive. More --rounds or nodes would decide.")
    nodes_by_reason = defaultdict(list)
    for node, reason in verdict.why_untested.items():
        nodes_by_reason[reason].append(node)
    for reason, nodes in nodes_by_reason.items():
        say(Text.assemble("\n", ("Untested", STYLES["unknown"]), f" {fold(nodes)}: {reason}"))
    rows = map(_rail_row, verdict.rails)
    say_table("RAIL", "TESTS", "TYPICAL", "SLOW BELOW", "LINK", "TRANSPORT", rows=rows)
    show_baseline(verdict)
    show_notes(verdict.notes)
    say("")


def summarise_verdict(verdict: FabricVerdict) -> str:
    """Return the verdict in one line."""
    return _headline(verdict) + (f" Exclude {verdict.exclude}." if verdict.exclude else "")


def show_baseline(verdict: FabricVerdict) -> None:
    """Print the results of the collectives across many nodes."""
    if baseline := verdict.baseline:
        say(f"\nAll-reduce: {_describe_collective(baseline, verdict.floor_gbs)}")
        if baseline.all_to_all:
            say(f"All-to-all: {_describe_collective(baseline.all_to_all)}")


def show_notes(notes: Sequence[str]) -> None:
    """Print each note as a paragraph."""
    for note in notes:
        say(Text.assemble("\n", ("Note", STYLES["warn"]), f": {note}"))


def _headline(verdict: FabricVerdict) -> str:
    label = " (simulated)" if verdict.simulated else ""
    return f"{verdict.headline}, after {format_count(verdict.rounds, 'round')}.{label}"


def _show_parts(label: str, status: str, parts: Sequence[FaultyPart]) -> None:
    for part in parts:
        say(Text.assemble("\n", (label, STYLES[status]), f" {part}\n  {part.remedy}"))


def _rail_row(rail: RailSummary) -> tuple[str, ...]:
    transports = sorted(rail.transports.items(), key=lambda item: -item[1])
    return (
        rail.name,
        str(rail.tests),
        _format_speed(rail.typical_gbs),
        _format_speed(rail.slow_below_gbs),
        f"{rail.link_gbps:g} Gb/s" if rail.link_gbps else "-",
        ", ".join(f"{name} on {format_count(count, 'node')}" for name, count in transports),
    )


def _describe_collective(result: CollectiveResult, floor: float | None = None) -> str:
    nodes = format_count(result.nodes, "node")
    work = f"{format_size(result.bytes)} across {result.ranks} ranks on {nodes}"
    if result.gbs is None:
        return f"{work} failed: {result.error}"
    against = f"; the published floor is {_format_speed(floor)}" if floor else ""
    return f"{_format_speed(result.gbs)} bus bandwidth, for {work}{against}"


def _format_speed(gbs: float | None) -> str:
    return "-" if gbs is None else f"{format_number(gbs, 3)} GB/s"
