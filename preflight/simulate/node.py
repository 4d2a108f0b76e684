"""Writes a healthy simulated node, with its GPUs and NICs, as a folder that `--root` can read.

The layout follows the kernel's source and published descriptions. It is not a capture, and every
report made from it is labelled as simulated.
"""

import json
import re
import shutil
import struct
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preflight.checks.facts import SIMULATED_MARKER
from preflight.checks.gpu.kfd_probe import KFD, KFD_NODES, XGMI_LINK
from preflight.checks.pcie.fru_probe import PCI_SLOTS
from preflight.checks.pcie.probe import ACS, PCI_DEVICES
from preflight.checks.rdma import software_probe
from preflight.machine.files import CONFIG_SPACE_BYTES, CPER_RING, FIRST_CAPABILITY
from preflight.model.units import MIB
from preflight.simulate.node_files import SimulatedNode

NUMA_NODE_KIB = 1_188_000_000
SLURMD_PID = 2417
GPU_BUSES = (0x05, 0x27, 0x47, 0x65, 0x85, 0xA7, 0xC7, 0xE5)
BRIDGE = (0x1000, 0xC030, 0x060400)
KERNEL_DEFAULT_ACS = 0x001D
POLLARA = (0x1DD8, 0x1002, 0x020000)
FIRMWARE = "1.117.5-a-45"
PEER_MEMORY = "/sys/kernel/mm/memory_peers/amdkfd/version"
MI300X = (0x1002, 0x74A1, 0x120000)
CPU_NODES = 2  # KFD numbers its CPU nodes before its GPU nodes
CPUS_PER_SOCKET = 4  # a real socket has about a hundred, but each needs a file here
FIRST_GPU_ID = 41000
PCIE_LINK = 2
JOB = 4711
JOB_CGROUP = f"/system.slice/slurmstepd.scope/job_{JOB}/step_0/user/task_0"
STEPD_PIDS = 1_000_000

_IDLE_MI300X_FILES = {
    "current_compute_partition": "SPX",
    "current_memory_partition": "NPS1",
    "gpu_busy_percent": 0,
    "mem_info_vram_total": 196592 * MIB,
    "mem_info_vram_used": 283 * MIB,
    "pcie_replay_count": 0,
    "product_number": "102-G30211-00",
    "fw_version/smc_fw_version": "0x00556f00",
    "vbios_version": "113-M3000100-102",
    "hwmon/hwmon0/freq1_input": 132_000_000,
    "hwmon/hwmon0/power1_cap": 750_000_000,
    "hwmon/hwmon0/power1_cap_default": 750_000_000,
    "hwmon/hwmon0/power1_input": 140_000_000,
    "hwmon/hwmon0/temp2_label": "junction",
    "hwmon/hwmon0/temp2_input": 42_000,
    "hwmon/hwmon0/temp2_crit": 100_000,
    "hwmon/hwmon0/temp3_label": "mem",
    "hwmon/hwmon0/temp3_input": 36_000,
    "hwmon/hwmon0/temp3_crit": 105_000,
    "ras/gpu_vram_bad_pages": b"",
    "ras/umc_err_count": "ue: 0\nce: 0\nde: 0",
    "ras/gfx_err_count": "ue: 0\nce: 0",
    "ras/xgmi_wafl_err_count": "ue: 0\nce: 0",
}
IDLE_LIBRARY_OUTPUT: dict[str, dict[str, Any]] = {
    "amdsmi": {"slowdowns": {"power cap": 0, "PROCHOT": 0}, "pcie_replays": 0, "links": "XUUUUUUU"},
    "nvml": {
        "serial": None,
        "module": None,
        "part_number": "692-2G520-0200-000",
        "vbios": "96.00.74.00.01",
        "busy_pct": 0,
        "memory": [0, 81559 * MIB],
        "processes": [],
        "errors": [0, 0],
        "bad_pages": [0, 0, 0],
        "celsius": 36,
        "slowdown_celsius": 89,
        "watts": 72,
        "mhz": 345,
        "cap_watts": 700,
        "default_cap_watts": 700,
        "mig": 0,
        "pcie_replays": 0,
        "slowdowns": {"power cap": 0, "hardware slowdown": 0},
        "links": "U" * 18,
        "link_errors": 0,
        "fabric": [3, 0],
        "recovery": 0,
    },
}

