"""`preflight drains`: the drain budget and the drained nodes."""

from collections import defaultdict

import click
from rich.text import Text

from preflight.model import hostlist
from preflight.model.api import DrainPage
from preflight.model.units import ago, duration
from preflight_cli import options
from preflight_cli.client import connect
from preflight_cli.options import whoami
from preflight_cli.views.console import STYLES, print_answer, say, table

HELP_SECTION = "manage", 10

_COLOURS = {"undrained": "fail", "drained": "warn", "held": "unknown", "probation": "pass"}


@click.command()
@click.option("--reset", is_flag=True, help="Let draining go on after the budget has tripped.")
@options.server
@options.as_json
def drains(reset: bool, server: str | None, as_json: bool) -> int:
    """Show the drain budget, drained nodes and undrained faults.

    Exits 1 if the budget has tripped, or Slurm cannot be reached. A reader's token is enough,
    except for --reset.
    """
    with connect(server) as client:
        if reset:
            client.ask(DrainPage, "POST", "drains/reset", json={"by": whoami()})
        page = client.ask_all(DrainPage, "drains", "drains")
    print_answer(page, as_json, _show_drains, exclude={"next"})
    return int(bool(page.budget.tripped_at or page.slurm_trouble))


def _show_drains(page: DrainPage) -> None:
    budget = page.budget
    who = "the server and the hooks" if page.reconciles else "only the hooks"
    what = "drain" if page.mode == "enforce" else "would drain"
    say(f"Mode: {page.mode}; {who} {what}.")
    say(
        f"Budget: {budget.in_window} of {budget.window_limit} in the last "
        f"{duration(budget.window_seconds)}, {budget.in_all} of {budget.total_limit} in all."
    )
    if budget.tripped_at:
        say(Text(f"Tripped {ago(budget.tripped_at)}: {budget.cause}", STYLES["fail"]))
        say("Nothing more is drained. Find the cause, then run `preflight drains --reset`.")
    if page.slurm_trouble:
        say(Text(f"Nothing is drained or returned: {page.slurm_trouble}", STYLES["fail"]))
    if not page.drains:
        say("No node is drained, or should be.")
        return
    stories = defaultdict(list)
    for each in page.drains:
        stories[list(_COLOURS).index(each.status), each.status, each.note, each.reason].append(each)
    rows = table("STATUS", "NODES", "NOTE", "REASON")
    for (_, status, note, reason), alike in sorted(stories.items()):
        nodes = hostlist.fold(each.node for each in alike)
        rows.add_row(Text(status, STYLES[_COLOURS[status]]), nodes, note, reason)
    say("")
    say(rows)
