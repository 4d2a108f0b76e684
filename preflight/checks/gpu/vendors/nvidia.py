"""Supports NVIDIA GPUs. Their driver keeps nothing in sysfs, so every reading comes from NVML."""

import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any

from preflight.checks.gpu.readings import (
    BadPages,
    ErrorCounts,
    FabricState,
    Gpu,
    Gpus,
    Sensor,
    Vitals,
)
from preflight.checks.gpu.vendor import REBOOT_AND_REPORT, DriverStatus, GpuVendor, VendorHealth
from preflight.checks.gpu.vendor_library import Library, LibraryOutput, parse_count, parse_number
from preflight.checks.gpu.vendors import nvidia_child
from preflight.checks.pcie.probe import PciFunction
from preflight.checks.rdma.software_probe import PEER_MEMORY_FOLDERS, GpuDirect, any_exists
from preflight.machine import Machine, open_machine
from preflight.machine.live import LiveMachine
from preflight.machine.missing_readings import Gap, Reading, is_absent, known, need
from preflight.model import hardware
from preflight.model.base_record import clip
from preflight.model.fru import Fru
from preflight.model.hardware import valid_serial
from preflight.model.remedy import Remedy
from preflight.model.units import MIB

CONTROLLER_3D = 0x0302  # a PCI class
NVML = Library(
    "nvml", nvidia_child.__file__, "Check that `nvidia-smi` works, and that persistence mode is on."
)
PEER_MEMORY_CLIENTS = {
    "nv_mem": [f"{PEER_MEMORY_FOLDERS[0]}/{name}/version" for name in ("nv_mem", "nv_mem_nc")],
    "nvidia_peermem": ["/sys/module/nvidia_peermem/version"],
}
DEVICE_MINOR = re.compile(r"^Device Minor:\s*(\d+)", re.M)
FIRST_DMA_BUF_KERNEL = (5, 12)
IDLE_VRAM_BYTES = 128 * MIB  # less than a CUDA context takes
FABRIC_DONE = 3  # NVML_GPU_FABRIC_STATE_COMPLETED
_RESET = Remedy("reset", "Run nvidia-bug-report.sh, and reset the GPU with `nvidia-smi -r`.")
# What the driver may ask for, in the order of NVML's codes from 1.
RECOVERY_REMEDIES = {
    "a reset": _RESET,
    "a reboot": REBOOT_AND_REPORT,
    "all traffic between GPUs to end": Remedy("restart-job", "End the jobs that use its NVLinks."),
    "its jobs to end, and a reset": _RESET,
    "its IMEX domain to be recovered": Remedy(
        "inspect", "Check nvidia-imex on the domain's nodes."
    ),
    "a reset of its bus": REBOOT_AND_REPORT,
    "a reboot of the whole system": REBOOT_AND_REPORT,
}
RECOVERY_ACTIONS = ("", *RECOVERY_REMEDIES)


