"""One pass over a node: probe, check, report."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from preflight.checks.base import Node
from preflight.checks.catalogue import run_checks
from preflight.checks.facts import Facts, gather_facts
from preflight.checks.profiles.loading import load_profile
from preflight.checks.reporting import expected_by, make_report, telemetry_of
from preflight.machine import Machine, Memory, open_machine
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight.model.report import AREAS, Finding, Report, Status
from preflight.model.settings import Script
from preflight.model.toml_files import suggest

if TYPE_CHECKING:
    from preflight.checks.recheck_cache import LastPass

# Rates are taken over this window, which is therefore also how long a burst stays a finding.
WINDOW_MICROSECONDS = 600e6
SPACING_MICROSECONDS = 30e6


class Inspector:
    """Checks one node again and again, remembering what it saw.

    Its `profile` may be replaced at any time. A pass goes by the one that it began with.
    """

    def __init__(
        self,
        root: Path | None,
        profile: Profile,
        name: str | None = None,
        scripts: Mapping[str, Script] | None = None,
    ) -> None:
        self.root, self.profile, self.name, self.scripts = root, profile, name, scripts
        self.memory = Memory()
        self.facts: Facts | None = None  # of the last full pass
        self.latest_facts: Facts | None = None  # those that the last report rests on
        self.earlier: list[Facts] = []
        self._is_rechecked = False  # until it is, no pass need prepare for that
        self._last_pass: tuple[LastPass | None, Profile] = None, profile

    def inspect(self, areas: Collection[str] = (), machine: Machine | None = None) -> Report:
        for area in areas:
            if area not in AREAS:
                raise PreflightError(f"there is no area '{area}'; {suggest(area, AREAS)}")
        scripts = self.scripts if not areas or "site" in areas else None
        is_whole = not areas and machine is None
        machine = machine or open_machine(self.root, self.memory)
        if self._is_rechecked and is_whole:
            machine.leave_trail()
        hangs, profile = self.memory.watch.hangs, self.profile
        facts = self.facts = gather_facts(machine, profile, scripts, self.facts)
        report = self._judge(facts, profile, areas)
        recent = self._recent(facts)
        is_spaced = not recent or facts.sequence - recent[-1].sequence >= SPACING_MICROSECONDS
        self.earlier = [*recent, facts] if is_spaced else recent
        self._keep(machine, facts, profile, report, facts, hangs)
        # Not in what is kept: a recheck would tell old figures as news.
        return report if areas else report.model_copy(update={"telemetry": telemetry_of(facts)})

    def recheck(self) -> Report:
        """Files are read afresh and no command is run. It may overlap `inspect`.

        If none that could fail the node has changed, the last findings are given again as news.

        A failure that rests on a command's earlier answer is left out. It was reported then, and
        telling it as news would undo an operator's release of a node that has since been repaired.
        """
        self._is_rechecked = True
        full_pass, profile, (last, judged_by) = self.facts, self.profile, self._last_pass
        stands = last and last.full_pass is full_pass and judged_by is profile
        renewed = last.renewed() if last and stands else None
        if renewed and self.facts is full_pass:
            self.latest_facts, report = renewed
            return report

        machine, hangs = open_machine(self.root, self.memory, quick=True), self.memory.watch.hangs
        machine.leave_trail()
        facts = gather_facts(machine, profile, self.scripts, full_pass)
        report = self._judge(facts, profile)
        self._keep(machine, facts, profile, report, full_pass, hangs)
        if report.verdict is not Status.FAIL or self.root:  # whose answers are files too
            return report
        machine = open_machine(None, replace(self.memory, answers={}), quick=True)
        by_files = self._findings(gather_facts(machine, profile, self.scripts, full_pass), profile)
        fresh = {(f.check, f.component) for f in by_files if f.status is Status.FAIL}
        kept = [
            f
            for f in report.findings
            if f.status is not Status.FAIL or (f.check, f.component) in fresh
        ]
        return report.model_copy(update={"findings": kept})

    def _keep(
        self,
        machine: Machine,
        facts: Facts,
        profile: Profile,
        report: Report,
        full_pass: Facts | None,
        hangs: int,
    ) -> None:
        """Let the next recheck start from this pass, unless a hang cut its trail short."""
        if machine.trail and full_pass is self.facts:
            from preflight.checks.recheck_cache import remember  # `preflight check` never needs it

            node = Node(facts, profile, self._recent(facts))
            is_whole = hangs == self.memory.watch.hangs
            last = remember(machine, node, report, full_pass) if is_whole else None
            self._last_pass = last, profile

    def _judge(self, facts: Facts, profile: Profile, areas: Collection[str] = ()) -> Report:
        self.latest_facts = facts
        report = make_report(facts, self.name, self._findings(facts, profile, areas))
        return report.but(expected=expected_by(profile))

    def _findings(
        self, facts: Facts, profile: Profile, areas: Collection[str] = ()
    ) -> list[Finding]:
        return run_checks(Node(facts, profile, self._recent(facts)), areas)

    def _recent(self, now: Facts) -> list[Facts]:
        """The window's passes; the last one if the interval is longer than the window."""
        this_boot = [f for f in self.earlier if f.identity.boot_id == now.identity.boot_id]
        within = [f for f in this_boot if now.sequence - f.sequence <= WINDOW_MICROSECONDS]
        return within or this_boot[-1:]


def check_node(
    *,
    root: str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
    only: Collection[str] = (),
) -> Report:
    """Check this machine, or the folder or snapshot at `root`. The site's scripts are not run."""
    where = Path(root) if root else None
    return Inspector(where, load_profile(Path(profile) if profile else None, where)).inspect(only)
