"""Reads what a vendor asks for and no check needs: the system's DMI, firmware and CPER records."""

from dataclasses import dataclass
from functools import partial

from preflight.checks.facts import Facts
from preflight.checks.gpu.cper import Cper, find_records, select_records
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.recorder import Recorder
from preflight.machine import Machine
from preflight.machine.deadlines import DEVICE_SECONDS, Probe
from preflight.machine.missing_readings import Reading, known, need

DMI = "/sys/class/dmi/id"
# The files that describe each part of the system, by what they hold.
DMI_FILES = {
    "System": {"maker": "sys_vendor", "model": "product_name", "version": "product_version"},
    "Board": {"maker": "board_vendor", "model": "board_name", "version": "board_version"},
    "Chassis": {"maker": "chassis_vendor", "version": "chassis_version"},
    "BIOS": {"maker": "bios_vendor", "version": "bios_version", "date": "bios_date"},
}
DMI_SERIALS = {"System": "product_serial", "Board": "board_serial", "Chassis": "chassis_serial"}


@dataclass(frozen=True)
class GpuRecords:
    """The CPER records that are kept of one GPU."""

    by_path: dict[str, Cper]  # each has a file of its own in the snapshot
    total: int  # how many the driver had


@dataclass(frozen=True)
class Details:
    """What a snapshot holds beyond the readings of its checks. GPUs are by PCI address."""

    system: dict[str, dict[str, str | None]]
    firmware: dict[str, dict[str, str]]
    records: dict[str, Reading[GpuRecords | None]]  # None if its vendor has no such records

    @property
    def cper_files(self) -> dict[str, bytes]:
        found = filter(None, map(known, self.records.values()))
        return {path: record.data for gpu in found for path, record in gpu.by_path.items()}


def probe_details(recorder: Recorder, facts: Facts) -> Details:
    """Read the details in parallel, each under a deadline."""
    gpus = facts.known_gpus
    probe = partial(Probe, seconds=DEVICE_SECONDS)
    system = probe("DMI", partial(_read_system, recorder))
    firmware = [probe(g.address, partial(get_vendor(g).read_firmware, recorder, g)) for g in gpus]
    records = [probe(gpu.address, partial(_read_records, recorder, gpu)) for gpu in gpus]
    recorder.probe_state.watchdog.run(system, *firmware, *records)
    return Details(
        system=known(system.result) or {},
        firmware={gpu.subject: known(gpu.result) or {} for gpu in firmware},
        records={gpu.subject: gpu.result for gpu in records},
    )


def _read_system(machine: Machine) -> dict[str, dict[str, str | None]]:
    def read(name: str) -> str | None:
        return known(machine.text(f"{DMI}/{name}"))

    system = {
        part: {key: read(name) for key, name in files.items()} for part, files in DMI_FILES.items()
    }
    system["System"]["SKU"] = read("product_sku")
    for part, name in DMI_SERIALS.items():
        system[part]["serial"] = read(name)
    return system


def _read_records(recorder: Recorder, gpu: Gpu) -> GpuRecords | None:
    """Read a GPU's ring, and record only the records that are kept. It has room for thousands."""
    if (path := need(get_vendor(gpu).find_cper_ring(recorder, gpu))) is None:
        return None
    ring = recorder.unrecorded().read_bytes(path)
    if not isinstance(ring, bytes):
        recorder.record_file(path, ring)
    records = list(find_records(need(ring)))
    kept = select_records(records)
    recorder.record_file(path, b"".join(record.data for record in kept))
    stem = f"/cper/{gpu.address.replace(':', '-')}"  # Windows allows no colon in a name
    by_path = {f"{stem}-{n:02}-{it.severity}.cper": it for n, it in enumerate(kept, start=1)}
    return GpuRecords(by_path, len(records))
