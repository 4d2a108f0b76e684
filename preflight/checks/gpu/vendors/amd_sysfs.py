"""Reads one GPU's sensors and counters from the amdgpu driver's files in sysfs.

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
    OptionalReading,
    Sensor,
    Vitals,
)
from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, is_absent, known, parsed
from preflight.model.serial_numbers import valid_serial

T = TypeVar("T")

# Other blocks have a file too, but some have nothing behind it and give EINVAL.
CORE_BLOCKS = ("gfx", "sdma", "mmhub")
RAS_BLOCKS = (MEMORY_BLOCK, *CORE_BLOCKS, XGMI_BLOCK)
# Power management refuses every read during a reset, and also while the GPU sleeps. Older drivers
# give EPERM, and newer ones EBUSY.
REFUSAL_ERRORS = (os.strerror(errno.EPERM), os.strerror(errno.EBUSY))
SLEEP_STATES = ("suspending", "suspended", "resuming")


def read_amdgpu(machine: Machine, gpu: Gpu, device: str) -> Vitals:
    """Read the sensors, counters and modes in a GPU's device folder."""
    busy = machine.read(f"{device}/gpu_busy_percent", _parse_percent)
    is_asleep = (
        isinstance(busy, Gap) and machine.text(f"{device}/power/runtime_status") in SLEEP_STATES
    )

    def if_supported(reading: OptionalReading[T], optional: bool = False) -> OptionalReading[T]:
        """Turn a gap into None if this GPU is not meant to have the reading."""
        if not isinstance(reading, Gap) or reading.kind == "hung":
            return reading
        if gpu.is_virtual or (optional and is_absent(reading)):
            return None
        if _is_refused(reading):
            return replace(reading, fix="The GPU is in reset. See the gpu.responsive check.")
        return reading

    def if_awake(reading: OptionalReading[T], optional: bool = False) -> OptionalReading[T]:
        return None if is_asleep else if_supported(reading, optional)

    def read_vram(name: str) -> OptionalReading[int]:
        if gpu.spec.is_apu:  # it has no VRAM, and on some kernels reading this causes an oops
            return None
        return machine.read(f"{device}/mem_info_vram_{name}", _parse_count)

    hwmon = _find_hwmon(machine, device)
    ras_files = machine.list_dir(f"{device}/ras")
    has_two_dies = gpu.spec.dies > 1
    memory_mode = machine.read(f"{device}/current_memory_partition", _parse_memory_mode)
    return Vitals(
        busy_pct=if_awake(busy),
        vram_used=read_vram("used"),
        vram_total=read_vram("total"),
        errors=if_supported(
            _read_errors(machine, gpu, f"{device}/ras", ras_files), optional=gpu.spec.is_apu
        ),
        bad_pages=if_supported(
            machine.read(f"{device}/ras/gpu_vram_bad_pages", _parse_bad_pages),
            optional=isinstance(ras_files, list) or gpu.spec.is_apu,
        ),
        sensors=if_awake(_read_sensors(machine, hwmon)),
        watts=if_awake(
            _read_watts(machine, hwmon, "power1_input", "power1_average"), optional=has_two_dies
        ),
        cap_watts=if_awake(_read_watts(machine, hwmon, "power1_cap"), optional=has_two_dies),
        default_cap_watts=if_awake(
            _read_watts(machine, hwmon, "power1_cap_default"), optional=True
        ),
        compute_partition=if_supported(gpu.compute_partition, optional=not gpu.spec.partitions),
        memory_partition=if_supported(memory_mode, optional=True),
        pcie_replays=if_supported(
            machine.read(f"{device}/pcie_replay_count", _parse_count), optional=True
        ),
        mhz=if_awake(_read_mhz(machine, hwmon), optional=True),
        in_reset=_is_refused(busy) and not is_asleep and not gpu.is_virtual,
        serial=_read_serial(machine, device),
    )


def _read_serial(machine: Machine, device: str) -> str | None:
    """Read the chip's unique id, or the board's serial number if the driver has no such file.

    The id comes first, because `serial_number` turns into it whenever the FRU cannot be read.
    During a reset the id is refused. The result is then None, so that the GPU does not seem to have
    been replaced.
    """
    chip_id = machine.text(f"{device}/unique_id")
    serial = machine.text(f"{device}/serial_number") if is_absent(chip_id) else chip_id
    return valid_serial(known(serial))


def _is_refused(reading: object) -> bool:
    return isinstance(reading, Gap) and reading.why in REFUSAL_ERRORS


