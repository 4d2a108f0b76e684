"""`preflight project`: says whether a model fits on some GPUs, and how fast it will train."""

from collections.abc import Callable
from pathlib import Path
from typing import get_args

import click
from rich.text import Text

from preflight.analysis.projection import answer
from preflight.analysis.projection.cluster import cluster_from_data_sheet, cluster_from_reports
from preflight.importers.files import format_path, read_reports
from preflight.model.errors import PreflightError
from preflight.model.questions import projection as wording
from preflight.model.questions.common import build_basis
from preflight.model.questions.forecast import format_precise_duration
from preflight.model.questions.projection import (
    MAX_CONFIG_BYTES,
    Precision,
    Projection,
    ProjectionQuestion,
    Recompute,
    Shard,
    parse_config,
)
from preflight.model.text_decoding import decode
from preflight_cli import options
from preflight_cli.client import ask, connect, question_from
from preflight_cli.views.answers import describe_evidence, show_reliability
from preflight_cli.views.console import STYLES, print_answer, say, say_section, say_table

HELP_SECTION = "ask", 65


def _count(
    name: str, text: str, required: bool = False
) -> Callable[[options.Command], options.Command]:
    return click.option(name, type=int, metavar="N", required=required, help=text)


@click.command()
@click.argument("path", metavar="CONFIG.json", type=options.PATH)
@click.option("--nodes", metavar="LIST", help="Use the server's measurements of these nodes.")
@click.option(
    "--report", type=options.PATH, metavar="FILE", help="Or use what `bench --json` has saved."
)
@click.option("--gpu", metavar="MODEL", help="Or use a data sheet: MI300X, H100-SXM, A100-80GB...")
@_count("--gpus", "How many GPUs, with --gpu or --report.")
@_count("--seq", "Tokens in a sequence.", required=True)
@_count("--global-batch", "Sequences in a step, over all GPUs.", required=True)
@_count("--micro-batch", "Sequences in a forward pass.")
@_count("--tp", "Tensor parallelism.")
@_count("--pp", "Pipeline parallelism.")
@_count("--cp", "Context parallelism.")
@_count("--ep", "Expert parallelism.")
@_count("--virtual-stages", "Interleaved stages on each pipeline rank.")
@click.option(
    "--shard",
    type=click.Choice(get_args(Shard)),
    help="What data-parallel ranks shard, as in ZeRO 0 to 3. FSDP is full.",
)
@click.option(
    "--recompute",
    type=click.Choice(get_args(Recompute)),
    help="Activation checkpointing. Selective repeats half of the matrix products.",
)
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    help="Mixed and fp8 have an FP32 optimizer, and bf16 has not.  [default: mixed]",
)
@click.option("--compiled", is_flag=True, help="The job has fused kernels, as by torch.compile.")
@click.option(
    "--network-gbps", type=float, metavar="N", help="The speed between nodes, for each GPU."
)
@click.option(
    "--measured",
    metavar="SPEED@GPUS",
    help="Calibrate on a real run's tokens/s per GPU. Add how it differed: 3500@64,seq=4096.",
)
@options.checkpoint
@options.server
@options.as_json
def project(
    path: Path, report: Path | None, server: str | None, as_json: bool, **fields: object
) -> None:
    """Project whether a model fits, and how fast it will train.

    CONFIG.json is the model's Hugging Face config. With none of --tp, --pp, --cp, --ep,
    --virtual-stages, --shard and --recompute, it lists the fastest layouts that fit.
    """
    if [fields["nodes"], report, fields["gpu"]].count(None) != 2:
        raise click.UsageError("give one of --nodes, --report and --gpu")
    question = question_from(ProjectionQuestion, config=parse_config(_read(path)), **fields)
    if report:
        reports = read_reports(report)
        times, simulated = (r.time.timestamp() for r in reports), any(r.simulated for r in reports)
        projection = answer.project(question, cluster_from_reports(reports))
        projection = projection.with_changes(basis=build_basis(times, [], simulated))
    elif question.gpu is not None:
        projection = answer.project(question, cluster_from_data_sheet(question.gpu))
    else:
        with connect(server) as client:
            projection = ask(client, Projection, "projection", question)
    print_answer(projection, as_json, _show_projection)


def _read(path: Path) -> str:
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise PreflightError(
            f"{format_path(Path(error.filename or path))}: {error.strerror}"
        ) from error
    if len(data) > MAX_CONFIG_BYTES:
        raise PreflightError(f"{format_path(path)}: over 1 MiB, so it is not a config.json")
    return decode(data)


def _show_projection(projection: Projection) -> None:
    if notes := projection.health_notes:
        say(Text("\n".join([*notes, ""]), STYLES["warn"]))
    say(f"{wording.job_detail(projection)}:\n  {projection.layout.flags}\n")
    say_section(wording.fit_heading(projection))
    say_section(wording.speed_heading(projection))
    if projection.slowest:
        say_section(wording.slowest_detail(projection.slowest))
    for caution in projection.cautions:
        say(Text(f"  {caution}", STYLES["warn"]))
    if heading := wording.remedy_heading(projection):
        say("")
        say_section(heading)
    rows = (
        (f"{each.tokens_per_gpu_second:,.0f}", f"{each.memory_gib:,.1f}", each.layout.flags)
        for each in projection.suggestions
    )
    say_table("TOKENS/S/GPU", "GiB", "LAYOUT", rows=rows)
    memory = projection.memory_gib.model_dump(exclude={"total"})
    say_table("MEMORY", "GiB", rows=((k.capitalize(), f"{gib:,.1f}") for k, gib in memory.items()))
    times = (
        (part.name, format_precise_duration(part.seconds), wording.hidden_detail(part))
        for part in projection.time
    )
    say_table("STEP", "TIME", "HIDDEN", rows=times)
    inputs = (
        (each.name, wording.input_value(each), each.source, each.detail)
        for each in projection.inputs
    )
    say_table("INPUT", "VALUE", "SOURCE", "FROM", rows=inputs)
    if projection.reliability:
        say("")
        show_reliability(projection.reliability)
    if projection.basis:
        say(f"\n{describe_evidence(projection.basis)}")
