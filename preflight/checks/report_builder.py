"""Builds a report from a node's facts: its identity, its inventory and its telemetry."""

from collections.abc import Iterable, Sequence
from uuid import uuid4

from preflight.checks.facts import Facts
from preflight.checks.gpu.probe import GpuHealth
from preflight.checks.gpu.readings import XGMI_BLOCK, Gpu, OptionalReading, Vitals
from preflight.checks.rdma.counter_probe import Counters
from preflight.checks.rdma.probe import COUNTER_MAXIMUMS, ERROR_COUNTERS, ErrorKind, Nic, Port
from preflight.machine.missing_readings import Reading, known
from preflight.model.base_record import clip
from preflight.model.fru import Fru
from preflight.model.profile import Profile
from preflight.model.report import (
    CONGESTION_COUNTERS,
    Checksum,
    ExpectedParts,
    Finding,
    GpuInfo,
    GpuTelemetry,
    Inventory,
    Measurement,
    NicInfo,
    NumaNodeInfo,
    PortTelemetry,
    Report,
    Telemetry,
)

MAX_UPTIME_SECONDS = 1e10
MAX_TELEMETRY_PARTS = 256
MAX_IGNORED_NICS = 1024


def make_report(
    facts: Facts,
    name: str | None,
    findings: Sequence[Finding],
    measurements: Sequence[Measurement] = (),
    checksums: Sequence[Checksum] = (),
    with_inventory: bool = True,  # a server that is sent none keeps the one that it has
) -> Report:
    """Build a report of these results, with the node's identity and inventory."""
    identity, uptime = facts.identity, known(facts.uptime)
    return Report(
        schema=1,
        id=uuid4(),
        node=name or identity.name,
        time=facts.time,
        machine_id=identity.machine_id,
        boot_id=identity.boot_id,
        seq=facts.sequence,
        uptime=uptime if uptime is not None and 0 <= uptime < MAX_UPTIME_SECONDS else None,
        simulated=identity.simulated,
        inventory=_build_inventory(facts) if with_inventory else None,
        findings=list(findings),
        measurements=list(measurements),
        checksums=list(checksums),
    )


def expected_parts(profile: Profile) -> ExpectedParts | None:
    """Return how many GPUs and NICs the profile expects, or None if it does not say."""
    rails = profile.rdma.rails
    nics = profile.ainic.count if rails is None else len({rail.split(":")[0] for rail in rails})
    ignored = [clip(name) for name in profile.rdma.ignore[:MAX_IGNORED_NICS]]
    expected = ExpectedParts(gpus=profile.gpu.count, nics=nics, ignored=ignored)
    return None if expected == ExpectedParts() else expected


def build_telemetry(facts: Facts) -> Telemetry | None:
    """Return the sensors and counters by which the nodes of a running job are compared."""
    health, rdma = known(facts.gpu_health), known(facts.rdma)
    readings = list(health.vitals.items())[:MAX_TELEMETRY_PARTS] if health else []
    gpus = {address: vitals for address, vitals in readings if isinstance(vitals, Vitals)}
    ports = facts.known_ports[:MAX_TELEMETRY_PARTS]
    if not gpus and not ports:
        return None
    congestion = [rdma.congestion.get(port.name, {}) for port in ports] if rdma else []
    return Telemetry(gpus=_gpu_telemetry(gpus), ports=_port_telemetry(ports, congestion))


def _build_inventory(facts: Facts) -> Inventory:
    host, numa, rdma = known(facts.host), known(facts.numa), known(facts.rdma)
    numa_nodes = known(numa.nodes) if numa else None
    return Inventory(
        cpu_model=_clipped(host.cpu_model) if host else None,
        gpus=[_gpu_info(gpu, facts) for gpu in facts.known_gpus],
        nics=[_nic_info(nic, facts) for nic in rdma.nics] if rdma else [],
        numa_nodes=[
            NumaNodeInfo(id=node.id, cpus=known(node.cpus), memory_bytes=known(node.memory_bytes))
            for node in numa_nodes or []
        ],
        software={
            name: clip(", ".join(versions))
            for name, versions in (known(facts.software) or {}).items()
            if isinstance(versions, list)
        },
    )


