"""`preflight evidence`: fetches the snapshot that a node's agent took at a fault."""

from pathlib import Path

import click

from preflight.machine.files import write_new_file
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.snapshots import SnapshotList, StoredSnapshot
from preflight.model.units import format_age
from preflight_cli import options
from preflight_cli.client import connect, one_node

HELP_SECTION = "manage", 20
SHORT_ID = 8


@click.command()
@click.argument("node")
@click.argument("file", type=options.PATH)
@click.option("--snapshot", metavar="ID", help="Fetch this one of the node's snapshots instead.")
@options.server
def evidence(node: str, file: Path, snapshot: str | None, server: str | None) -> None:
    """Save the evidence of a node's fault as FILE, a .tar.gz archive.

    It holds the snapshot from when the present or latest fault first appeared, the part's history
    and its peers' figures. The node need not be up. A reader's token is enough.
    """
    with connect(server) as client:
        node = one_node(client, node)
        stored = client.ask(SnapshotList, "GET", f"nodes/{node}/snapshots")
        chosen = _choose(node, stored, snapshot)
        path, params = f"nodes/{node}/evidence", {"snapshot": str(chosen.id)}
        write_new_file(file, client.request("GET", path, params=params))
    click.echo(f"Saved the evidence of {node} as {file}, with this snapshot:\n{_describe(chosen)}")
    _offer([other for other in stored.snapshots if other is not chosen])


def _choose(node: str, stored: SnapshotList, wanted: str | None) -> StoredSnapshot:
    """Return the snapshot whose id starts with `wanted`, or else the server's default."""
    prefix = wanted.lower() if wanted else str(stored.default)
    matches = [snapshot for snapshot in stored.snapshots if str(snapshot.id).startswith(prefix)]
    if len(matches) == 1:
        return matches[0]
    _offer(stored.snapshots)
    if wanted:
        raise PreflightError(f"--snapshot: '{clip(wanted, 40)}' is not one of {node}'s snapshots")
    raise PreflightError(
        f"the server has no snapshot from a fault that {node} has or last had; on the node, look "
        "in snapshots/ in the agent's state_dir, or run `preflight snapshot FILE` before any reboot"
    )


def _offer(snapshots: list[StoredSnapshot]) -> None:
    if snapshots:
        click.echo("\n".join(["For another, add --snapshot ID:", *map(_describe, snapshots)]))


def _describe(snapshot: StoredSnapshot) -> str:
    first, *others = snapshot.faults
    more = f" (and {len(others)} more)" if others else ""
    label = " (simulated)" if snapshot.simulated else ""
    return f"  {str(snapshot.id)[:SHORT_ID]}  {format_age(snapshot.time)}{label}: {first.why}{more}"
