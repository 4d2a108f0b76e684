"""Slots and the serial numbers on labels, from the probes to the inventory."""

import struct
import tarfile
from collections import Counter

import pytest

from preflight.analysis.drift import configuration_id
from preflight.analysis.stragglers.cohorts import hardware_key
from preflight.checks.ainic.probe import probe_nicctl
from preflight.checks.pcie.fru_probe import PCI_SLOTS, read_slot, read_slot_names, read_vpd
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.machine import open_machine, root_folder
from preflight.model.report import Inventory
from preflight.policy.part_tracking import compare_parts
from preflight.simulate.node import (
    Pollara,
    bridges_above,
    gpu_address,
    make_node,
    nic_address,
    set_library_output,
    set_nicctl,
    swap_in_h100s,
)
from tests.support.checking import inspect, make_inspector, problems

GPU, NIC = f"{PCI_DEVICES}/{gpu_address(1)}", f"{PCI_DEVICES}/{nic_address(1)}"


@pytest.fixture
def node(tmp_path):
    return make_node(tmp_path / "n001", gpus=2, nics=2)


def vpd(serial):
    fields = b"PN\x12MCX75310AAS-NEAT  SN" + bytes([len(serial)]) + serial + b"RV\x01\xfe"
    return b"\x82\x04\x00card\x90" + struct.pack("<H", len(fields)) + fields + b"\x78"


def label(part):
    return part.slot, part.board_serial


def test_a_part_has_its_slot_and_serial_and_is_no_other_part_for_that(node):
    node.write(GPU, {"unique_id": "9a3f0c51d2e47b86", "serial_number": "692251001124"})
    set_nicctl(node, [Pollara(0), Pollara(1, serial="FPL25030049")])
    report = inspect(node)
    found = report.inventory
    assert list(map(label, found.gpus)) == [("OAM 0", None), ("OAM 1", "692251001124")]
    assert list(map(label, found.nics)) == [("slot 1", None), ("slot 2", "FPL25030049")]

    def unlabelled(parts):
        return [part.with_changes(slot=None, board_serial=None) for part in parts]

    before = found.with_changes(gpus=unlabelled(found.gpus), nics=unlabelled(found.nics))
    assert configuration_id(found) == configuration_id(before)
    for part in ("node", gpu_address(1), "ionic_1"):
        assert hardware_key(part, found) == hardware_key(part, before)
    changes = compare_parts(before, Inventory(), report)
    assert (changes.moves, changes.replaced, changes.missing.gpus) == ({}, set(), [])


@pytest.mark.parametrize("serial", ["0", "N/A", "a3f0c51d2e47b86", "9a3f0c51d2e47b86"])
def test_neither_a_placeholder_nor_the_chips_id_is_on_the_label(node, serial):
    node.write(GPU, {"serial_number": serial})
    assert inspect(node).inventory.gpus[1].board_serial is None


def test_a_card_has_a_slot_and_no_module_position(node):
    node.write(GPU, {"device": "0x740f"})  # an MI210, which has an XGMI id too
    node.write(f"{PCI_SLOTS}/12", {"address": gpu_address(1)[:-2]})
    assert inspect(node).inventory.gpus[1].slot == "slot 12"


def test_the_nearest_bridge_with_a_slot_of_its_own_gives_it(node):
    root_port, switch, port = bridges_above(1, nic_address(1))
    node.write(PCI_SLOTS, {"2-1/address": "0000:f0:00", "0/address": port[:-2]})
    node.write(f"{PCI_DEVICES}/{root_port}", {"label": "Root Port"})
    assert inspect(node).inventory.nics[1].slot is None
    node.write(f"{PCI_DEVICES}/{switch}", {"label": "SLOT 28"})
    assert inspect(node).inventory.nics[1].slot == "SLOT 28"
    node.write(PCI_SLOTS, {"38/address": port[:-2]})
    assert inspect(node).inventory.nics[1].slot == "slot 38"