def _gpu_info(gpu: Gpu, facts: Facts) -> GpuInfo:
    health = known(facts.gpu_health) or GpuHealth()
    vitals = facts.known_vitals(gpu.address)
    peers = known(health.xgmi_peers.get(gpu.address)) or frozenset()
    fru = facts.frus.get(gpu.address, Fru())
    return GpuInfo(
        pci=gpu.address,
        model=gpu.model,
        device_id=f"{gpu.device_id:04x}",
        partition=_clipped(gpu.compute_partition),
        numa_node=known(gpu.numa_node),
        pcie_switch=facts.switch_above(gpu.address),
        # Indexes, because the addresses of a full mesh would add a kilobyte to every report.
        xgmi_peers=[i for i, other in enumerate(facts.known_gpus) if other.address in peers],
        serial=vitals.serial if vitals else None,
        board_serial=fru.board_serial,
        slot=fru.slot,
    )


def _nic_info(nic: Nic, facts: Facts) -> NicInfo:
    port = next((port for port in facts.known_ports if port.nic is nic and port.active), None)
    fru = facts.frus.get(nic.address or "", Fru())
    return NicInfo(
        name=clip(nic.name),
        pci=nic.address,
        driver=_clipped(nic.driver),
        firmware=_clipped(nic.firmware),
        numa_node=known(nic.numa_node),
        pcie_switch=facts.switch_above(nic.address),
        rate_gbps=known(port.rate) if port else None,
        mtu=known(port.mtu) if port else None,
        serial=nic.serial,
        board_serial=fru.board_serial,
        slot=fru.slot,
    )


def _clipped(reading: Reading[str]) -> str | None:
    text = known(reading)
    return clip(text) if text else None


def _gpu_telemetry(by_address: dict[str, Vitals]) -> GpuTelemetry:
    gpus = by_address.values()
    return GpuTelemetry(
        names=list(by_address),
        mhz=_column(gpu.mhz for gpu in gpus),
        watts=_column(gpu.watts for gpu in gpus),
        celsius=_column(gpu.max_celsius for gpu in gpus),
        busy_pct=_column(gpu.busy_pct for gpu in gpus),
        ecc_errors=_column(_corrected_errors(gpu, xgmi=False) for gpu in gpus),
        xgmi_errors=_column(_corrected_errors(gpu, xgmi=True) for gpu in gpus),
        pcie_replays=_column(gpu.pcie_replays for gpu in gpus),
    )


def _port_telemetry(ports: list[Port], congestion: list[Counters]) -> PortTelemetry:
    return PortTelemetry(
        names=[clip(port.name) for port in ports],
        flaps=_column(_count_flaps(port) for port in ports),
        damaged=_column(_count_errors(port, ErrorKind.CABLE) for port in ports),
        timeouts=_column(_count_errors(port, ErrorKind.TIMEOUT) for port in ports),
        lost=_column(_count_errors(port, ErrorKind.LOSS) for port in ports),
        **{name: _column(port.get(name) for port in congestion) for name in CONGESTION_COUNTERS},
    )


def _column(readings: Iterable[OptionalReading[float]]) -> list[int | None]:
    """Round one reading of each part. Return an empty list if no part has a usable one."""
    values = map(known, readings)
    column = [round(n) if n is not None and 0 <= n < 2**63 else None for n in values]
    return column if any(value is not None for value in column) else []


def _corrected_errors(gpu: Vitals, xgmi: bool) -> int | None:
    """Sum the corrected errors of the XGMI block, or of all other blocks."""
    blocks = (known(gpu.errors) or {}).items()
    selected = [known(counts) for block, counts in blocks if (block == XGMI_BLOCK) == xgmi]
    return _sum_if_complete([counts.correctable if counts else None for counts in selected])


def _count_flaps(port: Port) -> int | None:
    """Return the port's `link_downed`, or its carrier losses if that is missing or saturated."""
    downed = known(port.times_downed)
    is_usable = downed not in (None, COUNTER_MAXIMUMS["link_downed"])
    return downed if is_usable else known(port.carrier_losses)


def _count_errors(port: Port, kind: ErrorKind) -> int | None:
    counters = (known(port.errors) or {}).items()
    return _sum_if_complete([known(n) for name, n in counters if ERROR_COUNTERS[name] is kind])


def _sum_if_complete(counts: list[int | None]) -> int | None:
    """Sum the counts, or return None if one is missing: the sum would jump when it came back."""
    return sum(filter(None, counts)) if counts and None not in counts else None
