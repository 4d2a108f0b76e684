"""Tests the rule files, and complete logs of faults that have been reported in public.

The logs are simulated, in the drivers' wording.
"""

from pathlib import Path

import pytest

from preflight.checks.kernel.events import UNKNOWN_REPEATS, classify
from preflight.checks.kernel.probe import LOG_CLOCK
from preflight.checks.kernel.rules import Severity, drivers
from preflight.policy.latched_faults import is_event
from preflight.simulate.node import gpu_address, nic_address
from tests.support.checking import make_inspector, only_finding, problems
from tests.support.kernel_logs import RULES, KernelRingBuffer, problems_in_log

LOGS = Path(__file__).with_name("logs")
GPU, NIC, HOUR = gpu_address(0), nic_address(1), 3600
AMDGPU, XID = f"amdgpu {GPU}: amdgpu: ", f"NVRM: Xid (PCI:{GPU[:-2]}): "
STATUS_BY_SEVERITY = {
    Severity.FATAL: "fail",
    **dict.fromkeys((Severity.OUTAGE, Severity.LASTING, Severity.WARN), "warn"),
}
EXPECTED_PROBLEMS = {
    "amdgpu-oops": {("host", "node"): "warn"},
    "amdgpu-reset-failed": {("gpu", "0000:05:00.0"): "fail"},
    "amdgpu-smu-dead-mi300x": {("gpu", "0000:e5:00.0"): "fail"},
    "bnxt-re-fw-stall": {("nic", "0000:29:00.0"): "fail"},
    "harmless-errors": {},
    "harmless-power-cap": {},
    "ionic-admin-timeout": {("nic", "ionic_0"): "fail"},
    "ionic-qp1-refused": {("nic", "0000:09:00.3"): "warn", ("nic", "0000:2b:00.3"): "warn"},
    "nvidia-init-failed": {("gpu", "0000:85:00.0"): "fail"},
    "nvidia-off-bus-dmesg": {("gpu", "0000:47:00.0"): "fail"},
    "nvidia-reset-required-gsp": {("gpu", "node"): "fail"},
    "nvme-disabled": {("storage", "nvme4"): "fail", ("storage", "md0"): "fail"},
    "format-console-server": {("gpu", "0000:27:00.0"): "fail"},
    "format-ctime-host": {("gpu", "0000:05:00.0"): "fail"},
    "format-dmesg-json": {("gpu", "0000:27:00.0"): "fail"},
    "format-newest-first": {("gpu", "0000:27:00.0"): "fail"},
    "format-pdsh": {("gpu", "0000:05:00.0"): "fail"},
    "format-two-hosts": {("gpu", "n007/0000:27:00.0"): "fail"},
    "xid-mig-instance": {("gpu", "0000:65:00.0"): "warn"},
    "xid45-caused-by-nvlink": {("gpu", f"0000:{bus}:00.0"): "warn" for bus in ("a7", "c7", "e5")},
}


def problems_in_kmsg(*lines, step=0.0):
    records = (f"4,{n},{int((100 + n * step) * 1e6)},-;{line}" for n, line in enumerate(lines))
    return problems_in_log("\n".join(records))


@pytest.mark.parametrize("log", sorted(LOGS.iterdir()), ids=lambda path: path.stem)
def test_logs_of_publicly_reported_faults_give_the_expected_problems(log):
    assert problems_in_log(log.read_text()) == EXPECTED_PROBLEMS[log.stem]


def test_every_rule_matches_its_own_example_and_grades_it():
    for rule in RULES:
        match = classify(rule.example)
        assert match, rule.example
        assert match.rule is rule, rule.example
        assert classify(match.text) == match, "a snapshot keeps only that text"
        assert "4100" not in match.text, "a process's id"
        assert "python3" not in match.text, "a process's name"
        status = STATUS_BY_SEVERITY.get(rule.severity)
        assert problems_in_kmsg(rule.example) == (
            {(rule.area, match.part): status} if status else {}
        )


