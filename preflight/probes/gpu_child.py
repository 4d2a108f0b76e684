"""Asks a vendor's library about some GPUs: `gpu_child.py amdsmi|nvml PATIENCE ADDRESS...`.

These libraries print, crash and hang, so this runs as a process of its own, and imports nothing of
ours. It writes one JSON object a line: {"gpu": ADDRESS, "values": {...}} for each GPU, or
{"error": WHY}, or {"stuck": SECONDS}. A value is null where the GPU has no such figure, and
{"error": WHY} where asking failed.
"""

import ctypes
import glob
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Values = dict[str, Any]

TICK_SECONDS = 0.1
SAMPLE_SECONDS = 0.15  # AMD's firmware renews its counters every 0.1 s

AMD_SLOWDOWNS = {
    "power cap": "ppt_residency_acc",
    "PROCHOT": "prochot_residency_acc",
    "die temperature": "socket_thm_residency_acc",
    "regulator temperature": "vr_thm_residency_acc",
    "HBM temperature": "hbm_thm_residency_acc",
}
# What amdsmi says of a metrics table whose version it does not know.
AMD_REFUSALS = {2: "NOT_SUPPORTED", 43: "UNEXPECTED_DATA"}
NVIDIA_SLOWDOWNS = {
    "power cap": "nvmlClocksThrottleReasonSwPowerCap",
    "hardware slowdown": "nvmlClocksThrottleReasonHwSlowdown",
    "temperature": "nvmlClocksThrottleReasonSwThermalSlowdown",
    "critical temperature": "nvmlClocksThrottleReasonHwThermalSlowdown",
    "power brake": "nvmlClocksThrottleReasonHwPowerBrakeSlowdown",
}


class Library:
    """Calls into a binding, and keeps count so that a call which never returns is noticed."""

    def __init__(self, binding: Any, is_unsupported: Callable[[Exception], bool]) -> None:
        self.binding, self.is_unsupported = binding, is_unsupported
        self.calls = 0

    def __call__(self, function: str, *arguments: Any) -> Any:
        self.calls += 1
        return getattr(self.binding, function)(*arguments)

    def value(self, *ways: Callable[[], Any]) -> Any:
        """By the first way that works, since each generation of GPU and driver has its own.

        That another generation's way is unsupported is no excuse for an error in this one's.
        """
        errors = []
        for way in ways:
            try:
                return way()
            except Exception as error:
                errors.append(error)
        if any(map(self.is_unsupported, errors)):
            errors = [e for e in errors if not (self.is_unsupported(e) or is_too_new(e))]
        return {"error": describe(errors[0])} if errors else None


def is_too_new(error: Exception) -> bool:
    """The binding, or the library under it, lacks the function."""
    return isinstance(error, AttributeError) or type(error).__name__ == "NVMLError_FunctionNotFound"


def load_amdsmi() -> Library:
    """The binding must match the library's struct layouts, so ROCm's own copy comes first."""
    usual = next(iter(glob.glob("/opt/rocm") or sorted(glob.glob("/opt/rocm-*"))[::-1]), None)
    if rocm := os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or usual:
        os.environ.update(ROCM_PATH=rocm, ROCM_HOME=rocm)
        sys.path.insert(0, f"{rocm}/share/amd_smi")
    try:
        amdsmi = importlib.import_module("amdsmi")
    except KeyError as error:  # how the binding reports it
        raise OSError("libamd_smi.so could not be loaded") from error
    unsupported = amdsmi.amdsmi_wrapper.AMDSMI_STATUS_NOT_SUPPORTED
    return Library(amdsmi, lambda error: getattr(error, "err_code", None) == unsupported)


def ask_amdsmi(smi: Library, addresses: list[str]) -> Iterator[tuple[str, Values]]:
    smi("amdsmi_init", smi.binding.AmdSmiInitFlags.INIT_AMD_GPUS)
    handles: dict[str, Any] = {}
    for handle in smi("amdsmi_get_processor_handles"):
        # Only a GPU's first partition has its PCI address, and only that one has figures.
        address = smi.value(partial(smi, "amdsmi_get_gpu_device_bdf", handle))
        if address in addresses:
            handles.setdefault(address, handle)

    def metrics(handle: Any) -> Values:
        try:
            return dict(smi("amdsmi_get_gpu_metrics_info", handle))
        except Exception as error:
            refusal = AMD_REFUSALS.get(getattr(error, "err_code", 0))
            return {"error": describe(error), "refusal": refusal}

    # amdsmi_get_violation_status gives the same shares, but waits once for every GPU.
    first = {address: metrics(handle) for address, handle in handles.items()}
    time.sleep(SAMPLE_SECONDS)
    for address, handle in handles.items():
        before, after = first[address], metrics(handle)
        if failed := next((sample for sample in (before, after) if "error" in sample), None):
            nothing = None if failed["refusal"] else {"error": failed["error"]}
            values = {"slowdowns": nothing, "pcie_replays": nothing, "refusal": failed["refusal"]}
        else:
            values = {
                "slowdowns": amd_slowdowns(before, after),
                "pcie_replays": figure(after["pcie_replay_count_acc"]),
            }
        links = smi.value(partial(xgmi_links, smi, handle))
        yield address, values | {"links": links or xgmi_links_in(after)}


