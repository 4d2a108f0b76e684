"""`preflight status`: prints every node's state."""

from collections import Counter

import click

from preflight.model.api import NodePage
from preflight.model.problems import STATES
from preflight.model.units import format_count
from preflight_cli import options
from preflight_cli.client import connect
from preflight_cli.views.answers import show_decisions
from preflight_cli.views.console import print_answer, say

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
    if page.mode == "observe":
        say("Observe mode: Slurm jobs start even on blocked nodes.")
    if page.budget_tripped:
        say("The drain budget has tripped, so no more nodes are drained. See `preflight drains`.")
    show_decisions({node.name: node for node in page.nodes})
