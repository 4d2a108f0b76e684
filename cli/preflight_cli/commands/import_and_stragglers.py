"""`preflight import` and `preflight stragglers`: read benchmark results, and compare them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
from rich.text import Text

from preflight.importers.files import read_results
from preflight.importers.import_and_compare import (
    Imported,
    ImportedRun,
    LeftOut,
    Stragglers,
    find_stragglers,
    import_results,
)
from preflight.model import hostlist
from preflight.model.api import StragglerPage
from preflight.model.comparisons import Comparison, Straggler, UnexplainedPair
from preflight.model.errors import PreflightError
from preflight.model.units import format_count, format_number, format_size
from preflight_cli import options
from preflight_cli.client import connect
from preflight_cli.settings import load_settings
from preflight_cli.views.console import (
    STYLES,
    badge,
    first_few,
    print_answer,
    say,
    say_table,
    table,
)

HELP_SECTION = "local", 70

lower_is_better = click.option(
    "--lower-is-better",
    is_flag=True,
    help="Treat lower values as better where the unit does not say.",
)

SHOWN_FILES = 5
SHOWN_METRICS = 3
SHOWN_PAIRS = 3
SHOWN_SUSPECTS = 10


@click.command("import")
@click.argument("paths", metavar="FILE|DIR...", type=options.PATH, nargs=-1, required=True)
@click.option("--send", is_flag=True, help="Store them on the server. No node's state changes.")
@click.option("--node", metavar="NAME", help="The node, for logs that do not name one.")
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
    if node is not None and hostlist.expand(node) != [node]:
        raise PreflightError("--node names one node, not a list")
    results = read_results(paths, node, lower_is_better)
    if send:
        with connect(server) as client:
            imported = import_results(results, client.send)
    else:
        imported = import_results(results, None)
    print_answer(imported, as_json, lambda imported: _show_imported(imported, send))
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

    For runs between two nodes, it looks for what the slow pairs have in common. Exits 1 if a run
    failed, or if a part is slow and no software version explains it.
    """
    if paths and server:
        raise PreflightError("give files or --server, not both; `import --send` sends files")
    if paths:
        min_loss_pct = load_settings().min_loss_pct
        found = find_stragglers(read_results(paths, None, lower_is_better), min_loss_pct, topology)
    elif lower_is_better or topology:
        flag = "--topology" if topology else "--lower-is-better"
        raise PreflightError(f"{flag} applies only to files; name the files to read")
    else:
        with connect(server) as client:
            page = client.get_all_pages(StragglerPage, "stragglers", "stragglers")
        found = Stragglers(**dict(page))
    print_answer(found, as_json, _show_stragglers)
    if paths and not found.comparisons and not found.failed:
        first = found.not_judged[0]
        raise PreflightError(f"nothing could be compared; {first.file}: {first.reason}")
    return int(bool(found.failed) or any(not each.version for each in found.stragglers))


def _show_imported(imported: Imported, is_sending: bool) -> None:
    counts = Counter(run.status for run in imported.runs)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    say(f"{format_count(len(imported.runs), 'run')}: {tally}")
    if is_sending:
        sent = sum(run.sent for run in imported.runs)
        say(f"Sent {sent} to the server, as history: not counted, so no node's state changes.")
    rows = table("STATUS", "NODES", "TEST", "BEST", "FILE")
    for run in imported.runs:
        nodes = run.node or hostlist.fold(run.hosts)
        tests = ", ".join(first_few(run.metrics, SHOWN_METRICS)) or run.tool
        notes = [run.cause] if run.status != "ok" else []
        if run.simulated:
            notes.append("simulated")
        if run.not_sent_because:
            notes.append(f"not sent: {run.not_sent_because}")
        about = "\n  ".join([run.file, *filter(None, notes)])
        rows.add_row(badge(run.status), nodes, tests, _best_result(run), about)
    say("")
    say(rows)
    _show_left_out("Skipped", imported.skipped)


def _show_stragglers(found: Stragglers) -> None:
    if found.failed:
        nodes = hostlist.fold({run.node for run in found.failed if run.node})
        say(f"{format_count(len(found.failed), 'run')} failed" + (f": {nodes}" if nodes else ""))
    say(_headline(found) + (" (simulated data)" if found.simulated else ""))
    if incomplete := sum(run.status == "incomplete" for run in found.not_judged):
        say(f"{format_count(incomplete, 'run')} gave no result; see below.")
    headings = "NODE", "PART", "METRIC", "SLOWDOWN", "VALUE", "EXPECTED", "SLOW", "COMPARED WITH"
    say_table(*headings, rows=map(_straggler_row, found.stragglers))
    for alert in found.alerts:
        label = Text("Shared slowdown", STYLES["warn"])
        say(Text.assemble("\n", label, f" on {alert.nodes}: {alert.message}"))
    if found.fabric_nodes:
        say(f"\nFabric runs blame {found.fabric_nodes}. `preflight node NAME` says why.")
    if found.uncounted_nodes:
        say(f"\nNot counted: the last runs received for {found.uncounted_nodes}.")
        say("Imported and late runs are only history. `preflight node NAME` lists them.")
    _show_suspects(found.suspects)
    _show_unexplained_pairs(found.stray_pairs)
    for note in found.notes:
        say(f"\n{note}")
    rows = map(_comparison_row, found.comparisons)
    say_table("METRIC", "NODES", "PARTS", "TYPICAL", "SPREAD", "MARGIN", "PEER GROUP", rows=rows)

    _show_left_out("Not compared", found.not_judged)


