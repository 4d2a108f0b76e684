"""Reads jobs from `scontrol show job`. Slurm forgets a job some minutes after its end."""

import re

from preflight.model.units import moment
from preflight.scheduler.protocol import JobPlacement, JobState, SchedulerError
from preflight.scheduler.slurm.scontrol import Scontrol

# While these last, `EndTime` is only the time limit.
UNFINISHED = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING")
_RUNNING = re.compile(rf"^ +JobState=({'|'.join(UNFINISHED)})", re.M)
_SHARES_GPUS = re.compile(r"gres[:/](shard|mps)\b")


def job_state(scontrol: Scontrol, job_id: str) -> JobState:
    """Returns whether a job is running, and whether it has only a share of its GPUs."""
    try:
        shown = scontrol.run("show", "job", job_id) if job_id else ""  # no id would list every job
    except SchedulerError as error:
        if "Invalid job id" not in str(error):
            raise
        shown = ""
    return JobState(bool(_RUNNING.search(shown)), bool(_SHARES_GPUS.search(shown)))


def find_job(scontrol: Scontrol, job_id: str) -> JobPlacement:
    """Returns where and when a job ran."""
    blocks = re.split(r"^(?=JobId=\d)", scontrol.run("show", "job", job_id), flags=re.M)[1:]
    # The number of a whole array or heterogeneous job is also that of one of its members.
    own = [block for block in blocks if block.startswith(f"JobId={job_id} ")] or blocks
    if len(own) != 1:
        raise SchedulerError(
            f"Slurm lists {len(own)} jobs as {job_id}; name one, like 123_4 or 123+1"
        )

    def field(pattern: str) -> str:
        found = re.search(pattern, own[0], re.M)
        return found[1] if found else ""

    state, nodes = field(r"^ +JobState=(\S+)"), field(r"^ +NodeList=([^\s(]*)")
    start, end = field(r"^ +StartTime=(\d+) "), field(r"^ +StartTime=\S+ EndTime=(\d+)\b")
    if state == "PENDING" or not (nodes and start):
        raise SchedulerError(f"job {job_id} has no nodes: it is {state or 'in no known state'}")
    ended = moment(int(end)) if end and state not in UNFINISHED else None
    return JobPlacement(field(r"\AJobId=(\d+)"), nodes, moment(int(start)), ended)