def amd_slowdowns(before: Values, after: Values) -> Values | None:
    """None before ROCm 6.3 and the MI300, where the binding says only whether, and not why."""

    def rise(key: str) -> int | None:
        start, end = figure(before.get(key)), figure(after.get(key))
        return None if start is None or end is None else end - start

    if (ticks := rise("accumulation_counter")) is None:
        return None
    if ticks <= 0:
        return {"error": "the firmware's counters did not advance"}
    rises = {reason: rise(key) for reason, key in AMD_SLOWDOWNS.items()}
    shares = {reason: 100 * n / ticks for reason, n in rises.items() if n is not None}
    return {reason: min(max(share, 0), 100) for reason, share in shares.items()} or None


def figure(value: Any) -> int | None:
    """The binding turns only some all-ones values into "N/A"."""
    return value if isinstance(value, int) and value not in (2**32 - 1, 2**64 - 1) else None


def xgmi_links(smi: Library, handle: Any) -> str | None:
    if not hasattr(smi.binding, "amdsmi_get_gpu_xgmi_link_status"):  # before ROCm 6.4
        return None
    states = smi("amdsmi_get_gpu_xgmi_link_status", handle)["status"]
    return "".join(state if state in ("U", "D", "X") else "?" for state in states)


def xgmi_links_in(metrics: Values) -> str | None:
    """A newer amdsmi calls the links' state unsupported when none is up. Its source still tells."""
    states = metrics.get("xgmi_link_status")
    if not isinstance(states, list) or not {0, 1} & set(states):
        return None
    return "".join({0: "D", 1: "U"}.get(state, "X") for state in states)


def load_nvml() -> Library:
    pynvml = importlib.import_module("pynvml")
    ctypes.CDLL("libnvidia-ml.so.1")  # now, so that a slow disk is not taken for a stuck driver
    return Library(pynvml, lambda error: isinstance(error, pynvml.NVMLError_NotSupported))


def ask_nvml(nvml: Library, addresses: list[str]) -> Iterator[tuple[str, Values]]:
    nvml("nvmlInit")
    binding = nvml.binding
    for address in addresses:
        try:
            handle = nvml("nvmlDeviceGetHandleByPciBusId", address)
            nvml("nvmlDeviceGetName", handle)  # a lost GPU may still have a handle
        except (binding.NVMLError_GpuIsLost, binding.NVMLError_ResetRequired) as error:
            yield address, {"lost": describe(error), "error": describe(error)}
        except binding.NVMLError as error:
            yield address, {"error": describe(error)}
        else:
            yield address, nvidia_values(nvml, handle)


