"""Supports AMD Instinct GPUs. Most readings come from sysfs and KFD, and the rest from amdsmi."""

from __future__ import annotations

import errno
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from types import MappingProxyType
from typing import TypeVar

from preflight.checks.gpu import kfd_probe
from preflight.checks.gpu.readings import (
    MEMORY_BLOCK,
    XGMI_BLOCK,
    BadPages,
    ErrorCounts,
    Gpu,
    Gpus,
    OptionalReading,
    Sensor,
    Vitals,
)
from preflight.checks.gpu.vendor import DriverStatus, GpuVendor, VendorHealth, VramByProcess
from preflight.checks.gpu.vendor_library import Library, LibraryOutput, parse_count
from preflight.checks.gpu.vendors import amd_child
from preflight.checks.pcie.probe import PCI_DEVICES, PciFunction
from preflight.checks.rdma.software_probe import (
    PEER_MEMORY_FOLDERS,
    GpuDirect,
    any_exists,
    kernel_has_dma_buf,
    kernel_has_peer_memory,
)
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.files import CPER_RING
from preflight.machine.missing_readings import (
    Gap,
    Reading,
    is_absent,
    known,
    need,
    parsed,
    replace_lazily,
)
from preflight.model import hardware
from preflight.model.base_record import clip
from preflight.model.fru import Fru
from preflight.model.hardware import valid_serial
from preflight.model.remedy import Remedy

T = TypeVar("T")

PROCESSING_ACCELERATOR = 0x1200  # a PCI class
AMDSMI = Library(
    "amdsmi",
    amd_child.__file__,
    "Check that `amd-smi list` works, and set ROCM_PATH if ROCm is not in /opt/rocm.",
)
# Other blocks have a file too, but some have nothing behind it and give EINVAL.
CORE_BLOCKS = ("gfx", "sdma", "mmhub")
RAS_BLOCKS = (MEMORY_BLOCK, *CORE_BLOCKS, XGMI_BLOCK)
# Power management refuses every read during a reset, and also while the GPU sleeps. Older drivers
# give EPERM, and newer ones EBUSY.
REFUSAL_ERRORS = (os.strerror(errno.EPERM), os.strerror(errno.EBUSY))
SLEEP_STATES = ("suspending", "suspended", "resuming")
CHIP_ID = re.compile(r"(?!\d+$)[0-9a-f]{13,16}")  # 64 bits, without leading zeros


