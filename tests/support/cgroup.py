"""Limits a process's CPU time, under cgroup v1 or v2."""

import contextlib
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.processes import require, wait_for

PERIOD_MICROSECONDS = 20_000


@contextlib.contextmanager
def cpu_quota(cores):
    """Create a cgroup limited to that many cores, and yield the file to which to write a pid.

    The group also outweighs other processes, so that it gets its quota on a busy machine.
    """
    require(root=True)
    version, parent = _find_parent_group()
    group = parent / f"preflight-{uuid.uuid4().hex[:8]}"
    quota = round(cores * PERIOD_MICROSECONDS)
    settings = {
        1: {"cfs_period_us": PERIOD_MICROSECONDS, "cfs_quota_us": quota, "shares": 50 * 1024},
        2: {"max": f"{quota} {PERIOD_MICROSECONDS}", "weight": 50 * 100},
    }
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"needs to create a cgroup: {error}")
    members = group / "cgroup.procs"
    try:
        for name, value in settings[version].items():
            (group / f"cpu.{name}").write_text(str(value))
        yield members
    finally:
        wait_for(lambda: not members.read_text(), f"{group} to empty")
        group.rmdir()


def _find_parent_group():
    """Return the cgroup version, and the nearest group to ours that has the CPU controller."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own_groups = {
        controller: path.lstrip("/")
        for _, controllers, path in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }
    for mount in psutil.disk_partitions(all=True):
        mount_point = Path(mount.mountpoint)
        if mount.fstype == "cgroup" and "cpu" in mount.opts.split(","):
            # A container's mount starts at its own group.
            return 1, mount_point / own_groups["cpu"] if (
                mount_point / own_groups["cpu"]
            ).is_dir() else mount_point
        if mount.fstype == "cgroup2":
            for group in (mount_point / own_groups[""], *(mount_point / own_groups[""]).parents):
                delegated = group / "cgroup.subtree_control"
                if delegated.exists() and "cpu" in delegated.read_text().split():
                    return 2, group
    pytest.skip("needs the cgroup CPU controller")
