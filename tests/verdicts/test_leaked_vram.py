"""The hooks tell VRAM that an ended job has leaked from VRAM that a running job is using."""

import shutil
import tarfile

import pytest

from preflight import check_node
from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.checks.snapshot import save_snapshot
from preflight.model.units import GIB
from preflight.simulate.node import add_gpu_process, gpu_address
from tests.support import checking, gating
from tests.support.checking import make_inspector, problems
from tests.support.gating import ALL_GPUS, end_process

rig = gating.rig

V1 = "/slurm/uid_1234/job_4711/step_batch"
V2 = "/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0"
SLUID = "/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0"
DOCKER = "/system.slice/docker-4f2a.scope"
ESCAPED = "/system.slice/slurmd.service"
EVERY_GPU = set(map(gpu_address, range(8)))


def fill_vram(node, cgroup, slots=range(8)):
    for slot in slots:
        add_gpu_process(node, 900 + slot, slot, 171 * GIB, cgroup)


def end_steps(node):
    for name in node.path("/proc").glob("*/comm"):
        if name.read_text() == "slurmstepd\n":
            shutil.rmtree(name.parent)


def slurm_runs(rig, job, gres="gpu:1"):
    shown = f"JobId={job}\n   JobState=RUNNING Reason=None\n   TresPerNode=gres:{gres}\n"
    rig.slurm.set(**{f"job-{job}": shown})


@pytest.mark.parametrize("cgroup", [V1, V2, SLUID])
@pytest.mark.slow
def test_a_process_belongs_to_a_job_only_while_its_step_runs(node, tmp_path, cgroup):
    fill_vram(node, cgroup, [3])
    fill_vram(node, V2.replace("4711", "4712"), [4])
    for name, expected in (("running", {}), ("ended", {("gpu.processes", "node"): "warn"})):
        report = save_snapshot(make_inspector(node), tmp_path / name)
        assert problems(report) == expected
        assert check_node(root=tmp_path / name).findings == report.findings
        with tarfile.open(tmp_path / name) as tar:
            kept = [tar.extractfile(m).read() for m in tar if m.isfile() and "proc/" in m.name]
        assert not any(word in b"".join(kept) for word in (b"_471", b"_1234", b"s5K1", b"stepd"))
        end_steps(node)
        fill_vram(node, V2.replace("4711", "4712"), [4])


@pytest.mark.parametrize("cgroup", [V2, SLUID, DOCKER, ESCAPED])
@pytest.mark.slow
def test_an_exclusive_job_is_refused_until_a_cancelled_jobs_memory_is_back(rig, node, cgroup):
    fill_vram(node, cgroup)  # and its slurmstepd is stuck
    assert rig.in_local_mode().prolog(ALL_GPUS).action == "refuse"
    assert rig.check().start().agent.pending_tests.by_gpu.keys() == EVERY_GPU
    for slot in range(8):
        end_process(node, 900 + slot, slot)
    assert (rig.check().slurm.reason, rig.prolog(ALL_GPUS).action) == ("", "admit")


@pytest.mark.parametrize("cgroup", [V1, SLUID, DOCKER])
def test_the_epilog_sees_what_its_job_left_although_the_agent_restarted(rig, node, cgroup):
    fill_vram(node, cgroup, [3])
    fill_vram(node, DOCKER, [5])
    assert rig.in_local_mode().epilog("3", job="4711").action == "refuse"
    assert rig.agent.pending_tests.by_gpu.keys() == {gpu_address(3)}
    assert rig.prolog("3", job="4711").action == "refuse"  # it was requeued


@pytest.mark.slow
def test_a_shared_node_refuses_only_the_job_whose_gpu_is_taken(rig, node):
    fill_vram(node, V2, [3])
    end_steps(node)
    fill_vram(node, V2.replace("4711", "4712"), [0])
    fill_vram(node, DOCKER, [5])
    slurm_runs(rig, 4712)
    rig.in_local_mode()
    assert rig.prolog("1", job="1").action == rig.epilog("1", job="1").action == "admit"
    assert rig.prolog("3", job="2").action == rig.prolog("5", job="3").action == "refuse"
    assert rig.agent.pending_tests.by_gpu.keys() == {gpu_address(3), gpu_address(5)}


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_without_gres_a_job_that_has_the_whole_node_has_its_gpus(rig, node, hook):
    rig.slurm.set(gres="(null)", state="ALLOCATED" if hook == "prolog" else "IDLE+COMPLETING")
    fill_vram(node, V2)
    end_steps(node)
    assert (
        getattr(rig.in_local_mode(), hook)(job="4711" if hook == "epilog" else "41").action
        == "refuse"
    )


@pytest.mark.parametrize("cgroup", [V1, SLUID, DOCKER])
@pytest.mark.slow
def test_a_prolog_that_runs_late_or_again_leaves_its_job_alone(rig, node, cgroup):
    rig.in_local_mode().prolog(ALL_GPUS, job="4711")
    fill_vram(node, cgroup)
    assert rig.prolog(ALL_GPUS, job="4711").action == "admit"
    add_gpu_process(node, 800, 0, 0, SLUID)  # its batch step
    assert rig.start().prolog(ALL_GPUS, job="4711").action == "admit"


@pytest.mark.parametrize(("cgroup", "gpus"), [(V2, "3"), (V2, ALL_GPUS), (DOCKER, "3")])
def test_jobs_that_share_a_gpu_are_both_admitted(rig, node, cgroup, gpus):
    add_gpu_process(node, 800, 0, 0, V2)
    fill_vram(node, cgroup, [3])
    slurm_runs(rig, 4711, "shard:4")
    assert rig.in_local_mode().prolog(gpus).action == rig.epilog(gpus).action == "admit"


def test_a_container_on_a_partitioned_gpu_may_be_another_jobs(rig, node):
    shutil.copytree(node.path(f"{KFD_NODES}/9"), node.path(f"{KFD_NODES}/10"))
    rig.in_local_mode().prolog("8", job="4711")
    slurm_runs(rig, 4711)
    fill_vram(node, DOCKER, [7])
    assert rig.prolog(ALL_GPUS).action == "admit"


def test_many_small_processes_add_up(rig, node):
    for pid in range(900, 910):
        add_gpu_process(node, pid, 3, GIB, DOCKER)
    assert rig.in_local_mode().prolog(ALL_GPUS).action == "refuse"


def test_pods_on_a_node_without_slurm_are_not_a_fault(rig, node):
    fill_vram(node, "/kubepods.slice/kubepods-burstable.slice/cri-containerd-4f2a.scope")
    assert problems(checking.inspect(node)) == {}
    assert not rig.in_local_mode().check().agent.pending_tests.by_gpu
