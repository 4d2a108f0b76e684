"""`preflight fabric`: tests the network between nodes. It runs once on each of them.

Most of its imports wait until they are needed, since a spare task exits at once, and only the first
node prints or stores the result.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from preflight.model.base_record import MAX_TEXT, clip
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_cli import options
from preflight_cli.node_profile import fetch_profile
from preflight_cli.settings import load_settings
from preflight_cli.views.progress import log

if TYPE_CHECKING:
    from preflight.fabric.dispatch import Dispatcher
    from preflight.fabric.leader import RunTests
    from preflight.fabric.startup import FabricRequest, RankInfo
    from preflight.model.fabric import FabricRun
    from preflight.model.profile import Profile
    from preflight.scheduler.topology import Switches

HELP_SECTION = "local", 60
STORE_TIMEOUT_SECONDS = 60  # the server analyses a run before it answers
SWITCHES_TIMEOUT_SECONDS = 10

_FABRIC_OPTIONS = (
    click.option(
        "--rails",
        metavar="A,B",
        help="The RDMA devices or network interfaces to test.  [default: the RDMA rails; without "
        "GPUs, the interface that reaches the first node]",
    ),
    click.option(
        "--size",
        metavar="SIZE",
        help="The size of each all-reduce.  [default: 256MiB; without GPUs, 4MiB]",
    ),
    click.option(
        "--rounds",
        type=int,
        metavar="N",
        help="The most rounds to run. It stops once the result is clear.  [default: 6]",
    ),
    click.option(
        "--timeout",
        type=float,
        metavar="S",
        help="Seconds to wait for each step, and for a late node.  [default: 60]",
    ),
    click.option(
        "--topology",
        type=options.PATH,
        metavar="FILE",
        help="Read the switches from this topology.conf or topology.yaml.  [default: Slurm's, "
        "or else the server's]",
    ),
    click.option(
        "--oversubscription",
        type=float,
        metavar="RATIO",
        help="How many times slower traffic between leaf switches is by design.  [default: 1]",
    ),
)


def fabric_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the flags that `parse_request` takes."""
    for option in reversed(_FABRIC_OPTIONS):
        command = option(command)
    return command


@click.command()
@fabric_options
@options.node
@options.server
@options.as_json
def fabric(node: str | None, server: str | None, as_json: bool, **flags: Any) -> int:
    """Find the slow or broken NIC, node or switch.

    It times all-reduces between pairs of nodes, with PyTorch. Run it once on each node:
    `srun preflight fabric`, in an Indexed Job, a JobSet or a TrainJob, or with RANK, WORLD_SIZE,
    MASTER_ADDR and MASTER_PORT set. Exits 1 for a faulty part or an untested node. With a tester's
    token, the run is stored.
    """
    from preflight.fabric.startup import parse_request, read_rank_info

    settings = load_settings(node=node, server=server)
    request = parse_request(**flags)
    if not (rank_info := read_rank_info(os.environ, settings.node)):
        return 0
    from preflight.fabric.messages import Finish

    def run_tests(dispatcher: "Dispatcher") -> Finish:
        from preflight.fabric.rounds import run_fabric_test
        from preflight_cli.views.console import print_answer
        from preflight_cli.views.fabric import show_verdict, summarise_verdict

        run, verdict = run_fabric_test(dispatcher, request, settings.min_loss_pct)
        print_answer(verdict, as_json, partial(show_verdict, is_pod=rank_info.is_pod))
        if dispatcher.record.is_storable:
            _store(run, settings, is_requested=bool(server))
        summary = clip(summarise_verdict(verdict), MAX_TEXT)
        return Finish(exit_code=0 if verdict.is_clean else 1, summary=summary)

    return take_part(rank_info, request, settings, run_tests)


def take_part(
    rank_info: "RankInfo", request: "FabricRequest", settings: Settings, run_tests: "RunTests"
) -> int:
    """Take part in a run with what the server knows, if there is one. Return the exit code."""
    from preflight.fabric.node_session import join_run
    from preflight.scheduler.factory import batch_scheduler_for

    def find_switches(nodes: Sequence[str]) -> tuple["Switches", list[str]]:
        if request.topology or rank_info.job or not settings.token_source:
            return batch_scheduler_for(settings).find_switches(nodes, request.topology)
        return fetch_switches(settings, nodes)

    profile = load_profile(settings)
    return join_run(rank_info, request, settings, profile, log, find_switches, run_tests)


def fetch_switches(settings: Settings, nodes: Sequence[str]) -> tuple["Switches", list[str]]:
    """Ask the server for the switches above these nodes. A failure is only a note."""
    from preflight.model.questions.topology import Topology, TopologyQuestion
    from preflight.scheduler.topology import look_up_switches
    from preflight_agent.reporting.client import Client

    body = TopologyQuestion(nodes=list(nodes)).model_dump_json()
    try:
        with closing(Client.of(settings)) as client:
            known = client.ask(
                Topology, "POST", "topology", content=body, timeout=SWITCHES_TIMEOUT_SECONDS
            ).switches
    except PreflightError as error:
        return {}, [f"The switches are unknown, so none can be named: {error}"]
    return look_up_switches(nodes, known, "The server") if known else ({}, [])


def load_profile(settings: Settings) -> "Profile":
    """Return the node's profile, or an empty one if the server that has it does not answer."""
    from preflight.checks.profile_loading import load_node_profile

    try:
        return fetch_profile(settings)
    except PreflightError as error:
        own = load_node_profile(settings)  # a mistake in the node's own file is still an error
        log(f"continuing without a profile: {error}")
        return own


def _store(run: "FabricRun", settings: Settings, is_requested: bool) -> None:
    """Send the run to the server, if there is a token. A failure is printed, and ends nothing."""
    if not settings.token_source:
        if is_requested:
            log("the run was not stored: set PREFLIGHT_TOKEN to a tester's token")
        return
    from preflight.model.api import FabricReceipt
    from preflight_agent.reporting.client import Client

    try:
        with closing(Client.of(settings)) as client:
            receipt = client.ask(
                FabricReceipt,
                "POST",
                "fabric-runs",
                content=run.to_json(),
                timeout=STORE_TIMEOUT_SECONDS,
            )
    except PreflightError as error:
        log(f"the run was not stored: {error}")
    else:
        blocked = f", which blocks {clip(receipt.blocked, 2000)}" if receipt.blocked else ""
        log(f"stored as run {receipt.id}{blocked}")
