"""`preflight verify` without torch: what a node sends, and how the leader waits for it."""

import errno
from threading import Event
from types import SimpleNamespace

import pytest

from preflight.bench.worker.pipes import MAX_VALUE_BYTES
from preflight.checks.base import NEEDS_ROOT, Node
from preflight.checks.facts import gather_facts
from preflight.fabric import node_tests
from preflight.fabric.dispatch import Dispatcher, RunRecord
from preflight.fabric.local_nics import LocalNics
from preflight.fabric.membership import Membership
from preflight.fabric.messages import TaskReply
from preflight.fabric.node_tests import NodeTests, summarise
from preflight.fabric.startup import read_rank_info
from preflight.fabric.verify import run_node_tests
from preflight.machine import files, open_machine, root_folder
from preflight.model.errors import PreflightError
from preflight.model.fabric import FabricRun
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.model.verification import VERIFY_CHECK, NodeResult
from tests.support.checking import inspect
from tests.support.fabric_runs import run_json
from tests.support.reports import finding, report

GPUS = ["0000:05:00.0", "0000:15:00.0"]
PASSED = report(findings=[finding("pass", "bench.gemm", GPUS[0])])


def checks(*findings):
    return report(findings=findings, inventory={"gpus": [{"pci": pci} for pci in GPUS]})


def test_no_launcher_is_needed_unless_the_job_has_other_nodes():
    assert read_rank_info({}, may_be_alone=True).node_count == 1
    with pytest.raises(PreflightError, match="srun"):
        read_rank_info({"SLURM_JOB_NUM_NODES": "4"}, may_be_alone=True)


def test_a_check_that_may_not_read_its_file_is_listed_as_not_run(node, monkeypatch):
    def read_file(location, path, *more, real=root_folder.read_file):
        denied = files.gap_from_error(OSError(errno.EACCES, "denied"), path)
        return denied if path == "/proc/meminfo" else real(location, path, *more)

    monkeypatch.setattr(root_folder, "read_file", read_file)
    checked = inspect(node)
    assert [f.check for f in checked.findings if f.code == NEEDS_ROOT] == ["host.memory"]
    result = summarise(checked, PASSED, [], cpus=1)
    assert (list(result.not_run), result.findings) == (["host.memory"], [])


def test_another_jobs_gpu_fails_nothing_but_one_that_lost_its_driver_does():
    hot, lost = (finding("fail", check, GPUS[1]) for check in ("gpu.temperature", "gpu.driver"))
    result = summarise(checks(hot, lost), PASSED, GPUS[1:], cpus=1)
    assert ([f.check for f in result.findings], result.is_shared) == (["gpu.driver"], True)
    assert len(summarise(checks(hot, lost), PASSED, [], cpus=1).findings) == 2


def test_if_torch_sees_no_gpu_their_checks_count_and_no_benchmark_passes():
    result = summarise(checks(finding("fail", "gpu.ecc", GPUS[1])), PASSED, GPUS, cpus=1)
    assert ([f.check for f in result.findings], result.passed) == (["gpu.ecc", VERIFY_CHECK], [])


def test_a_flood_of_warnings_fits_in_one_message_and_hides_no_failure():
    long = {"message": "m" * 2000, "remedy": "r" * 2000}
    warnings = (finding("warn", component=f"port{number}", **long) for number in range(1000))
    result = summarise(checks(*warnings, finding("fail", "gpu.ecc")), PASSED, [], cpus=1)
    assert result.findings[0].check == "gpu.ecc"
    assert len(TaskReply(self_test=result).model_dump_json()) < MAX_VALUE_BYTES


def test_a_node_answers_while_its_benchmark_runs_and_a_bug_is_not_its_fault(node, monkeypatch):
    may_end = Event()

    def crash(*_):
        may_end.wait(30)
        raise ZeroDivisionError

    monkeypatch.setattr(node_tests, "Inspector", crash)
    nics = LocalNics(Node(gather_facts(open_machine(node.root)), Profile()), [])
    tests = NodeTests(nics, Settings())
    assert tests.result(1, 0) is None
    may_end.set()
    assert [(f.status, f.code) for f in tests.result(1, 30).findings] == [
        ("unknown", "inconclusive")
    ]


def test_the_leader_waits_for_a_slow_node_and_names_the_dead_and_the_hung():
    run = FabricRun.model_validate(run_json("n[0-4]"))
    done, busy = TaskReply(self_test=NodeResult(cpus=1)), TaskReply()
    # n0 is quick, n1 is slow, n2 dies, n3 hangs, and n4 runs another version.
    replies = iter([{0: done, 1: busy, 2: busy, 3: busy, 4: None}, {1: done, 3: busy}])
    channel = SimpleNamespace(send=len, collect=lambda *_: next(replies, {3: busy}))
    record = RunRecord(run, Membership("gloo"), is_storable=False)
    dispatcher = Dispatcher(channel, record, dict.fromkeys(run.nodes), 0, print)

    assert list(run_node_tests(dispatcher, 1, timeout=0.1, bench_timeout=0.1)) == ["n0", "n1"]
    faults = {absence.node: absence.is_fault for absence in record.absences.values()}
    assert (faults, dispatcher.listening) == ({"n2": True, "n3": True, "n4": False}, ["n0", "n1"])
