"""The XGMI mesh, link states and link errors."""

import shutil

import pytest

from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.checks.recorder import Recorder
from preflight.machine import open_machine
from preflight.simulate.node import gpu_address, make_node, set_library_output
from tests.support.checking import inspect, make_inspector, only_finding, problems, statuses

GPU = gpu_address(2)
DEVICE = f"/sys/bus/pci/devices/{GPU}"


def cut_links(node, slot, *others):
    for one, other in [*((slot, peer) for peer in others), *((peer, slot) for peer in others)]:
        for link in node.path(f"{KFD_NODES}/{one + 2}/io_links").iterdir():
            if f"node_to {other + 2}\n" in (link / "properties").read_text():
                shutil.rmtree(link)


def set_device_id(node, device):
    for gpu in map(gpu_address, range(8)):
        node.write(f"/sys/bus/pci/devices/{gpu}", {"device": device})


def test_a_missing_link_fails_both_its_ends(node):
    cut_links(node, 2, 5)
    report = inspect(node)
    assert problems(report) == {("xgmi.mesh", GPU): "fail", ("xgmi.mesh", gpu_address(5)): "fail"}
    assert gpu_address(5) in only_finding(report, "xgmi.mesh", GPU).message


def test_only_the_gpu_without_any_link_fails(node):
    cut_links(node, 2, *range(8))
    assert problems(inspect(node)) == {("xgmi.mesh", GPU): "fail"}


@pytest.mark.parametrize("device", ["0x740f", "0x74a2", "0x74b5"], ids=["MI210", "MI308X", "guest"])
def test_a_mesh_that_need_not_be_full_fails_only_by_profile(node, device):
    set_device_id(node, device)
    cut_links(node, 2, 5)
    assert only_finding(inspect(node), "xgmi.mesh", GPU).status == "warn"
    assert only_finding(inspect(node, gpu={"xgmi_peers": 7}), "xgmi.mesh", GPU).status == "fail"


def test_a_lone_gpu_has_no_mesh(tmp_path):
    report = inspect(make_node(tmp_path, gpus=1, nics=0))
    assert statuses(report, "xgmi.mesh") == statuses(report, "xgmi.links") == {"skip"}


def test_an_unreadable_link_is_not_a_missing_one(node):
    node.write(f"{KFD_NODES}/4/io_links/3", {"properties": ""})
    assert problems(inspect(node)) == {("xgmi.mesh", GPU): "unknown"}


@pytest.mark.parametrize(
    ("links", "status"),
    [
        ("XUUUDUUU", "fail"),
        ("DUUUUUUU", "pass"),  # the spare port
        ("XUUUXUUU", "warn"),
        ("XUUU?UUU", "unknown"),
        ("DDDDDDDD", "unknown"),
        ("XDUU", "unknown"),  # from an amdsmi that sees four GPUs
        ("XXXXXXXX", "skip"),
        (None, "skip"),
    ],
)
def test_link_states_are_evaluated_against_the_mesh(node, links, status):
    set_library_output(node, "amdsmi", {GPU: {"links": links}})
    assert only_finding(inspect(node), "xgmi.links", GPU).status == status


@pytest.mark.parametrize("links", ["DDDDDDDD", "XDUU"])
def test_unreliable_link_states_are_skipped_in_a_vm(node, links):
    set_device_id(node, "0x74b5")
    set_library_output(node, "amdsmi", {GPU: {"links": links}})
    assert only_finding(inspect(node), "xgmi.links", GPU).status == "skip"


def test_errors_come_from_ras_and_the_file_that_clears_itself_is_left_alone(node):
    node.write(DEVICE, {"xgmi_error": 0, "ras/xgmi_wafl_err_count": "ue: 1\nce: 0"})
    recorder = Recorder(open_machine(node.root))
    report = make_inspector(node).inspect(machine=recorder)
    assert not [path for path in recorder.files if path.endswith("xgmi_error")]
    assert problems(report) == {("xgmi.errors", GPU): "fail"}
    assert only_finding(report, "xgmi.errors", GPU).event


def test_a_missing_error_counter_is_unknown(node):
    node.path(f"{DEVICE}/ras/xgmi_wafl_err_count").unlink()
    assert problems(inspect(node)) == {("xgmi.errors", GPU): "unknown"}
