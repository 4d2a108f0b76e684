"""Reads jobs from `scontrol show job`. Slurm forgets a job some minutes after its end."""

import re

from preflight.model.units import to_datetime
from preflight.scheduler.protocol import JobPlacement, JobState, SchedulerError
from preflight.scheduler.slurm.scontrol import Scontrol

# In these states, `EndTime` is only the time limit.
UNFINISHED_STATES = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING")
_RUNNING = re.compile(rf"^ +JobState=({'|'.join(UNFINISHED_STATES)})", re.M)
_SHARES_GPUS = re.compile(r"gres[:/](shard|mps)\b")


def job_state(scontrol: Scontrol, job_id: str) -> JobState:
    """Return whether a job is running, and whether it has only a share of its GPUs."""
    try:
        # With no id, scontrol would list every job.
        output = scontrol.run("show", "job", job_id) if job_id else ""
    except SchedulerError as error:
        if "Invalid job id" not in str(error):
            raise
        output = ""
    return JobState(bool(_RUNNING.search(output)), bool(_SHARES_GPUS.search(output)))


def find_job(scontrol: Scontrol, job_id: str) -> JobPlacement:
    """Return where and when a job ran."""
    blocks = re.split(r"^(?=JobId=\d)", scontrol.run("show", "job", job_id), flags=re.M)[1:]
    # The number of a whole array or heterogeneous job is also that of one of its members.
    matches = [block for block in blocks if block.startswith(f"JobId={job_id} ")] or blocks
    if len(matches) != 1:
        raise SchedulerError(
            f"Slurm lists {len(matches)} jobs as {job_id}; name one, like 123_4 or 123+1"
        )

    def field(pattern: str) -> str:
        found = re.search(pattern, matches[0], re.M)
        return found[1] if found else ""

    state, nodes = field(r"^ +JobState=(\S+)"), field(r"^ +NodeList=([^\s(]*)")
    start, end = field(r"^ +StartTime=(\d+) "), field(r"^ +StartTime=\S+ EndTime=(\d+)\b")
    if state == "PENDING" or not (nodes and start):
        raise SchedulerError(f"job {job_id} has no nodes: its state is {state or 'not known'}")
    ended = to_datetime(int(end)) if end and state not in UNFINISHED_STATES else None
    return JobPlacement(field(r"\AJobId=(\d+)"), nodes, to_datetime(int(start)), ended)
