# STUB preflight/importers/logs_and_reports.py
# ruff: noqa
import importlib, sys
from preflight.importers.logs_and_reports import TEST_WORDS as TEST_WORDS
from preflight.importers.logs_and_reports import guess_node_from_path as guess_node_from_path
from preflight.importers.logs_and_reports import read_log_results as read_log_results
from preflight.importers.logs_and_reports import results_from_runs as results_from_runs

sys.modules[__name__] = importlib.import_module("preflight.importers.logs_and_reports")
