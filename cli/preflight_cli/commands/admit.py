"""`preflight admit`: asks the server whether a job may run on some nodes."""

from typing import get_args

import click

from preflight.model import hostlist
from preflight.model.questions.admission import Admission, AdmissionQuestion, UnknownPolicy
from preflight.model.questions.selection import Selection
from preflight.model.units import format_count
from preflight_cli import options
from preflight_cli.client import ask, connect, match_names, question_from
from preflight_cli.views.answers import explain_selection, show_decisions
from preflight_cli.views.console import print_answer, say

HELP_SECTION = "ask", 30


@click.command()
@options.nodes
@click.option(
    "--unknown",
    type=click.Choice(get_args(UnknownPolicy)),
    default="refuse",
    show_default=True,
    help="What to do with nodes that have never reported, or have stopped reporting.",
)
@options.min_busbw
@options.max_age
@click.option("--no-replace", is_flag=True, help="Offer no replacements for refused nodes.")
@options.offered("spares")
@options.server
@options.as_json
def admit(nodes: str, no_replace: bool, server: str | None, as_json: bool, **fields: object) -> int:
    """Ask whether a job may run on these nodes.

    LIST is a Slurm host list, such as 'n[001-064]'. If any node is refused, it exits 1 and
    suggests replacements.
    """
    if no_replace and fields["spares"]:
        raise click.UsageError("--from names replacements, so it cannot be used with --no-replace")
    question = question_from(AdmissionQuestion, nodes=nodes, replace=not no_replace, **fields)
    with connect(server) as client:
        matched = match_names(client, nodes)
        names = [*matched.nodes, *matched.unknown]
        for typed, suggestion in matched.unknown.items():
            if suggestion:
                click.echo(
                    f"preflight: {typed} matches no node; did you mean {suggestion}?", err=True
                )
        admission = ask(client, Admission, "admission", question.with_changes(nodes=names))
    print_answer(admission, as_json, _show_admission)
    return int(not admission.admit)


def _show_admission(admission: Admission) -> None:
    total = format_count(len(admission.nodes), "node")
    refused = sum(not decision.admit for decision in admission.nodes.values())
    say(f"Refused: {refused} of {total}" if refused else f"Admitted: {total}")
    show_decisions(admission.nodes)
    if offer := admission.replacements:
        _show_replacements(offer, [name for name, node in admission.nodes.items() if node.admit])
    if refused:
        say(f"\n--exclude={admission.exclude}")


def _show_replacements(offer: Selection, kept: list[str]) -> None:
    if offer.refusal:
        say(f"\nNo replacements: {offer.refusal}.")
        explain_selection(offer)
        return
    say(f"\nReplacements: {offer.hostlist} ({offer.hardware})")
    explain_selection(offer.model_copy(update={"left_out": []}))
    say(f"\n--nodelist={hostlist.fold(kept + offer.nodes)}")
