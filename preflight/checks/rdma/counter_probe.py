"""Reads RDMA ports' counters: one at a time from sysfs, and all that show congestion on RoCE.

Congestion is normal under load and seldom the node's fault, so no check looks at those counters.
"""

import re

from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, Reading, known, parsed

RETRY_MICROSECONDS = 600e6  # before a counter that the driver refused is read again
ETHTOOL_SECONDS = 3.0

# Files in hw_counters: ionic's, then mlx5's and bnxt_re's, then older bnxt_re's. The first that
# exists is read.
CONGESTION_FILES = {
    "ecn_marks": ("rx_rdma_ecn_pkts", "np_ecn_marked_roce_packets", "rx_ecn_marked_pkts"),
    "cnps": ("rx_rdma_cnp_pkts", "rp_cnp_handled", "rx_cnp_pkts"),
    "retransmits": (
        "tx_rdma_retx_pkts",
        "roce_adp_retrans",
        "local_ack_timeout_err",
        "to_retransmits",
        "completer_retry_err",  # rxe
    ),
}
# Pause frames are only in `ethtool -S`. ionic and bnxt_en count PFC and link-level pauses apart, so
# the statistics that match are added up. The middle one is mlx5's.
PAUSE_STATISTICS = {
    "rx_pauses": "frames_rx_(?:pri)?pause|rx_pause_ctrl_phy|rx_(?:pfc|pause)_frames",
    "tx_pauses": "frames_tx_(?:pri)?pause|tx_pause_ctrl_phy|tx_(?:pfc|pause)_frames",
}

Counters = dict[str, Reading[int]]


def parse_count(text: str) -> int:
    """Parse an unsigned decimal counter of at most 64 bits."""
    if not (text.isdecimal() and len(text) <= 20):
        raise ValueError(text)
    return int(text)


def read_counter(machine: Machine, path: str) -> Reading[int]:
    """Read a counter. After an error it is not retried for a while, as each try may be logged."""
    failed_reads = machine.probe_state.failed_reads
    if path in failed_reads and machine.sequence() < failed_reads[path][0]:
        return failed_reads[path][1]
    if isinstance(data := machine.read_bytes(path), Gap):
        if data.kind == "unreadable":
            failed_reads[path] = machine.sequence() + RETRY_MICROSECONDS, data
        return data
    if data.startswith(b"N/A"):
        fix = "List this device in rdma.ignore, or turn the check off in a profile."
        why = "the device does not provide this counter (no PMA)"
        return Gap("unreadable", path, why, fix, action="configure")
    return parsed(data.decode(errors="replace").strip(), parse_count, path)


def read_congestion(machine: Machine, device: str) -> Counters:
    """Read the congestion counters that the first port of the device at this path has."""
    # On InfiniBand, mlx5 lists RoCE's counters too, but they mean nothing there.
    if machine.text(f"{device}/ports/1/link_layer") != "Ethernet":
        return {}
    folder = f"{device}/ports/1/hw_counters"
    listed = known(machine.list_dir(folder)) or []
    counters = _read_pauses(machine, device)
    for counter, names in CONGESTION_FILES.items():
        if name := next((name for name in names if name in listed), None):
            counters[counter] = read_counter(machine, f"{folder}/{name}")
    return counters


def _read_pauses(machine: Machine, device: str) -> Counters:
    """Read the pause frames of the card's own interface. A VLAN above it does not count them."""
    interfaces = known(machine.list_dir(f"{device}/device/net")) or []
    if len(interfaces) != 1:
        return {}
    command = ["ethtool", "-S", interfaces[0]]
    output = known(machine.run(" ".join(command), command, ETHTOOL_SECONDS))
    if not output or output.code != 0:
        return {}
    return {
        counter: sum(map(int, counts))
        for counter, names in PAUSE_STATISTICS.items()
        if (counts := re.findall(rf" (?:{names}): ([0-9]{{1,20}})\n", output.stdout))
    }