class Amd(GpuVendor):
    """AMD, with the amdgpu driver and ROCm."""

    name = "AMD"
    pci_id = hardware.AMD
    driver = "amdgpu"

    interconnect = "XGMI"
    partition_tool = "`amd-smi set`"
    memory_block = MEMORY_BLOCK
    lists_every_process = True
    # Of the flags in AMD's acceptance guide, the one that it asks for on every Instinct model.
    boot_flags = ("pci=realloc=off",)
    needs_iommu_passthrough = True
    # Until 2024 amdgpu looked a page up by its number, not its address, and never found it.
    unretired_pages_remedy = Remedy(
        "configure",
        "An older amdgpu driver wrongly marks every bad page like this. Update it. If the pages "
        "are still not retired, contact the vendor.",
    )

    version_files = MappingProxyType(
        {"rocm": "/opt/rocm/.info/version", "amdgpu": "/sys/module/amdgpu/version"}
    )
    library_links = MappingProxyType({"rccl": "/opt/rocm/lib/librccl.so.1"})

    runtime = "ROCm"
    # Without it RCCL is slow on an MI300 or MI350 with older firmware, and some releases refuse to
    # start. Jobs set it in their scripts, which an agent or a scheduled sweep never reads.
    environment = MappingProxyType({"HSA_NO_SCRATCH_RECLAIM": "1"})
    collective_config = "/etc/rccl.conf"
    collective_tests = "rccl-tests"
    uses_dma_buf_by_default = False  # only the newest RCCL does

    def is_gpu(self, function: PciFunction) -> bool:
        return hardware.is_instinct(function.device) or function.kind == PROCESSING_ACCELERATOR

    def missing_from_bus(self, gpus: Gpus) -> list[PciFunction]:
        on_bus = {node for gpu in gpus.devices for node in gpus.kfd.nodes_of(gpu.address)}
        missing = {
            node.address: node.device_id
            for node in gpus.kfd.nodes
            if node not in on_bus and hardware.is_instinct(node.device_id)
        }
        return [
            PciFunction(address, self.pci_id, device_id, PROCESSING_ACCELERATOR)
            for address, device_id in missing.items()
        ]

    def read_health(self, machine: Machine, gpus: Gpus) -> VendorHealth:
        watch = machine.probe_state.watchdog
        addresses, by_address = self.addresses(gpus), {gpu.address: gpu for gpu in gpus.devices}

        def read_sysfs(address: str) -> Vitals:
            return read_amdgpu(machine, by_address[address], f"{PCI_DEVICES}/{address}")

        read_peers = partial(kfd_probe.read_xgmi_peers, machine, gpus.kfd)
        # In parallel, so that a hung driver costs one timeout, and not one for each source.
        library = Probe(AMDSMI.name, lambda: AMDSMI.query(machine, addresses))
        sysfs = Probe("amdgpu", lambda: watch.probe_each(addresses, read_sysfs))
        mesh = Probe("the XGMI mesh", lambda: watch.probe_each(addresses, read_peers))
        watch.run(library, sysfs, mesh)
        amdsmi = need(library.result)
        return VendorHealth(
            vitals={
                address: _add_amdsmi(vitals, amdsmi, by_address[address])
                for address, vitals in need(sysfs.result).items()
            },
            list_processes=partial(_list_processes, machine, gpus, addresses),
            xgmi_peers=need(mesh.result),
            hung_libraries=amdsmi.hung_libraries,
        )

    def driver_status(self, gpu: Gpu, gpus: Gpus, read: Callable[[], Vitals]) -> DriverStatus:
        if kfd_nodes := gpus.kfd.nodes_of(gpu.address):
            partitions = f" as {len(kfd_nodes)} devices" if len(kfd_nodes) > 1 else ""
            return DriverStatus(f"bound to amdgpu and known to KFD{partitions}")
        need(gpus.kfd.gap)
        return DriverStatus(
            "not in the KFD topology, expected there: ROCm cannot use this GPU",
            Remedy("reboot", "Search the kernel log for this GPU's address, then reboot."),
        )

    def describe_gpu_use(self, machine: Machine, gpus: Gpus) -> str | None:
        pids = need(kfd_probe.read_vram_by_process(machine))
        return f"process {min(pids)} is using a GPU" if pids else None

    def read_gpu_direct(self, machine: Machine) -> GpuDirect:
        client = any_exists(machine, [f"{folder}/amdkfd/version" for folder in PEER_MEMORY_FOLDERS])
        has_driver = not is_absent(machine.resolve("/sys/class/kfd"))
        if has_driver and client is False:
            client = kernel_has_peer_memory(machine)
        return GpuDirect(
            {"amdkfd": client}, has_driver and machine.defer(kernel_has_dma_buf, machine)
        )

    def read_firmware(self, machine: Machine, gpu: Gpu) -> dict[str, str]:
        folder = f"{PCI_DEVICES}/{gpu.address}/fw_version"
        names = known(machine.list_dir(folder)) or []
        versions = {name: known(machine.text(f"{folder}/{name}")) for name in names}
        return {
            name.removesuffix("_fw_version"): version
            for name, version in versions.items()
            if version and version != "0x00000000"  # that of a block which this GPU lacks
        }

    def find_cper_ring(self, machine: Machine, gpu: Gpu) -> Reading[str]:
        """Return the file that `amd-smi ras --cper` reads. Reading removes no record from it."""

        def ring_path(names: list[str]) -> str:
            number = re.findall(r"\bcard(\d+)", " ".join(names))[0]
            return f"/sys/kernel/debug/dri/{number}/{CPER_RING}"

        folder = f"{PCI_DEVICES}/{gpu.address}/drm"
        return parsed(machine.list_dir(folder), ring_path, folder)

    def runtime_order(self, gpus: Gpus) -> list[str]:
        """Return KFD's order, in which each partition is a device."""
        return [node.address for node in gpus.kfd.nodes]

    def device_file_number(self, machine: Machine, gpu: Gpu, gpus: Gpus) -> int | None:
        """Return the KFD node's number. Render nodes are numbered in the same order."""
        nodes = gpus.kfd.nodes_of(gpu.address)
        return nodes[0].id if nodes else None

    def perftest_options(self, gpu: Gpu, gpus: Gpus, use_dma_buf: bool) -> list[str]:
        if gpu.address not in (order := self.runtime_order(gpus)):
            return []
        device = f"--use_rocm={order.index(gpu.address)}"
        return [device, "--use_rocm_dmabuf"] if use_dma_buf else [device]


