"""`preflight audit`: prints the audit log."""

import click

from preflight.model.api import AuditPage
from preflight_cli import options
from preflight_cli.client import connect, one_node
from preflight_cli.views.console import print_answer, say, table

HELP_SECTION = "manage", 20


@click.command()
@click.argument("name", required=False)
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    default=50,
    show_default=True,
    metavar="N",
    help="How many entries to show.",
)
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