PciIds = tuple[int, int, int]  # vendor, device, class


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


def make_node(root: Path, name: str = "n001", gpus: int = 8, nics: int = 8) -> SimulatedNode:
    """Write a node with MI300X GPUs and Pollara NICs."""
    root.mkdir(parents=True, exist_ok=True)
    node = SimulatedNode(root.resolve())
    node.write("", {SIMULATED_MARKER: "This node is simulated."})
    _add_host(node, name)
    add_gpus(node, gpus)
    add_nics(node, nics)
    return node


def _add_host(node: SimulatedNode, name: str) -> None:
    proc = {
        "cmdline": "root=/dev/nvme0n1p2 ro iommu=pt pci=realloc=off,bfsort",
        "cpuinfo": "processor\t: 0\nmodel name\t: AMD EPYC 9654\nflags\t\t: fpu sse avx2",
        "meminfo": f"MemTotal: {2 * NUMA_NODE_KIB} kB\nMemAvailable: 2300000000 kB",
        "mounts": "/dev/nvme0n1p2 / ext4 rw,relatime 0 0\ntmpfs /dev/shm tmpfs rw,nosuid 0 0",
        "uptime": "864000.00 6000000.00",
        "sys/kernel/hostname": name,
        "sys/kernel/numa_balancing": 0,
        "sys/kernel/osrelease": "6.8.0-60-generic",
        "sys/kernel/random/boot_id": uuid.uuid4(),
        f"{SLURMD_PID}/comm": "slurmd",
        f"{SLURMD_PID}/limits": "Max locked memory   unlimited   unlimited   bytes",
    }
    node.write("/proc", proc)
    board = {"product_uuid": uuid.uuid5(uuid.NAMESPACE_DNS, name), "bios_version": "2.4.1"}
    maker = {"sys_vendor": "Simulated", "product_name": "8-GPU server", "bios_date": "01/15/2025"}
    node.write("/sys/class/dmi/id", {**board, **maker, "product_serial": f"SIM-{name}"})
    node.write("/sys/kernel/mm/transparent_hugepage", {"enabled": "[always] madvise never"})
    node.write("/etc", {"os-release": 'PRETTY_NAME="Ubuntu 22.04.5 LTS"'})
    node.write("/dev", {"kmsg": "5,0,0,-;Linux version 6.8.0-60-generic"})
    node.path("/sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    system = "/sys/devices/system"
    node.write(system, {"cpu/online": f"0-{2 * CPUS_PER_SOCKET - 1}"})
    for cpu in range(2 * CPUS_PER_SOCKET):
        node.write(f"{system}/cpu/cpu{cpu}/cpufreq", {"scaling_governor": "performance"})
    for socket in (0, 1):
        first = socket * CPUS_PER_SOCKET
        cpus = f"{first}-{first + CPUS_PER_SOCKET - 1}"
        memory = f"Node {socket} MemTotal: {NUMA_NODE_KIB} kB"
        node.write(f"{system}/node/node{socket}", {"cpulist": cpus, "meminfo": memory})
        node.write(f"{system}/edac/mc/mc{socket}", {"ce_count": 0, "ue_count": 0})
    for path in ("/", "/tmp", "/dev/shm"):
        node.command(f"stat {path}", "4096 250000000 200000000 60000000 59000000\n")
    node.answer("clock error", 0.004)
    node.answer("variables", {})


def gpu_address(slot: int) -> str:
    """Return the PCI address of the GPU in a slot."""
    return f"0000:{GPU_BUSES[slot]:02x}:00.0"


def nic_address(slot: int) -> str:
    """Return the PCI address of the NIC in a slot."""
    return f"0000:{GPU_BUSES[slot] + 4:02x}:00.0"


def bridges_above(slot: int, address: str) -> list[str]:
    """Return the root port and switch ports above a device. Each GPU shares a switch with a NIC."""
    bus, port = GPU_BUSES[slot], int(address != gpu_address(slot))
    return [f"0000:{bus - 5:02x}:01.1", f"0000:{bus - 4:02x}:00.0", f"0000:{bus - 3:02x}:0{port}.0"]


def config_space(ids: PciIds = BRIDGE, capability: int = ACS, control: int = 0) -> bytes:
    """Return PCI config space that has one extended capability."""
    config = bytearray(CONFIG_SPACE_BYTES)
    struct.pack_into("<HH", config, 0, *ids[:2])
    struct.pack_into("<IHH", config, FIRST_CAPABILITY, 1 << 16 | capability, 0x1F, control)
    return bytes(config)


def add_device(node: SimulatedNode, slot: int, address: str, ids: PciIds, driver: str) -> str:
    """Add a PCI device and the bridges above it, and return the device's folder."""
    path = f"/sys/devices/pci0000:{GPU_BUSES[slot] - 5:02x}"
    for depth, bridge in enumerate(bridges_above(slot, address)):
        path += f"/{bridge}"
        if not node.path(path).exists():
            _add_function(node, path, BRIDGE, slot, acs=0 if depth else KERNEL_DEFAULT_ACS)
    path += f"/{address}"
    _add_function(node, path, ids, slot, acs=0)
    node.link(f"{path}/driver", f"/sys/bus/pci/drivers/{driver}")
    node.write(f"/sys/kernel/iommu_groups/{slot}", {"type": "identity"})
    node.link(f"{path}/iommu_group", f"/sys/kernel/iommu_groups/{slot}")
    return path


def _add_function(node: SimulatedNode, path: str, ids: PciIds, slot: int, acs: int) -> None:
    vendor, device, device_class = ids
    files = {
        "vendor": f"0x{vendor:04x}",
        "device": f"0x{device:04x}",
        "class": f"0x{device_class:06x}",
        "numa_node": slot // 4,
        "config": config_space(ids, control=acs),
        "current_link_speed": "32.0 GT/s PCIe",
        "max_link_speed": "32.0 GT/s PCIe",
        "current_link_width": 16,
        "max_link_width": 16,
        "aer_dev_correctable": "BadTLP 0\nTOTAL_ERR_COR 0",
        "aer_dev_nonfatal": "UnsupReq 0\nTOTAL_ERR_NONFATAL 0",
        "aer_dev_fatal": "MalfTLP 0\nTOTAL_ERR_FATAL 0",
    }
    node.write(path, files)
    node.link(f"/sys/bus/pci/devices/{path.rpartition('/')[2]}", path)


def add_gpus(node: SimulatedNode, count: int) -> None:
    """Add idle MI300X GPUs, with their driver, KFD topology and amdsmi output."""
    if not count:
        return
    node.write("", {"/sys/module/amdgpu/version": "6.12.12", "/opt/rocm/.info/version": "6.4.1-83"})
    node.write("/proc/2", {"comm": "kthreadd"})
    for socket in range(CPU_NODES):
        cpu = _properties(cpu_cores_count=CPUS_PER_SOCKET, simd_count=0)
        node.write(f"{KFD_NODES}/{socket}", {"properties": cpu})
    node.path(f"{KFD}/proc").mkdir(exist_ok=True)
    for slot in range(count):
        device = add_device(node, slot, gpu_address(slot), MI300X, "amdgpu")
        node.write(device, {**_IDLE_MI300X_FILES, "xgmi_physical_id": slot})
        node.write(device, {f"drm/card{slot}/dev": f"226:{slot}"})
        set_cper_ring(node, slot, [])
        _add_kfd_node(node, slot, count)
    set_library_output(node, "amdsmi", count=count)


def cper_record(severity: int, second: int = 0, length: int = 472) -> bytes:
    """Return a record with a header as amdgpu writes it, and nothing in its sections."""
    time = bytes([second, 30, 12, 0, 15, 1, 26, 20])
    header = struct.pack("<4sHIHIII8s", b"CPER", 0x100, 2**32 - 1, 1, severity, 3, length, time)
    return header.ljust(length, b"\0")


def set_cper_ring(node: SimulatedNode, slot: int, records: Sequence[bytes]) -> None:
    """Set a GPU's error records. In the file, they follow the ring's three pointers."""
    node.write(f"/sys/kernel/debug/dri/{slot}", {CPER_RING: bytes(12) + b"".join(records)})


def swap_in_h100s(node: SimulatedNode, count: int = 8) -> None:
    """Replace the node's MI300X GPUs with H100s."""
    shutil.rmtree(node.path("/sys/class/kfd"))
    node.write("/sys/kernel/mm/memory_peers/nv_mem", {"version": "550.54.15"})
    for slot in range(count):
        device = f"{PCI_DEVICES}/{gpu_address(slot)}"
        node.write(device, {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"})
        node.link(f"{device}/driver", "/sys/bus/pci/drivers/nvidia")
        for name in (*_IDLE_MI300X_FILES, "xgmi_physical_id"):
            node.path(f"{device}/{name}").unlink()
    set_library_output(node, "nvml", count=count)


def set_library_output(
    node: SimulatedNode,
    library: str,
    changes: Mapping[str, Mapping[str, Any]] | None = None,
    count: int = 8,
) -> None:
    """Set the output of amdsmi or NVML: all GPUs healthy and idle, but for `changes` by address."""
    idle, gpus = IDLE_LIBRARY_OUTPUT[library], map(gpu_address, range(count))
    lines = ({"gpu": gpu, "values": {**idle, **(changes or {}).get(gpu, {})}} for gpu in gpus)
    node.command(library, "".join(f"{json.dumps(line)}\n" for line in lines))


def add_gpu_process(
    node: SimulatedNode, pid: int, slot: int, size: int, cgroup: str = JOB_CGROUP
) -> None:
    """Add a process that holds VRAM and, if it is in a Slurm job, that job's slurmstepd."""
    if job := re.match(r".*slurm.*/(?:job_(\d+)|s\w{13})/step_(\w+)", cgroup):
        title = f"slurmstepd: [{job[1] or JOB}.{job[2]}]"
        stepd = {"comm": "slurmstepd", "cmdline": title, "cgroup": f"0::{job[0]}/slurm"}
        node.write(f"/proc/{STEPD_PIDS + pid}", stepd)
    status = "Name:\ttrain\nState:\tS (sleeping)\nThreads:\t9"
    node.write(f"/proc/{pid}", {"status": status, "cgroup": f"0::{cgroup}", "cmdline": "train"})
    node.write(f"{KFD}/proc/{pid}", {f"vram_{FIRST_GPU_ID + slot}": size})
    node.write(f"{PCI_DEVICES}/{gpu_address(slot)}", {"mem_info_vram_used": size + 283 * MIB})


def _add_kfd_node(node: SimulatedNode, slot: int, count: int) -> None:
    gpu = _properties(simd_count=1216, device_id=0x74A1, location_id=GPU_BUSES[slot] << 8, domain=0)
    files = {"properties": gpu, "gpu_id": FIRST_GPU_ID + slot}
    links = [(PCIE_LINK, slot // 4)]
    links += [(XGMI_LINK, CPU_NODES + other) for other in range(count) if other != slot]
    for number, (kind, peer) in enumerate(links):
        files[f"io_links/{number}/properties"] = _properties(type=kind, node_to=peer, weight=15)
    node.write(f"{KFD_NODES}/{CPU_NODES + slot}", files)


def _properties(**fields: int) -> str:
    return "\n".join(f"{key} {value}" for key, value in fields.items())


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
    node.write(f"{PCI_SLOTS}/{slot + 1}", {"address": nic_address(slot).removesuffix(".0")})
    path = f"{function}/infiniband/{name}"
    node.write(path, {"hca_type": f"host {name}", "fw_ver": FIRMWARE})  # as rdma-ndd leaves it
    port = {
        "link_layer": "Ethernet",
        "rate": "400 Gb/sec (4X NDR)",
        "gids/0": f"fe80:0000:0000:0000:0690:81ff:fe00:{slot:04x}",
        "gids/1": f"0000:0000:0000:0000:0000:ffff:c000:02{slot + 1:02x}",
        "gids/2": ":".join(["0000"] * 8),
        **{f"gid_attrs/types/{index}": "RoCE v2" for index in (0, 1)},
        **{f"gid_attrs/ndevs/{index}": interface for index in (0, 1)},
        "hw_counters/req_tx_retry_excd_err": 0,
        "hw_counters/req_rx_pkt_seq_err": 0,
        "hw_counters/rx_rdma_ecn_pkts": 0,
        "hw_counters/rx_rdma_cnp_pkts": 0,
        "hw_counters/tx_rdma_retx_pkts": 0,
    }
    node.write(f"{path}/ports/1", port)
    node.write(f"{function}/net/{interface}", {"mtu": 9000, "carrier_down_count": 1})
    pauses = "     frames_rx_pripause: 0\n     frames_tx_pripause: 0\n"
    node.command(f"ethtool -S {interface}", f"NIC statistics:\n{pauses}")
    node.link(f"/sys/class/net/{interface}", f"{function}/net/{interface}")
    node.link(f"{path}/device", function)
    node.link(f"/sys/class/infiniband/{name}", path)
    node.set_port(name, up=True)


def add_infiniband_port(node: SimulatedNode, name: str, function: str, gbps: int = 400) -> None:
    """Add an active InfiniBand device under the folder of a PCI function."""
    path = f"{function}/infiniband/{name}"
    node.write(path, {"hca_type": "MT4129", "fw_ver": "28.41.1000", "node_type": "1: CA"})
    port = {
        "link_layer": "InfiniBand",
        "rate": f"{gbps} Gb/sec (4X NDR)",
        "gids/0": "fe80:0000:0000:0000:a088:c203:0000:0001",
        "gid_attrs/types/0": "IB/RoCE v1",
        "counters/link_downed": 0,
        "counters/symbol_error": 0,
    }
    node.write(f"{path}/ports/1", port)
    node.link(f"{path}/device", function)
    node.link(f"/sys/class/infiniband/{name}", path)
    node.set_port(name, up=True)


def set_verbs(node: SimulatedNode, devices: Sequence[str] | None, stderr: str = "") -> None:
    """Set the devices that libibverbs lists. None means that the library is not installed."""
    node.command(software_probe.VERBS_QUERY, json.dumps({"devices": devices}), stderr=stderr)


def set_nicctl(node: SimulatedNode, cards: Sequence[Pollara]) -> None:
    """Set the output of every `nicctl show` command to describe these cards."""
    as_json = {"card": _card_json, "port": _port_json, "port statistics": _statistics_json}
    for subject, to_json in as_json.items():
        output = json.dumps({"nic": [{"id": card.id, **to_json(card)} for card in cards]})
        node.command(f"nicctl show {subject} -j", output)
    as_text = {"qos": _qos_text, "qos dscp-to-purpose": _purposes_text, "dcqcn": _dcqcn_text}
    for subject, to_text in as_text.items():
        # The address in a heading is that of the card's bridge, not of its Ethernet function.
        blocks = (f"NIC  : {it.id} (0000:0{it.slot}:00.0)\n\n{to_text(it)}\n" for it in cards)
        node.command(f"nicctl show {subject}", "".join(blocks))
    bundle = cards[0].firmware if cards else FIRMWARE
    node.command("nicctl show version host-software", f"nicctl : {bundle}\n")


def _card_json(card: Pollara) -> dict[str, object]:
    label = {"sku": "POLLARA-1Q400P", "serial_number": card.serial}
    return {"eth_bdf": nic_address(card.slot), "firmware_version": card.firmware, **label}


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
