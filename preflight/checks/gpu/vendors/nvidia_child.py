"""Queries NVML about some GPUs. `library_child.py` runs this in a child process."""

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the child process imports nothing of ours
    from preflight.checks.gpu.library_child import Binding

Values = dict[str, Any]

NVIDIA_SLOWDOWNS = {
    "power cap": "nvmlClocksThrottleReasonSwPowerCap",
    "hardware slowdown": "nvmlClocksThrottleReasonHwSlowdown",
    "temperature": "nvmlClocksThrottleReasonSwThermalSlowdown",
    "critical temperature": "nvmlClocksThrottleReasonHwThermalSlowdown",
    "power brake": "nvmlClocksThrottleReasonHwPowerBrakeSlowdown",
}


def load() -> tuple[Any, Callable[[Exception], bool]]:
    """Imports pynvml. Returns it, and a test for its "not supported" error."""
    pynvml = importlib.import_module("pynvml")
    ctypes.CDLL("libnvidia-ml.so.1")  # now, so that a slow disk is not taken for a stuck driver
    return pynvml, lambda error: isinstance(error, pynvml.NVMLError_NotSupported)


def ask(nvml: "Binding", addresses: list[str]) -> Iterator[tuple[str, Values]]:
    """Yields the address and the values of each GPU."""
    nvml("nvmlInit")
    binding = nvml.module
    for address in addresses:
        try:
            handle = nvml("nvmlDeviceGetHandleByPciBusId", address)
            nvml("nvmlDeviceGetName", handle)  # a lost GPU may still have a handle
        except (binding.NVMLError_GpuIsLost, binding.NVMLError_ResetRequired) as error:
            yield address, {"lost": nvml.describe(error), "error": nvml.describe(error)}
        except binding.NVMLError as error:
            yield address, {"error": nvml.describe(error)}
        else:
            yield address, nvidia_values(nvml, handle)


def nvidia_values(nvml: "Binding", handle: Any) -> Values:
    c, value = nvml.module, nvml.value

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
