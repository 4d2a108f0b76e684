"""Operator commands on nodes: block, release, rebaseline, retest, retire and silence."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

import click

from preflight.model import hostlist
from preflight.model.api import ActionResult, OperationResult
from preflight.model.errors import PreflightError
from preflight_agent.reporting.client import NotFoundError
from preflight_cli import options
from preflight_cli.client import connect, match_names
from preflight_cli.options import whoami
from preflight_cli.views.answers import show_decisions
from preflight_cli.views.console import print_answer, say
from preflight_cli.views.progress import log

HELP_SECTION = "manage", 30

MAX_NODES = 4096

reason = click.option(
    "--reason", metavar="TEXT", default="", help="Why, for the audit log and the drain reason."
)


def _on_nodes(function: Callable[..., None]) -> Callable[..., None]:
    """Add the host list and the options that all of these commands take."""
    return options.nodes(options.server(options.as_json(function)))


@click.command()
@_on_nodes
@reason
def block(**flags: Any) -> None:
    """Keep jobs off nodes until they are released.

    LIST is a host list, such as 'n[001-064]'. A node's earlier blocks stay.
    """
    _post("block", **flags)


@click.command()
@_on_nodes
@reason
@click.option(
    "--force", is_flag=True, help="Clear their faults without a test, and return them now."
)
def release(**flags: Any) -> None:
    """Lift blocks, and return nodes once their failed tests pass.

    LIST is a host list, such as 'n[001-064]'. A node stays blocked until its test passes, so
    you can release it before the repair. Baselines are kept.
    """
    _post("release", **flags)


@click.command()
@_on_nodes
@reason
@click.option("--force", is_flag=True, help="Also accept that GPUs or NICs are missing.")
def rebaseline(**flags: Any) -> None:
    """Accept nodes' present speeds as normal for their parts.

    LIST is a host list, such as 'n[001-064]'. A part that is slower than its peers or a
    published floor stays blocked.
    """
    _post("rebaseline", **flags)


@click.command()
@_on_nodes
def retest(**flags: Any) -> None:
    """Benchmark nodes when they are next idle.

    LIST is a host list, such as 'n[001-064]'.
    """
    _post("retest", reason="", **flags)


@click.command()
@_on_nodes
@reason
def retire(**flags: Any) -> None:
    """Block nodes that are gone for good, and stop listing them.

    LIST is a host list, such as 'n[001-064]'.
    """
    _post("retire", **flags)


@click.command()
@_on_nodes
@click.option(
    "--check", metavar="ID", help="A check or metric, or a pattern like 'gpu.*'.  [default: all]"
)
@click.option("--for", "span", type=options.SPAN, help="How long, such as 90m, 4h or 2d.")
@click.option(
    "--until",
    type=click.DateTime(),
    metavar="DATE",
    help="When it ends, like 2027-01-31 (local time).",
)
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
    """Stop known failures from blocking nodes, for a limited time.

    LIST is a host list, such as 'n[001-064]'. Give one of --for, --until and --lift.
    """
    if sum(map(bool, (span, until, lift))) != 1:
        raise PreflightError("a silence needs an end: give one of --for, --until and --lift")
    if lift:
        return _act("DELETE", "silence", params={"check": check} if check else {}, **target)
    end = until.astimezone() if until else datetime.now(timezone.utc) + timedelta(seconds=span or 0)
    request = {"owner": owner or whoami(), "until": end.isoformat(), "check": check or "*"}
    return _act("POST", "silence", json=request | {"reason": reason}, **target)


def _post(action: str, nodes: str, server: str | None, as_json: bool, **fields: object) -> None:
    """Post an action whose request holds the operator's name and the command's other flags."""
    _act("POST", action, nodes, server, as_json, json={"by": whoami(), **fields})


def _act(
    method: str, action: str, nodes: str, server: str | None, as_json: bool, **request: Any
) -> None:
    """Apply an action to each node of the list. A name that matches no node stops no other."""
    done = []
    try:
        with connect(server) as client:
            matched = match_names(client, nodes)
            names, unknown = matched.names, []
            if len(names) > MAX_NODES:
                limit = f"the limit is {MAX_NODES:,}"
                raise PreflightError(f"the list names {len(names):,} nodes; {limit}")
            for name in names:
                path = f"nodes/{name}/{action}"
                try:
                    done.append(client.ask(ActionResult, method, path, **request))
                except NotFoundError:
                    unknown.append(name)
    finally:  # so that what was done is known, even if the server goes away halfway
        if done:
            print_answer(OperationResult(nodes=done), as_json, partial(_show_outcome, action))
    if new := hostlist.fold(node.name for node in done if node.name in matched.unknown):
        log(f"{new} matches no node, and has never reported; it is blocked in case it ever reports")
    if unknown:
        suggestion = hostlist.fold(filter(None, map(matched.unknown.get, unknown)))
        hint = f"did you mean {suggestion}?" if suggestion else "see `preflight status`"
        raise PreflightError(f"{hostlist.fold(unknown)} matches no node; {hint}")


def _show_outcome(action: str, result: OperationResult) -> None:
    nodes_by_outcome = defaultdict(list)
    for node in result.nodes:
        nodes_by_outcome[node.outcome].append(node.name)
    for outcome, names in nodes_by_outcome.items():
        say(f"{hostlist.fold(names)}: {outcome}.")
    # After a release, the usual advice to run `release` would look as if it had failed.
    show_decisions({node.name: node for node in result.nodes}, with_advice=action != "release")
