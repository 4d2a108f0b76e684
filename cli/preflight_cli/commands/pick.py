"""`preflight pick`: chooses the best nodes for a job."""

import sys
from contextlib import redirect_stdout

import click

from preflight.model.questions.selection import Selection, SelectionQuestion
from preflight.model.units import format_count
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.answers import explain_selection
from preflight_cli.views.console import print_answer, say

HELP_SECTION = "ask", 40


@click.command()
@click.argument("count", type=click.IntRange(min=1))
@options.offered("nodes")
@options.min_busbw
@options.max_age
@options.server
@options.as_json
def pick(server: str | None, as_json: bool, **fields: object) -> int:
    """Print the best COUNT nodes for a job, for `sbatch -w`. Exits 1 if too few are good.

    Only the host list goes to stdout. It does not know which nodes Slurm has free, so tell it:

    \b
      nodes=$(preflight pick 64 --from "$(sinfo -h -p gpu -t idle -o %N)") &&
        sbatch -w "$nodes" job.sh
    """
    question = question_from(SelectionQuestion, **fields)
    with connect(server) as client:
        selection = ask(client, Selection, "selection", question)
    print_answer(selection, as_json, _show_pick)
    return int(not selection.nodes)


def _show_pick(selection: Selection) -> None:
    """Print the host list on stdout, and its explanation on stderr."""
    with redirect_stdout(sys.stderr):
        if selection.refusal:
            say(f"Refused: {selection.refusal}.")
        else:
            good = format_count(selection.available, "good node")
            say(f"Picked {len(selection.nodes)} of {good} ({selection.hardware}).")
        explain_selection(selection)
    if selection.nodes:
        click.echo(selection.hostlist)