def _headline(found: Stragglers) -> str:
    if found.stragglers:
        nodes = {straggler.node for straggler in found.stragglers}
        count = format_count(len(found.stragglers), "straggler")
        return f"{count} on {format_count(len(nodes), 'node')}: {hostlist.fold(nodes)}"
    if not found.comparisons:
        return "No run is counted yet." if found.uncounted_nodes else "No results to compare."
    if found.suspects:
        nodes = {suspect.node for suspect in found.suspects}
        return f"No straggler is confirmed. Inconclusive: {hostlist.fold(nodes)}"
    if all(comparison.margin_pct is None for comparison in found.comparisons):
        return "Too few peers to tell whether any node is slow."
    return "No straggler among the results that could be compared."


def _straggler_row(straggler: Straggler) -> tuple[str | Text, ...]:
    return (
        straggler.node,
        straggler.component,
        straggler.metric,
        Text(str(straggler.slowdown), STYLES["fail" if straggler.blocks else "warn"]),
        _format_value(straggler.value, straggler.unit),
        _format_value(straggler.expected, straggler.unit),
        "repeatedly" if straggler.evidence else "twice" if straggler.confirmed else "once",
        f"other pairs: {straggler.evidence}" if straggler.evidence else straggler.against,
    )


def _show_suspects(suspects: Sequence[Straggler]) -> None:
    if suspects:
        say("\nThese nodes may be slow, but the evidence is inconclusive. Test them in more pairs:")
        lines = [f"{s.node}: {s.slowdown}, {s.evidence}" for s in suspects]
        say("\n".join(f"  {line}" for line in first_few(lines, SHOWN_SUSPECTS)))


def _show_unexplained_pairs(unexplained: Sequence[UnexplainedPair]) -> None:
    by_test = defaultdict(list)
    for pair in unexplained:
        by_test[pair.test].append(pair)
    if by_test:
        say("\nPairs that were slow or failed, with no node shown to be at fault:")
    for test, pairs in by_test.items():
        tally = Counter(pair.outcome for pair in pairs)
        worst = [f"{' with '.join(pair.nodes)} ({pair.message})" for pair in pairs]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in tally.items())
        say(f"  {test}: {counts}: {', '.join(first_few(worst, SHOWN_PAIRS))}")


def _comparison_row(comparison: Comparison) -> tuple[str, ...]:
    margin = comparison.margin_pct
    return (
        comparison.metric,
        str(comparison.nodes),
        str(comparison.parts),
        _format_value(comparison.typical, comparison.unit),
        "" if comparison.spread_pct is None else f"{format_number(comparison.spread_pct, 2)}%",
        "too few peers to tell" if margin is None else f"{margin:.1f}%",
        comparison.workload,
    )


def _show_left_out(heading: str, left_out: Sequence[LeftOut]) -> None:
    """Print the runs that were left out. Every invalid run is named, and a few of the others."""
    if not left_out:
        return
    groups = defaultdict(list)
    for run in left_out:
        groups[run.status, run.reason].append(f"{run.file} ({run.node})" if run.node else run.file)
    say(f"\n{heading}: {len(left_out)}")
    for (status, reason), files in sorted(groups.items()):
        is_valid, names = status in ("ok", "skipped"), list(dict.fromkeys(files))
        say(Text.assemble("  ", *(() if is_valid else (badge(status), ": ")), reason))
        shown = first_few(names, SHOWN_FILES) if is_valid else names
        say("\n".join(f"    {name}" for name in shown))


def _best_result(run: ImportedRun) -> str:
    if run.peak_gbs is None:
        return "" if run.latency_us is None else _format_value(run.latency_us, "us")
    bits = f" ({format_number(8 * run.peak_gbs)} Gb/s)" if run.tool == "perftest" else ""
    at = f" at {format_size(run.peak_bytes)}" if run.peak_bytes else ""
    return f"{_format_value(run.peak_gbs, 'GB/s')}{bits}{at}"


def _format_value(value: float, unit: str) -> str:
    return f"{format_number(value)} {unit}".strip()
