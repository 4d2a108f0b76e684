"""`preflight job`: finds the nodes that may be slowing a job."""

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import groupby

import click
from rich.text import Text

from preflight.model.api import DrainPage, NodePage
from preflight.model.errors import PreflightError
from preflight.model.placement import avoid_nodes
from preflight.model.questions.slow_job import (
    JOB_ID,
    CongestionRates,
    Diagnosis,
    JobQuestion,
    JobRun,
    RailCongestion,
)
from preflight.model.units import format_age, format_count
from preflight.scheduler.factory import batch_scheduler_for
from preflight.scheduler.protocol import SchedulerError
from preflight_agent.reporting.client import Client, NotFoundError
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.settings import load_settings
from preflight_cli.views.answers import describe_evidence
from preflight_cli.views.console import print_answer, say, say_table

HELP_SECTION = "ask", 50

TIMEOUT_SECONDS = 120

SHOWN_SUSPECTS = 20


class PointInTime(click.ParamType):  # type: ignore[type-arg]  # generic only in newer releases
    """A point in time: a length of time before now, or a date and time as Slurm prints them."""

    name = "when"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime:
        """Parse the value, and return it in UTC."""
        with suppress(click.BadParameter, OverflowError):
            seconds = options.SPAN.convert(value, param, ctx)
            return datetime.now(timezone.utc) - timedelta(seconds=seconds)
        try:
            time = datetime.fromisoformat(re.sub("( UTC|Z)$", "+00:00", value))
            return time.astimezone(timezone.utc)
        except (ValueError, OverflowError):
            self.fail(f"'{value}' is not a time; write it like 4h or 2026-01-05T10:00", param, ctx)


@click.command()
@click.argument("job_id", metavar="ID")
@click.option("--nodes", metavar="LIST", help="The job's nodes, if the prolog did not report them.")
@click.option(
    "--start",
    type=PointInTime(),
    help="When the job began, like 4h (ago) or 2026-01-05T10:00 (local time).",
)
@click.option("--end", type=PointInTime(), help="Ignore reports after this time.")
@click.option(
    "--run",
    type=click.IntRange(min=1),
    metavar="N",
    help="Which run of a requeued job.  [default: the last]",
)
@click.option("--slurm", is_flag=True, help="Take the job's nodes and times from Slurm.")
@options.server
@options.as_json
def job(job_id: str, slurm: bool, server: str | None, as_json: bool, **fields: object) -> int:
    """Find the nodes that may be slowing job ID. Exits 1 if there are any.

    It reads stored reports, and does not disturb the job. Slurm is asked about a job that the
    server has no record of, and about ids like 123_4 and 123+1.
    """
    if not re.fullmatch(JOB_ID, job_id):
        raise click.UsageError(f"{job_id!r} is not a job's id, like 123, 123_4 or 123+1")
    question = question_from(JobQuestion, **fields)
    if slurm and question.run:
        raise click.UsageError("Slurm knows only the last run, so give --run or --slurm")
    with connect(server) as client:
        on_kubernetes = _is_on_kubernetes(client)

        def diagnose(number: str, question: JobQuestion) -> Diagnosis:
            path = f"jobs/{number}/diagnosis"
            return ask(client, Diagnosis, path, question, timeout=TIMEOUT_SECONDS)

        try:
            diagnosis = None if slurm else diagnose(job_id, question)
        except NotFoundError:
            if on_kubernetes:  # there is no Slurm to ask
                raise
            diagnosis = None
        if diagnosis is None:
            is_live = slurm or not _is_simulated(client)
            diagnosis = diagnose(*_complete_from_slurm(job_id, question, is_live))
    print_answer(diagnosis, as_json, partial(_show_diagnosis, on_kubernetes=on_kubernetes))
    if not (diagnosis.stands_out or diagnosis.has_reports_from_job):
        raise PreflightError(f"the server has no reports from the time when job {job_id} ran")
    return int(diagnosis.stands_out)