def test_a_virtual_machines_slots_are_left_out(node):
    node.write("/proc", {"cpuinfo": "model name\t: AMD EPYC\nflags\t\t: fpu hypervisor"})
    assert inspect(node).inventory.nics[1].slot is None


def test_a_lost_gpu_keeps_its_position_and_serial(node):
    swap_in_h100s(node, 2)
    set_library_output(node, "nvml", {gpu_address(1): {"serial": "1655022005478", "module": 7}}, 2)
    inspector = make_inspector(node)
    inspector.inspect()
    node.command("nvml", '{"stuck": 10}')
    assert label(inspector.inspect().inventory.gpus[1]) == ("module 7", "1655022005478")
    node.write("/proc/sys/kernel/random", {"boot_id": "the next boot"})
    assert label(inspector.inspect().inventory.gpus[1]) == (None, None)


def test_vpd_and_slots_are_read_once_for_each_card(node, monkeypatch):
    node.write(NIC, {"vpd": vpd(b"MT2340J88735   "), "infiniband/ionic_1/node_guid": "a088:c201"})
    reads, read_file = Counter(), root_folder.read_file

    def count(location, path, *flags):
        reads[path] += 1
        return read_file(location, path, *flags)

    monkeypatch.setattr(root_folder, "read_file", count)
    inspector = make_inspector(node)
    inspector.recheck()
    assert reads[f"{NIC}/vpd"] == reads[f"{PCI_SLOTS}/2/address"] == 0
    for _ in range(2):
        assert label(inspector.inspect().inventory.nics[1]) == ("slot 2", "MT2340J88735")
    assert reads[f"{NIC}/vpd"] == reads[f"{PCI_SLOTS}/2/address"] == 1
    node.write(NIC, {"vpd": vpd(b"MT2340J88686"), "infiniband/ionic_1/node_guid": "a088:c202"})
    assert inspector.inspect().inventory.nics[1].board_serial == "MT2340J88686"


def test_vpd_that_hangs_costs_only_its_serial(node, hang, monkeypatch):
    monkeypatch.setattr("preflight.checks.frus.VPD_SECONDS", 0.1)
    hang(f"{NIC}/vpd")
    report = inspect(node)
    assert (problems(report), label(report.inventory.nics[1])) == ({}, ("slot 2", None))


@pytest.mark.parametrize("content", [b"", b"\xff" * 999, b"\0" * 999, vpd(b"MT2340J88735")[:40]])
def test_damaged_vpd_gives_no_serial(node, content):
    node.write(NIC, {"vpd": content})
    assert read_vpd(open_machine(node.root), nic_address(1)).board_serial is None


def test_real_vpd(node, captures):
    with tarfile.open(captures / "sysfs/edac-infiniband-pci-mixed.tar.gz") as tar:
        content = tar.extractfile(next(it for it in tar if it.name.endswith("/vpd"))).read()
    for byte in (b"\x82", b"\x90", b"\0"):  # the capture has lost its bytes beyond ASCII
        content = content.replace("\ufffd".encode(), byte, 1)
    node.write(NIC, {"vpd": content})
    fru = read_vpd(open_machine(node.root), nic_address(1))
    assert (fru.board_serial, fru.part_number) == ("6805CAF0CB12", "K53978-004")


@pytest.mark.slow
def test_real_slots(captures):
    machine = open_machine(captures / "sysfs/host-2socket-mlx4.tar.gz")
    names, devices = read_slot_names(machine), ("0000:82:00.0", "0000:02:00.0")
    assert [read_slot(machine, address, names) for address in devices] == ["slot 01", None]


def test_real_nicctl(node, captures):
    node.command("nicctl show card -j", (captures / "nic-tools/nicctl-show-card.json").read_text())
    fru = probe_nicctl(open_machine(node.root))["0000:44:00.0"].fru
    assert (fru.board_serial, fru.part_number) == ("FPL25030049", "POLLARA-1Q400P")
