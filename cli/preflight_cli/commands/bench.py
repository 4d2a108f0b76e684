"""The benchmarks of the machine that this runs on."""

import signal
from threading import Event

import click

from preflight.benchmarks import BENCHMARKS, LEVELS
from preflight.inspection import Inspector
from preflight.profile.loading import own_profile
from preflight.settings import load_settings
from preflight_cli.commands import options
from preflight_cli.commands.outcome import conclude

INTERRUPTED = 128 + signal.SIGINT


@click.command()
@click.option(
    "--level",
    type=click.Choice(list(LEVELS)),
    default="quick",
    help="Meant to take a minute on eight GPUs, or ten for acceptance.  [default: quick]",
)
@click.option(
    "--only",
    metavar="NAME,...",
    multiple=True,
    help=f"Run only these: {', '.join(BENCHMARKS)}.",
)
@click.option(
    "--engine",
    type=click.Choice(["torch", "rccl-tests"]),
    help="For collectives.  [default: rccl-tests where installed]",
)
@click.option("--timeout", type=float, metavar="S", help="Seconds for it all.  [default: 900]")
@options.node
@options.strict
@options.as_json
def bench(
    level: str,
    only: tuple[str, ...],
    engine: str | None,
    timeout: float | None,
    node: str | None,
    strict: bool,
    as_json: bool,
) -> int:
    """Measure this node's GPUs, links and memory.

    It also looks for silent corruption. It needs PyTorch: in this Python, or in the one that
    PREFLIGHT_BENCH_PYTHON names. Exits 1 if a benchmark failed.
    """
    from preflight.bench.plan import Request
    from preflight.bench.suite import bench_node
    from preflight_cli.views.bench import show_benchmarks, showing_progress

    settings = load_settings(
        bench_only=",".join(only) or None, bench_engine=engine, bench_timeout=timeout, node=node
    )
    inspector = Inspector(None, own_profile(settings), settings.node)
    request, cancel = Request(LEVELS[level], settings.bench_only), Event()
    # Ctrl-C ends the run, but what it has measured is still printed.
    usual = signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        with showing_progress() as progress:
            report = bench_node(inspector, settings, request, cancel, progress)
    finally:
        signal.signal(signal.SIGINT, usual)
    code = conclude(report, strict, as_json, show_benchmarks)
    return INTERRUPTED if cancel.is_set() else code
