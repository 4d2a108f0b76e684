# STUB preflight/machine/files.py
# ruff: noqa
import importlib, sys
from preflight.machine.files import make_private_folder as make_private_folder
from preflight.machine.files import open_private as open_private

sys.modules[__name__] = importlib.import_module("preflight.machine.files")
