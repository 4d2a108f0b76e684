# STUB server/preflight_server/store/reports.py
# ruff: noqa
import importlib, sys
from preflight_server.store.reports import MAX_CHANGES as MAX_CHANGES
from preflight_server.store.reports import _Findings as _Findings
from preflight_server.store.reports import _HAS_A_CHECK as _HAS_A_CHECK
from preflight_server.store.reports import _HAS_A_PROBLEM as _HAS_A_PROBLEM
from preflight_server.store.reports import _Readings as _Readings
from preflight_server.store.reports import _ReportHeader as _ReportHeader
from preflight_server.store.reports import _SELECT_CHECK_REPORTS as _SELECT_CHECK_REPORTS
from preflight_server.store.reports import _load_rows as _load_rows
from preflight_server.store.reports import _parse_readings as _parse_readings
from preflight_server.store.reports import _parse_samples as _parse_samples
from preflight_server.store.reports import _positions_by_node as _positions_by_node
from preflight_server.store.reports import _sample_time as _sample_time
from preflight_server.store.reports import find_changes as find_changes
from preflight_server.store.reports import find_first_after as find_first_after
from preflight_server.store.reports import find_last as find_last
from preflight_server.store.reports import load_samples as load_samples
from preflight_server.store.reports import position_at as position_at

sys.modules[__name__] = importlib.import_module("preflight_server.store.reports")
