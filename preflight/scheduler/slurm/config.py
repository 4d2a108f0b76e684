# STUB preflight/scheduler/slurm/scontrol.py
# ruff: noqa
import importlib, sys
from preflight.scheduler.slurm.scontrol import SlurmConfig as SlurmConfig
from preflight.scheduler.slurm.scontrol import UNLIMITED_SECONDS as UNLIMITED_SECONDS
from preflight.scheduler.slurm.scontrol import _LINE as _LINE
from preflight.scheduler.slurm.scontrol import parse_config as parse_config

sys.modules[__name__] = importlib.import_module("preflight.scheduler.slurm.scontrol")
