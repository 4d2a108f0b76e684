"""Tracks the jobs on this node: which are running, which GPUs they have, and what they leave."""

import re
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import cache
from itertools import islice
from typing import Literal

from preflight.checks.gpu.probe import ProcessOwner, VramHolder, list_slurm_steps
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.runner import Inspector
from preflight.machine import Machine, open_machine
from preflight.machine.missing_readings import need
from preflight.model.report import JobEvent
from preflight.model.settings import Settings
from preflight.policy.drain_state import SchedulerNode
from preflight.policy.latched_faults import FindingKey
from preflight.scheduler.factory import agent_scheduler_for
from preflight.scheduler.protocol import JobState, SchedulerError
from preflight_agent.loop.check_runs import CheckRun
from preflight_agent.loop.leaked_vram import Leak, vram_held_by

MAX_EVENTS = 2000
MAX_EVENTS_PER_REPORT = 500
MAX_RUNNING = 1000  # with no epilog installed, no job is ever seen to end
SCHEDULER_SECONDS = 0.6
GPU_COUNT_CACHE_SECONDS = 600
MAX_MIG_DEVICES = 7  # on one GPU


@dataclass(frozen=True)
class Job:
    """A job as the hook's environment describes it. A field is empty if Slurm did not set it."""

    id: str = ""  # digits
    gpus: str = ""  # SLURM_JOB_GPUS
    user: str = ""
    name: str = ""  # this and `comment` are whatever the user wrote
    comment: str = ""

    @property
    def gpu_indexes(self) -> frozenset[int]:
        """The numbers in SLURM_JOB_GPUS. Empty if it is unset or malformed."""
        is_valid = re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", self.gpus)
        return frozenset(map(int, self.gpus.split(","))) if is_valid else frozenset()


@dataclass
class TrackedJob:
    """A job that a hook has announced, and what was already wrong when it started."""

    job: Job
    started_at: float = field(default_factory=time.monotonic)
    failures_at_start: frozenset[FindingKey] = frozenset()
    leaks_at_start: frozenset[str] = frozenset()  # GPU addresses
    is_repeat: bool = False  # its prolog has run before, with no epilog since
    has_ended: bool = False


