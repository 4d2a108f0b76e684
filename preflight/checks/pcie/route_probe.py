# STUB preflight/checks/pcie/probe.py
# ruff: noqa
import importlib, sys
from preflight.checks.pcie.probe import ACS as ACS
from preflight.checks.pcie.probe import ATS as ATS
from preflight.checks.pcie.probe import Hop as Hop
from preflight.checks.pcie.probe import NOT_READ as NOT_READ
from preflight.checks.pcie.probe import Route as Route
from preflight.checks.pcie.probe import UNPRIVILEGED_CONFIG_BYTES as UNPRIVILEGED_CONFIG_BYTES
from preflight.checks.pcie.probe import _parse_aer_total as _parse_aer_total
from preflight.checks.pcie.probe import _parse_speed as _parse_speed
from preflight.checks.pcie.probe import _parse_width as _parse_width
from preflight.checks.pcie.probe import _read_hop as _read_hop
from preflight.checks.pcie.probe import parse_controls as parse_controls
from preflight.checks.pcie.probe import probe_route as probe_route
from preflight.checks.pcie.probe import probe_routes as probe_routes

sys.modules[__name__] = importlib.import_module("preflight.checks.pcie.probe")
