# STUB preflight/checks/kernel/probe.py
# ruff: noqa
import importlib, sys
from preflight.checks.kernel.probe import _END_CHARACTERS as _END_CHARACTERS
from preflight.checks.kernel.probe import _SAVED_HEADER as _SAVED_HEADER
from preflight.checks.kernel.probe import _candidate_lines as _candidate_lines
from preflight.checks.kernel.probe import _kmsg_excerpt as _kmsg_excerpt
from preflight.checks.kernel.probe import _matched_parts as _matched_parts
from preflight.checks.kernel.probe import _parse_kmsg as _parse_kmsg
from preflight.checks.kernel.probe import _saved_log_excerpt as _saved_log_excerpt
from preflight.checks.kernel.probe import log_excerpt as log_excerpt
from preflight.checks.kernel.probe import parse_excerpt as parse_excerpt

sys.modules[__name__] = importlib.import_module("preflight.checks.kernel.probe")
