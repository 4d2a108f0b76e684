"""Queries NVML about some GPUs. `vendor_library_child.py` runs this in a child process."""

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the child process imports nothing of ours
    from preflight.checks.gpu.vendor_library_child import Binding

Values = dict[str, Any]

THROTTLE_REASONS = {
    "power cap": "nvmlClocksThrottleReasonSwPowerCap",
    "hardware slowdown": "nvmlClocksThrottleReasonHwSlowdown",
    "temperature": "nvmlClocksThrottleReasonSwThermalSlowdown",
    "critical temperature": "nvmlClocksThrottleReasonHwThermalSlowdown",
    "power brake": "nvmlClocksThrottleReasonHwPowerBrakeSlowdown",
}
LINK_ERRORS = ("REPLAY", "RECOVERY", "CRC_FLIT")
# The fields that replace the NVLink error counters from Blackwell on.
BLACKWELL_LINK_ERRORS = ["NVLINK_COUNT_RCV_ERRORS", "NVLINK_COUNT_LINK_RECOVERY_EVENTS"]


def load() -> tuple[Any, Callable[[Exception], bool]]:
    """Import pynvml, and return it with a test for its "not supported" error."""
    pynvml = importlib.import_module("pynvml")
    ctypes.CDLL("libnvidia-ml.so.1")  # now, so that a slow disk is not taken for a hung driver
    return pynvml, lambda error: isinstance(error, pynvml.NVMLError_NotSupported)


def query(nvml: "Binding", addresses: list[str]) -> Iterator[tuple[str, Values]]:
    """Yield the address and the values of each GPU."""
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
            yield address, query_gpu(nvml, handle)


def query_gpu(nvml: "Binding", handle: Any) -> Values:
    """Return all the values of one GPU."""
    binding, value = nvml.module, nvml.value

    def get(name: str, *arguments: Any) -> Any:
        return nvml(f"nvmlDeviceGet{name}", handle, *arguments)

    def memory(*version: int) -> list[int]:
        info = get("MemoryInfo", *version)
        return [info.used, info.total]

    def errors() -> list[int]:
        kinds = binding.NVML_MEMORY_ERROR_TYPE_CORRECTED, binding.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return [get("TotalEccErrors", kind, binding.NVML_VOLATILE_ECC) for kind in kinds]

    def remapped_rows() -> list[int]:
        corrected, uncorrected, pending, failed = get("RemappedRows")
        return [corrected + uncorrected, pending, failed]

    def retired_pages() -> list[int]:
        causes = range(binding.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
        retired = sum(len(get("RetiredPages", cause)) for cause in causes)
        return [retired, get("RetiredPagesPendingStatus"), 0]

    def slowdowns(function: str) -> dict[str, int]:
        active = get(function)
        return {
            reason: 100 if active & getattr(binding, flag) else 0
            for reason, flag in THROTTLE_REASONS.items()
        }

    def link_state(number: int) -> str:
        try:
            return "U" if get("NvLinkState", number) else "D"
        except (binding.NVMLError_NotSupported, binding.NVMLError_InvalidArgument):
            return ""

    def optional_value(*methods: Callable[[], Any]) -> Any:
        """Like `value`, but an older driver that lacks the call gives None, not an error."""

        def unsupported() -> None:
            raise binding.NVMLError(binding.NVML_ERROR_NOT_SUPPORTED)

        return value(*methods, unsupported)

    def fabric(function: str, info: Any) -> list[int] | None:
        get(function, ctypes.byref(info))
        return [info.state, info.status] if info.state else None

    def sum_fields(names: list[str], scopes: int = 1) -> int | None:
        """Sum the fields that could be read. Each has its own status, and 32 or 64 bits."""
        ids = [getattr(binding, f"NVML_FI_DEV_{name}") for name in names]
        wanted = [(field_id, scope) for field_id in ids for scope in range(scopes)]
        valid = [field for field in get("FieldValues", wanted) if field.nvmlReturn == 0]
        uint32 = binding.NVML_VALUE_TYPE_UNSIGNED_INT
        values = [f.value.uiVal if f.valueType == uint32 else f.value.ullVal for f in valid]
        return sum(values) if values else None

    def counted_link_errors() -> int:
        kinds = (getattr(binding, f"NVML_NVLINK_ERROR_DL_{name}") for name in LINK_ERRORS)
        return sum(get("NvLinkErrorCounter", link, kind) for kind in kinds for link in links_up)

    def processes() -> list[list[int | None]]:
        running = [*get("ComputeRunningProcesses"), *get("GraphicsRunningProcesses")]
        return [[process.pid, process.usedGpuMemory] for process in running]

    links = value(lambda: "".join(map(link_state, range(binding.NVML_NVLINK_MAX_LINKS))))
    links_up = [number for number, state in enumerate(links or "") if state == "U"]
    link_counters = counted_link_errors, lambda: sum_fields(BLACKWELL_LINK_ERRORS, len(links))
    return {
        "serial": value(lambda: os.fsdecode(get("Serial"))),  # bytes, from an older binding
        "module": optional_value(lambda: get("ModuleId")),
        "part_number": optional_value(lambda: os.fsdecode(get("BoardPartNumber"))),
        "vbios": optional_value(lambda: os.fsdecode(get("VbiosVersion"))),
        "busy_pct": value(lambda: get("UtilizationRates").gpu),
        # Version 2 comes first, because version 1 counts the driver's own memory as used.
        "memory": value(lambda: memory(binding.nvmlMemory_v2), memory),
        "processes": value(processes),
        "errors": value(errors),
        "bad_pages": value(remapped_rows, retired_pages),
        "celsius": value(lambda: get("Temperature", binding.NVML_TEMPERATURE_GPU)),
        "slowdown_celsius": value(
            lambda: get("TemperatureThreshold", binding.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)
        ),
        "watts": value(lambda: get("PowerUsage") / 1000),
        "mhz": value(lambda: get("ClockInfo", binding.NVML_CLOCK_SM)),
        "cap_watts": value(lambda: get("EnforcedPowerLimit") / 1000),
        "default_cap_watts": value(lambda: get("PowerManagementDefaultLimit") / 1000),
        "mig": value(lambda: get("MigMode")[0]),
        "pcie_replays": value(lambda: get("PcieReplayCounter")),
        "slowdowns": value(
            lambda: slowdowns("CurrentClocksEventReasons"),
            lambda: slowdowns("CurrentClocksThrottleReasons"),
        ),
        "links": links,
        "link_errors": optional_value(*link_counters) if links_up else None,
        "fabric": optional_value(
            lambda: fabric("GpuFabricInfo", binding.c_nvmlGpuFabricInfo_t()),
            lambda: fabric("GpuFabricInfoV", binding.c_nvmlGpuFabricInfoV_t()),
        ),
        "recovery": optional_value(lambda: sum_fields(["GET_GPU_RECOVERY_ACTION"])),
    }
