"""Tests link state, rate and MTU, and how rails are told from spares."""

import shutil

import pytest

from preflight.checks.profile_learning import learn_rdma
from preflight.simulate.node import make_node
from tests.support.checking import only_finding, problems
from tests.support.messages import in_order
from tests.support.nics import (
    RAILS,
    ZERO_GID,
    add_storage_ports,
    inspect,
    node_for_checks,
    set_interface,
    set_port_files,
    set_site_nccl,
    set_user_nccl,
)

HALF_RATE = {"rate": "200 Gb/sec (2X NDR)"}


def make_uncabled(node, nic):
    node.set_port(nic, up=False)
    set_port_files(node, nic, {"gids/1": ZERO_GID})


def test_a_rail_that_goes_down_fails(node):
    node.set_port("ionic_3", up=False)
    report = inspect(node)
    assert problems(report) == {("rdma.link", "ionic_3"): "fail"}
    message = only_finding(report, "rdma.link", "ionic_3").message
    assert in_order(message, "port 1", "DOWN", "Polling", "ACTIVE")


def test_a_rail_that_never_came_up_fails_if_every_other_gpu_has_a_rail(node):
    make_uncabled(node, "ionic_3")
    assert problems(inspect(node)) == {("rdma.link", "ionic_3"): "fail"}


def test_a_spare_port_is_no_problem(tmp_path):
    node = make_node(tmp_path, gpus=4, nics=5)
    make_uncabled(node, "ionic_4")
    assert problems(inspect(node)) == {}


def test_ports_that_may_never_have_been_cabled_only_warn(node):
    for nic in RAILS:
        make_uncabled(node, nic)
    assert problems(inspect(node)) == {("rdma.link", nic): "warn" for nic in RAILS}


def test_the_profile_says_which_ports_are_rails(node):
    node.set_port("ionic_7", up=False)
    report = inspect(node, rdma={"rails": [*RAILS[:7], "ionic_8"]})
    assert problems(report) == {("rdma.link", "ionic_8"): "fail"}


@pytest.mark.parametrize("state", ["", "garbage", "4: ACTI"])
def test_a_garbled_state_is_unknown(node, state):
    node.write("/sys/class/infiniband/ionic_3/ports/1", {"state": state})
    assert only_finding(inspect(node), "rdma.link", "ionic_3").status == "unknown"


def test_the_sites_device_list_makes_a_port_a_spare_but_a_users_does_not(node):
    node.set_port("ionic_7", up=False)
    set_user_nccl(node, NCCL_IB_HCA="^ionic_7")
    assert only_finding(inspect(node), "rdma.link", "ionic_7").status == "fail"
    set_site_nccl(node, NCCL_IB_HCA="^ionic_7")
    assert only_finding(inspect(node), "rdma.link", "ionic_7").status == "pass"


def test_a_port_named_in_the_sites_nccl_ib_hca_is_a_rail_even_if_it_never_came_up(node):
    for nic in RAILS:
        make_uncabled(node, nic)
    set_site_nccl(node, NCCL_IB_HCA="ionic_0,ionic_1")
    assert problems(inspect(node)) == {("rdma.link", nic): "fail" for nic in RAILS[:2]}


def test_a_hung_nic_affects_only_its_own_findings(node, hang):
    hang("/sys/class/infiniband/ionic_3/ports/1/state")
    node.set_port("ionic_5", up=False)
    found = problems(inspect(node))
    assert found["rdma.link", "ionic_3"] == "unknown"
    assert found["rdma.link", "ionic_5"] == "fail"
    assert {component for _, component in found} == {"ionic_3", "ionic_5"}


def test_a_rail_at_half_rate_fails_even_if_every_hca_type_differs(node):
    types = {node.path(f"/sys/class/infiniband/{nic}/hca_type").read_text() for nic in RAILS}
    assert len(types) == len(RAILS)
    set_port_files(node, "ionic_3", HALF_RATE)
    report = inspect(node)
    assert problems(report) == {("rdma.rate", "ionic_3"): "fail"}
    message = only_finding(report, "rdma.rate", "ionic_3").message
    assert in_order(message, "200 Gb/s", 400, "ionic_0")


def test_half_the_ports_at_half_rate_only_warn(node):
    for nic in RAILS[:4]:
        set_port_files(node, nic, HALF_RATE)
    assert problems(inspect(node)) == {("rdma.rate", nic): "warn" for nic in RAILS[:4]}


def test_storage_ports_of_the_same_model_may_differ_from_the_rails(tmp_path):
    node = make_node(tmp_path, gpus=4, nics=6)
    set_port_files(node, "ionic_4", HALF_RATE)
    set_interface(node, 5, mtu=1500)
    set_port_files(node, "ionic_5", {"gids/1": ZERO_GID})
    assert only_finding(inspect(node), "rdma.mtu", "ionic_5").status != "fail"
    set_port_files(node, "ionic_5", HALF_RATE)
    assert problems(inspect(node)) == {}
    assert learn_rdma(node_for_checks(node)).rails == RAILS[:4]


