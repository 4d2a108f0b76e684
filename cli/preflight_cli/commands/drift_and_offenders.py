"""`preflight drift` lists unusual nodes, and `preflight offenders` those that keep failing."""

import click
from rich.text import Text

from preflight.model.api import DriftPage
from preflight.model.questions.offenders import Offender, OffenderPage, OffenderQuestion, PastFault
from preflight.model.units import format_age, format_duration
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.answers import describe_evidence
from preflight_cli.views.console import badge, print_answer, say, say_table, table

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
        say("No node differs from its group.")
        return
    rows = ((d.group, d.subject, d.nodes, d.these_have, d.others_have) for d in page.drift)
    say(table("GROUP", "WHAT", "NODES", "THESE HAVE", "COMPARED WITH", rows=rows))


@click.command()
@click.argument("nodes", metavar="[LIST]", nargs=-1)
@options.limit(20, "nodes")
@options.server
@options.as_json
def offenders(nodes: tuple[str, ...], limit: int, server: str | None, as_json: bool) -> None:
    """Rank nodes by their recent faults and relapses. With LIST, also show those faults."""
    question = question_from(OffenderQuestion, nodes=",".join(nodes) if nodes else None)
    with connect(server) as client:
        page = ask(client, OffenderPage, "offenders", question, params={"limit": limit})
    print_answer(page, as_json, lambda page: _show_offenders(page, bool(nodes)), exclude={"next"})


def _show_offenders(page: OffenderPage, with_faults: bool) -> None:
    if page.offenders:
        headings = "RANK", "NODE", "STATE", "RISK", "FAULTS", "LATEST", "WHY"
        say(table(*headings, rows=map(_offender_row, page.offenders)))
    else:
        say("No fault is on record for the last 90 days.")
    if more := page.total - len(page.offenders):
        say(f"And {more} more; raise --limit to see them.")
    if with_faults:
        rows = (_fault_row(each.node, fault) for each in page.offenders for fault in each.latest)
        say_table("NODE", "BEGAN", "LASTED", "SERIAL", "WHAT", rows=rows)
    say(f"\n{describe_evidence(page.basis)}")


def _offender_row(offender: Offender) -> tuple[str | Text, ...]:
    figures = f"{offender.risk:.2f}", str(offender.faults)
    latest = format_age(offender.latest[0].began) if offender.latest else ""
    why = "\n".join(offender.reasons)
    return str(offender.rank), offender.node, badge(offender.state), *figures, latest, why


def _fault_row(node: str, fault: PastFault) -> tuple[str, ...]:
    began, end = f"{fault.began.astimezone():%Y-%m-%d %H:%M}", fault.ended
    lasted = format_duration((end - fault.began).total_seconds()) if end else "ongoing"
    where = "" if fault.node == node else f"on {fault.node}: "
    return node, began, lasted, fault.serial or "", where + fault.reason
