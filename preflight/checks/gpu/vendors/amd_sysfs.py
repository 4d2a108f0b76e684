"""What the amdgpu driver says of one GPU in sysfs.

`xgmi_error` is never read: reading clears it, and since the MI300 it only gives EINVAL.
"""

import errno
import os
import re
from dataclasses import replace
from typing import TypeVar

from preflight.checks.gpu.readings import (
    MEMORY_BLOCK,
    XGMI_BLOCK,
    BadPages,
    ErrorCounts,
    Gpu,
    Offered,
    Sensor,
    Vitals,
)
from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, is_absent, known, parsed
from preflight.model.serial_numbers import real_serial

T = TypeVar("T")

# Other blocks have a file too, but some have nothing behind it and give EINVAL.
CORE_BLOCKS = ("gfx", "sdma", "mmhub")
RAS_BLOCKS = (MEMORY_BLOCK, *CORE_BLOCKS, XGMI_BLOCK)
# Power management refuses every question both during a reset and while the GPU saves power.
REFUSALS = (os.strerror(errno.EPERM), os.strerror(errno.EBUSY))  # newer drivers give the second
ASLEEP = ("suspending", "suspended", "resuming")


def read_amdgpu(machine: Machine, gpu: Gpu, device: str) -> Vitals:
    busy = machine.read(f"{device}/gpu_busy_percent", _percent)
    asleep = isinstance(busy, Gap) and machine.text(f"{device}/power/runtime_status") in ASLEEP

    def offered(reading: Offered[T], may_lack: bool = False) -> Offered[T]:
        if not isinstance(reading, Gap) or reading.kind == "hung":
            return reading
        if gpu.is_virtual or (may_lack and is_absent(reading)):
            return None
        if _is_refused(reading):
            return replace(reading, fix="The GPU is being reset; see gpu.responsive.")
        return reading

    def awake(reading: Offered[T], may_lack: bool = False) -> Offered[T]:
        return None if asleep else offered(reading, may_lack)

    def vram(figure: str) -> Offered[int]:
        """An APU has none of its own, and on some kernels asking for it causes an oops."""
        return None if gpu.spec.is_apu else machine.read(f"{device}/mem_info_vram_{figure}", _count)

    hwmon, ras = _hwmon(machine, device), machine.list_dir(f"{device}/ras")
    two_dies, undivided = gpu.spec.dies > 1, not gpu.spec.partitions
    memory_mode = machine.read(f"{device}/current_memory_partition", _memory_mode)
    return Vitals(
        busy_pct=awake(busy),
        vram_used=vram("used"),
        vram_total=vram("total"),
        errors=offered(_errors(machine, gpu, f"{device}/ras", ras), gpu.spec.is_apu),
        bad_pages=offered(
            machine.read(f"{device}/ras/gpu_vram_bad_pages", _bad_pages),
            may_lack=isinstance(ras, list) or gpu.spec.is_apu,
        ),
        sensors=awake(_sensors(machine, hwmon)),
        watts=awake(_watts(machine, hwmon, "power1_input", "power1_average"), two_dies),
        cap_watts=awake(_watts(machine, hwmon, "power1_cap"), two_dies),
        default_cap_watts=awake(_watts(machine, hwmon, "power1_cap_default"), may_lack=True),
        compute_partition=offered(gpu.compute_partition, undivided),
        memory_partition=offered(memory_mode, may_lack=True),
        pcie_replays=offered(machine.read(f"{device}/pcie_replay_count", _count), may_lack=True),
        mhz=awake(_mhz(machine, hwmon), may_lack=True),
        in_reset=_is_refused(busy) and not asleep and not gpu.is_virtual,
        serial=_serial(machine, device),
    )


def _serial(machine: Machine, device: str) -> str | None:
    """The chip's id comes first: `serial_number` turns into it whenever the FRU cannot be read.

    During a reset the id is refused, and the GPU must not then seem to be another.
    """
    chip = machine.text(f"{device}/unique_id")
    return real_serial(known(machine.text(f"{device}/serial_number") if is_absent(chip) else chip))


def _is_refused(reading: object) -> bool:
    return isinstance(reading, Gap) and reading.why in REFUSALS


