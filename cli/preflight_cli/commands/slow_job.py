"""Why is my job slow?"""

import re
from contextlib import closing, suppress
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

import click

from preflight.errors import PreflightError
from preflight.settings import load_settings
from preflight_cli.commands import options
from preflight_cli.commands.fleet import connect

if TYPE_CHECKING:
    from preflight.questions.slow_job import JobQuestion
    from preflight_agent.client import Client

TIMEOUT_SECONDS = 120


class Moment(click.ParamType):  # type: ignore[type-arg]  # generic only in newer releases
    """So long ago, or a date and time as Slurm prints them."""

    name = "when"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime:
        with suppress(click.BadParameter, OverflowError):
            seconds = options.SPAN.convert(value, param, ctx)
            return datetime.now(timezone.utc) - timedelta(seconds=seconds)
        try:
            return datetime.fromisoformat(value.replace("Z", "+00:00")).astimezone(timezone.utc)
        except (ValueError, OverflowError):
            self.fail(f"'{value}' is not a time; write it like 4h or 2026-01-05T10:00", param, ctx)


@click.command()
@click.argument("job_id", metavar="ID")
@click.option("--nodes", metavar="LIST", help="The job's nodes, if the hooks did not tell.")
@click.option("--start", type=Moment(), help="Like 4h (ago), or 2026-01-05T10:00 (local time).")
@click.option("--end", type=Moment(), help="Leave out what came later.")
@click.option(
    "--run", type=click.IntRange(min=1), metavar="N", help="Of a requeued job.  [default: the last]"
)
@click.option("--slurm", is_flag=True, help="Ask Slurm for its nodes and times, not the hooks.")
@options.server
@options.as_json
def job(
    job_id: str,
    nodes: str | None,
    start: datetime | None,
    end: datetime | None,
    run: int | None,
    slurm: bool,
    server: str | None,
    as_json: bool,
) -> int:
    """Say which nodes may be slowing job ID. Exits 1 if anything stands out.

    It reads stored reports, and does not disturb the job. Slurm is asked about a job that the
    server has not heard of, and about ids like 123_4 and 123+1.
    """
    from preflight.questions.slow_job import JOB_ID, Diagnosis, JobQuestion
    from preflight_agent.client import NotFoundError
    from preflight_cli.views.slow_job import show_diagnosis

    if not re.fullmatch(JOB_ID, job_id):
        raise click.UsageError(f"{job_id!r} is not a job's id, like 123, 123_4 or 123+1")
    if slurm and run:
        raise click.UsageError("Slurm knows only the last run, so give --run or --slurm")
    question = JobQuestion(nodes=nodes, start=start, end=end, run=run)
    with closing(connect(server)) as client:

        def ask(number: str, question: JobQuestion) -> Diagnosis:
            path, body = f"jobs/{number}/diagnosis", question.model_dump_json()
            return client.ask(Diagnosis, "POST", path, content=body, timeout=TIMEOUT_SECONDS)

        try:
            diagnosis = None if slurm else ask(job_id, question)
        except NotFoundError:
            diagnosis = None
        if diagnosis is None:
            diagnosis = ask(*_by_slurm(job_id, question, slurm or not _is_simulated(client)))
    if as_json:
        click.echo(diagnosis.model_dump_json(indent=2))
    else:
        show_diagnosis(diagnosis)
    if not (diagnosis.stands_out or diagnosis.is_informed):
        raise PreflightError(f"no report from during job {job_id} is on record")
    return int(diagnosis.stands_out)


def _is_simulated(client: "Client") -> bool:
    from preflight.api import NodePage

    sample = client.ask(NodePage, "GET", "nodes", params={"limit": 1})
    return any(node.simulated for node in sample.nodes)


def _by_slurm(job_id: str, asked: "JobQuestion", is_live: bool) -> tuple[str, "JobQuestion"]:
    from preflight.scheduler.factory import scheduler_for
    from preflight.scheduler.protocol import SchedulerError

    try:
        found = scheduler_for(load_settings(), is_live=is_live).find_job(job_id)
    except SchedulerError as error:
        raise PreflightError(
            f"cannot tell where and when job {job_id} ran ({error}); give --nodes and --start"
        ) from error
    if asked.run:  # an earlier one, of which only the hooks know
        return found.id, asked
    told = {key: getattr(asked, key) or getattr(found, key) for key in ("nodes", "start", "end")}
    return found.id, asked.model_copy(update=told)
