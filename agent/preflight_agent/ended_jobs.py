"""VRAM that looks like a running job's, but that a hook can tell was left by one that has ended.

A container that a job started is outside the job's cgroup, so Slurm does not stop it, and the
checks cannot tell it from one that belongs here. A hook can: Slurm has just given that GPU to
another job, or taken it back.
"""

from functools import cache, partial

from preflight.checks.gpu.processes import Holder, Owner, slurm_steps
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.scheduler.protocol import AgentScheduler, JobState, SchedulerError
from preflight_agent.check_runs import Look
from preflight_agent.job_gpus import GpuNumbers, numbers_of
from preflight_agent.jobs import Jobs, Visit
from preflight_agent.leaked_vram import Clutter, held_by


def left_by_ended_jobs(
    visit: Visit, look: Look, inspector: Inspector, numbers: GpuNumbers, jobs: Jobs
) -> dict[str, Clutter]:
    """By GPU. It asks Slurm only about memory that would be in this job's way."""
    job, held = visit.job, partial(held_by, facts=look.facts, profile=inspector.profile)
    if visit.is_repeat and not visit.has_ended:
        return {}
    seen = {other.job.id: numbers_of(other.job) for other in jobs.running()}
    has_all, state_of = numbers.has_all(job, look), cache(partial(_job_state, numbers.scheduler))

    def is_of_ended_job(holder: Holder) -> bool:
        if holder.owner is not Owner.JOB or not holder.job:
            return False
        if holder.job == job.id:
            return visit.has_ended
        if not has_all:
            return False
        # Its slurmstepd is stuck, unless the two jobs have shards of the same GPUs.
        state = state_of(holder.job)
        return holder.job not in seen if state is None else not state.is_running

    def may_share_gpus(other: str) -> bool:
        are_whole = numbers.are_whole(job, look)
        if are_whole and other in seen and seen[other].isdisjoint(numbers_of(job)):
            return False
        if (state := state_of(other)) is None:
            return True
        return state.is_running and (not are_whole or state.shares_gpus)

    found = held(is_of_ended_job)
    containers = held(lambda holder: holder.owner is Owner.JOB and not holder.job)
    if not (containers and (given := numbers.surely(job, containers.keys(), look))):
        return found
    steps = slurm_steps(open_machine(inspector.root, inspector.memory, quick=True)) or []
    has_begun = any(step.job == job.id and step.name != "extern" for step in steps)
    others = {*seen, *(step.job for step in steps)} - {job.id}
    if (has_begun and not visit.has_ended) or any(map(may_share_gpus, others)):
        return found
    return found | {gpu: containers[gpu] for gpu in given}


def _job_state(scheduler: AgentScheduler, job_id: str) -> JobState | None:
    """Returns a job's state, or None if the scheduler cannot be asked."""
    try:
        return scheduler.job_state(job_id)
    except SchedulerError:
        return None