def test_front_end_ports_of_another_model_are_not_rails(node):
    add_storage_ports(node)
    assert problems(inspect(node)) == {}
    assert learn_rdma(node_for_checks(node)).rails == RAILS


def test_one_rail_left_at_the_default_mtu_fails(node):
    set_interface(node, 3, mtu=1500)
    report = inspect(node)
    assert problems(report) == {("rdma.mtu", "ionic_3"): "fail"}
    message = only_finding(report, "rdma.mtu", "ionic_3").message
    assert in_order(message, "benic4p1", 1500, 1024, 9000, "ionic_0")


def test_interface_mtus_that_give_the_same_rdma_mtu_agree(node):
    set_interface(node, 3, mtu=4200)
    assert problems(inspect(node)) == problems(inspect(node, rdma={"mtu": 9000})) == {}


def test_a_low_mtu_on_every_rail_passes_and_shows_in_the_inventory(node):
    for slot in range(8):
        set_interface(node, slot, mtu=1500)
    report = inspect(node)
    assert problems(report) == {}
    assert {(nic.rate_gbps, nic.mtu) for nic in report.inventory.nics} == {(400, 1500)}


def test_a_learned_profile_passes_its_node_and_fails_one_with_every_rail_degraded(node):
    learned = learn_rdma(node_for_checks(node)).model_dump(exclude_none=True)
    assert problems(inspect(node, rdma=learned)) == {}
    for slot, nic in enumerate(RAILS):
        set_port_files(node, nic, {**HALF_RATE, "gids/1": ZERO_GID})
        set_interface(node, slot, mtu=1500)
    checks = ("rdma.rate", "rdma.mtu", "rdma.gid")
    expected = {(check, nic): "fail" for check in checks for nic in RAILS}
    assert problems(inspect(node, rdma=learned)) == expected


@pytest.mark.parametrize(
    ("file", "check"),
    [("rate", "rdma.rate"), ("gids/1", "rdma.gid"), ("gid_attrs/types/1", "rdma.gid")],
)
def test_a_file_that_is_empty_or_gone_is_unknown(node, file, check):
    set_port_files(node, "ionic_3", {file: ""})
    node.path(f"/sys/class/infiniband/ionic_4/ports/1/{file}").unlink()
    assert problems(inspect(node)) == {(check, nic): "unknown" for nic in RAILS[3:5]}


def add_copy_of_ionic_0(node, name, device):
    original = node.path("/sys/class/infiniband/ionic_0").resolve()
    shutil.copytree(
        original, node.path(f"/sys/class/infiniband/{name}"), ignore=lambda *_: ["device"]
    )
    node.write("/sys/bus/pci/devices/0000:f1:00.0", {"vendor": "0x1dd8", "device": device})
    node.write("/sys/bus/pci/devices/0000:f1:00.0", {"class": "0x020000"})
    node.link("/sys/bus/pci/devices/0000:f1:00.0/driver", "/sys/bus/pci/drivers/ionic")
    node.link(f"/sys/class/infiniband/{name}/device", "/sys/bus/pci/devices/0000:f1:00.0")


def test_a_storage_port_of_the_same_model_does_not_replace_a_gpus_rail(node):
    add_copy_of_ionic_0(node, "ionic_8", "0x1002")
    set_port_files(node, "ionic_3", {"rate": "100 Gb/sec (4X EDR)"})
    assert only_finding(inspect(node), "rdma.rate", "ionic_3").status == "fail"
    node.set_port("ionic_3", up=False)
    assert only_finding(inspect(node), "rdma.link", "ionic_3").status == "fail"


def test_a_hosts_virtual_functions_are_not_rails_unless_listed(node):
    add_copy_of_ionic_0(node, "ionic_8", "0x1003")
    card = node.path("/sys/class/infiniband/ionic_0/device").resolve().relative_to(node.root)
    node.link("/sys/bus/pci/devices/0000:f1:00.0/physfn", str(card))
    node.set_port("ionic_8", up=False)
    assert problems(inspect(node)) == {}
    listed = inspect(node, rdma={"rails": ["ionic_8"]})
    assert only_finding(listed, "rdma.link", "ionic_8").status == "fail"


@pytest.mark.parametrize("rails", [0, 4])
def test_an_unused_front_end_port_that_bounced_at_boot_does_not_fail(tmp_path, rails):
    node = make_node(tmp_path, nics=rails)
    add_storage_ports(node)
    set_port_files(node, "mlx5_1", {"counters/link_downed": 1})
    assert only_finding(inspect(node), "rdma.link", "mlx5_1").status == "warn"
