"""`preflight burn-in`: tests drained nodes while jobs stay off them."""

from collections import defaultdict
from contextlib import closing, suppress

import click
from rich.text import Text

from preflight.model import hostlist
from preflight_agent.server_client import Client
from preflight_cli import options
from preflight_cli.burn_in import run
from preflight_cli.burn_in.outcome import Outcome
from preflight_cli.settings import load_settings
from preflight_cli.views.console import badge, print_answer, say, table
from preflight_cli.views.fabric import show_verdict

HELP_SECTION = "manage", 40

SHOWN_LINES = 5


@click.command("burn-in")
@options.nodes
@click.option(
    "--partners",
    type=click.IntRange(0, 256),
    metavar="N",
    help="Good, idle nodes to borrow for the fabric test.  [default: 3 or 4; at least 2]",
)
@click.option(
    "--minutes",
    type=click.IntRange(1, 23 * 60),
    default=60,
    metavar="M",
    help="The longest that the tests may take.  [default: 60]",
)
@options.server
@options.as_json
def burn_in(
    nodes: str, partners: int | None, minutes: int, server: str | None, as_json: bool
) -> int:
    """Run sustained and fabric tests on drained nodes, while jobs stay off them.

    The nodes are reserved, undrained, tested and drained again. It needs an operator's token and
    the rights of a Slurm administrator. If it is killed, run it again.
    """

    def tell(line: str) -> None:
        with suppress(OSError):  # a terminal that has gone must not stop the cleaning up
            click.echo(f"preflight: {line}", err=True)

    names, settings = hostlist.expand(nodes), load_settings(server=server)
    with closing(Client.of(settings)) as client:
        outcome = run.burn_in(names, partners, minutes, settings, client, tell)
    print_answer(outcome, as_json, _show_burn_in)
    return outcome.exit_code


def _show_burn_in(outcome: Outcome) -> None:
    if outcome.fabric:
        say("The fabric test" + f", with {outcome.partners}" * bool(outcome.partners) + ":")
        # Its host lists are for a job, and these nodes are drained.
        show_verdict(outcome.fabric.model_copy(update={"passing": "", "failing": ""}))
    stories = defaultdict(list)
    for node in outcome.nodes:
        lines = list(dict.fromkeys([*node.problems, *node.reasons]))
        more = [f"and {len(lines) - SHOWN_LINES} more"] if lines[SHOWN_LINES:] else []
        why = "".join(f"{line}\n" for line in lines[:SHOWN_LINES] + more)
        stories[node.result, node.state, node.drained, why, node.next].append(node.name)
    rows = table("RESULT", "NODES", "SERVER", "SLURM", "WHY, AND WHAT NEXT")
    for (result, state, drained, why, step), names in sorted(stories.items()):
        listed = hostlist.fold(names)
        # `preflight node` takes one name.
        step = step.replace("node NAME", f"node {names[0]}")
        step = step.replace("NAME", f"'{listed}'" if "[" in listed else listed)
        where = "drained" if drained else "not drained"
        rows.add_row(badge(result), listed, badge(state), where, Text.assemble(why, (step, "cyan")))
    say(rows)
    for trouble in outcome.troubles:
        say(f"\n{trouble}")
