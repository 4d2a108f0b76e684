"""What RCCL and NCCL say, with NCCL_DEBUG=INFO, about the way that they send."""

import re
from dataclasses import dataclass

from preflight.model import clip

# "IB" and "Socket" are built in. A plugin gives its own name: "RCCL-ANP", "AWS Libfabric".
_NETWORK = re.compile(r"NCCL INFO Using network (\S.*)")
_CHANNEL = re.compile(r"NCCL INFO .*\[(?:send|receive)\] via NET/([^/\s][^/]*)/\d+(\S*)")
_WARNING = re.compile(r"NCCL WARN (\S.*)")
# It warns of the host's settings as it starts, on good links and bad alike.
_ADVICE = re.compile(
    r"iommu=pt|NUMA auto balancing|HSA_(?!STATUS)|can lead to|recommend"
    r"|MSCCL|NET/Plugin|DMA_?BUF|kernel conf|LL cutoff|[Uu]nknown (?:GPU|arch)|deprecated"
)
_OF_THE_NETWORK = re.compile(r"NET/|ibv_|[Ss]ocket")


@dataclass
class RcclLog:
    network: str | None = None
    is_gpu_direct: bool = False
    warning: str = ""  # the network's first, or else the first; the rest follow from it

    def read(self, line: str) -> None:
        if found := _NETWORK.search(line) or _CHANNEL.search(line):
            self.network = clip(found[1], 64)
            self.is_gpu_direct |= "/GDRDMA" in found[0]
        elif (found := _WARNING.search(line)) and not _ADVICE.search(found[1]):
            is_network, was_network = map(_OF_THE_NETWORK.search, (found[1], self.warning))
            if not self.warning or (is_network and not was_network):
                self.warning = clip(found[1], 500)

    @property
    def is_tcp(self) -> bool:
        return self.network == "Socket"

    @property
    def transport(self) -> str:
        return (self.network or "unknown") + "/GDRDMA" * self.is_gpu_direct
