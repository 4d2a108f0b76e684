# STUB preflight/bench/logs/common.py
# ruff: noqa
import importlib, sys
from preflight.bench.logs.common import BANDWIDTH_UNIT as BANDWIDTH_UNIT
from preflight.bench.logs.common import LATENCY_UNIT as LATENCY_UNIT
from preflight.bench.logs.common import LoggedRun as LoggedRun
from preflight.bench.logs.common import MAX_SAMPLES as MAX_SAMPLES
from preflight.bench.logs.common import Params as Params
from preflight.bench.logs.common import Row as Row
from preflight.bench.logs.common import RunStatus as RunStatus

sys.modules[__name__] = importlib.import_module("preflight.bench.logs.common")
