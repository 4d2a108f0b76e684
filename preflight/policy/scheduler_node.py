# STUB preflight/policy/drain_state.py
# ruff: noqa
import importlib, sys
from preflight.policy.drain_state import SchedulerNode as SchedulerNode

sys.modules[__name__] = importlib.import_module("preflight.policy.drain_state")
