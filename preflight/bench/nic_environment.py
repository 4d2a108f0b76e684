"""The environment variables that make RCCL or NCCL use certain NICs, and log that it does."""

import os
from collections.abc import Iterable

from preflight.checks.rdma.probe import Port
from preflight.model.profile import Profile

# RCCL buffers its standard output, but not a file that it opens itself.
RCCL_LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": "/dev/stdout"}
# Nothing but the NICs may carry the traffic: no XGMI, NVLink or shared memory, no sums in a switch.
NIC_ONLY = {
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_COLLNET_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}


def rdma_variables(ports: Iterable[Port], profile: Profile) -> dict[str, str]:
    """Select these ports, with the profile's GID index and traffic class unless the job has any."""
    hcas = ",".join(f"{port.nic.name}:{port.number}" for port in ports)
    wanted = {
        "NCCL_IB_GID_INDEX": profile.rdma.gid_index,
        "NCCL_IB_TC": profile.ainic.traffic_class,
    }
    return {"NCCL_IB_HCA": f"={hcas}"} | {
        name: str(value)
        for name, value in wanted.items()
        if value is not None and not os.environ.get(name)
    }
