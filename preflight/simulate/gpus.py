# STUB preflight/simulate/node.py
# ruff: noqa
import importlib, sys
from preflight.simulate.node import CPUS_PER_SOCKET as CPUS_PER_SOCKET
from preflight.simulate.node import CPU_NODES as CPU_NODES
from preflight.simulate.node import IDLE_LIBRARY_OUTPUT as IDLE_LIBRARY_OUTPUT
from preflight.simulate.node import JOB as JOB
from preflight.simulate.node import JOB_CGROUP as JOB_CGROUP
from preflight.simulate.node import MI300X as MI300X
from preflight.simulate.node import PCIE_LINK as PCIE_LINK
from preflight.simulate.node import STEPD_PIDS as STEPD_PIDS
from preflight.simulate.node import _IDLE_MI300X_FILES as _IDLE_MI300X_FILES
from preflight.simulate.node import _add_kfd_node as _add_kfd_node
from preflight.simulate.node import _properties as _properties
from preflight.simulate.node import add_gpu_process as add_gpu_process
from preflight.simulate.node import add_gpus as add_gpus
from preflight.simulate.node import set_library_output as set_library_output
from preflight.simulate.node import swap_in_h100s as swap_in_h100s

sys.modules[__name__] = importlib.import_module("preflight.simulate.node")
