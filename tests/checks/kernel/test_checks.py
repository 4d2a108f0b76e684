"""Tests the kernel log checks on a simulated node's /dev/kmsg."""

import re
import tarfile

import pytest

from preflight.checks.kernel.events import MAX_EVENTS
from preflight.checks.kernel.probe import LOG_CLOCK
from preflight.checks.runner import Inspector
from preflight.checks.snapshot import save_snapshot
from preflight.policy.latched_faults import LatchedFaults, latch_events, unlatch_all
from preflight.policy.part_tracking import NO_PARTS, PartChanges
from preflight.simulate.node import gpu_address, make_node, nic_address
from tests.support.checking import inspect, make_inspector, only_finding, problems, statuses
from tests.support.kernel_logs import KernelRingBuffer
from tests.support.messages import mentions

GPU, OTHER_GPU, NIC, PORT = gpu_address(2), gpu_address(6), nic_address(1), "0000:e0:01.1"
NO_CHANGES = PartChanges(None, NO_PARTS)
HOUR = 3600
PCI_ADDRESS = r"\w{4}:\w\w:\w\w\.\d"
AMDGPU = f"amdgpu {GPU}: amdgpu: "
XID = f"NVRM: Xid (PCI:{GPU[:-2]}): "
LOST = f"{XID}79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
RESET = f"{AMDGPU}GPU reset begin!"
MLX5 = f"mlx5_core {NIC}: "
AER = f"pcieport {PORT}: "


@pytest.fixture
def ring(node):
    return KernelRingBuffer(node)


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    return make_node(tmp_path_factory.mktemp("kernel") / "n001", gpus=1, nics=1)


def kernel_problems(node, *lines, **profile):
    KernelRingBuffer(node).log(*lines)
    return problems(make_inspector(node, **profile).inspect(["kernel"]))


