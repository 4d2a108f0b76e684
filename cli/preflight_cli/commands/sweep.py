"""`preflight sweep`: benchmarks nodes through the scheduler's queue, with no drain."""

from contextlib import closing

import click

from preflight.model import hostlist
from preflight.model.api import NodeCheckup, NodePage, NodeSummary
from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.scheduler.factory import queue_for, scheduler_for
from preflight_agent.reporting.client import Client
from preflight_cli import options
from preflight_cli.client import match_names
from preflight_cli.job_environment import job_environment, preflight_command, server_variables
from preflight_cli.settings import load_settings
from preflight_cli.views.console import print_answer, say

HELP_SECTION = "manage", 50

JOB_NAME = "preflight-sweep"
JOB_MINUTES = 10


class Sweep(Record):
    """What became of the nodes that need a benchmark, as host lists."""

    submitted: str
    queued: str  # they had a job already
    deferred: str  # the limit on jobs was reached


@click.command()
@click.argument("nodes", metavar="[LIST]", nargs=-1)
@click.option(
    "--max-jobs",
    type=click.IntRange(min=1),
    default=400,
    show_default=True,
    metavar="N",
    help="The most sweep jobs to have in the queue.",
)
@options.server
@options.as_json
def sweep(nodes: tuple[str, ...], max_jobs: int, server: str | None, as_json: bool) -> None:
    """Queue a short job that benchmarks each node that is due. Run it from cron.

    LIST limits it to those nodes. It needs a tester's token, and a Slurm operator's rights to put
    the jobs first.
    """
    settings = load_settings(server=server)
    queue = queue_for(settings, job_environment() | server_variables(settings))
    with closing(Client.of(settings)) as client:
        due = list(filter(_is_due, client.get_all_pages(NodePage, "nodes", "nodes").nodes))
        if nodes:
            matched = match_names(client, ",".join(nodes))
            if matched.unknown:
                raise PreflightError(f"no such node: {hostlist.fold(matched.unknown)}")
            due = [node for node in due if node.name in set(matched.nodes)]
        if due:
            _require_tester(client, due[0].name)
    queue.check_preempts_nothing()
    in_scheduler, queued = scheduler_for(settings).nodes(), queue.nodes_with_job(JOB_NAME)
    due.sort(key=lambda node: node.last_benchmark.timestamp() if node.last_benchmark else 0)
    wanted = [
        node
        for summary in due
        if (node := in_scheduler.get(summary.name))
        and node.partitions
        and not (node.is_out_of_service or node.name in queued)
    ]
    room = max(max_jobs - len(queued), 0)
    for node in wanted[:room]:
        command = [preflight_command(), "bench", "--send", "--node", node.name]
        command += ["--timeout", str(60 * (JOB_MINUTES - 1))]  # so that a hang is reported
        queue.submit(JOB_NAME, node, command, JOB_MINUTES)
    answer = Sweep(
        submitted=hostlist.fold(node.name for node in wanted[:room]),
        queued=hostlist.fold(queued),
        deferred=hostlist.fold(node.name for node in wanted[room:]),
    )
    print_answer(answer, as_json, _show_sweep)


def _is_due(node: NodeSummary) -> bool:
    """Return whether to benchmark a node. A tester's run could do nothing for a blocked one."""
    was_slow_once = any(problem.wants_retest for problem in node.problems)
    is_candidate = node.last_report is not None and node.state != "blocked"
    return is_candidate and (node.benchmark_due or was_slow_once)


def _require_tester(client: Client, name: str) -> None:
    """Refuse a token that could not store the results, before any node's time is spent."""
    if client.ask(NodeCheckup, "GET", f"nodes/{name}/standing").role == "reader":
        raise PreflightError("the jobs could not store results; set PREFLIGHT_TOKEN to a tester's")


def _show_sweep(answer: Sweep) -> None:
    say(f"Submitted a job for {answer.submitted or 'no node'}.")
    if answer.queued:
        say(f"Already in the queue: {answer.queued}")
    if answer.deferred:
        say(f"Left for the next sweep, because of --max-jobs: {answer.deferred}")
