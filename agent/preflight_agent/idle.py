"""Whether a benchmark would disturb anyone. When unsure, it would."""

import time
from contextlib import suppress

from preflight.checks.facts import Facts
from preflight.checks.gpu.processes import Owner
from preflight.checks.gpu.vendors import vendors_of
from preflight.machine import Machine
from preflight.machine.readings import Gap, GapError
from preflight.model.settings import Settings
from preflight.policy.scheduler_node import SchedulerNode
from preflight.scheduler.factory import agent_scheduler_for
from preflight.scheduler.protocol import SchedulerError
from preflight_agent.check_runs import Look
from preflight_agent.job_gpus import GpuNumbers
from preflight_agent.jobs import Jobs
from preflight_agent.leaked_vram import holders_of
from preflight_agent.switches import why_off, why_paused

SCHEDULER_SECONDS = 10
NOT_JOBS = (Owner.DEAD, Owner.OURS, Owner.STRAY)  # a large stray is waited for by the hold itself


def why_busy(machine: Machine, facts: Facts, node: str, settings: Settings) -> str | None:
    """None if the node is idle."""
    return why_claimed(node, settings) or _gpu_use(machine, facts)


def why_claimed(node: str, settings: Settings) -> str | None:
    """The part of `why_busy` that can be asked while our own benchmark holds the GPUs."""
    return why_forbidden(settings) or _allocation(node, settings)


def why_forbidden(settings: Settings) -> str | None:
    return why_off(settings.state_dir) or why_paused(settings.state_dir)


def free_gpus(look: Look, jobs: Jobs, numbers: GpuNumbers, settings: Settings) -> set[str]:
    """Those that no job is using or has been given, on a node that may be running some."""
    asked_at, node = time.monotonic(), None
    with suppress(SchedulerError):  # then the hooks and the driver are all that there is to go by
        node = _read_node(look.report.node, settings)
    if node and not node.is_busy:
        for visit in jobs.running():
            if visit.began < asked_at:  # it has ended, with no epilog to say so
                jobs.leave(visit.job)
    running = jobs.running()
    if node and node.is_busy and not running:
        return set()
    given = set[str]().union(*(numbers.possibly(visit.job, look) for visit in running))
    return {
        gpu.address
        for gpu in look.gpus
        if gpu.address not in given
        and all(h.owner in NOT_JOBS for h in holders_of(look.facts, gpu.address))
    }


def _gpu_use(machine: Machine, facts: Facts) -> str | None:
    if isinstance(facts.gpus, Gap):
        return f"cannot tell whether GPUs are in use: {facts.gpus}"
    try:
        reasons = (v.why_in_use(machine, facts.gpus) for v in vendors_of(facts.gpus.devices))
        return next(filter(None, reasons), None)
    except GapError as error:
        return f"cannot tell whether GPUs are in use: {error}"


def _allocation(node: str, settings: Settings) -> str | None:
    try:
        found = _read_node(node, settings)
    except SchedulerError as error:
        return f"cannot ask Slurm whether {node} is allocated: {error}"
    if found is None or found.is_idle:
        return None
    return f"Slurm has it as {found.state}"


def _read_node(node: str, settings: Settings) -> SchedulerNode | None:
    """Returns the node as the scheduler has it, or None if the scheduler runs no jobs here.

    Only the controller knows: between two steps, a job has no process on most of its nodes.
    """
    scheduler = agent_scheduler_for(settings, SCHEDULER_SECONDS)
    if not scheduler.runs_jobs_here():
        return None
    if found := scheduler.nodes([node]).get(node):
        return found
    raise SchedulerError("it is not listed")
