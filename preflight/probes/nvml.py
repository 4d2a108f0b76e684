"""An NVIDIA GPU's condition. Its driver keeps nothing in sysfs, so all of it is from NVML."""

from functools import partial
from typing import Any

from preflight.probes.gpu_library import Answers, amount, count, link_states, shares
from preflight.probes.gpu_vitals import BadPages, ErrorCounts, Fabric, Sensor, Vitals
from preflight.readings import Gap, Reading, known
from preflight.serials import real_serial

FABRIC_COMPLETED = 3
RECOVERY_ACTIONS = (
    "",
    "a reset",
    "a reboot",
    "all traffic between GPUs to end",
    "its jobs to end, and a reset",
    "its IMEX domain to be recovered",
    "a reset of its bus",
    "a reboot of the whole system",
)


def nvidia_vitals(nvml: Answers, address: str) -> Vitals:
    value, if_given = partial(nvml.value, address), partial(nvml.if_given, address)
    limit = value("slowdown_celsius", lambda celsius: amount(celsius) if celsius >= 50 else None)
    return Vitals(
        busy_pct=value("busy_pct", count),
        vram_used=value("memory", lambda memory: count(memory[0])),
        vram_total=value("memory", lambda memory: count(memory[1])),
        errors=value("errors", _errors),
        bad_pages=value("bad_pages", lambda pages: BadPages(*map(count, pages))),
        sensors=value("celsius", lambda celsius: {"GPU": Sensor(amount(celsius), limit)}),
        watts=value("watts", amount),
        cap_watts=value("cap_watts", amount),
        default_cap_watts=value("default_cap_watts", amount),
        compute_partition=value("mig", lambda enabled: "MIG" if count(enabled) else "whole"),
        memory_partition=None,
        pcie_replays=value("pcie_replays", count),
        mhz=value("mhz", amount),
        slowdowns=value("slowdowns", shares),
        links=value("links", link_states),
        link_errors=if_given("link_errors", count),
        fabric=if_given("fabric", lambda f: Fabric(f[0] == FABRIC_COMPLETED, count(f[1]))),
        recovery=if_given("recovery", lambda action: RECOVERY_ACTIONS[count(action)]),
        lost=known(value("lost", str)),
        serial=real_serial(known(value("serial", str))),
    )


def nvidia_vram_by_process(nvml: Answers, address: str) -> Reading[dict[int, int]]:
    """Where NVML withholds a process's share, it is taken to hold all that is in use."""
    used = known(nvml.value(address, "memory", lambda memory: count(memory[0]))) or 1

    def sizes(processes: Any) -> dict[int, int]:
        held = ((count(pid), used if size is None else count(size)) for pid, size in processes)
        return {pid: size for pid, size in held if size}

    held = nvml.value(address, "processes", sizes)
    return Gap("unreadable", "nvml", "it lists no processes here") if held is None else held


def _errors(counts: Any) -> dict[str, Reading[ErrorCounts]]:
    return {"memory": ErrorCounts(*map(count, counts))}
