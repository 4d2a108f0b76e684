# STUB preflight/fabric/startup.py
# ruff: noqa
import importlib, sys
from preflight.fabric.startup import FIRST_PORT as FIRST_PORT
from preflight.fabric.startup import HOW_TO_LAUNCH as HOW_TO_LAUNCH
from preflight.fabric.startup import MAX_LEADERS as MAX_LEADERS
from preflight.fabric.startup import PORT_SLOTS as PORT_SLOTS
from preflight.fabric.startup import RankInfo as RankInfo
from preflight.fabric.startup import TORCH_VARIABLES as TORCH_VARIABLES
from preflight.fabric.startup import _from_slurm as _from_slurm
from preflight.fabric.startup import _from_torch_variables as _from_torch_variables
from preflight.fabric.startup import _read_int as _read_int
from preflight.fabric.startup import read_rank_info as read_rank_info

sys.modules[__name__] = importlib.import_module("preflight.fabric.startup")
