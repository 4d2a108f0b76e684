"""The ways in which a NIC can reach GPU memory, looked for where RCCL and NCCL look."""

from dataclasses import dataclass

from preflight.machine import Machine
from preflight.readings import Gap, Reading, is_absent

SYMBOL = "ib_register_peer_memory_client"
SYMBOL_COMMAND = "peer memory symbol"
# Where the folder is depends on the kernel and on whose RDMA stack it runs.
PEER_FOLDERS = ("/sys/kernel/mm/memory_peers", "/sys/kernel/memory_peers", "/sys/memory_peers")
_DMA_BUF_OPTIONS = ("CONFIG_DMABUF_MOVE_NOTIFY=y", "CONFIG_PCI_P2PDMA=y")
# Of the places where RCCL looks, those that a node without /boot may have too.
_CONFIGS = ("/boot/config-{}", "/usr/lib/modules/{}/config", "/lib/modules/{}/build/.config")


@dataclass(frozen=True)
class GpuDirect:
    """Which ways are there for one vendor's GPUs."""

    peer_memory: dict[str, Reading[bool]]  # by client, best first
    dma_buf: Reading[bool]


def any_exists(machine: Machine, paths: list[str]) -> Reading[bool]:
    """Returns whether any of these files exists."""
    for path in paths:
        version = machine.text(path)
        if not is_absent(version):
            return version if isinstance(version, Gap) else True
    return False


def kernel_has_peer_memory(machine: Machine) -> Reading[bool]:
    """Returns whether peer memory is built into the kernel.

    Ubuntu's own peer memory leaves no trace in /sys. The symbol table is too large to read.
    """
    output = machine.run(SYMBOL_COMMAND, ["grep", "-qwF", SYMBOL, "/proc/kallsyms"], 10)
    if isinstance(output, Gap):
        return output
    if output.code not in (0, 1):
        return Gap("unreadable", "/proc/kallsyms", output.complaint)
    return output.code == 0


def kernel_has_dma_buf(machine: Machine) -> Reading[bool]:
    """Returns whether the kernel was built with the options that dma-buf between devices needs."""

    def keep(config: str) -> str:
        return "\n".join(option for option in _DMA_BUF_OPTIONS if option in config)

    release = machine.text("/proc/sys/kernel/osrelease")
    if isinstance(release, Gap):
        return release
    for path in _CONFIGS:
        options = machine.excerpt(path.format(release), keep)
        if not isinstance(options, Gap):
            return tuple(options.split()) == _DMA_BUF_OPTIONS
        if not is_absent(options):
            return options
    return Gap("absent", _CONFIGS[0].format(release))
