"""What a snapshot holds for a vendor, and how one that an agent takes replays."""

import errno
import os
import random
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from preflight import check_node
from preflight.checks.gpu.cper import MAX_BYTES, MAX_RECORDS, find_records, select_records
from preflight.checks.kernel.probe import with_kernel_log
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.checks.runner import Inspector
from preflight.checks.snapshot import save_snapshot
from preflight.machine import open_machine, root_folder
from preflight.machine.files import CPER_RING, gap_from_error
from preflight.model.profile import Profile
from preflight.model.settings import Script
from preflight.simulate.node import cper_record, gpu_address, make_node, set_cper_ring
from tests.support.checking import advance_time, make_inspector, problems

GPU = f"{PCI_DEVICES}/{gpu_address(1)}"
SERIAL = "692251001124"
UNCORRECTED, FATAL, CORRECTED = range(3)
LOST = f"amdgpu {gpu_address(1)}: amdgpu: device lost from bus!"


@pytest.fixture
def node(tmp_path):
    node = make_node(tmp_path / "n001", gpus=2, nics=2)
    node.write(GPU, {"serial_number": SERIAL})
    return node


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "snapshot.tar.gz"


def contents(archive, prefix=""):
    with tarfile.open(archive) as tar:
        files = (member for member in tar if member.isfile() and member.name.startswith(prefix))
        return {member.name: tar.extractfile(member).read() for member in files}


def summary(archive):
    return contents(archive, "summary.txt")["summary.txt"].decode()


def has_line(text, *words):
    return any(all(word in line for word in words) for line in text.splitlines())


def save_and_replay(inspector, archive):
    """Save a snapshot, require that it replays to the same report, and return its problems."""
    original, replayed = save_snapshot(inspector, archive), check_node(root=archive)
    assert (replayed.findings, replayed.inventory) == (original.findings, original.inventory)
    return problems(original)


def test_the_summary_has_what_a_vendor_asks_for(node, archive):
    node.write("/dev", {"kmsg": f"3,1,5000000,-;{LOST}"})
    node.write("/sys/class/dmi/id", {"chassis_serial": "C8010MM21A30331"})
    node.path("/sys/class/dmi/id/board_serial").mkdir()
    set_cper_ring(node, 1, records := [cper_record(CORRECTED), cper_record(FATAL, second=5)])
    report = save_snapshot(make_inspector(node), archive)
    text, saved = summary(archive), contents(archive, "cper/")
    assert list(saved.values()) == records
    assert "SIMULATED" in text.splitlines()[0]
    assert has_line(text, "kernel.gpu", gpu_address(1), "OAM 1", SERIAL)
    assert has_line(text, "MI300X", "OAM 1", SERIAL, "102-G30211-00", "113-M3000100-102")
    assert has_line(text, "ionic_1", "slot 2", "POLLARA-1Q400P", "1.117.5-a-45")
    assert has_line(text, "2026-01-15T12:30:05Z", list(saved)[1])
    for value in (report.boot_id, "C8010MM21A30331", "0x00556f00", "6.4.1-83", "id/board_serial"):
        assert value in text
    assert f"[5.000000] {LOST}" in text


def test_the_summary_has_no_control_characters(node, archive):
    node.write("/dev", {"kmsg": f"3,1,5,-;amdgpu {gpu_address(1)}: amdgpu: failed \a\u202e\x9b2J"})
    node.write(GPU, {"fw_version/\x1b[2J\n_fw_version": "0x1", "product_number": "1\x1b[2J"})
    save_snapshot(make_inspector(node), archive)
    assert summary(archive).replace("\n", "").isprintable()


def test_a_snapshot_of_a_snapshot_is_the_same(node, archive, tmp_path):
    node.set_port("ionic_1", up=False)
    set_cper_ring(node, 1, [cper_record(FATAL)])
    inspector = Inspector(node.root, Profile(), "renamed")
    inspector.inspect()
    save_snapshot(inspector, archive)
    save_snapshot(Inspector(archive, Profile()), again := tmp_path / "again.tar.gz")
    for prefix in ("summary.txt", "cper/", "sys/"):
        assert contents(again, prefix) == contents(archive, prefix)
    assert check_node(root=again).findings == check_node(root=archive).findings


def test_the_ring_is_read_once_and_whole(node, archive, monkeypatch):
    set_cper_ring(node, 1, [cper_record(CORRECTED)] * 10_000)  # more than any other file may hold
    sizes, readv = [], os.readv
    monkeypatch.setattr(os, "readv", lambda fd, to: sizes.append(len(to[0])) or readv(fd, to))
    inspector = make_inspector(node)
    inspector.inspect()
    assert sizes == []
    save_snapshot(inspector, archive)
    rings = (node.path(f"/sys/kernel/debug/dri/{slot}/{CPER_RING}") for slot in (0, 1))
    assert sorted(sizes) == [ring.stat().st_size for ring in rings]
    assert len(contents(archive, "cper/")) == MAX_RECORDS


def test_the_first_failure_and_the_latest_errors_are_kept():
    first, last = cper_record(UNCORRECTED, second=1), cper_record(CORRECTED, second=2)
    flood, fatal = [cper_record(CORRECTED)] * 500, cper_record(FATAL)
    kept = select_records(list(find_records(b"".join([first, *flood, fatal, *flood, last]))))
    assert [record.data for record in kept] == [first, fatal, *flood[: MAX_RECORDS - 3], last]
    large = select_records(list(find_records(cper_record(FATAL, length=16_000) * 50)))
    assert 0 < sum(len(record.data) for record in large) <= MAX_BYTES