AMD = Amd()


def read_amdgpu(machine: Machine, gpu: Gpu, device: str) -> Vitals:
    """Read the sensors, counters and modes in a GPU's device folder in sysfs.

    `xgmi_error` is never read: reading clears it, and since the MI300 it only gives EINVAL.
    """
    fru = machine.defer(_read_fru, machine, device)  # before any read that may hang
    busy = machine.read(f"{device}/gpu_busy_percent", _parse_percent)
    is_asleep = (
        isinstance(busy, Gap) and machine.text(f"{device}/power/runtime_status") in SLEEP_STATES
    )

    def if_supported(reading: OptionalReading[T], optional: bool = False) -> OptionalReading[T]:
        """Turn a gap into None if this GPU is not meant to have the reading."""
        if not isinstance(reading, Gap) or reading.kind == "hung":
            return reading
        if gpu.is_virtual or (optional and is_absent(reading)):
            return None
        if _is_refused(reading):
            return replace(reading, fix="The GPU is in reset. See the gpu.responsive check.")
        return reading

    def if_awake(reading: OptionalReading[T], optional: bool = False) -> OptionalReading[T]:
        return None if is_asleep else if_supported(reading, optional)

    def read_vram(name: str) -> OptionalReading[int]:
        if gpu.spec.is_apu:  # it has no VRAM, and on some kernels reading this causes an oops
            return None
        return machine.read(f"{device}/mem_info_vram_{name}", _parse_counter)

    def read_hwmon(name: str, parse: Callable[[str], T]) -> Reading[T]:
        return hwmon if isinstance(hwmon, Gap) else machine.read(f"{hwmon}/{name}", parse)

    def read_detail(name: str, parse: Callable[[str], T]) -> OptionalReading[T]:
        return if_awake(read_hwmon(name, parse), optional=True)

    folder = f"{device}/hwmon"
    hwmon = parsed(machine.list_dir(folder), lambda names: f"{folder}/{names[0]}", folder)
    ras_files = machine.list_dir(f"{device}/ras")
    errors = _read_errors(machine, gpu, f"{device}/ras", ras_files)
    bad_pages = machine.read(f"{device}/ras/gpu_vram_bad_pages", _parse_bad_pages)
    if is_absent(watts := read_hwmon("power1_input", _parse_watts)):
        watts = read_hwmon("power1_average", _parse_watts)
    memory_mode = machine.read(f"{device}/current_memory_partition", _parse_memory_mode)
    replays = machine.read(f"{device}/pcie_replay_count", _parse_counter)
    is_apu, has_two_dies = gpu.spec.is_apu, gpu.spec.dies > 1
    return Vitals(
        busy_pct=if_awake(busy),
        vram_used=read_vram("used"),
        vram_total=read_vram("total"),
        errors=if_supported(errors, optional=is_apu),
        bad_pages=if_supported(bad_pages, optional=isinstance(ras_files, list) or is_apu),
        sensors=if_awake(_read_sensors(machine, hwmon)),
        watts=if_awake(watts, optional=has_two_dies),
        cap_watts=if_awake(read_hwmon("power1_cap", _parse_watts), optional=has_two_dies),
        default_cap_watts=machine.defer(read_detail, "power1_cap_default", _parse_watts),
        compute_partition=if_supported(gpu.compute_partition, optional=not gpu.spec.partitions),
        memory_partition=if_supported(memory_mode, optional=True),
        pcie_replays=if_supported(replays, optional=True),
        mhz=machine.defer(read_detail, "freq1_input", lambda hz: _parse_counter(hz) / 1e6),
        in_reset=_is_refused(busy) and not is_asleep and not gpu.is_virtual,
        serial=machine.defer(_read_serial, machine, device),
        fru=fru,
    )


