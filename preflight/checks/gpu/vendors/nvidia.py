"""NVIDIA GPUs. Their driver keeps nothing in sysfs, so every reading comes from NVML."""

import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any

from preflight.checks.gpu.library import (
    Answers,
    Library,
    amount,
    ask_library,
    count,
    link_states,
    shares,
)
from preflight.checks.gpu.readings import BadPages, ErrorCounts, Fabric, Gpu, Gpus, Sensor, Vitals
from preflight.checks.gpu.vendor import REBOOT_AND_REPORT, DriverStatus, GpuVendor, VendorHealth
from preflight.checks.gpu.vendors import nvidia_child
from preflight.checks.pcie.bus_probe import PciFunction
from preflight.checks.rdma.software_probe import PEER_FOLDERS, GpuDirect, any_exists
from preflight.machine import Machine, open_machine
from preflight.machine.live import LiveMachine
from preflight.machine.readings import Gap, Reading, is_absent, known, need
from preflight.model import hardware
from preflight.model.serial_numbers import real_serial
from preflight.model.units import MIB

CONTROLLER_3D = 0x0302  # a PCI class
NVML = Library(
    "nvml", nvidia_child.__file__, "See that `nvidia-smi` works, and that persistence mode is on."
)
PEER_MEMORY_CLIENTS = {
    "nv_mem": [f"{PEER_FOLDERS[0]}/nv_mem/version", f"{PEER_FOLDERS[0]}/nv_mem_nc/version"],
    "nvidia_peermem": ["/sys/module/nvidia_peermem/version"],
}
FIRST_DMA_BUF_KERNEL = (5, 12)
IDLE_BYTES = 128 * MIB  # less than a CUDA context takes
FABRIC_COMPLETED = 3
RECOVERY_ACTIONS = (
    "",
    "a reset",
    "a reboot",
    "all traffic between GPUs to end",
    "its jobs to end, and a reset",
    "its IMEX domain to be recovered",
    "a reset of its bus",
    "a reboot of the whole system",
)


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
        addresses = [gpu.address for gpu in self.own(gpus)]
        nvml = ask_library(machine, NVML, addresses)
        return VendorHealth(
            vitals={address: _vitals(nvml, address) for address in addresses},
            list_processes=lambda: {
                address: _vram_by_process(nvml, address) for address in addresses
            },
            stuck_libraries=nvml.stuck_libraries,
        )

    def driver_status(self, gpu: Gpu, gpus: Gpus, vitals: Callable[[], Vitals]) -> DriverStatus:
        found = vitals()
        if found.lost:
            seen = f"NVML says '{found.lost}', expected a working GPU"
            return DriverStatus(seen, REBOOT_AND_REPORT)
        if action := need(found.recovery):
            seen = f"the driver asks for {action}, expected nothing"
            return DriverStatus(seen, REBOOT_AND_REPORT)
        need(found.vram_total)
        return DriverStatus("bound to nvidia and known to NVML")

    def why_in_use(self, machine: Machine, gpus: Gpus) -> str | None:
        if isinstance(machine, LiveMachine):  # a quick one would repeat NVML's last answer
            machine = open_machine(None, machine.memory)
        addresses = [gpu.address for gpu in self.own(gpus)]
        nvml = ask_library(machine, NVML, addresses)
        for address in addresses:
            if pids := need(_vram_by_process(nvml, address)):
                return f"process {min(pids)} is using a GPU"
            # NVML may not list the processes of another container, but what they use shows.
            vitals = _vitals(nvml, address)
            used = need(vitals.vram_used)
            if used is None:
                return f"cannot tell whether {address} is in use: NVML gives no memory figure"
            if used > IDLE_BYTES or need(vitals.busy_pct):
                return f"something is using {address}"
        return None

    def read_gpu_direct(self, machine: Machine) -> GpuDirect:
        clients = {name: any_exists(machine, paths) for name, paths in PEER_MEMORY_CLIENTS.items()}
        return GpuDirect(clients, _has_dma_buf(machine))

    def runtime_order(self, gpus: Gpus) -> list[str]:
        """Returns the order on the PCI bus, which `environment` makes CUDA follow."""
        return [gpu.address for gpu in self.own(gpus)]

    def device_file_number(self, machine: Machine, gpu: Gpu, gpus: Gpus) -> int | None:
        return known(machine.read(f"/proc/driver/nvidia/gpus/{gpu.address}/information", _minor))

    def perftest_options(self, gpu: Gpu, gpus: Gpus, use_dma_buf: bool) -> list[str]:
        device = f"--use_cuda_bus_id={gpu.address}"
        return [device, "--use_cuda_dmabuf"] if use_dma_buf else [device]


NVIDIA = Nvidia()


def _vitals(nvml: Answers, address: str) -> Vitals:
    value, if_given = partial(nvml.value, address), partial(nvml.if_given, address)
    limit = value("slowdown_celsius", lambda celsius: amount(celsius) if celsius >= 50 else None)
    return Vitals(
        busy_pct=value("busy_pct", count),
        vram_used=value("memory", lambda memory: count(memory[0])),
        vram_total=value("memory", lambda memory: count(memory[1])),
        errors=value("errors", _errors),
        bad_pages=value("bad_pages", lambda pages: BadPages(*map(count, pages))),
        sensors=value("celsius", lambda celsius: {"GPU": Sensor(amount(celsius), limit)}),
        watts=value("watts", amount),
        cap_watts=value("cap_watts", amount),
        default_cap_watts=value("default_cap_watts", amount),
        compute_partition=value("mig", lambda enabled: "MIG" if count(enabled) else "whole"),
        memory_partition=None,
        pcie_replays=value("pcie_replays", count),
        mhz=value("mhz", amount),
        slowdowns=value("slowdowns", shares),
        links=value("links", link_states),
        link_errors=if_given("link_errors", count),
        fabric=if_given("fabric", lambda f: Fabric(f[0] == FABRIC_COMPLETED, count(f[1]))),
        recovery=if_given("recovery", lambda action: RECOVERY_ACTIONS[count(action)]),
        lost=known(value("lost", str)),
        serial=real_serial(known(value("serial", str))),
    )


def _vram_by_process(nvml: Answers, address: str) -> Reading[dict[int, int]]:
    """Where NVML withholds a process's share, it is taken to hold all that is in use."""
    used = known(nvml.value(address, "memory", lambda memory: count(memory[0]))) or 1

    def sizes(processes: Any) -> dict[int, int]:
        held = ((count(pid), used if size is None else count(size)) for pid, size in processes)
        return {pid: size for pid, size in held if size}

    held = nvml.value(address, "processes", sizes)
    return Gap("unreadable", "nvml", "it lists no processes here") if held is None else held


def _errors(counts: Any) -> dict[str, Reading[ErrorCounts]]:
    return {"memory": ErrorCounts(*map(count, counts))}


def _has_dma_buf(machine: Machine) -> Reading[bool]:
    """Only NVIDIA's open kernel module exports it."""
    is_open = machine.read("/proc/driver/nvidia/version", lambda text: "Open Kernel" in text)
    if is_open is not True:
        return False if is_absent(is_open) else is_open
    return machine.read("/proc/sys/kernel/osrelease", _is_recent)


def _is_recent(release: str) -> bool:
    major, minor = re.findall(r"^([0-9]+)\.([0-9]+)", release)[0]
    return (int(major), int(minor)) >= FIRST_DMA_BUF_KERNEL


def _minor(information: str) -> int:
    return int(re.findall(r"^Device Minor:\s*(\d+)", information, re.M)[0])
