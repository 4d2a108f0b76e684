"""`preflight drains` prints the budget and drained nodes, and `preflight audit` the audit log."""

from collections import defaultdict

import click
from rich.text import Text

from preflight.model import hostlist
from preflight.model.api import AuditPage, DrainPage
from preflight.model.units import format_age, format_duration
from preflight_cli import options
from preflight_cli.client import connect, one_node
from preflight_cli.options import whoami
from preflight_cli.views.answers import DRAIN_STATUS_NAMES
from preflight_cli.views.console import STYLES, print_answer, say, say_table, table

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
        f"{budget.total_limit} drained now."
    )
    if budget.tripped_at:
        tripped = f"The budget tripped {format_age(budget.tripped_at)}: {budget.cause}"
        say(Text(tripped, STYLES["fail"]))
        say("No more nodes are drained. Find the cause, then run `preflight drains --reset`.")
    if page.slurm_trouble:
        say(Text(f"Nodes cannot be drained or undrained: {page.slurm_trouble}", STYLES["fail"]))
    if not page.drains:
        say("No node is drained, and none needs to be.")
    groups = defaultdict(list)
    for drain in page.drains:
        rank = list(_COLOURS).index(drain.status)
        groups[rank, drain.status, drain.note, drain.reason].append(drain.node)
    rows = []
    for (_, status, note, reason), nodes in sorted(groups.items()):
        label = Text(DRAIN_STATUS_NAMES.get(status, status), STYLES[_COLOURS[status]])
        rows.append((label, hostlist.fold(nodes), note, reason))
    say_table("STATUS", "NODES", "NOTE", "REASON", rows=rows)


@click.command()
@click.argument("name", required=False)
@options.limit(50, "entries")
@options.server
@options.as_json
def audit(name: str | None, limit: int, server: str | None, as_json: bool) -> None:
    """Show the latest state changes, drains and operator actions.

    With NAME, it shows only that node's entries. A reader's token is enough.
    """
    with connect(server) as client:
        question = {"limit": limit} | ({"node": one_node(client, name)} if name else {})
        page = client.ask(AuditPage, "GET", "audit", params=question)
    print_answer(page, as_json, _show_audit)


def _show_audit(page: AuditPage) -> None:
    if not page.audit:
        say("The audit log has no entries.")
        return
    rows = table("TIME", "NODE", "KIND", "BY", "WHAT")
    for entry in reversed(page.audit):
        time = f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}"
        rows.add_row(time, entry.node or "", entry.kind, entry.actor, entry.message)
    say(rows)
