"""Runs every probe on a machine, and gathers their readings as `Facts`."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from preflight.checks.ainic.probe import Ainic, probe_ainics
from preflight.checks.frus import probe_frus
from preflight.checks.gpu.probe import GpuHealth, probe_gpu_health, probe_gpus
from preflight.checks.gpu.readings import Gpu, Gpus, OptionalReading, Vitals
from preflight.checks.host.probe import Filesystem, Host, probe_filesystems, probe_host
from preflight.checks.kernel.probe import LOG_SECONDS, KernelLog, probe_kernel_log
from preflight.checks.numa.probe import Numa, probe_numa
from preflight.checks.pcie.probe import PciBus, Route, probe_pci, probe_routes
from preflight.checks.rdma.probe import Port, Rdma, SlingshotInterface, probe_rdma, probe_slingshot
from preflight.checks.rdma.software_probe import probe_nic_firmware
from preflight.checks.site.probe import ScriptResult, probe_scripts, scripts_timeout
from preflight.checks.software.probe import Versions, probe_software
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.missing_readings import Gap, Lazy, Reading, known, need
from preflight.model.base_record import clip
from preflight.model.fru import Fru
from preflight.model.profile import Profile
from preflight.model.settings import Script

T = TypeVar("T")

SIMULATED_MARKER = "/.preflight/simulated"
FRU_SECONDS = 8.0  # enough to get past one read that hangs
LOADED_PCT = 50  # the utilisation from which a GPU's clocks and PCIe link should be at full speed


@dataclass(frozen=True)
class Identity:
    """Identifies a machine and its current boot."""

    name: str
    machine_id: str | None
    boot_id: str | None
    simulated: bool


@dataclass(frozen=True)
class Facts:
    """Everything that the probes read in one check run."""

    time: datetime
    sequence: int  # in microseconds; it orders the check runs of one boot
    identity: Identity
    bus: PciBus
    host: Reading[Host]
    routes: Reading[dict[str, Reading[Route]]]
    gpus: Reading[Gpus]
    gpu_health: Reading[GpuHealth]
    rdma: Reading[Rdma]
    slingshot: Reading[list[SlingshotInterface]]
    nic_tests: Reading[dict[str, Reading[str | None]]]  # by device: the error, if any
    ainics: Reading[list[Ainic]]
    kernel_log: Reading[KernelLog]
    scripts: Reading[dict[str, ScriptResult]]
    ran_commands: bool
    filesystems: Lazy[Reading[dict[str, Reading[Filesystem]]]] = Lazy()
    numa: Lazy[Reading[Numa]] = Lazy()
    software: Lazy[Reading[Versions]] = Lazy()
    frus: Lazy[dict[str, Fru]] = Lazy()  # by PCI address, with the parts that have since gone

    @property
    def uptime(self) -> Reading[float]:
        return self.host if isinstance(self.host, Gap) else self.host.uptime

    @property
    def is_virtual(self) -> bool:
        """Whether the node is known to be a virtual machine."""
        return not isinstance(self.host, Gap) and self.host.is_virtual

    @property
    def known_gpus(self) -> list[Gpu]:
        """The node's GPUs, or none if they could not be read."""
        return [] if isinstance(self.gpus, Gap) else self.gpus.devices

    @property
    def known_ports(self) -> list[Port]:
        """The node's RDMA ports, or none if they could not be read."""
        return [] if isinstance(self.rdma, Gap) else self.rdma.ports

    def is_in_vm(self, gpu: Gpu) -> bool:
        """Return whether the GPU is in a VM, which may get any part of a board and its links."""
        return gpu.is_virtual or self.is_virtual

    def need_vitals(self, gpu: Gpu) -> Vitals:
        """Return the GPU's sensors and counters, or raise GapError if they could not be read."""
        return need(need(self.gpu_health).vitals[gpu.address])

    def known_vitals(self, address: str) -> Vitals | None:
        """Return the sensors and counters of the GPU at this address, if they could be read."""
        health = known(self.gpu_health)
        return known(health.vitals.get(address)) if health else None

    def is_under_load(self, address: str) -> bool:
        """Return whether the GPU at this address is known to be working hard."""
        vitals = self.known_vitals(address)
        return vitals is not None and (known(vitals.busy_pct) or 0) >= LOADED_PCT

    def same_model(self, gpu: Gpu, read: Callable[[Vitals], OptionalReading[T]]) -> list[T]:
        """Return one reading from each GPU of this model that has it, this GPU included."""
        by_address, gpus = need(self.gpu_health).vitals, need(self.gpus).devices
        peers = (known(by_address[other.address]) for other in gpus if other.model == gpu.model)
        values = (known(read(vitals)) for vitals in peers if vitals)
        return [value for value in values if value is not None]

    def switch_above(self, address: str | None) -> str | None:
        """Return the address of the PCIe switch above a GPU or NIC, or None if none is known."""
        routes = known(self.routes) or {}
        route = known(routes[address]) if address in routes else None
        return route.switch if route else None


