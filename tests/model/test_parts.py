"""Finding and naming a node's parts."""

import pytest

from preflight.model.parts import NodeParts
from preflight.model.report import Inventory
from tests.support.messages import mentions

GPUS = [
    {"pci": f"0000:{n}0:00.0", "slot": f"OAM {7 - n}", "serial": f"unique{n}1"} for n in range(4)
]
NIC = {"name": "mlx5_0", "pci": "0000:11:00.0", "serial": "guid-1234", "board_serial": "MT2401"}
PARTS = NodeParts(Inventory(gpus=GPUS, nics=[NIC]))


def test_a_gpu_is_named_by_index_slot_serial_and_address():
    assert str(PARTS.find("0000:20:00.0")) == "GPU 2 (OAM 5, serial unique21, 0000:20:00.0)"


@pytest.mark.parametrize(
    ("component", "port"),
    [("mlx5_0", None), ("0000:11:00.0", None), ("mlx5_0:1", None), ("mlx5_0:2", "2")],
)
def test_a_nic_is_found_by_any_name_and_has_the_serial_on_its_label(component, port):
    part = PARTS.find(component)
    assert (part.name, part.serial, part.port) == ("mlx5_0", "MT2401", port)


def test_a_link_is_one_part_in_both_directions():
    link = PARTS.find("0000:30:00.0>0000:10:00.0")
    assert link == PARTS.find("0000:10:00.0>0000:30:00.0")
    assert (link.index, link.peer.index) == (1, 3)
    assert mentions(str(link), "OAM 6", "OAM 4")


@pytest.mark.parametrize("component", ["node", "", "numa0", "mlx5_1", "0000:10:00.0>", "mlx5_0>x"])
def test_anything_else_is_no_part(component):
    assert PARTS.find(component) is None


def test_a_placeholder_is_no_serial():
    inventory = Inventory(gpus=[{"pci": "0000:10:00.0", "serial": "0000000000"}])
    assert NodeParts(inventory).find("0000:10:00.0").serial is None


def test_missing_gpus_and_their_neighbours_keep_their_indexes():
    parts = NodeParts(Inventory(gpus=GPUS[1::2]), Inventory(gpus=[GPUS[2], GPUS[0]]))
    found = [parts.find(gpu["pci"]) for gpu in GPUS]
    assert [(gpu.index, gpu.is_missing) for gpu in found] == [(n, n % 2 == 0) for n in range(4)]
