"""Which changes to a node's files cannot turn a pass without a fault into one with.

Whatever no rule here names must stay exactly as it was, so a new check is covered from the start.
Each rule names the checks that read its files, and lapses if the profile makes one of them fail
where it would warn.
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
from preflight.checks.gpu.memory import vram_leak
from preflight.checks.gpu.power import USUAL_LIMIT_CELSIUS
from preflight.checks.host.probe import Limit, total_memory
from preflight.checks.kernel.events import classify
from preflight.checks.kernel.excerpt import hardware_lines, records_in
from preflight.checks.kernel.rules import Severity
from preflight.checks.pcie.bus_probe import DEVICES
from preflight.checks.pcie.checks import acs, speed
from preflight.checks.pcie.route_probe import controls_in
from preflight.checks.rdma.rails import partner_of
from preflight.machine import Machine
from preflight.machine.deadlines import Step, by_device
from preflight.machine.files import KERNEL_LOG
from preflight.machine.read_log import Leeway, Sight, Trail
from preflight.machine.readings import Gap, GapError, known, need
from preflight.model.report import Finding, Report, Status
from preflight.model.units import GIB, MIB

# MERGED: Files that the kernel writes once, when it makes them: a PCI id, or a link in KFD's
# topology.  They are a third of what a recheck would read. In sysfs they change only by being made
# anew, all of a device's together, which gives each a new inode. In a folder anybody may write
# them, which inotify tells. On either sign they are read like any other file.


_ITSELF_GOES = 0x400 | 0x800  # IN_DELETE_SELF, IN_MOVE_SELF
_CHANGES = {
    "read": _ITSELF_GOES | 0x2 | 0x4,  # IN_MODIFY, IN_ATTRIB
    "list": _ITSELF_GOES | 0x40 | 0x80 | 0x100 | 0x200,  # IN_MOVED_*, IN_CREATE, IN_DELETE
}
_libc = ctypes.CDLL(None)


class Tripwire:
    """Stays tripped. One that could not be laid counts as tripped."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_CLOEXEC)
        self._is_laid, self._events = self._descriptor >= 0, select.poll()
        if self._is_laid:
            weakref.finalize(self, os.close, self._descriptor)
            self._events.register(self._descriptor, select.POLLIN)

    def lay(self, verb: str, location: bytes) -> None:
        if _libc.inotify_add_watch(self._descriptor, location, _CHANGES[verb]) < 0:
            self._is_laid = False

    def is_tripped(self) -> bool:
        try:
            return not self._is_laid or bool(self._events.poll(0))
        except RuntimeError:  # another thread is looking
            return True


class Constants:
    """Those of one device. Called, it says whether they hold; the first call reads them all."""

    def __init__(self, tripwire: Tripwire) -> None:
        self._tripwire, self._tests = tripwire, list[Callable[[], bool]]()
        self._sample, self._inode = b"", -1

    def add(self, verb: str, location: str, holds: Callable[[], bool]) -> None:
        self._sample = os.fsencode(location)
        self._tripwire.lay(verb, self._sample)
        self._tests.append(holds)

    def __call__(self) -> bool:
        try:
            inode = os.stat(self._sample).st_ino
        except OSError:
            return False
        if inode == self._inode and not self._tripwire.is_tripped():
            return True
        if not all(holds() for holds in self._tests):
            return False
        self._inode = inode
        return True


VRAM_STEP = 64 * MIB  # how current a recheck's figure is; a partition's allowance is a multiple

