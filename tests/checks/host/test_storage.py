"""Free space, shared memory and required mounts."""

import pytest

from tests.support.checking import inspect, only_finding, problems
from tests.support.messages import mentions

MOUNTS = "/dev/sda1 / ext4 rw 0 0\nfiler:/x /data\\040set nfs4 rw,hard 0 0"
HOST_PROFILE = {"mounts": ["/data set/"]}


def test_a_full_tmp_warns_and_causes_no_other_problem(node):
    node.command("stat /tmp", "4096 131072 0 1000 900")
    assert problems(inspect(node)) == {("host.disk", "/tmp"): "warn"}


@pytest.mark.parametrize(("inodes", "status"), [("1000 0", "warn"), ("0 0", "pass")])
def test_inodes_can_run_out_only_where_there_is_a_fixed_number(node, inodes, status):
    node.command("stat /", f"4096 9000000 8000000 {inodes}")
    assert only_finding(inspect(node), "host.disk", "/").status == status


def test_a_full_read_only_image_is_no_problem(node):
    node.write("/proc", {"mounts": "/dev/loop0 / squashfs ro 0 0"})
    node.command("stat /", "131072 9000 0 5000 0")
    assert problems(inspect(node)) == {}


def test_a_containers_small_shm_warns(node):
    node.command("stat /dev/shm", "4096 16384 16384 1000 999")
    finding = only_finding(inspect(node), "host.shm")
    assert (finding.status, "--shm-size" in finding.remedy) == ("warn", True)


@pytest.mark.parametrize(
    ("stdout", "code", "error", "status"),
    [
        ("4096 9 9 9 9", 0, "", "pass"),
        ("", None, "", "fail"),
        ("", 1, "stat: cannot read: Stale file handle", "fail"),
        ("", 1, "stat: cannot read: Permission denied", "pass"),
        ("garbage", 0, "", "unknown"),
    ],
)
def test_a_required_mount_must_answer(node, stdout, code, error, status):
    node.write("/proc", {"mounts": MOUNTS})
    node.command("stat /data set", stdout, code, error)
    assert only_finding(inspect(node, host=HOST_PROFILE), "host.mount").status == status


def test_an_automount_that_did_not_mount_fails(node):
    node.write("/proc", {"mounts": MOUNTS.replace("nfs4", "autofs")})
    node.command("stat /data set", "4096 9 9 9 9")
    finding = only_finding(inspect(node, host=HOST_PROFILE), "host.mount")
    assert (finding.status, mentions(finding.message, "mounted")) == ("fail", True)
