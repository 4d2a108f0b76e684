"""Finds the node's GPUs, and has each vendor read the health of its own."""

import re
from dataclasses import dataclass, field, replace
from functools import partial

from preflight.checks.gpu.kfd_probe import probe_kfd
from preflight.checks.gpu.process_probe import VramHolder, probe_holders, sees_every_process
from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import GpuVendor, VramByProcess
from preflight.checks.gpu.vendors import VENDORS, get_vendors
from preflight.checks.pcie.bus_probe import PciBus, PciFunction, read_driver_name, read_numa_node
from preflight.checks.rdma.software_probe import GpuDirect
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.readings import Gap, Reading, need

PORTABLE_CHASSIS = {8, 9, 10, 14, 30, 31, 32}  # SMBIOS chassis types


@dataclass(frozen=True)
class GpuHealth:
    """The readings and processes of all GPUs, each by PCI address."""

    vitals: dict[str, Reading[Vitals]] = field(default_factory=dict)
    holders: dict[str, Reading[list[VramHolder]]] = field(default_factory=dict)
    xgmi_peers: dict[str, Reading[frozenset[str]]] = field(default_factory=dict)
    hung_libraries: dict[str, float] = field(default_factory=dict)  # seconds, by library
    sees_every_process: bool = False  # read only if a vendor's list of processes may be partial

    def busy_pct(self, address: str) -> Reading[int]:
        """Return the GPU's utilisation, or a gap if it has none."""
        missing = Gap("absent", f"the utilisation of {address}", "is not reported")
        vitals = self.vitals.get(address, missing)
        busy = vitals if isinstance(vitals, Gap) else vitals.busy_pct
        return missing if busy is None else busy


def probe_gpus(machine: Machine, bus: PciBus) -> Gpus:
    """Return the GPUs that some vendor recognises, in the order of their addresses."""
    kfd = probe_kfd(machine)
    # A laptop's second graphics chip has the same PCI class as a data-centre GPU.
    is_portable = machine.number("/sys/class/dmi/id/chassis_type") in PORTABLE_CHASSIS
    gpus = [
        _read_gpu(machine, function, read_driver_name(machine, function))
        for function in bus.functions.values()
        if _is_gpu(function) and not is_portable
    ]
    if isinstance(bus.gap, Gap):
        # Part of the bus is unreadable, so add the GPUs that only the driver lists.
        for vendor in VENDORS.values():
            missing = vendor.missing_from_bus(Gpus(gpus, kfd))
            gpus += [_read_gpu(machine, function, vendor.driver) for function in missing]
    return Gpus(sorted(gpus, key=lambda gpu: gpu.address), kfd)


def find_vendors_on_bus(bus: PciBus) -> list[GpuVendor]:
    """Return the vendors that have a GPU on the bus."""
    ids = {function.vendor for function in bus.functions.values() if _is_gpu(function)}
    return [VENDORS[pci_id] for pci_id in sorted(ids)]


def probe_gpu_health(machine: Machine, gpus: Gpus) -> GpuHealth:
    """Read every GPU's sensors and counters, and then the processes that use it."""
    if not gpus.devices:
        return GpuHealth()
    vendors = get_vendors(gpus.devices)
    probes = [
        Probe("the GPUs' health", partial(vendor.read_health, machine, gpus)) for vendor in vendors
    ]
    machine.probe_state.watchdog.run(*probes)
    results = [need(probe.result) for probe in probes]
    health = GpuHealth()
    for result in results:
        health.vitals.update(result.vitals)
        health.xgmi_peers.update(result.xgmi_peers)
        health.hung_libraries.update(result.hung_libraries)

    def find_holders() -> dict[str, Reading[list[VramHolder]]]:
        vram: VramByProcess = {}
        for result in results:
            vram |= result.list_processes()
        return probe_holders(machine, vram)

    # If a library has hung, wait less, so that the hang is reported before our own deadline.
    seconds = 2 if health.hung_libraries else 8
    holders = Probe("the processes that use the GPUs", find_holders, seconds=seconds)
    machine.probe_state.watchdog.run(holders)
    if isinstance(holders.result, Gap):
        health.holders.update(dict.fromkeys(health.vitals, holders.result))
    else:
        health.holders.update(holders.result)
    may_hide_processes = not all(vendor.lists_every_process for vendor in vendors)
    return replace(health, sees_every_process=may_hide_processes and sees_every_process(machine))


def probe_gpu_direct(machine: Machine) -> dict[int, GpuDirect]:
    """Return the ways in which a NIC can reach GPU memory, by the PCI id of the GPUs' vendor."""
    by_vendor = {pci_id: vendor.read_gpu_direct(machine) for pci_id, vendor in VENDORS.items()}
    return {pci_id: support for pci_id, support in by_vendor.items() if support}


def _is_gpu(function: PciFunction) -> bool:
    return function.vendor in VENDORS and VENDORS[function.vendor].is_gpu(function)


def _read_gpu(machine: Machine, function: PciFunction, driver: Reading[str]) -> Gpu:
    return Gpu(
        address=function.address,
        vendor=function.vendor,
        device_id=function.device,
        driver=driver,
        numa_node=read_numa_node(machine, function.address),
        compute_partition=machine.read(f"{function.path}/current_compute_partition", _parse_mode),
    )


def _parse_mode(text: str) -> str:
    """Parse a partition mode such as SPX. The driver's UNKNOWN is rejected."""
    mode: str = re.findall(r"\A[SDTQC]PX\Z", text)[0]
    return mode
