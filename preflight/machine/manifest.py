"""A snapshot's metadata: everything that its files and links cannot express."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from preflight.machine.missing_readings import Gap
from preflight.model.base_record import NodeName
from preflight.model.fru import Fru
from preflight.model.report import Finding

MANIFEST = "/.preflight/snapshot.json"


class Manifest(BaseModel):
    """The content of a snapshot's `snapshot.json`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: Literal[1]
    version: str  # of the preflight that wrote it
    name: NodeName
    time: AwareDatetime
    sequence: int = Field(ge=0, lt=2**63)
    profile: dict[str, Any]  # the one in force, so that a replay gives the same findings
    gaps: dict[str, Gap]  # by operation and path, as in "read /sys/..."
    frus: dict[str, Fru] = {}  # by PCI address, with what a part reported before it failed
    # By check, the findings that the files alone do not give, as those of an agent's earlier runs.
    findings: dict[str, list[Finding]] = {}
