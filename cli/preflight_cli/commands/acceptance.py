"""Can I sign for this delivery?"""

import os
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

import click

from preflight_cli.commands import options
from preflight_cli.commands.fleet import connect

TIMEOUT_SECONDS = 120


@click.command()
@click.argument("nodes", metavar="LIST", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    metavar="NAME",
    help="Write NAME.html and NAME.csv.  [default: acceptance-DATE-TIME; with --json, no files]",
)
@click.option("--force", is_flag=True, help="Replace those files if they exist.")
@click.option("--max-age", type=options.SPAN, help="Older evidence passes nothing.  [default: 30d]")
@options.server
@options.as_json
def report(
    nodes: tuple[str, ...],
    output: Path | None,
    force: bool,
    max_age: int | None,
    server: str | None,
    as_json: bool,
) -> int:
    """Write an acceptance report on these nodes, as HTML and CSV.

    LIST is a Slurm host list, such as 'n[001-064]'. Exits 1 unless every node passed.
    """
    from preflight.questions.acceptance import Acceptance, AcceptanceQuestion
    from preflight_cli.new_files import refuse_unless_free, write_whole
    from preflight_cli.views.acceptance import show_acceptance
    from preflight_dashboard.acceptance_csv import as_csv
    from preflight_dashboard.acceptance_html import as_html

    question = {
        "nodes": AcceptanceQuestion(nodes=",".join(nodes)).names(),
        "max_age": max_age or 30 * 86400,
    }
    stem = _stem(output)
    writers = {Path(f"{stem}.html"): as_html, Path(f"{stem}.csv"): as_csv}
    writers = {} if as_json and output is None else writers
    refuse_unless_free(writers, force)
    with closing(connect(server)) as client:
        answer = client.ask(
            Acceptance, "POST", "acceptance", json=question, timeout=TIMEOUT_SECONDS
        )
    done = []
    for path, content in [(path, write(answer)) for path, write in writers.items()]:
        done.append(f"{'Replaced' if os.path.exists(path) else 'Wrote'} {path}")
        write_whole(path, content, force)
    if as_json:
        click.echo(answer.model_dump_json(indent=2))
    else:
        show_acceptance(answer)
    for line in done:
        click.echo(line, err=as_json)
    return int(answer.verdict != "passed")


def _stem(output: Path | None) -> Path:
    if output is None or os.path.isdir(output):
        return (output or Path()) / f"acceptance-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}"
    return output.with_suffix("") if output.suffix.lower() in (".html", ".csv") else output
