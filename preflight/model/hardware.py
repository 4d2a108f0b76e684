"""The table of GPU models, by PCI id.

Device ids are from the PCI ID database and AMD's device-metrics-exporter. Boards and meshes are
from AMD's system acceptance guide, and partitioning from amdsmi's documentation. NVLink counts are
the published ones, and peaks are as third parties quote the vendors' data sheets.

What no source confirms, such as the MI308X's mesh, is left out, so that it cannot fail a node.
Temperature and power limits are read from the GPU itself.
"""

from dataclasses import dataclass

AMD = 0x1002
NVIDIA = 0x10DE
PENSANDO = 0x1DD8

PCIE_4, PCIE_5 = 31.5, 63.0  # GB/s each way over 16 lanes, after 128b/130b coding


@dataclass(frozen=True)
class Peaks:
    """The peak speeds of a whole GPU package, with all its dies. Links are in GB/s each way."""

    bf16_tflops: float | None = None  # dense
    hbm_gbs: float | None = None
    pcie_gbs: float | None = None
    xgmi_link_gbs: float | None = None  # only where every pair has one link


@dataclass(frozen=True)
class GpuModel:
    """What is known about one model of GPU."""

    name: str
    physical_ids: tuple[int, ...] = ()
    virtual_ids: tuple[int, ...] = ()  # as an SR-IOV guest sees it
    on_board: bool = False  # sold only on boards of eight or four, never as a card
    full_mesh: bool = False  # one XGMI link to every other GPU of the board
    partitions: bool = False  # it supports compute and memory partitions
    is_apu: bool = False  # its memory is the host's
    may_link_to_cpu: bool = False  # by XGMI, and then the host counts its memory's errors
    dies: int = 1  # each is a PCI device, and only the first reports power
    nvlinks: int = 0
    cpx_partitions: int = 8  # how many partitions it has in CPX mode
    peaks: Peaks = Peaks()


_MODELS = {
    AMD: (
        GpuModel("MI25", (0x6860,)),
        GpuModel("MI100", (0x738C, 0x738E)),
        GpuModel("MI210", (0x740F,), (0x7410,), peaks=Peaks(181, 1600, PCIE_4)),
        GpuModel(
            "MI250X", (0x7408, 0x740C), dies=2, may_link_to_cpu=True, peaks=Peaks(383, 3200, PCIE_4)
        ),
        GpuModel(
            "MI300A",
            (0x74A0,),
            partitions=True,
            is_apu=True,
            cpx_partitions=6,
            peaks=Peaks(980.6, 5300),
        ),
        GpuModel(
            "MI300X",
            (0x74A1, 0x74A9),
            (0x74B5, 0x74BD),
            on_board=True,
            full_mesh=True,
            partitions=True,
            peaks=Peaks(1307.4, 5300, PCIE_5, 64),
        ),
        GpuModel(
            "MI308X",
            (0x74A2, 0x74A8),
            (0x74B6, 0x74BC),
            partitions=True,
            cpx_partitions=4,
            peaks=Peaks(pcie_gbs=PCIE_5),
        ),
        GpuModel(
            "MI325X",
            (0x74A5,),
            (0x74B9,),
            on_board=True,
            full_mesh=True,
            partitions=True,
            peaks=Peaks(1307.4, 6000, PCIE_5),
        ),
        GpuModel(
            "MI350X",
            (0x75A0,),
            (0x75B0,),
            on_board=True,
            full_mesh=True,
            partitions=True,
            peaks=Peaks(2306.9, 8000, PCIE_5, 76.8),
        ),
        GpuModel(
            "MI355X",
            (0x75A3,),
            (0x75B3,),
            on_board=True,
            full_mesh=True,
            partitions=True,
            peaks=Peaks(2516.6, 8000, PCIE_5, 76.8),
        ),
    ),
    NVIDIA: (
        GpuModel(
            "A100 SXM 40GB", (0x20B0,), on_board=True, nvlinks=12, peaks=Peaks(312, 1555, PCIE_4)
        ),
        GpuModel(
            "A100 SXM 80GB", (0x20B2,), on_board=True, nvlinks=12, peaks=Peaks(312, 2039, PCIE_4)
        ),
        GpuModel("H100 SXM", (0x2330,), on_board=True, nvlinks=18, peaks=Peaks(989, 3350, PCIE_5)),
        GpuModel("H200 SXM", (0x2335,), on_board=True, nvlinks=18, peaks=Peaks(989, 4800, PCIE_5)),
        GpuModel("B200", (0x2901,), on_board=True, nvlinks=18, peaks=Peaks(2250, 8000, PCIE_5)),
        # Stored reports and profiles call these by their PCI ids.
        GpuModel("10de:20f1", (0x20F1,), peaks=Peaks(312, 1555, PCIE_4)),  # A100 PCIe 40GB
        GpuModel("10de:20b5", (0x20B5,), peaks=Peaks(312, 1940, PCIE_4)),  # A100 PCIe 80GB
        GpuModel("10de:2331", (0x2331,), peaks=Peaks(756, 2000, PCIE_5)),  # H100 PCIe
        GpuModel("10de:2321", (0x2321,), peaks=Peaks(835, 3900, PCIE_5)),  # H100 NVL
        GpuModel("10de:233b", (0x233B,), peaks=Peaks(835, 4800, PCIE_5)),  # H200 NVL
    ),
}
_BY_ID = {
    (vendor, device_id): model
    for vendor, models in _MODELS.items()
    for model in models
    for device_id in (*model.physical_ids, *model.virtual_ids)
}


def gpu_model(vendor: int, device_id: int) -> GpuModel:
    """Return the model for a PCI id. An unknown GPU is named by its id, and nothing is assumed."""
    return _BY_ID.get((vendor, device_id)) or GpuModel(pci_id(vendor, device_id))


def is_instinct(device_id: int) -> bool:
    """Return whether an AMD device id is that of an Instinct GPU in the table."""
    return (AMD, device_id) in _BY_ID


def pci_id(vendor: int, device_id: int) -> str:
    """Format a vendor and device id as `lspci -n` does: `1002:74a1`."""
    return f"{vendor:04x}:{device_id:04x}"
