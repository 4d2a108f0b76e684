"""An operator's commands: what to do with nodes, the drains, and the audit log."""

import getpass
import os
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime, timedelta, timezone
from typing import Any

import click

from preflight.errors import PreflightError
from preflight_cli.commands import options
from preflight_cli.commands.fleet import connect, match_names, one_node

MOST_NODES = 4096

reason = click.option("--reason", metavar="TEXT", default="", help="For the audit log and Slurm.")


def on_nodes(function: Callable[..., Any]) -> click.Command:
    nodes = click.argument("nodes", metavar="LIST", nargs=-1, required=True)
    return click.command()(nodes(options.server(options.as_json(function))))


@on_nodes
@reason
def block(reason: str, **target: Any) -> None:
    """Keep jobs off nodes until they are released.

    LIST is a Slurm host list, such as 'n[001-064]'. A node's earlier blocks stay.
    """
    _act("POST", "block", {"json": _remark(reason)}, **target)


@on_nodes
@reason
@click.option("--force", is_flag=True, help="Clear their faults untested, and return them now.")
def release(reason: str, force: bool, **target: Any) -> None:
    """Lift blocks, and return nodes once their failed tests pass.

    LIST is a Slurm host list, such as 'n[001-064]'. The release is recorded, so it may come before
    the repair. Baselines are kept.
    """
    _act("POST", "release", {"json": _remark(reason) | {"force": force}}, **target)


@on_nodes
@reason
@click.option("--force", is_flag=True, help="Also accept that GPUs or NICs are missing.")
def rebaseline(reason: str, force: bool, **target: Any) -> None:
    """Accept nodes' present speeds as normal for their parts.

    LIST is a Slurm host list, such as 'n[001-064]'. It ends no block against peers or a floor.
    """
    _act("POST", "rebaseline", {"json": _remark(reason) | {"force": force}}, **target)


@on_nodes
def retest(**target: Any) -> None:
    """Have nodes benchmarked when they are next idle.

    LIST is a Slurm host list, such as 'n[001-064]'.
    """
    _act("POST", "retest", {"json": _remark("")}, **target)


@on_nodes
@reason
def retire(reason: str, **target: Any) -> None:
    """Block nodes that are gone for good, and list them no more.

    LIST is a Slurm host list, such as 'n[001-064]'.
    """
    _act("POST", "retire", {"json": _remark(reason)}, **target)


@on_nodes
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


@click.command()
@click.option("--reset", is_flag=True, help="Let draining go on after the budget has tripped.")
@options.server
@options.as_json
def drains(reset: bool, server: str | None, as_json: bool) -> int:
    """Show the drain budget, drained nodes and undrained faults.

    Exits 1 if the budget has tripped, or Slurm cannot be reached. A reader's token is enough,
    except for --reset.
    """
    from preflight.api import DrainPage
    from preflight_cli.views.drains import show_drains

    with closing(connect(server)) as client:
        if reset:
            client.ask(DrainPage, "POST", "drains/reset", json=_remark(""))
        page = client.ask_all(DrainPage, "drains", "drains")
    if as_json:
        click.echo(page.model_dump_json(indent=2, exclude={"next"}))
    else:
        show_drains(page)
    return int(bool(page.budget.tripped_at or page.slurm_trouble))


@click.command()
@click.argument("name", required=False)
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    default=50,
    show_default=True,
    metavar="N",
    help="How many entries to show.",
)
@options.server
@options.as_json
def audit(name: str | None, limit: int, server: str | None, as_json: bool) -> None:
    """Show the latest changes of state, drains and operators' actions.

    With NAME, only that node's. A reader's token is enough.
    """
    from preflight.api import AuditPage
    from preflight_cli.views.drains import show_audit

    with closing(connect(server)) as client:
        question = {"limit": limit} | ({"node": one_node(client, name)} if name else {})
        page = client.ask(AuditPage, "GET", "audit", params=question)
    if as_json:
        click.echo(page.model_dump_json(indent=2))
    else:
        show_audit(page.audit)


def _act(
    method: str,
    action: str,
    request: dict[str, Any],
    nodes: tuple[str, ...],
    server: str | None,
    as_json: bool,
) -> None:
    """Act on each node of the lists. A name that matches none does not hold back the others."""
    from preflight import hostlist
    from preflight.api import ActedOn, NodeDetail
    from preflight_agent.client import NotFoundError
    from preflight_cli.views.drains import show_acted_on

    done = []
    try:
        with closing(connect(server)) as client:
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
            show_acted_on(done)
    if new := hostlist.fold(node.name for node in done if node.name in matched.unknown):
        note = "matches no node, and has never reported; it is blocked in case it does"
        click.echo(f"preflight: {new} {note}", err=True)
    if unknown:
        meant = hostlist.fold(filter(None, map(matched.unknown.get, unknown)))
        hint = f"did you mean {meant}?" if meant else "see `preflight status`"
        raise PreflightError(f"{hostlist.fold(unknown)} matches no node; {hint}")


def _remark(reason: str) -> dict[str, Any]:
    return {"by": whoami(), "reason": reason}


def whoami() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return (os.environ.get("SUDO_USER") or getpass.getuser())[:64]
    return None


COMMANDS = (drains, audit, block, release, rebaseline, retest, retire, silence)
