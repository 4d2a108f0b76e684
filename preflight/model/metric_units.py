# STUB preflight/model/units.py
# ruff: noqa
import importlib, sys
from preflight.model.units import UnitScale as UnitScale
from preflight.model.units import _DATA_RATE as _DATA_RATE
from preflight.model.units import _FLOPS as _FLOPS
from preflight.model.units import _PER_SECOND as _PER_SECOND
from preflight.model.units import _RATE_WORD as _RATE_WORD
from preflight.model.units import _SECONDS as _SECONDS
from preflight.model.units import _TIME_WORD as _TIME_WORD
from preflight.model.units import direction_from_name as direction_from_name
from preflight.model.units import direction_from_unit as direction_from_unit
from preflight.model.units import infer_direction as infer_direction
from preflight.model.units import parse_unit as parse_unit
from preflight.model.units import with_direction as with_direction

sys.modules[__name__] = importlib.import_module("preflight.model.units")
