"""Turns the torch worker's messages into measurements, checksums and findings.

A part is reported for corruption only if exact arithmetic or a clear majority of its peers shows
that its result is wrong.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from preflight.analysis.allreduce_model import fit_alpha_beta
from preflight.bench.fork_client import Message
from preflight.bench.outcome import Outcome, corrupted, passed, skipped, unknown
from preflight.bench.plan import Plan, Step
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.machine.missing_readings import known
from preflight.model.base_record import clip
from preflight.model.benchmarks import GpuSetup, bus_factor, spec_for_metric
from preflight.model.remedy import Remedy
from preflight.model.report import Checksum, Finding, Measurement, Status
from preflight.model.units import format_count, format_number, format_size, parse_unit

PARTITIONS_BY_MODE = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4}  # CPX depends on the model
NO_MAJORITY_REMEDY = Remedy(
    "inspect",
    "Run the benchmark again, also with another PyTorch. If one part still differs, have it "
    "tested.",
)


@dataclass
class WorkerRun:
    """The messages of one start of the worker."""

    messages: list[Message]

    def all(self, kind: str, step: str | None = None) -> list[Message]:
        """Return the messages of one kind, limited to one step if it is given."""
        return [m for m in self.messages if m["kind"] == kind and step in (None, m.get("step"))]


class Vote(NamedTuple):
    """How one part's result for one computation compares with its peers'."""

    status: Status
    name: str
    seen: str


def evaluate_speeds(step: Step, run: WorkerRun, plan: Plan) -> Outcome:
    """Return the measurements of one step, and a pass or a skip for each of its parts."""
    measurements = _measurements(step, run, plan)
    if step.spec.is_collective:
        if not measurements:
            return Outcome()
        largest = measurements[-1]
        ranks = f"{largest.params['ranks']} {'GPUs' if plan.gpus else 'CPU ranks'}"
        text = (
            f"{median(largest.samples):.2f} GB/s bus bandwidth: {largest.backend}, {ranks}, "
            f"{format_size(int(largest.params['bytes']))}, {step.result_noun} correct"
        )
        if plan.other_gpus:  # its speed depends on which GPUs the job has, so it has no peers
            return Outcome([passed(step.check, text, gpu.address) for gpu in plan.gpus])
        return add_peak_and_fit(Outcome([passed(step.check, text)], measurements), plan.gpus)
    skips = [skipped(step.check, m["reason"], m["part"]) for m in run.all("skipped", step.name)]
    return Outcome([*_part_findings(step, measurements, plan.gpus), *skips], measurements)


def evaluate_wrong_values(step: Step, run: WorkerRun, facts: Facts) -> Outcome | None:
    """Return a failure if any rank got wrong values from a collective, and otherwise None."""
    for message in run.all("verified", step.name):
        if message["wrong"]:
            wrong = f"{message['wrong']} of {message['total']} {step.result_noun}"
            text = f"{wrong} were wrong on rank {message['rank']}, expected none"
            return Outcome([corrupted(step.check, text, facts)])
    return None


def evaluate_checksums(step: Step, run: WorkerRun, facts: Facts, gpus: Sequence[Gpu]) -> Outcome:
    """Return a finding for each part, and the checksums that were the same in every repeat."""
    results = sorted(run.all("computed", step.name), key=lambda result: result["part"])
    models = {gpu.address: (gpu.device_id, known(gpu.compute_partition)) for gpu in gpus}
    voters, by_part = defaultdict(list), defaultdict(list)
    for result in results:
        if not result["wrong"]:
            voters[result["name"], models.get(result["part"])].append(result)
    for result in results:
        vote = _vote(result, voters[result["name"], models.get(result["part"])])
        by_part[result["part"]].append(vote)
    findings = [_checksum_finding(step.check, part, by_part[part], facts) for part in by_part]
    setup = f"side {step.size}, torch {run.all('started')[0]['torch']}"
    checksums = [
        Checksum(component=r["part"], computation=clip(f"{r['name']}, {setup}"), value=r["digest"])
        for r in results
        if not (r["differing"] or r["wrong"])
    ]
    return Outcome(findings, (), checksums)


def add_peak_and_fit(outcome: Outcome, gpus: Sequence[Gpu]) -> Outcome:
    """Add the share of the peak and the fitted latency and bandwidth to a collective's pass."""
    if not outcome.measurements:
        return outcome
    largest = max(outcome.measurements, key=lambda measurement: int(measurement.params["bytes"]))
    factor = bus_factor(largest.metric.partition(".")[0], int(largest.params["ranks"]))
    points = []
    for measurement in outcome.measurements:
        if gbs := median(measurement.samples):
            bus_bytes = int(measurement.params["bytes"]) * factor
            points.append((bus_bytes, bus_bytes / (gbs * 1e9)))
    suffix = _format_share_of_peak(largest, gpus)
    if fit := fit_alpha_beta(points):
        suffix += (
            f"; fit: {fit.latency * 1e6:.0f} us latency, {format_number(fit.bandwidth / 1e9)} GB/s"
        )
    (finding,) = outcome.findings  # a collective with measurements has only its pass
    return replace(outcome, findings=[finding.with_changes(message=finding.message + suffix)])