def _errors(
    machine: Machine, gpu: Gpu, ras: str, files: Reading[list[str]]
) -> Offered[dict[str, Reading[ErrorCounts]]]:
    if isinstance(files, Gap):
        return files
    counts = {}
    for block in RAS_BLOCKS:
        if names := [name for name in (f"{block}_err_count", f"aca_{block}") if name in files]:
            counts[block] = machine.read(f"{ras}/{names[0]}", _error_counts)
    is_linked_to_cpu = gpu.spec.may_link_to_cpu and counts and counts.keys() <= set(CORE_BLOCKS)
    if gpu.is_virtual or gpu.spec.is_apu or is_linked_to_cpu:  # the host counts the others
        return counts or None
    return {MEMORY_BLOCK: Gap("absent", f"{ras}/{MEMORY_BLOCK}_err_count")} | counts


def _error_counts(text: str) -> ErrorCounts:
    counts = {key: _count(value) for key, value in map(str.split, text.splitlines())}
    return ErrorCounts(counts["ce:"], counts["ue:"], counts.get("de:", 0))


def _bad_pages(text: str) -> BadPages:
    """A GPU with none has an empty file."""
    page = r"^0x[0-9a-f]+ : 0x[0-9a-f]+ : ([RPF])$"
    states = [re.findall(page, line)[0] for line in text.splitlines()]
    return BadPages(states.count("R"), states.count("P"), states.count("F"))


def _hwmon(machine: Machine, device: str) -> Reading[str]:
    folder = f"{device}/hwmon"
    return parsed(machine.list_dir(folder), lambda names: f"{folder}/{names[0]}", folder)


def _sensors(machine: Machine, hwmon: Reading[str]) -> Reading[dict[str, Sensor]]:
    files = hwmon if isinstance(hwmon, Gap) else machine.list_dir(hwmon)
    if isinstance(files, Gap):
        return files
    sensors = {}
    for stem in sorted({name.partition("_")[0] for name in files if name.startswith("temp")}):
        label = machine.text(f"{hwmon}/{stem}_label")
        limit = machine.read(f"{hwmon}/{stem}_crit", _limit)
        sensors[label if isinstance(label, str) and label not in sensors else stem] = Sensor(
            machine.read(f"{hwmon}/{stem}_input", _celsius), None if is_absent(limit) else limit
        )
    return sensors or Gap("absent", f"{hwmon}/temp*_input")


def _watts(machine: Machine, hwmon: Reading[str], *names: str) -> Offered[float]:
    """From the first of the files that exists."""
    if isinstance(hwmon, Gap):
        return hwmon
    for name in names:
        watts = machine.read(f"{hwmon}/{name}", _from_microwatts)
        if not is_absent(watts):
            break
    return watts


def _mhz(machine: Machine, hwmon: Reading[str]) -> Reading[float]:
    if isinstance(hwmon, Gap):
        return hwmon
    return machine.read(f"{hwmon}/freq1_input", lambda hertz: _count(hertz) / 1e6)


def _count(text: str) -> int:
    """All ones is how firmware says that it has no figure."""
    if not 0 <= (count := int(text)) < 2**63 or count == 2**32 - 1:
        raise ValueError(text)
    return count


def _from_microwatts(text: str) -> float | None:
    """A package's second die reads 0. The driver gives no other figure under a watt."""
    if 0 < (watts := _count(text) / 1e6) < 1:
        raise ValueError(text)
    return watts or None


def _percent(text: str) -> int:
    if not 0 <= int(text) <= 100:
        raise ValueError(text)
    return int(text)


def _celsius(text: str) -> float:
    """A sensor that is not answering reads 255 or 511 degrees."""
    if not 0 <= (celsius := int(text) / 1000) < 200:
        raise ValueError(text)
    return celsius


def _limit(text: str) -> float | None:
    """Firmware that sets no limit leaves 0 or -273 there."""
    return celsius if 50 <= (celsius := int(text) / 1000) < 200 else None


def _memory_mode(text: str) -> str:
    mode: str = re.findall(r"\ANPS[123468]\Z", text)[0]
    return mode
