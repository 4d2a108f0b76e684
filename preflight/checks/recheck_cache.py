"""Caches a check run without failures, so that a prolog only has to see that no file has changed.

Any file that no rule here names must stay exactly as it was, so a new check is covered from the
start. Each rule names the checks that read its files, and does not apply if the profile makes one
of them fail where it would warn.
"""

import ctypes
import os
import re
import select
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from uuid import uuid4

from preflight.checks.base import Node, run_check
from preflight.checks.catalogue import run_checks
from preflight.checks.facts import Facts
from preflight.checks.gpu.memory_checks import vram_leak
from preflight.checks.gpu.power_checks import DEFAULT_LIMIT_CELSIUS
from preflight.checks.host.probe import Limit, parse_total_memory
from preflight.checks.kernel.events import classify
from preflight.checks.kernel.probe import log_excerpt, parse_excerpt
from preflight.checks.kernel.rules import Severity
from preflight.checks.pcie.checks import acs, speed
from preflight.checks.pcie.probe import PCI_DEVICES, parse_controls
from preflight.checks.rdma.rails import nearest_rail
from preflight.machine import Machine
from preflight.machine.deadlines import ReadTest, group_by_device
from preflight.machine.files import KERNEL_LOG
from preflight.machine.missing_readings import Gap, GapError, known, need
from preflight.machine.read_tracker import ReadTracker, Tolerance, TrackedRead
from preflight.model.report import Finding, Report, Status
from preflight.model.units import GIB, MIB

_SELF_REMOVED = 0x400 | 0x800  # IN_DELETE_SELF, IN_MOVE_SELF
_CHANGES = {
    "read": _SELF_REMOVED | 0x2 | 0x4,  # IN_MODIFY, IN_ATTRIB
    "list": _SELF_REMOVED | 0x40 | 0x80 | 0x100 | 0x200,  # IN_MOVED_*, IN_CREATE, IN_DELETE
}
_libc = ctypes.CDLL(None)


