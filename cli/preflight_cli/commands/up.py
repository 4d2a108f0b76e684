"""`preflight up`: runs a server, an agent and the dashboard in one process."""

import threading
from contextlib import closing, suppress

import click
from pydantic import SecretStr

from preflight.checks.profile_loading import load_profile
from preflight.checks.runner import Inspector
from preflight.model.benchmarks import BENCHMARKS, BenchmarkSpec
from preflight.model.settings import Settings
from preflight_agent.loop.agent import Agent
from preflight_agent.reporting.backend import ServerBackend
from preflight_agent.reporting.client import Client
from preflight_cli import options
from preflight_cli.local_server import listen_locally, program, serving_locally, show_links
from preflight_cli.settings import load_settings
from preflight_cli.views.console import say, working
from preflight_cli.views.report import show_findings, show_report
from preflight_server.ingest.server_context import Fleet
from preflight_server.store.database import open_database

HELP_SECTION = "try", 10

OBSERVE_ONLY = {
    "mode": "observe",
    "enforce": [],
    "enforce_nodes": frozenset(),
    "slurm": False,
    "kubernetes": False,
    "repair": [],
    "webhook": None,
}


@click.command()
@options.port
@options.no_bench
def up(port: int | None, no_bench: bool) -> None:
    """Run a server, an agent and the dashboard on this machine.

    It checks this machine and measures one all-reduce, or on a single GPU one matrix product. It
    listens on 127.0.0.1, keeps a database of its own in the state folder, and drains nothing.
    """
    with suppress(KeyboardInterrupt):
        settings = load_settings(port=port, bench=False if no_bench else None)
        _run_everything(settings, may_move=port is None)


def _run_everything(settings: Settings, may_move: bool) -> None:
    """Run until interrupted."""
    inspector = Inspector(None, load_profile(settings.profile), settings.node, settings.scripts)
    benchmark = choose_benchmark(inspector)
    only_that = {"bench_only": [benchmark.name], "bench_engine": "torch"}
    # Its own database and no hook socket, so that trying it out cannot affect a real installation.
    with (
        listen_locally(settings.port, may_move) as listener,
        open_database(f"sqlite:///{settings.state_dir / 'up.db'}") as database,
    ):
        fleet = Fleet(database, settings.model_copy(update=OBSERVE_ONLY))
        with (
            serving_locally(fleet, listener) as (address, token),
            closing(Client(address, SecretStr(token))) as client,
        ):
            backend = ServerBackend(settings, client)
            agent = Agent(settings.model_copy(update=only_that), inspector, backend)
            show_report(agent.check_and_report())
            if settings.bench:
                _first_benchmark(agent, benchmark)
            show_links(address, token)
            say(f"From another shell:   {program()} status --server {address}")
            say("Press Ctrl-C to stop.")
            agent.run(threading.Event())


def choose_benchmark(inspector: Inspector) -> BenchmarkSpec:
    """Return the one benchmark to run. An all-reduce needs two GPUs, or none."""
    inventory = inspector.inspect({"gpu"}).inventory
    return BENCHMARKS["gemm" if inventory and len(inventory.gpus) == 1 else "allreduce"]


def _first_benchmark(agent: Agent, benchmark: BenchmarkSpec) -> None:
    say("")
    if reason := agent.why_busy():
        say(f"Not running {benchmark.name} while the node may be in use: {reason}")
        return
    with working(f"Running {benchmark.name}"):
        report = agent.benchmarker.run_now()
    # The first table has already shown the checks that were read again under load.
    show_findings([f for f in report.findings if f.check == benchmark.check or f.status.is_problem])