class JobTracker:
    """Keeps the running jobs, and the job events that have not been reported yet."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, TrackedJob] = {}
        self._events: deque[JobEvent] = deque(maxlen=MAX_EVENTS)  # drops the oldest when full

    def start(self, job: Job) -> TrackedJob:
        """Add a job to the running ones."""
        with self._lock:
            tracked = self._running[job.id] = TrackedJob(job, is_repeat=job.id in self._running)
            if len(self._running) > MAX_RUNNING:
                del self._running[next(iter(self._running))]
        return tracked

    def end(self, job: Job) -> TrackedJob:
        """Remove a job and return its record, which is blank if it started before the agent."""
        with self._lock:
            return replace(self._running.pop(job.id, TrackedJob(job)), has_ended=True)

    def running(self) -> list[TrackedJob]:
        """Return the jobs whose prolog has run and whose epilog has not."""
        with self._lock:
            return list(self._running.values())

    def record_event(self, job: Job, kind: Literal["start", "end", "refused"]) -> None:
        """Queue an event for the next report."""
        if not job.id:  # the hook was run by hand
            return
        texts = {k: getattr(job, k) or None for k in ("user", "name", "comment", "gpus")}
        event = JobEvent(job=job.id, event=kind, time=datetime.now(timezone.utc), **texts)
        with self._lock:
            self._events.append(event)

    def unreported_events(self) -> list[JobEvent]:
        """Return the oldest queued events, as many as fit in one report."""
        with self._lock:
            return list(islice(self._events, MAX_EVENTS_PER_REPORT))

    def mark_reported(self, events: list[JobEvent]) -> None:
        """Remove from the queue the events that `unreported_events` returned."""
        reported = set(map(id, events))
        with self._lock:
            while self._events and id(self._events[0]) in reported:
                self._events.popleft()


class JobGpus:
    """Maps a job's GPU indexes to PCI addresses. It may call Slurm, so use it only when needed.

    SLURM_JOB_GPUS holds indexes into slurmd's list of devices. That list is sorted by device file
    and then, with AutoDetect, into the vendor library's order, which is the PCI bus's. gres.conf
    may leave GPUs out of it, and a partition counts as a device. So an index identifies a GPU only
    if Slurm has every GPU unpartitioned and the two orders agree. Otherwise only the count helps.
    """

    def __init__(self, inspector: Inspector, settings: Settings) -> None:
        self._inspector = inspector
        is_live = not inspector.root
        self._scheduler = agent_scheduler_for(settings, SCHEDULER_SECONDS, is_live=is_live)
        self._cached_gpu_count: tuple[float, int | None] = (-GPU_COUNT_CACHE_SECONDS, None)

    def certain_overlap(self, job: Job, gpus: Collection[str], run: CheckRun) -> set[str]:
        """Return those of `gpus` that may be the job's, provided that one of them must be."""
        if not job.gpus:  # where Slurm does not allocate GPUs, they come with the whole node
            node = self._read_node(run) if self._scheduler_gpu_count(run) == 0 else None
            return set(gpus) if node and node.is_fully_allocated else set()
        indexes, device_count = job.gpu_indexes, _count_devices(run)
        if not indexes or len(indexes) > device_count:
            return set()
        if len(indexes) == device_count:
            return set(gpus)
        if candidates := self._candidate_sets(indexes, run):
            overlaps = [candidate.intersection(gpus) for candidate in candidates]
            return set().union(*overlaps) if all(overlaps) else set()
        return set(gpus) if len(indexes) > _count_devices(run, without=gpus) else set()

    def possible(self, job: Job, run: CheckRun) -> set[str]:
        """Return every GPU that may be the job's."""
        all_gpus = {gpu.address for gpu in run.gpus}
        if not job.gpus:  # where Slurm allocates GPUs, this job has none
            return set() if self._scheduler_gpu_count(run) else all_gpus
        indexes = job.gpu_indexes
        candidates = self._candidate_sets(indexes, run) if 0 < len(indexes) < len(all_gpus) else []
        return set().union(*candidates) if candidates else all_gpus

    def leaks_from_ended_jobs(
        self, tracked: TrackedJob, run: CheckRun, jobs: JobTracker
    ) -> dict[str, Leak]:
        """Return, by GPU, the VRAM that looks like a running job's but was left by an ended one.

        A container that a job started is outside the job's cgroup, so Slurm does not stop it, and
        the checks cannot tell it from a legitimate one. A hook can, because Slurm has just given
        that GPU to another job, or taken it back. Slurm is asked only about VRAM in this job's way.
        """
        if tracked.is_repeat and not tracked.has_ended:
            return {}
        job, inspector = tracked.job, self._inspector
        running = {other.job.id: other.job.gpu_indexes for other in jobs.running()}
        has_every_gpu = 0 < len(job.gpu_indexes) == _count_devices(run)
        has_unpartitioned_gpus = bool(job.gpus) and _count_devices(run) == len(run.gpus)
        job_state = cache(self._read_job_state)

        def is_from_ended_job(holder: VramHolder) -> bool:
            if holder.owner is not ProcessOwner.JOB or not holder.job:
                return False
            if holder.job == job.id:
                return tracked.has_ended
            if not has_every_gpu:
                return False
            # Its slurmstepd is stuck, unless the two jobs have shards of the same GPUs.
            state = job_state(holder.job)
            return holder.job not in running if state is None else not state.is_running

        def is_container(holder: VramHolder) -> bool:
            return holder.owner is ProcessOwner.JOB and not holder.job

        def may_share_gpus(other_id: str) -> bool:
            has_other_gpus = other_id in running and running[other_id].isdisjoint(job.gpu_indexes)
            if has_unpartitioned_gpus and has_other_gpus:
                return False
            if (state := job_state(other_id)) is None:
                return True
            return state.is_running and (not has_unpartitioned_gpus or state.shares_gpus)

        leaks = vram_held_by(is_from_ended_job, run.facts, inspector.profile)
        containers = vram_held_by(is_container, run.facts, inspector.profile)
        if not (containers and (own_gpus := self.certain_overlap(job, containers.keys(), run))):
            return leaks
        steps = list_slurm_steps(self._open_machine()) or []
        has_started = any(step.job == job.id and step.name != "extern" for step in steps)
        other_ids = {*running, *(step.job for step in steps)} - {job.id}
        if (has_started and not tracked.has_ended) or any(map(may_share_gpus, other_ids)):
            return leaks
        return leaks | {gpu: containers[gpu] for gpu in own_gpus}

    def _candidate_sets(self, indexes: frozenset[int], run: CheckRun) -> list[set[str]]:
        """Return the job's GPUs under each order that Slurm may use. Empty if we cannot tell."""
        total = len(run.gpus)
        if _count_devices(run) != total or max(indexes) >= total:
            return []
        machine, gpus = self._open_machine(), need(run.facts.gpus)
        files = {g.address: get_vendor(g).device_file_number(machine, g, gpus) for g in run.gpus}
        if None in files.values():
            return []
        if max(indexes) < total - 1 and self._scheduler_gpu_count(run) != total:
            return []
        by_bus, by_device_file = list(files), sorted(files, key=lambda gpu: files[gpu] or 0)
        return [{order[index] for index in indexes} for order in (by_bus, by_device_file)]

    def _open_machine(self) -> Machine:
        return open_machine(self._inspector.root, self._inspector.probe_state, quick=True)

    def _scheduler_gpu_count(self, run: CheckRun) -> int | None:
        read_at, count = self._cached_gpu_count
        if count is None or time.monotonic() - read_at > GPU_COUNT_CACHE_SECONDS:
            node = self._read_node(run)
            count = node.gpus if node else None
            self._cached_gpu_count = time.monotonic(), count
        return count

    def _read_node(self, run: CheckRun) -> SchedulerNode | None:
        try:
            return self._scheduler.nodes([run.report.node]).get(run.report.node)
        except SchedulerError:
            return None

    def _read_job_state(self, job_id: str) -> JobState | None:
        try:
            return self._scheduler.job_state(job_id)
        except SchedulerError:
            return None


def _count_devices(run: CheckRun, without: Collection[str] = ()) -> int:
    """Return the most devices that Slurm could make of the node's GPUs and their partitions."""
    count = 0
    for gpu in run.gpus:
        if gpu.address in without:
            continue
        vitals = run.facts.known_vitals(gpu.address)
        if vitals and vitals.compute_partition == "MIG":
            count += MAX_MIG_DEVICES
        else:
            count += len(need(run.facts.gpus).kfd.nodes_of(gpu.address)) or 1
    return count
