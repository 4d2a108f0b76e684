"""Which action each fault calls for, on simulated nodes and kernel logs."""

import pytest

from preflight.checks.base import Node, check, run_check
from preflight.checks.kernel.checks import RECOVERY_SECONDS
from preflight.checks.kernel.probe import LOG_CLOCK
from preflight.checks.part_selection import whole_node
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.machine.missing_readings import Gap, GapError
from preflight.model.remedy import action_rank
from preflight.model.report import ACTIONS, Status, worst_status
from preflight.policy.latched_faults import LatchedFaults, latch_events
from preflight.policy.part_tracking import NO_PARTS, PartChanges
from preflight.simulate.node import gpu_address, nic_address, set_library_output, swap_in_h100s
from tests.support.checking import assert_actions, inspect, make_inspector, only_finding
from tests.support.kernel_logs import RULES, KernelRingBuffer, findings_in_log

GPU, NIC = gpu_address(0), nic_address(0)
GPU_FILES, NIC_FILES = f"{PCI_DEVICES}/{GPU}", f"{PCI_DEVICES}/{NIC}"
AMDGPU, XID = f"amdgpu {GPU}: amdgpu: ", f"NVRM: Xid (PCI:{GPU[:-2]}): "
ECC = AMDGPU + "1 new uncorrectable hardware errors detected in umc block"
BAD_PAGES = AMDGPU + "Saved bad pages 130 reaches threshold value 128"
RECOVERY = XID + "154, GPU recovery action changed from 0x0 (None) to "
PORT = "pcieport 0000:00:01.1: "


def first_action(findings):
    """Return the worst status, and the first action among the findings that have it."""
    assert_actions(findings)
    worst = worst_status((finding.status for finding in findings), Status.PASS)
    actions = (finding.action for finding in findings if finding.status is worst)
    return worst.value, min(actions, key=action_rank)


def write(folder, files):
    return lambda node: node.write(folder, files)


def remove(*paths):
    return lambda node: [node.path(path).unlink() for path in paths]


def nvml(**output):
    return lambda node: (swap_in_h100s(node), set_library_output(node, "nvml", {GPU: output}))


FAULTS = {
    "a GPU off the bus": (remove(GPU_FILES), "fail", "reboot"),
    "a GPU that its driver rejected": (remove(f"{GPU_FILES}/driver"), "fail", "reboot"),
    "a GPU given to a VM": (
        lambda node: node.link(f"{GPU_FILES}/driver", "/sys/bus/pci/drivers/vfio-pci"),
        *("fail", "configure"),
    ),
    "an uncorrectable error": (
        write(GPU_FILES, {"ras/umc_err_count": "ue: 1\nce: 0"}),
        *("fail", "reboot"),
    ),
    "a flood of corrected errors": (
        write(GPU_FILES, {"ras/umc_err_count": f"ue: 0\nce: {10**10}"}),
        *("fail", "inspect"),
    ),
    "an XGMI error": (
        write(GPU_FILES, {"ras/xgmi_wafl_err_count": "ue: 1\nce: 0"}),
        *("fail", "inspect"),
    ),
    "a narrow link": (write(GPU_FILES, {"current_link_width": 8}), "fail", "inspect"),
    "a dead port": (lambda node: node.set_port("ionic_3", up=False), "fail", "inspect"),
    "NUMA balancing": (write("/proc/sys/kernel", {"numa_balancing": 1}), "warn", "configure"),
    "a failed row remap": (nvml(bad_pages=[8, 0, 1]), "fail", "replace"),
    "a pending row remap": (nvml(bad_pages=[1, 1, 0]), "warn", "reset"),
    "NVML asks for a reset": (nvml(recovery=1), "fail", "reset"),
    "NVML asks for a reboot": (nvml(recovery=2), "fail", "reboot"),
    "no Fabric Manager": (nvml(fabric=[2, 0]), "fail", "configure"),
    "a hot GPU": (nvml(celsius=120), "fail", "inspect"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_action_for_a_fault(node, fault):
    inject, *expected = FAULTS[fault]
    inject(node)
    assert first_action(inspect(node).findings) == tuple(expected)


@pytest.mark.parametrize("part", [GPU_FILES, NIC_FILES], ids=["GPU", "NIC"])
def test_no_other_check_outranks_the_reboot_for_a_part_off_the_bus(node, part):
    node.path(part).unlink()
    report = inspect(node, gpu={"count": 8, "xgmi_peers": 7}, ainic={"count": 8})
    assert first_action(report.findings) == ("fail", "reboot")


@pytest.mark.parametrize(
    ("profile", "action"),
    [
        ({"gpu": {"count": 16}}, "configure"),
        ({"gpu": {"count": 16, "model": "MI355X"}}, "configure"),
        ({"gpu": {"xgmi_peers": 15}}, "inspect"),
        ({"host": {"mounts": ["/data"]}}, "inspect"),
        ({"host": {"cpus": 4096}}, "configure"),
        ({"rdma": {"rails": ["mlx5_0"]}}, "inspect"),
        ({"rdma": {"mtu": 1500}}, "configure"),
    ],
    ids=str,
)
def test_a_wrong_profile_restarts_nothing(node, profile, action):
    assert first_action(inspect(node, **profile).findings) == ("fail", action)


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (ZeroDivisionError(), "none"),
        (GapError(Gap("unreadable", "a file", needs_root=True)), "none"),
        (GapError(Gap("absent", "a tool")), "configure"),
        (GapError(Gap("hung", "a file")), "inspect"),
        (GapError(Gap("unreadable", "a tool", fix="Update it.", action="configure")), "configure"),
    ],
    ids=["bug", "root", "absent", "hung", "its own"],
)
def test_the_action_for_a_check_that_could_not_run(node, error, action):
    def evaluate(*_):
        raise error

    (inspector := make_inspector(node)).inspect(["host"])
    broken = check("host.new", whole_node(lambda facts: facts.host), reads="")(evaluate)
    findings = run_check(broken, Node(inspector.facts, inspector.profile))
    assert first_action(findings) == ("unknown", action)


