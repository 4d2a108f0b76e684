"""`preflight report`: writes an acceptance report on newly delivered nodes."""

import os
from datetime import datetime, timezone
from pathlib import Path

import click

from preflight.machine.files import draft_of
from preflight.model.errors import PreflightError
from preflight.model.questions.acceptance import Acceptance, AcceptanceQuestion
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.acceptance import show_acceptance
from preflight_cli.views.console import print_answer
from preflight_dashboard.acceptance_report import render_csv, render_html

HELP_SECTION = "ask", 90

TIMEOUT_SECONDS = 120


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

    LIST is a host list, such as 'n[001-064]'. Exits 1 unless every node passed.
    """
    question = question_from(AcceptanceQuestion, **fields)
    question.names()  # a bad list is refused before any file or the server is looked at
    stem = _stem(output)
    writers = {Path(f"{stem}.html"): render_html, Path(f"{stem}.csv"): render_csv}
    writers = {} if as_json and output is None else writers
    for path in writers:
        _check_writable(path, force)
    with connect(server) as client:
        answer = ask(client, Acceptance, "acceptance", question, timeout=TIMEOUT_SECONDS)
    done = []
    for path, content in [(path, write(answer)) for path, write in writers.items()]:
        done.append(f"{'Replaced' if os.path.exists(path) else 'Wrote'} {path}")
        write_atomically(path, content, force)
    print_answer(answer, as_json, show_acceptance)
    for line in done:
        click.echo(line, err=as_json)
    return int(answer.verdict != "passed")


def _stem(output: Path | None) -> Path:
    """Return the files' path without a suffix. For a folder or no path, the name has the time."""
    if output is None or os.path.isdir(output):
        return (output or Path()) / f"acceptance-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}"
    return output.with_suffix("") if output.suffix.lower() in (".html", ".csv") else output


def _check_writable(path: Path, may_replace: bool) -> None:
    """Raise an error unless the path can be written as a plain file."""
    if not os.path.isdir(path.parent):
        raise PreflightError(f"cannot write {path}: there is no folder {path.parent}; make it")
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise PreflightError(f"{path} is not a plain file; name a new one")
    if os.path.exists(path) and not may_replace:
        raise PreflightError(f"{path} exists; name a new file, or pass --force to replace it")


def write_atomically(path: Path, content: bytes, may_replace: bool) -> None:
    """Write a file so that it appears complete or not at all."""
    _check_writable(path, may_replace)  # again, since the server may have taken minutes
    try:
        with draft_of(path, content) as draft:
            if may_replace:
                draft.replace(path)
                return
            try:
                os.link(draft, path)  # which, unlike a rename, fails if the name has been taken
            except OSError:  # or if the file system has no links
                _check_writable(path, may_replace)
                draft.replace(path)
    except OSError as error:
        raise PreflightError(f"cannot write {path}: {error.strerror}") from error