def test_every_rule_has_a_source_and_those_that_can_warn_have_a_remedy():
    can_warn = {*STATUS_BY_SEVERITY, Severity.NOISE, Severity.UNKNOWN}
    for driver in drivers():
        for rule in driver.rules:
            assert rule.source, rule.meaning
            assert bool(rule.remedy.text) == (rule.severity in can_warn), rule.meaning
            assert set(rule.until) <= {other.meaning for other in RULES}
            assert rule.unless_after in {None, *(other.meaning for other in RULES)}


@pytest.mark.slow
def test_no_process_name_makes_a_fatal_line():
    """A process can give itself any 15 characters, which the kernel prints in these places."""
    places = (
        "{}[77]: segfault at 0 ip 1 sp 2 error 4 in {}[400000+1000]",
        "{} uses obsolete (PF_INET,SOCK_PACKET)",
        "{}: potentially unexpected fatal signal 11.",
        "{}/77: potentially unexpected fatal signal 11.",
        AMDGPU + " Process {} pid 77 thread {} pid 77",
        AMDGPU + "VM memory stats for proc {}(77) task {}(77) is non-zero when fini",
        XID + "13, pid=77, name={}, Graphics Exception",
        "INFO: task {}:77 blocked for more than 122 seconds.",
    )
    texts = [rule.example for rule in RULES if rule.severity in (Severity.FATAL, Severity.OUTAGE)]
    names = {text[at : at + 15] for text in texts for at in range(len(text))}
    for line in (place.format(name, name) for place in places for name in names):
        match = classify(line)
        assert not match or match.rule.severity not in (Severity.FATAL, Severity.OUTAGE), line


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        ("156, x", "fail"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)", "fail"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)", "fail"),
        ("45, pid=1, name=a, Ch 00000001 caused by previous Xid 31", None),
        ("45, pid=1, name=a, channel 0x00000002 caused by previous Xid 74", "warn"),
        *((f"{code}, x", None) for code in (37, 41, 44, 70, 77, 86, 96, 105, 121, 135, 139, 161)),
        *((f"{code}, x", "warn") for code in (42, 54, 63, 92, 94, 109, 159, 175)),
    ],
)
def test_xids_follow_nvidias_catalogue(rest, status):
    assert problems_in_kmsg(XID + rest).get(("gpu", GPU)) == status


@pytest.mark.parametrize("line_end", ["\\x0a", "#012", " "])
def test_a_message_of_several_lines_in_one_record_is_matched(line_end):
    lines = (LOGS / "nvidia-off-bus-dmesg.log").read_text().splitlines()[:3]
    message = line_end.join(line[line.index("NVRM") :] for line in lines)
    assert problems_in_kmsg(message) == {("gpu", "0000:47:00.0"): "fail"}


@pytest.mark.parametrize(
    ("prefix", "key"),
    [
        (AMDGPU, ("gpu", GPU)),
        (f"amdgpu {GPU}: ", ("gpu", GPU)),
        ("amdgpu: failed: ", ("gpu", "node")),
        ("NVRM: ", ("gpu", "node")),
        (f"ionic {NIC} ionic_1: ", ("nic", NIC)),
        (f"mlx5_core {NIC}: do_it:12:(pid 7): ", ("nic", NIC)),
        ("infiniband bnxt_re0: ", ("nic", "bnxt_re0")),
    ],
)
def test_a_message_that_no_rule_knows_warns_once_it_keeps_repeating(prefix, key):
    lines = [f"{prefix}the sprocket is at 0x{n:x}" for n in range(UNKNOWN_REPEATS)]
    assert problems_in_kmsg(*lines, step=5) == {key: "warn"}
    assert problems_in_kmsg(*[lines[0]] * UNKNOWN_REPEATS) == {key: "warn"}
    assert problems_in_kmsg(*lines[1:], step=5) == {}
    assert problems_in_kmsg(*lines, step=2 * HOUR) == {}
    assert problems_in_kmsg(*lines, step=0.001) == {}, "a list of rings or registers"


