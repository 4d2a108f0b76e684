"""An operator's commands on nodes: block, release, rebaseline, retest, retire and silence."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

import click

from preflight.model import hostlist
from preflight.model.api import ActedOn, NodeDetail
from preflight.model.errors import PreflightError
from preflight_agent.server_client import NotFoundError
from preflight_cli import options
from preflight_cli.client import connect, match_names
from preflight_cli.options import whoami
from preflight_cli.views.answers import show_decisions
from preflight_cli.views.console import say

HELP_SECTION = "manage", 30

MOST_NODES = 4096

reason = click.option("--reason", metavar="TEXT", default="", help="For the audit log and Slurm.")


def _on_nodes(function: Callable[..., None]) -> Callable[..., None]:
    return options.nodes(options.server(options.as_json(function)))


@click.command()
@_on_nodes
@reason
def block(reason: str, **target: Any) -> None:
    """Keep jobs off nodes until they are released.

    LIST is a Slurm host list, such as 'n[001-064]'. A node's earlier blocks stay.
    """
    _act("POST", "block", {"json": _remark(reason)}, **target)


@click.command()
@_on_nodes
@reason
@click.option("--force", is_flag=True, help="Clear their faults untested, and return them now.")
def release(reason: str, force: bool, **target: Any) -> None:
    """Lift blocks, and return nodes once their failed tests pass.

    LIST is a Slurm host list, such as 'n[001-064]'. The release is recorded, so it may come before
    the repair. Baselines are kept.
    """
    _act("POST", "release", {"json": _remark(reason) | {"force": force}}, **target)


@click.command()
@_on_nodes
@reason
@click.option("--force", is_flag=True, help="Also accept that GPUs or NICs are missing.")
def rebaseline(reason: str, force: bool, **target: Any) -> None:
    """Accept nodes' present speeds as normal for their parts.

    LIST is a Slurm host list, such as 'n[001-064]'. It ends no block against peers or a floor.
    """
    _act("POST", "rebaseline", {"json": _remark(reason) | {"force": force}}, **target)


@click.command()
@_on_nodes
def retest(**target: Any) -> None:
    """Have nodes benchmarked when they are next idle.

    LIST is a Slurm host list, such as 'n[001-064]'.
    """
    _act("POST", "retest", {"json": _remark("")}, **target)


@click.command()
@_on_nodes
@reason
def retire(reason: str, **target: Any) -> None:
    """Block nodes that are gone for good, and list them no more.

    LIST is a Slurm host list, such as 'n[001-064]'.
    """
    _act("POST", "retire", {"json": _remark(reason)}, **target)


@click.command()
@_on_nodes
@click.option("--check", metavar="ID", help="A check, or a pattern like 'gpu.*'.  [default: all]")
@click.option("--for", "span", type=options.SPAN, help="Such as 90m, 4h or 2d.")
@click.option("--until", type=click.DateTime(), metavar="DATE", help="Local time: 2027-01-31.")
@click.option("--owner", metavar="NAME", help="Whom to ask about it.  [default: you]")
@click.option("--lift", is_flag=True, help="End the silence now.")
@reason
def silence(
    check: str | None,
    span: int | None,
    until: datetime | None,
    owner: str | None,
    lift: bool,
    reason: str,
    **target: Any,
) -> None:
    """Let known failures block nothing for a while.

    LIST is a Slurm host list, such as 'n[001-064]'. Give one of --for, --until and --lift.
    """
    if sum(map(bool, (span, until, lift))) != 1:
        raise PreflightError("a silence must end: give one of --for, --until and --lift")
    if lift:
        return _act("DELETE", "silence", {"params": {"check": check} if check else {}}, **target)
    end = until.astimezone() if until else datetime.now(timezone.utc) + timedelta(seconds=span or 0)
    request = {"owner": owner or whoami(), "until": end.isoformat(), "check": check or "*"}
    return _act("POST", "silence", {"json": request | {"reason": reason}}, **target)


def _act(
    method: str,
    action: str,
    request: dict[str, Any],
    nodes: str,
    server: str | None,
    as_json: bool,
) -> None:
    """Act on each node of the lists. A name that matches none does not hold back the others."""
    done = []
    try:
        with connect(server) as client:
            matched = match_names(client, nodes)
            names, unknown = [*matched.nodes, *matched.unknown], []
            if len(names) > MOST_NODES:
                raise PreflightError(
                    f"the list names {len(names):,} nodes; the limit is {MOST_NODES:,}"
                )
            for name in names:
                try:
                    done.append(client.ask(NodeDetail, method, f"nodes/{name}/{action}", **request))
                except NotFoundError:
                    unknown.append(name)
    finally:  # so that what was done is known, even if the server goes away halfway
        if done and as_json:
            click.echo(ActedOn(nodes=done).model_dump_json(indent=2))
        elif done:
            _show_acted_on(done)
    if new := hostlist.fold(node.name for node in done if node.name in matched.unknown):
        note = "matches no node, and has never reported; it is blocked in case it does"
        click.echo(f"preflight: {new} {note}", err=True)
    if unknown:
        meant = hostlist.fold(filter(None, map(matched.unknown.get, unknown)))
        hint = f"did you mean {meant}?" if meant else "see `preflight status`"
        raise PreflightError(f"{hostlist.fold(unknown)} matches no node; {hint}")


def _remark(reason: str) -> dict[str, Any]:
    return {"by": whoami(), "reason": reason}


def _show_acted_on(nodes: Sequence[NodeDetail]) -> None:
    say(f"Recorded. {hostlist.fold(node.name for node in nodes)} now:")
    show_decisions({node.name: node for node in nodes})
    waiting = defaultdict(list)
    for node in nodes:
        notes = [f"{each.check} {each}" for each in node.silences]
        notes += ["to be benchmarked when idle"] * node.retest
        for note in notes:
            waiting[note].append(node.name)
    for note, names in waiting.items():
        say(f"{hostlist.fold(names)}: {note}")
