"""What a technician needs to find a GPU or NIC, and a vendor to replace it."""

from typing import Literal

from preflight.model.base_record import Label, Record


class Fru(Record):
    """A field-replaceable unit. Whatever it does not report is None."""

    kind: Literal["gpu", "nic"] | None = None
    name: Label | None = None  # a GPU's model, or a NIC's RDMA device
    serial: Label | None = None  # as in the inventory: the one that its history follows
    slot: Label | None = None
    board_serial: Label | None = None  # the one on its label
    part_number: Label | None = None
    firmware: Label | None = None

    def or_else(self, other: "Fru") -> "Fru":
        """Return a copy in which what is missing is taken from `other`."""
        return other.with_changes(**self.model_dump(exclude_none=True))
