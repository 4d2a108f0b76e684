"""`preflight sweep`: benchmarks nodes through the scheduler's queue, with no drain."""

from contextlib import closing

import click

from preflight.model import hostlist
from preflight.model.api import NodeCheckup, NodePage, NodeSummary
from preflight.model.base_record import Record
from preflight.model.errors import PreflightError
from preflight.scheduler.factory import batch_scheduler_for, queue_for
from preflight.scheduler.protocol import SchedulerError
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
    """Queue a short Slurm job that benchmarks each node that is due. Run it from cron.

    LIST limits it to those nodes. It needs a tester's token, and a Slurm operator's rights to put
    the jobs first.
    """
    settings = load_settings(server=server)
    queue = queue_for(settings, job_environment() | server_variables(settings))
    with closing(Client.of(settings)) as client:
        due = _fetch_due(client, ",".join(nodes))
    queue.check_preempts_nothing()
    in_scheduler, queued = batch_scheduler_for(settings).nodes(), queue.nodes_with_job(JOB_NAME)
    usable = {node.name for node in in_scheduler.values() if queue.can_run_on(node)} - queued
    submitted, deferred, errors = list[str](), list[str](), dict[str, str]()
    for node in (node for node in due if node.name in usable):
        if len(queued) + len(submitted) >= max_jobs:
            deferred.append(node.name)
            continue
        try:
            queue.submit(JOB_NAME, in_scheduler[node.name], _bench_command(node), JOB_MINUTES)
            submitted.append(node.name)
        except SchedulerError as error:  # one node's job must not stop every sweep
            if error.is_unavailable:
                raise
            errors[node.name] = str(error)
    answer = Sweep(
        submitted=hostlist.fold(submitted),
        queued=hostlist.fold(queued),
        deferred=hostlist.fold(deferred),
    )
    print_answer(answer, as_json, _show_sweep)
    if errors:
        first = min(errors)
        raise PreflightError(f"no job for {hostlist.fold(errors)}; for {first}, {errors[first]}")


def _fetch_due(client: Client, names: str) -> list[NodeSummary]:
    """Return the nodes to benchmark, least recently measured first. `names` may limit them."""
    nodes = client.get_all_pages(NodePage, "nodes", "nodes").nodes
    if names:
        matched = match_names(client, names)
        if matched.unknown:
            raise PreflightError(f"no such node: {hostlist.fold(matched.unknown)}")
        chosen = set(matched.nodes)
        nodes = [node for node in nodes if node.name in chosen]
    # A tester's run could do nothing for a blocked node.
    nodes = [node for node in nodes if node.last_report and node.state != "blocked"]
    due = [node for node in nodes if node.benchmark_due or _needs_retest(node)]
    if due and client.ask(NodeCheckup, "GET", f"nodes/{due[0].name}/standing").role == "reader":
        raise PreflightError("the jobs could not store results; set PREFLIGHT_TOKEN to a tester's")
    return sorted(due, key=lambda n: n.last_benchmark.timestamp() if n.last_benchmark else 0)


def _needs_retest(node: NodeSummary) -> bool:
    return any(problem.wants_retest for problem in node.problems)


def _bench_command(node: NodeSummary) -> list[str]:
    timeout = 60 * (JOB_MINUTES - 1)  # so that a hang costs only the benchmark that hung
    flags = ["--send", f"--node={node.name}", f"--timeout={timeout}"]
    return [preflight_command(), "bench", *flags, *(["--retest"] if _needs_retest(node) else [])]


def _show_sweep(answer: Sweep) -> None:
    say(f"Submitted a job for {answer.submitted or 'no node'}.")
    if answer.queued:
        say(f"Already in the queue: {answer.queued}")
    if answer.deferred:
        say(f"Left for the next sweep, because of --max-jobs: {answer.deferred}")
