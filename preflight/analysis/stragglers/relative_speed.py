# STUB preflight/analysis/node_selection.py
# ruff: noqa
import importlib, sys
from preflight.analysis.node_selection import AT as AT
from preflight.analysis.node_selection import BUSBW as BUSBW
from preflight.analysis.node_selection import MEAN_DIFFERENCE_TO_SIGMA as MEAN_DIFFERENCE_TO_SIGMA
from preflight.analysis.node_selection import NEVER_RAN as NEVER_RAN
from preflight.analysis.node_selection import NOISE as NOISE
from preflight.analysis.node_selection import NOISE_Z_SCORE as NOISE_Z_SCORE
from preflight.analysis.node_selection import PREVIOUS as PREVIOUS
from preflight.analysis.node_selection import RelativeSpeed as RelativeSpeed
from preflight.analysis.node_selection import SPEED as SPEED
from preflight.analysis.node_selection import compute_relative_speeds as compute_relative_speeds
from preflight.analysis.node_selection import penalise_stragglers as penalise_stragglers
from preflight.analysis.node_selection import summarise_series as summarise_series

sys.modules[__name__] = importlib.import_module("preflight.analysis.node_selection")
