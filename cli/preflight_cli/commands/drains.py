"""`preflight drains`: prints the drain budget and the drained nodes."""

from collections import defaultdict

import click
from rich.text import Text

from preflight.model import hostlist
from preflight.model.api import DrainPage
from preflight.model.units import format_age, format_duration
from preflight_cli import options
from preflight_cli.client import connect
from preflight_cli.options import whoami
from preflight_cli.views.answers import DRAIN_STATUS_NAMES
from preflight_cli.views.console import STYLES, print_answer, say, table

HELP_SECTION = "manage", 10

_COLOURS = {"undrained": "fail", "drained": "warn", "held": "unknown", "probation": "pass"}


@click.command()
@click.option("--reset", is_flag=True, help="Reset a tripped budget, so that draining resumes.")
@options.server
@options.as_json
def drains(reset: bool, server: str | None, as_json: bool) -> int:
    """Show the drain budget, drained nodes, and faulty nodes that are not drained.

    Exits 1 if the budget has tripped, or Slurm cannot be reached. A reader's token is enough,
    except for --reset.
    """
    with connect(server) as client:
        if reset:
            client.ask(DrainPage, "POST", "drains/reset", json={"by": whoami()})
        page = client.get_all_pages(DrainPage, "drains", "drains")
    print_answer(page, as_json, _show_drains, exclude={"next"})
    return int(bool(page.budget.tripped_at or page.slurm_trouble))


def _show_drains(page: DrainPage) -> None:
    budget = page.budget
    who = "the server and the hooks" if page.reconciles else "only the hooks"
    if page.mode == "enforce":
        say(f"Mode: enforce. Faulty nodes are drained by {who}.")
    else:
        say(f"Mode: observe. Drains are only recorded; in enforce mode {who} would drain.")
    say(
        f"Drain budget: {budget.in_window} of {budget.window_limit} nodes used in the last "
        f"{format_duration(budget.window_seconds)}, {budget.in_all} of "
        f"{budget.total_limit} in total."
    )
    if budget.tripped_at:
        say(
            Text(
                f"The budget tripped {format_age(budget.tripped_at)}: {budget.cause}",
                STYLES["fail"],
            )
        )
        say("No more nodes are drained. Find the cause, then run `preflight drains --reset`.")
    if page.slurm_trouble:
        say(Text(f"Nodes cannot be drained or undrained: {page.slurm_trouble}", STYLES["fail"]))
    if not page.drains:
        say("No node is drained, and none needs to be.")
        return
    groups = defaultdict(list)
    for drain in page.drains:
        rank = list(_COLOURS).index(drain.status)
        groups[rank, drain.status, drain.note, drain.reason].append(drain)
    rows = table("STATUS", "NODES", "NOTE", "REASON")
    for (_, status, note, reason), group in sorted(groups.items()):
        nodes = hostlist.fold(drain.node for drain in group)
        label = Text(DRAIN_STATUS_NAMES.get(status, status), STYLES[_COLOURS[status]])
        rows.add_row(label, nodes, note, reason)
    say("")
    say(rows)
