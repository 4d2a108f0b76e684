"""A snapshot replays to the same report, and holds no users' data."""

import gzip
import io
import json
import re
import tarfile

import pytest

from preflight import PreflightError, check_node
from preflight.checks.runner import Inspector
from preflight.checks.snapshot import save_snapshot
from preflight.machine import open_machine
from preflight.model.profile import Profile
from preflight.model.settings import Script
from preflight.simulate.node import gpu_address
from tests.support.checking import make_inspector, only_finding
from tests.support.processes import preflight, run


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "snapshot.tar.gz"


def without_id(report):
    return report.model_dump(exclude={"id"})


@pytest.mark.slow
def test_a_faulty_node_replays_exactly_packed_or_not(node, archive, hang, tmp_path):
    node.set_port("ionic_3", up=False)
    node.write(f"/sys/bus/pci/devices/{gpu_address(1)}", {"current_link_width": "?"})
    node.path(f"/sys/bus/pci/devices/{gpu_address(2)}/driver").unlink()
    hang("/proc/sys/kernel/numa_balancing")
    original = save_snapshot(
        make_inspector(node, gpu={"count": 9}, host={"mounts": ["/x"]}), archive
    )
    assert {"fail", "unknown", "pass"} <= {finding.status for finding in original.findings}
    assert without_id(check_node(root=archive)) == without_id(original)
    assert open_machine(archive).manifest.findings == {}  # the files alone gave them

    (tmp_path / "unpacked").mkdir()
    assert run("tar", "xf", archive, "-C", tmp_path / "unpacked").returncode == 0
    assert without_id(check_node(root=tmp_path / "unpacked")) == without_id(original)


def test_this_machine_replays_exactly_with_its_scripts(archive):
    scripts = {"fans": Script.model_validate("echo 3 fans")}
    original = save_snapshot(Inspector(None, Profile(), "renamed", scripts), archive)
    replayed = check_node(root=archive)
    assert only_finding(replayed, "site.fans").message == "3 fans"
    assert without_id(replayed) == without_id(original)
    assert open_machine(archive).manifest.findings == {}


def test_a_snapshot_holds_no_users_data(node, archive):
    node.write(
        "/proc",
        {
            "900/comm": "alice_train",
            "900/cmdline": "python --key=alice_key",
            "900/cgroup": "0::/user.slice/alice.scope",
            "cmdline": "iommu=pt password=alice_pw",
            "mounts": "/dev/sda / ext4 rw 0 0\nfiler:/alice /home/alice nfs rw,pass=alice 0 0",
        },
    )
    node.write("/sys/class/kfd/kfd/proc", {"900/vram_1": 2**34})
    node.write("/etc", {"rccl.conf": "# alice\nNCCL_DEBUG_FILE=/home/alice/log"})
    node.write("/dev", {"kmsg": "3,1,5,-;Out of memory: Killed process 900 (alice_train)"})
    save_snapshot(make_inspector(node), archive)
    assert b"alice" not in gzip.decompress(archive.read_bytes())


@pytest.mark.slow
def test_a_live_snapshot_holds_no_secret_from_the_environment(archive):
    secrets = {"PREFLIGHT_TOKEN": "pf_alice", "NCCL_DEBUG_FILE": "/home/alice", "KEY": "alice"}
    assert preflight("snapshot", archive, env=secrets).returncode == 0
    assert b"alice" not in gzip.decompress(archive.read_bytes())


@pytest.mark.slow
def test_a_mount_that_the_snapshot_did_not_record_is_unknown(node, archive, tmp_path):
    save_snapshot(make_inspector(node), archive)
    profile = tmp_path / "later.toml"
    profile.write_text('host.mounts = ["/data"]')
    assert only_finding(check_node(root=archive, profile=profile), "host.mount").status == "unknown"


def test_earlier_evidence_is_not_overwritten(node, archive):
    archive.write_text("evidence")
    with pytest.raises(PreflightError, match="File exists"):
        save_snapshot(make_inspector(node), archive)
    assert archive.read_text() == "evidence"


@pytest.mark.parametrize("keep", [0, 0.001, 0.5])
def test_a_snapshot_that_is_cut_short_is_refused(node, archive, keep):
    save_snapshot(make_inspector(node), archive)
    content = archive.read_bytes()
    archive.write_bytes(content[: int(len(content) * keep)])
    with pytest.raises(PreflightError, match=re.escape(str(archive))):
        check_node(root=archive)


def write_archive(path, files, links=()):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        for name, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            tar.addfile(member)


def test_an_untrusted_archive_cannot_read_or_write_this_machines_files(archive, tmp_path):
    write_archive(archive, {"../escaped": b"x"}, [("proc/meminfo", "/../../proc/self/../meminfo")])
    assert only_finding(check_node(root=archive), "host.memory").status == "unknown"
    assert not (tmp_path.parent / "escaped").exists()


def test_a_snapshot_from_a_newer_release_says_so(archive):
    manifest = json.dumps({"format": 2}).encode()
    write_archive(archive, {"proc/uptime": b"1 1", ".preflight/snapshot.json": manifest})
    with pytest.raises(PreflightError, match=r"\bnewer\b"):
        check_node(root=archive)
