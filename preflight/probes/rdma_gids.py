"""A port's GID table: the addresses that a queue pair can send from."""

from dataclasses import dataclass
from ipaddress import IPv6Address

from preflight.machine import Machine
from preflight.readings import Gap, Reading, is_absent

# Tables fill from the front, and a port flap moves entries a little.
USUAL_SLOTS = 16
MOST_SLOTS = 256  # a queue pair's index is one byte
ROCE_V2 = "RoCE v2"


@dataclass(frozen=True)
class Gid:
    index: int
    address: IPv6Address
    kind: Reading[str]

    @property
    def routable(self) -> bool:
        return not (self.address.ipv4_mapped or self.address).is_link_local

    @property
    def usable(self) -> bool:
        """Whether it crosses a router. RoCE v1 does not, whatever its address."""
        return self.routable and self.kind == ROCE_V2

    @property
    def family(self) -> str:
        """As NCCL_IB_ADDR_FAMILY spells it."""
        return "AF_INET" if self.address.ipv4_mapped else "AF_INET6"

    def __str__(self) -> str:
        return str(self.address.ipv4_mapped or self.address)


def read_gids(machine: Machine, port_path: str, slots: int, search: bool) -> Reading[list[Gid]]:
    """The filled ones of the first `slots`. With `search`, go on until one is routable."""
    gids: list[Gid] = []
    missing = hole = None
    for index in range(MOST_SLOTS):
        if index >= slots and (missing is not None or not search or _has_address(gids)):
            break
        address = machine.read(f"{port_path}/gids/{index}", IPv6Address)
        if isinstance(address, Gap):
            if not is_absent(address):
                return address
            missing = address
            continue
        hole = missing
        # An empty slot's attributes give EINVAL. mlx4 spells an empty slot as the bare prefix.
        if not address.is_unspecified and address != IPv6Address("fe80::"):
            kind = machine.read(f"{port_path}/gid_attrs/types/{index}", _kind)
            gids.append(Gid(index, address, kind))
    # The table may end early, but a slot that is missing from its middle may be the one.
    if hole is not None and not _has_address(gids):
        return hole
    return missing if missing is not None and not gids else gids


def _has_address(gids: list[Gid]) -> bool:
    return any(gid.routable and gid.kind != "RoCE v1" for gid in gids)


def _kind(text: str) -> str:
    return {ROCE_V2: ROCE_V2, "IB/RoCE v1": "RoCE v1", "RoCE v1": "RoCE v1"}[text]
