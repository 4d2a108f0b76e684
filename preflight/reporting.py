"""Wraps findings and measurements in a report that says which node they describe."""

from collections.abc import Sequence
from uuid import uuid4

from preflight.facts import Facts
from preflight.model import (
    Checksum,
    ExpectedParts,
    Finding,
    GpuInfo,
    Inventory,
    Measurement,
    NicInfo,
    NumaNodeInfo,
    Report,
    clip,
)
from preflight.probes.rdma import Nic, Port
from preflight.profile import Profile
from preflight.readings import Reading, known, need

MAX_UPTIME = 1e10


def make_report(
    facts: Facts,
    name: str | None,
    findings: Sequence[Finding],
    measurements: Sequence[Measurement] = (),
    checksums: Sequence[Checksum] = (),
) -> Report:
    identity, uptime = facts.identity, known(facts.uptime)
    return Report(
        schema=1,
        id=uuid4(),
        node=name or identity.name,
        time=facts.time,
        machine_id=identity.machine_id,
        boot_id=identity.boot_id,
        seq=facts.sequence,
        uptime=uptime if uptime is not None and 0 <= uptime < MAX_UPTIME else None,
        simulated=identity.simulated,
        inventory=inventory_of(facts),
        findings=list(findings),
        measurements=list(measurements),
        checksums=list(checksums),
    )


def expected_by(profile: Profile) -> ExpectedParts | None:
    """Return what a profile says of the number of GPUs and NICs, if anything."""
    rails, ignored = profile.rdma.rails, [clip(name) for name in profile.rdma.ignore[:1024]]
    nics = profile.ainic.count if rails is None else len({rail.split(":")[0] for rail in rails})
    expected = ExpectedParts(gpus=profile.gpu.count, nics=nics, ignored=ignored)
    return None if expected == ExpectedParts() else expected


def inventory_of(facts: Facts) -> Inventory:
    host, numa, gpus, rdma = (
        known(facts.host),
        known(facts.numa),
        known(facts.gpus),
        known(facts.rdma),
    )
    return Inventory(
        cpu_model=_label(host.cpu_model) if host else None,
        gpus=[
            GpuInfo(
                pci=gpu.address,
                model=gpu.model,
                device_id=f"{gpu.device_id:04x}",
                partition=_label(gpu.compute_partition),
                numa_node=known(gpu.numa_node),
                pcie_switch=facts.switch_above(gpu.address),
                xgmi_peers=_xgmi_peers(gpu.address, facts),
                serial=_gpu_serial(gpu.address, facts),
            )
            for gpu in (gpus.devices if gpus else [])
        ],
        nics=[_nic_info(nic, rdma.ports, facts) for nic in rdma.nics] if rdma else [],
        numa_nodes=[
            NumaNodeInfo(id=node.id, cpus=known(node.cpus), memory_bytes=known(node.memory_bytes))
            for node in (numa and known(numa.nodes)) or []
        ],
        software={
            name: clip(", ".join(versions))
            for name, versions in (known(facts.software) or {}).items()
            if isinstance(versions, list)
        },
    )


def _nic_info(nic: Nic, ports: list[Port], facts: Facts) -> NicInfo:
    port = next((port for port in ports if port.nic is nic and port.active), None)
    return NicInfo(
        name=clip(nic.name),
        pci=nic.address,
        driver=_label(nic.driver),
        firmware=_label(nic.firmware),
        numa_node=known(nic.numa_node),
        pcie_switch=facts.switch_above(nic.address),
        rate_gbps=known(port.rate) if port else None,
        mtu=known(port.mtu) if port else None,
        serial=nic.serial,
    )


def _gpu_serial(address: str, facts: Facts) -> str | None:
    health = known(facts.gpu_health)
    vitals = known(health.vitals[address]) if health and address in health.vitals else None
    return vitals.serial if vitals else None


def _xgmi_peers(address: str, facts: Facts) -> list[int]:
    """Places, since a mesh's addresses would add a kilobyte to every report."""
    health = known(facts.gpu_health)
    peers = known(health.xgmi_peers.get(address, frozenset())) if health else None
    gpus = need(facts.gpus).devices
    return [place for place, gpu in enumerate(gpus) if gpu.address in (peers or ())]


def _label(reading: Reading[str]) -> str | None:
    text = known(reading)
    return clip(text) if text else None
