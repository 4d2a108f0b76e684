"""Queries amdsmi about some GPUs. `vendor_library_child.py` runs this in a child process."""

import glob
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the child process imports nothing of ours
    from preflight.checks.gpu.vendor_library_child import Binding

Values = dict[str, Any]

SAMPLE_SECONDS = 0.15  # AMD's firmware updates its counters every 0.1 s

THROTTLE_COUNTERS = {
    "power cap": "ppt_residency_acc",
    "PROCHOT": "prochot_residency_acc",
    "die temperature": "socket_thm_residency_acc",
    "regulator temperature": "vr_thm_residency_acc",
    "HBM temperature": "hbm_thm_residency_acc",
}
# The errors that amdsmi gives for a metrics table whose version it does not know.
REFUSAL_CODES = {2: "NOT_SUPPORTED", 43: "UNEXPECTED_DATA"}


def load() -> tuple[Any, Callable[[Exception], bool]]:
    """Import amdsmi, and return it with a test for its "not supported" error.

    The binding must match the library's struct layouts, so ROCm's own copy comes first.
    """
    default_rocm = max(glob.glob("/opt/rocm") or glob.glob("/opt/rocm-*"), default=None)
    if rocm := os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or default_rocm:
        os.environ.update(ROCM_PATH=rocm, ROCM_HOME=rocm)
        sys.path.insert(0, f"{rocm}/share/amd_smi")
    try:
        amdsmi = importlib.import_module("amdsmi")
    except KeyError as error:  # how the binding reports it
        raise OSError("libamd_smi.so could not be loaded") from error
    unsupported = amdsmi.amdsmi_wrapper.AMDSMI_STATUS_NOT_SUPPORTED
    return amdsmi, lambda error: getattr(error, "err_code", None) == unsupported


def query(smi: "Binding", addresses: list[str]) -> Iterator[tuple[str, Values]]:
    """Yield the address and the values of each GPU."""
    smi("amdsmi_init", smi.module.AmdSmiInitFlags.INIT_AMD_GPUS)
    handles: dict[str, Any] = {}
    for handle in smi("amdsmi_get_processor_handles"):
        # Only a GPU's first partition has its PCI address, and only that one has metrics.
        address = smi.value(partial(smi, "amdsmi_get_gpu_device_bdf", handle))
        if address in addresses:
            handles.setdefault(address, handle)

    def read_metrics(handle: Any) -> Values:
        try:
            return dict(smi("amdsmi_get_gpu_metrics_info", handle))
        except Exception as error:
            refusal = REFUSAL_CODES.get(getattr(error, "err_code", 0))
            return {"error": smi.describe(error), "refusal": refusal}

    # amdsmi_get_violation_status gives the same percentages, but waits once for every GPU.
    first_samples = {address: read_metrics(handle) for address, handle in handles.items()}
    time.sleep(SAMPLE_SECONDS)
    for address, handle in handles.items():
        before, after = first_samples[address], read_metrics(handle)
        if failed := next((sample for sample in (before, after) if "error" in sample), None):
            missing = None if failed["refusal"] else {"error": failed["error"]}
            values = {"slowdowns": missing, "pcie_replays": missing, "refusal": failed["refusal"]}
        else:
            values = {
                "slowdowns": throttle_percentages(before, after),
                "pcie_replays": counter_value(after["pcie_replay_count_acc"]),
            }
        links = smi.value(partial(query_link_states, smi, handle))
        yield address, values | {"links": links or link_states_from_metrics(after)}


def throttle_percentages(before: Values, after: Values) -> Values | None:
    """Return for what part of the time between two samples each reason throttled the GPU.

    Return None before ROCm 6.3 and the MI300, where amdsmi does not give the reasons.
    """

    def increase(key: str) -> int | None:
        start, end = counter_value(before.get(key)), counter_value(after.get(key))
        return None if start is None or end is None else end - start

    if (ticks := increase("accumulation_counter")) is None:
        return None
    if ticks <= 0:
        return {"error": "the firmware's counters did not advance"}
    increases = {reason: increase(key) for reason, key in THROTTLE_COUNTERS.items()}
    counts = {reason: count for reason, count in increases.items() if count is not None}
    return {reason: min(max(100 * n / ticks, 0), 100) for reason, n in counts.items()} or None


def counter_value(value: Any) -> int | None:
    """Return a counter, or None if it is all ones, which the binding does not always catch."""
    return value if isinstance(value, int) and value not in (2**32 - 1, 2**64 - 1) else None


def query_link_states(smi: "Binding", handle: Any) -> str | None:
    """Return a letter for the state of each XGMI link, or None if amdsmi is too old."""
    if not hasattr(smi.module, "amdsmi_get_gpu_xgmi_link_status"):  # before ROCm 6.4
        return None
    states = smi("amdsmi_get_gpu_xgmi_link_status", handle)["status"]
    return "".join(state if state in ("U", "D", "X") else "?" for state in states)


def link_states_from_metrics(metrics: Values) -> str | None:
    """Return a letter for the state of each XGMI link, from the GPU's metrics table.

    A newer amdsmi calls the links' state unsupported when none is up, but the table still has it.
    """
    states = metrics.get("xgmi_link_status")
    if not isinstance(states, list) or not {0, 1} & set(states):
        return None
    return "".join({0: "D", 1: "U"}.get(state, "X") for state in states)
