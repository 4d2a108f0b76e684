"""Wraps findings and measurements in a report that says which node they describe."""

from collections.abc import Iterable, Sequence
from uuid import uuid4

from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import XGMI_BLOCK, Offered, Vitals
from preflight.checks.rdma.probe import CEILINGS, TROUBLES, Nic, Port, Trouble
from preflight.machine.readings import Reading, known, need
from preflight.model.profile import Profile
from preflight.model.report import (
    Checksum,
    ExpectedParts,
    Finding,
    GpuFigures,
    GpuInfo,
    Inventory,
    Measurement,
    NicInfo,
    NumaNodeInfo,
    PortFigures,
    Report,
    Telemetry,
    clip,
)

# MERGED: The figures of one pass, by which a job's nodes are compared while it runs.


MOST_PARTS = 256


def telemetry_of(facts: Facts) -> Telemetry | None:
    health, rdma = known(facts.gpu_health), known(facts.rdma)
    found = list(health.vitals.items())[:MOST_PARTS] if health else []
    gpus = {address: vitals for address, vitals in found if isinstance(vitals, Vitals)}
    ports = rdma.ports[:MOST_PARTS] if rdma else []
    return Telemetry(gpus=_of_gpus(gpus), ports=_of_ports(ports)) if gpus or ports else None


def _of_gpus(gpus: dict[str, Vitals]) -> GpuFigures:
    each = gpus.values()
    return GpuFigures(
        names=list(gpus),
        mhz=_column(gpu.mhz for gpu in each),
        watts=_column(gpu.watts for gpu in each),
        celsius=_column(map(_hottest, each)),
        busy_pct=_column(gpu.busy_pct for gpu in each),
        ecc_errors=_column(_corrected(gpu, of_links=False) for gpu in each),
        xgmi_errors=_column(_corrected(gpu, of_links=True) for gpu in each),
        pcie_replays=_column(gpu.pcie_replays for gpu in each),
    )


def _of_ports(ports: list[Port]) -> PortFigures:
    return PortFigures(
        names=[clip(port.name) for port in ports],
        flaps=_column(map(_flaps, ports)),
        damaged=_column(_errors(port, Trouble.CABLE) for port in ports),
        timeouts=_column(_errors(port, Trouble.TIMEOUT) for port in ports),
        lost=_column(_errors(port, Trouble.LOSS) for port in ports),
    )


def _column(readings: Iterable[Offered[float]]) -> list[int | None]:
    values = (known(reading) for reading in readings)
    column = [
        round(value) if value is not None and 0 <= value < 2**63 else None for value in values
    ]
    return column if any(value is not None for value in column) else []


def _hottest(gpu: Vitals) -> float | None:
    readings = (known(sensor.celsius) for sensor in (known(gpu.sensors) or {}).values())
    return max((celsius for celsius in readings if celsius is not None), default=None)


def _corrected(gpu: Vitals, of_links: bool) -> int | None:
    blocks = (known(gpu.errors) or {}).items()
    counts = [known(each) for block, each in blocks if (block == XGMI_BLOCK) == of_links]
    return _total([each.correctable if each else None for each in counts])


def _flaps(port: Port) -> int | None:
    downed = known(port.times_downed)
    return known(port.carrier_losses) if downed in (None, CEILINGS["link_downed"]) else downed


def _errors(port: Port, trouble: Trouble) -> int | None:
    counters = (known(port.errors) or {}).items()
    return _total([known(count) for name, count in counters if TROUBLES[name] is trouble])


def _total(counts: list[int | None]) -> int | None:
    """A sum that lacked a term would seem to leap when the term came back."""
    return sum(filter(None, counts)) if counts and None not in counts else None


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
