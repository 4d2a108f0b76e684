"""Tests libibverbs, NCCL_IB_HCA and GPU-direct RDMA."""

import ctypes.util
import errno
import tarfile

import pytest

from preflight.checks.kernel.probe import LOG_CLOCK
from preflight.checks.profile_learning import learn_rdma
from preflight.checks.rdma import software_probe
from preflight.checks.snapshot import save_snapshot
from preflight.machine import ProbeState, open_machine
from preflight.simulate.node import PEER_MEMORY, gpu_address, make_node, set_verbs, swap_in_h100s
from tests.support.checking import make_inspector, only_finding, problems
from tests.support.gpu_libraries import WithRealLibraries, compile_library
from tests.support.kernel_logs import KernelRingBuffer
from tests.support.messages import in_order
from tests.support.nics import RAILS, inspect, node_for_checks, set_site_nccl, set_user_nccl

WRONG_ABI = (
    "libibverbs: Warning: Driver ionic does not support the kernel ABI of 4 (supports 1 to 1)"
)


def test_a_provider_with_the_wrong_abi_blames_the_image_and_does_not_drain(node):
    set_verbs(node, [], stderr=WRONG_ABI)
    report = inspect(node, rdma={"rails": RAILS})
    assert problems(report) == {("rdma.verbs", "node"): "warn"}
    assert "kernel ABI of 4" in only_finding(report, "rdma.verbs").message
    assert "image" in only_finding(report, "rdma.verbs").remedy


def test_a_kernel_without_its_verbs_module_fails(node):
    set_verbs(node, [])
    assert problems(inspect(node)) == {("rdma.verbs", "node"): "warn"}
    node.path(software_probe.VERBS_ABI_FILE).unlink()
    assert problems(inspect(node)) == {("rdma.verbs", "node"): "fail"}


@pytest.mark.parametrize(
    ("stdout", "code"), [('{"devices": null}', 0), ("", None), ("", -11), ("nonsense", 0)]
)
def test_a_library_that_is_missing_hangs_or_crashes_is_unknown(node, stdout, code):
    node.command(software_probe.VERBS_QUERY, stdout, code)
    assert problems(inspect(node)) == {("rdma.verbs", "node"): "unknown"}


@pytest.mark.skipif(not ctypes.util.find_library("ibverbs"), reason="needs libibverbs")
def test_the_real_library_lists_no_device_that_sysfs_lacks():
    machine = open_machine(None)
    in_sysfs = machine.list_dir("/sys/class/infiniband")
    listed = software_probe.probe_verbs(machine).devices
    assert set(listed) <= set(in_sysfs if isinstance(in_sysfs, list) else [])


@pytest.mark.parametrize("value", ["ionic", "=ionic_0:1,ionic_1", "^mlx5", "^=ionic_7", "ionic_0,"])
def test_every_form_of_a_valid_device_list_passes(node, value):
    set_user_nccl(node, NCCL_IB_HCA=value)
    assert only_finding(inspect(node), "rdma.selection").status == "pass"


@pytest.mark.parametrize("value", ["mlx5", "=ionic", "ionic_0:2", "^ionic"])
def test_a_list_that_selects_nothing_fails_only_if_it_is_the_sites(node, value):
    set_user_nccl(node, NCCL_IB_HCA=value)
    assert problems(inspect(node)) == {("rdma.selection", "node"): "warn"}
    set_site_nccl(node, NCCL_IB_HCA=value)
    assert problems(inspect(node)) == {("rdma.selection", "node"): "fail"}


def test_only_the_file_that_the_gpus_own_library_reads_counts(node):
    node.write("/etc", {"nccl.conf": "NCCL_IB_HCA=mlx5", "rccl.conf": "NCCL_IB_HCA=ionic"})
    assert problems(inspect(node)) == {}
    swap_in_h100s(node)
    assert problems(inspect(node)) == {("rdma.selection", "node"): "fail"}


def test_a_name_that_matches_nothing_warns(node):
    set_site_nccl(node, NCCL_IB_HCA=",".join([*RAILS, "ionic_8"]))
    finding = only_finding(inspect(node, rdma={"ignore": ["ionic_0"]}), "rdma.selection")
    assert finding.status == "warn"
    assert [finding.message.count(name) for name in ("ionic_7", "ionic_8")] == [1, 2]


