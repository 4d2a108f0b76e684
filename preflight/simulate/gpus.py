"""Writes a simulated node's GPUs: MI300X, or H100 in their place."""

import json
import re
import shutil
from collections.abc import Mapping
from typing import Any

from preflight.checks.gpu.kfd_probe import KFD, KFD_NODES, XGMI_LINK
from preflight.checks.pcie.bus_probe import PCI_DEVICES
from preflight.model.units import MIB
from preflight.simulate.host import CPUS_PER_SOCKET
from preflight.simulate.node_files import SimulatedNode
from preflight.simulate.pci import GPU_BUSES, add_device, gpu_address

MI300X = (0x1002, 0x74A1, 0x120000)
CPU_NODES = 2  # KFD numbers its CPU nodes before its GPU nodes
PCIE_LINK = 2
JOB = 4711
JOB_CGROUP = f"/system.slice/slurmstepd.scope/job_{JOB}/step_0/user/task_0"
STEPD_PIDS = 1_000_000

_IDLE_MI300X_FILES = {
    "current_compute_partition": "SPX",
    "current_memory_partition": "NPS1",
    "gpu_busy_percent": 0,
    "mem_info_vram_total": 196592 * MIB,
    "mem_info_vram_used": 283 * MIB,
    "pcie_replay_count": 0,
    "vbios_version": "113-M3000100-102",
    "hwmon/hwmon0/freq1_input": 132_000_000,
    "hwmon/hwmon0/power1_cap": 750_000_000,
    "hwmon/hwmon0/power1_cap_default": 750_000_000,
    "hwmon/hwmon0/power1_input": 140_000_000,
    "hwmon/hwmon0/temp2_label": "junction",
    "hwmon/hwmon0/temp2_input": 42_000,
    "hwmon/hwmon0/temp2_crit": 100_000,
    "hwmon/hwmon0/temp3_label": "mem",
    "hwmon/hwmon0/temp3_input": 36_000,
    "hwmon/hwmon0/temp3_crit": 105_000,
    "ras/gpu_vram_bad_pages": b"",
    "ras/umc_err_count": "ue: 0\nce: 0\nde: 0",
    "ras/gfx_err_count": "ue: 0\nce: 0",
    "ras/xgmi_wafl_err_count": "ue: 0\nce: 0",
}
IDLE_LIBRARY_OUTPUT: dict[str, dict[str, Any]] = {
    "amdsmi": {"slowdowns": {"power cap": 0, "PROCHOT": 0}, "pcie_replays": 0, "links": "XUUUUUUU"},
    "nvml": {
        "serial": None,
        "busy_pct": 0,
        "memory": [0, 81559 * MIB],
        "processes": [],
        "errors": [0, 0],
        "bad_pages": [0, 0, 0],
        "celsius": 36,
        "slowdown_celsius": 89,
        "watts": 72,
        "mhz": 345,
        "cap_watts": 700,
        "default_cap_watts": 700,
        "mig": 0,
        "pcie_replays": 0,
        "slowdowns": {"power cap": 0, "hardware slowdown": 0},
        "links": "U" * 18,
        "link_errors": 0,
        "fabric": [3, 0],
        "recovery": 0,
    },
}


def add_gpus(node: SimulatedNode, count: int) -> None:
    """Add idle MI300X GPUs, with their driver, KFD topology and amdsmi output."""
    if not count:
        return
    node.write("", {"/sys/module/amdgpu/version": "6.12.12", "/opt/rocm/.info/version": "6.4.1-83"})
    node.write("/proc/2", {"comm": "kthreadd"})
    for socket in range(CPU_NODES):
        cpu = _properties(cpu_cores_count=CPUS_PER_SOCKET, simd_count=0)
        node.write(f"{KFD_NODES}/{socket}", {"properties": cpu})
    node.path(f"{KFD}/proc").mkdir(exist_ok=True)
    for slot in range(count):
        node.write(add_device(node, slot, gpu_address(slot), MI300X, "amdgpu"), _IDLE_MI300X_FILES)
        _add_kfd_node(node, slot, count)
    set_library_output(node, "amdsmi", count=count)


def swap_in_h100s(node: SimulatedNode, count: int = 8) -> None:
    """Replace the node's MI300X GPUs with H100s."""
    shutil.rmtree(node.path("/sys/class/kfd"))
    node.write("/sys/kernel/mm/memory_peers/nv_mem", {"version": "550.54.15"})
    for slot in range(count):
        device = f"{PCI_DEVICES}/{gpu_address(slot)}"
        node.write(device, {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"})
        node.link(f"{device}/driver", "/sys/bus/pci/drivers/nvidia")
        for name in _IDLE_MI300X_FILES:
            node.path(f"{device}/{name}").unlink()
    set_library_output(node, "nvml", count=count)


def set_library_output(
    node: SimulatedNode,
    library: str,
    changes: Mapping[str, Mapping[str, Any]] | None = None,
    count: int = 8,
) -> None:
    """Set the output of amdsmi or NVML: all GPUs healthy and idle, but for `changes` by address."""
    lines = (
        {
            "gpu": address,
            "values": {**IDLE_LIBRARY_OUTPUT[library], **(changes or {}).get(address, {})},
        }
        for address in map(gpu_address, range(count))
    )
    node.command(library, "".join(f"{json.dumps(line)}\n" for line in lines))


def add_gpu_process(
    node: SimulatedNode, pid: int, slot: int, size: int, cgroup: str = JOB_CGROUP
) -> None:
    """Add a process that holds VRAM and, if it is in a Slurm job, that job's slurmstepd."""
    if job := re.match(r".*slurm.*/(?:job_(\d+)|s\w{13})/step_(\w+)", cgroup):
        title = f"slurmstepd: [{job[1] or JOB}.{job[2]}]"
        stepd = {"comm": "slurmstepd", "cmdline": title, "cgroup": f"0::{job[0]}/slurm"}
        node.write(f"/proc/{STEPD_PIDS + pid}", stepd)
    status = "Name:\ttrain\nState:\tS (sleeping)\nThreads:\t9"
    node.write(f"/proc/{pid}", {"status": status, "cgroup": f"0::{cgroup}", "cmdline": "train"})
    node.write(f"{KFD}/proc/{pid}", {f"vram_{_gpu_id(slot)}": size})
    node.write(f"{PCI_DEVICES}/{gpu_address(slot)}", {"mem_info_vram_used": size + 283 * MIB})


def _add_kfd_node(node: SimulatedNode, slot: int, count: int) -> None:
    gpu = _properties(simd_count=1216, device_id=0x74A1, location_id=GPU_BUSES[slot] << 8, domain=0)
    files = {"properties": gpu, "gpu_id": _gpu_id(slot)}
    links = [(PCIE_LINK, slot // 4)]
    links += [(XGMI_LINK, CPU_NODES + other) for other in range(count) if other != slot]
    for number, (kind, other_node) in enumerate(links):
        files[f"io_links/{number}/properties"] = _properties(
            type=kind, node_to=other_node, weight=15
        )
    node.write(f"{KFD_NODES}/{CPU_NODES + slot}", files)


def _gpu_id(slot: int) -> int:
    return 41000 + slot


def _properties(**fields: int) -> str:
    return "\n".join(f"{key} {value}" for key, value in fields.items())