class ChangeWatcher:
    """Watches files with inotify. A change is never forgotten, and a failed watch counts as one."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_CLOEXEC)
        self._is_watching, self._events = self._descriptor >= 0, select.poll()
        if self._is_watching:
            weakref.finalize(self, os.close, self._descriptor)
            self._events.register(self._descriptor, select.POLLIN)

    def watch(self, verb: str, location: bytes) -> None:
        """Start to watch a file that was read, or a folder that was listed."""
        if _libc.inotify_add_watch(self._descriptor, location, _CHANGES[verb]) < 0:
            self._is_watching = False

    def saw_change(self) -> bool:
        """Return whether any watched file may have changed."""
        try:
            return not self._is_watching or bool(self._events.poll(0))
        except RuntimeError:  # another thread is looking
            return True


class ConstantFiles:
    """The files of one device that the kernel writes only once, such as its PCI ids.

    Calling it returns whether they are unchanged. They are a third of what a recheck would read, so
    they are read again only on a sign of change: a new inode, which in sysfs means that the device
    was created again, or an inotify event, for a folder that anybody may write.
    """

    def __init__(self, watcher: ChangeWatcher) -> None:
        self._watcher, self._tests = watcher, list[Callable[[], bool]]()
        self._sample, self._inode = b"", -1

    def add(self, verb: str, location: str, holds: Callable[[], bool]) -> None:
        """Add a file, with the test of whether it is unchanged."""
        self._sample = os.fsencode(location)
        self._watcher.watch(verb, self._sample)
        self._tests.append(holds)

    def __call__(self) -> bool:
        try:
            inode = os.stat(self._sample).st_ino
        except OSError:
            return False
        if inode == self._inode and not self._watcher.saw_change():
            return True
        if not all(holds() for holds in self._tests):
            return False
        self._inode = inode
        return True


VRAM_STEP = 64 * MIB  # how current a recheck's figure is; a partition's allowance is a multiple

# Files that can only cause a warning, which may be one interval old. A recheck does not read them.
ADVISORY_FILES = {
    r"/scaling_governor": ("host.governor",),
    r"/edac/mc/mc\d+/ce_count": ("host.ecc",),
    r"/transparent_hugepage/enabled": ("host.huge_pages",),
    r"/iommu_group(?:/type)?": ("host.iommu",),
    r"/system/node/node\d+/\w+": ("numa.memory", "numa.affinity"),
    r"/aer_dev_(?:correctable|nonfatal)": ("pcie.aer",),
    r"/ports/\d+/(?:hw_)?counters(?:/(?!link_downed$)\w+)?": ("rdma.errors",),
    r"/numa_node": ("numa.affinity",),
    r"/pcie_replay_count": ("gpu.pcie_replays",),
    r"/power1_cap_default": ("gpu.power_cap",),
    r"/temp\d+_label": (),
    r"/freq1_input": (),
    r"/(?:unique_id|serial_number|node_guid|vpd)": (),
    r"/vbios_version": ("software.version",),
    r"/fw_ver": ("software.version", "ainic.firmware"),
}

MILD_SEVERITIES = (Severity.NOISE, Severity.UNKNOWN, Severity.JOB, Severity.HARMLESS)

# What the kernel writes once. Each pattern's group names files that are made and removed together.
CONSTANT_FILES = re.compile(
    r"(/sys/class/kfd/kfd/topology)/nodes/\d+/(?:io_links|(?:io_links/\d+/)?properties)"
    r"|(/sys/bus/pci/devices/[^/]+)/(?:vendor|device|class|max_link_width|max_link_speed)"
    r"|(/sys/bus/pci/devices/[^/]+/)(?:mem_info_vram_total|hwmon|hwmon/\w+/temp\d+_crit)"
    r"|(/sys/class/infiniband/[^/]+)/(?:hca_type|node_type|ports)"
)


def _is_a_number(node: Node, before: bytes, now: bytes) -> bool:
    return now.strip().isdigit()


def _has_only_risen(node: Node, before: bytes, now: bytes) -> bool:
    return float(now.split()[0]) >= float(before.split()[0])


def _has_same_total(node: Node, before: bytes, now: bytes) -> bool:
    return parse_total_memory(before.decode()) == parse_total_memory(now.decode())


def _has_same_controls(node: Node, before: bytes, now: bytes) -> bool:
    return parse_controls(before, "") == parse_controls(now, "")


def _is_about_as_full(node: Node, before: bytes, now: bytes) -> bool:
    """Compare VRAM use in steps, counted from the idle limit so that no step straddles it."""
    limit = vram_leak.thresholds_for(node.profile)["idle_gib"] * GIB
    return (limit - int(before)) // VRAM_STEP == (limit - int(now)) // VRAM_STEP


def _is_under_every_limit(node: Node, before: bytes, now: bytes) -> bool:
    lowest, health = DEFAULT_LIMIT_CELSIUS, node.facts.gpu_health
    for found in () if isinstance(health, Gap) else health.vitals.values():
        sensors = None if isinstance(found, Gap) else known(found.sensors)
        for sensor in (sensors or {}).values():
            if isinstance(sensor.slowdown_celsius, float | int):
                lowest = min(lowest, sensor.slowdown_celsius)
    return int(now) / 1000 < lowest


# Files that change all the time. They are read, if only to meet a hang, and may change this much.
# That lapses also while one of the checks warns: load or heat may be all that a failure waits for.
CHANGING_FILES: dict[str, tuple[Callable[[Node, bytes, bytes], bool], tuple[str, ...]]] = {
    r"/proc/uptime": (_has_only_risen, ()),
    r"/proc/meminfo": (_has_same_total, ("host.memory",)),
    r"/config": (_has_same_controls, ()),
    r"/mem_info_vram_used": (_is_about_as_full, ()),
    r"/temp\d+_input": (_is_under_every_limit, ("gpu.temperature",)),
    r"/gpu_busy_percent": (_is_a_number, ("gpu.temperature", "gpu.throttling", "pcie.speed")),
    r"/power1_(?:input|average)": (_is_a_number, ("gpu.throttling",)),
}


class RecheckRules:
    """Decides which files a recheck reads, and how much each of them may change."""

    def __init__(self, node: Node, findings: Sequence[Finding]) -> None:
        severities = {check: each.severity for check, each in node.profile.checks.items()}
        strict = {check for check, severity in severities.items() if severity == "fail"}
        warning = {
            f.check for f in findings if f.status is Status.WARN and not severities.get(f.check)
        }
        unread = [files for files, checks in ADVISORY_FILES.items() if strict.isdisjoint(checks)]
        unread += [*_fixed(node), *_idle_pcie(node, strict, warning)]
        self._unread = re.compile(f"(?:{'|'.join(unread)})$")
        self._moving = [
            (re.compile(f"{files}$"), partial(tolerance, node))
            for files, (tolerance, checks) in CHANGING_FILES.items()
            if (strict | warning).isdisjoint(checks)
        ]
        self._log_tolerance = partial(
            _adds_no_fault, is_strict=any(check.startswith("kernel.") for check in strict)
        )

    def matters(self, sight: TrackedRead) -> bool:
        """Return whether a change to this file could make a check fail."""
        return not self._unread.search(sight.path)

    def tolerance_for(self, path: str) -> Tolerance | None:
        """Return the test of a harmless change to this file, or None if it may not change."""
        if path == KERNEL_LOG:
            return self._log_tolerance
        return next((tolerance for files, tolerance in self._moving if files.search(path)), None)


def _fixed(node: Node) -> list[str]:
    """Return patterns for files that are costly to read, and change only if something else does."""
    facts = node.facts
    fixed = ["/proc/cpuinfo"]  # reading it wakes every CPU
    if (host := known(facts.host)) and isinstance(host.slurmd_memlock, Limit):
        fixed.append(r"^/proc(?:/\d+/comm)?")  # the search for slurmd, while its own files last
    if (routes := known(facts.routes)) is not None and not isinstance(facts.bus.gap, Gap):
        # What the hundreds of other PCI functions are, for as long as they are listed.
        ours = {*routes, *(card.address for card in known(facts.ainics) or [])}
        fixed.append(f"{_devices_but(ours)}/(?:vendor|device|class)")
    return fixed


def _idle_pcie(node: Node, strict: set[str], warning: set[str]) -> Iterator[str]:
    """Yield patterns for the PCIe files that cannot make this node fail."""
    wanted = node.profile.pcie
    if wanted.gpu_width and wanted.nic_width:
        yield "/max_link_width"
    if wanted.gpu_speed_gts and wanted.nic_speed_gts:
        yield "/max_link_speed"
    if speed.id not in strict and not wanted.nic_speed_gts:
        # A GPU's link fails only when it is slow under load twice running.
        before = (run_check(speed, Node(facts, node.profile)) for facts in node.earlier[-1:])
        if not any(f.status is Status.WARN for findings in before for f in findings):
            yield "/(?:current|max)_link_speed"
    if acs.id not in strict | warning:
        with suppress(GapError, LookupError):
            partners = (nearest_rail(gpu, node) for gpu in need(node.facts.gpus).devices)
            ports = {hop.address for found in partners if found for hop in found.switch_ports}
            yield f"{_devices_but(ports)}/config"


def _devices_but(addresses: set[str]) -> str:
    return f"{PCI_DEVICES}/(?!(?:{'|'.join(map(re.escape, sorted(addresses)))})/)[^/]+"


def _adds_no_fault(before: bytes, now: bytes, is_strict: bool) -> bool:
    """Return whether each new line of the kernel log matches no rule, or could at most warn."""
    if not now.startswith(before) or before[-1:] not in (b"", b"\n"):
        return False
    records = parse_excerpt(log_excerpt(now[len(before) :].decode(errors="replace")))
    sightings = filter(None, (classify(record.text) for record in records))
    return all(
        sighting.rule.severity in MILD_SEVERITIES and not is_strict for sighting in sightings
    )


LONG_AFTER_SECONDS = 1e7


class CachedRun:
    """A check run without failures, with the tests of whether its files have changed."""

    def __init__(
        self,
        machine: Machine,
        facts: Facts,
        report: Report,
        full_run: Facts | None,
        steps: list[list[ReadTest]],
    ) -> None:
        self.full_run = full_run  # the run whose command output it reuses
        self._machine, self._facts, self._report, self._steps = machine, facts, report, steps
        # A record of the kernel log is news only once, so no change may be forgotten or overtaken.
        self._lock, self._is_valid = threading.Lock(), True

    def renew(self) -> tuple[Facts, Report] | None:
        """Return the same facts and findings with the current time, or None if a file changed."""
        with self._lock:
            time, sequence = self._machine.now(), self._machine.sequence()
            self._is_valid = self._is_valid and self._machine.probe_state.watchdog.all_pass(
                self._steps
            )
            if not self._is_valid:
                return None
        uptime, passed = self._report.uptime, max(sequence - self._facts.sequence, 0) / 1e6
        news = {"id": uuid4(), "time": time, "seq": sequence, "uptime": uptime and uptime + passed}
        return replace(self._facts, time=time, sequence=sequence), self._report.model_copy(
            update=news
        )


def cache_run(
    machine: Machine, node: Node, report: Report, full_run: Facts | None
) -> CachedRun | None:
    """Cache a check run, or return None if a check fails now or would fail as time passes.

    A leak, a reset or a link that is down only warns at first, while it may be settling.
    """
    trail, machine.read_tracker = machine.read_tracker, None
    if trail is None or report.verdict is Status.FAIL:
        return None
    if any(finding.status is Status.FAIL for finding in run_checks(_long_after(node))):
        return None
    steps, constants = _steps(trail, RecheckRules(node, report.findings))
    if not machine.probe_state.watchdog.all_pass(group_by_device(constants)):
        return None
    return CachedRun(machine, node.facts, report, full_run, group_by_device([*steps, *constants]))


def _steps(trail: ReadTracker, rules: RecheckRules) -> tuple[list[ReadTest], list[ReadTest]]:
    """Return a test for each file that may change, and one for each device's constant files."""
    steps: list[ReadTest] = []
    constants: dict[str, tuple[str, ConstantFiles]] = {}
    watcher = ChangeWatcher()
    for sight, holds in trail.tests(rules.matters, rules.tolerance_for):
        found = CONSTANT_FILES.fullmatch(sight.path)
        if found and sight.verb != "link" and not isinstance(sight.seen, Gap):
            owner = found[found.lastindex or 0]
            if owner not in constants:
                constants[owner] = sight.path, ConstantFiles(watcher)
            constants[owner][1].add(sight.verb, sight.location, holds)
        else:
            steps.append((sight.path, holds))
    return steps, list(constants.values())


def _long_after(node: Node) -> Node:
    """Return the node as it would be much later, if only its clocks were to move."""
    facts = replace(node.facts, sequence=node.facts.sequence + int(LONG_AFTER_SECONDS * 1e6))
    if (host := known(facts.host)) and (uptime := known(host.uptime)) is not None:
        facts = replace(facts, host=replace(host, uptime=uptime + LONG_AFTER_SECONDS))
    if (log := known(facts.kernel_log)) and log.clock is not None:
        facts = replace(facts, kernel_log=replace(log, clock=log.clock + LONG_AFTER_SECONDS))
    return Node(facts, node.profile, [node.facts])
