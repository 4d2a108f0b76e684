# STUB preflight/bench/results.py
# ruff: noqa
import importlib, sys
from preflight.bench.results import WorkerRun as WorkerRun

sys.modules[__name__] = importlib.import_module("preflight.bench.results")
