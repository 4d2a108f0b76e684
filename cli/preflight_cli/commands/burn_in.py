"""`preflight burn-in`: tests drained nodes while jobs stay off them."""

from collections import defaultdict
from contextlib import closing

import click
from rich.text import Text

from preflight.model import hostlist
from preflight_agent.reporting.client import Client
from preflight_cli import options
from preflight_cli.burn_in.run import Outcome, run_burn_in
from preflight_cli.settings import load_settings
from preflight_cli.views.acceptance import show_headline, show_remarks
from preflight_cli.views.console import badge, first_few, print_answer, say, table
from preflight_cli.views.fabric import show_findings
from preflight_cli.views.progress import log

HELP_SECTION = "manage", 40

MAX_REASON_LINES = 5


@click.command("burn-in")
@options.nodes
@click.option(
    "--partners",
    type=click.IntRange(0, 256),
    metavar="N",
    help="How many idle nodes to borrow, to compare with.  [default: 3 or 4; at least 2]",
)
@click.option(
    "--minutes",
    type=click.IntRange(1, 23 * 60),
    default=60,
    metavar="M",
    help="Time limit for the tests, in minutes.  [default: 60]",
)
@options.server
@options.as_json
def burn_in(
    nodes: str, partners: int | None, minutes: int, server: str | None, as_json: bool
) -> int:
    """Run sustained and fabric tests on nodes drained in Slurm, while jobs stay off them.

    The nodes are reserved, undrained, tested and drained again. It needs an operator token and
    the rights of a Slurm administrator. If it is killed, run it again.
    """
    names, settings = hostlist.expand(nodes), load_settings(server=server)
    with closing(Client.of(settings)) as client:
        outcome = run_burn_in(names, partners, minutes, settings, client, log)
    print_answer(outcome, as_json, _show_burn_in)
    return outcome.exit_code


def _show_burn_in(outcome: Outcome) -> None:
    if outcome.fabric:
        say(f"Fabric test, with {outcome.partners}:" if outcome.partners else "Fabric test:")
        show_findings(outcome.fabric)
    groups = defaultdict(list)
    for node in outcome.nodes:
        lines = first_few(list(dict.fromkeys([*node.problems, *node.reasons])), MAX_REASON_LINES)
        why = "".join(f"{line}\n" for line in lines)
        groups[node.result, node.state, node.drained, why, node.next].append(node.name)
    rows = table("RESULT", "NODES", "SERVER", "SLURM", "REASONS AND NEXT STEP")
    for (result, state, drained, why, step), names in sorted(groups.items()):
        listed = hostlist.fold(names)
        # `preflight node` takes one name.
        step = step.replace("node NAME", f"node {names[0]}")
        step = step.replace("NAME", f"'{listed}'" if "[" in listed else listed)
        slurm_state = "drained" if drained else "not drained"
        advice = Text.assemble(why, (step, "cyan"))
        rows.add_row(badge(result), listed, badge(state), slurm_state, advice)
    say(rows)
    for error in outcome.troubles:
        say(f"\n{error}")
    if outcome.acceptance:
        show_headline(outcome.acceptance, "\nAcceptance report: ")
        for kind in ("failed", "untested", "warning"):
            show_remarks(outcome.acceptance, kind)
