# STUB preflight/simulate/node.py
# ruff: noqa
import importlib, sys
from preflight.simulate.node import BRIDGE as BRIDGE
from preflight.simulate.node import GPU_BUSES as GPU_BUSES
from preflight.simulate.node import KERNEL_DEFAULT_ACS as KERNEL_DEFAULT_ACS
from preflight.simulate.node import PciIds as PciIds
from preflight.simulate.node import _add_function as _add_function
from preflight.simulate.node import add_device as add_device
from preflight.simulate.node import bridges_above as bridges_above
from preflight.simulate.node import config_space as config_space
from preflight.simulate.node import gpu_address as gpu_address
from preflight.simulate.node import nic_address as nic_address

sys.modules[__name__] = importlib.import_module("preflight.simulate.node")
