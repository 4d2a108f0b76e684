"""Which jobs are running here, and what the server has yet to hear of them."""

import re
import threading
import time
from collections import deque
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from itertools import islice
from typing import Literal

from preflight.model.report import JobEvent, clip
from preflight.policy.latched_faults import Part

# MERGED: What a Slurm hook asks the agent, and the answer.


@dataclass(frozen=True)
class Job:
    """From the hook's environment. Empty where Slurm gave nothing. Users write the last two."""

    id: str = ""  # digits
    gpus: str = ""  # SLURM_JOB_GPUS
    user: str = ""
    name: str = ""
    comment: str = ""


@dataclass(frozen=True)
class Ruling:
    """`refuse` makes the hook drain its node with `reason`, which starts with `pf:`. A prolog then
    exits 1. With `admit`, a reason is only logged.
    """

    action: Literal["admit", "refuse"]
    reason: str = ""


KEPT_EVENTS = 2000
EVENTS_PER_REPORT = 500
KEPT_RUNNING = 1000  # with no epilog installed, no job is ever seen to end

Kind = Literal["start", "end", "refused"]


@dataclass
class Visit:
    """A job, and what was already wrong when it began."""

    job: Job
    began: float = field(default_factory=time.monotonic)
    failures: frozenset[Part] = frozenset()
    cluttered: frozenset[str] = frozenset()
    is_repeat: bool = False  # its prolog has run before, with no epilog since
    has_ended: bool = False


class Jobs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[str, Visit] = {}
        self._untold: deque[JobEvent] = deque(maxlen=KEPT_EVENTS)  # the oldest go first

    def arrive(self, job: Job) -> Visit:
        with self._lock:
            visit = self._running[job.id] = Visit(job, is_repeat=job.id in self._running)
            if len(self._running) > KEPT_RUNNING:
                del self._running[next(iter(self._running))]
        return visit

    def leave(self, job: Job) -> Visit:
        """Of a job that began before this agent did, nothing is known."""
        with self._lock:
            return replace(self._running.pop(job.id, Visit(job)), has_ended=True)

    def running(self) -> list[Visit]:
        with self._lock:
            return list(self._running.values())

    def record(self, job: Job, kind: Kind) -> None:
        if not re.fullmatch(r"[0-9]{1,20}", job.id):  # a hook that was run by hand
            return
        event = JobEvent(
            job=job.id,
            event=kind,
            time=datetime.now(timezone.utc),
            user=_label(job.user),
            name=_label(job.name),
            comment=_label(job.comment),
            gpus=_label(job.gpus),
        )
        with self._lock:
            self._untold.append(event)

    def untold(self) -> list[JobEvent]:
        with self._lock:
            return list(islice(self._untold, EVENTS_PER_REPORT))

    def acknowledge(self, events: list[JobEvent]) -> None:
        told = set(map(id, events))
        with self._lock:
            while self._untold and id(self._untold[0]) in told:
                self._untold.popleft()


def _label(text: str) -> str | None:
    """Bytes that are not UTF-8 arrive as surrogates, which no JSON can hold."""
    return clip(text.encode(errors="replace").decode()) or None
