"""Writes a simulated node's Pollara NICs, with the output of `nicctl` and libibverbs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from preflight.checks.rdma import software_probe
from preflight.simulate.node_files import SimulatedNode
from preflight.simulate.pci import add_device, nic_address

POLLARA = (0x1DD8, 0x1002, 0x020000)
FIRMWARE = "1.117.5-a-45"
PEER_MEMORY = "/sys/kernel/mm/memory_peers/amdkfd/version"


@dataclass(frozen=True)
class Pollara:
    """The part of one card's state that only `nicctl` shows. The defaults are healthy."""

    slot: int
    status: str = "UP"
    admin_state: str = "UP"
    loopback: str = "NONE"
    celsius: int = 45
    pause_type: str = "PFC"
    rx_pause: str = "enabled"
    classification: str = "DSCP"
    data_dscp: int = 26
    forced_dscp: int | None = None
    no_drop: str = "3"
    pfc_bitmap: int = 0x8
    dcqcn: str = "Enabled"
    cnp_dscp: int = 48
    uncorrectable_words: int = 0
    corrected_words: int = 0
    firmware: str = FIRMWARE
    serial: str = "SIMULATED"

    @property
    def id(self) -> str:
        return f"00000000-0000-0000-0000-{self.slot:012x}"


def interface_name(slot: int) -> str:
    """Return the name of the network interface of the NIC in a slot."""
    return f"benic{slot + 1}p1"


def add_nics(node: SimulatedNode, count: int) -> None:
    """Add healthy Pollara NICs, with RoCE ports that are up."""
    for slot in range(count):
        _add_nic(node, slot)
    if count:
        node.write("", {PEER_MEMORY: "1.0", software_probe.VERBS_ABI_FILE: 6})
        node.command(software_probe.SYMBOL_QUERY, "", code=1)
        set_verbs(node, [f"ionic_{slot}" for slot in range(count)])
        set_nicctl(node, [Pollara(slot) for slot in range(count)])


def _add_nic(node: SimulatedNode, slot: int) -> None:
    name, interface = f"ionic_{slot}", interface_name(slot)
    function = add_device(node, slot, nic_address(slot), POLLARA, "ionic")
    path = f"{function}/infiniband/{name}"
    node.write(path, {"hca_type": f"host {name}", "fw_ver": FIRMWARE})  # as rdma-ndd leaves it
    node.write(
        f"{path}/ports/1",
        {
            "link_layer": "Ethernet",
            "rate": "400 Gb/sec (4X NDR)",
            "gids/0": f"fe80:0000:0000:0000:0690:81ff:fe00:{slot:04x}",
            "gids/1": f"0000:0000:0000:0000:0000:ffff:c000:02{slot + 1:02x}",
            "gids/2": ":".join(["0000"] * 8),
            **{f"gid_attrs/types/{index}": "RoCE v2" for index in (0, 1)},
            **{f"gid_attrs/ndevs/{index}": interface for index in (0, 1)},
            "hw_counters/req_tx_retry_excd_err": 0,
            "hw_counters/req_rx_pkt_seq_err": 0,
        },
    )
    node.write(f"{function}/net/{interface}", {"mtu": 9000, "carrier_down_count": 1})
    node.link(f"/sys/class/net/{interface}", f"{function}/net/{interface}")
    node.link(f"{path}/device", function)
    node.link(f"/sys/class/infiniband/{name}", path)
    node.set_port(name, up=True)


def set_verbs(node: SimulatedNode, devices: Sequence[str] | None, stderr: str = "") -> None:
    """Set the devices that libibverbs lists. None means that the library is not installed."""
    node.command(software_probe.VERBS_QUERY, json.dumps({"devices": devices}), stderr=stderr)


def set_nicctl(node: SimulatedNode, cards: Sequence[Pollara]) -> None:
    """Set the output of every `nicctl show` command to describe these cards."""

    def as_json(describe: Callable[[Pollara], dict[str, object]]) -> str:
        return json.dumps({"nic": [{"id": card.id, **describe(card)} for card in cards]})

    def as_text(describe: Callable[[Pollara], str]) -> str:
        # The address in a heading is that of the card's bridge, not of its Ethernet function.
        return "".join(
            f"NIC  : {card.id} (0000:0{card.slot}:00.0)\n\n{describe(card)}\n" for card in cards
        )

    node.command("nicctl show card -j", as_json(_card_json))
    node.command("nicctl show port -j", as_json(_port_json))
    node.command("nicctl show port statistics -j", as_json(_statistics_json))
    node.command("nicctl show qos", as_text(_qos_text))
    node.command("nicctl show qos dscp-to-purpose", as_text(_purposes_text))
    node.command("nicctl show dcqcn", as_text(_dcqcn_text))
    bundle = cards[0].firmware if cards else FIRMWARE
    node.command("nicctl show version host-software", f"nicctl : {bundle}\n")


def _card_json(card: Pollara) -> dict[str, object]:
    return {
        "eth_bdf": nic_address(card.slot),
        "serial_number": card.serial,
        "firmware_version": card.firmware,
    }


def _port_json(card: Pollara) -> dict[str, object]:
    spec = {
        "name": "eth1/1",
        "admin_state": card.admin_state,
        "loopback_mode": card.loopback,
        "pause_type": card.pause_type,
        "tx_pause": "enabled",
        "rx_pause": card.rx_pause,
    }
    status = {
        "operational_status": card.status,
        "port_speed": "400G",
        "transceiver_temperature": str(card.celsius),
        "transceiver_warning_temperature": "75",
    }
    return {"port": [{"spec": spec, "status": status}]}


def _statistics_json(card: Pollara) -> dict[str, object]:
    statistics = {
        "frames_rx_bad_fcs": "0",
        "rsfec_correctable_word": str(card.corrected_words),
        "rsfec_uncorrectable_word": str(card.uncorrectable_words),
    }
    return {"port": [{"statistics": statistics}]}


def _qos_text(card: Pollara) -> str:
    data = card.data_dscp
    return (
        f"  Classification type       : {card.classification}\n"
        "  DSCP-to-priority :\n"
        f"    DSCP bitmap             : {1 << data:#018x} ==> priority : 3\n"
        f"    DSCP                    : 0-{data - 1}, {data + 1}-47, 49-63 ==> priority : 0\n"
        f"    DSCP                    : {data} ==> priority : 3\n"
        "    DSCP                    : 48 ==> priority : 6\n"
        "  PFC :\n"
        f"    PFC priority bitmap     : {card.pfc_bitmap:#x}\n"
        f"    PFC no-drop priorities  : {card.no_drop}\n"
    )


def _purposes_text(card: Pollara) -> str:
    text = "  DSCP-to-purpose : 48 ==> rdma-ack\n"
    if card.forced_dscp is not None:
        text += f"  DSCP-to-purpose : {card.forced_dscp} ==> data\n"
    return text


def _dcqcn_text(card: Pollara) -> str:
    return (
        f"ROCE device                 : ionic_{card.slot}\n"
        "  DCQCN profile id          : 1\n"
        f"  Status                    : {card.dcqcn}\n"
        f"  DSCP value used for CNP   : {card.cnp_dscp}\n"
    )
