# STUB preflight/analysis/stragglers/detection.py
# ruff: noqa
import importlib, sys
from preflight.analysis.stragglers.detection import BINS as BINS
from preflight.analysis.stragglers.detection import Distribution as Distribution
from preflight.analysis.stragglers.detection import MAX_AXIS_REACH as MAX_AXIS_REACH
from preflight.analysis.stragglers.detection import MAX_THRESHOLDS as MAX_THRESHOLDS
from preflight.analysis.stragglers.detection import MIN_AXIS_REACH as MIN_AXIS_REACH
from preflight.analysis.stragglers.detection import Threshold as Threshold
from preflight.analysis.stragglers.detection import build_distribution as build_distribution

sys.modules[__name__] = importlib.import_module("preflight.analysis.stragglers.detection")