def _read_errors(
    machine: Machine, gpu: Gpu, ras: str, files: Reading[list[str]]
) -> OptionalReading[dict[str, Reading[ErrorCounts]]]:
    """Read the error counts of each hardware block that has a file in the `ras` folder."""
    if isinstance(files, Gap):
        return files
    counts = {}
    for block in RAS_BLOCKS:
        if names := [name for name in (f"{block}_err_count", f"aca_{block}") if name in files]:
            counts[block] = machine.read(f"{ras}/{names[0]}", _parse_error_counts)
    is_linked_to_cpu = gpu.spec.may_link_to_cpu and counts and counts.keys() <= set(CORE_BLOCKS)
    if gpu.is_virtual or gpu.spec.is_apu or is_linked_to_cpu:  # the host counts the others
        return counts or None
    return {MEMORY_BLOCK: Gap("absent", f"{ras}/{MEMORY_BLOCK}_err_count")} | counts


def _parse_error_counts(text: str) -> ErrorCounts:
    counts = {key: _parse_count(value) for key, value in map(str.split, text.splitlines())}
    return ErrorCounts(counts["ce:"], counts["ue:"], counts.get("de:", 0))


def _parse_bad_pages(text: str) -> BadPages:
    """Count the retired, pending and failed pages. A GPU with none has an empty file."""
    page = r"^0x[0-9a-f]+ : 0x[0-9a-f]+ : ([RPF])$"
    states = [re.findall(page, line)[0] for line in text.splitlines()]
    return BadPages(states.count("R"), states.count("P"), states.count("F"))


def _find_hwmon(machine: Machine, device: str) -> Reading[str]:
    folder = f"{device}/hwmon"
    return parsed(machine.list_dir(folder), lambda names: f"{folder}/{names[0]}", folder)


def _read_sensors(machine: Machine, hwmon: Reading[str]) -> Reading[dict[str, Sensor]]:
    files = hwmon if isinstance(hwmon, Gap) else machine.list_dir(hwmon)
    if isinstance(files, Gap):
        return files
    sensors = {}
    for stem in sorted({name.partition("_")[0] for name in files if name.startswith("temp")}):
        label = machine.text(f"{hwmon}/{stem}_label")
        limit = machine.read(f"{hwmon}/{stem}_crit", _parse_temperature_limit)
        celsius = machine.read(f"{hwmon}/{stem}_input", _parse_celsius)
        name = label if isinstance(label, str) and label not in sensors else stem
        sensors[name] = Sensor(celsius, None if is_absent(limit) else limit)
    return sensors or Gap("absent", f"{hwmon}/temp*_input")


def _read_watts(machine: Machine, hwmon: Reading[str], *names: str) -> OptionalReading[float]:
    """Read a power value from the first of the named files that exists."""
    if isinstance(hwmon, Gap):
        return hwmon
    for name in names:
        watts = machine.read(f"{hwmon}/{name}", _parse_watts)
        if not is_absent(watts):
            break
    return watts


def _read_mhz(machine: Machine, hwmon: Reading[str]) -> Reading[float]:
    if isinstance(hwmon, Gap):
        return hwmon
    return machine.read(f"{hwmon}/freq1_input", lambda hertz: _parse_count(hertz) / 1e6)


def _parse_count(text: str) -> int:
    """Parse a counter. Reject all ones, by which firmware reports that it has no value."""
    if not 0 <= (count := int(text)) < 2**63 or count == 2**32 - 1:
        raise ValueError(text)
    return count


def _parse_watts(text: str) -> float | None:
    """Parse microwatts. A package's second die reads 0. Any other value under 1 W is invalid."""
    if 0 < (watts := _parse_count(text) / 1e6) < 1:
        raise ValueError(text)
    return watts or None


def _parse_percent(text: str) -> int:
    if not 0 <= int(text) <= 100:
        raise ValueError(text)
    return int(text)


def _parse_celsius(text: str) -> float:
    """Parse millidegrees. Reject 255 and 511 degrees, which a dead sensor reads."""
    if not 0 <= (celsius := int(text) / 1000) < 200:
        raise ValueError(text)
    return celsius


def _parse_temperature_limit(text: str) -> float | None:
    """Parse a limit in millidegrees. Firmware that sets no limit leaves 0 or -273 there."""
    celsius = int(text) / 1000
    return celsius if 50 <= celsius < 200 else None


def _parse_memory_mode(text: str) -> str:
    mode: str = re.findall(r"\ANPS[123468]\Z", text)[0]
    return mode
