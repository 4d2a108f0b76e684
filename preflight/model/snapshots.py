"""The records of a snapshot that an agent took at a fault."""

from datetime import datetime
from uuid import UUID

from pydantic import AwareDatetime, ConfigDict, Field, field_validator

from preflight.model.base_record import FailFast, Label, Record, Text
from preflight.model.parts import Part
from preflight.model.report import WHOLE_NODE, Sample
from preflight.model.units import MIB

MAX_SNAPSHOT_BYTES = 8 * MIB
MAX_SNAPSHOTS = 8  # of one node, on its disk and again on the server
MAX_FAULTS = 200  # of one snapshot
MAX_PARTS = 8  # of one fault
GZIP_MAGIC = b"\x1f\x8b"


class SnapshotFault(Record):
    """A fault for which a snapshot was taken."""

    check: Label
    component: Label = WHOLE_NODE
    why: Text = Field(description="The check, the part and what was seen.")
    parts: FailFast[list[Part]] = Field([], max_length=MAX_PARTS)

    def __str__(self) -> str:
        return "; ".join([self.why, *(f"at fault: {part}" for part in self.parts)])

    @property
    def key(self) -> tuple[str, str]:
        return self.check, self.component


class SnapshotInfo(Record):
    """When a snapshot was taken, and for what."""

    id: UUID
    time: AwareDatetime = Field(description="By the node's clock.")
    boot_id: Label | None = None
    uptime: Sample | None = Field(None, description="Seconds since the node booted.")
    simulated: bool = False
    faults: FailFast[list[SnapshotFault]] = Field(
        min_length=1, max_length=MAX_FAULTS, description="Those that were new at that time."
    )


class SnapshotUpload(SnapshotInfo):
    """A snapshot, as an agent sends it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    archive: bytes = Field(description="The .tar.gz file, of up to 8 MiB, in base64.", repr=False)

    @field_validator("archive")
    @classmethod
    def _validate_archive(cls, archive: bytes) -> bytes:
        if len(archive) > MAX_SNAPSHOT_BYTES:
            raise ValueError(f"larger than the limit of {MAX_SNAPSHOT_BYTES // MIB} MiB")
        if not archive.startswith(GZIP_MAGIC):
            raise ValueError("not a gzip file")
        return archive


class StoredSnapshot(SnapshotInfo):
    """A snapshot that the server holds."""

    received: datetime
    bytes: int


class SnapshotList(Record):
    """The snapshots that the server holds of one node, oldest first."""

    snapshots: list[StoredSnapshot]
    default: UUID | None = Field(
        description="The one from when the node's present or latest fault first appeared."
    )
