# STUB preflight/analysis/forecast.py
# ruff: noqa
import importlib, sys
from preflight.analysis.forecast import FaultCount as FaultCount
from preflight.analysis.forecast import checkpoint_overhead as checkpoint_overhead
from preflight.analysis.forecast import estimate_reliability as estimate_reliability
from preflight.analysis.forecast import poisson_interval as poisson_interval
from preflight.analysis.forecast import young_daly_interval as young_daly_interval

sys.modules[__name__] = importlib.import_module("preflight.analysis.forecast")
