"""`preflight doctor`: checks the installation."""

from collections import Counter

import click
from rich.text import Text

from preflight.model.report import Status
from preflight_cli import options
from preflight_cli.doctor.examination import examine
from preflight_cli.doctor.notes import Diagnosis
from preflight_cli.views.console import badge, print_answer, say, table, working

HELP_SECTION = "node", 30


@click.command()
@options.node
@options.server
@options.strict
@options.as_json
def doctor(node: str | None, server: str | None, strict: bool, as_json: bool) -> int:
    """Check this machine's installation, and print the fix for each problem.

    It changes nothing. Run it as root, on a node and on the head node.
    """
    with working("Checking the installation"):
        diagnosis = examine(node=node, server=server)
    print_answer(diagnosis, as_json, _show_diagnosis)
    return int(diagnosis.verdict == "fail" or (strict and diagnosis.verdict.is_problem))


def _show_diagnosis(diagnosis: Diagnosis) -> None:
    counts = Counter(note.status for note in diagnosis.findings)
    tally = ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])
    verdict = badge(diagnosis.verdict.value)
    say(Text.assemble((diagnosis.node, "bold"), ": ", verdict, f" ({tally})\n"))
    rows = table("STATUS", "PART", "FINDING")
    for note in sorted(diagnosis.findings, key=lambda note: note.status.rank):
        remedy = (f"\n{note.remedy}" if note.remedy else "", "cyan")
        rows.add_row(badge(note.status.value), note.part, Text.assemble(note.message, remedy))
    say(rows)
