"""Names a GPU, NIC, port or XGMI link as a technician finds it: by slot and serial number."""

from bisect import bisect_left
from typing import Literal

from pydantic import Field

from preflight.model.base_record import Label, Record
from preflight.model.hardware import valid_serial
from preflight.model.report import GpuInfo, Inventory, NicInfo, Report, Status


class Device(Record):
    """A GPU or a NIC, and where to find it."""

    kind: Literal["gpu", "nic"]
    index: int | None = Field(
        None, description="A GPU's place in PCI order, from 0. Missing GPUs keep their places."
    )
    name: Label | None = Field(None, description="A NIC's RDMA device, such as `ionic_3`.")
    pci: Label | None = None
    slot: Label | None = Field(None, description="Where it sits, such as `OAM 5`.")
    serial: Label | None = Field(None, description="The one on its label, or else its unique id.")
    is_missing: bool = False

    @property
    def label(self) -> str:
        """Its short name, such as `GPU 3` or `NIC ionic_3`."""
        words = self.kind.upper(), self.index, self.name
        return " ".join(str(word) for word in words if word is not None)

    def __str__(self) -> str:
        """Return its name, such as `GPU 3 (OAM 5, serial 692412003210, 0000:47:00.0)`."""
        serial = self.serial and f"serial {self.serial}"
        details = (self.slot, serial, self.pci, "missing" if self.is_missing else None)
        return f"{self.label} ({', '.join(filter(None, details))})" if any(details) else self.label


class Part(Device):
    """A GPU or a NIC, one of a NIC's ports, or the XGMI link between two GPUs."""

    port: Label | None = Field(None, description="Set for a NIC's second or later port.")
    peer: Device | None = Field(None, description="For a link, the GPU at its other end.")

    def __str__(self) -> str:
        if self.peer:
            return f"XGMI link between {super().__str__()} and {self.peer}"
        return f"Port {self.port} of {super().__str__()}" if self.port else super().__str__()

    def without_serial(self) -> "Part":
        """Return only its place, which is the same in every node of its type."""
        return self.with_changes(
            serial=None, peer=self.peer and self.peer.with_changes(serial=None)
        )


class NodeParts:
    """Finds a node's parts by the names that findings use. It also knows those that are missing."""

    def __init__(
        self,
        inventory: Inventory | None,
        missing: Inventory | None = None,
        has_indexes: bool = True,
    ) -> None:
        inventory, missing = inventory or Inventory(), missing or Inventory()
        gpus = [(gpu, False) for gpu in inventory.gpus]
        for gpu in missing.gpus:
            gpus.insert(bisect_left(gpus, gpu.pci, key=lambda entry: entry[0].pci), (gpu, True))
        devices: list[tuple[GpuInfo | NicInfo, bool]] = [*gpus]
        devices += [(nic, False) for nic in inventory.nics] + [(nic, True) for nic in missing.nics]
        # Each part, with the address of the PCIe switch above it.
        self.switches = {
            _describe(device, index if has_indexes else None, is_missing): device.pcie_switch
            for index, (device, is_missing) in enumerate(devices)
        }
        self.missing = [part for part in self.switches if part.is_missing]
        # A neighbour may have taken a missing part's name, so those that are present come last.
        self._by_name = {
            name: part
            for part in sorted(self.switches, key=lambda part: not part.is_missing)
            for name in (part.name, part.pci)
        }

    @classmethod
    def from_report(cls, report: Report, missing: Inventory | None = None) -> "NodeParts":
        """Return a report's parts. If it lacks a GPU of unknown place, no index would be right."""
        failed = {finding.check for finding in report.findings if finding.status is Status.FAIL}
        has_indexes = "gpu.presence" not in failed or bool(missing and missing.gpus)
        return cls(report.inventory, missing, has_indexes)

    def find(self, component: str) -> Part | None:
        """Return the part that a finding's component means, or None if it is no GPU or NIC."""
        if part := self._by_name.get(component):
            return part
        source, _, target = component.partition(">")
        if (first := self._by_name.get(source)) and (second := self._by_name.get(target)):
            return link_between(first, second) if first.kind == second.kind == "gpu" else None
        device, _, port = component.rpartition(":")  # a NIC's second port is `mlx5_0:2`
        if (nic := self._by_name.get(device)) and nic.kind == "nic":
            return nic if nic.is_missing or port == "1" else nic.with_changes(port=port)
        return None

    def find_missing(self, name: str) -> Part | None:
        """Return the missing part that had this name or address."""
        return next((part for part in self.missing if name in (part.name, part.pci)), None)


def link_between(first: Part, second: Part) -> Part:
    """Return the XGMI link between two GPUs. It is the same part in both directions."""
    lower, higher = sorted((first, second), key=lambda gpu: gpu.pci or "")
    return lower.with_changes(peer=Device(**dict(higher)))


def _describe(device: GpuInfo | NicInfo, index: int | None, is_missing: bool) -> Part:
    is_gpu = isinstance(device, GpuInfo)
    return Part(
        kind="gpu" if is_gpu else "nic",
        index=index if is_gpu else None,
        name=device.name if isinstance(device, NicInfo) else None,
        pci=device.pci,
        slot=device.slot,
        serial=device.board_serial or valid_serial(device.serial),
        is_missing=is_missing,
    )