FATAL = {
    ("kernel.gpu", GPU): [
        f"{AMDGPU}socket: 2, die: 0, 1 new uncorrectable hardware errors detected in umc block",
        f"{AMDGPU}{{3}}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
        f"{AMDGPU}poison is consumed by client 9, kick off gpu reset flow",
        f"{AMDGPU}Saved bad pages 130 reaches threshold value 128",
        f"{AMDGPU}RAS records:200 exceed threshold:128",
        f"{AMDGPU}Fatal error during GPU init",
        f"{AMDGPU}GPU reset(2) failed",
        f"{AMDGPU}ASIC reset failed with error, -62 for drm dev",
        f"amdgpu {GPU}: device lost from bus!",
        f"{AMDGPU}ERROR: GPU over temperature range(SW CTF) detected!",
        f"{AMDGPU}ERROR: GPU HW Critical Temperature Fault(aka CTF) detected!",
        LOST,
        f"NVRM: GPU {GPU}: GPU has fallen off the bus.",
        f"{XID}48, An uncorrectable double bit error",
        f"{XID}149, pid=7, name=python, NETIR_LINK_EVT  Fatal   XC0 i0 Link 04",
        f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
        f"nvidia-nvswitch2: SXid (PCI:{GPU}): 20034, Fatal, Link 30 LTSSM Fault Up",
    ],
    ("kernel.gpu", "node"): [
        "[drm:amdgpu_device_init [amdgpu]] *ERROR* hw_init of IP block <psp> failed -22"
    ],
    ("kernel.nic", NIC): [
        f"{MLX5}poll_health:955:(pid 0): Fatal error 1 detected",
        f"{MLX5}poll_health:971:(pid 0): device's health compromised - reached miss count",
        f"{MLX5}mlx5_health_try_recover:375:(pid 88): health recovery failed",
        f"{MLX5}mlx5_health_check_fatal:12:(pid 88): PCI slot is unavailable",
    ],
    ("kernel.pcie", PORT): [
        f"{AER}PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer",
        f"{AER}AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible",
        f"pcieport 0000:00:01.1: AER: Uncorrected (Fatal) error received: {PORT}",
        f"{AER}AER: device recovery failed",
        f"{AER}DPC: containment event, status:0x1f01 source:0x0000",
    ],
    ("kernel.host", "node"): [
        "[Hardware Error]: System Fatal error.",
        "[Hardware Error]: Uncorrected, software containable error.",
        "mce: Uncorrected hardware memory error in user-access at 3f2a1c0",
        "{2}[Hardware Error]: event severity: fatal",
        "EDAC MC1: 1 UE on mc#1csrow#0channel#3 (csrow:0 channel:3 page:0x1)",
        "NMI watchdog: Watchdog detected hard LOCKUP on cpu 12",
    ],
}
WARNINGS = {
    ("kernel.gpu", GPU): [
        RESET,
        f"{AMDGPU}GPU reset(1) succeeded!",
        f"{AMDGPU}ring sdma0 timeout, signaled seq=5, emitted seq=7",
        f"{AMDGPU}qcm fence wait loop timeout expired",
        f"{AMDGPU}Failed to evict process queues",
        f"{AMDGPU}SMU: I'm not done with your previous command: SMN_C2PMSG_66:0x0",
        f"{AMDGPU}3 correctable hardware errors detected in total in umc block",
        f"{AMDGPU}1 new deferred hardware errors detected in umc block",
        f"{AMDGPU}RAS records:120 exceeds 90% of threshold:128",
        f"{AMDGPU}WARN: GPU is throttled, expect performance decrease. HBM.",
        f"{XID}94, Contained: SM (0x1). RST: No, D-RST: No",
        f"{XID}145, RLW_REMAP  Nonfatal  XC0 i0 Link 02",
        f"{XID}790, an Xid that is newer than our table",
    ],
    ("kernel.nic", NIC): [
        f"ionic {NIC}: DEVCMD IONIC_CMD_LIF_INIT (22) timeout after 5 secs",
        f"ionic {NIC} enp9s0: Tx Timeout triggered - txq 3",
        f"ionic {NIC} enp9s0: Link down",
        f"bnxt_en {NIC} ens1np0: NIC Link is Down",
        f"{MLX5}temp_warn:171:(pid 0): High temperature on sensors with bit set 0 1",
        f"{MLX5}Port module event[error]: module 0, Cable error, Bad or shorted cable",
    ],
    ("kernel.pcie", PORT): [f"{AER}PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=x"],
    ("kernel.host", "node"): [
        "mce: [Hardware Error]: Machine check events logged",
        "EDAC MC0: 2 CE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1)",
        "watchdog: BUG: soft lockup - CPU#3 stuck for 22s! [python:4242]",
    ],
}
HARMLESS = [
    f"{AMDGPU}0 uncorrectable hardware errors detected in umc block",
    f"{AMDGPU}RAS: optional ras ta ucode is not available",
    f"{AMDGPU}RAS INFO: ras initialized successfully, hardware ability[7fff]",
    f"{AMDGPU}[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3 pasid:32770)",
    "amdgpu: Runlist is getting oversubscribed. Expect reduced ROCm performance.",
    f"{AER}DPC: error containment capabilities: Int Msg #0, RPExt+",
    f"{AER}AER: enabled with IRQ 31",
    f"{AER}PCIe Bus Error: severity=Correctable, type=Physical Layer",
    "MCE: In-kernel MCE decoding enabled.",
    "EDAC MC0: Giving out device to module amd64_edac controller F19h: DEV 0000:00:18.3",
    "[Hardware Error]: event severity: fatal",  # the firmware's record of the boot before
    f"{XID}31, pid=9, name=python, Ch 00000008, MMU Fault",
    f"{XID}154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
    f"nvidia-nvswitch0: SXid (PCI:{GPU}): 12028, Non-fatal, Link 32 egress error",
    "Out of memory: Killed process 4242 (python) total-vm:1kB",
]
# A process chooses its own name, of up to 15 characters, and the names of its files.
FORGED = [
    "EDAC MC0: 1 UE [77]: segfault at 0 ip 1 sp 2 error 4 likely on CPU 3",
    "EDAC MC0: 1 UE on[77]: segfault at 0",
    "amdgpu: [77]: segfault at 0 in device lost from bus![400000+1000]",
    "amdgpu: : page allocation failure: order:4, cpuset=ASIC reset failed",
    f"{AMDGPU} in process (SW CTF) detected! pid 77",
    f'audit: type=1400 name="{LOST}"',
    f"a[77]: segfault in x\\x0a{LOST}",
]