def test_the_unknown_message_is_quoted_without_a_process_name(node):
    KernelRingBuffer(node).log(*[f"{AMDGPU}the sprocket slipped, comm secret"] * UNKNOWN_REPEATS)
    message = only_finding(make_inspector(node).inspect(["kernel"]), "kernel.gpu").message
    assert "the sprocket slipped" in message
    assert "secret" not in message


@pytest.mark.parametrize(
    "line",
    [
        *(r.example for r in RULES if r.severity in (Severity.HARMLESS, Severity.JOB)),
        "kfd kfd: amdgpu: added device 1002:74a1",
        "[drm] add ip block number 3 <psp>",
        "XFS (dm-3): (0x6) detected at xfs_fs_goingdown+0x1/0x9.  Shutting down filesystem.",
        "EXT4-fs (loop0): Remounting filesystem read-only",
        "Buffer I/O error on dev sr0, logical block 0, async page read",
        "amdgpu: Failed to validate PT BOs",
        "[drm:amdgpu_gem_va_ioctl [amdgpu]] *ERROR* Couldn't update BO_VA (-12)",
        "infiniband mlx5_0: qp_err:346:(pid 1): mlx5_0/1: QP 12 error: local protection error",
        "traps: a[77] general protection fault ip:1 sp:2 error:0 in a[1+2]",
    ],
)
def test_a_harmless_line_never_warns_however_often_it_repeats(line):
    assert problems_in_kmsg(*[line] * 64, step=2) == {}


def test_an_oops_and_a_port_that_never_opened_outlast_other_warnings(node):
    lines = "kernel BUG at mm/slub.c:408!", "infiniband ionic_1: Couldn't open port 1"
    KernelRingBuffer(node).log(*lines, f"{AMDGPU}GPU reset begin!")
    node.answer(LOG_CLOCK, 100 * HOUR)
    assert problems(make_inspector(node).inspect(["kernel"])) == {
        ("kernel.host", "node"): "warn",
        ("kernel.nic", "ionic_1"): "warn",
    }


def test_a_dead_drive_fails_at_once_and_for_as_long_as_it_is_dead(node):
    ring, agent = KernelRingBuffer(node), make_inspector(node)
    node.answer(LOG_CLOCK, 101)
    ring.log("nvme nvme4: Disabling device after reset failure: -19")
    dead = only_finding(agent.inspect(["kernel"]), "kernel.storage")
    assert (dead.status.value, is_event(dead)) == ("fail", False)
    ring.log("nvme nvme4: 128/0/0 default/read/poll queues")
    assert only_finding(agent.inspect(["kernel"]), "kernel.storage").status.value == "warn"


@pytest.mark.parametrize("order", [1, -1])
def test_a_mirror_that_loses_a_drive_only_warns(order):
    lines = [
        "nvme nvme1: Disabling device after reset failure: -19",
        "md/raid1:md0: Disk failure on nvme1n1p2, disabling device.\\x0a"
        "md/raid1:md0: Operation continuing on 1 devices.",
    ]
    assert problems_in_kmsg(*lines[::order], step=1) == {("storage", "nvme1"): "warn"}
    assert problems_in_kmsg(*lines, "eth0: renamed", step=9 * HOUR) == {
        ("storage", "nvme1"): "warn"
    }


def test_an_unknown_error_message_counts_in_a_log_without_times():
    lines = [f"{AMDGPU}the sprocket failed, try {n}" for n in range(UNKNOWN_REPEATS)]
    assert problems_in_log("\n".join(lines)) == {("gpu", GPU): "warn"}


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("NETDEV WATCHDOG: ens1 (mlx5_core): transmit queue 3 timed out", ("nic", "ens1")),
        ("infiniband rocep9s0: failed to reset rdma -110", ("nic", "rocep9s0")),
        ("BTRFS: error (device nvme0n1p2) in write_all_supers:4000", ("storage", "nvme0n1p2")),
        (f"{AMDGPU}HIQ MQD's queue_doorbell_id0 is not 0, Queue preemption time out", ("gpu", GPU)),
    ],
)
def test_older_wordings_and_renamed_devices_are_matched(line, key):
    assert list(problems_in_kmsg(line)) == [key]