def _add_amdsmi(vitals: Reading[Vitals], amdsmi: LibraryOutput, gpu: Gpu) -> Reading[Vitals]:
    """Complete the readings from sysfs with those that only amdsmi has."""
    if isinstance(vitals, Gap):
        return vitals
    refusal = known(amdsmi.optional(gpu.address, "refusal", str))
    if refusal and gpu.is_virtual:  # its host hides the metrics
        return vitals
    # Every GPU that can be partitioned has metrics, so there even NOT_SUPPORTED means too old.
    if refusal and (gpu.spec.partitions or refusal != "NOT_SUPPORTED"):
        why = f"it is older than the amdgpu driver, and returns {refusal} for the GPU's metrics"
        fix = "Update amdsmi to the driver's ROCm release."
        gap = Gap("unreadable", "amdsmi", why, fix, action="configure")
        return replace_lazily(vitals, slowdowns=gap, links=gap)
    if vitals.pcie_replays is None:
        replays = amdsmi.value(gpu.address, "pcie_replays", parse_count)
        vitals = replace_lazily(vitals, pcie_replays=replays)
    return replace_lazily(
        vitals, slowdowns=amdsmi.slowdowns(gpu.address), links=amdsmi.links(gpu.address)
    )


def _list_processes(machine: Machine, gpus: Gpus, addresses: list[str]) -> VramByProcess:
    """Return the bytes that each process holds on each GPU, summed over its partitions."""
    vram = kfd_probe.read_vram_by_process(machine)
    if isinstance(vram, Gap):
        return dict.fromkeys(addresses, vram)
    address_by_id = kfd_probe.read_addresses_by_gpu_id(machine, gpus.kfd) if vram else {}
    # Memory with an unknown id must not be taken for a leak. It is on a GPU that KFD hides, as it
    # does those outside a job's cgroup, or failing that on any.
    hidden = [a for a in addresses if not gpus.kfd.nodes_of(a)] or addresses
    sizes: dict[str, Counter[int]] = {address: Counter() for address in addresses}
    for address, (pid, by_gpu_id) in product(addresses, vram.items()):
        for gpu_id, size in by_gpu_id.items():
            places = [address_by_id[gpu_id]] if gpu_id in address_by_id else hidden
            if any(kfd_probe.is_same_device(place, address) for place in places):
                sizes[address][pid] += size
    return dict(sizes)


def _read_serial(machine: Machine, device: str) -> str | None:
    """Read the chip's unique id, or the board's serial number if the driver has no such file.

    The id comes first, because `serial_number` turns into it whenever the FRU cannot be read. An id
    refused during a reset gives None, so that the GPU does not seem to have been replaced.
    """
    chip_id = machine.text(f"{device}/unique_id")
    serial = machine.text(f"{device}/serial_number") if is_absent(chip_id) else chip_id
    return valid_serial(known(serial))


def _read_fru(machine: Machine, device: str) -> Fru:
    """Read what the driver copied from the board when it was loaded. The GPU is not asked."""
    serial = valid_serial(known(machine.text(f"{device}/serial_number")))
    # amdsmi calls this the OAM id.
    position = known(machine.read(f"{device}/xgmi_physical_id", _parse_counter))
    return Fru(
        slot=None if position is None else f"OAM {position}",
        # If the board's EEPROM cannot be read, the driver gives the chip's id in its place.
        board_serial=None if CHIP_ID.fullmatch(serial or "") else serial,
        part_number=clip(known(machine.text(f"{device}/product_number")) or "") or None,
        firmware=clip(known(machine.text(f"{device}/vbios_version")) or "") or None,
    )


