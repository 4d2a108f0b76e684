# STUB server/preflight_server/app.py
# ruff: noqa
import importlib, sys
from preflight_server.app import STEP_PAUSE_SECONDS as STEP_PAUSE_SECONDS
from preflight_server.app import STOP_SECONDS as STOP_SECONDS
from preflight_server.app import TASK_INTERVAL_SECONDS as TASK_INTERVAL_SECONDS
from preflight_server.app import Task as Task
from preflight_server.app import _repeat as _repeat
from preflight_server.app import leader_tasks as leader_tasks
from preflight_server.app import log as log
from preflight_server.app import running_tasks as running_tasks

sys.modules[__name__] = importlib.import_module("preflight_server.app")
