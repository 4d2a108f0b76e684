"""Why the node must pass a liveness test before its next job: a GPU reset, or unreleased VRAM."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from pydantic import Field

from preflight.checks.kernel import checks
from preflight.checks.kernel.events import Event
from preflight.checks.kernel.rules import RESETS
from preflight.machine.readings import known
from preflight.model.report import WHOLE_NODE, Record, Status, clip
from preflight_agent import own_drain
from preflight_agent.check_runs import Look
from preflight_agent.leaked_vram import Clutter
from preflight_agent.state_file import Memo

log = logging.getLogger(__name__)


class Cause(Record):
    why: str
    is_reset: bool = False  # and so may concern any job, whichever GPUs it has
    passes_owed: int = 1


class Held(Record):
    boot_id: str | None = None
    causes: dict[str, Cause] = Field(default_factory=dict)  # by GPU
    resets: dict[str, int] = Field(default_factory=dict)  # the last that each GPU was held for


class Hold:
    """Hooks change it in memory only. The agent's loop saves it."""

    def __init__(self, folder: Path | None) -> None:
        self._memo, self._lock = Memo(folder, "hold.json", Held()), threading.Lock()
        self._held = self._memo.load()
        self._stands_until, self.began_at = 0.0, time.monotonic()

    @property
    def causes(self) -> Mapping[str, Cause]:
        return self._held.causes

    @property
    def reason(self) -> str | None:
        causes = sorted(self.causes.items(), key=lambda item: not item[1].is_reset)
        if not causes:
            return None
        more = f" (and {len(causes) - 1} more)" if len(causes) > 1 else ""
        return clip(f"GPU {causes[0][0]} {causes[0][1].why}{more}")

    @property
    def may_end(self) -> bool:
        return time.monotonic() >= self._stands_until

    def prolong(self) -> None:
        """A hook is about to drain the node for it, and must not be overtaken by the release."""
        self._stands_until = time.monotonic() + own_drain.HOOK_SECONDS

    def notice_resets(self, look: Look) -> None:
        """A reboot ends every hold."""
        if look.report.boot_id not in (None, self._held.boot_id):
            with self._lock:
                self._held = Held(boot_id=look.report.boot_id)
        if not (resets := last_lines(look, lambda event: event.latest.meaning in RESETS)):
            return
        cause = Cause(why="was reset, and must pass a liveness test", is_reset=True)
        with self._lock:
            seen = self._held.resets
            new = {gpu: mark for gpu, mark in resets.items() if mark > seen.get(gpu, -1)}
            if new:
                self._add(dict.fromkeys(new, cause), resets=seen | new)

    def for_clutter(self, clutter: Mapping[str, Clutter]) -> None:
        with self._lock:
            new = clutter.keys() - self.causes.keys()
            if causes := {gpu: Cause(why=f"has {clutter[gpu]}, expected none") for gpu in new}:
                self._add(dict(sorted(causes.items())))

    def for_failed_test(self, gpus: Collection[str], passes_owed: int) -> None:
        cause = Cause(why="failed its liveness test", is_reset=True, passes_owed=passes_owed)
        with self._lock:
            self._add(dict.fromkeys(gpus, cause))

    def count_pass(
        self, gpu: str, tested_for: Cause | None, how: str, is_enough: bool = False
    ) -> None:
        """A test says nothing of a cause that arose while it ran."""
        with self._lock:
            if tested_for is None or self.causes.get(gpu) is not tested_for:
                return
            causes = {other: cause for other, cause in self.causes.items() if other != gpu}
            if tested_for.passes_owed > 1 and not is_enough:
                owed = {"passes_owed": tested_for.passes_owed - 1}
                causes[gpu] = tested_for.model_copy(update=owed)
            else:
                log.warning("GPU %s is no longer held: %s", gpu, how)
            self._held = self._held.model_copy(update={"causes": causes})

    def save(self) -> None:
        held = self._held
        self._memo.save(held if held.causes or held.resets else Held())

    def _add(self, causes: dict[str, Cause], **changes: object) -> None:
        for gpu, cause in causes.items():
            if self.causes.get(gpu) != cause:
                log.warning("holding the node: GPU %s %s", gpu, cause.why)
        self._held = self._held.model_copy(update={"causes": {**self.causes, **causes}, **changes})
        self.began_at = time.monotonic()
        self.prolong()


def last_lines(look: Look, is_wanted: Callable[[Event], bool]) -> dict[str, int]:
    """Return for each GPU the number of its last such line in the kernel log.

    A line counts for as long as `kernel.gpu` warns of it, so neither an old one nor one that the
    profile ignores does. One that names no GPU counts for all.
    """
    kernel_log, marks = known(look.facts.kernel_log), dict[str, int]()
    for event in kernel_log.events if kernel_log else ():
        line = event.latest
        if line.area == "gpu" and is_wanted(event) and not event.earlier_boot:
            marks[line.part] = max(marks.get(line.part, 0), line.record.number or event.count)
    if not marks:
        return {}
    told = {
        finding.component
        for finding in look.report.findings
        if finding.check == checks.gpu.id and finding.status in (Status.WARN, Status.FAIL)
    }
    # A GPU that only drives a display is reset without harm to any job.
    lines = {
        gpu.address: [
            marks[part] for part in (gpu.address, WHOLE_NODE) if part in told & marks.keys()
        ]
        for gpu in look.gpus
    }
    return {address: max(numbers) for address, numbers in lines.items() if numbers}
