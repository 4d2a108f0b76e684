# STUB preflight/model/hardware.py
# ruff: noqa
import importlib, sys
from preflight.model.hardware import IdentifiedPart as IdentifiedPart
from preflight.model.hardware import _PLACEHOLDER as _PLACEHOLDER
from preflight.model.hardware import _SERIAL as _SERIAL
from preflight.model.hardware import component_serial as component_serial
from preflight.model.hardware import endpoint_names as endpoint_names
from preflight.model.hardware import identified_parts as identified_parts
from preflight.model.hardware import reported_serials as reported_serials
from preflight.model.hardware import valid_serial as valid_serial

sys.modules[__name__] = importlib.import_module("preflight.model.hardware")
