"""Fault injection: changes a running simulated node, such as by taking a port down.

The manual shows this module to programs that test against the demo, so its name is public.
"""

from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.machine.files import KERNEL_LOG
from preflight.model.units import GIB
from preflight.simulate.node import add_gpu_process, bridges_above, gpu_address, set_library_output
from preflight.simulate.running_node import SLOTS, RunningNode

FIRST_RANK_PID = 30_000


def set_port(node: RunningNode, slot: int, *, up: bool) -> None:
    """Bring a NIC's port up or down."""
    node.root.set_port(f"ionic_{slot}", up=up)
    node.change_card(slot, status="UP" if up else "DOWN")


def swap_nics(first: RunningNode, second: RunningNode, slot: int) -> None:
    """Exchange the NICs in one slot of two nodes, with their GUIDs and serial numbers."""
    nic = f"/sys/class/infiniband/ionic_{slot}"
    cards = [
        (node.root.text(f"{nic}/node_guid").strip(), node.cards[slot].serial)
        for node in (first, second)
    ]
    for node, (guid, serial) in zip((second, first), cards, strict=True):
        node.root.write(nic, {"node_guid": guid, "sys_image_guid": guid})
        node.change_card(slot, serial=serial)


def set_loss(node: RunningNode, metric: str, part: str, fraction: float) -> None:
    """Slow one part down by a fraction of its speed on one metric."""
    node.bench.losses[metric, part] = fraction


def corrupt_memory(node: RunningNode, slot: int) -> None:
    """Give a GPU uncorrectable memory errors."""
    _write_gpu(node, slot, {"ras/umc_err_count": "ue: 2\nce: 41\nde: 0"})


def narrow_pcie_link(node: RunningNode, slot: int) -> None:
    """Reduce a GPU's PCIe link to x8."""
    gpu = gpu_address(slot)
    for end in (gpu, bridges_above(slot, gpu)[-1]):
        node.root.write(f"{PCI_DEVICES}/{end}", {"current_link_width": 8})


def drop_xgmi_link(node: RunningNode, first: int, second: int) -> None:
    """Take down the XGMI link between two GPUs."""

    def links(slot: int, lost: int) -> dict[str, str]:
        return {"links": "X" + "".join("D" if s == lost else "U" for s in SLOTS if s != slot)}

    ends = {gpu_address(first): links(first, second), gpu_address(second): links(second, first)}
    set_library_output(node.root, "amdsmi", ends)


def overheat(node: RunningNode, slot: int) -> None:
    """Make a GPU hot and thermally throttled."""
    _write_gpu(node, slot, _sensors(watts=590, celsius=97, mhz=1410))
    slowdowns = {"power cap": 0, "PROCHOT": 34}
    set_library_output(node.root, "amdsmi", {gpu_address(slot): {"slowdowns": slowdowns}})


def log_line(node: RunningNode, line: str) -> None:
    """Append an error to the kernel log."""
    log = node.root.text(KERNEL_LOG)
    record = f"3,{len(log.splitlines())},{int(node.uptime * 1e6)},-;{line}"
    node.root.write("", {KERNEL_LOG: log + record})


def install_rocm(node: RunningNode, rocm: str, amdgpu: str) -> None:
    """Change the ROCm and amdgpu versions."""
    node.root.write("", {"/opt/rocm/.info/version": rocm, "/sys/module/amdgpu/version": amdgpu})


def install_nic_firmware(node: RunningNode, version: str) -> None:
    """Change the firmware version of every NIC."""
    for slot in SLOTS:
        node.root.write(f"/sys/class/infiniband/ionic_{slot}", {"fw_ver": version})
        node.change_card(slot, firmware=version)


def load_gpus(node: RunningNode, job: str) -> None:
    """Make every GPU busy with a process of the given Slurm job."""
    node.is_busy = True
    cgroup = f"/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0"
    for slot in SLOTS:
        add_gpu_process(node.root, FIRST_RANK_PID + slot, slot, 171 * GIB, cgroup)
        watts, celsius, mhz = 728 + slot * 5 % 13, 74 + slot * 3 % 7, 1900 + slot * 9
        _write_gpu(node, slot, {"gpu_busy_percent": 99, **_sensors(watts, celsius, mhz)})


def _sensors(watts: int, celsius: int, mhz: int) -> dict[str, object]:
    return {
        "hwmon/hwmon0/freq1_input": mhz * 1_000_000,
        "hwmon/hwmon0/power1_input": watts * 1_000_000,
        "hwmon/hwmon0/temp2_input": celsius * 1000,
        "hwmon/hwmon0/temp3_input": (celsius - 12) * 1000,
    }


def _write_gpu(node: RunningNode, slot: int, files: dict[str, object]) -> None:
    node.root.write(f"{PCI_DEVICES}/{gpu_address(slot)}", files)
