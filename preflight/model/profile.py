"""The profile, which says what a node should have. It never holds anything to run.

Each class is one table of the TOML file. `profile learn` prints the descriptions as comments.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from preflight.model.toml_files import Table


def _validate_mount_point(path: str) -> str:
    if not path.startswith("/") or not path.isprintable():
        raise ValueError("must be an absolute path")
    return path.rstrip("/") or "/"


def _as_version_list(value: object) -> object:
    versions = value if isinstance(value, list) else [value]
    if not all(isinstance(version, str) for version in versions):
        raise ValueError("write each version in quotes")
    return versions


Versions = Annotated[list[str], BeforeValidator(_as_version_list), Field(min_length=1)]
GpuDirectKind = Literal["amdkfd", "nv_mem", "nvidia_peermem", "dma-buf"]


class HostProfile(Table):
    """The `[host]` table: memory, CPUs, boot flags and mounts."""

    memory_gib: float | None = Field(None, gt=0, description="Memory that the kernel can use.")
    cpus: int | None = Field(None, gt=0, description="Hardware threads online.")
    numa_nodes: int | None = Field(None, gt=0, description="NUMA nodes that have CPUs.")
    boot_flags: list[str] | None = Field(None, description="Flags that the kernel must boot with.")
    mounts: list[Annotated[str, AfterValidator(_validate_mount_point)]] = Field(
        [], max_length=64, description="Mount points that must be mounted, and answer."
    )


class PcieProfile(Table):
    """The `[pcie]` table: the width and speed of the links to GPUs and NICs."""

    gpu_width: int | None = Field(None, gt=0, description="Lanes of every link above a GPU.")
    gpu_speed_gts: float | None = Field(None, gt=0, description="GT/s of every link above a GPU.")
    nic_width: int | None = Field(None, gt=0, description="Lanes of every link above a rail.")
    nic_speed_gts: float | None = Field(None, gt=0, description="GT/s of every link above a rail.")


class GpuProfile(Table):
    """The `[gpu]` table: the GPUs' number, model, partitions, power cap and links."""

    count: int | None = Field(None, ge=0, description="Physical GPUs, not partitions; fewer fails.")
    model: str | None = Field(
        None, min_length=1, description="Every GPU's model or PCI id; any other fails."
    )
    compute_partition: Literal["SPX", "DPX", "TPX", "QPX", "CPX", "MIG", "whole"] | None = Field(
        None, description="SPX to CPX, or for NVIDIA MIG or whole; any other mode fails."
    )
    memory_partition: Literal["NPS1", "NPS2", "NPS3", "NPS4", "NPS6", "NPS8"] | None = Field(
        None, description="How each AMD GPU's memory is divided; any other mode fails."
    )
    power_cap_watts: float | None = Field(
        None, gt=0, description="Each GPU's power cap; less warns, and under 90% of it fails."
    )
    xgmi_peers: int | None = Field(
        None, ge=0, description="Other GPUs that each one reaches over XGMI; fewer fails."
    )
    nvlinks: int | None = Field(
        None, ge=0, description="NVLinks that are up on each GPU; fewer fails."
    )


class RdmaProfile(Table):
    """The `[rdma]` table: which ports are rails, and how they are configured."""

    rails: list[str] | None = Field(
        None, description="The ports that jobs use, as NAME or NAME:PORT. Any other is a spare."
    )
    ignore: list[str] = Field([], description="Devices that are never read.")
    rate_gbps: float | None = Field(
        None, gt=0, description="Each rail's link rate; a slower rail fails."
    )
    mtu: int | None = Field(
        None,
        ge=1280,
        description="Each RoCE rail's interface MTU. One that gives another RDMA MTU fails.",
    )
    routed: bool | None = Field(
        None, description="Whether each RoCE rail needs an IP address; false for one flat network."
    )
    gid_index: int | None = Field(
        None, ge=0, le=15, description="The NCCL_IB_GID_INDEX that jobs pin, if they pin one."
    )
    gpu_direct: GpuDirectKind | None = Field(
        None, description="How NICs reach GPU memory: amdkfd, nv_mem, nvidia_peermem or dma-buf."
    )


class AinicProfile(Table):
    """The `[ainic]` table: AMD Pensando cards and their congestion control."""

    count: int | None = Field(None, ge=0, description="AMD Pensando cards on the PCI bus.")
    pfc: bool | None = Field(
        None, description="Whether each card needs a lossless priority; false for a lossy fabric."
    )
    dcqcn: bool | None = Field(
        None, description="Whether each card needs DCQCN; false for other congestion control."
    )
    traffic_class: int | None = Field(
        None, ge=0, le=255, description="The NCCL_IB_TC that jobs use: their DSCP times 4."
    )


class CheckOverride(Table):
    """One entry of `[checks]`, which changes a check's severity. Its other keys are thresholds."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[float, Field(ge=0, strict=True)]] = Field(init=False)

    severity: Literal["fail", "warn", "off"] | None = None


class Profile(Table):
    """What a node should have, and the site's changes to the checks."""

    host: HostProfile = Field(default_factory=HostProfile)
    pcie: PcieProfile = Field(default_factory=PcieProfile)
    gpu: GpuProfile = Field(default_factory=GpuProfile)
    rdma: RdmaProfile = Field(default_factory=RdmaProfile)
    ainic: AinicProfile = Field(default_factory=AinicProfile)
    software: dict[str, Versions] = Field(default_factory=dict)
    checks: dict[str, CheckOverride] = Field(default_factory=dict)

    def severity_for(self, check_id: str) -> str | None:
        """Return the severity that the profile gives a check, or None to keep the check's own."""
        return self.checks[check_id].severity if check_id in self.checks else None
