# STUB preflight/checks/rdma/probe.py
# ruff: noqa
import importlib, sys
from preflight.checks.rdma.probe import CASSINI_IDS as CASSINI_IDS
from preflight.checks.rdma.probe import SlingshotInterface as SlingshotInterface
from preflight.checks.rdma.probe import probe_slingshot as probe_slingshot

sys.modules[__name__] = importlib.import_module("preflight.checks.rdma.probe")