def cases(table):
    return [(line, key) for key, lines in table.items() for line in lines]


@pytest.mark.parametrize(("line", "key"), cases(FATAL))
def test_a_fatal_line_fails_the_part_that_it_names(shared_node, line, key):
    assert kernel_problems(shared_node, line) == {key: "fail"}


@pytest.mark.parametrize(("line", "key"), cases(WARNINGS))
def test_a_warning_line_only_warns(shared_node, line, key):
    assert kernel_problems(shared_node, line) == {key: "warn"}


@pytest.mark.parametrize("line", HARMLESS + FORGED)
def test_boot_messages_application_faults_and_forgeries_are_not_faults(shared_node, line):
    assert kernel_problems(shared_node, line) == {}


def test_a_process_name_cannot_make_an_nvlink_error_fatal(node):
    line = f"{XID}145, pid=7, name=, y Fatal XC0 i, RLW_REMAP  Nonfatal  XC0 i0 Link 02"
    assert kernel_problems(node, line) == {("kernel.gpu", GPU): "warn"}


def test_what_user_space_wrote_to_the_log_cannot_fail_a_node(node, ring):
    ring.log(LOST, priority=12)
    assert statuses(inspect(node), "kernel.gpu") == {"pass"}


def test_a_burst_that_starts_on_one_gpu_and_goes_on_with_another_names_both(node, ring):
    ring.log(f"amdgpu {gpu_address(0)}: amdgpu: Poison is created", at=50)
    ring.log(f"{AMDGPU}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!", at=900)
    aca = "[Hardware Error]: Accelerator Check Architecture events logged"
    ring.log(f"amdgpu {OTHER_GPU}: {aca}", at=901)
    report = inspect(node)
    first, second = (
        only_finding(report, "kernel.gpu", GPU),
        only_finding(report, "kernel.gpu", OTHER_GPU),
    )
    assert (first.status.value, second.status.value) == ("fail", "warn")
    assert re.findall(PCI_ADDRESS, first.message) == [GPU, OTHER_GPU]
    assert re.findall(PCI_ADDRESS, second.message) == [OTHER_GPU, GPU]


def test_a_gpu_lost_before_the_agent_started_is_found_and_outlasts_the_ring_buffer(node, ring):
    ring.log(LOST)
    agent = make_inspector(node)
    first = only_finding(agent.inspect(), "kernel.gpu")
    assert first.status.value == "fail"
    assert only_finding(agent.inspect(), "kernel.gpu") == first
    ring.wrap(unread=40)
    report = agent.inspect()
    assert only_finding(report, "kernel.gpu") == first
    assert mentions(only_finding(report, "kernel.log").message, 40)

    node.write("/proc/sys/kernel/random", {"boot_id": "the next boot"})
    assert statuses(agent.inspect(), "kernel.gpu") == {"pass"}


def test_a_failed_read_keeps_earlier_events_and_makes_the_rest_unknown(node, ring):
    ring.log(LOST)
    agent = make_inspector(node)
    agent.inspect()
    node.path("/dev/kmsg").unlink()
    report = agent.inspect()
    assert statuses(report, "kernel.gpu") == {"fail"}
    for check in ("kernel.log", "kernel.host", "ainic.heartbeat"):
        assert statuses(report, check) == {"unknown"}
    ring.wrap()
    assert statuses(agent.inspect(), "kernel.gpu") == {"fail"}


