"""Which GPUs Slurm's numbers stand for.

SLURM_JOB_GPUS holds places in slurmd's list of devices. That list is sorted by device file, and
then, with AutoDetect, into the vendor library's order, which is the PCI bus's. gres.conf may leave
GPUs out of it, and a partition counts as a device. So a number names a GPU only where Slurm has
every GPU whole and the two orders agree. Elsewhere only the count says anything.
"""

import re
import time
from collections.abc import Collection
from functools import cached_property

from preflight.checks.gpu.vendors import vendor_of
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.machine.readings import known, need
from preflight.model.settings import Settings
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.factory import agent_scheduler_for
from preflight.scheduler.protocol import SchedulerError
from preflight_agent.check_runs import Look
from preflight_agent.jobs import Job

SLURM_SECONDS = 0.6
REMEMBERED_SECONDS = 600
MOST_MIG_DEVICES = 7


def numbers_of(job: Job) -> frozenset[int]:
    """None for a job without GPUs, on a node without gres, or if they make no sense."""
    is_sound = re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", job.gpus)
    return frozenset(map(int, job.gpus.split(","))) if is_sound else frozenset()


class GpuNumbers:
    """Asked only when some GPU is in doubt, since it may have to ask Slurm."""

    def __init__(self, inspector: Inspector, settings: Settings) -> None:
        self._inspector = inspector
        self.scheduler = agent_scheduler_for(settings, SLURM_SECONDS, is_live=not inspector.root)
        self._told: tuple[float, int | None] = (-REMEMBERED_SECONDS, None)

    def surely(self, job: Job, gpus: Collection[str], look: Look) -> set[str]:
        """Those of `gpus` that may be the job's, if at least one of them must be."""
        if not job.gpus:  # where Slurm hands out none, they go with the whole node
            node = self._in_slurm(look) if self._slurms_count(look) == 0 else None
            return set(gpus) if node and node.is_fully_allocated else set()
        numbers, devices = numbers_of(job), _Devices(look, self._inspector)
        if not numbers or len(numbers) > devices.count():
            return set()
        if len(numbers) == devices.count():
            return set(gpus)
        if choices := self._choices(numbers, devices, look):
            hit = [choice.intersection(gpus) for choice in choices]
            return set().union(*hit) if all(hit) else set()
        return set(gpus) if len(numbers) > devices.count(without=gpus) else set()

    def has_all(self, job: Job, look: Look) -> bool:
        return 0 < len(numbers_of(job)) == _Devices(look, self._inspector).count()

    def are_whole(self, job: Job, look: Look) -> bool:
        """Whether Slurm gave the job GPUs by number, on a node where none is partitioned."""
        return bool(job.gpus) and _Devices(look, self._inspector).count() == len(look.gpus)

    def possibly(self, job: Job, look: Look) -> set[str]:
        everything = {gpu.address for gpu in look.gpus}
        if not job.gpus:  # where Slurm hands out GPUs, this job has none
            return set() if self._slurms_count(look) else everything
        numbers = numbers_of(job)
        is_part = 0 < len(numbers) < len(everything)
        choices = self._choices(numbers, _Devices(look, self._inspector), look) if is_part else []
        return set().union(*choices) if choices else everything

    def _choices(self, numbers: frozenset[int], devices: "_Devices", look: Look) -> list[set[str]]:
        """The job's GPUs under each order that Slurm may have. Empty if there is no telling."""
        total = len(look.gpus)
        if devices.count() != total or max(numbers) >= total or not devices.by_file:
            return []
        if max(numbers) < total - 1 and self._slurms_count(look) != total:
            return []
        by_bus = [gpu.address for gpu in look.gpus]
        return [{order[number] for number in numbers} for order in (by_bus, devices.by_file)]

    def _slurms_count(self, look: Look) -> int | None:
        asked_at, count = self._told
        if count is None or time.monotonic() - asked_at > REMEMBERED_SECONDS:
            node = self._in_slurm(look)
            count = node.gpus if node else None
            self._told = time.monotonic(), count
        return count

    def _in_slurm(self, look: Look) -> SchedulerNode | None:
        try:
            return self.scheduler.nodes([look.report.node]).get(look.report.node)
        except SchedulerError:
            return None


class _Devices:
    def __init__(self, look: Look, inspector: Inspector) -> None:
        self._look, self._inspector = look, inspector

    def count(self, without: Collection[str] = ()) -> int:
        """The most devices that Slurm could make of the node's GPUs."""
        return sum(self._parts(g.address) for g in self._look.gpus if g.address not in without)

    @cached_property
    def by_file(self) -> list[str]:
        machine = open_machine(self._inspector.root, self._inspector.memory, quick=True)
        gpus = self._look.facts.gpus
        numbers = {
            gpu.address: vendor_of(gpu).device_file_number(machine, gpu, need(gpus))
            for gpu in self._look.gpus
        }
        if None in numbers.values():
            return []
        return sorted(numbers, key=lambda address: numbers[address] or 0)

    def _parts(self, address: str) -> int:
        health = known(self._look.facts.gpu_health)
        vitals = known(health.vitals[address]) if health and address in health.vitals else None
        if vitals and vitals.compute_partition == "MIG":
            return MOST_MIG_DEVICES
        return len(need(self._look.facts.gpus).kfd.nodes_of(address)) or 1
