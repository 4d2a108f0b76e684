"""Asks Slurm where and when a job ran."""

import re
from datetime import datetime
from typing import NamedTuple

from preflight.scheduler.slurm import Slurm, SlurmError
from preflight.units import moment

# While these last, `EndTime` is only the time limit.
UNFINISHED = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING")


class SlurmJob(NamedTuple):
    id: str  # its own number, even if it is an array's task or a heterogeneous job's component
    nodes: str
    start: datetime
    end: datetime | None


def find_job(slurm: Slurm, job_id: str) -> SlurmJob:
    """Slurm forgets a job some minutes after its end."""
    blocks = re.split(r"^(?=JobId=\d)", slurm.run("show", "job", job_id), flags=re.M)[1:]
    # The number of a whole array or heterogeneous job is also that of one of its members.
    own = [block for block in blocks if block.startswith(f"JobId={job_id} ")] or blocks
    if len(own) != 1:
        raise SlurmError(f"Slurm lists {len(own)} jobs as {job_id}; name one, like 123_4 or 123+1")

    def field(pattern: str) -> str:
        found = re.search(pattern, own[0], re.M)
        return found[1] if found else ""

    state, nodes = field(r"^ +JobState=(\S+)"), field(r"^ +NodeList=([^\s(]*)")
    start, end = field(r"^ +StartTime=(\d+) "), field(r"^ +StartTime=\S+ EndTime=(\d+)\b")
    if state == "PENDING" or not (nodes and start):
        raise SlurmError(f"job {job_id} has no nodes: it is {state or 'in no known state'}")
    ended = moment(int(end)) if end and state not in UNFINISHED else None
    return SlurmJob(field(r"\AJobId=(\d+)"), nodes, moment(int(start)), ended)
