# STUB preflight/machine/files.py
# ruff: noqa
import importlib, sys
from preflight.machine.files import CONFIG_SPACE_BYTES as CONFIG_SPACE_BYTES
from preflight.machine.files import FIRST_CAPABILITY as FIRST_CAPABILITY
from preflight.machine.files import HEADER_BYTES as HEADER_BYTES
from preflight.machine.files import capability_headers as capability_headers
from preflight.machine.files import is_config_space as is_config_space

sys.modules[__name__] = importlib.import_module("preflight.machine.files")
