"""Sorts measurements into cohorts of comparable parts, and sums up each run."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from preflight.analysis.floors import is_acceptance_workload, published_floor
from preflight.model.metric_units import directed
from preflight.model.report import CPU_BACKENDS, MAX_TEXT, Better, GpuInfo, Inventory, Measurement
from preflight.model.units import MIB, size

MAD_TO_SIGMA = 1.4826
MEDIAN_ERROR = 1.2533  # a median's standard error, over that of a mean
LARGE_BYTES = 256 * MIB  # from this size on, a test measures bandwidth rather than latency
TINY = 1e-30  # stands in for zero, which has no logarithm
# Listed, so that a new field of `Measurement` cannot rename every stored cohort and lose its past.
NAMES_THE_WORK = {"metric", "unit", "params", "backend", "engine", "better"}


class Run(NamedTuple):
    """Speeds are logarithms, signed so that higher is better: rates and times then behave alike."""

    at: float
    speed: float  # of the median sample
    at_best: float  # of a sample on the median's fast side, which a few hiccups cannot drag down
    noise: float  # the standard error of `speed`


@dataclass(frozen=True)
class Cohort:
    """The same work on the same hardware. Nothing is compared across cohorts."""

    id: str
    workload: str  # names the work alone
    metric: str
    unit: str
    backend: str | None
    better: Better
    floor: float | None
    simulated: bool  # made-up figures are no real node's peers
    params: Mapping[str, bool | int | float | str] = field(compare=False)
    description: str = field(compare=False)

    @property
    def is_sustained(self) -> bool:
        return self.params.get("level") == "sustained"

    @property
    def purpose(self) -> str:
        """Name the test, whatever its engine, size or hardware. Only the same test ends a block.

        A quick run is not a sustained one, a simulated run is not a real one, and a run on CPUs
        says nothing of a GPU.
        """
        on_cpu = ["cpu"] if self.backend in CPU_BACKENDS else []
        return digest([self.metric, self.is_sustained, self.simulated, *on_cpu])

    def is_as_hard_as(self, other: "Cohort") -> bool:
        """Whether this workload would show a loss that the same test showed with the other."""
        ours, theirs = (_size_in(cohort.params) for cohort in (self, other))
        return ours >= min(theirs, LARGE_BYTES)

    def speed(self, value: float) -> float:
        return math.log(max(value, TINY)) * (1 if self.better == "higher" else -1)

    def value(self, speed: float) -> float:
        return float(f"{math.exp(speed if self.better == 'higher' else -speed):.12g}")


def cohort_of(
    measurement: Measurement, inventory: Inventory | None, simulated: bool = False
) -> Cohort:
    gpus = gpus_behind(measurement.component, inventory)
    work = measurement.model_dump(include=NAMES_THE_WORK)
    floor = published_floor(measurement, gpus)
    return Cohort(
        # With the floor, or the first node to report would choose it for all that follow.
        id=digest([work, hardware_of(measurement.component, inventory), floor, simulated]),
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


def by_cohort(
    measurements: Iterable[Measurement], inventory: Inventory | None, simulated: bool
) -> dict[Cohort, list[Measurement]]:
    """Sorts one node's measurements, and works out a cohort once for all of its like GPUs."""
    gpus = inventory.gpus if inventory else []
    kinds = {gpu.pci: (gpu.model, gpu.device_id, gpu.partition) for gpu in gpus}
    alike = defaultdict(list)
    for each in measurements:
        work = each.metric, each.unit, each.backend, each.engine, each.better, repr(each.params)
        alike[work, kinds.get(each.component, each.component)].append(each)
    cohorts = defaultdict[Cohort, list[Measurement]](list)
    for group in alike.values():
        cohorts[cohort_of(group[0], inventory, simulated)] += group
    return cohorts


def _describe(measurement: Measurement, gpus: Sequence[GpuInfo], simulated: bool) -> str:
    """What tells this cohort from others of the same metric, for people."""
    models = sorted({" ".join(filter(None, [gpu.model, gpu.partition])) for gpu in gpus})
    params = [
        size(value) if key == "bytes" and not isinstance(value, str) else f"{key}={value}"
        for key, value in measurement.params.items()
    ]
    words = ["simulated" * simulated, *models, measurement.engine, measurement.backend, *params]
    return ", ".join(filter(None, words))[:MAX_TEXT]


def gpus_behind(component: str, inventory: Inventory | None) -> list[GpuInfo]:
    gpus = inventory.gpus if inventory else []
    return [gpu for gpu in gpus if gpu.pci == component] or gpus


def hardware_of(component: str, inventory: Inventory | None) -> list[str | None]:
    inventory = inventory or Inventory()
    if nic := next((nic for nic in inventory.nics if nic.name == component), None):
        return [nic.driver, str(nic.rate_gbps)]
    gpus = gpus_behind(component, inventory)
    kinds = sorted({f"{gpu.device_id or gpu.model}/{gpu.partition}" for gpu in gpus})
    is_hosts = not gpus or component.startswith("numa")
    return [*kinds, inventory.cpu_model if is_hosts else None]


def versions_of(measurement: Measurement, inventory: Inventory | None) -> dict[str, str]:
    versions = dict(inventory.software) if inventory else {}
    if measurement.engine_version:
        versions[measurement.engine or "worker"] = measurement.engine_version
    return versions


def digest(value: object) -> str:
    """Servers store what this gives, so it can never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def judged_of(measurements: Iterable[Measurement]) -> list[Measurement]:
    """What one report says about speed.

    Of a size sweep only one size counts: the one with a published floor, else the largest. Small
    messages measure the scheduler's mood. A measurement that is repeated adds samples, so that no
    report can confirm itself.
    """
    sweeps = defaultdict(list)
    for each in measurements:
        sweeps[sweep_of(each)].append(each)
    judged = []
    for sweep in sweeps.values():
        chosen = max(sweep, key=lambda each: (is_acceptance_workload(each), _size_in(each.params)))
        alike = (each for each in sweep if _size_in(each.params) == _size_in(chosen.params))
        samples = [sample for each in alike for sample in each.samples]
        judged.append(directed(chosen).model_copy(update={"samples": samples}))
    return judged


def sweep_of(measurement: Measurement) -> tuple[object, ...]:
    """Alike for measurements that differ only in their size."""
    each = measurement
    params = sorted((key, str(value)) for key, value in each.params.items() if key != "bytes")
    return each.metric, each.component, each.unit, each.backend, each.engine, *params


def summarise(cohort: Cohort, samples: Sequence[float], at: float) -> Run:
    speeds = sorted(map(cohort.speed, samples), reverse=True)
    count, middle = len(speeds), median(speeds)
    # About one standard error of rank above the median: the second best of five.
    fast_rank = math.ceil(count / 2 - 0.45 * math.sqrt(count))
    scatter = MAD_TO_SIGMA * median([abs(speed - middle) for speed in speeds])
    return Run(at, middle, speeds[fast_rank - 1], MEDIAN_ERROR * scatter / math.sqrt(count))


def _size_in(params: Mapping[str, bool | int | float | str]) -> float:
    count = params.get("bytes", 0)
    return 0 if isinstance(count, str) else count