def nvidia_values(nvml: Library, handle: Any) -> Values:
    c, value = nvml.binding, nvml.value

    def get(name: str, *arguments: Any) -> Any:
        return nvml(f"nvmlDeviceGet{name}", handle, *arguments)

    def memory(*version: int) -> list[int]:
        info = get("MemoryInfo", *version)
        return [info.used, info.total]

    def errors() -> list[int]:
        kinds = c.NVML_MEMORY_ERROR_TYPE_CORRECTED, c.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return [get("TotalEccErrors", kind, c.NVML_VOLATILE_ECC) for kind in kinds]

    def remapped_rows() -> list[int]:
        corrected, uncorrected, pending, failed = get("RemappedRows")
        return [corrected + uncorrected, pending, failed]

    def retired_pages() -> list[int]:
        causes = range(c.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
        retired = sum(len(get("RetiredPages", cause)) for cause in causes)
        return [retired, get("RetiredPagesPendingStatus"), 0]

    def slowdowns(function: str) -> dict[str, int]:
        active = get(function)
        return {why: 100 * bool(active & getattr(c, bit)) for why, bit in NVIDIA_SLOWDOWNS.items()}

    def link(number: int) -> str:
        try:
            return "U" if get("NvLinkState", number) else "D"
        except (c.NVMLError_NotSupported, c.NVMLError_InvalidArgument):
            return ""

    def if_any(*ways: Callable[[], Any]) -> Any:
        """For what only newer drivers tell, so that an older one's silence is no error."""

        def lacking() -> None:
            raise c.NVMLError(c.NVML_ERROR_NOT_SUPPORTED)

        return value(*ways, lacking)

    def fabric(function: str, info: Any) -> list[int] | None:
        get(function, ctypes.byref(info))
        return [info.state, info.status] if info.state else None

    def fields(names: list[str], scopes: int = 1) -> int | None:
        """Their sum. Each field has its own status, and these are of 32 or 64 bits."""
        wanted = [(getattr(c, f"NVML_FI_DEV_{name}"), at) for name in names for at in range(scopes)]
        given = [field for field in get("FieldValues", wanted) if field.nvmlReturn == 0]
        narrow = c.NVML_VALUE_TYPE_UNSIGNED_INT
        values = [f.value.uiVal if f.valueType == narrow else f.value.ullVal for f in given]
        return sum(values) if values else None

    def link_errors() -> int:
        kinds = (
            getattr(c, f"NVML_NVLINK_ERROR_DL_{k}") for k in ("REPLAY", "RECOVERY", "CRC_FLIT")
        )
        return sum(get("NvLinkErrorCounter", link, kind) for kind in kinds for link in links_up)

    def processes() -> list[list[int | None]]:
        running = [*get("ComputeRunningProcesses"), *get("GraphicsRunningProcesses")]
        return [[process.pid, process.usedGpuMemory] for process in running]

    links = value(lambda: "".join(map(link, range(c.NVML_NVLINK_MAX_LINKS))))
    links_up = [number for number, state in enumerate(links or "") if state == "U"]
    since_blackwell = ["NVLINK_COUNT_RCV_ERRORS", "NVLINK_COUNT_LINK_RECOVERY_EVENTS"]
    return {
        "serial": value(lambda: os.fsdecode(get("Serial"))),  # bytes, from an older binding
        "busy_pct": value(lambda: get("UtilizationRates").gpu),
        "memory": value(lambda: memory(c.nvmlMemory_v2), memory),  # v1 counts the driver's share
        "processes": value(processes),
        "errors": value(errors),
        "bad_pages": value(remapped_rows, retired_pages),
        "celsius": value(lambda: get("Temperature", c.NVML_TEMPERATURE_GPU)),
        "slowdown_celsius": value(
            lambda: get("TemperatureThreshold", c.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)
        ),
        "watts": value(lambda: get("PowerUsage") / 1000),
        "mhz": value(lambda: get("ClockInfo", c.NVML_CLOCK_SM)),
        "cap_watts": value(lambda: get("EnforcedPowerLimit") / 1000),
        "default_cap_watts": value(lambda: get("PowerManagementDefaultLimit") / 1000),
        "mig": value(lambda: get("MigMode")[0]),
        "pcie_replays": value(lambda: get("PcieReplayCounter")),
        "slowdowns": value(
            lambda: slowdowns("CurrentClocksEventReasons"),
            lambda: slowdowns("CurrentClocksThrottleReasons"),
        ),
        "links": links,
        "link_errors": if_any(link_errors, lambda: fields(since_blackwell, len(links)))
        if links_up
        else None,
        "fabric": if_any(
            lambda: fabric("GpuFabricInfo", c.c_nvmlGpuFabricInfo_t()),
            lambda: fabric("GpuFabricInfoV", c.c_nvmlGpuFabricInfoV_t()),
        ),
        "recovery": if_any(lambda: fields(["GET_GPU_RECOVERY_ACTION"])),
    }


def describe(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def report_if_stuck(library: Library, patience: float, say: Callable[..., None]) -> None:
    """Counts ticks, so that being stopped is not a hang. Opening a device is progress too:
    without persistence mode, NVML's first call takes seconds for each GPU.
    """
    last, ticks = None, 0
    while ticks * TICK_SECONDS < patience:
        time.sleep(TICK_SECONDS)
        progress = library.calls, len(os.listdir("/proc/self/fd"))
        last, ticks = progress, ticks + 1 if progress == last else 0
    say(stuck=patience)
    os._exit(1)


def main(name: str, patience: str, *addresses: str) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # whatever the binding or the library prints must not mix with the answers

    def say(**message: Any) -> None:
        os.write(answers, f"{json.dumps(message)}\n".encode())

    load, ask = {"amdsmi": (load_amdsmi, ask_amdsmi), "nvml": (load_nvml, ask_nvml)}[name]
    try:
        library = load()
        watching = library, float(patience), say
        threading.Thread(target=report_if_stuck, args=watching, daemon=True).start()
        for address, values in ask(library, list(addresses)):
            say(gpu=address, values=values)
    except Exception as error:
        say(error=describe(error))
    os._exit(0)  # a library's exit handlers are one more place to hang


if __name__ == "__main__":
    main(*sys.argv[1:])
