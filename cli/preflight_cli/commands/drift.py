"""`preflight drift`: lists nodes whose configuration differs from most of their group's."""

import click

from preflight.model.api import DriftPage
from preflight_cli import options
from preflight_cli.client import connect
from preflight_cli.views.console import print_answer, say, table

HELP_SECTION = "ask", 70


@click.command()
@options.server
@options.as_json
def drift(server: str | None, as_json: bool) -> None:
    """Show nodes whose versions, MTU or device counts are unusual.

    Each node is compared with the others of its group.
    """
    with connect(server) as client:
        page = client.get_all_pages(DriftPage, "drift", "drift")
    print_answer(page, as_json, _show_drift, exclude={"next"})


def _show_drift(page: DriftPage) -> None:
    if not page.drift:
        say("No node's configuration differs from its group's.")
        return
    rows = table("GROUP", "WHAT", "MOST HAVE", "THESE HAVE", "NODES")
    for difference in page.drift:
        rows.add_row(
            difference.group,
            difference.subject,
            difference.expected,
            difference.found,
            difference.nodes,
        )
    say(rows)