def theoretical_peak(measurement: Measurement, gpus: Sequence[Gpu]) -> float | None:
    """Return the most that the hardware could do, in the measurement's unit, if that is known."""
    spec = spec_for_metric(measurement.metric)
    if spec is None or not gpus:
        return None
    address = measurement.component.partition(">")[0]  # a link is named "source>target"
    gpu = next((gpu for gpu in gpus if gpu.address == address), gpus[0])
    mode = known(gpu.compute_partition) or "SPX"
    partitions = PARTITIONS_BY_MODE.get(mode, gpu.spec.cpx_partitions)
    return spec.peak(GpuSetup(gpu.spec, partitions, len(gpus)))


def _measurements(step: Step, run: WorkerRun, plan: Plan) -> list[Measurement]:
    """Group the samples. A series that was cut short is dropped, as it may show the fault."""
    series: dict[tuple[str, str, Any], list[float]] = defaultdict(list)
    for sample in run.all("sample", step.name):
        params = tuple(sample["params"].items())
        series[sample["part"], sample["metric"], params].append(sample["rate"])
    started = run.all("started")[0]
    scale = parse_unit(step.spec.unit).factor
    # Dies are joined by one, two or four links, so a pair's only peers are that pair elsewhere.
    by_link = step.spec.parts == "xgmi_link" and any(gpu.spec.dies > 1 for gpu in plan.gpus)
    return [
        Measurement(
            metric=metric,
            component=part,
            unit=step.spec.unit,
            samples=[rate / scale for rate in rates],
            params=dict(params, level=plan.level.name) | ({"link": part} if by_link else {}),
            backend=_backend(step, bool(plan.gpus), started["is_rocm"]),
            engine="torch",
            engine_version=clip(started["torch"]),
        )
        for (part, metric, params), rates in sorted(series.items())
        if len(rates) == step.samples
    ]


def _backend(step: Step, on_gpus: bool, is_rocm: bool) -> str:
    if not on_gpus or step.spec.parts == "numa_node":
        return "gloo" if step.spec.is_collective else "cpu"
    if step.spec.is_collective:
        return "rccl" if is_rocm else "nccl"
    return "rocm" if is_rocm else "cuda"


def _part_findings(step: Step, measured: list[Measurement], gpus: Sequence[Gpu]) -> list[Finding]:
    """Return a pass with the speeds of each part, the slowest part first."""
    by_part = defaultdict(list)
    for measurement in sorted(measured, key=lambda measurement: median(measurement.samples)):
        by_part[measurement.component].append(measurement)
    findings = []
    for part, own in by_part.items():
        speeds = [
            f"{format_number(median(m.samples))} {m.unit} {step.spec.metrics[m.metric]}".rstrip()
            + _format_share_of_peak(m, gpus)
            for m in sorted(own, key=lambda m: m.metric, reverse=True)  # h2d before d2h
        ]
        findings.append(passed(step.check, "; ".join(speeds), part))
    return findings


def _format_share_of_peak(measurement: Measurement, gpus: Sequence[Gpu]) -> str:
    if not (peak := theoretical_peak(measurement, gpus)):
        return ""
    return f", {median(measurement.samples) / peak:.0%} of the peak of {format_number(peak)}"


def _vote(result: Message, voters: list[Message]) -> Vote:
    """Compare one part's checksum with those of the node's parts of the same model."""
    name, repeats = result["name"], result["repeats"]
    if result["wrong"]:
        seen = f"small integers gave a wrong product in repeat {repeats}, expected the exact one"
        return Vote(Status.FAIL, name, seen)
    stable = Counter(peer["digest"] for peer in voters if not peer["differing"])
    common, count = next(iter(stable.most_common(1)), ("", 0))
    has_majority = count >= 2 and 3 * count >= 2 * len(voters)
    if result["differing"]:
        seen = f"{result['differing']} of {repeats} repeats gave a different result"
    elif result["digest"] == common and (has_majority or len(stable) == 1):
        return Vote(Status.PASS, name, f", and on {count} parts of this model" if count > 1 else "")
    else:
        seen = f"the checksum ({result['digest'][:8]}) differs from its peers'"
    if has_majority:
        expected = f"expected the checksum {common[:8]} every time, as on {count} peers"
        return Vote(Status.FAIL, name, f"{seen}, {expected}")
    doubt = "but too few peers agree to show that the work is deterministic here"
    return Vote(Status.UNKNOWN, name, f"{seen}, {doubt}")


def _checksum_finding(check: str, part: str, votes: list[Vote], facts: Facts) -> Finding:
    """Return one part's finding, which describes the first of its worst votes."""
    worst = min(votes, key=lambda vote: vote.status.rank)
    if worst.status is Status.PASS:
        count = format_count(len(votes), "checksum")
        return passed(check, f"{count}, the same in every repeat{worst.seen}", part)
    names = [vote.name for vote in votes if vote.status is worst.status]
    also = f"; also {', '.join(names[1:])}" if len(names) > 1 else ""
    message = f"{worst.name}: {worst.seen}{also}"
    if worst.status is Status.UNKNOWN:
        return unknown(check, message, NO_MAJORITY_REMEDY, part)
    # An event's id has room for one name for each seed, and that seed's run has all the others.
    one_for_each_seed = {name.split()[-1]: name for name in names}
    return corrupted(check, message, facts, part, one_for_each_seed.values())