def test_an_old_fatal_record_is_dated_and_stays_released_until_it_happens_again(node, ring):
    ring.log(LOST)
    node.answer(LOG_CLOCK, 15 * HOUR)
    agent = make_inspector(node)
    report = agent.inspect()
    assert "15 h ago" in only_finding(report, "kernel.gpu").message
    released = unlatch_all(latch_events(LatchedFaults(), report, NO_CHANGES))
    assert not latch_events(released, inspect(node), NO_CHANGES).latched
    ring.log(LOST, at=15 * HOUR)
    assert latch_events(released, agent.inspect(), NO_CHANGES).latched


def test_a_flood_of_one_fatal_line_is_one_event(node, ring):
    agent, events = make_inspector(node), set()
    for second in (100, 130, 160):
        ring.log(LOST, at=second)
        events.add(only_finding(agent.inspect(), "kernel.gpu").event)
    assert len(events) == 1


@pytest.mark.slow
def test_a_long_flood_is_counted_once_however_often_it_is_read(node, ring):
    agent = make_inspector(node)
    for total in (1000, 2000):
        ring.log(*[f"{XID}13, pid=9, name=python, Graphics Exception"] * 1000)
        agent.inspect()
        assert re.search(
            rf"Xid 13\D+{total}\b",
            only_finding(agent.recheck(["kernel.gpu"])[0], "kernel.gpu").message,
        )


def test_a_warning_expires_after_warn_hours(node, ring):
    ring.log(RESET)
    node.answer(LOG_CLOCK, HOUR)
    assert statuses(inspect(node), "kernel.gpu") == {"warn"}
    node.answer(LOG_CLOCK, 3 * HOUR)
    assert statuses(inspect(node), "kernel.gpu") == {"pass"}
    assert statuses(inspect(node, checks={"kernel.gpu": {"warn_hours": 4}}), "kernel.gpu") == {
        "warn"
    }


def test_repeated_memory_errors_warn_for_longer_and_xid_45_blames_no_neighbour(node, ring):
    for minute in range(6):
        neighbour = f"NVRM: Xid (PCI:{OTHER_GPU[:-2]}): 45, pid=9, name=python, Ch 00000001"
        ring.log(f"{XID}92, High single-bit ECC error rate", neighbour, at=60 * minute)
    node.answer(LOG_CLOCK, 12 * HOUR)
    assert problems(make_inspector(node).inspect(["kernel"])) == {("kernel.gpu", GPU): "warn"}


def test_corrected_pcie_errors_matter_when_they_come_close_together(node, ring):
    line = f"{AER}PCIe Bus Error: severity=Corrected, type=Physical Layer"
    for day in range(9):
        ring.log(line, at=day * 24 * HOUR)
    assert statuses(inspect(node), "kernel.pcie") == {"pass"}
    ring.log(*[line] * 4, at=8 * 24 * HOUR + 60)
    assert statuses(inspect(node), "kernel.pcie") == {"warn"}


def test_a_stalled_heartbeat_fails_without_latching_and_clears_by_itself(node, ring):
    agent = make_inspector(node)
    ring.log(f"ionic {NIC}: FW heartbeat stalled at 77", f"ionic {NIC}: FW Down: Stopping LIFs")
    report = agent.inspect()
    assert only_finding(report, "ainic.heartbeat", NIC).status.value == "fail"
    assert not latch_events(LatchedFaults(), report, NO_CHANGES).latched

    restarted = "FW Up: LIFs restarted"
    ring.log(f"ionic {NIC}: FW heartbeat restored at 78", f"ionic {nic_address(2)}: {restarted}")
    assert only_finding(agent.inspect(), "ainic.heartbeat", NIC).status.value == "fail"
    ring.log(f"ionic {NIC}: {restarted}")
    report = agent.inspect()
    assert statuses(report, "ainic.heartbeat") == statuses(report, "kernel.nic") == {"pass"}


def test_a_link_that_came_back_is_no_fault_until_it_flaps(node):
    flap = f"ionic {NIC} enp9s0: Link down", f"ionic {NIC} enp9s0: Link up - 400 Gbps"
    assert kernel_problems(node, *flap) == {}
    assert kernel_problems(node, *flap * 5) == {("kernel.nic", NIC): "warn"}


