"""Finds the node's GPUs, and has each vendor read the health of its own."""

import re
from dataclasses import dataclass, field
from functools import partial

from preflight.checks.gpu.kfd import probe_kfd
from preflight.checks.gpu.processes import Holder, probe_holders, sees_every_process
from preflight.checks.gpu.readings import Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import GpuVendor, VramByProcess
from preflight.checks.gpu.vendors import VENDORS, vendors_of
from preflight.checks.pcie.bus_probe import PciBus, PciFunction, bound_driver, numa_node
from preflight.checks.rdma.software_probe import GpuDirect
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.readings import Gap, Reading, need

PORTABLE_CHASSIS = {8, 9, 10, 14, 30, 31, 32}  # SMBIOS chassis types


@dataclass(frozen=True)
class GpuHealth:
    """Each table is by PCI address."""

    vitals: dict[str, Reading[Vitals]] = field(default_factory=dict)
    holders: dict[str, Reading[list[Holder]]] = field(default_factory=dict)
    xgmi_peers: dict[str, Reading[frozenset[str]]] = field(default_factory=dict)
    stuck_libraries: dict[str, float] = field(default_factory=dict)  # seconds, by name
    sees_every_process: bool = False

    def busy_pct(self, address: str) -> Reading[int]:
        missing = Gap("absent", f"the load of {address}", "is not reported")
        vitals = self.vitals.get(address, missing)
        busy = vitals if isinstance(vitals, Gap) else vitals.busy_pct
        return missing if busy is None else busy


def probe_gpus(machine: Machine, bus: PciBus) -> Gpus:
    """Returns the GPUs that some vendor recognises, in the order of their addresses."""
    kfd = probe_kfd(machine)
    # A laptop's second graphics chip has the same PCI class as a data-centre GPU.
    portable = machine.number("/sys/class/dmi/id/chassis_type") in PORTABLE_CHASSIS
    found = [
        _gpu(machine, function, bound_driver(machine, function))
        for function in bus.functions.values()
        if _is_gpu(function) and not portable
    ]
    if isinstance(bus.gap, Gap):
        # Without a whole view of the bus, the driver's list is the best there is.
        for vendor in VENDORS.values():
            others = vendor.only_in_driver(Gpus(found, kfd))
            found += [_gpu(machine, function, vendor.driver) for function in others]
    return Gpus(sorted(found, key=lambda gpu: gpu.address), kfd)


def vendors_on(bus: PciBus) -> list[GpuVendor]:
    """Returns the vendors that have a GPU on the bus."""
    ids = {function.vendor for function in bus.functions.values() if _is_gpu(function)}
    return [VENDORS[pci_id] for pci_id in sorted(ids)]


def probe_gpu_health(machine: Machine, gpus: Gpus) -> GpuHealth:
    """Reads every GPU's sensors and counters, and then the processes that use it."""
    if not gpus.devices:
        return GpuHealth()
    watch, vendors = machine.memory.watch, vendors_of(gpus.devices)
    probes = [Probe("the GPUs' health", partial(v.read_health, machine, gpus)) for v in vendors]
    watch.run(*probes)
    results = [need(probe.result) for probe in probes]
    stuck = {name: wait for each in results for name, wait in each.stuck_libraries.items()}

    def find_holders() -> dict[str, Reading[list[Holder]]]:
        held: VramByProcess = {}
        for each in results:
            held |= each.list_processes()
        return probe_holders(machine, held)

    # A hang that is already known must be reported before our own time runs out.
    holders = Probe("the processes that use the GPUs", find_holders, seconds=2 if stuck else 8)
    watch.run(holders)
    vitals = {address: found for each in results for address, found in each.vitals.items()}
    may_hide_processes = not all(vendor.lists_every_process for vendor in vendors)
    return GpuHealth(
        vitals=vitals,
        holders=dict.fromkeys(vitals, holders.result)
        if isinstance(holders.result, Gap)
        else holders.result,
        xgmi_peers={gpu: peers for each in results for gpu, peers in each.xgmi_peers.items()},
        stuck_libraries=stuck,
        sees_every_process=may_hide_processes and sees_every_process(machine),
    )


def probe_gpu_direct(machine: Machine) -> dict[int, GpuDirect]:
    """Returns the ways in which a NIC can reach GPU memory, by the PCI id of the GPUs' vendor."""
    found = {pci_id: vendor.read_gpu_direct(machine) for pci_id, vendor in VENDORS.items()}
    return {pci_id: ways for pci_id, ways in found.items() if ways}


def _is_gpu(function: PciFunction) -> bool:
    return function.vendor in VENDORS and VENDORS[function.vendor].is_gpu(function)


def _gpu(machine: Machine, function: PciFunction, driver: Reading[str]) -> Gpu:
    return Gpu(
        address=function.address,
        vendor=function.vendor,
        device_id=function.device,
        driver=driver,
        numa_node=numa_node(machine, function.address),
        compute_partition=machine.read(f"{function.path}/current_compute_partition", _mode),
    )


def _mode(text: str) -> str:
    """The driver says UNKNOWN when it cannot tell."""
    mode: str = re.findall(r"\A[SDTQC]PX\Z", text)[0]
    return mode
