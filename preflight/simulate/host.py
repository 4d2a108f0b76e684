# STUB preflight/simulate/node.py
# ruff: noqa
import importlib, sys
from preflight.simulate.node import NUMA_NODE_KIB as NUMA_NODE_KIB
from preflight.simulate.node import SLURMD_PID as SLURMD_PID

sys.modules[__name__] = importlib.import_module("preflight.simulate.node")
