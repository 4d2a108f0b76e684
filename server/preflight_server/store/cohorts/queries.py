# STUB server/preflight_server/store/cohorts/results.py
# ruff: noqa
import importlib, sys
from preflight_server.store.cohorts.results import CohortResult as CohortResult
from preflight_server.store.cohorts.results import LatestRun as LatestRun
from preflight_server.store.cohorts.results import _SELECT_ALL as _SELECT_ALL
from preflight_server.store.cohorts.results import _SELECT_ANALYSED as _SELECT_ANALYSED
from preflight_server.store.cohorts.results import _SELECT_BY_NODE as _SELECT_BY_NODE
from preflight_server.store.cohorts.results import _SELECT_DEFINITIONS as _SELECT_DEFINITIONS
from preflight_server.store.cohorts.results import _SELECT_MEMBERS as _SELECT_MEMBERS
from preflight_server.store.cohorts.results import _SELECT_SUSPECTS as _SELECT_SUSPECTS
from preflight_server.store.cohorts.results import _parse_result as _parse_result
from preflight_server.store.cohorts.results import load_all_results as load_all_results
from preflight_server.store.cohorts.results import load_definitions as load_definitions
from preflight_server.store.cohorts.results import load_members as load_members
from preflight_server.store.cohorts.results import load_node_results as load_node_results
from preflight_server.store.cohorts.results import load_other_members as load_other_members
from preflight_server.store.cohorts.results import load_speeds as load_speeds

sys.modules[__name__] = importlib.import_module("preflight_server.store.cohorts.results")
