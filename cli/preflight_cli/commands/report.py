"""`preflight report`: writes an acceptance report on newly delivered nodes."""

import os
from datetime import datetime, timezone
from pathlib import Path

import click
from rich.text import Text

from preflight.model.questions.acceptance import Acceptance, AcceptanceQuestion, RemarkKind
from preflight_cli import options
from preflight_cli.atomic_files import check_writable, write_atomically
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.answers import evidence_lines
from preflight_cli.views.console import STYLES, print_answer, say, table
from preflight_dashboard.acceptance_csv import render_csv
from preflight_dashboard.acceptance_html import render_html

HELP_SECTION = "ask", 90

TIMEOUT_SECONDS = 120

SHOWN_REMARKS = 12
COLOURS = {"failed": "fail", "incomplete": "warn", "passed": "pass"}
HEADINGS: dict[RemarkKind, str] = {
    "failed": "FAILED",
    "operator": "BLOCKED OR SILENCED",
    "untested": "NOT TESTED",
}


@click.command()
@options.nodes
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    metavar="NAME",
    help="Write NAME.html and NAME.csv.  [default: acceptance-DATE-TIME; with --json, no files]",
)
@click.option("--force", is_flag=True, help="Replace those files if they exist.")
@click.option(
    "--max-age", type=options.SPAN, help="Ignore results older than this.  [default: 30d]"
)
@options.server
@options.as_json
def report(
    output: Path | None, force: bool, server: str | None, as_json: bool, **fields: object
) -> int:
    """Write an acceptance report on these nodes, as HTML and CSV.

    LIST is a Slurm host list, such as 'n[001-064]'. Exits 1 unless every node passed.
    """
    question = question_from(AcceptanceQuestion, **fields)
    question.names()  # a bad list is refused before any file or the server is looked at
    stem = _stem(output)
    writers = {Path(f"{stem}.html"): render_html, Path(f"{stem}.csv"): render_csv}
    writers = {} if as_json and output is None else writers
    check_writable(writers, force)
    with connect(server) as client:
        answer = ask(client, Acceptance, "acceptance", question, timeout=TIMEOUT_SECONDS)
    done = []
    for path, content in [(path, write(answer)) for path, write in writers.items()]:
        done.append(f"{'Replaced' if os.path.exists(path) else 'Wrote'} {path}")
        write_atomically(path, content, force)
    print_answer(answer, as_json, _show_acceptance)
    for line in done:
        click.echo(line, err=as_json)
    return int(answer.verdict != "passed")


def _stem(output: Path | None) -> Path:
    """Return the files' path without a suffix. For a folder or no path, the name has the time."""
    if output is None or os.path.isdir(output):
        return (output or Path()) / f"acceptance-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}"
    return output.with_suffix("") if output.suffix.lower() in (".html", ".csv") else output


def _show_acceptance(answer: Acceptance) -> None:
    verdict = answer.verdict.capitalize()
    if answer.basis.simulated:
        verdict += ", on SIMULATED evidence"
    say(Text.assemble((verdict, STYLES[COLOURS[answer.verdict]]), f". {answer.tally()}"))
    for kind, heading in HEADINGS.items():
        if not (remarks := answer.folded(kind)):
            continue
        rows = table(heading, "WHAT", "WHY")
        for names, remark in remarks[:SHOWN_REMARKS]:
            what = (
                remark.check if remark.component == "node" else f"{remark.check} {remark.component}"
            )
            why = f"{remark.message}\n{remark.remedy}" if kind == "untested" else remark.message
            rows.add_row(names, what, why)
        say("")
        say(rows)
        if more := len(remarks[SHOWN_REMARKS:]):
            say(f"and {more} more, in the report")
    say("\n".join(["", *evidence_lines(answer.basis), ""]))
