"""Writes a simulated node's host: two CPU sockets, memory, file systems and slurmd."""

import uuid

from preflight.simulate.node_files import SimulatedNode

NUMA_NODE_KIB = 1_188_000_000
CPUS_PER_SOCKET = 4  # a real socket has about a hundred, but each needs a file here
SLURMD_PID = 2417


def add_host(node: SimulatedNode, name: str) -> None:
    """Add a healthy host with the given name."""
    _add_proc(node, name)
    board = {"product_uuid": uuid.uuid5(uuid.NAMESPACE_DNS, name), "bios_version": "2.4.1"}
    node.write("/sys/class/dmi/id", board)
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


def _add_proc(node: SimulatedNode, name: str) -> None:
    node.write(
        "/proc",
        {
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
        },
    )
