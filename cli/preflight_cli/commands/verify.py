"""`preflight verify`: tests a job's own allocation. It runs once on each node, as `fabric` does."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from preflight.model.base_record import MAX_TEXT, clip
from preflight_cli import options
from preflight_cli.commands.fabric import fabric_options, take_part
from preflight_cli.settings import load_settings
from preflight_cli.views.progress import log

if TYPE_CHECKING:
    from preflight.fabric.dispatch import Dispatcher

HELP_SECTION = "local", 65


@click.command()
@fabric_options
@options.node
@options.as_json
def verify(node: str | None, as_json: bool, **flags: Any) -> int:
    """Test a job's nodes before it starts, and name those to exclude.

    Put `srun preflight verify` at the top of the job's script, or on Kubernetes run it in an init
    container. It checks and benchmarks each node, compares them, and tests the fabric. It needs
    PyTorch, but no root and no server. Exits 1 if the job would crash or crawl.
    """
    from preflight.fabric.startup import parse_request, read_rank_info

    settings = load_settings(node=node)
    request = parse_request(**flags)
    if not (rank_info := read_rank_info(os.environ, settings.node, may_be_alone=True)):
        return 0
    from preflight.fabric.messages import Finish

    def run_tests(dispatcher: "Dispatcher") -> Finish:
        from preflight.fabric.verify import verify_allocation
        from preflight_cli.views.console import print_answer
        from preflight_cli.views.verify import show_verification, summarise_verification

        verification = verify_allocation(dispatcher, request, settings)
        if verification.unknown:
            log(f"NOT FULLY VERIFIED: some tests gave no result on {verification.unknown}")
        print_answer(verification, as_json, partial(show_verification, is_pod=rank_info.is_pod))
        return Finish(
            exit_code=0 if verification.fit else 1 if verification.has_fault else 2,
            summary=clip(summarise_verification(verification), MAX_TEXT),
        )

    return take_part(rank_info, request, settings, run_tests)
