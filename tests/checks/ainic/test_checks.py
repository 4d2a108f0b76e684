"""Tests the AI NIC checks on a simulated node."""

import pytest

from preflight.checks.profile_learning import learn_ainic
from preflight.simulate.node import (
    POLLARA,
    Pollara,
    add_device,
    make_node,
    nic_address,
    set_nicctl,
    set_verbs,
)
from tests.support.checking import advance_time, make_inspector, only_finding, problems, statuses
from tests.support.messages import numbers
from tests.support.nics import (
    AREAS,
    RAILS,
    inspect,
    node_for_checks,
    set_cards,
    set_site_nccl,
    set_user_nccl,
)

ALL_SLOTS = range(8)
CARD_3 = nic_address(3)
AFTER_A_POWER_CYCLE = {"no_drop": "", "pfc_bitmap": 0, "dcqcn": "Disabled"}


def on_every_card(check, status):
    return {(check, nic_address(slot)): status for slot in ALL_SLOTS}


def test_a_pollara_without_its_rdma_device_fails(node):
    node.path("/sys/class/infiniband/ionic_3").unlink()
    assert problems(inspect(node)) == {("ainic.driver", CARD_3): "fail"}


def test_a_pensando_front_end_nic_needs_no_rdma_device(node):
    add_device(node, 0, "0000:0b:00.0", POLLARA, "ionic")
    assert problems(inspect(node)) == {}


def test_cards_are_found_whatever_their_devices_are_called(node):
    names = [f"rdma{slot}" for slot in ALL_SLOTS]
    for old, new in zip(RAILS, names, strict=True):
        node.path(f"/sys/class/infiniband/{old}").rename(node.path(f"/sys/class/infiniband/{new}"))
    set_verbs(node, names)
    set_cards(node, [5], status="DOWN")
    assert problems(inspect(node)) == {("ainic.port", nic_address(5)): "fail"}


def test_a_card_that_fell_off_the_bus_warns_and_with_a_profile_fails(tmp_path):
    node = make_node(tmp_path, nics=7)
    assert problems(inspect(node)) == {("ainic.count", "node"): "warn"}
    assert problems(inspect(node, ainic={"count": 8})) == {("ainic.count", "node"): "fail"}
    assert problems(inspect(node, ainic={"count": 7})) == {}


def test_a_node_without_cards_is_skipped_unless_it_should_have_some(tmp_path):
    node = make_node(tmp_path, gpus=1, nics=0)
    assert {finding.status.value for finding in inspect(node).findings} == {"skip"}
    assert problems(inspect(node, ainic={"count": 1})) == {("ainic.count", "node"): "fail"}


def test_a_card_that_cannot_be_identified_is_not_called_missing(node):
    node.write(f"/sys/bus/pci/devices/{CARD_3}", {"vendor": ""})
    assert only_finding(inspect(node, ainic={"count": 8}), "ainic.count").status == "unknown"


def test_a_card_that_missed_a_firmware_update_warns(node):
    node.write("/sys/class/infiniband/ionic_3", {"fw_ver": "1.117.1-a-7"})
    assert problems(inspect(node)) == {("ainic.firmware", CARD_3): "warn"}


def test_host_software_must_match_the_firmwares_release_but_not_its_build(node):
    node.command("nicctl show version host-software", "nicctl : 1.117.5-a-56")
    assert problems(inspect(node)) == {}
    node.command("nicctl show version host-software", "nicctl : 1.117.1-a-63")
    assert problems(inspect(node)) == on_every_card("ainic.firmware", "warn")


@pytest.mark.parametrize(
    ("state", "check", "status"),
    [
        ({"status": "DOWN", "admin_state": "DOWN"}, "port", "fail"),
        ({"loopback": "MAC"}, "port", "warn"),
        ({"celsius": 78}, "port", "warn"),
        ({"pause_type": "LINK"}, "pfc", "fail"),
        ({"rx_pause": "disabled"}, "pfc", "fail"),
        ({"pfc_bitmap": 0x1}, "pfc", "fail"),
        ({"dcqcn": "Disabled"}, "dcqcn", "warn"),
        ({"cnp_dscp": 46}, "dcqcn", "warn"),
        ({"data_dscp": 24}, "traffic_class", "fail"),
        ({"classification": "PCP"}, "traffic_class", "warn"),
    ],
)
def test_one_card_that_differs_is_named(node, state, check, status):
    set_cards(node, [3], **state)
    assert problems(inspect(node)) == {(f"ainic.{check}", CARD_3): status}


def test_only_errors_that_fec_could_not_correct_count(node):
    checker = make_inspector(node)
    set_cards(node, [3], uncorrectable_words=500)
    assert problems(checker.inspect(AREAS)) == {}
    advance_time(checker, 60)
    set_cards(node, [3], uncorrectable_words=500, corrected_words=10**9)
    assert problems(checker.inspect(AREAS)) == {}
    set_cards(node, [3], uncorrectable_words=600)
    assert problems(checker.inspect(AREAS)) == {("ainic.fec", CARD_3): "warn"}


def test_settings_lost_on_every_card_fail_only_against_a_learned_profile(node):
    learned = learn_ainic(node_for_checks(node)).model_dump()
    assert learned == {"count": 8, "pfc": True, "dcqcn": True, "traffic_class": 104}
    assert problems(inspect(node, ainic=learned)) == {}
    set_cards(node, ALL_SLOTS, **AFTER_A_POWER_CYCLE)
    for profile, status in (({}, "warn"), (learned, "fail")):
        expected = on_every_card("ainic.pfc", status) | on_every_card("ainic.dcqcn", status)
        assert problems(inspect(node, ainic=profile)) == expected
    assert problems(inspect(node, ainic={"pfc": False, "dcqcn": False})) == {}


def test_a_site_may_make_priority_zero_its_lossless_one(node):
    set_cards(node, ALL_SLOTS, no_drop="0", pfc_bitmap=0x1)
    set_site_nccl(node, NCCL_IB_TC="40")
    report = inspect(node)
    assert statuses(report, "ainic.pfc") == statuses(report, "ainic.traffic_class") == {"pass"}


def test_a_lossy_traffic_class_warns_and_in_the_profile_fails(node):
    set_user_nccl(node, NCCL_IB_TC="96")
    assert problems(inspect(node)) == on_every_card("ainic.traffic_class", "warn")
    finding = only_finding(
        inspect(node, ainic={"traffic_class": 96}), "ainic.traffic_class", CARD_3
    )
    assert finding.status == "fail"
    assert numbers(finding.message) == [96, 24, 0, 3]
    assert "NCCL_IB_TC=104" in finding.remedy


def test_the_sites_traffic_class_has_to_be_lossless_on_every_card(node):
    set_site_nccl(node, NCCL_IB_TC="106")  # with an ECN bit
    set_cards(node, [3], data_dscp=24)
    assert problems(inspect(node)) == {("ainic.traffic_class", CARD_3): "fail"}


def test_a_card_that_nicctl_leaves_out_is_unknown(node):
    set_nicctl(node, [Pollara(slot) for slot in ALL_SLOTS if slot != 3])
    checks = ("port", "fec", "pfc", "dcqcn", "traffic_class")
    assert problems(inspect(node)) == {(f"ainic.{check}", CARD_3): "unknown" for check in checks}


def test_nicctl_checks_are_skipped_in_a_virtual_machine(node):
    for slot in ALL_SLOTS:
        node.write(f"/sys/bus/pci/devices/{nic_address(slot)}", {"device": "0x1003"})
    report = inspect(node)
    assert problems(report) == {}
    assert statuses(report, "ainic.pfc") == {"skip"}
