"""Everything that one pass over a machine learnt."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from preflight.checks.ainic.probe import Ainic, probe_ainics
from preflight.checks.gpu.probe import GpuHealth, probe_gpu_health, probe_gpus
from preflight.checks.gpu.readings import Gpus
from preflight.checks.host.probe import Host, probe_host
from preflight.checks.host.storage_probe import Filesystem, probe_filesystems
from preflight.checks.kernel.probe import LOG_SECONDS, KernelLog, probe_kernel_log
from preflight.checks.numa.probe import Numa, probe_numa
from preflight.checks.pcie.bus_probe import PciBus, probe_pci
from preflight.checks.pcie.route_probe import Route, probe_routes
from preflight.checks.rdma.probe import Rdma, probe_rdma
from preflight.checks.rdma.slingshot_probe import Interface, probe_slingshot
from preflight.checks.rdma.software_probe import try_devices
from preflight.checks.site.probe import ScriptResult, longest_wait, probe_scripts
from preflight.checks.software.probe import Versions, probe_software
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.readings import Gap, Reading, known, need
from preflight.model.profile import Profile
from preflight.model.report import clip
from preflight.model.settings import Script

# MERGED: Which machine this is, and which boot of it.


SIMULATED_MARKER = "/.preflight/simulated"


@dataclass(frozen=True)
class Identity:
    name: str
    machine_id: str | None
    boot_id: str | None
    simulated: bool


def probe_identity(machine: Machine) -> Identity:
    host_name = known(machine.text("/proc/sys/kernel/hostname")) or machine.fallback_name()
    boot_id = known(machine.text("/proc/sys/kernel/random/boot_id"))
    # The board's id, since diskless nodes share one /etc/machine-id. Only root may read it,
    # so only its hash leaves the node.
    board = known(machine.text("/sys/class/dmi/id/product_uuid"))
    return Identity(
        name=machine.recorded_name() or _short_name(host_name),
        machine_id=hashlib.sha256(board.encode()).hexdigest()[:16] if board else None,
        boot_id=clip(boot_id) if boot_id else None,
        simulated=not isinstance(machine.read_bytes(SIMULATED_MARKER), Gap),
    )


def _short_name(host_name: str) -> str:
    """Slurm's default node name is the host name without its domain."""
    name = re.sub(r"[^A-Za-z0-9_-]", "-", host_name.partition(".")[0])
    return name.strip("-")[:64] or "unnamed"


@dataclass(frozen=True)
class Facts:
    time: datetime
    sequence: int
    identity: Identity
    bus: PciBus
    host: Reading[Host]
    filesystems: Reading[dict[str, Reading[Filesystem]]]
    numa: Reading[Numa]
    routes: Reading[dict[str, Reading[Route]]]
    gpus: Reading[Gpus]
    gpu_health: Reading[GpuHealth]
    rdma: Reading[Rdma]
    slingshot: Reading[list[Interface]]
    nic_tests: Reading[dict[str, Reading[str | None]]]  # by device: why it did not answer
    ainics: Reading[list[Ainic]]
    kernel_log: Reading[KernelLog]
    software: Reading[Versions]
    scripts: Reading[dict[str, ScriptResult]]

    @property
    def uptime(self) -> Reading[float]:
        return self.host if isinstance(self.host, Gap) else self.host.uptime

    @property
    def is_virtual(self) -> bool:
        """Whether it is known to be a virtual machine."""
        return not isinstance(self.host, Gap) and self.host.is_virtual

    def switch_above(self, address: str | None) -> str | None:
        routes = known(self.routes) or {}
        route = known(routes[address]) if address in routes else None
        return route.switch if route else None


def gather_facts(
    machine: Machine,
    profile: Profile | None = None,
    scripts: Mapping[str, Script] | None = None,
    last: Facts | None = None,
) -> Facts:
    """Probes run side by side, in three waves, since some start from what others found."""
    time, sequence = machine.now(), machine.sequence()
    wanted, watch = profile or Profile(), machine.memory.watch

    identity = Probe("the node's name", lambda: probe_identity(machine))
    pci = Probe("the PCI bus", lambda: probe_pci(machine))
    watch.run(identity, pci)
    who = known(identity.result) or Identity("unnamed", None, None, simulated=False)
    bus = PciBus({}, pci.result) if isinstance(pci.result, Gap) else pci.result
    same_boot = last if last and last.identity.boot_id == who.boot_id else None
    log_so_far = known(same_boot.kernel_log) if same_boot else None

    rails = wanted.rdma.rails or ()
    gpus = Probe("the GPUs", lambda: probe_gpus(machine, bus))
    rdma = Probe("the RDMA devices", lambda: probe_rdma(machine, bus, wanted.rdma.ignore, rails))
    host = Probe("the host", lambda: probe_host(machine, wanted.host.boot_flags or ()))
    numa = Probe("the NUMA layout", lambda: probe_numa(machine))
    kernel_log = Probe("the kernel log", lambda: probe_kernel_log(machine, log_so_far), LOG_SECONDS)
    watch.run(gpus, rdma, host, numa, kernel_log)

    devices = known(gpus.result), known(rdma.result)
    health = Probe("the GPUs' health", lambda: probe_gpu_health(machine, need(gpus.result)))
    ainics = Probe("the AI NICs", lambda: probe_ainics(machine, bus))
    routes = Probe("the PCIe links", lambda: probe_routes(machine, *devices))
    software = Probe("software versions", lambda: probe_software(machine, *devices))
    filesystems = Probe("file systems", lambda: probe_filesystems(machine, wanted.host.mounts))
    site = Probe(
        "the site's scripts",
        lambda: probe_scripts(machine, scripts or {}),
        seconds=longest_wait(scripts or {}),
    )
    suspects = _suspect_nics(known(rdma.result), known(kernel_log.result))
    nic_tests = Probe("the NICs that logged an error", lambda: try_devices(machine, suspects))
    slingshot = Probe("Slingshot", lambda: probe_slingshot(machine, bus, known(rdma.result)))
    watch.run(health, ainics, routes, software, filesystems, site, nic_tests, slingshot)

    return Facts(
        time=time,
        sequence=sequence,
        identity=who,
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
        scripts=site.result,
    )


def _suspect_nics(rdma: Rdma | None, log: KernelLog | None) -> list[str]:
    """Return the RDMA devices that this machine's own log has cast doubt on since it booted."""
    events = log.events if log and log.clock is not None else ()
    parts = {event.latest.part for event in events if event.is_suspicious}
    return [nic.name for nic in (rdma.nics if rdma else ()) if parts & {nic.name, nic.address}]
