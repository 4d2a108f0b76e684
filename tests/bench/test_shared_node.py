"""Benchmarks on a node that other processes or other jobs use too."""

import os
import shutil
from contextlib import nullcontext

import pytest

from preflight.bench.other_processes import OtherProcesses
from preflight.bench.outcome import REBOOT_AND_RETEST, Outcome, unfinished
from preflight.bench.plan import BenchRequest, make_plan
from preflight.bench.worker.boot import python_arguments
from preflight.checks.facts import gather_facts
from preflight.checks.gpu.kfd_probe import KFD, KFD_NODES
from preflight.machine import open_machine
from preflight.model.units import GIB, MIB
from preflight.simulate.node import CPU_NODES, add_gpu_process, gpu_address, make_node
from tests.support.benchmarks import after_each_call, bench, fake_gpus, python_with
from tests.support.checking import problems, statuses
from tests.support.reports import finding

PID = 5_000_000  # over the kernel's limit, so that it is never this process's


@pytest.fixture
def node(tmp_path):
    return make_node(tmp_path / "n001", gpus=4, nics=0)


def read(node):
    return gather_facts(open_machine(node.root))


def watch(node, slots=(0, 1)):
    facts = read(node)
    gpus = [facts.gpus.devices[slot] for slot in slots]
    return OtherProcesses(open_machine(node.root), gpus, facts)


def is_disturbed(others, node):
    others.observe(read(node))
    hang = unfinished("bench.gemm", "it hung", REBOOT_AND_RETEST)
    return others.invalidate(Outcome([hang])).findings[0].code == "inconclusive"


def test_our_own_workers_and_small_daemons_disturb_nothing(node):
    others = watch(node)
    add_gpu_process(node, PID, 0, GIB)
    node.write(f"/proc/{PID}", {"status": f"State:\tR\nPPid:\t{PID + 9}"})
    node.write(f"/proc/{PID + 9}", {"status": f"PPid:\t{os.getpid()}", "cmdline": "apptainer"})
    add_gpu_process(node, PID + 1, 1, GIB, "/system.slice/docker-1.scope")
    node.write(f"/proc/{PID + 1}", {"cmdline": "\0".join(["python", *python_arguments(0)])})
    add_gpu_process(node, PID + 2, 1, 4 * MIB)
    assert not is_disturbed(others, node)

    add_gpu_process(node, PID + 3, 1, GIB)
    node.write(f"/proc/{PID + 3}", {"cmdline": "python -c ...  # preflight worker of 1."})
    assert is_disturbed(others, node)


def test_processes_outside_our_pid_namespace_are_counted(node):
    shutil.rmtree(node.path("/proc/2"))  # only the host's namespace has kthreadd
    others, seen = watch(node), []
    for number in range(3):
        add_gpu_process(node, PID + number, number % 2, GIB)
        shutil.rmtree(node.path(f"/proc/{PID + number}"))
        seen.append(is_disturbed(others, node))
    assert seen == [False, False, True]
    assert is_disturbed(watch(node, slots=[1]), node)  # it was there before any of ours


def test_a_job_on_a_gpu_that_our_cgroup_hides_disturbs_nothing(node):
    add_gpu_process(node, PID, 3, GIB)
    node.path(f"{KFD_NODES}/{CPU_NODES + 3}/properties").unlink()
    assert not is_disturbed(watch(node), node)


def test_the_memory_of_a_gpu_in_use_is_not_tested(node):
    add_gpu_process(node, PID, 3, GIB)
    request = BenchRequest(only=["memtest"])
    assert make_plan(read(node), request).steps == []
    assert len(make_plan(read(node), request, [gpu_address(0)]).steps) == 1


@pytest.mark.slow
def test_a_process_that_comes_and_goes_voids_the_figures_but_no_wrong_result(node, monkeypatch):
    def poll_while_it_runs(monitor):
        add_gpu_process(node, PID, 1, GIB)
        monitor.poll()
        shutil.rmtree(node.path(f"{KFD}/proc/{PID}"))
        return nullcontext()

    monkeypatch.setattr("preflight.bench.runner.LoadMonitor.polling", poll_while_it_runs)
    fault = after_each_call("torch.mm", "if current[0] == 2 and args[0].max() > 9: result += 4096")
    report = bench(node, python_with(fake_gpus(0, 1, 2, 3), fault), only=["gemm", "checksum"])
    assert problems(report) == {
        **{("bench.gemm", gpu_address(slot)): "unknown" for slot in range(4)},
        ("bench.checksum", gpu_address(2)): "fail",
    }
    assert {f.code for f in report.findings if f.check == "bench.gemm"} == {"inconclusive"}
    assert (report.measurements, len(report.checksums)) == ([], 80)


@pytest.mark.slow
def test_a_job_tests_its_own_gpus_and_clears_only_their_faults(node, server):
    add_gpu_process(node, PID, 0, GIB)
    ours = {gpu_address(1), gpu_address(3)}
    only = ["allreduce", "gemm", "xgmi", "hostcopy", "hostmem", "rdma", "nicloop"]
    report = bench(node, python_with(fake_gpus(3, 1)), only=only, allocated_only=True)
    assert problems(report) == {}
    assert {m.metric for m in report.measurements} == {"gemm.bf16", "xgmi.copy"}
    passed = [f for f in report.findings if f.status == "pass"]
    assert {end for f in passed for end in f.component.split(">")} == ours
    assert {f.component for f in passed if f.check == "bench.allreduce"} == ours
    assert all(statuses(report, f"bench.{name}") == {"skip"} for name in only[3:])

    parts = [gpu_address(0), gpu_address(1), "node"]
    faults = [finding("fail", "kernel.gpu", part, event="e") for part in parts]
    faults.append(finding("fail", "bench.allreduce", "node", event="e"))
    server.post(findings=faults, simulated=True)
    server.post(**report.model_dump(mode="json", include={"findings", "inventory", "simulated"}))
    left = {(entry["check"], entry["component"]) for entry in server.get("nodes/n001")["problems"]}
    assert left == {("kernel.gpu", parts[0]), ("kernel.gpu", "node"), ("bench.allreduce", "node")}


@pytest.mark.slow
def test_a_job_with_no_gpu_measures_nothing(node):
    report = bench(node, only=["gemm", "hostmem", "rdma"], allocated_only=True)
    assert ([f.code for f in report.findings], report.measurements) == (["inconclusive"] * 3, [])
