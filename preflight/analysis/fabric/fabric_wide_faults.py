# STUB preflight/analysis/fabric/findings.py
# ruff: noqa
import importlib, sys
from preflight.analysis.fabric.findings import (
    _final_allreduce_findings as _final_allreduce_findings,
)
from preflight.analysis.fabric.findings import fabric_wide_findings as fabric_wide_findings

sys.modules[__name__] = importlib.import_module("preflight.analysis.fabric.findings")
from preflight.analysis.fabric.findings import TOLERATED_STRAY_SHARE as TOLERATED_STRAY_SHARE