def test_damaged_records_are_skipped():
    good = cper_record(FATAL)
    for cut in (good[:10], good[:30], good[:200]):
        ring = good[100:] + cper_record(FATAL, length=0) + good + cut
        assert [record.data for record in find_records(ring)] == [good]


def test_a_ring_that_cannot_be_read_is_named_and_is_no_problem(node, archive):
    shutil.rmtree(node.path("/sys/kernel/debug"))
    assert save_and_replay(make_inspector(node), archive) == {}
    assert has_line(summary(archive), gpu_address(1), CPER_RING)


@pytest.mark.slow
def test_a_flood_of_output_stays_under_the_agents_limit(node, archive):
    noise = random.Random(0).randbytes
    for name in ("/proc/meminfo", "/proc/sys/kernel/numa_balancing", "/proc/uptime"):
        node.write("", {name: node.path(name).read_bytes() + noise(3 << 20)})
    node.set_port("ionic_1", up=False)
    assert save_and_replay(make_inspector(node), archive)["rdma.link", "ionic_1"] == "fail"
    assert archive.stat().st_size < 8 << 20


def test_a_flooded_log_keeps_its_start_and_its_end(node, archive, monkeypatch):
    monkeypatch.setattr("preflight.checks.snapshot.MAX_LOG_BYTES", 1000)
    node.write("/dev", {"kmsg": "\n".join(f"3,{n},{n},-;{LOST}" for n in range(1, 100))})
    save_and_replay(make_inspector(node), archive)
    log = contents(archive, "dev/kmsg")["dev/kmsg"].decode()
    assert [f",{n},{n},-;{LOST}" in log for n in (1, 50, 99)] == [True, False, True]


def test_a_reset_that_has_lasted_replays_as_a_failure(node, archive, monkeypatch, tmp_path):
    read_file, busy = root_folder.read_file, OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    def refuse(location, path, *flags):
        is_refused = path == f"{GPU}/gpu_busy_percent"
        return gap_from_error(busy, path) if is_refused else read_file(location, path, *flags)

    monkeypatch.setattr(root_folder, "read_file", refuse)
    inspector = make_inspector(node)
    inspector.inspect()
    advance_time(inspector, 180)
    facts, earlier = inspector.facts, list(inspector.earlier)
    assert save_and_replay(inspector, archive)["gpu.responsive", "node"] == "fail"
    assert (inspector.facts, inspector.earlier) == (facts, earlier)

    assert {finding.area for finding in check_node(root=archive, only=["rdma"]).findings} == {
        "rdma"
    }
    (profile := tmp_path / "other.toml").write_text("gpu.count = 2")
    assert problems(check_node(root=archive, profile=profile))["gpu.responsive", "node"] == "warn"


def test_log_lines_that_the_agent_has_already_read_are_saved(node, archive):
    reset = f"amdgpu {gpu_address(0)}: amdgpu: GPU reset begin!"
    others = (f"6,{n},{n},-;{'x' * 100}" for n in range(2, 200))
    node.write("/dev", {"kmsg": "\n".join([f"3,1,1,-;{LOST}", *others, f"3,200,200,-;{reset}"])})
    inspector = make_inspector(node)
    inspector.inspect()
    assert save_and_replay(inspector, archive)["kernel.gpu", gpu_address(1)] == "fail"
    assert "kernel.gpu" not in open_machine(archive).manifest.findings


def test_a_line_that_was_overwritten_still_fails_but_not_in_another_log(node, archive, tmp_path):
    node.write("/dev", {"kmsg": f"3,1,1,-;{LOST}"})
    inspector = make_inspector(node)
    inspector.inspect()
    node.write("/dev", {"kmsg": "6,9000,9000,-;something else"})
    assert save_and_replay(inspector, archive)["kernel.gpu", gpu_address(1)] == "fail"
    assert LOST in summary(archive)
    other_log = with_kernel_log(open_machine(archive), node.path("/dev/kmsg"))
    assert problems(Inspector(None, Profile()).inspect(machine=other_log)) == {}


@pytest.mark.slow
def test_a_driver_and_a_library_that_hang_replay_with_the_gpus_serial(node, archive, hang):
    inspector = make_inspector(node)
    inspector.inspect()
    hang(f"{GPU}/gpu_busy_percent")
    hang(f"{GPU}/ras/umc_err_count")
    node.command("amdsmi", '{"stuck": 10}')
    seen = problems(inspector.inspect())
    assert seen["gpu.responsive", "node"] == "fail"
    assert save_and_replay(inspector, archive)["gpu.responsive", "node"] == "fail"
    assert "gpu.responsive" not in open_machine(archive).manifest.findings
    assert has_line(summary(archive), gpu_address(1), "OAM 1", SERIAL)
    assert has_line(summary(archive), f"{GPU}/gpu_busy_percent")


def test_a_gpu_that_has_left_the_bus_is_still_listed(node, archive):
    inspector = make_inspector(node, gpu={"count": 2})
    inspector.inspect()
    node.path(GPU).unlink()
    assert save_and_replay(inspector, archive)["gpu.presence", "node"] == "fail"
    assert has_line(summary(archive), "MISSING", gpu_address(1), "OAM 1", SERIAL)


@pytest.mark.slow
def test_a_snapshot_may_overlap_a_full_run_and_a_recheck(archive):
    inspector = Inspector(None, Profile(), scripts={"slow": Script.model_validate("sleep 0.3")})
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(save_snapshot, inspector, archive), pool.submit(inspector.inspect)]
        pool.submit(inspector.recheck).result()
    for report in (*(run.result() for run in runs), check_node(root=archive)):
        assert [f.status for f in report.findings if f.check == "site.slow"] == ["pass"]
