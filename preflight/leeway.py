"""Which changes to a node's files cannot turn a pass without a fault into one with.

Whatever no rule here names must stay exactly as it was, so a new check is covered from the start.
Each rule names the checks that read its files, and lapses if the profile makes one of them fail
where it would warn.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from preflight.checks.base import Node, run_check
from preflight.checks.gpu.memory import vram_leak
from preflight.checks.gpu.power import USUAL_LIMIT_CELSIUS
from preflight.checks.pairing import partner_of
from preflight.checks.pcie_links import speed
from preflight.checks.pcie_traffic import acs
from preflight.kernel_log.classify import classify
from preflight.kernel_log.excerpt import hardware_lines, records_in
from preflight.kernel_log.rules import Severity
from preflight.machine.files import KERNEL_LOG
from preflight.machine.trail import Leeway, Sight
from preflight.model import Finding, Status
from preflight.probes.host import Limit, total_memory
from preflight.probes.pci import DEVICES
from preflight.probes.pcie import controls_in
from preflight.readings import Gap, GapError, known, need
from preflight.units import GIB, MIB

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