def test_a_snapshot_holds_only_the_network_variables_of_rccl_conf(node, tmp_path):
    set_site_nccl(node, NCCL_IB_HCA="ionic", NCCL_DEBUG_FILE="/home/somebody/log")
    save_snapshot(make_inspector(node), tmp_path / "snapshot.tar.gz")
    with tarfile.open(tmp_path / "snapshot.tar.gz") as archive:
        assert archive.extractfile("etc/rccl.conf").read() == b"NCCL_IB_HCA=ionic"


def test_missing_peer_memory_warns_and_with_a_learned_profile_fails(node):
    learned = learn_rdma(node_for_checks(node)).model_dump(exclude_none=True)
    node.path(PEER_MEMORY).unlink()
    assert problems(inspect(node)) == {("rdma.gpu_direct", "node"): "warn"}
    assert problems(inspect(node, rdma=learned)) == {("rdma.gpu_direct", "node"): "fail"}


def test_peer_memory_that_is_built_into_the_kernel_counts(node):
    node.path(PEER_MEMORY).unlink()
    node.command(software_probe.SYMBOL_QUERY, "", code=0)
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "pass"


def test_dma_buf_counts_where_it_is_both_built_and_switched_on(node):
    node.path(PEER_MEMORY).unlink()
    config = f"config-{node.path('/proc/sys/kernel/osrelease').read_text().strip()}"
    node.write("/boot", {config: "CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y"})
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "warn"
    set_site_nccl(node, NCCL_DMABUF_ENABLE="1")
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "pass"
    node.write("/boot", {config: "CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set"})
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "warn"


def test_the_kernel_config_is_found_beside_the_modules_if_not_in_boot(node):
    node.path(PEER_MEMORY).unlink()
    set_site_nccl(node, NCCL_DMABUF_ENABLE="1")
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "unknown"
    options = "CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y"
    node.write("/usr/lib/modules/6.8.0-60-generic", {"config": options})
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "pass"


def test_an_update_that_swaps_nvidias_peer_memory_module_is_noticed(tmp_path):
    node = make_node(tmp_path, gpus=1, nics=1)
    h100 = {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"}
    node.write(f"/sys/bus/pci/devices/{gpu_address(0)}", h100)
    node.write("/sys/module/nvidia_peermem", {"version": "550.54.15"})
    assert only_finding(inspect(node), "rdma.gpu_direct").status == "pass"
    finding = only_finding(inspect(node, rdma={"gpu_direct": "nv_mem"}), "rdma.gpu_direct")
    assert finding.status == "warn"
    assert in_order(finding.message, "nvidia_peermem", "nv_mem")


FAKE_LIBIBVERBS = """
#include <errno.h>
static char *names[] = {"ionic_1", 0};
void *ibv_get_device_list(int *count) { *count = 1; return names; }
char *ibv_get_device_name(char *device) { return device; }
void *ibv_open_device(char *device) { return device; }
void *ibv_create_cq(void *context) {
    if (!strcmp(getenv("CQ"), "hang")) sleep(60);
    errno = atoi(getenv("CQ"));
    return errno ? 0 : context;
}
"""


@pytest.mark.parametrize(
    ("answer", "status"),
    [(0, "pass"), (errno.EIO, "fail"), ("hang", "fail"), (errno.ENOMEM, "unknown")],
)
def test_a_rail_that_logged_an_error_must_create_a_completion_queue(
    node, tmp_path, monkeypatch, answer, status
):
    compile_library(tmp_path / "lib/libibverbs.so.1", FAKE_LIBIBVERBS)
    monkeypatch.setattr(
        software_probe,
        "_VERBS_COMMAND",
        ("env", f"LD_LIBRARY_PATH={tmp_path}/lib", f"CQ={answer}", *software_probe._VERBS_COMMAND),
    )
    monkeypatch.setattr(software_probe, "VERBS_SECONDS", 2 if answer == "hang" else 12)
    node.answer(LOG_CLOCK, 200)
    KernelRingBuffer(node).log(
        "infiniband ionic_1: admincq event 2", "infiniband ionic_2: qp 3 msn cqe with error"
    )
    report = make_inspector(node).inspect(["rdma"], WithRealLibraries(node.root, ProbeState()))
    finding = only_finding(report, "rdma.responsive")
    assert (finding.component, finding.status.value) == ("ionic_1", status)
