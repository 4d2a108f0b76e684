"""Commands for benchmark results."""

from contextlib import closing
from pathlib import Path

import click

from preflight.errors import PreflightError
from preflight.settings import load_settings
from preflight_cli.commands import options
from preflight_cli.commands.fleet import connect

lower_is_better = click.option(
    "--lower-is-better", is_flag=True, help="For values whose unit is not a time or a rate."
)


@click.command("import")
@click.argument("paths", metavar="FILE|DIR...", type=options.PATH, nargs=-1, required=True)
@click.option("--send", is_flag=True, help="Store them on the server, as history only.")
@click.option("--node", metavar="NAME", help="The node of logs that name none.")
@lower_is_better
@options.server
@options.as_json
def import_(
    paths: tuple[Path, ...],
    send: bool,
    node: str | None,
    lower_is_better: bool,
    server: str | None,
    as_json: bool,
) -> int:
    """Read rccl-tests, nccl-tests and perftest logs, reports and CSV.

    Exits 1 if a run failed.
    """
    from preflight import hostlist
    from preflight.results.answers import import_results
    from preflight.results.files import read_results
    from preflight_cli.views.results import show_imported

    if node is not None and hostlist.expand(node) != [node]:
        raise PreflightError("--node names one node, not a list")
    brought = read_results(paths, node, lower_is_better)
    if send:
        with closing(connect(server)) as client:
            imported = import_results(brought, client.send)
    else:
        imported = import_results(brought, None)
    if as_json:
        click.echo(imported.model_dump_json(indent=2))
    else:
        show_imported(imported, send)
    if send and not any(run.sent for run in imported.runs):
        raise PreflightError(f"nothing was sent: {imported.runs[0].not_sent_because}")
    return int(any(run.status == "failed" for run in imported.runs))


@click.command()
@click.argument("paths", metavar="[FILE|DIR...]", type=options.PATH, nargs=-1)
@click.option(
    "--topology",
    type=options.PATH,
    metavar="FILE",
    help="Slurm's topology.conf or .yaml, so that slow pairs can be blamed on an uplink.",
)
@lower_is_better
@options.server
@options.as_json
def stragglers(
    paths: tuple[Path, ...],
    topology: Path | None,
    lower_is_better: bool,
    server: str | None,
    as_json: bool,
) -> int:
    """Find slow parts in logs, reports or CSV; without files, ask the server.

    Runs between two nodes are judged by what the slow pairs have in common. Exits 1 for a
    straggler that no version explains, or a run that failed.
    """
    from preflight.api import StragglerPage
    from preflight.results.answers import Stragglers, find_stragglers
    from preflight.results.files import read_results
    from preflight_cli.views.results import show_stragglers

    if paths and server:
        raise PreflightError("give files or --server, not both; `import --send` sends files")
    if paths:
        min_loss_pct = load_settings().min_loss_pct
        found = find_stragglers(read_results(paths, None, lower_is_better), min_loss_pct, topology)
    elif lower_is_better or topology:
        flag = "--topology" if topology else "--lower-is-better"
        raise PreflightError(f"{flag} is for files; name them")
    else:
        with closing(connect(server)) as client:
            found = Stragglers(**dict(client.ask_all(StragglerPage, "stragglers", "stragglers")))
    if as_json:
        click.echo(found.model_dump_json(indent=2))
    else:
        show_stragglers(found)
    if paths and not found.comparisons and not found.failed:
        first = found.not_judged[0]
        raise PreflightError(f"nothing could be judged; {first.file}: {first.reason}")
    return int(bool(found.failed) or any(not each.version for each in found.stragglers))


COMMANDS: tuple[click.Command, ...] = (import_, stragglers)
