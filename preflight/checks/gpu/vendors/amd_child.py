"""Queries amdsmi about some GPUs. `library_child.py` runs this in a child process."""

import glob
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the child process imports nothing of ours
    from preflight.checks.gpu.library_child import Binding

Values = dict[str, Any]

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


def load() -> tuple[Any, Callable[[Exception], bool]]:
    """Imports amdsmi. Returns it, and a test for its "not supported" error.

    The binding must match the library's struct layouts, so ROCm's own copy comes first.
    """
    usual = next(iter(glob.glob("/opt/rocm") or sorted(glob.glob("/opt/rocm-*"))[::-1]), None)
    if rocm := os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or usual:
        os.environ.update(ROCM_PATH=rocm, ROCM_HOME=rocm)
        sys.path.insert(0, f"{rocm}/share/amd_smi")
    try:
        amdsmi = importlib.import_module("amdsmi")
    except KeyError as error:  # how the binding reports it
        raise OSError("libamd_smi.so could not be loaded") from error
    unsupported = amdsmi.amdsmi_wrapper.AMDSMI_STATUS_NOT_SUPPORTED
    return amdsmi, lambda error: getattr(error, "err_code", None) == unsupported


def ask(smi: "Binding", addresses: list[str]) -> Iterator[tuple[str, Values]]:
    """Yields the address and the values of each GPU."""
    smi("amdsmi_init", smi.module.AmdSmiInitFlags.INIT_AMD_GPUS)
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
            return {"error": smi.describe(error), "refusal": refusal}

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


def xgmi_links(smi: "Binding", handle: Any) -> str | None:
    if not hasattr(smi.module, "amdsmi_get_gpu_xgmi_link_status"):  # before ROCm 6.4
        return None
    states = smi("amdsmi_get_gpu_xgmi_link_status", handle)["status"]
    return "".join(state if state in ("U", "D", "X") else "?" for state in states)


def xgmi_links_in(metrics: Values) -> str | None:
    """A newer amdsmi calls the links' state unsupported when none is up. Its source still tells."""
    states = metrics.get("xgmi_link_status")
    if not isinstance(states, list) or not {0, 1} & set(states):
        return None
    return "".join({0: "D", 1: "U"}.get(state, "X") for state in states)