def gather_facts(
    machine: Machine,
    profile: Profile | None = None,
    scripts: Mapping[str, Script] | None = None,
    last: Facts | None = None,
) -> Facts:
    """Run every probe, each under a deadline, and return what they read.

    Probes run in parallel, in stages, because some need the results of others. Given the
    `last` facts of this boot, only new kernel log records are read. A recheck, which runs
    no commands, also takes from them what is fixed and costly to read, such as the CPU's model.
    """
    time, sequence = machine.now(), machine.sequence()
    profile, scripts = profile or Profile(), scripts or {}
    watch = machine.probe_state.watchdog

    identity_probe = Probe("the node's name", lambda: probe_identity(machine))
    fixed = None if machine.runs_commands else last
    pci = Probe("the PCI bus", lambda: probe_pci(machine, fixed.bus if fixed else None))
    watch.run(identity_probe, pci)
    identity = known(identity_probe.result) or Identity("unnamed", None, None, simulated=False)
    bus = PciBus({}, pci.result) if isinstance(pci.result, Gap) else pci.result
    last_log, last_frus = None, machine.manifest.frus if machine.manifest else {}
    if last and last.identity.boot_id == identity.boot_id:
        last_log, last_frus = known(last.kernel_log), last.frus
    last_host, last_rdma = (known(fixed.host), known(fixed.rdma)) if fixed else (None, None)

    ignored, rails = profile.rdma.ignore, profile.rdma.rails or ()
    gpus = Probe("the GPUs", lambda: probe_gpus(machine, bus))
    rdma = Probe("the RDMA devices", lambda: probe_rdma(machine, bus, ignored, rails, last_rdma))
    host = Probe("the host", lambda: probe_host(machine, profile.host.boot_flags or (), last_host))
    numa = Probe("the NUMA layout", lambda: machine.defer(probe_numa, machine))
    kernel_log = Probe("the kernel log", lambda: probe_kernel_log(machine, last_log), LOG_SECONDS)
    watch.run(gpus, rdma, host, numa, kernel_log)

    devices = known(gpus.result), known(rdma.result)
    health = Probe("the GPUs' health", lambda: probe_gpu_health(machine, need(gpus.result)))
    ainics = Probe("the AI NICs", lambda: probe_ainics(machine, bus))
    routes = Probe("the PCIe links", lambda: probe_routes(machine, *_addresses(*devices)))
    software = Probe("software versions", lambda: machine.defer(probe_software, machine, *devices))
    mounts = profile.host.mounts
    filesystems = Probe("file systems", lambda: machine.defer(probe_filesystems, machine, mounts))
    timeout = scripts_timeout(scripts)
    site = Probe("the site's scripts", lambda: probe_scripts(machine, scripts), timeout)
    suspect = _nics_with_logged_errors(known(rdma.result), known(kernel_log.result))
    nic_tests = Probe("the NICs that logged an error", lambda: probe_nic_firmware(machine, suspect))
    slingshot = Probe("Slingshot", lambda: probe_slingshot(machine, bus, known(rdma.result)))
    watch.run(health, ainics, routes, software, filesystems, site, nic_tests, slingshot)

    is_virtual = isinstance(host.result, Host) and host.result.is_virtual
    parts = devices[0], known(health.result), devices[1], known(ainics.result), is_virtual
    read_frus = partial(machine.defer, probe_frus, machine, *parts, last_frus)
    frus = Probe("slots and serial numbers", read_frus, FRU_SECONDS)
    watch.run(frus)

    return Facts(
        time=time,
        sequence=sequence,
        identity=identity,
        bus=bus,
        host=host.result,
        filesystems=filesystems.result,
        numa=numa.result,
        routes=routes.result,
        gpus=gpus.result,
        gpu_health=health.result,
        rdma=rdma.result,
        slingshot=slingshot.result,
        nic_tests=nic_tests.result,
        ainics=ainics.result,
        kernel_log=kernel_log.result,
        software=software.result,
        frus=last_frus if isinstance(frus.result, Gap) else frus.result,
        scripts=site.result,
        ran_commands=machine.runs_commands,
    )


def probe_identity(machine: Machine) -> Identity:
    """Read the node's name, its machine id and its boot id."""
    host_name = known(machine.text("/proc/sys/kernel/hostname")) or machine.fallback_name()
    boot_id = known(machine.text("/proc/sys/kernel/random/boot_id"))
    # Diskless nodes share one /etc/machine-id, so use the board's UUID. Only root may read
    # that, so only its hash leaves the node.
    board_uuid = known(machine.text("/sys/class/dmi/id/product_uuid"))
    # Slurm's default node name is the host name without its domain.
    name = re.sub(r"[^A-Za-z0-9_-]", "-", host_name.partition(".")[0]).strip("-")[:64]
    return Identity(
        name=machine.recorded_name() or name or "unnamed",
        machine_id=hashlib.sha256(board_uuid.encode()).hexdigest()[:16] if board_uuid else None,
        boot_id=clip(boot_id) if boot_id else None,
        simulated=not isinstance(machine.read_bytes(SIMULATED_MARKER), Gap),
    )


def _addresses(gpus: Gpus | None, rdma: Rdma | None) -> tuple[list[str], list[str | None]]:
    gpu_addresses = [gpu.address for gpu in gpus.devices] if gpus else []
    return gpu_addresses, [nic.address for nic in rdma.nics] if rdma else []


def _nics_with_logged_errors(rdma: Rdma | None, log: KernelLog | None) -> list[str]:
    """Return the RDMA devices with a suspicious event in this machine's own log since boot."""
    events = log.events if log and log.clock is not None else ()
    parts = {event.latest.part for event in events if event.is_suspicious}
    return [nic.name for nic in (rdma.nics if rdma else ()) if parts & {nic.name, nic.address}]
