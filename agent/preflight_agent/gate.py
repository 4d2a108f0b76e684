"""The agent's answers to the hooks: may a job start here, and did one leave the node fit?"""

import _thread
import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from preflight.checks.gpu.memory import vram_leak
from preflight.checks.gpu.processes import Owner
from preflight.model.api import Concern, Leave
from preflight.model.errors import PreflightError
from preflight.model.problems import describe
from preflight.model.report import Status
from preflight.policy.latched_faults import Part, is_event
from preflight_agent.check_runs import Look
from preflight_agent.ended_jobs import left_by_ended_jobs
from preflight_agent.jobs import Job, Ruling, Visit
from preflight_agent.leaked_vram import Clutter, held_by, holders_of

if TYPE_CHECKING:
    from preflight_agent.agent import Agent


# MERGED: An array job starts many hooks at once. A pass or a question each would make all of them
# late.


T = TypeVar("T")

SIGN_OF_LIFE_SECONDS = 0.5


class _Run(Generic[T]):
    """Leaner than a `Future`, on a path that every job takes."""

    outcome: T | Exception

    def __init__(self) -> None:
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def ends_within(self, seconds: float) -> bool:
        if has_ended := self.unfinished.acquire(timeout=max(seconds, 0)):
            self.unfinished.release()
        return has_ended


