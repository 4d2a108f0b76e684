# STUB preflight/fabric/startup.py
# ruff: noqa
import importlib, sys
from preflight.fabric.startup import DEFAULT_TIMEOUT as DEFAULT_TIMEOUT
from preflight.fabric.startup import FabricRequest as FabricRequest
from preflight.fabric.startup import MIN_BYTES as MIN_BYTES
from preflight.fabric.startup import MIN_TIMEOUT as MIN_TIMEOUT
from preflight.fabric.startup import RunOutput as RunOutput
from preflight.fabric.startup import _in_range as _in_range
from preflight.fabric.startup import _parse_rails as _parse_rails
from preflight.fabric.startup import _parse_size as _parse_size
from preflight.fabric.startup import parse_request as parse_request

sys.modules[__name__] = importlib.import_module("preflight.fabric.startup")
