"""Groups measurements into cohorts of comparable parts, and reduces each run to one speed.

This module must not import numpy: code that has to start quickly imports it.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from preflight.analysis.published_floors import published_floor, workload_floor
from preflight.model.base_record import MAX_TEXT
from preflight.model.report import CPU_BACKENDS, Better, GpuInfo, Inventory, Measurement
from preflight.model.units import MIB, format_size, with_direction

MAD_TO_SIGMA = 1.4826  # a normal distribution's sigma, over its median absolute deviation
MEDIAN_ERROR_FACTOR = 1.2533  # a median's standard error, over that of a mean
LARGE_BYTES = 256 * MIB  # from this size on, a test measures bandwidth rather than latency
TINY = 1e-30  # stands in for zero, which has no logarithm
ZERO_BELOW = 1e-27  # leaves room for the thresholds around `TINY`
# Listed, so that a new field of `Measurement` cannot change the id of every stored cohort.
WORKLOAD_FIELDS = {"metric", "unit", "params", "backend", "engine", "better"}


class RunSummary(NamedTuple):
    """One benchmark run on one part. Speeds are logarithms, signed so that higher is better."""

    at: float  # the time of the run
    speed: float  # of the median sample
    at_best: float  # of a sample on the median's fast side, which a few hiccups cannot drag down
    noise: float  # the standard error of `speed`


@dataclass(frozen=True)
class Cohort:
    """A peer group: the same work on the same hardware. Nothing is compared across cohorts."""

    id: str
    workload: str  # a hash of the work alone, without the hardware
    metric: str
    unit: str
    backend: str | None
    better: Better
    floor: float | None
    simulated: bool  # simulated nodes are never the peers of real ones
    params: Mapping[str, bool | int | float | str] = field(compare=False)
    description: str = field(compare=False)

    @property
    def is_sustained(self) -> bool:
        return self.params.get("level") == "sustained"

    @property
    def purpose(self) -> str:
        """A hash of the test, whatever its engine, size or hardware. Only that test ends a block.

        Quick and sustained runs are different tests. So are simulated and real runs, and runs on
        CPUs and on GPUs.
        """
        on_cpu = ["cpu"] if self.backend in CPU_BACKENDS else []
        return digest([self.metric, self.is_sustained, self.simulated, *on_cpu])

    def is_as_hard_as(self, other: "Cohort") -> bool:
        """Return whether this workload would show a loss that the same test showed with `other`."""
        return _message_size(self.params) >= min(_message_size(other.params), LARGE_BYTES)

    def speed(self, value: float) -> float:
        """Convert a measured value to a speed: its logarithm, signed so that higher is better."""
        return math.log(max(value, TINY)) * (1 if self.better == "higher" else -1)

    def value(self, speed: float) -> float:
        """Convert a speed back to a value in the cohort's unit."""
        value = math.exp(speed if self.better == "higher" else -speed)
        return float(f"{value:.12g}") if value >= ZERO_BELOW else 0.0


def build_cohort(
    measurement: Measurement, inventory: Inventory | None, simulated: bool = False
) -> Cohort:
    """Return the cohort that a measurement belongs to."""
    gpus = _gpus_used(measurement.component, inventory)
    work = measurement.model_dump(include=WORKLOAD_FIELDS)
    floor = published_floor(measurement, gpus)
    return Cohort(
        # The floor is included, or the first node to report would choose it for all the others.
        id=digest([work, hardware_key(measurement.component, inventory), floor, simulated]),
        workload=digest(work),
        metric=measurement.metric,
        unit=measurement.unit,
        backend=measurement.backend,
        better=measurement.better,
        floor=floor,
        simulated=simulated,
        params=measurement.params,
        description=_describe(measurement, gpus, simulated),
    )


def group_by_cohort(
    measurements: Iterable[Measurement], inventory: Inventory | None, simulated: bool
) -> dict[Cohort, list[Measurement]]:
    """Group one node's measurements by cohort, which is computed once for all GPUs of a model."""
    gpus = inventory.gpus if inventory else []
    gpu_kinds = {gpu.pci: (gpu.model, gpu.device_id, gpu.partition) for gpu in gpus}
    groups = defaultdict(list)
    for m in measurements:
        work = m.metric, m.unit, m.backend, m.engine, m.better, repr(m.params)
        groups[work, gpu_kinds.get(m.component, m.component)].append(m)
    cohorts = defaultdict[Cohort, list[Measurement]](list)
    for group in groups.values():
        cohorts[build_cohort(group[0], inventory, simulated)] += group
    return cohorts


