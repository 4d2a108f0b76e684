"""Supports AMD Instinct GPUs. Most readings come from sysfs and KFD, and the rest from amdsmi."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from preflight.checks.gpu.kfd_probe import (
    is_same_device,
    read_addresses_by_gpu_id,
    read_vram_by_process,
    read_xgmi_peers,
)
from preflight.checks.gpu.readings import MEMORY_BLOCK, Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import DriverStatus, GpuVendor, VendorHealth, VramByProcess
from preflight.checks.gpu.vendor_library import (
    Library,
    LibraryOutput,
    parse_count,
    parse_link_states,
    parse_percentages,
    query_library,
)
from preflight.checks.gpu.vendors import amd_child
from preflight.checks.gpu.vendors.amd_sysfs import read_amdgpu
from preflight.checks.pcie.bus_probe import PCI_DEVICES, PciFunction
from preflight.checks.rdma.software_probe import (
    PEER_MEMORY_FOLDERS,
    GpuDirect,
    any_exists,
    kernel_has_dma_buf,
    kernel_has_peer_memory,
)
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.readings import Gap, GapError, Reading, is_absent, known, need
from preflight.model import hardware

PROCESSING_ACCELERATOR = 0x1200  # a PCI class
AMDSMI = Library(
    "amdsmi",
    amd_child.__file__,
    "Check that `amd-smi list` works, and set ROCM_PATH if ROCm is not in /opt/rocm.",
)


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
    unretired_pages_remedy = (
        "An older amdgpu driver wrongly marks every bad page like this. Update it. If the pages "
        "are still not retired, contact the vendor."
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
        amd_gpus = {gpu.address: gpu for gpu in self.select_gpus(gpus)}
        addresses = list(amd_gpus)

        def read_sysfs(address: str) -> Vitals:
            return read_amdgpu(machine, amd_gpus[address], f"{PCI_DEVICES}/{address}")

        read_peers = partial(read_xgmi_peers, machine, gpus.kfd)
        # In parallel, so that a hung driver costs one timeout, and not one for each source.
        library = Probe(AMDSMI.name, lambda: query_library(machine, AMDSMI, addresses))
        sysfs = Probe("amdgpu", lambda: watch.probe_each(addresses, read_sysfs))
        mesh = Probe("the XGMI mesh", lambda: watch.probe_each(addresses, read_peers))
        watch.run(library, sysfs, mesh)
        amdsmi = need(library.result)
        return VendorHealth(
            vitals={
                address: _add_amdsmi_readings(vitals, amdsmi, amd_gpus[address])
                for address, vitals in need(sysfs.result).items()
            },
            list_processes=partial(_list_processes, machine, gpus, addresses),
            xgmi_peers=need(mesh.result),
            hung_libraries=amdsmi.hung_libraries,
        )

    def driver_status(
        self, gpu: Gpu, gpus: Gpus, read_vitals: Callable[[], Vitals]
    ) -> DriverStatus:
        if kfd_nodes := gpus.kfd.nodes_of(gpu.address):
            partitions = f" as {len(kfd_nodes)} devices" if len(kfd_nodes) > 1 else ""
            return DriverStatus(f"bound to amdgpu and known to KFD{partitions}")
        if isinstance(gpus.kfd.gap, Gap):
            raise GapError(gpus.kfd.gap)
        return DriverStatus(
            "not in the KFD topology, expected there: ROCm cannot use this GPU",
            "Search the kernel log for this GPU's address, then reboot.",
        )

    def describe_gpu_use(self, machine: Machine, gpus: Gpus) -> str | None:
        pids = need(read_vram_by_process(machine))
        return f"process {min(pids)} is using a GPU" if pids else None

    def read_gpu_direct(self, machine: Machine) -> GpuDirect:
        client = any_exists(machine, [f"{folder}/amdkfd/version" for folder in PEER_MEMORY_FOLDERS])
        has_driver = not is_absent(machine.resolve("/sys/class/kfd"))
        if has_driver and client is False:
            client = kernel_has_peer_memory(machine)
        return GpuDirect({"amdkfd": client}, has_driver and kernel_has_dma_buf(machine))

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


def _add_amdsmi_readings(
    vitals: Reading[Vitals], amdsmi: LibraryOutput, gpu: Gpu
) -> Reading[Vitals]:
    """Complete the readings from sysfs with those that only amdsmi has."""
    if isinstance(vitals, Gap):
        return vitals
    refusal = known(amdsmi.optional_value(gpu.address, "refusal", str))
    if refusal and gpu.is_virtual:  # its host hides the metrics
        return vitals
    # Every GPU that can be partitioned has metrics, so there even NOT_SUPPORTED means too old.
    if refusal and (gpu.spec.partitions or refusal != "NOT_SUPPORTED"):
        why = f"it is older than the amdgpu driver, and returns {refusal} for the GPU's metrics"
        gap = Gap("unreadable", "amdsmi", why, "Update amdsmi to the driver's ROCm release.")
        return replace(vitals, slowdowns=gap, links=gap)
    value = partial(amdsmi.value, gpu.address)
    replays = vitals.pcie_replays
    return replace(
        vitals,
        slowdowns=value("slowdowns", parse_percentages),
        links=value("links", parse_link_states),
        pcie_replays=value("pcie_replays", parse_count) if replays is None else replays,
    )


def _list_processes(machine: Machine, gpus: Gpus, addresses: list[str]) -> VramByProcess:
    """Return the bytes that each process holds on each GPU, summed over its partitions."""
    vram = read_vram_by_process(machine)
    if isinstance(vram, Gap):
        return dict.fromkeys(addresses, vram)
    address_by_id = read_addresses_by_gpu_id(machine, gpus.kfd) if vram else {}

    def sizes_on(address: str) -> dict[int, int]:
        sizes: dict[int, int] = {}
        for pid, by_gpu_id in vram.items():
            for gpu_id, size in by_gpu_id.items():
                # Memory with an unknown id may be on any GPU, and must not be taken for a leak.
                if is_same_device(address_by_id.get(gpu_id, address), address):
                    sizes[pid] = sizes.get(pid, 0) + size
        return sizes

    return {address: sizes_on(address) for address in addresses}