class Nvidia(GpuVendor):
    """NVIDIA, with its own driver and CUDA."""

    name = "NVIDIA"
    pci_id = hardware.NVIDIA
    driver = "nvidia"

    interconnect = "NVLink"
    partition_tool = "`nvidia-smi -mig`"
    slows_idle_pcie_link = True

    version_files = MappingProxyType({"nvidia": "/sys/module/nvidia/version"})

    runtime = "CUDA"
    environment = MappingProxyType({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    collective_config = "/etc/nccl.conf"
    collective_tests = "nccl-tests"
    uses_dma_buf_by_default = True
    reads_vram_by_library = True

    def is_gpu(self, function: PciFunction) -> bool:
        return function.kind == CONTROLLER_3D

    def read_health(self, machine: Machine, gpus: Gpus) -> VendorHealth:
        addresses = self.addresses(gpus)
        nvml = NVML.query(machine, addresses)
        return VendorHealth(
            vitals={address: _parse_vitals(nvml, address) for address in addresses},
            list_processes=lambda: {gpu: _parse_processes(nvml, gpu) for gpu in addresses},
            hung_libraries=nvml.hung_libraries,
        )

    def driver_status(self, gpu: Gpu, gpus: Gpus, read: Callable[[], Vitals]) -> DriverStatus:
        vitals = read()
        if vitals.lost:
            message = f"NVML reports '{vitals.lost}', expected a working GPU"
            return DriverStatus(message, REBOOT_AND_REPORT)
        if action := need(vitals.recovery):
            message = f"the driver asks for {action}, expected a working GPU"
            return DriverStatus(message, RECOVERY_REMEDIES[action])
        need(vitals.vram_total)
        return DriverStatus("bound to nvidia and known to NVML")

    def describe_gpu_use(self, machine: Machine, gpus: Gpus) -> str | None:
        if isinstance(machine, LiveMachine):  # a quick machine would not call NVML
            machine = open_machine(None, machine.probe_state)
        addresses = self.addresses(gpus)
        nvml = NVML.query(machine, addresses)
        for address in addresses:
            if pids := need(_parse_processes(nvml, address)):
                return f"process {min(pids)} is using a GPU"
            # NVML may not list another container's processes, but their memory and load show.
            vitals = _parse_vitals(nvml, address)
            used = need(vitals.vram_used)
            if used is None:
                return f"cannot tell whether {address} is in use: NVML does not report its memory"
            if used > IDLE_VRAM_BYTES or need(vitals.busy_pct):
                return f"an unidentified process is using {address}"
        return None

    def read_gpu_direct(self, machine: Machine) -> GpuDirect:
        clients = {name: any_exists(machine, paths) for name, paths in PEER_MEMORY_CLIENTS.items()}
        return GpuDirect(clients, _has_dma_buf(machine))

    def runtime_order(self, gpus: Gpus) -> list[str]:
        """Return the order on the PCI bus, which `environment` makes CUDA follow."""
        return self.addresses(gpus)

    def device_file_number(self, machine: Machine, gpu: Gpu, gpus: Gpus) -> int | None:
        path = f"/proc/driver/nvidia/gpus/{gpu.address}/information"
        return known(machine.read(path, lambda text: int(DEVICE_MINOR.findall(text)[0])))

    def perftest_options(self, gpu: Gpu, gpus: Gpus, use_dma_buf: bool) -> list[str]:
        device = f"--use_cuda_bus_id={gpu.address}"
        return [device, "--use_cuda_dmabuf"] if use_dma_buf else [device]


NVIDIA = Nvidia()


def _parse_vitals(nvml: LibraryOutput, address: str) -> Vitals:
    value, optional = partial(nvml.value, address), partial(nvml.optional, address)
    # A limit under 50 C is not a real one.
    limit = value("slowdown_celsius", lambda c: parse_number(c) if c >= 50 else None)
    serial = valid_serial(known(value("serial", str)))
    return Vitals(
        busy_pct=value("busy_pct", parse_count),
        vram_used=value("memory", lambda memory: parse_count(memory[0])),
        vram_total=value("memory", lambda memory: parse_count(memory[1])),
        errors=value("errors", lambda counts: {"memory": ErrorCounts(*map(parse_count, counts))}),
        bad_pages=value("bad_pages", lambda pages: BadPages(*map(parse_count, pages))),
        sensors=value("celsius", lambda celsius: {"GPU": Sensor(parse_number(celsius), limit)}),
        watts=value("watts", parse_number),
        cap_watts=value("cap_watts", parse_number),
        default_cap_watts=value("default_cap_watts", parse_number),
        compute_partition=value("mig", lambda enabled: "MIG" if parse_count(enabled) else "whole"),
        memory_partition=None,
        pcie_replays=value("pcie_replays", parse_count),
        mhz=value("mhz", parse_number),
        slowdowns=nvml.slowdowns(address),
        links=nvml.links(address),
        link_errors=optional("link_errors", parse_count),
        fabric=optional("fabric", lambda f: FabricState(f[0] == FABRIC_DONE, parse_count(f[1]))),
        recovery=optional("recovery", lambda action: RECOVERY_ACTIONS[parse_count(action)]),
        lost=known(value("lost", str)),
        serial=serial,
        fru=Fru(
            slot=known(value("module", lambda number: f"module {parse_count(number)}")),
            board_serial=serial,
            part_number=known(value("part_number", clip)) or None,
            firmware=known(value("vbios", clip)) or None,
        ),
    )


def _parse_processes(nvml: LibraryOutput, address: str) -> Reading[dict[int, int]]:
    """Return the bytes that each pid holds on a GPU.

    Where NVML hides a process's share, the process is taken to hold all that is in use.
    """
    used = known(nvml.value(address, "memory", lambda memory: parse_count(memory[0]))) or 1

    def parse_sizes(processes: Any) -> dict[int, int]:
        pairs = [(parse_count(pid), used if n is None else parse_count(n)) for pid, n in processes]
        return {pid: size for pid, size in pairs if size}

    sizes = nvml.value(address, "processes", parse_sizes)
    return Gap("unreadable", "nvml", "it cannot list processes here") if sizes is None else sizes


def _has_dma_buf(machine: Machine) -> Reading[bool]:
    """Return whether the GPUs can export DMA-BUF. Only NVIDIA's open kernel module can."""
    is_open = machine.read("/proc/driver/nvidia/version", lambda text: "Open Kernel" in text)
    if is_open is not True:
        return False if is_absent(is_open) else is_open
    return machine.read("/proc/sys/kernel/osrelease", _kernel_supports_dma_buf)


def _kernel_supports_dma_buf(release: str) -> bool:
    major, minor = re.findall(r"^([0-9]+)\.([0-9]+)", release)[0]
    return (int(major), int(minor)) >= FIRST_DMA_BUF_KERNEL