def hardware_key(component: str, inventory: Inventory | None) -> list[str | None]:
    """Return the properties of the hardware that a component's peers must share."""
    inventory = inventory or Inventory()
    if nic := next((nic for nic in inventory.nics if nic.name == component), None):
        return [nic.driver, str(nic.rate_gbps)]
    gpus = _gpus_used(component, inventory)
    kinds = sorted({f"{gpu.device_id or gpu.model}/{gpu.partition}" for gpu in gpus})
    depends_on_cpu = not gpus or component.startswith("numa")
    return [*kinds, inventory.cpu_model if depends_on_cpu else None]


def software_versions(measurement: Measurement, inventory: Inventory | None) -> dict[str, str]:
    """Return the versions that could affect a measurement: the node's, and its engine's."""
    versions = dict(inventory.software) if inventory else {}
    if measurement.engine_version:
        versions[measurement.engine or "worker"] = measurement.engine_version
    return versions


def digest(value: object) -> str:
    """Hash a JSON value. Servers store the result, so the method can never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def select_measurements(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Select the measurements of one report that are compared with peers: one of each size sweep.

    That is the size with a published floor, or else the largest, as small messages mostly measure
    scheduling noise. Repeats of it are pooled as samples, so that no report can confirm itself.
    """
    sweeps = defaultdict(list)
    for measurement in measurements:
        sweeps[sweep_key(measurement)].append(measurement)
    selected = []
    for sweep in sweeps.values():
        chosen = max(sweep, key=lambda m: (workload_floor(m) is not None, _message_size(m.params)))
        repeats = (m for m in sweep if _message_size(m.params) == _message_size(chosen.params))
        samples = [sample for repeat in repeats for sample in repeat.samples]
        selected.append(with_direction(chosen).with_changes(samples=samples))
    return selected


def sweep_key(measurement: Measurement) -> tuple[object, ...]:
    """Return a key that is equal for measurements which differ only in their message size."""
    params = sorted((k, str(value)) for k, value in measurement.params.items() if k != "bytes")
    test = measurement.metric, measurement.component, measurement.unit
    return *test, measurement.backend, measurement.engine, *params


def summarise_samples(cohort: Cohort, samples: Sequence[float], at: float) -> RunSummary:
    """Reduce a run's samples to their median, a fast sample and the median's standard error."""
    speeds = sorted(map(cohort.speed, samples), reverse=True)
    count, centre = len(speeds), median(speeds)
    if 0 in samples:  # a mean of logarithms would put the median of 0 and 100 at 1e-14
        centre = cohort.speed(median(samples))
    # About one standard error of rank above the median: the second best of five.
    fast_rank = math.ceil(count / 2 - 0.45 * math.sqrt(count))
    return RunSummary(at, centre, speeds[fast_rank - 1], median_error(speeds, centre))


def robust_sigma(values: Sequence[float], centre: float) -> float:
    """Estimate the standard deviation from the median absolute deviation around `centre`."""
    return MAD_TO_SIGMA * median([abs(value - centre) for value in values])


def median_error(values: Sequence[float], centre: float) -> float:
    """Estimate the standard error of `centre`, which is the median of the values."""
    return MEDIAN_ERROR_FACTOR * robust_sigma(values, centre) / math.sqrt(len(values))


def _describe(measurement: Measurement, gpus: Sequence[GpuInfo], simulated: bool) -> str:
    """Describe, for people, what distinguishes this cohort from others of the same metric."""
    models = sorted({" ".join(filter(None, [gpu.model, gpu.partition])) for gpu in gpus})
    params = [
        format_size(value) if key == "bytes" and not isinstance(value, str) else f"{key}={value}"
        for key, value in measurement.params.items()
    ]
    label = "simulated" if simulated else None
    words = [label, *models, measurement.engine, measurement.backend, *params]
    return ", ".join(filter(None, words))[:MAX_TEXT]


def _gpus_used(component: str, inventory: Inventory | None) -> list[GpuInfo]:
    """Return the GPU that the component is, or else all the GPUs of the node."""
    gpus = inventory.gpus if inventory else []
    return [gpu for gpu in gpus if gpu.pci == component] or gpus


def _message_size(params: Mapping[str, bool | int | float | str]) -> float:
    count = params.get("bytes", 0)
    return 0 if isinstance(count, str) else count
