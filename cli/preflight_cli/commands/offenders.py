"""`preflight offenders`: ranks nodes by how often they fail."""

from collections.abc import Sequence

import click

from preflight.model.questions.offenders import Offender, OffenderPage, OffenderQuestion
from preflight.model.units import format_age, format_duration
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.answers import evidence_lines
from preflight_cli.views.console import badge, say, table

HELP_SECTION = "ask", 80


@click.command()
@click.argument("nodes", metavar="[LIST]", nargs=-1)
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    default=20,
    show_default=True,
    metavar="N",
    help="How many nodes to show.",
)
@options.server
@options.as_json
def offenders(nodes: tuple[str, ...], limit: int, server: str | None, as_json: bool) -> None:
    """Rank nodes by their recent faults and relapses. With LIST, also show those faults."""
    question = question_from(OffenderQuestion, nodes=",".join(nodes) if nodes else None)
    with connect(server) as client:
        page = ask(client, OffenderPage, "offenders", question, params={"limit": limit})
    if as_json:
        click.echo(page.model_dump_json(indent=2, exclude={"next"}))
    else:
        _show_offenders(page, with_faults=bool(nodes))


def _show_offenders(page: OffenderPage, with_faults: bool) -> None:
    if page.offenders:
        _show_ranking(page.offenders)
    else:
        say("No fault is on record for the last 90 days.")
    if more := page.total - len(page.offenders):
        say(f"And {more} more; raise --limit to see them.")
    if with_faults and any(offender.latest for offender in page.offenders):
        say("")
        _show_faults(page.offenders)
    say("")
    for line in evidence_lines(page.basis):
        say(line)


def _show_ranking(offenders: Sequence[Offender]) -> None:
    rows = table("RANK", "NODE", "STATE", "RISK", "FAULTS", "LATEST", "WHY")
    for offender in offenders:
        figures = f"{offender.risk:.2f}", str(offender.faults)
        latest = format_age(offender.latest[0].began) if offender.latest else ""
        why = "\n".join(offender.reasons)
        rows.add_row(
            str(offender.rank), offender.node, badge(offender.state), *figures, latest, why
        )
    say(rows)


def _show_faults(offenders: Sequence[Offender]) -> None:
    rows = table("NODE", "BEGAN", "LASTED", "SERIAL", "WHAT")
    for offender in offenders:
        for fault in offender.latest:
            began = f"{fault.began.astimezone():%Y-%m-%d %H:%M}"
            lasted = (
                format_duration((fault.ended - fault.began).total_seconds())
                if fault.ended
                else "ongoing"
            )
            where = "" if fault.node == offender.node else f"on {fault.node}: "
            rows.add_row(offender.node, began, lasted, fault.serial or "", where + fault.reason)
    say(rows)
