"""Answers a projection question: chooses a layout, calibrates it, and says what to change."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from preflight.analysis.projection import search
from preflight.analysis.projection.cluster import Cluster
from preflight.analysis.projection.hardware import Hardware, build_hardware
from preflight.analysis.projection.job import Job, data_parallel_ranks
from preflight.analysis.projection.memory import peak_memory
from preflight.analysis.projection.step_time import model_flops, step_parts, step_seconds
from preflight.analysis.projection.transformer import Transformer, read_config
from preflight.model.questions.common import QuestionError
from preflight.model.questions.projection import (
    LAYOUT_FIELDS,
    Candidate,
    Input,
    Layout,
    Memory,
    Projection,
    ProjectionQuestion,
    SlowestNode,
    TimePart,
    measured_run,
)
from preflight.model.units import GIB, format_number

LAYOUTS_SHOWN = 5
MAX_CALIBRATION = 2  # beyond this factor, a mistake in the question is likelier than in the model
MIN_GAIN = 0.005


class _Calibration(NamedTuple):
    factor: float  # how many times as fast the measured run was as its projection
    inputs: list[Input]
    cautions: list[str]


def project(question: ProjectionQuestion, cluster: Cluster) -> Projection:
    """Project a job's memory and speed on a cluster, or raise a `QuestionError`."""
    if not (question.gpus or cluster.nodes):
        raise QuestionError("gpus: say how many, since a data sheet does not")
    gpus = question.gpus or cluster.node_count * cluster.gpus_per_node
    question = question.with_changes(gpus=gpus)
    job, hardware, fastest = _plan(question, read_config(question.config), cluster)
    if not (fastest or search.has_headroom(job, hardware)):
        fastest = search.fastest_layouts(job, hardware)
    memory, fused = peak_memory(job, hardware.is_gpu), _fused_loss_bytes(job, hardware)
    fits = fused <= hardware.memory
    factor, run_inputs, run_cautions = _calibrate(question, job.model, cluster)
    speed = _speed(job, hardware) * factor
    return Projection(
        family=job.model.family,
        parameters=job.model.parameters,
        gpu=hardware.name,
        gpus=job.layout.gpus,
        layout=job.layout,
        fits=fits,
        capacity_gib=hardware.memory / GIB,
        memory_gib=Memory(
            **{k: v / GIB for k, v in memory._asdict().items()}, total=memory.total / GIB
        ),
        fused_loss_gib=fused / GIB,
        step_seconds=step_seconds(job, hardware) / factor,
        tokens_per_gpu_second=speed,
        mfu_pct=hardware.peak_flops and 100 * speed * model_flops(job) / hardware.peak_flops,
        time=[
            TimePart(name=name, seconds=seconds / factor, hidden_seconds=hidden / factor)
            for name, (seconds, hidden) in step_parts(job, hardware).items()
            if seconds or hidden
        ],
        layouts=[_candidate(each, hardware, factor) for each in fastest[:LAYOUTS_SHOWN]],
        least=None if fits or fastest else _fewest_gpus(question, job, cluster, hardware, factor),
        inputs=hardware.evidence.inputs + run_inputs,
        cautions=[
            *hardware.evidence.cautions,
            *_cautions(job, hardware, memory.total, fused),
            *run_cautions,
        ],
        slowest=_slowest_node(question, job, cluster, hardware),
    )


def _plan(
    question: ProjectionQuestion, model: Transformer, cluster: Cluster
) -> tuple[Job, Hardware, list[Job]]:
    """Return the job in the layout to describe, its hardware, and what any search has found."""
    assert question.gpus
    given = question.model_dump(include={*LAYOUT_FIELDS, "micro_batch"}, exclude_none=True)
    dp = data_parallel_ranks(question.gpus, question.tp or 1, question.pp or 1, question.cp or 1)
    settings = question.seq, question.global_batch, question.precision, question.compiled
    job = Job(model, Layout(dp=dp, **given), *settings)
    hardware = build_hardware(question, cluster, question.gpus)
    if given.keys() & LAYOUT_FIELDS:
        if reason := job.why_impossible():
            raise QuestionError(reason)
        return job, hardware, []
    if fastest := search.fastest_layouts(job, hardware, question.micro_batch):
        return fastest[0], hardware, fastest
    if possible := list(search.smallest_layouts(job, hardware, question.micro_batch)):
        smallest = min(possible, key=lambda each: peak_memory(each, hardware.is_gpu).total)
        return smallest, hardware, []
    raise QuestionError(f"{job.why_impossible()}, and no other layout divides it either")


