"""Turns the worker's samples into measurements, and those into words."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from preflight.analysis.allreduce_model import fit_alpha_beta
from preflight.bench.launch import WorkerRun
from preflight.bench.outcome import Outcome, passed, skipped
from preflight.bench.plan import Plan, Step
from preflight.checks.gpu.readings import Gpu
from preflight.machine.readings import known
from preflight.model.benchmarks import GpuSetup, bus_factor, spec_of
from preflight.model.metric_units import scale_of
from preflight.model.report import Finding, Measurement, Status, clip
from preflight.model.units import size

PARTITIONS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}


def figures_of(step: Step, run: WorkerRun, plan: Plan) -> Outcome:
    """Returns the measurements and findings of one step.

    A series that was cut short is dropped: its last samples may show the fault that ended it.
    """
    series: dict[tuple[str, str, Any], list[float]] = defaultdict(list)
    for sample in run.all("sample", step.name):
        series[sample["part"], sample["metric"], (*sample["params"].items(),)].append(
            sample["rate"]
        )
    started = run.all("started")[0]
    unit, scale = step.spec.unit, scale_of(step.spec.unit).factor
    measurements = [
        Measurement(
            metric=metric,
            component=part,
            unit=unit,
            samples=[rate / scale for rate in rates],
            params={**dict(params), "level": plan.level.name, **_own_kind(step, part, plan)},
            backend=_backend(step, bool(plan.gpus), started["is_rocm"]),
            engine="torch",
            engine_version=clip(started["torch"]),
        )
        for (part, metric, params), rates in sorted(series.items())
        if len(rates) == step.samples
    ]
    if step.spec.is_collective:
        sweep = [_collective(step, measurements[-1])] if measurements else []
        return with_fit(Outcome(sweep, measurements), plan.gpus)
    skips = [skipped(step.check, m["why"], m["part"]) for m in run.all("skipped", step.name)]
    return Outcome([*_each_part(step, measurements, plan.gpus), *skips], measurements)


def with_fit(outcome: Outcome, gpus: Sequence[Gpu]) -> Outcome:
    """Adds the share of the peak and the alpha-beta fit to a sweep's pass, from either engine."""
    if not outcome.measurements:
        return outcome
    largest = max(outcome.measurements, key=lambda each: int(each.params["bytes"]))
    factor = bus_factor(largest.metric.partition(".")[0], int(largest.params["ranks"]))
    moved = [(int(m.params["bytes"]) * factor, median(m.samples)) for m in outcome.measurements]
    fit = fit_alpha_beta([(count, count / (rate * 1e9)) for count, rate in moved if rate])
    words = _share(largest, gpus)
    if fit:
        words += f"; fit: {fit.latency * 1e6:.0f} us latency, {fit.bandwidth / 1e9:.4g} GB/s"
    findings = [
        f.model_copy(update={"message": f.message + words}) if f.status is Status.PASS else f
        for f in outcome.findings
    ]
    return replace(outcome, findings=findings)


def peak_of(measured: Measurement, gpus: Sequence[Gpu]) -> float | None:
    """Returns the most that the hardware could do, in the measurement's unit, if that is known."""
    spec, part = spec_of(measured.metric), measured.component.partition(">")[0]
    if spec is None or not gpus:
        return None
    gpu = next((gpu for gpu in gpus if gpu.address == part), gpus[0])
    partitions = PARTITIONS.get(known(gpu.compute_partition) or "SPX", gpu.spec.cpx_partitions)
    return spec.peak(GpuSetup(gpu.spec, partitions, len(gpus)))


def _own_kind(step: Step, part: str, plan: Plan) -> dict[str, str]:
    """Dies are joined by one, two or four links, so a pair's peers are that pair on other nodes."""
    is_uneven = step.spec.parts == "xgmi_link" and any(gpu.spec.dies > 1 for gpu in plan.gpus)
    return {"link": part} if is_uneven else {}


def _backend(step: Step, on_gpus: bool, is_rocm: bool) -> str:
    if step.spec.is_collective:
        return "gloo" if not on_gpus else "rccl" if is_rocm else "nccl"
    if not on_gpus or step.spec.parts == "numa_node":
        return "cpu"
    return "rocm" if is_rocm else "cuda"


def _collective(step: Step, largest: Measurement) -> Finding:
    ranks = f"{largest.params['ranks']} {'CPU ranks' if largest.backend == 'gloo' else 'GPUs'}"
    return passed(
        step.check,
        f"{median(largest.samples):.2f} GB/s bus bandwidth: {largest.backend}, {ranks}, "
        f"{size(int(largest.params['bytes']))}, {step.results} correct",
    )


def _each_part(step: Step, measured: Sequence[Measurement], gpus: Sequence[Gpu]) -> list[Finding]:
    """Slowest first."""
    by_part = defaultdict(list)
    for each in sorted(measured, key=lambda each: median(each.samples)):
        by_part[each.component].append(each)
    return [
        passed(step.check, "; ".join(_figure(step, each, gpus) for each in _in_order(found)), part)
        for part, found in by_part.items()
    ]


def _in_order(found: Sequence[Measurement]) -> list[Measurement]:
    return sorted(found, key=lambda each: each.metric, reverse=True)


def _figure(step: Step, measured: Measurement, gpus: Sequence[Gpu]) -> str:
    value = f"{median(measured.samples):.4g} {measured.unit}"
    return f"{value} {step.spec.metrics[measured.metric]}".rstrip() + _share(measured, gpus)


def _share(measured: Measurement, gpus: Sequence[Gpu]) -> str:
    peak = peak_of(measured, gpus)
    return f", {median(measured.samples) / peak:.0%} of the peak of {peak:.4g}" if peak else ""
