"""GPU memory: ECC errors, retired pages, leaked VRAM and stray processes."""

import shutil
import tarfile

import pytest

from preflight.bench.worker.boot import python_arguments
from preflight.checks.runner import check_node
from preflight.checks.snapshot import save_snapshot
from preflight.model.units import GIB
from preflight.simulate.node import add_gpu_process, gpu_address
from tests.support.checking import advance_time, inspect, make_inspector, only_finding, problems
from tests.support.messages import mentions

GPU = gpu_address(2)
DEVICE = f"/sys/bus/pci/devices/{GPU}"
LOGIN_CGROUP = "/user.slice/user-1234.slice/session-9.scope"


@pytest.mark.parametrize("file", ["umc_err_count", "gfx_err_count", "aca_sdma"])
def test_an_uncorrectable_error_latches(node, file):
    node.write(f"{DEVICE}/ras", {file: "ue: 2\nce: 0"})
    report = inspect(node)
    assert problems(report) == {("gpu.ecc", GPU): "fail"}
    assert only_finding(report, "gpu.ecc", GPU).event.endswith(":2")


def test_an_unreadable_block_is_unknown_and_hides_no_other_blocks_error(node):
    node.write(f"{DEVICE}/ras", {"umc_err_count": "Query currently inaccessible"})
    assert problems(inspect(node)) == {("gpu.ecc", GPU): "unknown"}
    node.write(f"{DEVICE}/ras", {"gfx_err_count": "ue: 1\nce: 0"})
    assert problems(inspect(node)) == {("gpu.ecc", GPU): "fail"}


@pytest.mark.parametrize(("per_minute", "status"), [(5, "pass"), (500, "warn"), (278_820, "fail")])
def test_corrected_errors_are_a_rate_and_a_flood_latches(node, per_minute, status):
    node.write(f"{DEVICE}/ras", {"umc_err_count": "ue: 0\nce: 20000"})  # over ten days
    checker = make_inspector(node)
    assert problems(checker.inspect()) == {}
    advance_time(checker, 60)
    node.write(f"{DEVICE}/ras", {"umc_err_count": f"ue: 0\nce: {20000 + per_minute}"})
    finding = only_finding(checker.inspect(), "gpu.ecc", GPU)
    assert (finding.status, bool(finding.event)) == (status, status == "fail")


def test_a_deferred_error_warns(node):
    node.write(f"{DEVICE}/ras", {"umc_err_count": "ue: 0\nce: 0\nde: 1"})
    assert problems(inspect(node)) == {("gpu.ecc", GPU): "warn"}


@pytest.mark.parametrize(
    ("states", "status"),
    [
        ("RRR", "pass"),
        ("RP", "warn"),
        ("R" * 128, "warn"),
        ("RF", "fail"),
        ("FF", "warn"),  # as an older driver marks every retired page
        ("?", "unknown"),
    ],
)
def test_bad_pages_are_evaluated_by_their_state_and_number(node, states, status):
    lines = (f"0x{page:08x} : 0x00001000 : {state}" for page, state in enumerate(states))
    node.write(f"{DEVICE}/ras", {"gpu_vram_bad_pages": "\n".join(lines)})
    assert only_finding(inspect(node), "gpu.retired_pages", GPU).status == status


@pytest.mark.parametrize("owner", ["none", "gone", "zombie", "on another GPU"])
def test_leaked_vram_warns_and_then_fails_after_settling(node, owner):
    if owner != "none":
        add_gpu_process(node, 900, 3 if owner == "on another GPU" else 2, 90 * GIB)
    if owner == "gone":
        shutil.rmtree(node.path("/proc/900"))
    if owner == "zombie":
        node.write("/proc/900", {"status": "State:\tZ (zombie)\nThreads:\t1"})
    node.write(DEVICE, {"mem_info_vram_used": 90 * GIB})
    checker = make_inspector(node)
    assert problems(checker.inspect()) == {("gpu.vram_leak", GPU): "warn"}
    advance_time(checker, 310)
    assert problems(checker.inspect()) == {("gpu.vram_leak", GPU): "fail"}
    node.write(DEVICE, {"mem_info_vram_used": 283 << 20})
    assert only_finding(checker.inspect(), "gpu.vram_leak", GPU).status == "pass"


def test_the_settling_time_starts_when_the_job_ends(node):
    add_gpu_process(node, 900, 2, 90 * GIB)
    checker = make_inspector(node)
    checker.inspect()
    advance_time(checker, 400)
    shutil.rmtree(node.path("/proc/900"))
    assert problems(checker.inspect()) == {}
    advance_time(checker, 60)
    assert problems(checker.inspect()) == {("gpu.vram_leak", GPU): "warn"}


def test_a_process_outside_our_pid_namespace_is_not_dead(node):
    add_gpu_process(node, 900, 2, 90 * GIB)
    for pid in (2, 900):
        shutil.rmtree(node.path(f"/proc/{pid}"))
    assert problems(inspect(node)) == {("gpu.processes", "node"): "unknown"}


@pytest.mark.parametrize(
    "cgroup",
    [
        "/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
        "/slurm/uid_1234/job_7/step_batch",
        "/system.slice/docker-4f2a.scope",
        "/kubepods.slice/kubepods-burstable.slice/cri-containerd-4f2a.scope",
        "/../../../besteffort/pod0b7d3c1e-52a4-4c0e-9d1f-6e8a7b9c0d12/4f2a",
    ],
)
def test_memory_held_by_a_job_or_container_is_no_problem(node, cgroup):
    add_gpu_process(node, 900, 2, 190 * GIB, cgroup)
    assert problems(inspect(node)) == {}


def test_a_monitor_without_vram_and_our_own_benchmark_are_no_strays(node):
    add_gpu_process(node, 900, 2, 0, LOGIN_CGROUP)
    add_gpu_process(node, 901, 3, 9 * GIB, "/system.slice/preflight-agent.service")
    node.write("/proc/901", {"cmdline": "\0".join(["python", *python_arguments(0), ""])})
    assert problems(inspect(node, checks={"gpu.processes": {"ignore_mib": 0}})) == {}


@pytest.mark.slow
def test_a_stray_is_named_by_pid_alone_also_in_a_snapshot(node, tmp_path):
    add_gpu_process(node, 900, 2, 9 * GIB, LOGIN_CGROUP)
    report = save_snapshot(make_inspector(node), tmp_path / "snapshot")
    assert problems(report) == {("gpu.processes", "node"): "warn"}
    assert mentions(only_finding(report, "gpu.processes").message, 900, "9.0 GiB", GPU)
    assert check_node(root=tmp_path / "snapshot").findings == report.findings
    with tarfile.open(tmp_path / "snapshot") as tar:
        kept = [tar.extractfile(m).read() for m in tar if m.name.startswith("proc/900/")]
    assert kept
    assert not any(word in text for text in kept for word in (b"train", b"1234"))
