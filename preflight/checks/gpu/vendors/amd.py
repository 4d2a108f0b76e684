"""AMD Instinct GPUs. Most readings come from sysfs and KFD, and the rest from amdsmi."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from preflight.checks.gpu.kfd import addresses_by_gpu_id, vram_by_process, xgmi_peers
from preflight.checks.gpu.library import Answers, Library, ask_library, count, link_states, shares
from preflight.checks.gpu.readings import MEMORY_BLOCK, Gpu, Gpus, Vitals
from preflight.checks.gpu.vendor import DriverStatus, GpuVendor, VendorHealth, VramByProcess
from preflight.checks.gpu.vendors import amd_child
from preflight.checks.gpu.vendors.amd_sysfs import read_amdgpu
from preflight.checks.pcie.bus_probe import DEVICES, PciFunction
from preflight.checks.rdma.software_probe import (
    PEER_FOLDERS,
    GpuDirect,
    any_exists,
    kernel_has_dma_buf,
    kernel_has_peer_memory,
)
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.readings import Gap, GapError, is_absent, known, need
from preflight.model import hardware

PROCESSING_ACCELERATOR = 0x1200  # a PCI class
AMDSMI = Library(
    "amdsmi",
    amd_child.__file__,
    "See that `amd-smi list` works, and set ROCM_PATH if ROCm is not in /opt/rocm.",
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
        "An older amdgpu marks every page so. Update it; if they stay so, call the vendor."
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

    def only_in_driver(self, gpus: Gpus) -> list[PciFunction]:
        on_bus = {node for gpu in gpus.devices for node in gpus.kfd.nodes_of(gpu.address)}
        others = {
            node.address: node.device_id
            for node in gpus.kfd.nodes
            if node not in on_bus and hardware.is_instinct(node.device_id)
        }
        return [
            PciFunction(address, self.pci_id, device_id, PROCESSING_ACCELERATOR)
            for address, device_id in others.items()
        ]

    def read_health(self, machine: Machine, gpus: Gpus) -> VendorHealth:
        watch, own = machine.memory.watch, {gpu.address: gpu for gpu in self.own(gpus)}

        def from_sysfs(address: str) -> Vitals:
            return read_amdgpu(machine, own[address], f"{DEVICES}/{address}")

        # Side by side, so that a wedged driver costs one wait and not one for each source.
        library = Probe(AMDSMI.name, partial(ask_library, machine, AMDSMI, list(own)))
        sysfs = Probe("amdgpu", lambda: watch.each(own, from_sysfs))
        mesh = Probe(
            "the XGMI mesh", lambda: watch.each(own, partial(xgmi_peers, machine, gpus.kfd))
        )
        watch.run(library, sysfs, mesh)
        amdsmi = need(library.result)
        return VendorHealth(
            vitals={
                address: found
                if isinstance(found, Gap)
                else _with_amdsmi(found, amdsmi, own[address])
                for address, found in need(sysfs.result).items()
            },
            list_processes=partial(_list_processes, machine, gpus, list(own)),
            xgmi_peers=need(mesh.result),
            stuck_libraries=amdsmi.stuck_libraries,
        )

    def driver_status(self, gpu: Gpu, gpus: Gpus, vitals: Callable[[], Vitals]) -> DriverStatus:
        if in_kfd := gpus.kfd.nodes_of(gpu.address):
            partitions = f" as {len(in_kfd)} devices" if len(in_kfd) > 1 else ""
            return DriverStatus(f"bound to amdgpu and known to KFD{partitions}")
        if isinstance(gpus.kfd.gap, Gap):
            raise GapError(gpus.kfd.gap)
        return DriverStatus(
            "missing from the KFD topology, expected there so that ROCm can use it",
            "Look for this address in the kernel log, then reboot.",
        )

    def why_in_use(self, machine: Machine, gpus: Gpus) -> str | None:
        pids = need(vram_by_process(machine))
        return f"process {min(pids)} is using a GPU" if pids else None

    def read_gpu_direct(self, machine: Machine) -> GpuDirect:
        client = any_exists(machine, [f"{folder}/amdkfd/version" for folder in PEER_FOLDERS])
        has_driver = not is_absent(machine.resolve("/sys/class/kfd"))
        if has_driver and client is False:
            client = kernel_has_peer_memory(machine)
        return GpuDirect({"amdkfd": client}, has_driver and kernel_has_dma_buf(machine))

    def runtime_order(self, gpus: Gpus) -> list[str]:
        """Returns KFD's order, in which each partition is a device."""
        return [node.address for node in gpus.kfd.nodes]

    def device_file_number(self, machine: Machine, gpu: Gpu, gpus: Gpus) -> int | None:
        """Returns the KFD node's number. Render nodes too are numbered as the driver finds GPUs."""
        nodes = gpus.kfd.nodes_of(gpu.address)
        return nodes[0].id if nodes else None

    def perftest_options(self, gpu: Gpu, gpus: Gpus, use_dma_buf: bool) -> list[str]:
        if gpu.address not in (order := self.runtime_order(gpus)):
            return []
        device = f"--use_rocm={order.index(gpu.address)}"
        return [device, "--use_rocm_dmabuf"] if use_dma_buf else [device]


AMD = Amd()


def _with_amdsmi(vitals: Vitals, amdsmi: Answers, gpu: Gpu) -> Vitals:
    value, replays = partial(amdsmi.value, gpu.address), vitals.pcie_replays
    refusal = known(amdsmi.if_given(gpu.address, "refusal", str))
    if refusal and gpu.is_virtual:  # whose host keeps the metrics to itself
        return vitals
    if refusal and (gpu.spec.partitions or refusal != "NOT_SUPPORTED"):  # every MI300 has them
        why = f"it is older than the amdgpu driver, and answers {refusal} for the GPU's metrics"
        gap = Gap("unreadable", "amdsmi", why, "Update amdsmi to the driver's ROCm release.")
        return replace(vitals, slowdowns=gap, links=gap)
    return replace(
        vitals,
        slowdowns=value("slowdowns", shares),
        links=value("links", link_states),
        pcie_replays=value("pcie_replays", count) if replays is None else replays,
    )


def _list_processes(machine: Machine, gpus: Gpus, addresses: list[str]) -> VramByProcess:
    held = vram_by_process(machine)
    if isinstance(held, Gap):
        return dict.fromkeys(addresses, held)
    places = addresses_by_gpu_id(machine, gpus.kfd) if held else {}

    def on(address: str) -> dict[int, int]:
        # Memory that cannot be placed may be on any GPU, and must not pass for a leak.
        sizes = {
            pid: sum(
                n for gpu, n in by_gpu.items() if places.get(gpu, address)[:-1] == address[:-1]
            )
            for pid, by_gpu in held.items()
        }
        return {pid: size for pid, size in sizes.items() if size}

    return {address: on(address) for address in addresses}
