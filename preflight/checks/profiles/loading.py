# STUB preflight/checks/profile_loading.py
# ruff: noqa
import importlib, sys
from preflight.checks.profile_loading import CENTRAL_COPY as CENTRAL_COPY
from preflight.checks.profile_loading import GROUP_NAME as GROUP_NAME
from preflight.checks.profile_loading import GROUP_NAME_RULE as GROUP_NAME_RULE
from preflight.checks.profile_loading import MAX_GROUPS as MAX_GROUPS
from preflight.checks.profile_loading import OTHER_NODES as OTHER_NODES
from preflight.checks.profile_loading import ProfileGroup as ProfileGroup
from preflight.checks.profile_loading import Values as Values
from preflight.checks.profile_loading import _assign_nodes as _assign_nodes
from preflight.checks.profile_loading import _flatten_check_tables as _flatten_check_tables
from preflight.checks.profile_loading import _key_error as _key_error
from preflight.checks.profile_loading import _make_group as _make_group
from preflight.checks.profile_loading import _merge as _merge
from preflight.checks.profile_loading import _normalise_profile as _normalise_profile
from preflight.checks.profile_loading import _parse_group as _parse_group
from preflight.checks.profile_loading import _parse_nodes as _parse_nodes
from preflight.checks.profile_loading import _require_table as _require_table
from preflight.checks.profile_loading import _unknown_key_error as _unknown_key_error
from preflight.checks.profile_loading import load_node_profile as load_node_profile
from preflight.checks.profile_loading import load_profile as load_profile
from preflight.checks.profile_loading import parse_profile as parse_profile
from preflight.checks.profile_loading import read_central_copy as read_central_copy
from preflight.checks.profile_loading import read_profile_groups as read_profile_groups

sys.modules[__name__] = importlib.import_module("preflight.checks.profile_loading")