def _is_refused(reading: object) -> bool:
    return isinstance(reading, Gap) and reading.why in REFUSAL_ERRORS


def _read_errors(
    machine: Machine, gpu: Gpu, ras: str, files: Reading[list[str]]
) -> OptionalReading[dict[str, Reading[ErrorCounts]]]:
    """Read the error counts of each hardware block that has a file in the `ras` folder."""
    if isinstance(files, Gap):
        return files
    counts = {}
    for block in RAS_BLOCKS:
        if names := [name for name in (f"{block}_err_count", f"aca_{block}") if name in files]:
            counts[block] = machine.read(f"{ras}/{names[0]}", _parse_error_counts)
    is_linked_to_cpu = gpu.spec.may_link_to_cpu and counts and counts.keys() <= set(CORE_BLOCKS)
    if gpu.is_virtual or gpu.spec.is_apu or is_linked_to_cpu:  # the host counts the others
        return counts or None
    return {MEMORY_BLOCK: Gap("absent", f"{ras}/{MEMORY_BLOCK}_err_count")} | counts


def _parse_error_counts(text: str) -> ErrorCounts:
    counts = {key: _parse_counter(value) for key, value in map(str.split, text.splitlines())}
    return ErrorCounts(counts["ce:"], counts["ue:"], counts.get("de:", 0))


def _parse_bad_pages(text: str) -> BadPages:
    """Count the retired, pending and failed pages. A GPU with none has an empty file."""
    page = r"^0x[0-9a-f]+ : 0x[0-9a-f]+ : ([RPF])$"
    states = [re.findall(page, line)[0] for line in text.splitlines()]
    return BadPages(states.count("R"), states.count("P"), states.count("F"))


def _read_sensors(machine: Machine, hwmon: Reading[str]) -> Reading[dict[str, Sensor]]:
    files = hwmon if isinstance(hwmon, Gap) else machine.list_dir(hwmon)
    if isinstance(files, Gap):
        return files
    sensors = {}
    for stem in sorted({name.partition("_")[0] for name in files if name.startswith("temp")}):
        label = machine.text(f"{hwmon}/{stem}_label")
        limit = machine.read(f"{hwmon}/{stem}_crit", _parse_temperature_limit)
        celsius = machine.read(f"{hwmon}/{stem}_input", _parse_celsius)
        name = label if isinstance(label, str) and label not in sensors else stem
        sensors[name] = Sensor(celsius, None if is_absent(limit) else limit)
    return sensors or Gap("absent", f"{hwmon}/temp*_input")


def _parse_counter(text: str) -> int:
    """Parse a counter. Reject all ones, by which firmware reports that it has no value."""
    if not 0 <= (count := int(text)) < 2**63 or count == 2**32 - 1:
        raise ValueError(text)
    return count


def _parse_watts(text: str) -> float | None:
    """Parse microwatts. A package's second die reads 0. Any other value under 1 W is invalid."""
    if 0 < (watts := _parse_counter(text) / 1e6) < 1:
        raise ValueError(text)
    return watts or None


def _parse_percent(text: str) -> int:
    if not 0 <= int(text) <= 100:
        raise ValueError(text)
    return int(text)


def _parse_celsius(text: str) -> float:
    """Parse millidegrees. Reject 255 and 511 degrees, which a dead sensor reads."""
    if not 0 <= (celsius := int(text) / 1000) < 200:
        raise ValueError(text)
    return celsius


def _parse_temperature_limit(text: str) -> float | None:
    """Parse a limit in millidegrees. Firmware that sets no limit leaves 0 or -273 there."""
    celsius = int(text) / 1000
    return celsius if 50 <= celsius < 200 else None


def _parse_memory_mode(text: str) -> str:
    return str(re.findall(r"\ANPS[123468]\Z", text)[0])
