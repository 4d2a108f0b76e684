# STUB preflight/checks/ainic/checks.py
# ruff: noqa
import importlib, sys
from preflight.checks.ainic.checks import _REAPPLY as _REAPPLY
from preflight.checks.ainic.checks import _check_cards_agree as _check_cards_agree
from preflight.checks.ainic.checks import _check_forced_dscp as _check_forced_dscp
from preflight.checks.ainic.checks import _format_numbers as _format_numbers
from preflight.checks.ainic.checks import _is_lossless_on_most_cards as _is_lossless_on_most_cards
from preflight.checks.ainic.checks import _traffic_class_remedy as _traffic_class_remedy
from preflight.checks.ainic.checks import dcqcn as dcqcn
from preflight.checks.ainic.checks import devices_without_dcqcn as devices_without_dcqcn
from preflight.checks.ainic.checks import pfc as pfc
from preflight.checks.ainic.checks import pfc_problem as pfc_problem
from preflight.checks.ainic.checks import traffic_class as traffic_class
from preflight.checks.ainic.checks import traffic_class_problem as traffic_class_problem

sys.modules[__name__] = importlib.import_module("preflight.checks.ainic.checks")
