"""Tests the GID tables of RoCE ports, with and without a pinned index."""

import pytest

from preflight.checks.profile_learning import learn_rdma
from tests.support.checking import only_finding, problems
from tests.support.messages import mentions
from tests.support.nics import (
    RAILS,
    ZERO_GID,
    inspect,
    node_for_checks,
    set_port_files,
    set_site_nccl,
    set_user_nccl,
)

ADDRESS = "0000:0000:0000:0000:0000:ffff:c000:0263"


def move_gid(node, nic, to):
    files = {f"gids/{index}": ZERO_GID for index in range(1, to)}
    set_port_files(node, nic, files | {f"gids/{to}": ADDRESS, f"gid_attrs/types/{to}": "RoCE v2"})


@pytest.mark.parametrize("slot", [4, 40])
def test_a_gid_that_moved_is_harmless_without_a_pin(node, slot):
    move_gid(node, "ionic_3", to=slot)
    report = inspect(node)
    assert problems(report) == {}
    assert mentions(
        only_finding(report, "rdma.gid", "ionic_3").message, f"GID {slot}", "192.0.2.99"
    )


def test_a_gid_that_left_a_pinned_index_fails_unless_only_a_user_pinned_it(node):
    move_gid(node, "ionic_3", to=4)
    assert problems(inspect(node, rdma={"gid_index": 1})) == {("rdma.gid", "ionic_3"): "fail"}
    set_user_nccl(node, NCCL_IB_GID_INDEX="1")
    assert problems(inspect(node)) == {("rdma.gid", "ionic_3"): "warn"}
    set_site_nccl(node, NCCL_IB_GID_INDEX="1")
    finding = only_finding(inspect(node), "rdma.gid", "ionic_3")
    assert finding.status == "fail"
    assert mentions(finding.remedy, "index 4")


def test_a_gid_index_is_learned_only_if_one_is_pinned(node):
    assert learn_rdma(node_for_checks(node)).gid_index is None
    set_site_nccl(node, NCCL_IB_GID_INDEX="1")
    assert learn_rdma(node_for_checks(node)).gid_index == 1


def test_a_pin_of_minus_one_leaves_the_choice_to_the_library(node):
    set_site_nccl(node, NCCL_IB_GID_INDEX="-1")
    assert problems(inspect(node)) == {}


@pytest.mark.parametrize(
    ("pin", "status", "label"), [(1, "fail", "link-local"), (2, "fail", "v1"), (3, "pass", "v2")]
)
def test_a_pinned_gid_must_be_both_routable_and_roce_v2(node, pin, status, label):
    files = {f"gids/{i}": gid for i, gid in enumerate(["fe80::1", "fe80::1", ADDRESS, ADDRESS])}
    kinds = {f"gid_attrs/types/{i}": kind for i, kind in enumerate(["IB/RoCE v1", "RoCE v2"] * 2)}
    set_port_files(node, "ionic_3", files | kinds)
    finding = only_finding(inspect(node, rdma={"gid_index": pin}), "rdma.gid", "ionic_3")
    assert finding.status == status
    assert f"{label})" in finding.message


def test_a_rail_that_lost_its_address_fails(node):
    set_port_files(node, "ionic_3", {"gids/1": ZERO_GID})
    assert problems(inspect(node)) == {("rdma.gid", "ionic_3"): "fail"}


def test_rails_that_all_lack_an_address_may_be_on_a_flat_network(node):
    for nic in RAILS:
        set_port_files(node, nic, {"gids/1": ZERO_GID})
    assert problems(inspect(node)) == {("rdma.gid", nic): "warn" for nic in RAILS}
    assert problems(inspect(node, rdma={"routed": False, "gid_index": 0})) == {}
