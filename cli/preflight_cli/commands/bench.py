"""`preflight bench`: benchmarks this node, showing its progress and then its figures."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from statistics import median
from threading import Event

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from preflight.bench.plan import BenchRequest
from preflight.bench.runner import benchmark_node
from preflight.checks.profile_loading import load_node_profile
from preflight.checks.runner import Inspector
from preflight.model.benchmarks import BENCHMARKS, LEVELS, QUICK
from preflight.model.errors import PreflightError
from preflight.model.report import Report, Status
from preflight.model.settings import Settings
from preflight.model.units import format_number, format_size
from preflight_cli import options
from preflight_cli.commands.check import print_report, why_nothing_was_measured
from preflight_cli.node_profile import fetch_profile
from preflight_cli.settings import load_settings
from preflight_cli.views.console import say_table
from preflight_cli.views.progress import log
from preflight_cli.views.report import show_report

HELP_SECTION = "local", 50

INTERRUPTED = 128 + signal.SIGINT

MAX_ROWS = 16  # of a benchmark with more parts than this, only the slowest is shown


@click.command()
@click.option(
    "--level",
    type=click.Choice(list(LEVELS)),
    default="quick",
    help="On eight GPUs, quick is meant to take a minute, and sustained 11.  [default: quick]",
)
@click.option(
    "--only", metavar="NAME,...", multiple=True, help=f"Run only these: {', '.join(BENCHMARKS)}."
)
@click.option(
    "--retest", is_flag=True, help="Add the long benchmarks and every seed to the quick level."
)
@click.option(
    "--engine",
    "bench_engine",
    type=click.Choice(["torch", "rccl-tests"]),
    help="What measures the collectives.  [default: rccl-tests where installed]",
)
@click.option(
    "--timeout",
    "bench_timeout",
    type=float,
    metavar="S",
    help="Time limit for the whole run.  [default: 900]",
)
@click.option(
    "--send",
    is_flag=True,
    help="Store the run on the server. With a tester's token it counts, but clears no fault.",
)
@options.server
@options.node
@options.strict
@options.as_json
def bench(
    level: str,
    only: tuple[str, ...],
    retest: bool,
    send: bool,
    strict: bool,
    as_json: bool,
    **flags: object,
) -> int:
    """Measure this node's GPUs, links and memory.

    It also looks for silent data corruption. It needs PyTorch: in this Python, or in the one that
    PREFLIGHT_BENCH_PYTHON names. Exits 1 if a benchmark failed.
    """
    settings = load_settings(bench_only=",".join(only) or None, **flags)
    if send and not settings.token_source:
        raise PreflightError("--send needs a token; set PREFLIGHT_TOKEN to a tester's")
    # What is sent can block the node, so it must be judged by the profile that the agent uses.
    profile = fetch_profile(settings) if send else load_node_profile(settings)
    inspector = Inspector(None, profile, settings.node)
    # A sustained run accepts a whole node, so there a GPU that PyTorch cannot see is an error.
    allocated_only = level == QUICK.name and "SLURM_JOB_ID" in os.environ
    request = BenchRequest(LEVELS[level], settings.bench_only, allocated_only, retest)
    cancel = Event()
    # Ctrl-C ends the run, but what it has measured is still printed.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        with _showing_progress() as progress:
            report = benchmark_node(inspector, settings, request, cancel, progress)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    code = print_report(report, strict, as_json, _show_benchmarks)
    if cancel.is_set():
        return INTERRUPTED
    if send and not why_nothing_was_measured(report):  # a missing PyTorch is not the node's fault
        _send(report, settings)
    return code


def _send(report: Report, settings: Settings) -> None:
    from preflight_agent.reporting.client import Client  # slow to load

    tested = {finding.component for finding in report.findings if finding.status is Status.PASS}
    gpus = sum(gpu.pci in tested for gpu in report.inventory.gpus) if report.inventory else 0
    if len(os.sched_getaffinity(0)) < gpus:
        report = report.with_changes(measurements=[])
        log(f"no speed is sent, since {gpus} GPUs need {gpus} CPUs")
    try:
        with closing(Client.of(settings)) as client:
            client.send(report)
    except PreflightError as error:
        raise PreflightError(f"the run was not stored: {error}") from error
    log(f"stored as report {report.id} of {report.node}")


@contextmanager
def _showing_progress() -> Iterator[Callable[[str, float], None]]:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description:13}"), BarColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = display.add_task("checking", total=1)

    with display if console.is_terminal else nullcontext():
        yield lambda name, share: display.update(task, description=name, completed=share)


def _show_benchmarks(report: Report) -> None:
    measured = {f"bench.{result.metric.partition('.')[0]}" for result in report.measurements}
    parts = Counter(finding.check for finding in report.findings)
    show_report(report, unfolded={check for check in measured if parts[check] <= MAX_ROWS})
    _show_sweeps(report)


def _show_sweeps(report: Report) -> None:
    sweeps: dict[str, dict[int, str]] = defaultdict(dict)
    for result in report.measurements:
        if result.metric.endswith(".busbw"):
            # Chunks for six ranks make a size a few bytes short of the others' in its row.
            size = 2 ** (int(result.params["bytes"]) - 1).bit_length()
            sweeps[result.metric][size] = f"{format_number(median(result.samples))} {result.unit}"
    rows = (
        (format_size(size), *(sweep.get(size, "") for sweep in sweeps.values()))
        for size in sorted({size for sweep in sweeps.values() for size in sweep})
    )
    say_table("SIZE", *map(str.upper, sweeps), rows=rows)
