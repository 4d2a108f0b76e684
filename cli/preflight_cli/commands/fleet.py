"""Commands that ask the server."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import click

from preflight.errors import PreflightError
from preflight.model import clip
from preflight.settings import load_settings
from preflight_cli.commands import options

if TYPE_CHECKING:
    from preflight.api import MatchedNames
    from preflight_agent.client import Client


@click.command()
@options.server
@options.as_json
def status(server: str | None, as_json: bool) -> int:
    """Show every node's state. Exits 1 if any is blocked."""
    from preflight.api import NodePage
    from preflight_cli.views.fleet import show_fleet

    with closing(connect(server)) as client:
        everything = client.ask_all(NodePage, "nodes", "nodes")
    if as_json:
        click.echo(everything.model_dump_json(indent=2, exclude={"next"}))
    else:
        show_fleet(everything)
    return int(any(node.state == "blocked" for node in everything.nodes))


@click.command()
@click.argument("name")
@options.server
@options.as_json
def node(name: str, server: str | None, as_json: bool) -> int:
    """Show one node's state and the evidence for it. Exits 1 if it would be refused."""
    from preflight.api import NodeDetail
    from preflight_cli.views.fleet import show_node

    with closing(connect(server)) as client:
        detail = client.ask(NodeDetail, "GET", f"nodes/{one_node(client, name)}")
    if as_json:
        click.echo(detail.model_dump_json(indent=2))
    else:
        show_node(detail)
    return int(not detail.admit)


@click.command()
@click.argument("nodes", metavar="LIST", nargs=-1, required=True)
@click.option(
    "--unknown",
    type=click.Choice(["refuse", "admit"]),
    default="refuse",
    show_default=True,
    help="What to do with nodes never seen, or silent too long.",
)
@options.min_busbw
@options.max_age
@click.option("--no-replace", is_flag=True, help="Offer no replacements for refused nodes.")
@options.offered
@options.server
@options.as_json
def admit(
    nodes: tuple[str, ...],
    unknown: str,
    min_busbw: float | None,
    max_age: int | None,
    no_replace: bool,
    offered: str | None,
    server: str | None,
    as_json: bool,
) -> int:
    """Ask whether a job may run on these nodes.

    LIST is a Slurm host list, such as 'n[001-064]'. A refusal exits 1, and picks replacements.
    """
    from preflight.questions.admission import Admission
    from preflight_cli.views.fleet import show_admission

    if no_replace and offered:
        raise click.UsageError("--from names replacements, so it cannot go with --no-replace")
    question = {
        "unknown": unknown,
        "min_busbw": min_busbw,
        "max_age": max_age,
        "replace": not no_replace,
        "spares": offered,
    }
    with closing(connect(server)) as client:
        matched = match_names(client, nodes)
        names = [*matched.nodes, *matched.unknown]
        for typed, meant in matched.unknown.items():
            if meant:
                click.echo(f"preflight: {typed} matches no node; did you mean {meant}?", err=True)
        admission = client.ask(Admission, "POST", "admission", json=question | {"nodes": names})
    if as_json:
        click.echo(admission.model_dump_json(indent=2))
    else:
        show_admission(admission)
    return int(not admission.admit)


@click.command()
@options.server
@options.as_json
def drift(server: str | None, as_json: bool) -> None:
    """Show nodes whose versions, MTU or device counts are unusual.

    Each node is compared with the others of its group.
    """
    from preflight.api import DriftPage
    from preflight_cli.views.fleet import show_drift

    with closing(connect(server)) as client:
        everything = client.ask_all(DriftPage, "drift", "drift")
    if as_json:
        click.echo(everything.model_dump_json(indent=2, exclude={"next"}))
    else:
        show_drift(everything.drift)


def match_names(client: "Client", lists: Sequence[str]) -> "MatchedNames":
    """Ask the server which nodes these host lists mean."""
    from preflight.api import MatchedNames

    return client.ask(MatchedNames, "POST", "hostlist", json={"nodes": ",".join(lists)})


def one_node(client: "Client", name: str) -> str:
    """Return the node that a name means. A list is refused, before the server is asked."""
    from preflight import hostlist

    names = hostlist.expand(name)
    if len(names) == 1:
        matched = match_names(client, names)
        if meant := matched.unknown.get(name):
            raise PreflightError(f"{name} matches no node; did you mean {meant}?")
        names = [*matched.nodes, *matched.unknown]
    if len(names) > 1:
        raise PreflightError(f"'{clip(name, 60)}' is a list; name one node")
    return names[0]


def connect(server: str | None) -> "Client":
    from preflight_agent.client import Client

    settings = load_settings(server=server)
    return Client.of(settings)
