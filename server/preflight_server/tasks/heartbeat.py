# STUB server/preflight_server/tasks/leadership.py
# ruff: noqa
import importlib, sys
from preflight_server.tasks.leadership import Heartbeat as Heartbeat
from preflight_server.tasks.leadership import LONGEST_GRACE_SECONDS as LONGEST_GRACE_SECONDS
from preflight_server.tasks.leadership import TEST_WRITE_BYTES as TEST_WRITE_BYTES
from preflight_server.tasks.leadership import WRITE_FAILURE_KEY as WRITE_FAILURE_KEY
from preflight_server.tasks.leadership import WriteFailure as WriteFailure
from preflight_server.tasks.leadership import _test_write as _test_write

sys.modules[__name__] = importlib.import_module("preflight_server.tasks.leadership")
