"""Serial numbers, from the probes to the inventory."""

import pytest

from preflight.analysis.drift import configuration_id
from preflight.analysis.stragglers.cohorts import hardware_key
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.model.hardware import valid_serial
from preflight.simulate.node import gpu_address, make_node
from tests.support.checking import inspect

CHIP, GUID = "9a3f0c51d2e47b86", "0690:81ff:fe36:a1b0"


@pytest.mark.parametrize(
    "text",
    [
        *("", "0", "N/A", "Unknown", "Default string", "0123456789", "0x0000000000000000"),
        *("f" * 16, "0000:0000:0000:0000", "0200:00ff:fe00:0000", "7a" * 40, None, 7),
    ],
)
def test_a_placeholder_is_no_serial(text):
    assert valid_serial(text) is None


def test_serials_are_listed_and_do_not_change_a_nodes_peer_group(tmp_path):
    node = make_node(tmp_path, gpus=4, nics=2)
    without = inspect(node).inventory
    gpus = [f"{PCI_DEVICES}/{gpu_address(slot)}" for slot in range(4)]
    node.write(gpus[0], {"unique_id": CHIP, "serial_number": "692251001124"})
    node.write(gpus[1], {"serial_number": "692251001125"})
    node.write(gpus[2], {"serial_number": "0"})
    node.write(gpus[3], {"serial_number": "692251001127"})
    node.path(f"{gpus[3]}/unique_id").mkdir()  # there but unreadable, as during a reset
    node.write("/sys/class/infiniband/ionic_0", {"node_guid": GUID})
    node.write("/sys/class/infiniband/ionic_1", {"node_guid": "0000:0000:0000:0000"})

    found = inspect(node).inventory
    assert [gpu.serial for gpu in found.gpus] == [CHIP, "692251001125", None, None]
    assert [nic.serial for nic in found.nics] == [GUID, None]
    assert configuration_id(found) == configuration_id(without)
    for part in ("node", gpu_address(0), "ionic_0"):
        assert hardware_key(part, found) == hardware_key(part, without)
