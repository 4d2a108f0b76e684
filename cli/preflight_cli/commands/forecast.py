"""`preflight forecast`: predicts a job's all-reduce time and failure rate on some nodes."""

import click
from rich.text import Text

from preflight.model.questions import forecast as wording
from preflight.model.questions.forecast import Forecast, ForecastQuestion, parse_allreduce_size
from preflight.model.units import format_count, format_size
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.answers import describe_evidence, show_reliability
from preflight_cli.views.console import STYLES, print_answer, say, say_section, say_table

HELP_SECTION = "ask", 60


@click.command()
@options.nodes
@click.option(
    "--size",
    default="1GiB",
    show_default=True,
    metavar="SIZE",
    help="The size of the job's all-reduce.",
)
@options.checkpoint
@options.server
@options.as_json
def forecast(size: str, server: str | None, as_json: bool, **fields: object) -> None:
    """Forecast a job's all-reduce time and failures on these nodes.

    LIST is a host list, such as 'n[001-064]'.
    """
    question = question_from(ForecastQuestion, bytes=parse_allreduce_size(size), **fields)
    with connect(server) as client:
        answer = ask(client, Forecast, "forecast", question)
    print_answer(answer, as_json, _show_forecast)


def _show_forecast(forecast: Forecast) -> None:
    if notes := forecast.health_notes:
        say(Text("\n".join([*notes, ""]), STYLES["warn"]))
    nodes = format_count(forecast.node_count, "node")
    subject = f"An all-reduce of {format_size(forecast.bytes)} on {nodes}"
    if speed := forecast.allreduce:
        duration = wording.format_precise_duration(speed.seconds)
        say_section(f"{subject} takes {duration}", wording.allreduce_detail(speed))
        for caution in speed.cautions:
            say(Text(f"  {caution}", STYLES["warn"]))
    else:
        say_section(f"{subject} cannot be forecast")
    rows = []
    for member in forecast.slowest:
        part = f"{member.node} {member.component}".removesuffix(" node")
        rows.append((member.work, member.cost, part, wording.slowest_part_detail(member)))
    say_table("WORK", "LONGER BY", "SLOWEST PART", "MEASURED", rows=rows)
    say("")
    show_reliability(forecast.reliability)
    say(f"\n{describe_evidence(forecast.basis)}")