@pytest.mark.parametrize(
    ("lines", "status", "action"),
    [
        ([XID + "79, GPU has fallen off the bus."], "fail", "reboot"),
        ([f"NVRM: GPU {GPU}: GPU has fallen off the bus."], "fail", "reboot"),
        ([XID + "48, x", RECOVERY + "0x1 (GPU Reset Required)"], "fail", "reboot"),
        ([XID + "48, x", XID + "64, x"], "fail", "replace"),
        ([XID + "62, x"], "fail", "reset"),
        ([RECOVERY + "0x1 (GPU Reset Required)"], "fail", "reset"),
        ([RECOVERY + "0x2 (Node Reboot Required)"], "fail", "reboot"),
        ([XID + "94, x"], "warn", "restart-job"),
        ([XID + "109, x"], "warn", "restart-job"),
        ([XID + "92, x"], "warn", "inspect"),
        (
            [
                f"NVRM: GPU {GPU}: GPU does not have the necessary power cables connected.",
                f"NVRM: GPU {GPU}: RmInitAdapter failed! (0x24:0x1c:1603)",
            ],
            *("fail", "inspect"),
        ),
        ([AMDGPU + "device lost from bus!", AMDGPU + "GPU reset(2) failed"], "fail", "reboot"),
        ([ECC], "fail", "reboot"),
        ([ECC, BAD_PAGES], "fail", "replace"),
        ([BAD_PAGES, ECC], "fail", "replace"),
        ([ECC, AMDGPU + "RAS records:120 exceeds 90% of threshold:128"], "fail", "reboot"),
        ([ECC, "Linux version 6.8.0"], "warn", "inspect"),
        ([AMDGPU + "ERROR: GPU over temperature range(SW CTF) detected!"], "fail", "inspect"),
        ([AMDGPU + "ring sdma0 timeout, signaled seq=5"], "warn", "restart-job"),
        ([PORT + "PCIe Bus Error: severity=Uncorrectable (Fatal)"], "fail", "inspect"),
        ([f"ionic {NIC} enp9s0: Link down"], "warn", "inspect"),
        ([f"mlx5_core {NIC}: Cold reset is required"], "fail", "power-cycle"),
        (["EDAC MC0: 1 UE on DIMM#0"], "fail", "reboot"),
        (["nvme nvme4: Disabling device after reset failure: -19"], "fail", "replace"),
    ],
)
def test_the_action_for_a_kernel_log(lines, status, action):
    log = "\n".join(f"[{100 + number}.000000] {line}" for number, line in enumerate(lines))
    assert first_action(findings_in_log(log)) == (status, action)


def test_every_kernel_rule_has_a_known_action():
    assert {rule.remedy.action for rule in RULES} <= set(ACTIONS)


@pytest.mark.parametrize(("seconds", "action"), [(10, "none"), (RECOVERY_SECONDS + 1, "reboot")])
def test_a_nics_firmware_gets_time_to_restart_before_a_reboot(node, seconds, action):
    KernelRingBuffer(node).log(f"ionic {NIC}: FW Down: Stopping LIFs", at=1000)
    node.answer(LOG_CLOCK, 1000 + seconds)
    finding = only_finding(inspect(node), "ainic.heartbeat", NIC)
    assert (finding.status, finding.action) == ("fail", action)


def test_a_worse_line_within_a_latched_burst_is_not_hidden(node):
    ring, inspector, events = KernelRingBuffer(node), make_inspector(node), LatchedFaults()
    seen = []
    for lines in ([ECC], [ECC], [BAD_PAGES, ECC]):
        ring.log(*lines)
        report = inspector.inspect(["kernel"])
        events = latch_events(events, report, PartChanges(report.inventory, NO_PARTS))
        (latched,) = events.latched
        seen.append((latched.finding.action, latched.seq == report.seq))
    assert seen == [("reboot", True), ("reboot", False), ("replace", True)]