def _fused_loss_bytes(job: Job, hardware: Hardware) -> float:
    return peak_memory(job, hardware.is_gpu, has_fused_loss=True).total


def _speed(job: Job, hardware: Hardware) -> float:
    """Return the tokens per second of each GPU, without calibration."""
    return job.global_batch * job.seq / job.layout.gpus / step_seconds(job, hardware)


def _candidate(job: Job, hardware: Hardware, factor: float) -> Candidate:
    return Candidate(
        gpus=job.layout.gpus,
        layout=job.layout,
        memory_gib=peak_memory(job, hardware.is_gpu).total / GIB,
        tokens_per_gpu_second=_speed(job, hardware) * factor,
    )


def _fewest_gpus(
    question: ProjectionQuestion, job: Job, cluster: Cluster, hardware: Hardware, factor: float
) -> Candidate | None:
    """Return the fastest layout on the fewest GPUs that the job fits on."""
    if not (gpus := search.fewest_gpus(job, hardware)):
        return None
    larger = build_hardware(question, cluster, gpus)
    best, *_ = search.fastest_layouts(replace(job, layout=Layout(dp=gpus)), larger)
    return _candidate(best, larger, factor)


def _slowest_node(
    question: ProjectionQuestion, job: Job, cluster: Cluster, hardware: Hardware
) -> SlowestNode | None:
    """Return the node without which the job would gain most, if that is worth saying."""
    if len(cluster.nodes) < 2:
        return None
    speed, gains = _speed(job, hardware), [(0.0, "")]
    for name in hardware.evidence.slow_nodes:
        faster = build_hardware(question, cluster.with_node_replaced(name), job.layout.gpus)
        gains.append((_speed(job, faster) / speed - 1, name))
    gain, name = max(gains)
    return SlowestNode(node=name, gain_pct=100 * gain) if gain >= MIN_GAIN else None


def _calibrate(question: ProjectionQuestion, model: Transformer, cluster: Cluster) -> _Calibration:
    """Compare the measured run with its own projection."""
    if not question.measured:
        return _Calibration(1, [], [])
    try:
        real, asked = measured_run(question)
        run, hardware, _ = _plan(asked, model, cluster)
    except QuestionError as error:
        raise QuestionError(f"measured: {error}") from error
    factor, cautions = real / _speed(run, hardware), []
    if not 1 / MAX_CALIBRATION < factor < MAX_CALIBRATION:
        cautions.append(
            f"The real run was {format_number(factor, 2)} times as fast as projected. Check that "
            "its figure is for one GPU, and that it had the settings shown for it."
        )
    if _fused_loss_bytes(run, hardware) > hardware.memory:
        cautions.append("The real run would not fit with the settings shown for it, so check them.")
    settings = f"--seq {run.seq} --global-batch {run.global_batch} {run.layout.flags}"
    detail = f"{factor:.2f} times the projection for --gpus {asked.gpus} {settings}"
    figure = Input(
        name="A real run", value=real, unit="tokens/s/GPU", source="measured", detail=detail
    )
    return _Calibration(factor, [figure], cautions)


def _cautions(job: Job, hardware: Hardware, *memory_needs: float) -> Iterator[str]:
    if any(abs(need / hardware.memory - 1) < search.HEADROOM for need in memory_needs):
        yield "The memory is too close to call, so try this layout before you rely on it."
    if 0 < job.model.positions < job.seq:
        yield f"The model has only {job.model.positions:,} positions, fewer than a sequence."
    if job.layout.ep > 1 and job.layout.ep * job.layout.tp > hardware.network.gpus_per_node:
        yield "Experts span nodes, where kernels such as DeepEP's can be much faster than this."
