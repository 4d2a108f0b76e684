"""Performs a check run: probes a node, runs its checks and returns the report."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from preflight.checks.base import Node
from preflight.checks.catalogue import run_checks
from preflight.checks.facts import Facts, gather_facts
from preflight.checks.profile_loading import load_profile
from preflight.checks.report_builder import build_telemetry, expected_parts, make_report
from preflight.machine import Machine, ProbeState, open_machine
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight.model.report import AREAS, Report, Status
from preflight.model.settings import Script
from preflight.model.toml_files import suggest

if TYPE_CHECKING:
    from preflight.checks.recheck_cache import CachedRun

# Error rates are measured over this window, so a burst also stays a finding for this long.
HISTORY_MICROSECONDS = 600e6
HISTORY_STEP_MICROSECONDS = 30e6  # the least time between two runs that are kept in the window


class Inspector:
    """Checks one node repeatedly, and keeps recent facts so that checks can measure rates.

    Its `profile` may be replaced at any time. A check run uses the one that it began with.
    """

    def __init__(
        self,
        root: Path | None,
        profile: Profile,
        name: str | None = None,
        scripts: Mapping[str, Script] | None = None,
    ) -> None:
        self.root = root
        self.profile = profile
        self.name = name
        self.scripts = scripts
        self.probe_state = ProbeState()
        self.facts: Facts | None = None  # from the last full run
        self.latest_facts: Facts | None = None  # behind the last report, which may be a recheck's
        self.earlier: list[Facts] = []
        self._has_rechecked = False  # until it has, full runs need not fill the cache
        self._cache: tuple[CachedRun | None, Profile] = None, profile

    def inspect(self, areas: Collection[str] = (), machine: Machine | None = None) -> Report:
        """Probe the node, and run the checks of the named areas, or of all if none is named."""
        for area in areas:
            if area not in AREAS:
                raise PreflightError(f"no area of checks is named '{area}'; {suggest(area, AREAS)}")
        scripts = self.scripts if not areas or "site" in areas else None
        should_cache = self._has_rechecked and not areas and machine is None
        machine = machine or open_machine(self.root, self.probe_state)
        if should_cache:
            machine.track_reads()
        hangs_before, profile = self.probe_state.watchdog.hangs, self.profile
        facts = self.facts = gather_facts(machine, profile, scripts, self.facts)
        report = self._build_report(facts, profile, areas)
        recent = self._recent_facts(facts)
        is_spaced = not recent or facts.sequence - recent[-1].sequence >= HISTORY_STEP_MICROSECONDS
        self.earlier = [*recent, facts] if is_spaced else recent
        self._cache_run(machine, facts, profile, report, facts, hangs_before)
        if areas:
            return report
        # Telemetry is added after caching, or a recheck would report old readings as current.
        return report.model_copy(update={"telemetry": build_telemetry(facts)})

    def recheck(self) -> Report:
        """Check the node quickly, by reading its files again and running no command.

        If no file that could fail the node has changed, the last findings are returned with the
        current time. This may run while `inspect` does.
        """
        self._has_rechecked = True
        full_run, profile = self.facts, self.profile
        cached, cached_profile = self._cache
        if cached and cached.full_run is full_run and cached_profile is profile:
            renewed = cached.renew()
            if renewed and self.facts is full_run:
                self.latest_facts, report = renewed
                return report

        machine = open_machine(self.root, self.probe_state, quick=True)
        hangs_before = self.probe_state.watchdog.hangs
        machine.track_reads()
        facts = gather_facts(machine, profile, self.scripts, full_run)
        report = self._build_report(facts, profile)
        self._cache_run(machine, facts, profile, report, full_run, hangs_before)
        # Under a root, the output of commands is in files too, and so is never stale.
        if report.verdict is not Status.FAIL or self.root:
            return report
        return self._drop_stale(report, profile, full_run)

    def _drop_stale(self, report: Report, profile: Profile, full_run: Facts | None) -> Report:
        """Remove the failures that depend on a command's output from an earlier run.

        They were reported then. To report them as new would undo an operator's release of a node
        that has since been repaired.
        """
        files_only = open_machine(None, replace(self.probe_state, answers={}), quick=True)
        facts = gather_facts(files_only, profile, self.scripts, full_run)
        rerun = run_checks(self._node(facts, profile))
        confirmed = {(f.check, f.component) for f in rerun if f.status is Status.FAIL}
        findings = [
            finding
            for finding in report.findings
            if finding.status is not Status.FAIL or (finding.check, finding.component) in confirmed
        ]
        return report.model_copy(update={"findings": findings})

    def _cache_run(
        self,
        machine: Machine,
        facts: Facts,
        profile: Profile,
        report: Report,
        full_run: Facts | None,
        hangs_before: int,
    ) -> None:
        """Let the next recheck start from this run, unless a hang left some files unread."""
        if machine.read_tracker and full_run is self.facts:
            from preflight.checks.recheck_cache import cache_run  # `preflight check` never needs it

            node = self._node(facts, profile)
            is_complete = hangs_before == self.probe_state.watchdog.hangs
            cached = cache_run(machine, node, report, full_run) if is_complete else None
            self._cache = cached, profile

    def _build_report(self, facts: Facts, profile: Profile, areas: Collection[str] = ()) -> Report:
        self.latest_facts = facts
        report = make_report(facts, self.name, run_checks(self._node(facts, profile), areas))
        return report.with_changes(expected=expected_parts(profile))

    def _node(self, facts: Facts, profile: Profile) -> Node:
        return Node(facts, profile, self._recent_facts(facts))

    def _recent_facts(self, now: Facts) -> list[Facts]:
        """Return this boot's facts within the window, or its last ones if all are older."""
        same_boot = [old for old in self.earlier if old.identity.boot_id == now.identity.boot_id]
        recent = [old for old in same_boot if now.sequence - old.sequence <= HISTORY_MICROSECONDS]
        return recent or same_boot[-1:]


def check_node(
    *,
    root: str | os.PathLike[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
    only: Collection[str] = (),
) -> Report:
    """Check this machine, or the folder or snapshot at `root`. The site's scripts are not run."""
    root_path = Path(root) if root else None
    profile_path = Path(profile) if profile else None
    return Inspector(root_path, load_profile(profile_path, root_path)).inspect(only)