def _is_on_kubernetes(client: Client) -> bool:
    return client.ask(DrainPage, "GET", "drains", params={"limit": 1}).scheduler == "kubernetes"


def _is_simulated(client: Client) -> bool:
    sample = client.ask(NodePage, "GET", "nodes", params={"limit": 1})
    return any(node.simulated for node in sample.nodes)


def _complete_from_slurm(
    job_id: str, question: JobQuestion, is_live: bool
) -> tuple[str, JobQuestion]:
    """Return the job's id and the question, with the nodes and times that Slurm has for the job."""
    try:
        found = batch_scheduler_for(load_settings(), is_live=is_live).find_job(job_id)
    except SchedulerError as error:
        raise PreflightError(
            f"cannot tell where and when job {job_id} ran ({error}); give --nodes and --start"
        ) from error
    if question.run:  # an earlier run, which Slurm no longer knows
        return found.id, question
    known = {k: getattr(question, k) or getattr(found, k) for k in ("nodes", "start", "end")}
    return found.id, question.model_copy(update=known)


def _show_diagnosis(diagnosis: Diagnosis, on_kubernetes: bool) -> None:
    say(_heading(diagnosis.job))
    say(Text(diagnosis.summary, "bold"))
    suspects, rows = diagnosis.suspects[:SHOWN_SUSPECTS], []
    for suspect in suspects:
        lead = suspect.node, "yes" if suspect.excluded else "no"
        for sign in suspect.signs:
            rows.append((*lead, sign.label, sign.message))
            lead = "", ""
    say_table("NODE", "EXCLUDE", "KIND", "EVIDENCE", rows=rows)
    if more := diagnosis.suspect_count - len(suspects):
        say(f"and {format_count(more, 'more node')}")
    for shared in diagnosis.shared:
        say(f"\nMost nodes: {shared.nodes}. {shared.label}: {shared.message}")
    if diagnosis.switch_note:
        say(f"\n{diagnosis.switch_note}")
    if diagnosis.congestion:
        _show_congestion(diagnosis)
    if diagnosis.exclude:
        say(f"\n{avoid_nodes(diagnosis.exclude, on_kubernetes)}")
    say(f"\n{describe_evidence(diagnosis.basis)}")


def _show_congestion(diagnosis: Diagnosis) -> None:
    def cells(rates: CongestionRates | None) -> tuple[str, str]:
        if rates is None:
            return "not read", ""
        node = f" ({rates.worst_node})" if rates.worst else ""
        return f"{rates.median:,.0f}", f"{rates.worst:,.0f}{node}"

    def worst(row: RailCongestion) -> float:
        return row.job.worst if row.job else 0

    # Forty rows would scroll the diagnosis away.
    by_counter = groupby(diagnosis.congestion, lambda row: row.counter)
    shown = [max(rails, key=worst) for _, rails in by_counter]
    simulated = "Simulated congestion" if diagnosis.basis.simulated else "Congestion"
    say(f"\n{simulated} per minute, on each counter's busiest rail; --json has every rail.")
    say("It is normal under load, and excludes no node.")
    rows = ((r.label, r.rail, *cells(r.job), *cells(r.others)) for r in shown)
    say_table("COUNTER", "RAIL", "JOB'S MEDIAN", "WORST", "OTHERS' MEDIAN", "WORST", rows=rows)
    for row in diagnosis.congestion:
        if row.outliers:
            say(f"\n{row.rail} of {row.outliers} has far more {row.label} than the job's others.")


def _heading(job: JobRun) -> str:
    details = ", ".join(filter(None, (job.name, job.user)))
    about = f" ({details})" if details else ""
    ending = f"ended {format_age(job.end)}" if job.end else "no end reported"
    heading = f"Job {job.id}{about} on {job.nodes}"
    runs = f" This is run {job.run} of {job.runs}; --run picks another." if job.runs > 1 else ""
    return f"{heading}: started {format_age(job.start)}, {ending}.{runs}"
