# STUB preflight/policy/fabric_faults.py
# ruff: noqa
import importlib, sys
from preflight.policy.fabric_faults import ALERT_LIFETIME_SECONDS as ALERT_LIFETIME_SECONDS
from preflight.policy.fabric_faults import FabricAlert as FabricAlert
from preflight.policy.fabric_faults import RunCoverage as RunCoverage
from preflight.policy.fabric_faults import UNNAMED_SWITCH as UNNAMED_SWITCH
from preflight.policy.fabric_faults import _build_alert as _build_alert
from preflight.policy.fabric_faults import _is_most as _is_most
from preflight.policy.fabric_faults import _is_repeat as _is_repeat
from preflight.policy.fabric_faults import _merge_alerts as _merge_alerts
from preflight.policy.fabric_faults import _topic as _topic
from preflight.policy.fabric_faults import _was_crossed_at_speed as _was_crossed_at_speed
from preflight.policy.fabric_faults import find_alerts as find_alerts
from preflight.policy.fabric_faults import update_alerts as update_alerts

sys.modules[__name__] = importlib.import_module("preflight.policy.fabric_faults")
