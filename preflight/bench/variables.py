"""The environment variables that every measuring process gets, whatever the site has set."""

from preflight.checks.gpu.vendors import VENDORS

# Each runtime ignores the others' variables, so a process gets those of every vendor.
FOR_GPUS = {name: value for each in VENDORS.values() for name, value in each.environment.items()}
# A run within one node has no use for the network, and must not depend on it.
WITHIN_ONE_NODE = {
    **FOR_GPUS,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",  # or a site's NCCL_NET=IB would ask for what we have just disabled
    "NCCL_NET_PLUGIN": "none",  # a plugin need not heed NCCL_IB_DISABLE
}
FOR_TORCH = {
    **WITHIN_ONE_NODE,
    # The same kernel each time, and the same bits from it.
    "PYTORCH_TUNABLEOP_ENABLED": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}
