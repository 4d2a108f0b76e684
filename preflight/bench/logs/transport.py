"""Reads which network RCCL or NCCL used, and why it failed, from its debug log."""

import re
from dataclasses import dataclass

from preflight.model.base_record import clip

# "IB" and "Socket" are built in. A plugin gives its own name: "RCCL-ANP", "AWS Libfabric".
_NETWORK = re.compile(r"NCCL INFO Using network (\S.*)")
_CHANNEL = re.compile(r"NCCL INFO .*\[(?:send|receive)\] via NET/([^/\s][^/]*)/\d+(\S*)")
_LOCAL_CHANNEL = re.compile(r"NCCL INFO Channel .* via (?:P2P|SHM|direct shared memory)")
_WARNING = re.compile(r"NCCL WARN (\S.*)")
# RCCL warns about the host's settings as it starts, whether the link is good or bad.
_ADVICE = re.compile(
    r"iommu=pt|NUMA auto balancing|HSA_(?!STATUS)|can lead to|recommend"
    r"|MSCCL|NET/Plugin|DMA_?BUF|kernel conf|LL cutoff|[Uu]nknown (?:GPU|arch)|deprecated"
)
_NETWORK_WARNING = re.compile(r"NET/|ibv_|[Ss]ocket")


@dataclass
class RcclLog:
    """The transport and the warning that RCCL or NCCL printed with NCCL_DEBUG=INFO."""

    network: str | None = None
    is_gpu_direct: bool = False
    warning: str = ""  # the first network warning, or else the first of any kind
    has_network_channel: bool = False  # it names a network even if no channel uses that
    has_local_channel: bool = False

    def read(self, line: str) -> None:
        """Take in one line of a worker's output."""
        if match := _NETWORK.search(line) or _CHANNEL.search(line):
            self.network = clip(match[1], 64)
            self.is_gpu_direct |= "/GDRDMA" in match[0]
            self.has_network_channel |= match.re is _CHANNEL
        elif _LOCAL_CHANNEL.search(line):
            self.has_local_channel = True
        elif (match := _WARNING.search(line)) and not _ADVICE.search(match[1]):
            is_network, was_network = map(_NETWORK_WARNING.search, (match[1], self.warning))
            if not self.warning or (is_network and not was_network):
                self.warning = clip(match[1], 500)

    @property
    def is_tcp(self) -> bool:
        return self.network == "Socket"

    @property
    def transport(self) -> str:
        """The network's name as RCCL prints it, with `/GDRDMA` for GPUDirect."""
        network = self.network or "unknown"
        return f"{network}/GDRDMA" if self.is_gpu_direct else network