# Files that can only lead to advice, which may as well be one interval old. They are not read.
ADVICE = {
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

MILD = (Severity.NOISE, Severity.UNKNOWN, Severity.JOB, Severity.HARMLESS)

# What the kernel writes once. Each pattern's group names files that are made and removed together.
CONSTANT = re.compile(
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
    return total_memory(before.decode()) == total_memory(now.decode())


def _has_same_controls(node: Node, before: bytes, now: bytes) -> bool:
    return controls_in(before, "") == controls_in(now, "")


def _is_about_as_full(node: Node, before: bytes, now: bytes) -> bool:
    """Steps are counted from the idle limit, so that none straddles it."""
    limit = vram_leak.thresholds_under(node.profile)["idle_gib"] * GIB
    return (limit - int(before)) // VRAM_STEP == (limit - int(now)) // VRAM_STEP


def _is_under_every_limit(node: Node, before: bytes, now: bytes) -> bool:
    lowest, health = USUAL_LIMIT_CELSIUS, node.facts.gpu_health
    for found in () if isinstance(health, Gap) else health.vitals.values():
        sensors = None if isinstance(found, Gap) else known(found.sensors)
        for sensor in (sensors or {}).values():
            if isinstance(sensor.slowdown_celsius, float | int):
                lowest = min(lowest, sensor.slowdown_celsius)
    return int(now) / 1000 < lowest


# Files that move all the time. They are read, if only to meet a hang, and may change this much.
# That lapses also while one of the checks warns: load or heat may be all that a failure waits for.
MOVING: dict[str, tuple[Callable[[Node, bytes, bytes], bool], tuple[str, ...]]] = {
    r"/proc/uptime": (_has_only_risen, ()),
    r"/proc/meminfo": (_has_same_total, ("host.memory",)),
    r"/config": (_has_same_controls, ()),
    r"/mem_info_vram_used": (_is_about_as_full, ()),
    r"/temp\d+_input": (_is_under_every_limit, ("gpu.temperature",)),
    r"/gpu_busy_percent": (_is_a_number, ("gpu.temperature", "gpu.throttling", "pcie.speed")),
    r"/power1_(?:input|average)": (_is_a_number, ("gpu.throttling",)),
}


class Rules:
    """Those that hold for one pass."""

    def __init__(self, node: Node, findings: Sequence[Finding]) -> None:
        severities = {check: each.severity for check, each in node.profile.checks.items()}
        strict = {check for check, severity in severities.items() if severity == "fail"}
        warning = {
            f.check for f in findings if f.status is Status.WARN and not severities.get(f.check)
        }
        unread = [files for files, checks in ADVICE.items() if strict.isdisjoint(checks)]
        unread += [*_fixed(node), *_idle_pcie(node, strict, warning)]
        self._unread = re.compile(f"(?:{'|'.join(unread)})$")
        self._moving = [
            (re.compile(f"{files}$"), partial(leeway, node))
            for files, (leeway, checks) in MOVING.items()
            if (strict | warning).isdisjoint(checks)
        ]
        self._log_leeway = partial(
            _adds_no_fault, is_strict=any(check.startswith("kernel.") for check in strict)
        )

    def matters(self, sight: Sight) -> bool:
        return not self._unread.search(sight.path)

    def leeway_of(self, path: str) -> Leeway | None:
        if path == KERNEL_LOG:
            return self._log_leeway
        return next((leeway for files, leeway in self._moving if files.search(path)), None)


def _fixed(node: Node) -> list[str]:
    """What is costly to read on a real node, and cannot change unless something else does."""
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
    """Most of a node's files are of its PCIe links, and not all of them can fail this node."""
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
            partners = (partner_of(gpu, node) for gpu in need(node.facts.gpus).devices)
            ports = {hop.address for found in partners if found for hop in found.switch_ports}
            yield f"{_devices_but(ports)}/config"


def _devices_but(addresses: set[str]) -> str:
    return f"{DEVICES}/(?!(?:{'|'.join(map(re.escape, sorted(addresses)))})/)[^/]+"


def _adds_no_fault(before: bytes, now: bytes, is_strict: bool) -> bool:
    """Lines that no rule matches are harmless, and so are those that could at most warn."""
    if not now.startswith(before) or before[-1:] not in (b"", b"\n"):
        return False
    records = records_in(hardware_lines(now[len(before) :].decode(errors="replace")))
    sightings = filter(None, (classify(record.text) for record in records))
    return all(sighting.rule.severity in MILD and not is_strict for sighting in sightings)


# MERGED: A pass that found no fault, kept so that a prolog need only see that nothing has changed.


LONG_AFTER_SECONDS = 1e7


class LastPass:
    def __init__(
        self,
        machine: Machine,
        facts: Facts,
        report: Report,
        full_pass: Facts | None,
        steps: list[list[Step]],
    ) -> None:
        self.full_pass = full_pass  # whose commands' answers it rests on
        self._machine, self._facts, self._report, self._steps = machine, facts, report, steps
        # A record of the kernel log is news only once, so no change may be forgotten or overtaken.
        self._lock, self._stands = threading.Lock(), True

    def renewed(self) -> tuple[Facts, Report] | None:
        """The same facts and findings as of now, or None if the node must be looked at afresh."""
        with self._lock:
            time, sequence = self._machine.now(), self._machine.sequence()
            self._stands = self._stands and self._machine.memory.watch.all_hold(self._steps)
            if not self._stands:
                return None
        uptime, passed = self._report.uptime, max(sequence - self._facts.sequence, 0) / 1e6
        news = {"id": uuid4(), "time": time, "seq": sequence, "uptime": uptime and uptime + passed}
        return replace(self._facts, time=time, sequence=sequence), self._report.model_copy(
            update=news
        )


def remember(
    machine: Machine, node: Node, report: Report, full_pass: Facts | None
) -> LastPass | None:
    """None if a check fails, or would in time: a leak, a reset or a link may only be settling."""
    trail, machine.trail = machine.trail, None
    if trail is None or report.verdict is Status.FAIL:
        return None
    if any(finding.status is Status.FAIL for finding in run_checks(_long_after(node))):
        return None
    steps, constants = _steps(trail, Rules(node, report.findings))
    if not machine.memory.watch.all_hold(by_device(constants)):
        return None
    return LastPass(machine, node.facts, report, full_pass, by_device([*steps, *constants]))


def _steps(trail: Trail, rules: Rules) -> tuple[list[Step], list[Step]]:
    """One for each thing that may change, and one for each device's constants."""
    steps: list[Step] = []
    constants: dict[str, tuple[str, Constants]] = {}
    tripwire = Tripwire()
    for sight, holds in trail.tests(rules.matters, rules.leeway_of):
        found = CONSTANT.fullmatch(sight.path)
        if found and sight.verb != "link" and not isinstance(sight.seen, Gap):
            owner = found[found.lastindex or 0]
            if owner not in constants:
                constants[owner] = sight.path, Constants(tripwire)
            constants[owner][1].add(sight.verb, sight.location, holds)
        else:
            steps.append((sight.path, holds))
    return steps, list(constants.values())


def _long_after(node: Node) -> Node:
    """The node, if only its clocks were to move."""
    facts = replace(node.facts, sequence=node.facts.sequence + int(LONG_AFTER_SECONDS * 1e6))
    if (host := known(facts.host)) and (uptime := known(host.uptime)) is not None:
        facts = replace(facts, host=replace(host, uptime=uptime + LONG_AFTER_SECONDS))
    if (log := known(facts.kernel_log)) and log.clock is not None:
        facts = replace(facts, kernel_log=replace(log, clock=log.clock + LONG_AFTER_SECONDS))
    return Node(facts, node.profile, [node.facts])