def test_a_nic_that_recovered_from_a_firmware_fault_only_warns(node):
    fault = f"{MLX5}poll_health:955:(pid 0): Fatal error 3 detected"
    recovery = f"{MLX5}mlx5_health_try_recover:379:(pid 88): health recovery succeeded"
    assert kernel_problems(node, fault, recovery) == {("kernel.nic", NIC): "warn"}


def test_a_driver_without_a_recovery_handler_does_not_make_an_error_fatal(node):
    assert kernel_problems(
        node,
        f"nvidia {GPU}: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer",
        f"nvidia {GPU}: AER: can't recover (no error_detected callback)",
        f"nvme {NIC}: PCIe Bus Error: severity=Corrected, type=Physical Layer",
        f"{AER}AER: device recovery failed",
    ) == {("kernel.pcie", GPU): "warn"}


def test_memory_is_bounded_and_a_fatal_event_is_the_last_to_go(node, ring):
    ring.log(LOST, *(f"NVRM: Xid (PCI:{n:04x}:01:00): 13, x" for n in range(2 * MAX_EVENTS)))
    agent = make_inspector(node)
    assert problems(agent.inspect(["kernel"])) == {("kernel.gpu", GPU): "fail"}
    assert len(agent.facts.kernel_log.events) == MAX_EVENTS


def test_an_inaccessible_log_is_unknown_on_a_gpu_node_and_skipped_on_a_laptop(node, tmp_path):
    laptop = make_node(tmp_path / "laptop", gpus=0, nics=0)
    for machine, status in ((node, "unknown"), (laptop, "skip")):
        machine.path("/dev/kmsg").unlink()
        assert {f.status.value for f in make_inspector(machine).inspect(["kernel"]).findings} == {
            status
        }


@pytest.mark.slow
def test_a_snapshot_gives_the_same_findings_and_holds_no_process_name(node, ring, tmp_path):
    ring.log(
        f"{XID}119, pid=4242, name=secret-model, Timeout waiting for RPC",
        f"{XID}149, pid=4242, name=secret-model, NETIR_LINK_EVT Fatal XC0 i0 Link 01",
        f"{AMDGPU}no-retry page fault (src_id:0, for process secret-model pid 4242)",
        "watchdog: BUG: soft lockup - CPU#3 stuck for 22s! [secret-model:4242]",
        "secret-model[4242]: segfault at 0 in libamdgpu.so",
    )
    node.answer(LOG_CLOCK, 700)
    archive = tmp_path / "snapshot.tar.gz"
    checker = make_inspector(node)
    report = save_snapshot(checker, archive)
    assert Inspector(archive, checker.profile).inspect().findings == report.findings
    assert statuses(report, "kernel.gpu") == {"fail"}
    with tarfile.open(archive) as tar:
        saved = tar.extractfile("dev/kmsg").read()
    assert b"secret" not in saved
    assert b"4242" not in saved


def test_a_fault_that_the_driver_may_yet_recover_from_does_not_latch_at_once(node, ring):
    ring.log(f"{MLX5}poll_health:955:(pid 0): Fatal error 3 detected", at=1000)
    for now, status in [(1030, "warn"), (1300, "fail")]:
        node.answer(LOG_CLOCK, now)
        assert problems(make_inspector(node).inspect(["kernel"])) == {("kernel.nic", NIC): status}


def test_a_drive_that_is_pulled_is_not_the_nodes_fault(node):
    bay = "0000:f0:01.1"
    bridge = {"vendor": "0x1022", "device": "0x14ab", "class": "0x060400"}
    node.write(f"/sys/bus/pci/devices/{bay}", bridge)
    line = f"pcieport {bay}: DPC: containment event, status:0x1f01 source:0x0000"
    assert kernel_problems(node, line) == {("kernel.pcie", bay): "warn"}
