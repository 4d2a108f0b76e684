"""`preflight admit` asks whether a job may run on some nodes, and `preflight pick` chooses some."""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import get_args

import click

from preflight.model.base_record import clip
from preflight.model.placement import avoid_nodes, require_nodes
from preflight.model.questions.admission import Admission, AdmissionQuestion, UnknownPolicy
from preflight.model.questions.selection import Selection, SelectionQuestion, describe_selection
from preflight.model.units import format_count
from preflight_cli import options
from preflight_cli.client import ask, connect, match_names, question_from
from preflight_cli.views.answers import describe_evidence, show_alerts, show_decisions
from preflight_cli.views.console import print_answer, say, say_table
from preflight_cli.views.progress import log

HELP_SECTION = "ask", 30
LONGEST_LIST = 200  # characters; --json has all of it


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

    LIST is a host list, such as 'n[001-064]'. If any node is refused, it exits 1 and
    suggests replacements.
    """
    if no_replace and fields["spares"]:
        raise click.UsageError("--from names replacements, so it cannot be used with --no-replace")
    question = question_from(AdmissionQuestion, nodes=nodes, replace=not no_replace, **fields)
    with connect(server) as client:
        matched = match_names(client, nodes)
        for typed, guess in matched.unknown.items():
            if guess:
                log(f"{typed} matches no node; did you mean {guess}?")
        admission = ask(client, Admission, "admission", question.with_changes(nodes=matched.names))
    print_answer(admission, as_json, _show_admission)
    return int(not admission.admit)


def _show_admission(admission: Admission) -> None:
    say(admission.heading)
    show_alerts(admission.alerts)
    show_decisions(admission.nodes)
    on_kubernetes = admission.scheduler == "kubernetes"
    if offer := admission.replacements:
        _show_replacements(offer, len(admission.nodes), on_kubernetes)
    if admission.exclude:
        say(f"\n{avoid_nodes(admission.exclude, on_kubernetes)}")


def _show_replacements(offer: Selection, node_count: int, on_kubernetes: bool) -> None:
    if offer.refusal:
        say(f"\nNo replacements: {offer.refusal}.")
        _explain(offer)
        return
    say(f"\nReplacements: {offer.hostlist} ({offer.hardware})")
    say(f"With the replacements, the job has {format_count(node_count, 'node')} again.")
    _explain(offer.model_copy(update={"left_out": []}))
    say(f"\n{require_nodes(offer.job_hostlist, on_kubernetes)}")


@click.command()
@click.argument("count", type=click.IntRange(min=1))
@options.offered("nodes")
@click.option("--gpu", metavar="MODEL", help="Pick only nodes with this GPU, such as MI300X.")
@options.min_busbw
@options.max_age
@click.option(
    "--affinity", is_flag=True, help="Print a Kubernetes pod's affinity in place of the host list."
)
@options.server
@options.as_json
def pick(affinity: bool, server: str | None, as_json: bool, **fields: object) -> int:
    """Print the best COUNT nodes for a job. Exits 1 if too few are fit.

    Only the host list goes to stdout. It does not know which nodes are free, so tell it. In Slurm:

    \b
      nodes=$(preflight pick 64 --from "$(sinfo -h -p gpu -t idle -o %N)") &&
        sbatch -w "$nodes" job.sh
    """
    question = question_from(SelectionQuestion, **fields)
    with connect(server) as client:
        selection = ask(client, Selection, "selection", question)
    print_answer(selection, as_json, partial(_show_pick, as_affinity=affinity))
    return int(not selection.nodes)


def _show_pick(selection: Selection, as_affinity: bool) -> None:
    """Print the nodes on stdout, and the explanation on stderr."""
    with redirect_stdout(sys.stderr):
        say(f"{selection.heading}.")
        _explain(selection)
    if selection.nodes:
        nodes = selection.hostlist
        click.echo(require_nodes(nodes, on_kubernetes=True) if as_affinity else nodes)


def _explain(selection: Selection) -> None:
    """Print how good the job's nodes are, and why others were left out."""
    for line in describe_selection(selection):
        say(line)
    lists = {"WITH A WARNING": selection.doubts, "LEFT OUT": selection.left_out}
    for heading, groups in lists.items():
        rows = ((str(g.count), g.reason, clip(g.nodes, LONGEST_LIST)) for g in groups)
        say_table(heading, "WHY", "NODES", rows=rows)
    if any(lists.values()):
        say("")
    say(describe_evidence(selection.basis))