class SharedWork(Generic[T]):
    """Work whose callers, while it runs, all get its one result. None of them waits too long."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Hashable, _Run[T]] = {}

    def result(
        self,
        work: Callable[[], T],
        deadline: float,
        about: Hashable = None,
        still_here: Callable[[], None] | None = None,
    ) -> T | None:
        """None if it is late; it goes on all the same. Only work `about` one thing is shared."""
        with self._lock:
            if (run := self._running.get(about)) is None:
                run = _Run()
                # A `Thread` waits for its own start, which every prolog would pay for.
                _thread.start_new_thread(self._do, (work, about, run))
                self._running[about] = run
        while not run.ends_within(min(deadline - time.monotonic(), SIGN_OF_LIFE_SECONDS)):
            if time.monotonic() >= deadline:
                return None
            if still_here:
                still_here()
        if isinstance(run.outcome, Exception):
            raise run.outcome
        return run.outcome

    def _do(self, work: Callable[[], T], about: Hashable, run: _Run[T]) -> None:
        try:
            run.outcome = work()
        except Exception as error:
            run.outcome = error
        with self._lock:  # first, so that whoever has the result and asks again gets a new one
            del self._running[about]
        run.unfinished.release()


# The prolog waits 3 s. The first two are counted from its question, the last from their end.
YIELD_SECONDS = 0.8
RECHECK_SECONDS = 1.8
LEAVE_SECONDS = 1.0
MOMENT_SECONDS = 0.2  # between two looks
MOST_LOOKS = 8

ADMIT = Ruling("admit")

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._looks, self._questions = SharedWork[Look](), SharedWork[Leave]()
        self._lookups, self._ended = SharedWork[set[str]](), SharedWork[dict[str, Clutter]]()

    def before_job(self, job: Job) -> Ruling:
        agent, ruling = self._agent, ADMIT
        visit = agent.jobs.arrive(job)  # first, so that no test of ours starts on its GPUs
        try:
            ruling = self._rule_on_start(visit)
        finally:
            if ruling.action == "refuse":
                agent.jobs.leave(job)
            agent.jobs.record(job, "refused" if ruling.action == "refuse" else "start")
            agent.pace.tell_of_jobs()
        return ruling

    def after_job(self, job: Job, still_here: Callable[[], None]) -> Ruling:
        agent = self._agent
        visit = agent.jobs.leave(job)
        agent.jobs.record(job, "end")
        try:
            return self._rule_on_end(visit, still_here)
        finally:
            agent.pace.tell_of_jobs()

    def _rule_on_start(self, visit: Visit) -> Ruling:
        agent, job, deadline = self._agent, visit.job, time.monotonic() + RECHECK_SECONDS
        agent.stop_work(YIELD_SECONDS)
        look, own = self._look(deadline), set[str]()
        if look:
            look, own = self._wait_for_gpus(visit, look, deadline)
            look = self._confirmed(look, deadline)
            agent.hold.notice_resets(look)
        elif look := agent.lookout.last_pass:
            log.warning("the recheck is slow, so the last pass stands in for it")
        else:
            return Ruling("admit", "admitted unchecked: the agent's first pass has not ended")
        visit.failures, visit.cluttered = frozenset(self._failures(look)), frozenset(look.clutter)
        if own:
            agent.hold.for_clutter({gpu: look.clutter[gpu] for gpu in own})
        is_reset = any(cause.is_reset for cause in agent.hold.causes.values())
        if agent.hold.causes and not (own or is_reset):  # the memory is back, but is untested
            own = self._surely(job, agent.hold.causes.keys() - look.clutter.keys(), look, deadline)

        def concerns_job(check: str, component: str) -> bool:
            """Memory on a GPU that is not the job's does it no harm."""
            if check == "gate.liveness":
                return is_reset or bool(own)
            return check != vram_leak.id or component in own

        word = agent.word
        worries = [why for part, why in self._failures(look).items() if concerns_job(*part)]
        worries += _whys(word.concerns if word else (), concerns_job)
        if (is_reset or own) and (reason := agent.hold.reason):
            worries.append(reason)
        return self._ask(job, look, worries[0], concerns_job) if worries else ADMIT

    def _rule_on_end(self, visit: Visit, still_here: Callable[[], None]) -> Ruling:
        agent, job = self._agent, visit.job
        settled_at = time.monotonic() + agent.settings.settle
        # A look may outlast the settling time a little, or with none there would be no look.
        deadline = max(settled_at, time.monotonic() + RECHECK_SECONDS)
        look, own = None, set[str]()
        while newer := self._look(deadline, with_library=True, still_here=still_here):
            look = self._with_ended_jobs(visit, newer, time.monotonic() + LEAVE_SECONDS)
            own = self._left_behind(visit, look)
            # What was there before the job has had its time.
            if own <= visit.cluttered or time.monotonic() + SIGN_OF_LIFE_SECONDS > settled_at:
                break
            still_here()
            time.sleep(SIGN_OF_LIFE_SECONDS)
        if look is None:
            agent.pace.look_now()
            return Ruling("admit", "not checked after the job: the recheck is slow")
        still_here()
        look = self._confirmed(look, time.monotonic() + RECHECK_SECONDS / 2)
        agent.hold.notice_resets(look)
        if own := own & look.clutter.keys():
            agent.hold.for_clutter({gpu: look.clutter[gpu] for gpu in own})
        worries = [why for part, why in self._failures(look).items() if part not in visit.failures]
        worries += filter(None, [agent.hold.reason])
        if not worries:
            return ADMIT
        still_here()
        return self._ask(job, look, worries[0], lambda check, component: True)

    def _wait_for_gpus(self, visit: Visit, look: Look, deadline: float) -> tuple[Look, set[str]]:
        """The last look, and the job's GPUs on which memory stayed that is not ours."""
        agent, job, look = self._agent, visit.job, self._with_ended_jobs(visit, look, deadline)
        if not look.clutter and not look.ours:
            return look, set()
        first, looks = look, 0
        while True:
            own = self._surely(job, look.clutter.keys(), look, deadline)
            is_known = own <= agent.hold.causes.keys() and (
                looks or not (own and look.reads_vram_by_library)
            )
            # What our worker has held for long will not go while this job waits.
            if is_known and not (look.ours and agent.lookout.leftovers.are_recent):
                return look, own
            if looks == MOST_LOOKS or time.monotonic() + 2 * MOMENT_SECONDS > deadline:
                break
            if (
                looks or not look.reads_vram_by_library
            ):  # the library's last answer may be a minute old
                time.sleep(MOMENT_SECONDS)
            if not (newer := self._look(deadline, with_library=True)):
                break
            look, looks = self._with_ended_jobs(visit, newer, deadline), looks + 1
        # One look is no proof, and memory that is still falling is being given back.
        before, now = first.clutter, look.clutter
        stayed = {gpu for gpu in own & before.keys() if now[gpu].size >= before[gpu].size}
        return look, own if looks and stayed == own else set()

    def _with_ended_jobs(self, visit: Visit, look: Look, deadline: float) -> Look:
        """The look, with the memory that only this job's start or end shows to be left behind."""
        agent, inspector = self._agent, self._agent.lookout.inspector
        if not held_by(lambda holder: holder.owner is Owner.JOB, look.facts, inspector.profile):
            return look
        find = partial(left_by_ended_jobs, visit, look, inspector, agent.gpu_numbers, agent.jobs)
        found = self._ended.result(find, deadline, (visit.job, visit.has_ended))
        return replace(look, clutter=look.clutter | found) if found else look

    def _left_behind(self, visit: Visit, look: Look) -> set[str]:
        if not look.clutter:
            return set()
        job, deadline = visit.job, time.monotonic() + LEAVE_SECONDS
        # Where Slurm's numbers say too little, a leak that is new is taken for this job's.
        leaks = {gpu for gpu, found in look.clutter.items() if not found.stray} - visit.cluttered
        lookup = partial(self._agent.gpu_numbers.possibly, job, look)
        maybe = self._lookups.result(lookup, deadline, job.gpus) if leaks else None
        own = self._surely(job, look.clutter.keys(), look, deadline) | leaks & (maybe or set())
        used = (gpu for gpu in look.clutter for h in holders_of(look.facts, gpu) if h.job == job.id)
        return own.union(used) if job.id else own

    def _surely(self, job: Job, gpus: Collection[str], look: Look, deadline: float) -> set[str]:
        if not gpus:
            return set()
        lookup = partial(self._agent.gpu_numbers.surely, job, gpus, look)
        return self._lookups.result(lookup, deadline, (job.gpus, frozenset(gpus))) or set()

    def _confirmed(self, look: Look, deadline: float) -> Look:
        """Without the conditions that fail for the first time, unless they still do in a moment."""
        told = self._agent.told_failures
        new = {p for p, found in look.failures.items() if p not in told and not is_event(found)}
        if not new:
            return look
        time.sleep(max(0, min(MOMENT_SECONDS, (deadline - time.monotonic()) / 2)))
        second = self._look(deadline)
        if second is None:
            seen = describe(look.failures[min(new)])
            log.warning("not acting on [%s]: the second look, to confirm it, is slow", seen)
            self._agent.pace.look_now()
            return look.without(new)
        seen_twice = told | look.failures.keys()
        once = {
            p for p, found in second.failures.items() if not (p in seen_twice or is_event(found))
        }
        # What has been concluded about memory rests on the first look.
        return Look(second.report, look.facts, look.clutter, look.ours).without(once)

    def _look(
        self,
        deadline: float,
        with_library: bool = False,
        still_here: Callable[[], None] | None = None,
    ) -> Look | None:
        recheck = partial(self._agent.lookout.recheck, with_library)
        return self._looks.result(recheck, deadline, with_library, still_here)

    def _failures(self, look: Look) -> dict[Part, str]:
        """With those of the last full pass that a recheck cannot speak of."""
        last, found = self._agent.lookout.last_pass, look.failures
        if last and last.failures:
            good = (Status.PASS, Status.WARN)
            well = {(f.check, f.component) for f in look.report.findings if f.status in good}
            found = {part: f for part, f in last.failures.items() if part not in well} | found
        return {part: describe(finding) for part, finding in found.items()}

    def _ask(
        self, job: Job, look: Look, worry: str, concerns_job: Callable[[str, str], bool]
    ) -> Ruling:
        """Refuse only with leave that is given at this moment."""
        agent = self._agent
        question = partial(agent.ask_leave, look, job.id, LEAVE_SECONDS)
        about = agent.hold.reason, frozenset(look.failures)
        try:
            leave = self._questions.result(question, time.monotonic() + LEAVE_SECONDS, about)
        except PreflightError as error:
            return Ruling("admit", f"admitted despite [{worry}], because of: {error}")
        if leave is None:
            late = f"no leave within {LEAVE_SECONDS:g} s"
            return Ruling("admit", f"admitted despite [{worry}], because of: {late}")
        if not (whys := _whys(leave.concerns, concerns_job)):
            return ADMIT
        if leave.granted:
            return Ruling("refuse", leave.reason)
        return Ruling("admit", f"{leave.why_not or 'no leave'}: would have refused for {whys[0]}")


def _whys(concerns: Iterable[Concern], concerns_job: Callable[[str, str], bool]) -> list[str]:
    """Return those that bear on this job. No job is refused for a retest."""
    return [c.why for c in concerns if c.kind != "retest" and concerns_job(c.check, c.component)]
