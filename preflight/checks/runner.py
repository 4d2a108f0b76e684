"""Performs a check run: probes a node, runs its checks and returns the report."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from preflight.checks.base import Node
from preflight.checks.catalogue import run_checks, run_checks_before_job
from preflight.checks.facts import Facts, gather_facts
from preflight.checks.profile_loading import load_profile
from preflight.checks.report_builder import build_telemetry, expected_parts, make_report
from preflight.machine import Machine, ProbeState, open_machine
from preflight.machine.deadlines import InlineWatchdog, Probe
from preflight.machine.live import KernelLogReader
from preflight.machine.missing_readings import known
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight.model.report import AREAS, Finding, Report
from preflight.model.settings import Script
from preflight.model.toml_files import suggest

# Error rates are measured over this window, so a burst also stays a finding for this long.
HISTORY_MICROSECONDS = 600e6
HISTORY_STEP_MICROSECONDS = 30e6  # the least time between two runs that are kept in the window
ONE_THREAD_SECONDS = 0.25  # a recheck that takes longer starts again, with a thread for each device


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
        # Held for a full run. Two at once would each find the other's commands still running.
        self._running = threading.Lock()
        self.earlier: list[Facts] = []
        # The last full run, and the kernel log from where that run ended.
        self._last_run: tuple[Facts | None, KernelLogReader | None] = None, None

    @property
    def facts(self) -> Facts | None:
        """The facts of the last full run."""
        return self._last_run[0]

    def inspect(self, areas: Collection[str] = (), machine: Machine | None = None) -> Report:
        """Probe the node, and run the checks of the named areas, or of all if none is named."""
        for area in areas:
            if area not in AREAS:
                raise PreflightError(f"no area of checks is named '{area}'; {suggest(area, AREAS)}")
        scripts = self.scripts if not areas or "site" in areas else None
        profile, log = self.profile, KernelLogReader()
        machine = machine or open_machine(self.root, self.probe_state, log=log)
        with self._running:
            facts = gather_facts(machine, profile, scripts, self.facts)
        self._last_run = facts, log
        recent = self._recent_facts(facts)
        findings = run_checks(Node(facts, profile, recent), areas)
        findings = _with_recorded_findings(findings, machine, profile, areas)
        is_spaced = not recent or facts.sequence - recent[-1].sequence >= HISTORY_STEP_MICROSECONDS
        self.earlier = [*recent, facts] if is_spaced else recent
        return make_report(facts, self.name, findings).with_changes(
            expected=expected_parts(profile), telemetry=None if areas else build_telemetry(facts)
        )

    def recheck(self, suspects: Collection[str] = ()) -> tuple[Report, Facts]:
        """Run the checks that run before a job, without commands. This may overlap `inspect`.

        The report holds only what `run_checks_before_job` returns, and no inventory. Only the files
        that those checks use are read, in one thread. If that is slow, as when a read hangs, all
        files are read under the deadlines of a full run.
        """
        profile, (last, log) = self.profile, self._last_run

        def run(state: ProbeState, is_lazy: bool) -> tuple[Report, Facts]:
            machine = open_machine(self.root, state, quick=True, log=log)
            machine.is_lazy = is_lazy
            facts = gather_facts(machine, profile, last=last)
            node = Node(facts, profile, self._recent_facts(facts))
            findings = run_checks_before_job(node, suspects)
            return make_report(facts, self.name, findings, with_inventory=False), facts

        watchdog = self.probe_state.watchdog
        inline = replace(self.probe_state, watchdog=InlineWatchdog(watchdog))
        probe = Probe("the node", lambda: run(inline, is_lazy=True), ONE_THREAD_SECONDS)
        watchdog.run(probe)
        return known(probe.result) or run(self.probe_state, is_lazy=False)

    def _recent_facts(self, now: Facts) -> list[Facts]:
        """Return this boot's facts within the window, or its last ones if all are older."""
        same_boot = [old for old in self.earlier if old.identity.boot_id == now.identity.boot_id]
        recent = [old for old in same_boot if now.sequence - old.sequence <= HISTORY_MICROSECONDS]
        return recent or same_boot[-1:]


def group_by_check(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Return each check's findings, in the same order."""
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.check, []).append(finding)
    return groups


def dump_profile(profile: Profile) -> dict[str, Any]:
    """Return a profile as a snapshot stores it."""
    return profile.model_dump(mode="json", exclude_defaults=True)


def _with_recorded_findings(
    findings: list[Finding], machine: Machine, profile: Profile, areas: Collection[str]
) -> list[Finding]:
    """Substitute the findings that a snapshot recorded, if it is checked with its own profile."""
    manifest = machine.manifest
    if not (manifest and manifest.findings) or manifest.profile != dump_profile(profile):
        return findings
    groups = (group_by_check(findings) | manifest.findings).values()
    return [finding for group in groups for finding in group if not areas or finding.area in areas]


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
